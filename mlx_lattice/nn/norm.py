"""Normalisation layers."""

from typing import Any

import mlx.core as mx
from mlx import nn

from .. import kernels, ops
from ..core.tensor import SparseTensor
from ..core.types import as_floats
from ..ops.norm import batch_norm_with_statistics


class BatchNorm(nn.BatchNorm):
    """Normalises each channel over all rows. The running variance has divisor N.

    ``layer(x, residual=skip, relu=True)`` is ``relu(layer(x) + skip)`` in one pass.
    """

    def __call__(  # type: ignore[override]
        self, x: SparseTensor, *, residual: SparseTensor | None = None, relu: bool = False
    ) -> SparseTensor:
        options: dict[str, Any] = {"eps": self.eps, "residual": residual, "relu": relu}
        weight, bias = self.get("weight"), self.get("bias")
        if self.track_running_stats and not self.training:
            mean, var = self.running_mean, self.running_var
            return ops.batch_norm(x, weight=weight, bias=bias, mean=mean, var=var, **options)
        statistics, any_rows = self._statistics(x)
        running = None
        if self.training and self.track_running_stats and any_rows is not False:
            # Float32 whatever the model's type: in bfloat16 a small step would round to nothing.
            mean, var = (v.astype(mx.float32) for v in (self.running_mean, self.running_var))
            running = kernels.Running(mean, var, self.momentum)
        y, mean, var = batch_norm_with_statistics(
            x, weight, bias, statistics, running=running, **options
        )
        if running:
            self["running_mean"] = (
                mean if any_rows is True else mx.where(any_rows, mean, running.mean)
            )
            self["running_var"] = var if any_rows is True else mx.where(any_rows, var, running.var)
        return y

    def _statistics(self, x: SparseTensor) -> tuple[tuple[Any, Any], Any]:
        """The mean and variance to use (None for the rows' own), and whether they describe any."""
        return (None, None), isinstance(x, SparseTensor) and x._sites.count > 0


class SyncBatchNorm(BatchNorm):
    """``BatchNorm`` over the rows of every rank of an ``mx.distributed`` group."""

    group: Any = None

    @classmethod
    def convert(cls, model: nn.Module, group: Any = None) -> None:
        """Turn each ``BatchNorm`` of ``model`` into this, in place."""
        for module in model.modules():
            if type(module) is BatchNorm:
                module.__class__ = cls
                module.group = group

    def _statistics(self, x: SparseTensor) -> tuple[tuple[Any, Any], Any]:
        if not self.training:
            return super()._statistics(x)

        def total(value: mx.array) -> mx.array:
            return mx.distributed.all_sum(value, group=self.group, stream=mx.cpu)

        # Every rank's loss depends on the sum, so its gradient is summed over the ranks too.
        shared: Any = mx.custom_function(total)
        shared.vjp(lambda _value, grad, _output: total(grad))
        values = as_floats(x._values)
        rows = values.shape[0]
        mean, var = kernels.moments(values)
        sums = shared(mx.concatenate([rows * mean, mx.array([float(rows)])]))
        count = mx.maximum(mx.stop_gradient(sums[-1]), 1)
        joint = sums[:-1] / count
        return (joint, shared(rows * (var + (mean - joint) ** 2)) / count), sums[-1] > 0


class LayerNorm(nn.LayerNorm):
    """Normalises each row over its channels."""

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.layer_norm(x, weight=self.get("weight"), bias=self.get("bias"), eps=self.eps)


class RMSNorm(nn.RMSNorm):
    """Divides each row by its root mean square."""

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.rms_norm(x, weight=self.weight, eps=self.eps)


class InstanceNorm(nn.InstanceNorm):
    """Normalises each channel over each sample's rows."""

    def __call__(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return ops.instance_norm(x, weight=self.get("weight"), bias=self.get("bias"), eps=self.eps)


class GroupNorm(nn.GroupNorm):
    """Normalises over each sample's rows and each run of channels, grouped as in PyTorch."""

    def __init__(self, num_groups: int, dims: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(num_groups, dims, eps, affine, pytorch_compatible=True)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        weight, bias = self.get("weight"), self.get("bias")
        return ops.group_norm(x, self.num_groups, weight=weight, bias=bias, eps=self.eps)
