"""Each sparse op beside its dense counterpart, on one small grid with holes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from .. import events, ops
from ..core.quantized import quantize_weight
from ..core.tensor import SparseTensor
from ..kernels import to_numpy
from . import reference

_SHAPE, _C = (2, 4, 6, 4), 5

type Function = Callable[..., mx.array]


@dataclass(frozen=True)
class Case:
    """Two functions of the same arrays that must agree, in value and in gradient."""

    name: str
    sparse: Function
    dense: Function
    arrays: tuple[mx.array, ...]


class _Grid:
    """Rows, and the way between their features and a zero-filled ``(B, X, Y, Z, C)`` grid."""

    def __init__(self, occupied: Any, stride: int = 1) -> None:
        self.coords, self.shape, self.stride = np.argwhere(occupied), occupied.shape, stride
        self.mask = mx.array(occupied.astype(np.float32))[..., None]
        self._at = tuple(mx.array(column) for column in self.coords.T.copy())

    def tensor(self, feats: mx.array) -> SparseTensor:
        return SparseTensor(self.coords, feats, self.stride)

    def dense(self, feats: mx.array) -> mx.array:
        return mx.zeros((*self.shape, feats.shape[1])).at[self._at].add(feats)

    def rows(self, dense: mx.array) -> mx.array:
        return dense[self._at]

    def ordered(self, y: SparseTensor) -> mx.array:
        """The features of a result that must have exactly these rows."""
        found = np.array(y.coords)
        order = np.lexsort(found.T[::-1])
        if not np.array_equal(found[order], self.coords):
            raise ValueError("the result has the wrong rows")
        return y.feats[mx.array(order)]


def _convolve(grid: mx.array, weight: mx.array, padding: int) -> mx.array:
    """A 3-D cross-correlation, as a sum of the catalogue's 2-D ones."""
    padded = mx.pad(grid, [(0, 0), *[(padding, padding)] * 3, (0, 0)])
    depth = padded.shape[1] - weight.shape[1] + 1
    slabs = (
        padded[:, j : j + depth].flatten(0, 1).transpose(0, 3, 1, 2) for j in range(weight.shape[1])
    )
    planes = [
        reference.convolve_scalesim(s, weight[:, j].transpose(0, 3, 1, 2))
        for j, s in enumerate(slabs)
    ]
    return mx.unflatten(mx.stack(planes).sum(0).transpose(0, 2, 3, 1), 0, (grid.shape[0], depth))


def _pool(grid: mx.array, kernel: Callable[..., mx.array]) -> mx.array:
    """2x2x2 pooling, as two of the catalogue's 2-D ones."""
    across = kernel(grid.transpose(0, 4, 1, 2, 3).flatten(0, 1))
    along = kernel(across.swapaxes(1, 2), (2, 1)).swapaxes(1, 2)
    return mx.unflatten(along, 0, (grid.shape[0], -1)).transpose(0, 2, 3, 4, 1)


def _enlarge(grid: mx.array) -> mx.array:
    return mx.repeat(mx.repeat(mx.repeat(grid, 2, 1), 2, 2), 2, 3)


def _transpose(grid: mx.array, weight: mx.array) -> mx.array:
    b, x, y, z, _ = grid.shape
    taps = reference.matrix_multiply(grid, weight.flatten(0, 3).T).reshape(b, x, y, z, -1, 2, 2, 2)
    return taps.transpose(0, 1, 5, 2, 6, 3, 7, 4).reshape(b, 2 * x, 2 * y, 2 * z, -1)


class _Cases:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.here, self.there = (self.rng.random(_SHAPE) < 0.75 for _ in range(2))
        self.here[:, :2, :2, :2] = False
        parents = self.here.reshape(2, 2, 2, 3, 2, 2, 2).any(axis=(2, 4, 6))
        self.fine, self.coarse = _Grid(self.here), _Grid(parents, 2)
        self.grown = _Grid(parents.repeat(2, 1).repeat(2, 2).repeat(2, 3))
        self.x = self.values(len(self.fine.coords), _C)
        self.y = self.values(len(self.coarse.coords), _C)

    def values(self, *shape: int) -> mx.array:
        """Clear of zero and distinct even in float16, with all of float32's digits in use."""
        steps = self.rng.permutation(int(np.prod(shape))).reshape(shape)
        centred = steps - steps.size // 2 + self.rng.uniform(0.4, 0.6, shape)
        return mx.array(centred / 2 ** (steps.size.bit_length() - 2)).astype(mx.float32)

    def gridded(
        self, name: str, source: _Grid, out: _Grid, sparse: Any, dense: Function, *more: mx.array
    ) -> Case:
        return Case(
            name,
            lambda feats, *rest: out.ordered(sparse(source.tensor(feats), *rest)),
            lambda feats, *rest: out.rows(dense(source.dense(feats), *rest)),
            (self.y if source is self.coarse else self.x, *more),
        )

    def convolutions(self) -> Iterator[Case]:
        fine, coarse, case = self.fine, self.coarse, self.gridded
        three, two, bias = self.values(7, 3, 3, 3, _C), self.values(34, 2, 2, 2, _C), self.values(7)
        yield case(
            "subm_conv3d",
            fine,
            fine,
            ops.subm_conv3d,
            lambda g, w, b: _convolve(g, w, 1) + b,
            three,
            bias,
        )
        yield case(
            "conv3d",
            fine,
            coarse,
            partial(ops.conv3d, stride=2),
            lambda g, w: _convolve(g, w, 0)[:, ::2, ::2, ::2],
            two,
        )
        yield case(
            "conv_transpose3d",
            coarse,
            fine,
            partial(ops.conv_transpose3d, coordinates=fine.coords),
            _transpose,
            two,
        )
        yield case(
            "generative_conv_transpose3d",
            coarse,
            self.grown,
            ops.generative_conv_transpose3d,
            _transpose,
            two,
        )
        yield case(
            "depthwise subm_conv3d",
            fine,
            fine,
            partial(ops.subm_conv3d, groups=_C),
            lambda g, w: _convolve(g, w * mx.eye(_C)[:, None, None, None], 1),
            self.values(_C, 3, 3, 3, 1),
        )
        present = mx.repeat(fine.mask, _C, 4)
        yield case(
            "normalized_subm_conv3d",
            fine,
            fine,
            ops.normalized_subm_conv3d,
            lambda g, w: _convolve(g, w, 1) / mx.sqrt(_convolve(present, w * w, 1) + 1e-8),
            three,
        )
        matrix = self.values(7, 32)
        unpacked = mx.dequantize(*mx.quantize(matrix, 32, 4), group_size=32, bits=4)
        yield Case(
            "int4 linear",
            lambda x: ops.linear_features(x, quantize_weight(matrix)),
            lambda x: reference.matrix_multiply(x, unpacked.T),
            (self.values(9, 32),),
        )

    def pooling(self) -> Iterator[Case]:
        fine, coarse, case = self.fine, self.coarse, self.gridded
        mean = partial(_pool, kernel=reference.avg_pooling)
        share = _pool(fine.mask, reference.avg_pooling)
        yield case("sum_pool3d", fine, coarse, ops.sum_pool3d, lambda g: 8 * mean(g))
        yield case(
            "avg_pool3d", fine, coarse, ops.avg_pool3d, lambda g: mean(g) / mx.maximum(share, 1 / 8)
        )
        yield case(
            "max_pool3d",
            fine,
            coarse,
            ops.max_pool3d,
            lambda g: _pool(g - 9 * (1 - fine.mask), reference.max_pooling),
        )
        yield case("pool_transpose3d", coarse, self.grown, ops.pool_transpose3d, _enlarge)
        tent = mx.array(np.einsum("i,j,k", *[[0.5, 1, 0.5]] * 3).astype(np.float32))[
            None, ..., None
        ]

        def smooth(grid: mx.array) -> mx.array:
            spaced = mx.zeros((*_SHAPE, grid.shape[4])).at[:, ::2, ::2, ::2].add(grid)
            return _convolve(spaced, tent * mx.eye(grid.shape[4])[:, None, None, None], 1)

        yield case(
            "trilinear_upsample3d",
            coarse,
            fine,
            lambda x: ops.trilinear_upsample3d(x, fine.coords),
            lambda g: smooth(g) / mx.maximum(smooth(coarse.mask), 1e-3),
        )
        pooled: dict[str, Function] = {
            "sum": lambda g: g.sum((1, 2, 3)),
            "avg": lambda g: g.sum((1, 2, 3)) / fine.mask.sum((1, 2, 3)),
            "max": lambda g: (g - 9 * (1 - fine.mask)).max((1, 2, 3)),
        }
        for mode, dense in pooled.items():
            yield Case(
                f"global_{mode}_pool",
                partial(lambda m, x: ops.global_pool(fine.tensor(x), mode=m), mode),
                partial(lambda f, x: f(fine.dense(x)), dense),
                (self.x,),
            )
        yield case(
            "broadcast",
            fine,
            fine,
            ops.broadcast,
            lambda g, rows: g + reference.broadcast_to_dim(rows[:, None, None, None], g.shape),
            self.values(2, _C),
        )
        batches = fine.coords[:, 0]
        yield case(
            "voxelize",
            fine,
            _Grid(to_numpy(coarse.mask[..., 0]) > 0),
            lambda x: ops.voxelize(fine.coords[:, 1:], x.feats, 2, batch_indices=batches),
            lambda g: mean(g) / mx.maximum(share, 1 / 8),
        )
        yield case(
            "devoxelize",
            fine,
            fine,
            lambda x: x.replace(
                feats=ops.devoxelize(
                    fine.coords[:, 1:] + 0.5, x, batch_indices=batches, convention="lattice"
                )
            ),
            lambda g: _convolve(
                g, mx.ones((_C, 2, 2, 2, 1)) * mx.eye(_C)[:, None, None, None] / 8, 1
            )[:, 1:, 1:, 1:],
        )

    def joins(self) -> Iterator[Case]:
        fine, other = self.fine, _Grid(self.there)
        either, both = _Grid(self.here | self.there), _Grid(self.here & self.there)
        z = self.values(len(other.coords), _C) + 3
        for name, out, sparse, dense in (
            ("sparse_add", either, ops.sparse_add, reference.vector_add),
            ("sparse_sub", either, ops.sparse_sub, reference.vector_sub),
            ("sparse_mul", both, ops.sparse_mul, reference.vector_mul),
            (
                "sparse_div",
                both,
                ops.sparse_div,
                lambda a, b: reference.vector_div(a, b + 1 - other.mask),
            ),
            (
                "sparse_maximum",
                both,
                lambda a, b: ops.sparse_maximum(a, b - 30),
                lambda a, b: mx.maximum(a, b - 30),
            ),
            (
                "sparse_minimum",
                both,
                lambda a, b: ops.sparse_minimum(a + 30, b),
                lambda a, b: mx.minimum(a + 30, b),
            ),
            (
                "cat",
                either,
                lambda a, b: ops.cat([a, b], join="outer"),
                lambda a, b: mx.concatenate([a, b], 4),
            ),
            ("reindex_sparse", other, ops.reindex_sparse, lambda a, b: a),
            (
                "prune_mask",
                both,
                lambda a, b: ops.prune_mask(a, self.there[self.here]),
                lambda a, b: a,
            ),
        ):
            yield self.gridded(
                name,
                fine,
                out,
                partial(lambda f, x, z: f(x, other.tensor(z)), sparse),
                partial(lambda f, g, z: f(g, other.dense(z)), dense),
                z,
            )

    def rowwise(self) -> Iterator[Case]:
        gain, shift, first = self.values(_C), self.values(_C), int(self.here[0].sum())

        def by_sample(x: mx.array, w: mx.array, b: mx.array) -> mx.array:
            return mx.concatenate(
                [reference.instance_norm(s[None], w, b, axis=-1)[0] for s in (x[:first], x[first:])]
            )

        pairs: dict[str, tuple[Any, Function, tuple[mx.array, ...]]] = {
            name: (getattr(ops, name), getattr(reference, name), ())
            for name in ("relu", "sigmoid", "tanh", "elu", "selu", "binary_step")
        }
        pairs |= {
            "leaky_relu": (partial(ops.leaky_relu, negative_slope=0.1), reference.leaky_relu, ()),
            "prelu": (ops.prelu, reference.parametric_relu, (gain,)),
            "silu": (ops.silu, lambda x: x * reference.sigmoid(x), ()),
            "gelu": (
                partial(ops.gelu, approximate="fast"),
                lambda x: x * reference.sigmoid(1.702 * x),
                (),
            ),
            "softplus": (ops.softplus, lambda x: -mx.log(reference.sigmoid(-x)), ()),
            "linear": (
                ops.linear,
                lambda x, w: reference.matrix_multiply(x, w.T),
                (self.values(9, _C),),
            ),
            "batch_norm": (
                lambda x, w, b: ops.batch_norm(x, weight=w, bias=b),
                lambda x, w, b: reference.batch_norm(x, w, b, b, w)[0],
                (gain, shift),
            ),
            "layer_norm": (
                lambda x, w, b: ops.layer_norm(x, weight=w, bias=b),
                reference.layer_norm,
                (gain, shift),
            ),
            "rms_norm": (lambda x, w: ops.rms_norm(x, weight=w), reference.rms_norm, (gain,)),
            "instance_norm": (
                lambda x, w, b: ops.instance_norm(x, weight=w, bias=b),
                by_sample,
                (gain, shift),
            ),
        }
        for name, (sparse, dense, more) in pairs.items():
            yield Case(
                name,
                partial(lambda f, x, *rest: f(self.fine.tensor(x), *rest).feats, sparse),
                dense,
                (self.x, *more),
            )

    def transformer(self) -> Iterator[Case]:
        rows, labels = len(self.x), self.fine.coords[:, 1]
        apart = mx.array(np.where(self.fine.coords[:, None, 0] == self.fine.coords[:, 0], 0, -1e9))

        def attention(*qkv: mx.array) -> mx.array:
            q, k, v = (x.swapaxes(0, 1) for x in qkv)
            weights = mx.softmax(q @ k.swapaxes(1, 2) / q.shape[2] ** 0.5 + apart, axis=2)
            return (weights @ v).swapaxes(0, 1)

        yield Case(
            "segment_attention",
            lambda q, k, v: ops.segment_attention(
                q, k, v, ops.cloud_groups(self.fine.tensor(self.x))
            ),
            attention,
            tuple(self.values(rows, 2, _C) for _ in range(3)),
        )
        yield Case(
            "softmax", ops.softmax, lambda x: mx.exp(x) / mx.exp(x).sum(1, keepdims=True), (self.x,)
        )
        yield Case(
            "cross_entropy",
            lambda x: ops.cross_entropy(x, labels, reduction="none"),
            lambda x: mx.logsumexp(x, axis=1) - (x * mx.eye(_C)[mx.array(labels)]).sum(1),
            (self.x,),
        )

    def event_products(self) -> Iterator[Case]:
        grid = _Grid(self.rng.random((90, 70)) < 0.3)
        matrix = events.CSR.from_coo(1.0, grid.coords[:, 0], grid.coords[:, 1], shape=grid.shape)
        random = events.JITCScalar(0.5, 0.2, 1, shape=grid.shape)
        for name, firing in (("pushed", 0.02), ("pulled", 1.0)):
            x = self.values(70, 2) * mx.array(self.rng.random((70, 2)) < firing)  # type: ignore[arg-type]
            yield Case(
                f"CSR product, {name}",
                lambda w, x: matrix.with_data(w) @ x,
                lambda w, x: reference.matrix_multiply(grid.dense(w[:, None])[..., 0], x),
                (self.values(matrix.nse), x),
            )
        drawn = events.JITCNormal(0.5, 2.0, 0.2, 1, shape=grid.shape)
        yield Case(
            "JITCNormal product",
            lambda x: drawn @ x,
            lambda x: reference.dot_product(drawn.todense(), x),
            (self.values(70),),
        )
        fired = mx.arange(90) % 3 == 0
        yield Case(
            "plasticity",
            lambda w, trace: matrix.with_data(w).update_on_pre(fired, trace).data,
            lambda w, trace: w + (fired[:, None] * trace)[tuple(mx.array(grid.coords[:, :2].T))],
            (self.values(matrix.nse), self.values(70)),
        )
        yield Case(
            "JITCScalar product",
            lambda x: random @ x,
            lambda x: reference.dot_product(random.todense(), x),
            (self.values(70),),
        )


def _long_sums() -> Iterator[Case]:
    """Thousands of terms of one sign, to which a sum in half precision would stop adding."""
    rng, terms = np.random.default_rng(0), 4096

    def positive(*shape: int) -> mx.array:
        return mx.array(rng.uniform(0.5, 1, shape).astype(np.float32))

    pair, line = _Grid(np.ones((1, 2, 1, 1), bool)), _Grid(np.ones((1, terms, 1, 1), bool))
    yield Case(
        "long convolution",
        lambda x, w: ops.conv3d(pair.tensor(x), w, stride=(2, 1, 1)).feats,
        lambda x, w: reference.matrix_multiply(x.reshape(1, -1), w.flatten(1).T),
        (positive(2, terms // 2), positive(3, 2, 1, 1, terms // 2)),
    )
    yield Case(
        "long pooling",
        lambda x: ops.global_sum_pool(line.tensor(x)),
        lambda x: x.sum(0, keepdims=True),
        (positive(terms, 2),),
    )
    # The mean gives every row one cotangent, so the weight gradient's terms share a sign.
    yield Case(
        "long weight gradient",
        lambda x, w: (
            ops.conv3d(line.tensor(x), w, stride=(2, 1, 1)).feats.astype(mx.float32).mean(0)
        ),
        lambda x, w: reference.matrix_multiply(x.reshape(-1, 4), w.flatten(1).T).mean(0),
        (positive(terms, 2), positive(3, 2, 1, 1, 2)),
    )


def cases() -> Iterator[Case]:
    made = _Cases()
    families = made.convolutions, made.pooling, made.joins, made.rowwise, made.transformer
    for family in (*families, made.event_products):
        yield from family()
    yield from _long_sums()
