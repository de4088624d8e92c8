"""The one function of ``torch_geometric.utils`` that point networks import."""

from torch import Tensor

from . import scatter as torch_scatter


def scatter(
    src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    return torch_scatter.scatter(src, index, dim, None, dim_size, reduce)
