"""`eval`, `compile` and `checkpoint`, for tensors anywhere in a tree."""

import copy
import functools
import gc
import io
import pickle
import weakref
from collections import namedtuple

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_lattice
from mlx_lattice import SparseTensor, nn, ops, training

from support import assert_close, line, random_tensor

Both = namedtuple("Both", "fine coarse")


def is_pending(x):
    mx.export_to_dot(graph := io.StringIO(), x.values)
    return "->" in graph.getvalue()


def test_eval_finds_tensors_anywhere():
    a, b, c = (line({0: 1}) * factor for factor in (2, 3, 4))
    assert all(map(is_pending, (a, b, c)))
    mlx_lattice.eval({"a": [Both(a, None)]}, "text", training.Batch(b, mx.ones(1), None), c)
    assert not any(map(is_pending, (a, b, c)))


def test_a_compiled_function_traces_once_for_each_set_and_keeps_few(lazy_backend):
    layer, traces = nn.SubmConv3d(2, 3), []

    def model(inputs, scale):
        traces.append(1)
        y = layer(inputs["x"]) * scale
        return {"both": Both(y, ops.pool3d(y)), "mean": ops.global_sum_pool(y), "note": "kept"}

    compiled, rng, sets = (
        mlx_lattice.compile(model, inputs=layer.state),
        np.random.default_rng(0),
        [],
    )
    for _ in range(8):
        x = random_tensor(rng, 20, 2, padding=1)
        compiled({"x": x}, scale=2)
        layer.bias = layer.bias + 1
        got, want = compiled({"x": x * 3}, scale=2), model({"x": x * 3}, 2)
        assert (got["both"].fine.same_coords(x), got["note"]) == (True, "kept")
        assert_close(got["both"].coarse.feats, want["both"].coarse.feats)
        assert_close(got["mean"], want["mean"])
        sets.append(weakref.ref(x.coordinates))
    del x, got, want
    gc.collect()
    assert (len(traces), sum(kept() is not None for kept in sets)) == (
        8 * 3,
        4,
    )  # plain, traced, wanted


def test_compile_tells_constants_and_empty_batches_apart():
    compiled = mlx_lattice.compile(lambda x, factor: ops.global_sum_pool(x * factor))
    x = line({0: 1, 1: 2})
    assert [compiled(x, 2).tolist(), compiled(x, 3).tolist()] == [[[6]], [[9]]]
    assert compiled(SparseTensor.on(x.coordinates, x.values, 2), 2).tolist() == [[6], [0]]
    with pytest.raises(ValueError, match="got ndarray"):
        compiled(x, np.ones(1))


class Block(mlx.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.drop, self.raw = (
            nn.ConvBlock(nn.Conv3d(4, 4, stride=2)),
            nn.Dropout(),
            mlx.nn.Dropout(),
        )

    def __call__(self, inputs, *, scale):
        y = self.drop(self.conv(inputs[0]))
        return {"y": y.with_values(self.raw(y.values) * scale)}


def test_a_checkpoint_changes_no_gradient_mask_or_statistic(backend):
    x, first, results = random_tensor(np.random.default_rng(0), 60, 4, padding=2), Block(), []
    for block, wrap in ((copy.deepcopy(first), nn.checkpoint), (first, lambda block: block)):
        mx.random.seed(1)

        def loss(feats, call=wrap(block)):  # noqa: B008
            y = call([x.with_values(feats)], scale=2)["y"]
            return call([y], scale=3)["y"].values.square().sum()

        value, grads = mlx.nn.value_and_grad(block, loss)(x.values)
        after = mx.random.uniform()
        results.append(
            tree_flatten([value, grads, block.parameters(), after, mx.grad(loss)(x.values)])
        )
    for (name, got), (_, want) in zip(*results, strict=True):
        assert got.shape == want.shape, name
        assert_close(got, want)


@pytest.mark.native
def test_a_checkpoint_saves_memory():
    x = random_tensor(np.random.default_rng(0), 8000, 32, extent=20)
    layers = lambda: (f for _ in range(4) for f in (nn.SubmConv3d(32, 32), nn.ReLU()))  # noqa: E731
    blocks = [mlx.nn.Sequential(*layers()) for _ in range(6)]
    model = mlx.nn.Sequential(*blocks)
    mlx_lattice.eval(model, model(x))

    def peak(network):
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(mlx.nn.value_and_grad(model, lambda: network(x).values.square().mean())())
        return mx.get_peak_memory() - before

    assert peak(mlx.nn.Sequential(*map(nn.checkpoint, blocks))) < 0.75 * peak(model)


class Stages(mlx.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.SubmConv3d(2, 2), nn.BatchNorm(2)

    def stage(self, x):
        return self.norm(self.conv(x))


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda model: nn.checkpoint(model.stage),
        lambda model: nn.checkpoint(model, lambda x: model.stage(x)),
        lambda model: nn.checkpoint(
            [model.conv, model.norm], functools.partial(Stages.stage, model)
        ),
    ],
    ids=["method", "closure", "partial"],
)
def test_a_checkpointed_function_trains_the_modules_that_it_names(wrapped):
    x, model = random_tensor(np.random.default_rng(0), 30, 2), Stages()
    twin = copy.deepcopy(model)

    def gradient(module, call):
        return mlx.nn.value_and_grad(module, lambda: (call(x).values ** 3).sum())()[1]

    got, want = gradient(model, wrapped(model)), gradient(twin, twin.stage)
    assert_close(got["conv"]["weight"], np.array(want["conv"]["weight"]))
    assert_close(model.norm.running_mean, np.array(twin.norm.running_mean))


@pytest.mark.parametrize("wrap", [nn.checkpoint, mlx_lattice.compile])
def test_summary_and_export_see_through_a_wrapper(wrap, tmp_path):
    x, conv = random_tensor(np.random.default_rng(0), 30, 2), nn.SubmConv3d(2, 3)
    wrapped = wrap(conv)
    model = mlx.nn.Sequential(wrapped)
    want = np.array(model(x).values)
    assert mlx_lattice.summary(model, x).parameters == 27 * 6 + 3
    mlx_lattice.artifact.export_lattice_artifact(model, x, tmp_path / "bundle")
    assert_close(mlx_lattice.artifact.load_lattice_program(tmp_path / "bundle")(x).values, want)


@pytest.mark.parametrize("wrap", [nn.checkpoint, mlx_lattice.compile])
def test_a_norm_may_be_an_argument(wrap):
    norm, x = nn.BatchNorm(1).eval(), mx.ones((3, 1))
    assert_close(wrap(lambda layer, x: layer(x))(norm, x), np.array(norm(x)))


class Wrapping(mlx.nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.norm = nn.BatchNorm(1)
        self.first, self.rest = wrap(self.norm), [wrap(self.doubled)]

    def doubled(self, x):
        return self.norm(x) * 2

    def __call__(self, x):
        return self.first(x) + self.rest[0](x)


WRAPS = [nn.checkpoint, mlx_lattice.compile]


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_the_copy_of_a_model_wraps_its_own_layers(wrap, copied):
    model, x = Wrapping(wrap).eval(), line({0: 1})
    model(x)
    twin = copied(model)
    twin.norm.weight = mx.array([5.0])
    assert [m(x).values.item() for m in (model, twin)] == pytest.approx([3, 15], 1e-4)


@pytest.mark.parametrize("wrap", WRAPS)
def test_prediction_runs_wrapped_layers_in_evaluation_mode(wrap):
    model = Wrapping(wrap)
    assert_close(training.tiled_scores(model, line({0: 1, 1: 2}), 9, 0), [[3], [6]])
    assert model.norm.training and model.norm.running_mean.item() == 0


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_method_can_be_wrapped(wrap):
    class Tripling(mlx.nn.Module):
        @wrap
        def __call__(self, x):
            """Triples."""
            return x * 3

    assert Tripling()(line({0: 2})).values.item() == 6
    assert Tripling.__call__.__doc__ == "Triples."


@pytest.mark.parametrize("way", ["module", "closure", "argument"])
def test_a_compiled_function_follows_the_mode_of_its_layers(way):
    layer, x = nn.Dropout(0.5), line(dict.fromkeys(range(64), 1))
    state = {"inputs": [mx.random.state], "outputs": [mx.random.state]}
    function = {"module": layer, "closure": lambda x: layer(x), "argument": lambda x, f: f(x)}[way]
    compiled = copy.deepcopy(mlx_lattice.compile(function, **state), {id(layer): layer})
    for training_mode in (True, False, True):
        layer.train(training_mode)
        y = compiled(x, layer) if way == "argument" else compiled(x)
        assert (y.values == 0).any() == training_mode


@pytest.mark.parametrize("kind", ["sparse", "through values", "points"])
def test_a_loop_that_relies_on_mx_eval_holds_a_bounded_amount_of_memory(kind):
    rows = np.c_[np.zeros(10_000, int), np.arange(10_000), np.zeros((10_000, 2), int)]
    first = SparseTensor(rows, mx.zeros((10_000, 32)))
    total = first = mlx_lattice.PointTensor.at_centres(first) if kind == "points" else first
    before, most = mx.get_active_memory(), 0
    for step in range(120):
        added = first.with_values(np.full((10_000, 32), step, np.float32))
        total = (
            total + added if kind == "sparse" else added.with_values(total.values + added.values)
        )
        mx.eval(total)
        mx.synchronize()
        most = max(most, mx.get_active_memory() - before)
    assert most < 40e6
    assert (total.values == sum(range(120))).all()


@pytest.mark.filterwarnings("error")
def test_a_gradient_compiles_and_a_call_inside_one_does_no_harm(lazy_backend):
    x, model, calls = random_tensor(np.random.default_rng(0), 30, 2), Stages(), []

    def loss(x):
        calls.append(1)
        return (model.stage(x).values ** 3).sum()

    step = mlx.nn.value_and_grad(model, loss)
    compiled, inner = (mlx_lattice.compile(own, inputs=model) for own in (step, loss))
    want = np.array(step(x)[1]["conv"]["weight"])
    assert_close(mlx.nn.value_and_grad(model, inner)(x)[1]["conv"]["weight"], want)
    compiled(x), inner(x), calls.clear()
    assert_close(compiled(x)[1]["conv"]["weight"], want)
    assert_close(inner(x), np.array(compiled(x)[0]))
    assert not calls
