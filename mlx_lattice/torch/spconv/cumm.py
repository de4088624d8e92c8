"""What spconv's users meet of the library under it."""

from typing import Any

from ..bridge import Array


class Tensor:
    def __init__(self, array: Array) -> None:
        self._array, self.shape = array, list(array.shape)

    def numpy(self) -> Array:
        return self._array.copy()

    def numpy_view(self) -> Array:
        return self._array


def from_numpy(array: Array) -> Tensor:
    return Tensor(array)


class Activation:
    """Pickled as its number, as pybind11's enums are."""

    None_: "Activation"

    def __init__(self, value: int = 0) -> None:
        self.value = value

    def __getstate__(self) -> int:
        return self.value

    def __setstate__(self, value: int) -> None:
        self.value = value

    def __bool__(self) -> bool:
        return self.value != 0

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Activation) and self.value == other.value

    def __hash__(self) -> int:
        return self.value


Activation.None_ = Activation()
