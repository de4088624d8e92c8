"""What the training loop needs to know of a problem."""

from abc import ABC, abstractmethod
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer

from ...core.point_tensor import PointTensor
from ...core.tensor import SparseTensor
from ...core.trees import map_leaves
from ...kernels import FLOATS
from .ranks import Ranks


def _cast(value: Any, dtype: mx.Dtype) -> Any:
    if isinstance(value, SparseTensor | PointTensor) and value.values.dtype in FLOATS:
        return value.with_values(value.values.astype(dtype))
    return value


def scalar_loss(loss: Any) -> mx.array:
    if not isinstance(loss, mx.array) or loss.ndim:
        got = f"shape {loss.shape}" if isinstance(loss, mx.array) else f"a {type(loss).__name__}"
        raise ValueError(f"the loss must be a scalar array, got {got}")
    return loss


class Task[B](ABC):
    """A problem for ``fit``. A subclass gives ``batch`` and ``loss``; the rest is optional."""

    loader_threads = 1
    """How many threads call ``batch``. More need it to depend on its arguments alone."""

    @abstractmethod
    def batch(self, step: int, rank: int) -> B:
        """The samples of one step on one rank.

        It runs ahead, on a loader thread, so tensors and arrays that were made beforehand need
        ``mlx_lattice.eval`` first. Draw from ``mx.random``, or from a generator seeded by both
        arguments, and a resumed run sees the same samples.

        Args:
            step: The number of steps done before this one.
            rank: This process's number, from 0.
        """

    @abstractmethod
    def loss(self, model: Any, batch: B) -> mx.array:
        """The mean loss of ``model`` on ``batch``, as a scalar."""

    def weight(self, batch: B) -> float | mx.array:
        """How much ``batch`` counts beside those of other ranks. One of weight 0 adds nothing."""
        return 1.0

    def loss_share(self, model: Any, batch: B, ranks: Ranks) -> mx.array:
        """This rank's part of the loss on ``batch``; the parts of all ``ranks`` are added.

        Override it for a loss that is not a weighted mean of the ranks' own.

        Args:
            model: The network.
            batch: What ``batch`` gave.
            ranks: The processes of the run.
        """
        own = mx.array(self.weight(batch), mx.float32)
        return scalar_loss(self.loss(model, batch)) * (own / mx.maximum(ranks.total(own), 1e-12))

    def cast(self, batch: B, dtype: mx.Dtype) -> B:
        """``batch`` with its inputs in ``dtype``: by default, its tensors of float features."""
        cast: B = map_leaves(lambda leaf: _cast(leaf, dtype), batch, whole=PointTensor)
        return cast

    def before_step(self, step: int, model: Module, optimizer: Optimizer) -> None:
        """The place to set ``optimizer``'s learning rate, or to freeze and thaw parts of ``model``.

        Let it depend on ``step`` alone (``step >= 100``, not ``== 100``), since a run may resume.
        """
        return

    def metrics(self, model: Any) -> dict[str, float]:
        """Validation scores of ``model``, which is in evaluation mode.

        The first decides which weights are the best, and higher is better.
        """
        return {}
