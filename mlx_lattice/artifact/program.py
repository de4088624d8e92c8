"""Running a verified graph."""

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import mlx.core as mx

from ..core.conventions import assuming_lattice
from ..core.tensor import SparseTensor
from ..storage.files import PathLike
from .arguments import bind_arguments
from .bundle import LatticeArtifact, load_lattice_artifact, verified_plan
from .conventions import convention_of, returning_to_earlier_rows
from .fusion import Step, fuse
from .inference import infer
from .lowering import lowerings
from .plan import DTYPES, PlanOperation, RuntimePlan, ValueType, located, require
from .registry import CONTEXT


def _as_declared(value: Any, declared: ValueType) -> Any:
    dtype = DTYPES[declared.dtype]
    if declared.kind == "tensor":
        require(
            declared.admits((None, *value.shape[1:])),
            f"its result has shape {value.shape}, but is declared {declared}",
        )
    return value if value.dtype == dtype else value.astype(dtype)


class LatticeProgram:
    """A graph with its weights bound, differentiable in its input features.

    Call it with plain tensors, by position or input name, or with one ``SparseTensor`` per sparse
    input. Plain coordinates are physical; those of a ``SparseTensor``, in or out, are logical.
    ``convention`` is explained at ``load_lattice_program``.

    Args:
        plan: The verified graph.
        weights: The arrays that it names.
        convention: ``'lattice'``, ``'torch'``, or None for what the bundle says.
    """

    def __init__(
        self, plan: RuntimePlan, weights: Mapping[str, mx.array], convention: str | None = None
    ) -> None:
        self.plan, self.weights = plan, dict(weights)
        self.convention = convention_of(plan, weights, convention)
        ops = (returning_to_earlier_rows(plan) if self.convention == "torch" else plan).ops
        adapters, self._bound = lowerings(), {}
        steps = []
        for op in ops:
            adapter = adapters[op.definition.name]
            context = {
                name: getattr(self, name)
                for name in CONTEXT
                if name in inspect.signature(adapter).parameters
            }
            run = partial(adapter, **op.attrs, **context)
            if op.definition.name == "weight":
                with located(op.line, op.name):
                    self._bound[op.results[0]] = run()
            else:
                steps.append(Step(op, run))
        infer(plan, self._bound)
        replaced = {
            name for name, f in adapters.items() if not f.__module__.startswith("mlx_lattice.")
        }
        self._steps = [
            (*step, list[str]()) for step in fuse(steps, plan.returns, replaced, self.convention)
        ]
        needed = set(plan.returns)
        for op, _, finished in reversed(self._steps):
            finished += {*op.operands, *op.results} - needed
            needed.update(op.operands)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LatticeProgram":
        """The plan cannot change, and is shared."""
        return type(self)(self.plan, copy.deepcopy(self.weights, memo), self.convention)

    @classmethod
    def from_artifact(cls, artifact: LatticeArtifact, *, convention: str | None = None) -> Self:
        """Verify an artifact and bind its weights.

        Args:
            artifact: The graph and its weights.
            convention: ``'lattice'``, ``'torch'``, or None for what the bundle says.
        """
        return cls(verified_plan(artifact.graph), artifact.weights, convention)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values, tensors = bind_arguments(self.plan, args, kwargs)
        values.update(self._bound)
        for op, run, finished in self._steps:
            with located(op.line, op.name), assuming_lattice():
                if op.definition.name == "sparse.make" and op.operands[::2] in tensors:
                    results: Any = self._reuse(
                        op, tensors[op.operands[::2]], values[op.operands[1]]
                    )
                else:
                    results = run(*(values[label] for label in op.operands))
                results = results if isinstance(results, tuple) else (results,)
                values.update(zip(op.results, map(_as_declared, results, op.result_types)))
            del results
            for label in finished:
                del values[label]
        outputs = tuple(values[label] for label in self.plan.returns)
        return outputs[0] if len(outputs) == 1 else outputs

    def call_with_trusted_sparse_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """A call with ``args`` and ``kwargs``. Its checks cost nothing, so they are still made."""
        return self(*args, **kwargs)

    @staticmethod
    def _reuse(op: PlanOperation, given: SparseTensor, features: mx.array) -> SparseTensor:
        """The caller's own coordinate set, with whatever geometry it has cached."""
        stride = op.attrs["stride"]
        require(given.stride == stride, f"the input must have stride {stride}, got {given.stride}")
        given.coordinates.index  # noqa: B018  (finds repeated coordinates)
        return given.replace(feats=features)


def compile_lattice_artifact(
    artifact: LatticeArtifact, *, convention: str | None = None
) -> LatticeProgram:
    """Verify an artifact and bind its weights.

    Args:
        artifact: The graph and its weights.
        convention: ``'lattice'``, ``'torch'``, or None for what the bundle says.
    """
    return LatticeProgram(verified_plan(artifact.graph), artifact.weights, convention)


def load_lattice_program(path: PathLike, convention: str | None = None) -> LatticeProgram:
    """Read and verify a bundle. Loading runs no code and reads nothing outside it.

    ``'torch'`` reads strided and transposed ops as torch-lattice does, for models trained on CUDA.
    Unset means what the graph names. A graph that names none is ``'torch'`` if its weights carry
    torch-lattice's mark, ``format: torch``, and else ``'lattice'``. To contradict a graph on whose
    result the convention bears is a ValueError.

    Args:
        path: The bundle's folder.
        convention: ``'lattice'``, ``'torch'``, or None for what the bundle says.
    """
    artifact = load_lattice_artifact(path)
    return LatticeProgram(verified_plan(artifact.graph), artifact.weights, convention)
