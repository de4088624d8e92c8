"""MLX's ``eval`` and ``compile``, for trees that hold sparse tensors."""

import dataclasses
import gc
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from .core.coordinates import Coordinates
from .core.point_tensor import PointGeometry
from .core.records import current_listener
from .core.state import State, keeping_random_state, random_key
from .core.trees import Skeleton, Slot, take_arrays
from .core.wrappers import Wrapper, modules_named_in
from .kernels import (
    CONSTANTS,
    Frozen,
    Table,
    alias,
    graph_size,
    is_traced,
    known_same,
    staying_lazy,
    warn,
)

__all__ = ["compile", "eval"]

KEPT_SIGNATURES = 4
_TRACES_OF_A_SIGNATURE = 64  # for modes, and for the modules that share one compiled method

_watching = ContextVar("watching", default=False)


def eval(*trees: Any) -> None:
    """``mx.eval``, which would pass over a ``SparseTensor`` without a word.

    Args:
        trees: Tensors and arrays, or lists, tuples, dicts, dataclasses and modules that hold them.
    """
    mx.eval(take_arrays(trees)[0])


def compile[**P, R](fun: Callable[P, R], inputs: Any = None, outputs: Any = None) -> Callable[P, R]:
    """``mx.compile`` for a function that takes or returns tensors, anywhere in a tree.

    It follows the random state, and the weights, mode and attributes of every module that is
    named: as ``fun`` or its owner, as an argument, or in ``inputs``. A function that reads any
    other array runs uncompiled, and warns. As in MLX, a trace holds the Python numbers that the
    function closes over, so pass one that changes as an argument.

    A trace belongs to the coordinate sets that it was made with, so this pays only where the same
    coordinates come back with new features. The traces of the four used last are kept, and keep
    them alive. The call that makes a trace runs ``fun`` twice. As in MLX, a call inside ``grad``
    is not compiled: compile the function that takes the gradient.

    Args:
        fun: The function or module. Its output rows must not depend on the features.
        inputs: The other state that ``fun`` reads: modules, and dicts and lists of arrays.
        outputs: The state that ``fun`` changes, if it is not among ``inputs``.
    """
    return _Compiled(fun, inputs, outputs)


def _signature(tree: Any) -> Any:
    """All of a skeleton that a trace depends on, but for its modules."""
    if isinstance(tree, Slot):
        return tree.coordinates, tree.batches
    if isinstance(tree, Module):
        return Module
    if isinstance(tree, list | tuple):
        return type(tree), *map(_signature, tree)
    if isinstance(tree, dict):
        return type(tree), *((key, _signature(value)) for key, value in tree.items())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return type(tree), *(_signature(getattr(tree, f.name)) for f in dataclasses.fields(tree))
    if isinstance(tree, float):
        return tree.hex()  # which tells -0.0 from 0.0, and is equal for NaN
    if tree is None or isinstance(tree, bool | int | str | mx.Dtype | Coordinates | PointGeometry):
        return type(tree), tree
    raise ValueError(
        "a compiled function takes tensors, arrays, modules, coordinate sets, numbers, strings and "
        f"trees of them, got {type(tree).__name__}; convert it"
    )


@contextmanager
def _watched() -> Iterator[dict[int, Module]]:
    """Gathers each module whose code runs in the block. MLX has no hook, but Python does."""
    used: dict[int, Module] = {}

    def note(frame: FrameType, event: str, _argument: Any) -> None:
        if event == "call" and frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(first, Module):
                used[id(first)] = first

    profiler, token = sys.getprofile(), _watching.set(True)
    sys.setprofile(note)
    try:
        with staying_lazy():
            yield used
    finally:
        sys.setprofile(profiler)
        _watching.reset(token)


def _tables_of(roots: Iterable[Any]) -> list[mx.array]:
    """Our constants, and the arrays in the sets and tables that the roots reach. None changes."""
    found, seen = [], set[tuple[int, bool]]()
    waiting = [*((root, False) for root in roots), (CONSTANTS, True)]
    while waiting:
        value, is_fixed = waiting.pop()
        if (id(value), is_fixed) in seen or isinstance(value, type | FunctionType | ModuleType):
            continue
        seen.add((id(value), is_fixed))
        if is_fixed and isinstance(value, mx.array):
            found.append(value)
        is_fixed = is_fixed or isinstance(value, Coordinates | PointGeometry | Frozen)
        waiting += [(part, is_fixed) for part in gc.get_referents(value)]
    return found


def _overlap(first: list[mx.array], second: list[mx.array], apart_from: list[mx.array]) -> bool:
    """Whether two lazy graphs share a value that is not one of ``apart_from``."""
    each = graph_size(first + apart_from) + graph_size(second + apart_from)
    return each > graph_size(first + second + apart_from) + graph_size(apart_from)


class _Untraceable(Exception):
    """A trace would not give what the function does. The message says why."""


class _Trace:
    """A function's graph, for one signature and for the settings that ``state`` has now.

    It is checked against ``plain``, the results of a plain call that has just been made. An array
    that both graphs read is one that the function found by itself, and that a trace would freeze.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        call: tuple[list[mx.array], Skeleton],
        modules: list[Module],
        state: State,
        plain: list[mx.array],
    ) -> None:
        arrays, skeleton = call
        self.modules, self.state = modules, state
        count = len(arrays)
        unchecked = [[*plain, *state.arrays()]]

        def on_arrays(key: mx.array, given: list[mx.array]) -> Any:
            with state.holding(list(map(alias, given[count:]))), keeping_random_state(), _watched():
                random_key()[:] = key
                args, kwargs = skeleton.filled(given[:count])
                results, shape = take_arrays(function(*args, **kwargs), whole=Module)
                if not state.has_same_settings():
                    raise _Untraceable("each call changes an attribute that is not an array")
                after = state.arrays()
                key = alias(random_key())
            if unchecked:
                tables = _tables_of([skeleton, shape, state.settings, Table.identity])
                if _overlap(unchecked.pop(), [*results, *after], tables):
                    raise _Untraceable("it reads an array that is neither an argument nor named")
            changed = [i for i, now in enumerate(after) if not known_same(now, given[count + i])]
            stored = [after[i] for i in changed]
            return key, results, stored, SimpleNamespace(shape=shape, changed=changed)

        self._compiled = mx.compile(on_arrays)
        self._compiled(random_key(), [*arrays, *state.arrays()])
        state.forget_arrays()

    def serves(self, modules: list[Module]) -> bool:
        same = list(map(id, modules)) == list(map(id, self.modules))
        return same and self.state.has_same_settings()

    def __call__(self, arrays: list[mx.array]) -> Any:
        key, results, stored, layout = self._compiled(random_key(), [*arrays, *self.state.arrays()])
        random_key()[:] = key
        self.state.put(stored, layout.changed)
        return layout.shape.filled(results)


class _Compiled(Wrapper):
    def __init__(self, fun: Callable[..., Any], inputs: Any, outputs: Any) -> None:
        super().__init__(fun, (fun, inputs, outputs))
        self._traces: dict[Hashable, list[_Trace]] = {}
        self._is_traceable = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Summary, export and an outer trace must see each op run.
        if current_listener() or _watching.get() or not self._is_traceable:
            return self._function(*args, **kwargs)
        arrays, skeleton = take_arrays((args, kwargs), whole=Module)
        modules = modules_named_in([args, kwargs])
        traces = self._traces_for(_signature(skeleton.tree))
        for trace in reversed(traces):
            if trace.serves(modules):
                return trace(arrays)
        with _watched() as used:
            result = self._function(*args, **kwargs)
        try:
            state = self._state(modules, list(used.values()))
            if any(map(is_traced, [*arrays, *state.arrays()])):
                return result  # inside another transform, MLX compiles nothing
            plain = take_arrays(result, whole=Module)[0]
            traces.append(_Trace(self._function, (arrays, skeleton), modules, state, plain))
        except _Untraceable as cause:
            self._is_traceable = False
            self._traces.clear()
            warn(
                f"the function runs uncompiled, because {cause}. Pass arrays as arguments, and "
                "name layers as in compile(function, inputs=[model])"
            )
        del traces[:-_TRACES_OF_A_SIGNATURE]
        return result

    def _traces_for(self, signature: Hashable) -> list[_Trace]:
        traces = self._traces[signature] = self._traces.pop(signature, [])
        for stale in list(self._traces)[:-KEPT_SIGNATURES]:
            self._traces.pop(stale, None)
        return traces

    def _state(self, arguments: list[Module], used: list[Module]) -> State:
        """What was named, and the modes of any other layers that ran."""
        function, inputs, outputs = self._parts
        roots = [*modules_named_in(function), *arguments, inputs, outputs]
        named = State(roots)
        for module in used:
            has_arrays = any(isinstance(value, mx.array) for value in module.values())
            if has_arrays and not named.holds(module):
                raise _Untraceable(f"it uses a {type(module).__name__} that is not named")
        return State([*roots, *used])
