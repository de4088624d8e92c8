"""Against the real spconv, which has a CPU build for x86 Linux."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import mlx_lattice
from benchmarks.torch_models import detector
from mlx_lattice import interop, models

from support.torch_models import assert_same, cells, in_order, ours

pytest.importorskip("spconv.core_cc")
real = pytest.importorskip("spconv.pytorch")


@pytest.fixture(autouse=True)
def _no_cuda_stream(monkeypatch):
    monkeypatch.setattr(real.ops, "get_current_stream", lambda: 0)


def random_network(library, seed):
    rng = np.random.default_rng(seed)
    axes, layers, ups, channels = int(rng.integers(1, 5)), [], [], 3

    def of(name):
        return getattr(library, f"{name}{axes}d")

    def sizes(*choices):
        return rng.choice(choices, axes).tolist()

    for level in range(2):
        width, bias = int(rng.choice([4, 9, 16])), bool(rng.integers(2))
        same = of("SubMConv")(channels, width, sizes(1, 3, 3), dilation=sizes(1, 1, 2), bias=bias)
        layers += [same, nn.BatchNorm1d(width), nn.Tanh()]
        size, key, kind = [2, *sizes(1, 2, 3)[1:]], f"key{level}", rng.choice(3, p=[0.6, 0.2, 0.2])
        window = {
            "stride": sizes(1, 2, 2),
            "padding": [rng.integers(k).item() for k in size],
            "indice_key": key,
        }
        if kind == 2:
            layers.append(of("SparseMaxPool")(size, algo=library.ConvAlgo.Native, **window))
        else:
            name = "SparseConvTranspose" if kind else "SparseConv"
            layers.append(
                of(name)(width, width, size, dilation=sizes(1, 1, 2), bias=bias, **window)
            )
        ups.append((size, key, bias))
        channels = width
    for size, key, bias in ups[::-1][: rng.integers(3)]:
        layers.append(of("SparseInverseConv")(channels, channels, size, key, bias=bias))
    return library.SparseSequential(*layers), [[300], [24, 19], [14, 13, 15], [13, 14, 13, 13]][
        axes - 1
    ]


def passes(library, network, features, indices, shape):
    features = features.clone().requires_grad_()
    y = network(library.SparseConvTensor(features, indices, shape, 2))
    rows, values = in_order(y.indices, y.features)
    loss = (values * torch.arange(values.numel()).view_as(values).sin()).sum()
    return (
        y.spatial_shape,
        rows,
        values,
        *torch.autograd.grad(loss, [features, *network.parameters()]),
    )


@pytest.mark.parametrize("repeats", [0, 60])
@pytest.mark.parametrize("seed", range(40))
def test_random_networks_agree_in_rows_values_and_gradients(seed, repeats):
    (theirs, shape), (own, _) = random_network(real, seed), random_network(ours, seed)
    own.load_state_dict(theirs.state_dict())
    rng = np.random.default_rng(seed)
    indices = cells(rng, [250, 250, 900, 4000][len(shape) - 1], shape)
    indices = torch.cat([indices, indices[rng.integers(0, 80, repeats)]])
    given = torch.randn(len(indices), 3), indices, shape
    got, want = passes(ours, own, *given), passes(real, theirs, *given)
    assert got[0] == want[0]
    assert torch.equal(got[1], want[1])
    assert_same(got[2], want[2])
    # The gradient of a bias before a norm is only rounding.
    largest = max(1, *(grad.abs().max() for grad in want[3:]))
    for mine, other in zip(got[3:], want[3:], strict=True):
        assert_same(mine / largest, other / largest)


def test_a_pooling_straight_on_repeated_rows_agrees():
    indices = torch.tensor([[0, 0], [0, 1], [0, 2], [0, 3], [0, 2], [1, 2], [0, 2]]).int()
    features = torch.tensor([[1.0], [2], [5], [5], [3], [4], [5]])
    got, want = (
        passes(lib, lib.SparseMaxPool1d(3, 1, 1), features, indices, [6]) for lib in (ours, real)
    )
    for mine, other in zip(got[1:], want[1:], strict=True):
        assert_same(mine, other)


def test_a_seed_gives_the_same_first_weights():
    def weights(library):
        torch.manual_seed(1)
        return library.SparseConv3d(4, 5, (3, 1, 2)).state_dict()

    torch.testing.assert_close(weights(ours), weights(real))


@pytest.mark.parametrize("limits", [(5, 100_000), (2, 300)])
def test_voxels_are_the_same_to_the_bit(limits):
    from cumm import tensorview
    from spconv.pytorch.utils import PointToVoxel
    from spconv.utils import Point2VoxelCPU3d

    points = (torch.randn(20_000, 4) * 2).round(decimals=2)  # many lie on an edge
    options = {
        "vsize_xyz": [0.1, 0.2, 0.3],
        "coors_range_xyz": np.array([-3, -2.4, -1, 3.04, 2, 2.2]),
    }
    options.update(
        num_point_features=4, max_num_points_per_voxel=limits[0], max_num_voxels=limits[1]
    )
    own, theirs = ours.PointToVoxel(**options), PointToVoxel(**options)
    assert own.grid_size == theirs.grid_size
    for got, want in zip(
        own.generate_voxel_with_id(points), theirs.generate_voxel_with_id(points), strict=True
    ):
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    given, theirs = tensorview.from_numpy(points.numpy()), Point2VoxelCPU3d(**options)
    for got, want in zip(
        ours.Point2VoxelCPU3d(**options).point_to_voxel(given), theirs.point_to_voxel(given)
    ):
        np.testing.assert_array_equal(got.numpy(), want.numpy(), strict=True)


def test_a_model_that_spconv_pickled_runs(tmp_path):
    (network, shape), rng = random_network(real, 5), np.random.default_rng(0)
    given = torch.randn(200, 3), cells(rng, 200, shape), shape, 2
    y = network(real.SparseConvTensor(*given))
    (tmp_path / "all").write_bytes(pickle.dumps((network, given, y.dense().detach())))
    (tmp_path / "load.py").write_text(
        "import pickle, spconv.pytorch as spconv, torch\n"
        "network, given, want = pickle.load(open('all', 'rb'))\n"
        "assert type(network).__module__.startswith('mlx_lattice')\n"
        "network.load_state_dict(network.state_dict())\n"
        "torch.testing.assert_close(network(spconv.SparseConvTensor(*given)).dense(), want)"
    )
    command = [sys.executable, "-m", "mlx_lattice.torch", "--replace", "spconv", "load.py"]
    subprocess.run(command, cwd=tmp_path, check=True)


def test_an_installed_package_is_left_alone():
    assert "spconv" not in mlx_lattice.torch.install()
    assert real.SubMConv3d is not ours.SubMConv3d
    with pytest.raises(ValueError, match="imported already"):
        mlx_lattice.torch.install(replace=["spconv"])


def test_the_second_backbone_loads_openpcdets_weights():
    theirs, indices = detector(real).eval(), cells(np.random.default_rng(0), 3000, (40, 24, 32))
    for name, buffer in theirs.named_buffers():
        if name.endswith("running_var"):
            buffer.uniform_(0.01, 0.05)
    features = torch.randn(3000, 4)
    want = theirs(real.SparseConvTensor(features, indices, [41, 24, 32], 2)).dense().flatten(1, 2)
    model = models.SECONDBackbone(4, (32, 24, 40), variant="openpcdet").eval()
    state = {f"backbone_3d.{key}": value for key, value in theirs.state_dict().items()}
    interop.load_state_dict(
        model, state, "spconv", rename=lambda key: key.removeprefix("backbone_3d.")
    )
    got = model(mlx_lattice.SparseTensor(indices[:, [0, 3, 2, 1]].numpy(), features.numpy()))
    assert want.abs().max() > 1
    assert_same(torch.tensor(got.tolist()), want.permute(0, 3, 2, 1))
