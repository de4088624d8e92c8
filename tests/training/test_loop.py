import copy
import dataclasses
import json
import signal

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx import optimizers
from mlx.utils import tree_flatten

from mlx_lattice import PointTensor, SparseTensor, models, nn, training


class Line(training.Task):
    """Thaws the first layer for steps 3 to 5, and may be interrupted."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def batch(self, step, rank):
        x = np.random.default_rng([step, rank]).normal(size=(16, 2)).astype("f")
        return mx.array(x), mx.array(x @ np.float32([[2], [-1]]))

    def loss(self, model, batch):
        return mlx.nn.losses.mse_loss(model(batch[0]), batch[1])

    def before_step(self, step, model, optimizer):
        if step == self.stop_at:
            raise KeyboardInterrupt
        (model.layers[0].unfreeze if 3 <= step < 6 else model.layers[0].freeze)()

    def metrics(self, model):
        return {"fit": -float(self.loss(model, self.batch(999, 0)))}


def network(dropout=0.0):
    mx.random.seed(0)
    return mlx.nn.Sequential(mlx.nn.Linear(2, 4), mlx.nn.Dropout(dropout), mlx.nn.Linear(4, 1))


def arrays(model):
    return {name: np.array(array) for name, array in tree_flatten(model.parameters())}


OPTIMIZERS = {
    "adam": lambda: optimizers.Adam(0.05),
    "muon": lambda: optimizers.Muon(0.05),
    "groups": lambda: optimizers.MultiOptimizer(
        [optimizers.Adam(0.05), optimizers.SGD(0.1, 0.5)], [lambda name, _: "bias" in name]
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_loop_equals_a_plain_one_while_layers_thaw_and_freeze(name):
    model, plain, optimizer, task = network(), network(), OPTIMIZERS[name](), Line()
    history = training.fit(model, OPTIMIZERS[name](), task, 8)
    optimizer.init(plain.trainable_parameters())
    for step in range(8):
        task.before_step(step, plain, optimizer)
        loss, grads = mlx.nn.value_and_grad(plain, task.loss)(plain, task.batch(step, 0))
        optimizer.update(plain, grads)
        assert history.losses[step] == pytest.approx(float(loss), 1e-4)
    for key, want in arrays(plain).items():
        np.testing.assert_allclose(arrays(model)[key], want, 1e-4, 1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("stop", [3, 6, 7])
def test_any_task_resumes_to_the_same_bits(tmp_path, name, stop):
    whole, broken, options = network(0.2), network(0.2), {"checkpoint_every": 1, "score_every": 2}
    want = training.fit(whole, OPTIMIZERS[name](), Line(), 9, **options)
    with pytest.raises(KeyboardInterrupt):
        training.fit(broken, OPTIMIZERS[name](), Line(stop), 9, folder=tmp_path, **options)
    with pytest.raises(FileExistsError):
        training.fit(broken, OPTIMIZERS[name](), Line(), 9, folder=tmp_path)
    again = network(0.2)
    got = training.fit(
        again, OPTIMIZERS[name](), Line(), 9, folder=tmp_path, resume=True, **options
    )
    np.testing.assert_equal((arrays(again), got.scores), (arrays(whole), want.scores))
    best = mx.load(str(tmp_path / "best.safetensors"), return_metadata=True)
    assert int(best[1]["step"]) == max(want.scores, key=lambda row: row["fit"])["step"]
    assert json.loads((tmp_path / "validation.json").read_text())["scores"] == want.scores


def test_a_batch_of_no_weight_adds_nothing():
    class Empty(Line):
        def batch(self, step, rank):
            return mx.zeros((0, 2)), mx.zeros((0, 1))

        def weight(self, batch):
            return len(batch[0])

    model = network()
    assert training.fit(model, optimizers.SGD(1.0), Empty(), 2).losses == [0, 0]
    np.testing.assert_equal(arrays(model), arrays(network()))


def test_the_loop_casts_inputs_and_keeps_the_weights_in_float32():
    class Points(training.Task):
        def batch(self, step, rank):
            return {"x": PointTensor(np.eye(3), np.eye(3)), "y": mx.ones(3)}

        def loss(self, model, batch):
            assert (batch["x"].values.dtype, batch["y"].dtype) == (mx.float16, mx.float32)
            return model(batch["x"]).values.square().mean()

    model = models.SPVCNN(3, 2, (4, 4))
    losses = training.fit(model, optimizers.SGD(0.1), Points(), 5, dtype=mx.float16).losses
    assert losses[-1] < losses[0] and model.head.weight.dtype == mx.float32


def test_an_error_in_the_loss_leaves_the_model_as_it_was():
    class Wrong(Line):
        def loss(self, model, batch):
            return model(batch[0])

    model = mlx.nn.Sequential(mlx.nn.BatchNorm(2), mlx.nn.Linear(2, 1))
    before = arrays(model)
    with pytest.raises(ValueError, match="scalar"):
        training.fit(model, optimizers.SGD(1.0), Wrong(), 1)
    np.testing.assert_equal(arrays(model), before)


def test_thawing_does_not_make_running_statistics_parameters():
    xyz = np.random.default_rng(0).normal(size=(99, 3))
    batch = training.collate([training.Sample(xyz, xyz + 3, np.arange(99) % 2)], 0.3, 2)
    thawed = copy.deepcopy(plain := models.MinkUNet(3, 2, (4, 4)))
    for model in (plain, thawed.freeze().unfreeze()):
        training.train_step(model, optimizers.AdamW(0.01), batch, mx.ones(2))
    np.testing.assert_equal(arrays(thawed), arrays(plain))


def test_integers_are_never_trained():
    model = mlx.nn.Sequential(mlx.nn.Linear(2, 32), nn.Linear(32, 1).to_quantized(), nn.ReLU())
    model.layers[2].numbers = mx.array([1, 5, 2**24 + 1])
    before = arrays(model.unfreeze())
    training.fit(model, optimizers.AdamW(0.1), Line(), 3)
    for name in ("layers.1.weight", "layers.2.numbers"):
        np.testing.assert_array_equal(arrays(model)[name], before[name])


def plain_steps(model, optimizer, task, steps):
    for step in steps:
        grads = mlx.nn.value_and_grad(model, task.loss)(model, task.batch(step, 0))[1]
        optimizer.update(model, grads)


class Thawed(Line):
    def before_step(self, step, model, optimizer):
        pass


class Clipping(optimizers.SGD):
    def update(self, model, gradients):
        super().update(model, optimizers.clip_grad_norm(gradients, 0.01)[0])


@pytest.mark.parametrize(
    "make",
    [
        *OPTIMIZERS.values(),
        lambda: optimizers.SGD(0.1),
        lambda: training.FusedAdamW(0.05),
        lambda: Clipping(0.1),
    ],
)
def test_an_optimizer_goes_from_the_loop_to_a_plain_one_and_back(make):
    model, plain, optimizer = network(), network(), make()
    training.fit(model, optimizer, Thawed(), 3)
    plain_steps(model, optimizer, Thawed(), [3, 4])
    training.fit(model, optimizer, Thawed(), 2)
    plain_steps(plain, make(), Thawed(), [0, 1, 2, 3, 4, 0, 1])
    for key, want in arrays(plain).items():
        np.testing.assert_allclose(arrays(model)[key], want, 1e-4, 1e-6)


@pytest.mark.parametrize("kinds", [("SGD", "Adam"), ("Adam", "SGD")])
def test_another_optimizer_cannot_resume(tmp_path, kinds):
    first, second = (getattr(optimizers, kind)(0.01) for kind in kinds)
    training.fit(network(), first, Line(), 1, folder=tmp_path)
    with pytest.raises(ValueError, match="state of {}, which {} cannot".format(*kinds)):
        training.fit(network(), second, Line(), 2, folder=tmp_path, resume=True)


def test_casting_changes_only_float_features():
    @dataclasses.dataclass
    class Scaled:
        x: SparseTensor
        labels: SparseTensor

        def __post_init__(self):
            self.x = self.x / 255

    given = Scaled(*(SparseTensor([[0, 0, 0, 0]], [[value]]) for value in (255.0, 301)))
    cast = Line().cast(given, mx.bfloat16)
    assert (cast.x.dtype, cast.x.values.item(), cast.labels.values.item()) == (mx.bfloat16, 1, 301)


def test_the_seed_covers_the_loaders_draws():
    class Drawn(Line):
        def batch(self, step, rank):
            return mx.random.normal((16, 2)), mx.random.normal((16, 1))

    runs = [training.fit(network(), optimizers.SGD(0.0), Drawn(), 3, seed=s) for s in (1, 1, 2)]
    assert runs[0].losses == runs[1].losses != runs[2].losses
    assert len(set(runs[0].losses)) == 3


@pytest.mark.parametrize(
    ("method", "result", "cause"),
    [
        ("batch", lambda: (mx.ones((1, 2)) * 2, mx.ones((1, 1))), "mlx_lattice.eval on the data"),
        ("loss", lambda: (mx.array(1.0), "more"), "scalar array, got a tuple"),
        ("metrics", lambda: {"iou": [0.5, 0.7]}, "dict of numbers"),
        ("metrics", lambda: None, "dict of numbers"),
        ("metrics", lambda: {"step": 1}, "cannot name a score 'step'"),
    ],
)
def test_a_mistake_in_a_task_is_named(method, result, cause):
    task, value = Line(), result()
    setattr(task, method, lambda *_: value)
    with pytest.raises(ValueError, match=cause):
        training.fit(network(), optimizers.SGD(0.1), task, 1, score_every=1)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_layers_in_a_dict_with_numbered_keys_train_and_resume(tmp_path, name):
    class Numbered(mlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = {"0": mlx.nn.Linear(2, 1)}

        def __call__(self, x):
            return self.parts["0"](x)

    model = Numbered()
    losses = training.fit(model, OPTIMIZERS[name](), Thawed(), 20, folder=tmp_path).losses
    assert losses[-1] < losses[0]
    again = training.fit(Numbered(), OPTIMIZERS[name](), Thawed(), 21, folder=tmp_path, resume=True)
    assert again.losses[-1] < losses[0]


def test_ctrl_c_in_the_last_step_is_not_swallowed(tmp_path):
    class Late(Line):
        def before_step(self, step, model, optimizer):
            if step == 2:
                signal.raise_signal(signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt, match="saved step 3"):
            training.fit(network(), optimizers.Adam(0.1), Late(), 3, folder=tmp_path)
    finally:
        signal.signal(signal.SIGINT, earlier)
