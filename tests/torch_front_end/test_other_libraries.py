"""The libraries that cannot run here, against dense PyTorch and plain loops."""

from itertools import pairwise

import flash_attn
import flex_gemm
import MinkowskiEngine as ME
import numpy as np
import pointops
import pytest
import torch
import torch_cluster
import torch_geometric
import torch_scatter
import torchsparse
from MinkowskiEngine.modules.resnet_block import BasicBlock, Bottleneck
from torch.nn import functional as F
from torchsparse import nn as spnn

from support.torch_models import assert_same, assert_same_with_gradients, cells, ours

CELLS = cells(np.random.default_rng(0), 150, (6, 6, 6))


def dense(features, indices=CELLS, side=6):
    return ours.SparseConvTensor(features, indices, [side] * 3, 2).dense()


def at(grid, indices=CELLS):
    return grid.movedim(1, -1)[tuple(indices.long().T)]


def attended(q, k, v, scale, mask=0):
    weights = (torch.einsum("qhc,khc->hqk", q, k) * scale + mask).softmax(-1)
    return torch.einsum("hqk,khc->qhc", weights, v)


def test_attention_of_variable_length_with_shared_heads():
    mine, theirs = torch.tensor([0, 5, 5, 12]).int(), torch.tensor([0, 3, 4, 20]).int()

    def oracle(q, kv):
        k, v = kv.repeat_interleave(2, 2).unbind(1)
        spans = zip(pairwise(mine), pairwise(theirs))
        return torch.cat([attended(q[a:b], k[c:d], v[c:d], 0.3) for (a, b), (c, d) in spans])

    assert_same_with_gradients(
        lambda q, kv: flash_attn.flash_attn_varlen_kvpacked_func(
            q, kv, mine, theirs, 7, 16, 0.0, 0.3
        ),
        oracle,
        torch.randn(12, 4, 8),
        torch.randn(20, 2, 2, 8),
    )


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_batches(causal):
    mask = torch.full((3, 5), -torch.inf).triu(3) if causal else 0
    assert_same_with_gradients(
        lambda q, kv: flash_attn.flash_attn_kvpacked_func(q, kv, causal=causal),
        lambda q, kv: torch.stack([attended(a, *b.unbind(1), 0.25, mask) for a, b in zip(q, kv)]),
        torch.randn(2, 3, 2, 16),
        torch.randn(2, 5, 2, 2, 16),
    )


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_scatters_and_segments(reduce):
    index, ends = torch.tensor([0, 0, 0, 2, 3, 3]), torch.tensor([0, 3, 3, 4, 6])
    over = {"max": torch.amax, "min": torch.amin}.get(reduce) or getattr(torch, reduce)

    def oracle(x):
        return torch.stack([over(x[a:b], 0) if a < b else x[0] * 0 for a, b in pairwise(ends)])

    for function in (
        lambda x: torch_scatter.segment_csr(x, ends, reduce=reduce),
        lambda x: torch_scatter.segment_coo(x, index, reduce=reduce),
        lambda x: torch_scatter.scatter(
            x.flip(0).movedim(0, -1), index.flip(0), reduce=reduce
        ).movedim(-1, 0),
        lambda x: torch_geometric.utils.scatter(x, index, reduce=reduce),
    ):
        assert_same_with_gradients(function, oracle, torch.randn(6, 2, 3))


def test_extremes_give_their_first_row_and_softmax_sums_to_one():
    index = torch.tensor([2, 0, 2, 2])
    values, rows = torch_scatter.scatter_min(torch.tensor([5, 2**60 + 1, 3, 3]), index, dim_size=4)
    assert (values.tolist(), rows.tolist()) == ([2**60 + 1, 0, 3, 0], [1, 4, 2, 4])
    x = torch.tensor([900.0, -900, 901, 899])
    assert_same(torch_scatter.scatter_softmax(x, index, 0)[index == 2], x[index == 2].softmax(0))


def test_flex_gemms_convolution():
    assert_same_with_gradients(
        lambda x, w, b: flex_gemm.ops.spconv.sparse_submanifold_conv3d(
            x, CELLS, None, w, b, None, (1, 2, 1)
        )[0],
        lambda x, w, b: at(F.conv3d(dense(x), w.movedim(-1, 1), b, 1, (1, 2, 0), (1, 2, 1))),
        torch.randn(150, 3),
        torch.randn(5, 3, 3, 1, 3),
        torch.randn(5),
    )


@pytest.mark.parametrize("mode", ["trilinear", "nearest"])
def test_flex_gemms_sampling(mode):
    grid = torch.rand(2, 60, 3) * 8 - 1

    def sampled(x):
        places = (grid.flip(-1) / 3 - 1)[:, None, None]
        own = F.grid_sample(dense(x), places, mode.replace("tri", "bi"), align_corners=False)
        return own[:, :, 0, 0].mT

    assert_same_with_gradients(
        lambda x: flex_gemm.ops.grid_sample.grid_sample_3d(x, CELLS, None, grid, mode),
        lambda x: sampled(x) / sampled(torch.ones(150, 1)).clamp(min=1e-12),
        torch.randn(150, 3),
    )


def test_searches_stay_in_their_cloud():
    xyz, ends, feat = torch.rand(30, 3), torch.tensor([2, 30]).int(), torch.randn(30, 4)
    batch = pointops.offset2batch(ends)
    wanted = torch.cdist(xyz, xyz, compute_mode="donot_use_mm_for_euclid_dist")
    wanted = wanted.masked_fill(batch[:, None] != batch, 1e5).topk(3, largest=False)
    rows, distances = pointops.knn_query(3, xyz, ends)
    assert torch.equal(rows, wanted.indices.where(wanted.values < 1e5, -1).int())
    assert torch.allclose(distances, wanted.values, atol=1e-6)
    assert torch.equal(torch_cluster.knn(xyz, xyz, 3, batch, batch)[1], rows[rows >= 0])
    grouped, _ = pointops.knn_query_and_group(feat, xyz, ends, nsample=3, with_xyz=True)
    assert_same(grouped[2:], torch.cat([xyz[rows] - xyz[:, None], feat[rows]], -1)[2:])
    assert not grouped[:2, 2].any()
    assert_same(pointops.interpolation(xyz, xyz, feat, ends, ends), feat)
    chosen = pointops.farthest_point_sampling(xyz, ends, torch.tensor([1, 3]))
    assert chosen.tolist() == [0, 2, 2 + int((xyz[2:] - xyz[2]).norm(dim=1).argmax())]
    clusters = torch_geometric.nn.pool.voxel_grid(xyz, 0.5, batch, start=0)
    assert torch.equal(clusters, ((xyz * 2).long() * torch.tensor([1, 2, 4])).sum(1) + 8 * batch)


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, 1), (2, 2, 0), (3, 2, 1)])
def test_torchsparses_convolution_and_its_way_back(size, stride, padding):
    down, up = (
        spnn.Conv3d(3, 4, size, stride, padding, bias=True),
        spnn.Conv3d(4, 2, size, stride, transposed=True),
    )
    x = torchsparse.SparseTensor(coords=CELLS, feats=torch.randn(150, 3))
    y = down(x)
    z = up(y)
    # Odd kernels have x fastest, and even ones z.
    order = (2, 1, 0) if size % 2 else (0, 1, 2)
    first, second = (c.kernel.unflatten(0, (size,) * 3).permute(4, 3, *order) for c in (down, up))
    grid = F.conv3d(dense(x.F), first, down.bias, stride, padding)
    assert_same(y.F, at(grid, y.C))
    reached = F.conv3d(
        dense(torch.ones(150, 1)), torch.ones(1, 1, *[size] * 3), None, stride, padding
    )
    assert torch.equal(y.C, reached[:, 0].nonzero().int() if stride > 1 else CELLS)
    back = F.conv_transpose3d(dense(y.F, y.C, grid.shape[-1]), second.transpose(0, 1), None, stride)
    assert_same(z.F, at(back[..., padding:, padding:, padding:]))
    assert (y.s, z.s, torch.equal(z.C, CELLS)) == ((stride,) * 3, (1, 1, 1), True)


def test_norms_and_poolings_of_each_batch():
    x, norm = torch.randn(150, 6), spnn.GroupNorm(2, 6)
    parts = [x[CELLS[:, 0] == batch] for batch in (0, 1)]
    samples = [
        torchsparse.SparseTensor(p, CELLS[CELLS[:, 0] == i, 1:]) for i, p in enumerate(parts)
    ]
    collated = torchsparse.utils.collate.sparse_collate_fn([{"x": sample} for sample in samples])[
        "x"
    ]
    assert_same(norm(collated).F, torch.cat([F.group_norm(p.T[None], 2)[0].T for p in parts]))
    own = ME.SparseTensor(x, CELLS)
    assert_same(
        ME.MinkowskiInstanceNorm(6)(own).F,
        torch.cat([F.instance_norm(p.T[None], eps=1e-8)[0].T for p in parts]),
    )
    pooled = ME.MinkowskiGlobalMaxPooling()(own)
    assert_same(pooled.F, torch.stack([p.amax(0) for p in parts]))
    assert_same(ME.MinkowskiBroadcastAddition()(own, pooled).F, x + pooled.F[CELLS[:, 0]])
    means = ours.SparseGlobalAvgPool()(ours.SparseConvTensor(x, CELLS, [6] * 3, 2))
    assert_same(means, torch.stack([p.mean(0) for p in own.decomposed_features]))


def test_poolings_in_windows():
    x = -torch.rand(150, 2)
    own, theirs = ME.SparseTensor(x, CELLS), ours.SparseConvTensor(x, CELLS, [6] * 3, 2)
    present = dense(torch.ones(150, 1))
    means, maxima = (
        F.avg_pool3d(dense(x), 2) / F.avg_pool3d(present, 2),
        F.max_pool3d(dense(x) + present.log(), 2),
    )
    for grid, name, other in (
        (means, "Avg", ours.SparseAvgPool3d),
        (maxima, "Max", ours.SparseMaxPool3d),
    ):
        y, z = getattr(ME, f"Minkowski{name}Pooling")(2, 2, dimension=3)(own), other(2)(theirs)
        assert_same(y.F, at(grid, y.C // torch.tensor([1, 2, 2, 2])))
        assert_same(z.features, at(grid, z.indices))
    back = ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(y)
    assert_same(ME.cat(back, own).F[:, :2], at(maxima, CELLS // torch.tensor([1, 2, 2, 2])))


def test_a_field_goes_to_voxels_and_back():
    points = ME.utils.batched_coordinates(
        [np.array([[0.2], [-0.5], [0.9]]), torch.tensor([[0.5]])], torch.float32
    )
    field = ME.TensorField(torch.tensor([[1.0], [2], [5], [7]]), points)
    x = ME.MinkowskiFunctional.relu(field).sparse()
    assert (x.C.tolist(), x.F.T.tolist()) == ([[0, 0], [0, -1], [1, 0]], [[3, 2, 7]])
    assert ME.cat(x.slice(field), field).F.T.tolist() == [[3, 2, 3, 7], [1, 2, 5, 7]]
    found = ME.utils.sparse_quantize(
        np.array([[0.1], [3.0], [0.4]]),
        labels=np.array([1, 2, 3]),
        quantization_size=0.5,
        return_inverse=True,
    )
    assert [each.tolist() for each in found] == [[[0], [6]], [-100, 2], [0, 1, 0]]


def test_generating_pruning_and_the_union():
    x = ME.SparseTensor(
        torch.tensor([[1.0], [10]]), torch.tensor([[0, -2], [0, 4]]).int(), tensor_stride=2
    )
    grow = ME.MinkowskiGenerativeConvolutionTranspose(1, 1, kernel_size=2, stride=2, dimension=1)
    grow.kernel.data[:, 0, 0] = torch.tensor([1.0, 2])
    y = grow(x)
    assert (y.C[:, 1].tolist(), y.F[:, 0].tolist()) == ([-2, -1, 4, 5], [1, 2, 10, 20])
    kept = [ME.MinkowskiPruning()(y, mask) for mask in (y.F[:, 0] < 11, y.F[:, 0] > 1)]
    total = kept[0] + kept[1]
    assert (total.C[:, 1].tolist(), total.F[:, 0].tolist()) == ([-2, -1, 4, 5], [1, 4, 20, 20])
    assert total.dense(min_coordinate=torch.tensor([-2]))[0].flatten().tolist() == [
        1,
        4,
        0,
        0,
        0,
        0,
        20,
        20,
    ]


@pytest.mark.parametrize("block", [BasicBlock, Bottleneck])
def test_residual_blocks_have_the_librarys_names(block):
    skip = ME.MinkowskiConvolution(4, 2 * block.expansion, kernel_size=1, stride=2, dimension=3)
    layer, x = (
        block(4, 2, stride=2, downsample=skip, dimension=3),
        ME.SparseTensor(torch.randn(150, 4), CELLS),
    )
    relu = ME.MinkowskiReLU()
    y = layer.norm2(layer.conv2(relu(layer.norm1(layer.conv1(x)))))
    y = layer.norm3(layer.conv3(relu(y))) if block is Bottleneck else y
    assert_same(layer(x).F, relu(y + skip(x)).F)
    assert {"conv1.kernel", "norm2.bn.running_var"} <= layer.state_dict().keys()


def test_a_kernel_generator_stands_for_the_layers_own_arguments():
    cells = torch.tensor([[0, i % 4, i // 4, 0] for i in range(12)], dtype=torch.int32)
    x = ME.SparseTensor(torch.randn(12, 2), cells)
    window = ME.KernelGenerator(3, 2, 1, region_type=ME.RegionType(0), dimension=3)
    layer = ME.MinkowskiConvolution(2, 4, kernel_generator=window, dimension=3)
    plain = ME.MinkowskiConvolution(2, 4, 3, 2, dimension=3)
    plain.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x).F, plain(x).F)
    assert torch.equal(ME.MinkowskiUnion()(x, x).F, 2 * x.F)
    with pytest.raises(NotImplementedError, match="region_type"):
        ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
    with pytest.raises(ValueError, match="features come first"):
        ME.SparseTensor(cells, x.F)


def test_a_generative_layer_generates_with_a_kernel_generator_too():
    x = ME.SparseTensor(torch.ones(1, 2), torch.zeros(1, 4, dtype=torch.int32))
    coarse = ME.MinkowskiConvolution(2, 2, 2, 2, dimension=3)(x)
    window = ME.KernelGenerator(2, 2, dimension=3)
    layer = ME.MinkowskiGenerativeConvolutionTranspose(2, 2, kernel_generator=window, dimension=3)
    assert len(layer(coarse).F) == 8


def test_torchsparse_drops_no_negative_coordinate():
    x = torchsparse.SparseTensor(torch.ones(1, 1), torch.tensor([[0, -4, 0, 0]], dtype=torch.int32))
    with pytest.raises(ValueError, match="negative coordinates"):
        torchsparse.nn.Conv3d(1, 1, 3, stride=2)(x)
