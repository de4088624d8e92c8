"""Matrices as plain arguments, for files; and the search for those that no file would hold."""

from collections.abc import Iterator
from typing import Any

from mlx.nn import Module

from .compressed import CSC, CSR, FixedNumPerPost, FixedNumPerPre
from .implicit import JITCNormal, JITCScalar, JITCUniform
from .matrix import Matrix

_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (CSR, CSC, FixedNumPerPre, FixedNumPerPost, JITCScalar, JITCNormal, JITCUniform)
}


def matrix_arguments(matrix: Matrix) -> dict[str, Any]:
    return matrix._arguments()


def matrix_from(kind: str, arguments: dict[str, Any]) -> Matrix:
    """The matrix whose class has this name. It has no unit."""
    matrix: Matrix = _KINDS[kind](**arguments)
    return matrix


def _matrices_within(value: Any) -> Iterator[Matrix]:
    if isinstance(value, Matrix):
        yield value
    elif isinstance(value, list | tuple | dict) and not isinstance(value, Module):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _matrices_within(item)


def refuse_bare_matrices(model: Module) -> None:
    """MLX does not count a matrix on a module among its parameters."""
    for path, module in model.named_modules():
        for name, value in (*vars(module).items(), *module.items()):
            if not name.startswith("_") and any(True for _ in _matrices_within(value)):
                raise ValueError(
                    f"the matrix {f'{path}.{name}'.lstrip('.')!r} is not among the model's "
                    "parameters, so it would be neither trained nor saved; wrap it in "
                    "nn.EventLinear, or start its name with an underscore if it stays fixed"
                )
