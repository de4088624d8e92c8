"""Normalization layers."""

from typing import Any

import mlx.core as mx
from mlx import nn

from .. import kernels, ops
from ..core.tensor import SparseTensor
from ..extend import moments, values_of
from ..ops.norm import StoredNorm, training_norm

_RUNNING = ("running_mean", "running_var")


class BatchNorm(nn.BatchNorm):
    """Normalizes each channel over all rows of a tensor or a matrix.

    ``layer(x, residual=skip, relu=True)`` is ``relu(layer(x) + skip)`` in one pass. The running
    variance has divisor N. The running statistics stay float32 whatever the model's type, because
    in bfloat16 a small step would round to nothing.

    Args:
        num_features: The number of channels.
        eps: Keeps the divisor from 0.
        momentum: How far a batch moves the running statistics.
        affine: Whether to learn a scale and a shift for each channel.
        track_running_stats: Whether to keep those, and use them in evaluation mode.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        if name in _RUNNING and isinstance(value, mx.array) and value.dtype != mx.float32:
            wide, held = value.astype(mx.float32), self.get(name)
            if held is not None and held.shape == value.shape:  # undo the rounding of set_dtype
                wide = mx.where(mx.equal(held.astype(value.dtype), value), held, wide)
            value = wide
        super().__setitem__(name, value)

    def stored(self) -> StoredNorm | None:
        """The parameters and running statistics, if the layer now normalizes by those."""
        if self.training or not self.track_running_stats:
            return None
        mean, var = self.running_mean, self.running_var
        return StoredNorm(self.get("weight"), self.get("bias"), mean, var, self.eps)

    def __call__[T: (SparseTensor, mx.array)](
        self, x: T, *, residual: T | None = None, relu: bool = False
    ) -> T:
        if stored := self.stored():
            return stored(x, residual, relu)
        running = None
        if self.training and self.track_running_stats:
            running = kernels.Running(self.running_mean, self.running_var, self.momentum)
        y, moved = self._by_own_statistics(x, residual, relu, running)
        if running and moved:
            self.running_mean, self.running_var = moved
        return y

    def _by_own_statistics[T: (SparseTensor, mx.array)](
        self, x: T, residual: T | None, relu: bool, running: kernels.Running | None
    ) -> tuple[T, list[mx.array]]:
        """The result, and the moved running statistics unless there were no rows to move them."""
        weight, bias = self.get("weight"), self.get("bias")
        y, moved = training_norm(x, weight, bias, self.eps, residual, relu, running)
        return y, moved if values_of(x).shape[0] else []


class SyncBatchNorm(BatchNorm):
    """``BatchNorm`` over the rows of every rank of an ``mx.distributed`` group.

    Args:
        num_features: The number of channels.
        eps: Keeps the divisor from 0.
        momentum: How far a batch moves the running statistics.
        affine: Whether to learn a scale and a shift for each channel.
        track_running_stats: Whether to keep those, and use them in evaluation mode.
    """

    group: Any = None

    @classmethod
    def convert(cls, model: nn.Module, group: Any = None) -> None:
        """Turn each ``BatchNorm`` of ``model`` into this, in place.

        Args:
            model: The network.
            group: By default the global one.
        """
        for module in model.modules():
            if type(module) is BatchNorm:
                module.__class__ = cls
                module.group = group

    def _by_own_statistics[T: (SparseTensor, mx.array)](
        self, x: T, residual: T | None, relu: bool, running: kernels.Running | None
    ) -> tuple[T, list[mx.array]]:
        if not self.training:
            return super()._by_own_statistics(x, residual, relu, running)

        def total(value: mx.array) -> mx.array:
            return mx.distributed.all_sum(value, group=self.group)

        # Every rank's loss depends on the sum, so its gradient is summed over the ranks too.
        shared: Any = mx.custom_function(total)
        shared.vjp(lambda _value, grad, _output: total(grad))
        values = values_of(x)
        rows = values.shape[0]
        mean, var = moments(values)
        sums = shared(mx.concatenate([rows * mean, mx.array([float(rows)])]))
        count = mx.maximum(mx.stop_gradient(sums[-1]), 1)
        joint = sums[:-1] / count
        spread = shared(rows * (var + (mean - joint) ** 2)) / count
        norm = StoredNorm(self.get("weight"), self.get("bias"), joint, spread, self.eps)
        moved = zip(kernels.moved(running, joint, spread), running[:2]) if running else ()
        return norm(x, residual, relu), [mx.where(sums[-1] > 0, new, old) for new, old in moved]


class LayerNorm(nn.LayerNorm):
    """Normalizes each row over its channels.

    Args:
        dims: The number of channels.
        eps: Keeps the divisor from 0.
        affine: Whether to learn a scale and a shift for each channel.
        bias: Whether the shift is learned too.
    """

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.layer_norm(x, weight=self.get("weight"), bias=self.get("bias"), eps=self.eps)


class RMSNorm(nn.RMSNorm):
    """Divides each row by its root mean square.

    Args:
        dims: The number of channels.
        eps: Keeps the divisor from 0.
    """

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.rms_norm(x, weight=self.weight, eps=self.eps)


class InstanceNorm(nn.InstanceNorm):
    """Normalizes each channel over each sample's rows. A matrix is one sample.

    Args:
        dims: The number of channels.
        eps: Keeps the divisor from 0.
        affine: Whether to learn a scale and a shift for each channel.
    """

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.instance_norm(x, weight=self.get("weight"), bias=self.get("bias"), eps=self.eps)


class GroupNorm(nn.GroupNorm):
    """Normalizes over each sample's rows and each run of channels, grouped as in PyTorch.

    Args:
        num_groups: Into how many runs the channels are cut.
        dims: The number of channels.
        eps: Keeps the divisor from 0.
        affine: Whether to learn a scale and a shift for each channel.
    """

    def __init__(self, num_groups: int, dims: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(num_groups, dims, eps, affine, pytorch_compatible=True)

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        weight, bias = self.get("weight"), self.get("bias")
        return ops.group_norm(x, self.num_groups, weight=weight, bias=bias, eps=self.eps)
