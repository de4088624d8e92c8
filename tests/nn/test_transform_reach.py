"""However a function reaches a layer or an array, a transform gives what the plain call gives."""

import functools
import warnings
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from hypothesis import strategies as st
from mlx.optimizers import Adam
from mlx.utils import tree_flatten, tree_map

import mlx_lattice
from mlx_lattice import LatticeWarning, events, models, nn, ops
from mlx_lattice.nn import recompute

from support import assert_close, for_examples, line, random_tensor


class Owner:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


class OnValues(mlx.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def __call__(self, x):
        return x.with_values(self.layer(x.values))


def as_global(layer):
    return eval("lambda x: (lambda y: layer(y))(x)", {"layer": layer})


def deep_inside(layer):
    app = SimpleNamespace(parts=SimpleNamespace(by_name={"it": [layer]}))
    return lambda x: app.parts.by_name["it"][0](x)


WAYS = {
    "itself": lambda layer: layer,
    "method": lambda layer: layer.__call__,
    "closure": lambda layer: lambda x: layer(x),
    "generator": lambda layer: lambda x: next(layer(y) for y in [x]),
    "default": lambda layer: lambda x, inner=layer: inner(x),
    "partial": lambda layer: functools.partial(type(layer).__call__, layer),
    "object": Owner,
    "global": as_global,
    "attributes": deep_inside,
}
LAYERS = {
    "convolution": lambda: nn.SubmConv3d(4, 4),
    "block": lambda: nn.ConvBlock(nn.SubmConv3d(4, 4, bias=False)),
    "dropout": lambda: nn.Dropout(0.5),
    "MLX's dropout": lambda: OnValues(mlx.nn.Dropout(0.5)),
    "MLX's norm": lambda: OnValues(mlx.nn.BatchNorm(4)),
}
TRANSFORMS = {
    "checkpoint": lambda function, named: nn.checkpoint(function),
    "checkpoint with layers": lambda function, named: nn.checkpoint(named, function),
    "compile": lambda function, named: mlx_lattice.compile(function),
    "compile with layers": lambda function, named: mlx_lattice.compile(function, inputs=named),
}


def history(transform, x, kinds, ways, named, closes_over):
    """All that three steps show, between which the weights, the mode and a tensor change."""
    mx.random.seed(3)
    model = mlx.nn.Sequential(*(LAYERS[kind]() for kind in kinds))
    first, second = (WAYS[way](layer) for way, layer in zip(ways, model.layers))
    outside = SimpleNamespace(skip=None)

    def both(x):
        return second(first(x) * outside.skip if closes_over else first(x))

    call, seen = transform(both, model.layers[:named]), []

    def loss(parameters, values, skip):
        model.update(parameters)
        outside.skip = x.with_values(skip)
        y = call(x.with_values(values))
        outside.skip = x.with_values(skip * 2)  # before the gradient is taken
        return (call(y).values ** 2).mean()

    for step in range(4):
        model.train(step != 2)
        given = model.trainable_parameters(), x.values, x.values + step
        seen += [mx.value_and_grad(loss, (0, 1, 2))(*given), model.parameters()]
        model.update(tree_map(lambda weight: weight * 0.9, given[0]))
    return tree_flatten([seen, mx.random.uniform()])


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("graph_is_readable", [True, False])
def test_a_transform_equals_the_plain_function(transform, graph_is_readable, monkeypatch):
    if not graph_is_readable:
        monkeypatch.setattr(recompute, "native", None)

    def check(rng, **drawn):
        x = random_tensor(rng, 30, 4)
        with warnings.catch_warnings(action="ignore", category=LatticeWarning):
            got = history(TRANSFORMS[transform], x, **drawn)
        want = history(lambda function, named: function, x, **drawn)
        for (name, a), (_, b) in zip(got, want, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4, err_msg=name)

    def two(options):
        return st.tuples(*[st.sampled_from(list(options))] * 2)

    drawn = {"kinds": two(LAYERS), "ways": two(WAYS), "named": st.integers(0, 2)}
    for_examples(check, 12, closes_over=st.booleans(), **drawn)


class Gated(mlx.nn.Module):
    """Reads a tensor that is no argument, and leaves a further loss on itself."""

    def __init__(self):
        super().__init__()
        self.block, self.drop, self.gate = nn.ConvBlock(nn.SubmConv3d(4, 4)), nn.Dropout(), None

    def __call__(self, x, rows):
        y = self.drop(self.block(x)) * self.gate
        self._penalty = y.values[rows].abs().mean()
        return y


@pytest.mark.parametrize("graph_is_readable", [True, False])
def test_a_checkpointed_module_may_read_and_leave_arrays(graph_is_readable, monkeypatch):
    if not graph_is_readable:
        monkeypatch.setattr(recompute, "native", None)
    x, found = random_tensor(np.random.default_rng(0), 30, 4), []
    for wrap in (nn.checkpoint, lambda module: module):
        mx.random.seed(0)
        model = Gated()

        def loss(parameters, gate, model=model, wrap=wrap):
            model.update(parameters)
            model.gate = x.with_values(gate)
            return wrap(model)(x, mx.array([0, 2])).values.square().sum() + model._penalty

        grads = mx.grad(loss, (0, 1))(model.trainable_parameters(), x.values)
        found.append(tree_flatten([grads, model.parameters(), mx.random.uniform()]))
    for (_, got), (_, want) in zip(*found, strict=True):
        assert_close(got, want)


def test_a_function_without_its_layers_is_told_how_to_name_them():
    layer, x = nn.Linear(1, 1), line({0: 1})
    with pytest.warns(LatticeWarning, match=r"checkpoint\(layers, function\)"):
        mlx.nn.value_and_grad(layer, lambda: nn.checkpoint(lambda x: layer(x))(x).values.sum())()
    with pytest.warns(LatticeWarning, match=r"Linear that is not named.*inputs=\[model\]"):
        mlx_lattice.compile(lambda x: layer(x))(x)
    with pytest.raises(ValueError, match="something to call"):
        nn.checkpoint([layer])


def spiking():
    matrix = events.CSR.fromdense(np.triu(np.ones((4, 3), np.float32)))
    return OnValues(nn.EventLinear(matrix))


@pytest.mark.filterwarnings("error::mlx_lattice.LatticeWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda: models.MinkUNet(4, 3, (8, 8)),
        lambda: models.SPVCNN(4, 3, (8, 8)),
        lambda: mlx.nn.Sequential(
            nn.Linear(4, 6),
            nn.TransformerBlock(nn.WindowAttention(6, 1, window_size=4, rotary=True)),
        ),
        lambda: mlx.nn.Sequential(nn.MaxPool3d(), nn.TrilinearUpsample3d()),
        spiking,
    ],
)
def test_a_model_stays_compiled_and_follows_its_weights_and_settings(build, lazy_backend):
    model, calls = build().eval(), []
    x = random_tensor(np.random.default_rng(0), 30, 4)
    compiled = mlx_lattice.compile(lambda x: calls.append(1) or model(x), inputs=model)
    compiled(x)
    model.update(tree_map(lambda weight: weight + 0.1, model.parameters()))
    got = compiled(x * 2)
    assert len(calls) == 2
    assert_close(got.values, model(x * 2).values)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm | nn.LayerNorm):
            layer.eps = 0.5
    compiled(x)
    assert_close(compiled(x).values, model(x).values)


@pytest.mark.filterwarnings("error::mlx_lattice.LatticeWarning")
def test_a_compiled_training_step_moves_the_model_as_a_plain_one_does():
    x, found = random_tensor(np.random.default_rng(0), 30, 4), []
    for wrap in (mlx_lattice.compile, lambda step, inputs: step):
        mx.random.seed(0)
        model = mlx.nn.Sequential(LAYERS["block"](), nn.Dropout(0.2))
        optimizer = Adam(0.01)

        def step(x, model=model, optimizer=optimizer):
            loss, grads = mlx.nn.value_and_grad(model, lambda: model(x).values.square().mean())()
            optimizer.update(model, grads)
            return loss

        stepped = wrap(step, inputs=[model.state, optimizer.state])
        found.append(tree_flatten([[stepped(x) for _ in range(4)], model.parameters()]))
    for (_, got), (_, want) in zip(*found, strict=True):
        assert_close(got, want)


@pytest.mark.filterwarnings("error::mlx_lattice.LatticeWarning")
def test_the_order_within_a_set_is_no_setting(lazy_backend):
    layer, x, calls = nn.Linear(1, 1), line({0: 1}), []
    layer.colliding = set(range(7, 16, 8))  # as a module's frozen names do in some processes
    compiled = mlx_lattice.compile(lambda x: calls.append(1) or layer(x), inputs=layer)
    for _ in range(3):
        assert_close(compiled(x).values, layer(x).values)
    assert len(calls) == 2


def test_a_trace_follows_a_renamed_key(lazy_backend):
    options, x = {"double": True}, line({0: 1})
    compiled = mlx_lattice.compile(lambda x: x * (2 if "double" in options else 3), inputs=options)
    assert [compiled(x).values.item() for _ in range(2)] == [2, 2]
    options["triple"] = options.pop("double")
    assert compiled(x).values.item() == 3


def test_a_refused_trace_leaves_the_model_usable():
    layer, x = nn.Linear(1, 1), line({0: 1, 1: -1})
    pruning = mlx_lattice.compile(lambda x: ops.prune_mask(x, layer(x).values[:, 0] > 0), [layer])
    want = layer(x).values
    with pytest.raises(ValueError, match="must be concrete"):
        pruning(x)
    assert_close(layer(x).values, want)
