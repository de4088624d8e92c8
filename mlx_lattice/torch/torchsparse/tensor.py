from typing import Any

import torch
from torch import Tensor

from ..arguments import axes


class TensorCache:
    """``kmaps`` holds both sides of each strided layer, for the transposed one that follows."""

    def __init__(self) -> None:
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}


class SparseTensor:
    def __init__(
        self, feats: Tensor, coords: Tensor, stride: Any = 1, spatial_range: Any = None
    ) -> None:
        self.feats, self.coords, self.stride = feats, coords, axes(stride, 3, "stride")
        self.spatial_range = None if spatial_range is None else tuple(spatial_range)
        self._caches = TensorCache()

    F = property(lambda self: self.feats, lambda self, value: setattr(self, "feats", value))
    C = property(lambda self: self.coords, lambda self, value: setattr(self, "coords", value))
    s = property(
        lambda self: self.stride, lambda self, value: setattr(self, "stride", axes(value, 3, "s"))
    )

    def like(self, feats: Tensor, **changed: Any) -> "SparseTensor":
        other = object.__new__(SparseTensor)
        vars(other).update(vars(self), feats=feats, **changed)
        return other

    def to(self, device: Any, non_blocking: bool = True) -> "SparseTensor":
        self.feats, self.coords = self.feats.to(device), self.coords.to(device)
        return self

    def cpu(self) -> "SparseTensor":
        return self.to("cpu")

    def cuda(self) -> "SparseTensor":
        return self.to("cuda")

    def half(self) -> "SparseTensor":
        self.feats = self.feats.half()
        return self

    def detach(self) -> "SparseTensor":
        self.feats = self.feats.detach()
        return self

    def dense(self) -> Tensor:
        if self.spatial_range is None:
            raise ValueError("dense needs a tensor that was made with a spatial_range")
        grid = self.feats.new_zeros(*self.spatial_range, self.feats.shape[1])
        return grid.index_put(tuple(self.coords.long().T), self.feats)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        return self.like(self.feats + other.feats)


def cat(inputs: list[SparseTensor]) -> SparseTensor:
    return inputs[0].like(torch.cat([x.feats for x in inputs], 1))
