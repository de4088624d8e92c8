"""What PyTorch's users do to any layer."""

import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import flash_attn
import mlx.core as mx
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mlx_lattice
from mlx_lattice import extend
from mlx_lattice.torch import bridge, rows

from support import ROOT
from support.torch_models import assert_same, cells, ours


def tensor(count=90, indices=None):
    indices = cells(np.random.default_rng(0), count, (6, 6, 6)) if indices is None else indices
    features = torch.arange(len(indices) * 4.0).sin().view(-1, 4).requires_grad_()
    return ours.SparseConvTensor(features, indices, [6, 6, 6], 2)


def network():
    return ours.SparseSequential(
        ours.SubMConv3d(4, 8, 3),
        nn.ReLU(inplace=True),
        ours.SparseConv3d(8, 8, 3, 2, 1, indice_key=0),
        ours.SparseInverseConv3d(8, 4, 3, 0),
    )


def gradients(model, x, call=None):
    y = (call or model)(x).features
    return y, *torch.autograd.grad(y.float().square().sum(), [x.features, *model.parameters()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("way", ["autocast", "cast"])
def test_half_precision(dtype, way):
    model, x = network(), tensor()
    wanted = gradients(model, x)
    if way == "cast":
        model, x = model.to(dtype), x.replace_feature(x.features.to(dtype))
    with torch.autocast("cpu", dtype, enabled=way == "autocast"):
        results = gradients(model, x)
    assert (results[0].dtype, results[2].dtype) == (dtype, model[0].weight.dtype)
    for got, want in zip(results, wanted):
        assert_same(got.float(), want, 0.05)


def test_every_back_end_agrees_even_if_the_backward_runs_elsewhere(backend, monkeypatch):
    model, x, used = network(), tensor(), []
    with mlx_lattice.use_backend("native"):
        want = gradients(model, x)[1]
    backward = extend.gather_gemm_backward

    def watched(*given):
        used.append(mlx_lattice.backend_info()["backend"])
        return backward(*given)

    monkeypatch.setattr(extend, "gather_gemm_backward", watched)
    thread = threading.Thread(target=model(x).features.square().sum().backward)
    thread.start()
    thread.join()
    assert set(used) == {backend}
    assert_same(x.features.grad, want)


def test_copies_pickles_checkpoints_and_compilation_change_nothing():
    model, x = network(), tensor()
    wanted = gradients(model, x)
    halfway = ours.SparseSequential(*list(model)[:3])(x)
    halfway = halfway.replace_feature(halfway.features.detach())
    for again in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        torch.testing.assert_close(gradients(again(model), x), wanted)
        assert_same(model[3](again(halfway)).features, wanted[0])
    for call in (
        lambda x: checkpoint(model, x, use_reentrant=False),
        torch.compile(model, backend="eager"),
    ):
        torch.testing.assert_close(gradients(model, x, call), wanted)


def test_attentions_dropout_draws_one_mask_for_a_checkpoint_and_its_gradient():
    def attend(qkv):
        return flash_attn.flash_attn_varlen_qkvpacked_func(qkv, torch.tensor([0, 9]), 9, 0.5)

    qkv = torch.randn(9, 3, 2, 8, requires_grad=True)
    y = checkpoint(attend, qkv, use_reentrant=True)
    y.sum().backward()
    assert_same((qkv.grad * qkv)[:, 2].sum(), y.sum())  # it is linear in the values
    assert not torch.allclose(attend(qkv), y)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_tables_are_built_once_and_never_go_stale(mode):
    model = network()
    with mode():
        x = tensor()
        model(x)
        assert rows.rows_of(x.indices) is rows.rows_of(x.indices.clone())
        x.indices.numpy()[:, 1:] = 5 - x.indices.numpy()[:, [2, 1, 3]]  # which PyTorch cannot see
        got = model(x).features
        rows._known.clear()
        assert_same(got, model(tensor(indices=x.indices.clone())).features)
        kept = weakref.ref(rows.rows_of(x.indices))
    del x
    gc.collect()
    assert kept() is None


def test_rows_outside_the_shape_count_like_any_others():
    x, same = tensor(), ours.SubMConv3d(4, 4, 3)
    cramped = ours.SparseConvTensor(x.features, x.indices, [5, 5, 5], 2)
    assert torch.equal(same(cramped).features, same(x).features)
    assert len(network()(cramped).features) == 90
    with pytest.raises(ValueError, match="outside the dense shape"):
        cramped.dense()


def test_no_rows_give_no_rows_and_zero_gradients():
    y, *grads = gradients(network(), tensor(0))
    assert (y.shape, any(grad.any() for grad in grads)) == ((0, 4), False)


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (
            lambda: network().double()(tensor().replace_feature(torch.ones(90, 4).double())),
            TypeError,
            "float64",
        ),
        (lambda: ours.SubMConv3d(4, 4, 3, groups=2), NotImplementedError, "groups"),
        (lambda: ours.SubMConv3d(4, 4, 2)(tensor()), ValueError, "must be odd"),
        (lambda: ours.SubMConv3d(5, 4, 3)(tensor()), ValueError, "5 input channels"),
        (lambda: ours.SubMConv2d(4, 4, 3)(tensor()), ValueError, "dimension 2"),
        (lambda: ours.SparseConv3d(4, 4, 7)(tensor()), ValueError, "which is empty"),
        (lambda: ours.SparseInverseConv3d(4, 4, 3, "up")(tensor()), ValueError, "indice_key 'up'"),
        (
            lambda: flash_attn.flash_attn_with_kvcache,
            AttributeError,
            "lacks flash_attn.flash_attn_with",
        ),
        (
            lambda: flash_attn.flash_attn_func(*torch.ones(3, 1, 2, 2, 8), softcap=1),
            NotImplementedError,
            "softcap",
        ),
        (lambda: mlx_lattice.torch.install("gpu"), ValueError, "'cpu' or 'mps'"),
    ],
)
def test_what_is_lacking_or_wrong_is_named(call, kind, cause):
    with pytest.raises(kind, match=cause):
        call()


def test_on_mps_each_side_waits_for_the_other(monkeypatch):
    events, imported, evaluate, take = [], [], mx.eval, bridge._imported

    def importing(tensor):
        events.append("read")
        imported.append(weakref.ref(array := take(tensor)))
        return array

    def evaluating(*arrays):
        events.append("evaluate" if all(held() is not None for held in imported) else "let go")
        evaluate(*arrays)

    monkeypatch.setattr(bridge, "device_type", lambda tensor: "mps")
    monkeypatch.setattr(torch.mps, "synchronize", lambda: events.append("wait"))
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda self: (events.append("pack"), self)[1])
    monkeypatch.setattr(bridge, "_imported", importing)
    monkeypatch.setattr(bridge, "_exported", lambda array, device: events.append("give"))
    monkeypatch.setattr(mx, "eval", evaluating)
    bridge.run(lambda a, b: [a + b], [torch.ones(2), torch.ones(2)])
    assert events == ["pack", "pack", "wait", "read", "read", "evaluate", "give"]


SCRIPT = """
import sys, threading, torch, torch.utils.checkpoint, torch_scatter, beside
from torch.utils.data import DataLoader

def made(_):
    import spconv.pytorch.utils as utils
    voxels = utils.PointToVoxel([1] * 3, [0] * 3 + [4] * 3, 3, 9, 2, torch.device("cuda:0"))
    return voxels(torch.ones(3, 3, device="cuda"))[2]

class Square(torch.autograd.Function):
    @staticmethod
    @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
    def forward(ctx, a):
        return (a * a).sum()

if __name__ == "__main__":
    assert sys.argv[1:] == ["--cuda", "x"]
    torch.cuda.set_device(0)
    layer = torch.nn.Linear(2, 2).cuda().to("cuda:1").to(0)
    x = torch.cuda.FloatTensor([1, 2]).cuda(non_blocking=True).to(device=torch.device("cuda", 0))
    with torch.autocast("cuda", dtype=torch.bfloat16), torch.cuda.device(0):
        assert torch.cat([layer(x.half()), x.half()]).dtype == torch.float32
    with torch.cuda.amp.autocast():
        rows = x.half().expand(150_000, 2)
        many = torch.utils.checkpoint.checkpoint(layer, rows, use_reentrant=False)
        total = many.softmax(1).sum()
        assert Square.apply(torch.full((1, 4), 200.0).half()).item() == 160_000
    total.backward()
    assert abs(total.item() - 150_000) < 1
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    assert torch.cuda.amp.GradScaler().is_enabled()
    torch.cuda.synchronize()
    torch.serialization.location_tag = lambda storage: "cuda:3"
    torch.save(x, "on_cuda.pt")
    assert b"cuda:3" in open("on_cuda.pt", "rb").read()
    for place in (None, "cuda", torch.device("cuda")):
        assert torch.load("on_cuda.pt", map_location=place).tolist() == [1, 2]
    found = []
    thread = threading.Thread(target=lambda: found.append(made(0)))
    thread.start()
    thread.join()
    for way in ("spawn", "forkserver", "fork")[: 2 if sys.platform == "darwin" else 3]:
        found += DataLoader([0], num_workers=1, collate_fn=made, multiprocessing_context=way)
    assert len(found) > 2 and all(counts.tolist() == [2] for counts in found)
    sys.exit(7)
"""


def test_a_script_for_cuda_runs_with_its_threads_and_workers(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").touch()
    (tmp_path / "elsewhere").mkdir()
    command = [
        sys.executable,
        "-m",
        "mlx_lattice.torch",
        "--replace",
        "spconv",
        "../script.py",
        "--cuda",
        "x",
    ]
    done = subprocess.run(command, cwd=tmp_path / "elsewhere", capture_output=True, text=True)
    assert done.returncode == 7, done.stderr[-3000:]


def test_the_manuals_page_runs(tmp_path):
    page = (ROOT / "docs/pytorch.md").read_text()
    model, *others = (block.partition("```")[0] for block in page.split("```python\n")[1:])
    (tmp_path / "segment.py").write_text(model)
    command = [sys.executable, "-m", "mlx_lattice.torch", "--replace", "spconv", "segment.py"]
    subprocess.run(command, cwd=tmp_path, check=True)
    subprocess.run([sys.executable, "-c", "\n".join(others)], cwd=tmp_path, check=True)
