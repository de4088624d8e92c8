"""Sparse convolutions: a table from the geometry, then one gather-GEMM.

``weight`` is ``(O, kx, ky, kz, I)``, ``(K, I, O)``, ``(O, I)`` or a ``QuantizedWeight``, where I
counts the channels of one group. Results keep the type of the features; sums are float32.
"""

import mlx.core as mx

from ..core.observe import observed
from ..core.quantized import QuantizedWeight, Weight, filters_of
from ..core.relation import Link, link_down, link_up
from ..core.tensor import SparseTensor, sparse
from ..core.types import ArrayLike, TripleLike, as_array, as_floats, integer, per_channel, positive
from ..core.window import KernelSpec
from ..kernels import NO_EPILOGUE, Epilogue, Segments, dense, gather_gemm, segment_sum
from .targets import Target, on_link, target_sites


class _Unset(int):
    """A default ``kernel_size``, which gives way to the weight's own shape."""


_THREE, _TWO = _Unset(3), _Unset(2)


def kernel_spec(
    weight: Weight,
    size: TripleLike,
    stride: TripleLike = 1,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
) -> KernelSpec:
    """The kernel that a call describes, checked against what its weight says of itself."""
    if isinstance(weight, QuantizedWeight):
        known = weight.layout != "kernel_major" or weight.is_pointwise
        own: tuple[int, ...] | None = weight.kernel_size if known else None
    else:
        shape = as_array(weight, "weight").shape
        own = {2: (1, 1, 1), 5: shape[1:4]}.get(len(shape))
    spec = KernelSpec(own if own and isinstance(size, _Unset) else size, stride, padding, dilation)
    if own and own != spec.size:
        raise ValueError(f"kernel_size is {spec.size}, but the weight's kernel is {own}")
    return spec


def convolve(
    x: SparseTensor,
    link: Link,
    weight: Weight,
    bias: ArrayLike | None,
    groups: int,
    target: Target | None = None,
    eps: float | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> SparseTensor:
    """The convolution on a link. With ``eps`` it is normalised, and takes no ``epilogue``."""
    values, kernel, table = as_floats(x._values), filters_of(weight), link.table
    outputs, taps, inputs = kernel.shape
    groups = integer(groups, "groups", 1)
    if taps != table.taps:
        raise ValueError(f"kernel_size has {table.taps} taps, but the weight has {taps}")
    if inputs * groups != x.channels:
        raise ValueError(
            f"the weight expects {inputs * groups} input channels, but x has {x.channels}"
        )
    if outputs % groups:
        raise ValueError(f"groups ({groups}) must divide the output channels ({outputs})")
    shift = None if bias is None else per_channel(bias, outputs, "bias")
    if eps is None:
        feats = gather_gemm(values, kernel, table, groups, epilogue._replace(bias=shift))
        return on_link(x, link, feats, target)
    kernel = dense(kernel, mx.float32)
    edges, edge_taps = table.edges
    present = table.plans.setdefault("taps", Segments(edges.offsets, edge_taps, taps))
    energy = segment_sum((kernel * kernel).sum(axis=2).T, present)
    feats = gather_gemm(values.astype(mx.float32), kernel, table, groups) * mx.rsqrt(
        energy + max(eps, 1e-37)
    )
    return on_link(x, link, (feats if shift is None else feats + shift).astype(x.dtype), target)


def _up(x: SparseTensor, spec: KernelSpec, target: Target | None) -> Link:
    return link_up(sparse(x)._sites, spec, target_sites(x, target, spec, up=True))


@observed
def conv3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: TripleLike = _THREE,
    stride: TripleLike = 1,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
    coordinates: Target | None = None,
    convention: str = "lattice",
    groups: int = 1,
) -> SparseTensor:
    """``y[o] = bias + sum_j W_j x[o * stride + (j - h) * dilation - padding]``.

    Under ``convention='lattice'``, h centres each odd axis and the rows are the distinct
    ``floor(c / stride)``. Under ``'torch'``, h is 0 and the rows are every site whose window holds
    an input, as in dense PyTorch and spconv. ``coordinates`` names the output rows instead.
    """
    spec = kernel_spec(weight, kernel_size, stride, padding, dilation)
    link = link_down(
        sparse(x)._sites, spec, target_sites(x, coordinates, spec, up=False), convention
    )
    return convolve(x, link, weight, bias, groups, coordinates)


@observed
def subm_conv3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: TripleLike = _THREE,
    dilation: TripleLike = 1,
    groups: int = 1,
) -> SparseTensor:
    """A centred convolution with an odd kernel, on the input's own rows."""
    spec = kernel_spec(weight, kernel_size, dilation=dilation).require_submanifold()
    return convolve(x, link_down(sparse(x)._sites, spec), weight, bias, groups)


@observed
def conv_transpose3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: TripleLike = _TWO,
    stride: TripleLike = 2,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """Adds ``W_j x[c]`` at ``c * stride + j * dilation - padding``.

    The rows are every site reached, or ``coordinates``, such as a skip connection's tensor.
    """
    spec = kernel_spec(weight, kernel_size, stride, padding, dilation)
    return convolve(x, _up(x, spec, coordinates), weight, bias, groups, coordinates)


@observed
def generative_conv_transpose3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: TripleLike = _TWO,
    stride: TripleLike = 2,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """``conv_transpose3d`` without padding or dilation."""
    link = _up(x, kernel_spec(weight, kernel_size, stride), coordinates)
    return convolve(x, link, weight, bias, groups, coordinates)


@observed
def normalized_subm_conv3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: TripleLike = _THREE,
    dilation: TripleLike = 1,
    eps: float = 1e-8,
    groups: int = 1,
) -> SparseTensor:
    """``subm_conv3d`` divided by ``sqrt(Q + eps)`` before the bias.

    Q is each output channel's sum of squared weights over the taps that meet a row. A pointwise
    kernel is not normalised.
    """
    spec = kernel_spec(weight, kernel_size, dilation=dilation).require_submanifold()
    link, eps = link_down(sparse(x)._sites, spec), positive(eps, "eps")
    return convolve(x, link, weight, bias, groups, eps=None if spec.is_pointwise else eps)


@observed
def normalized_conv_transpose3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: TripleLike = _TWO,
    stride: TripleLike = 2,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
    eps: float = 1e-8,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """``conv_transpose3d``, normalised like ``normalized_subm_conv3d`` for every kernel size."""
    link = _up(x, kernel_spec(weight, kernel_size, stride, padding, dilation), coordinates)
    return convolve(x, link, weight, bias, groups, coordinates, positive(eps, "eps"))


@observed
def normalized_generative_conv_transpose3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: TripleLike = _TWO,
    stride: TripleLike = 2,
    eps: float = 1e-8,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """``normalized_conv_transpose3d`` without padding or dilation."""
    link = _up(x, kernel_spec(weight, kernel_size, stride), coordinates)
    return convolve(x, link, weight, bias, groups, coordinates, positive(eps, "eps"))
