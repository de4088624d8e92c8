import copy
import gc
import warnings
import weakref

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from lattice_contract import LATTICE_DIALECT
from mlx.optimizers import Adam

from mlx_lattice import SparseTensor, artifact, extend, kernels, nn, ops, training, use_backend
from mlx_lattice.models import MinkUNet

from support import assert_close, f64, randn, random_tensor, sites, values


class Model(mlx.nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, *inputs):
        return self.function(self, *inputs)


@extend.primitive
def convex_blur(x):
    return x.with_values(x.values / 2)


def everything(m, x, skip, points, batches, active):
    """Calls every op of the dialect."""
    y = m.norms(m.convs(x)) * 2 - m.shift
    grid = {"batch_indices": batches, "origin": (1e-5, 0, 0)}
    voxels = ops.voxelize(
        points, ops.embedding_lookup(batches, m.table), 0.7, active_rows=active, **grid
    )
    ups = [up(y, skip) + up(y) for up in m.ups] + [m.target(x, coordinates=y) * ops.max_pool3d(x)]
    joined = ops.cat([ops.reindex_sparse(ups[0], voxels, fill=0.25), *ups[1:-1]], join="outer")
    masked = ops.sparse_binary(voxels, skip, "maximum", lhs_fill=-np.inf, rhs_fill=1e-20)
    sampled = ops.devoxelize(
        points, joined, 0.7, point_active_rows=active, convention="lattice", **grid
    )
    scores = ops.softmax(m.head(ops.global_avg_pool(ups[-1], batch_size=3)))
    return masked, sampled, joined.replace(feats=ops.elementwise(joined.feats, kind="exp")), scores


def everything_model():
    sequence = mlx.nn.Sequential
    ups = [
        nn.ConvTranspose3d(4, 2, kernel_size=3, padding=1),
        nn.NormalizedConvTranspose3d(4, 2),
        nn.PoolTranspose3d(),
        nn.TrilinearUpsample3d(),
        Model(
            lambda m, x, *target: ops.generative_conv_transpose3d(
                x, m.w, coordinates=[*target, None][0]
            ),
            w=mx.ones((2, 2, 2, 2, 4)),
        ),
        Model(
            lambda m, x, *_: ops.normalized_generative_conv_transpose3d(x, m.w, eps=1e-13),
            w=mx.ones((8, 4, 2)),
        ),
    ]
    return Model(
        everything,
        convs=sequence(
            nn.SubmConv3d(4, 4, groups=2),
            nn.GELU(),
            nn.NormalizedSubmConv3d(4, 4),
            nn.Dropout(),
            nn.Conv3d(4, 4, stride=2),
        ),
        norms=sequence(
            nn.BatchNorm(4), nn.LayerNorm(4, bias=False), nn.RMSNorm(4), nn.Linear(4, 4), nn.Tanh()
        ),
        ups=ups,
        target=nn.Conv3d(4, 4, stride=2, padding=1, convention="torch"),
        head=nn.Linear(4, 3),
        table=mx.random.normal((3, 2)),
        shift=mx.arange(4.0),
    )


def everything_inputs(seed):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng, 20, 4, padding=2, extent=2)
    skip = random_tensor(rng, 15, 2, padding=1, extent=2)
    return x, skip, randn(rng, 12, 3), mx.array(rng.integers(0, 3, 12), mx.int32), mx.array([10])


def assert_same(got, want):
    if isinstance(want, SparseTensor):
        assert (sites(got), got.stride) == (sites(want), want.stride)
        got, want = values(got), values(want)
    np.testing.assert_allclose(f64(got), f64(want), rtol=1e-5, atol=1e-5)


def test_a_model_with_every_op_replays_on_other_inputs(tmp_path):
    model = everything_model()
    written = artifact.export_lattice_artifact(model, everything_inputs(0), tmp_path / "all")
    assert set(artifact.lattice_graph_operation_names(written.graph)) == {
        f"lattice.{name}" for name in LATTICE_DIALECT.ops
    }
    assert model.training
    program = artifact.load_lattice_program(tmp_path / "all", "lattice")
    inputs = everything_inputs(1)
    model.eval()
    for got, want in zip(program(*inputs), model(*inputs), strict=True):
        assert_same(got, want)
    assert next(
        op.attrs["eps"] for op in program.plan.ops if "normalized_gen" in op.name
    ) == np.float32(1e-13)


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_trained_unet_gives_the_same_output_on_another_cloud(tmp_path, bits):
    rng, model, optimizer = np.random.default_rng(0), MinkUNet(3, 4, (8, 16, 40)), Adam(1e-2)
    x, other = (random_tensor(rng, 400, 3, extent=6) for _ in range(2))
    batch = training.Batch(
        x, mx.eye(4)[mx.array(rng.integers(0, 4, x.capacity))], mx.arange(x.capacity)
    )
    for _ in range(5):
        training.train_step(model, optimizer, batch, mx.ones(4))
    model.eval()
    if bits:
        mlx.nn.quantize(model, bits=bits)
    written = artifact.export_lattice_artifact(model, x, tmp_path)
    assert written.weights["head.weight.weight" if bits else "head.weight"].dtype == (
        mx.uint32 if bits else mx.float32
    )
    program = artifact.load_lattice_program(tmp_path)
    assert_same(program(x=other), model(other))
    assert_same(program(other.coords, other.feats, other.active_rows), model(other))
    got, want = (
        mx.grad(lambda f, run=run: run(other.replace(feats=f)).feats.sum())(other.feats)
        for run in (program, model)
    )
    assert_close(got, want)


def test_half_precision(tmp_path):
    model, x = MinkUNet(3, 4, (8, 8)), random_tensor(np.random.default_rng(0), 50, 3, mx.float16)
    model.eval()
    artifact.export_lattice_artifact(model, x, tmp_path)
    y = artifact.load_lattice_program(tmp_path)(x)
    assert y.dtype == mx.float16
    assert_close(y.feats, model(x).feats, mx.float16)


def test_sparse_tensors_are_logical_on_both_sides_and_are_not_kept(tmp_path):
    x = random_tensor(np.random.default_rng(0), 9, 2, stride=2)
    artifact.export_lattice_artifact(nn.SubmConv3d(2, 2), x, tmp_path)
    program = artifact.load_lattice_program(tmp_path)
    assert (
        sites(program(x))
        == sites(program(x.coords * mx.array([1, 2, 2, 2]), x.feats, x.active_rows))
        == sites(x)
    )
    with pytest.raises(ValueError, match=r"must have stride \(2, 2, 2\)"):
        program(x.replace(stride=1))
    with pytest.raises(ValueError, match="both as a SparseTensor and as x_active"):
        program(x=x, x_active=x.active_rows)
    held = weakref.ref(x.coordinates)
    del x
    gc.collect()
    assert held() is None


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (Model(lambda m, x: x.replace(feats=mx.sin(x.feats))), r"layers.1 \(Model\): a raw MLX op"),
        (
            Model(lambda m, x: ops.relu(x.replace(feats=x.feats + 1))),
            r"layers.1 \(Model\): a raw MLX op",
        ),
        (Model(lambda m, x: x.astype(mx.float16)), r"layers.1 \(Model\): a raw MLX op"),
        (
            Model(lambda m, x: m.raw(ops.global_sum_pool(x)), raw=mlx.nn.Linear(2, 2)),
            r"layers.1.raw \(Linear\)",
        ),
        (Model(lambda m, x: x * x.feats.mean()), "depends on the input"),
        (Model(lambda m, x: x / x.capacity), "depends on the input"),
        (Model(lambda m, x: x / x), r"layers.1 \(Model\): the dialect has no sparse div"),
        (Model(lambda m, x: ops.crop(x, min_coord=0, max_coord=1)), "has no crop"),
        (
            Model(lambda m, x: ops.relu(x.replace(coords=x.coords + 1))),
            "coordinates that do not come from the inputs",
        ),
        (nn.ELU(), r"layers.1 \(ELU\): the lattice dialect has no elu"),
        (nn.InstanceNorm(2), r"\(InstanceNorm\): the lattice dialect has no"),
        (nn.BatchNorm(2, track_running_stats=False), r"layers.1 \(BatchNorm\)"),
        (Model(lambda m, x: convex_blur(x)), r"layers.1 \(Model\): .* has no convex_blur"),
        (
            mlx.nn.Sequential(nn.Conv3d(2, 2, convention="torch"), nn.MaxPool3d(kernel_size=3)),
            r"\(MaxPool3d\): one graph cannot hold both",
        ),
    ],
)
def test_what_the_dialect_lacks_is_refused_by_layer(tmp_path, layer, cause):
    model = mlx.nn.Sequential(nn.Linear(2, 2), layer, nn.ReLU())
    with pytest.raises(ValueError, match=cause):
        artifact.export_lattice_artifact(
            model, random_tensor(np.random.default_rng(0), 9, 2), tmp_path / "out"
        )
    assert not list(tmp_path.iterdir())


def test_names_stay_text(tmp_path):
    name = 'a" = 0.0 : f32}\n\\é'
    model = Model(lambda m, x: m[name](x), **{name: nn.Linear(2, 2)})
    x = random_tensor(np.random.default_rng(0), 5, 2)
    artifact.export_lattice_artifact(model, x, tmp_path)
    program = artifact.load_lattice_program(tmp_path)
    assert f"{name}.weight" in program.weights
    assert_same(program(x), model(x))


@pytest.mark.parametrize("reused", range(4))
def test_fusing_a_norm_keeps_every_value_that_is_read_again(tmp_path, reused):
    def chain(m, x, other):
        normed = m.norm(x)
        total = normed + other
        y = ops.relu(total)
        return (y, *[(), (normed,), (total,), (ops.reindex_sparse(other, total),)][reused])

    rng, model = np.random.default_rng(0), Model(chain, norm=nn.BatchNorm(2))
    inputs = random_tensor(rng, 20, 2, padding=2, extent=2), random_tensor(rng, 20, 2, extent=2)
    artifact.export_lattice_artifact(model, inputs, tmp_path)
    program = artifact.load_lattice_program(tmp_path)
    assert any(len(op.results) == 2 for op, *_ in program._steps) == (reused in (0, 3))
    model.eval()
    got = program(*inputs)
    for pair in zip(got if reused else [got], model(*inputs), strict=True):
        assert_same(*pair)


def exported(model, x, folder, **options):
    artifact.export_lattice_artifact(model, x, folder)
    return artifact.load_lattice_program(folder, **options)


def test_a_marked_composite_op_exports_as_its_parts(tmp_path):
    @extend.primitive
    def convolve_twice(x, layer):
        return ops.relu(layer(layer(x)))

    model = Model(lambda m, x: convolve_twice(x, m.conv), conv=nn.SubmConv3d(2, 2))
    x = random_tensor(np.random.default_rng(0), 30, 2)
    assert_same(exported(model, x, tmp_path)(x), model(x))


@pytest.mark.parametrize(
    "rest",
    [
        lambda: nn.MaxPool3d(kernel_size=3, padding=1, convention="torch"),
        lambda: nn.Conv3d(2, 2, stride=2),
        lambda: nn.Conv3d(2, 2, kernel_size=(3, 2, 1), padding=1, convention="lattice"),
        lambda: nn.ConvTranspose3d(2, 2, kernel_size=3),
        lambda: nn.ConvBlock(nn.Conv3d(2, 2, dilation=2, convention="torch")),
    ],
)
def test_layers_of_the_torch_convention_export_beside_any_other(tmp_path, rest):
    model = mlx.nn.Sequential(nn.Conv3d(2, 2, stride=2, padding=1, convention="torch"), rest())
    x, other = (random_tensor(np.random.default_rng(seed), 30, 2) for seed in (0, 1))
    program = exported(model.eval(), x, tmp_path)
    assert_same(program(other), model(other))
    with pytest.raises(ValueError, match="written for convention='torch'"):
        artifact.load_lattice_program(tmp_path, "lattice")


def test_a_transposed_layer_that_the_torch_reading_would_redirect_is_refused(tmp_path):
    down = nn.Conv3d(2, 2, stride=2, padding=1, convention="torch")
    model = mlx.nn.Sequential(down, nn.ConvTranspose3d(2, 2, kernel_size=3, padding=1))
    with pytest.raises(ValueError, match="needs a target"):
        exported(model, random_tensor(np.random.default_rng(0), 30, 2), tmp_path)


def test_export_refuses_a_program_that_would_drop_empty_last_batches(tmp_path):
    x = SparseTensor([[0, 0, 0, 0], [0, 1, 0, 0]], [[1.0], [2.0]], batch_counts=(2, 0))
    with pytest.raises(ValueError, match="pass batch_size"):
        exported(nn.GlobalSumPool(), x, tmp_path)
    fixed = Model(lambda m, x: ops.global_sum_pool(x, batch_size=2))
    assert exported(fixed, x, tmp_path)(x).tolist() == [[3], [0]]


@pytest.mark.parametrize("dimension", [1, 2, 4])
def test_other_dimensions_are_refused_by_name(tmp_path, dimension):
    x = SparseTensor(np.eye(2, dimension + 1, dtype=int), np.ones((2, 2)), dimension=dimension)
    with pytest.raises(ValueError, match=f"three dimensions, but here dimension={dimension}"):
        exported(nn.SubmConv(2, 2, dimension=dimension), x, tmp_path)


def test_a_program_runs_each_block_as_one_kernel(tmp_path, monkeypatch):
    model, x = MinkUNet(2, 2, (4, 6)).eval(), random_tensor(np.random.default_rng(0), 30, 2)
    program, want = exported(model, x, tmp_path), model(x)
    monkeypatch.delattr(kernels, "finish")
    with use_backend("native"):
        assert_same(program(x), want)


@pytest.mark.parametrize(
    "function",
    [lambda _, x: ops.global_avg_pool(x, batch_size=x.batch_size), lambda _, x: x * x.batch_size],
)
@pytest.mark.parametrize("batches", [(0,), (0, 1)])
def test_the_number_of_batches_is_not_frozen_silently(tmp_path, function, batches):
    x = random_tensor(np.random.default_rng(0), 20, 2, batches=batches)
    with pytest.raises(ValueError, match="number of batches"):
        artifact.export_lattice_artifact(Model(function), x, tmp_path / "a")
    fixed = Model(lambda _, x: ops.global_avg_pool(x, batch_size=len(batches)))
    with warnings.catch_warnings(action="error"):
        artifact.export_lattice_artifact(fixed, x, tmp_path / "b")
    assert_close(artifact.load_lattice_program(tmp_path / "b")(x), fixed(x))


def test_a_model_that_holds_a_program_can_be_copied(tmp_path):
    x, layer = random_tensor(np.random.default_rng(0), 20, 2), nn.SubmConv3d(2, 3)
    artifact.export_lattice_artifact(layer, x, tmp_path)
    model = Model(lambda m, x: m.program(x), program=artifact.load_lattice_program(tmp_path))
    assert_close(copy.deepcopy(model)(x).values, layer(x).values)
