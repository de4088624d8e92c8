from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import SparseTensor, ops
from mlx_lattice.events import CSR
from mlx_lattice.kernels import native

from support import assert_memory_is_flat, python, randn, random_tensor, succeeded

long = pytest.mark.stress


@pytest.mark.parametrize("rounds", [100, pytest.param(2000, marks=long)])
def test_damaged_files_give_a_result_or_a_value_error(tmp_path, rounds):
    tried = succeeded(f"from support import fuzz; fuzz.main({str(tmp_path)!r}, {rounds})")
    assert int(tried) == 31 * rounds


def forward_and_backward(x, weight):
    def loss(feats, weight):
        y = ops.batch_norm(ops.subm_conv3d(x.replace(feats=feats), weight), relu=True)
        return ops.global_avg_pool(ops.conv3d(y, weight, stride=2)).square().sum()

    value, grads = mx.value_and_grad(loss, (0, 1))(x.feats, weight)
    return b"".join(np.array(array).tobytes() for array in (value, *grads))


def test_bits_repeat_at_any_thread_count():
    rng, usual = np.random.default_rng(0), mlx_lattice.backend_info()["threads"]
    x, weight, results = random_tensor(rng, 14000, 9, extent=13), randn(rng, 9, 3, 3, 3, 9), set()
    assert x.capacity > 10000
    for run in range(20):
        mlx_lattice.set_num_threads(1 + run % 5)
        results.add(forward_and_backward(SparseTensor(x.coords, x.feats), weight))
    mlx_lattice.set_num_threads(usual)
    assert len(results) == 1


def test_python_threads_share_a_tensor():
    rng = np.random.default_rng(0)
    weight = randn(rng, 8, 3, 3, 3, 8)
    for _ in range(5):
        x = random_tensor(rng, 5000, 8, extent=9)
        mx.eval(x.feats, weight)  # MLX ties an unevaluated array to its thread
        with ThreadPoolExecutor(4) as pool:
            results = set(pool.map(forward_and_backward, [x] * 8, [weight] * 8))
        assert results == {forward_and_backward(x, weight)}


@pytest.mark.skipif(mx.metal.is_available(), reason="with Metal a forked child is refused")
@pytest.mark.native
def test_a_forked_child_works():
    code = """
import os, signal, threading, mlx.core as mx, numpy as np
from mlx_lattice import SparseTensor, ops
coords = np.argwhere(np.ones((1, 30, 30, 30)))
def total():
    x = SparseTensor(coords, np.ones((27000, 1)))
    return ops.subm_conv3d(x, mx.ones((1, 3, 3, 3, 1))).feats.sum().item()
def keep_busy():
    while True:
        ops.lookup_coords(coords, coords)
mx.set_default_device(mx.cpu)
before, pending = total(), mx.ones(3).sum() * 2
threading.Thread(target=keep_busy, daemon=True).start()
for _ in range(5):
    if os.fork() == 0:
        signal.alarm(30)
        os._exit(total() != before or pending.item() != 6)
    assert os.wait()[1] == 0
print(before, flush=True)
os._exit(0)
"""
    assert float(succeeded(code, env={"MLX_LATTICE_THREADS": "3"})) == 88**3


@pytest.mark.parametrize(
    ("steps", "fresh"), [(500, False), (500, True), pytest.param(5000, True, marks=long)]
)
@pytest.mark.native
def test_memory_is_flat(steps, fresh):
    code = f"""
import gc, mlx.core as mx, numpy as np
from mlx.optimizers import Adam
from mlx_lattice import models, training
from support import peak_resident, random_tensor
gc.disable()
rng, model, optimizer = np.random.default_rng(0), models.MinkUNet(3, 2, (8, 8)), Adam(1e-3)
x = random_tensor(rng, 3000, 3, extent=9)
for step in range({steps}):
    if {fresh}:
        x = random_tensor(rng, int(rng.integers(1000, 4000)), 3, extent=9)
    batch = training.Batch(x, mx.ones((x.capacity, 2)), None)
    training.train_step(model, optimizer, batch, mx.ones(2))
    if step % 100 == 99:
        gc.collect()
    if step in (199, {steps} - 1):
        print(peak_resident(), mx.get_active_memory())
"""
    assert_memory_is_flat(code)


@pytest.mark.parametrize("rows", [2**12, pytest.param(11_300_000, marks=long)])
def test_the_last_rows_of_a_huge_tensor_are_right(rows):
    """At 192 channels, the long form has more than 2^31 elements."""
    coords = np.zeros((rows, 4), np.int32)
    coords[:, 1] = np.arange(rows)
    column = mx.array(np.arange(rows) % 7).astype(mx.float16)[:, None]
    x = SparseTensor(coords, mx.contiguous(mx.broadcast_to(column, (rows, 192))))
    tail, weight = np.arange(rows - 3, rows) % 7, mx.ones((1, 3, 1, 1, 192))

    def last(y):
        return ops.prune(y, [y.capacity - 1]).feats[0, -1].item()

    assert last(ops.subm_conv3d(x, weight)) == 192 * tail[1:].sum()
    assert last(ops.subm_conv3d(x, mx.ones((192, 3, 1, 1, 1)), groups=192)) == tail[1:].sum()
    assert last(ops.subm_conv3d(x.replace(feats=column), weight.swapaxes(0, 4))) == tail[1:].sum()
    assert last(x + x) == 2 * last(ops.relu(x)) == 2 * tail[2]
    assert last(ops.max_pool3d(x)) == tail[1:].max()
    grad = mx.grad(lambda w: ops.subm_conv3d(x, w).feats[-1, 0])(weight)
    assert grad[0, :, 0, 0, -1].tolist() == [*tail[1:], 0]


@pytest.mark.native
def test_no_table_leads_a_kernel_out_of_its_buffers():
    x, wild = mx.ones((3, 2)), mx.array([2**31 - 1, -(2**31), 3, 1], mx.int32)
    assert native.gather_rows(x, wild, 7.0)[:, 0].tolist() == [7, 7, 7, 1]
    assert native.gather_gemm(x, mx.ones((1, 1, 2)), None, wild[None], 1)[:, 0].tolist() == [
        0,
        0,
        0,
        2,
    ]
    assert native.segment_sum(x, wild, wild, None, False)[:, 0].tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="shape and type"):
        native.gather_gemm(x, mx.ones((1, 2, 2)), None, wild[None], 1)


@pytest.mark.parametrize(
    ("code", "env", "advice"),
    [
        ("import sys; sys.modules['mlx_lattice._geometry'] = None", {}, "Rebuild it"),
        ("import sys; sys.modules['mlx_lattice._build'] = None", {}, "change directory"),
        ("", {"MLX_LATTICE_THREADS": "0"}, "MLX_LATTICE_THREADS must be"),
        ("", {"MLX_LATTICE_BACKEND": "cuda"}, "MLX_LATTICE_BACKEND must be"),
    ],
)
def test_a_broken_setup_says_what_to_do(code, env, advice):
    done = python(f"{code}\nimport mlx_lattice; mlx_lattice.backend_info()", env=env)
    assert done.returncode == 1
    assert advice in done.stderr.splitlines()[-1]


def test_what_a_loader_thread_builds_from_numpy_can_be_used_here():
    with ThreadPoolExecutor(1) as loader:
        x = loader.submit(
            ops.sparse_collate, [np.eye(3, dtype=int)] * 2, [np.ones((3, 1))] * 2
        ).result()
        matrices = loader.submit(
            lambda: [CSR((2.0, [0], [0, 1]), shape=(1, 1)), CSR.fromdense([[2.0]])]
        )
    assert ops.global_sum_pool(x).tolist() == [[3], [3]]
    assert [(matrix @ [3.0]).item() for matrix in matrices.result()] == [6, 6]


def test_any_op_may_run_in_a_loader_thread():
    points, lazy = np.eye(3), mx.ones((1, 1)) * 3

    def load():
        merged = ops.sparse_collate([np.zeros((3, 3), int)], [points], duplicate_reduction="sum")
        passed = SparseTensor([[0, 0, 0, 0]], lazy)
        return merged, ops.relu(ops.voxelize(points, points, 2.0) * 3), passed

    with ThreadPoolExecutor(1) as loader:
        loaded = loader.submit(load).result()
    assert [ops.relu(x).feats.sum().item() for x in loaded] == [3, 3, 3]


def test_with_metal_a_forked_child_is_told_to_spawn():
    code = """
import os, numpy as np
from mlx_lattice import ops
from mlx_lattice.kernels import threads
threads._SURVIVES_FORK = False
if os.fork() == 0:
    try:
        ops.voxelize(np.eye(3), np.eye(3))
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "get_context('spawn')" in succeeded(code)


@pytest.mark.parametrize(
    "call",
    [
        "ops.build_knn_relation(sphere, np.zeros((10**6, 4), int), k=1)",
        "events.JITCScalar(1.0, 0.9, 0, shape=(1, 2**31 - 2)).tocsr()",
    ],
)
def test_ctrl_c_ends_a_call_that_would_take_minutes(call):
    code = f"""
import os, signal, threading, numpy as np
from mlx_lattice import events, ops
around = np.random.default_rng(0).normal(size=(10**5, 3))
around *= 1e9 / np.linalg.norm(around, axis=1)[:, None]
sphere = np.pad(around.astype(int), ((0, 0), (1, 0)))
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {call}
except KeyboardInterrupt:
    print(ops.build_knn_relation(sphere[:9], k=2).edge_capacity)
"""
    assert succeeded(code, timeout=20).split() == ["18"]


def test_limits_are_refused_before_the_large_allocation():
    code = """
import numpy as np
from mlx_lattice import SparseTensor, ops
from support import peak_resident
def line(rows, gap=1, stride=1):
    coords = np.zeros((rows, 4), "i4")
    coords[:, 1], coords[-1, 0] = np.arange(rows) * gap, 1
    return SparseTensor(coords, np.ones((rows, 1), "f"), stride)
for call in (
    lambda: ops.radius_relation(line(24_000), radius=1e6),
    lambda: ops.knn_relation(line(30_000), k=30_000),
    lambda: ops.pool_transpose3d(line(100_000, 10, 2), kernel_size=9, stride=2),
):
    try:
        call()
    except ValueError:
        print(peak_resident())
"""
    assert [int(peak) < 1.5e9 for peak in succeeded(code).split()] == [True] * 3
