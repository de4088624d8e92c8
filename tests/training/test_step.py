import mlx.core as mx
import numpy as np
import pytest
from mlx.optimizers import AdamW
from mlx.utils import tree_flatten, tree_map

from mlx_lattice import io, kernels, training
from mlx_lattice.models import MinkUNet
from mlx_lattice.training.loop import fit as loop
from mlx_lattice.training.loop import step
from mlx_lattice.training.segmentation import objective

from support import assert_close, assert_gradient, randn


def batch_of(first):
    rng = np.random.default_rng(0)
    feats = rng.normal(size=(60, 1))
    feats[0] = first
    return training.collate(
        [training.Sample(rng.random((60, 3)), feats, np.arange(60) % 2)], 0.3, 2
    )


def state(model, optimizer):
    return {k: v.tolist() for k, v in tree_flatten([model.parameters(), optimizer.state])}


@pytest.mark.parametrize("good_steps", [0, 1])
def test_a_step_that_is_not_finite_changes_nothing(backend, good_steps):
    model, optimizer, weights = MinkUNet(1, 2, (4, 4)), AdamW(1e-2), mx.ones(2)
    for _ in range(good_steps):
        training.train_step(model, optimizer, batch_of(0), weights)
    before = state(model, optimizer)
    bad = objective.build_step(model, optimizer, batch_of(np.nan), weights).start()
    objective.build_step(model, optimizer, batch_of(0), weights).start()
    with pytest.raises(FloatingPointError):
        bad.finish()
    assert state(model, optimizer) == before
    assert np.isfinite(training.train_step(model, optimizer, batch_of(0), weights))


def test_the_loop_builds_a_step_before_it_waits_for_the_last(tmp_path, monkeypatch):
    events, build, finish = [], loop.descend, step.Step.finish
    monkeypatch.setattr(loop, "descend", lambda *a: events.append("b") or build(*a))
    monkeypatch.setattr(step.Step, "finish", lambda self: events.append("w") or finish(self))
    io.write_points(tmp_path / "a.npz", training.synthetic_town(60, 1))
    settings = training.Settings(tmp_path / "a.npz", steps=5, widths=(4, 4), crop_voxels=100)
    training.train(settings, tmp_path / "run", checkpoint_every=3)
    assert "".join(events) == "bbwbww" + "bbww"


def test_concatenation_and_its_gradient(backend, dtype):
    rng = np.random.default_rng(0)
    arrays = [randn(rng, size % 7, 3, dtype=dtype) for size in range(30)]
    assert_gradient(
        lambda *a: kernels.concatenate(a), lambda *a: np.concatenate(a).ravel(), arrays, rng, dtype
    )


@pytest.mark.parametrize("correction", [False, True])
def test_the_fused_optimizer_follows_mlxs(backend, correction):
    rng, options = np.random.default_rng(0), {"weight_decay": 0.3, "bias_correction": correction}
    ours, theirs = training.FusedAdamW(0.1, **options), AdamW(0.1, **options)
    got = want = {"a": randn(rng, 7, 9), "b": [randn(rng, 1), randn(rng, 3, dtype=mx.bfloat16)]}
    for _ in range(4):
        grads = tree_map(lambda a: randn(rng, *a.shape, dtype=a.dtype), want)
        got, want = ours.apply_gradients(grads, got), theirs.apply_gradients(grads, want)
    tree_map(assert_close, [got, ours.state], [want, theirs.state])

    def after(kind, grad):
        return (
            kind(0.1, eps=0.5, **options).apply_gradients({"a": grad}, {"a": got["a"]})["a"].sum()
        )

    assert_close(*(mx.grad(after, 1)(kind, grads["a"]) for kind in (training.FusedAdamW, AdamW)))
