import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import SparseTensor, dequantize_weight, ops, quantize_weight
from mlx_lattice.extend import Table, gather_gemm
from mlx_lattice.kernels import native

from support import assert_close, f64, randn, random_coords

pytestmark = pytest.mark.native

# Rows, taps, groups, and a group's inputs and outputs.
SHAPES = [(1, 3, 1, 600, 130), (37, 3, 2, 129, 131), (900, 2, 1, 33, 530), (4500, 1, 1, 300, 70)]


@pytest.fixture(params=range(len(native.instruction_sets())) if native else [])
def instruction_set(request):
    native.set_instruction_set(request.param)
    with mlx_lattice.use_backend("native"):
        yield
    native.set_instruction_set(0)


def layer(rows, taps, groups, inputs, outputs, dtype):
    rng = np.random.default_rng(rows)
    read = np.stack([rng.permutation(rows) for _ in range(taps)])
    read[rng.random(read.shape) < 0.4 * (rows > 1)] = -1
    x = randn(rng, rows, groups * inputs, dtype=dtype)
    weight = randn(rng, groups * outputs, taps, inputs, dtype=dtype)
    grad = randn(rng, rows, groups * outputs, dtype=dtype)
    return read, x, weight, grad


def passes(read, x, weight, grad, groups):
    table = Table(read, len(x))
    values, grads = mx.vjp(
        lambda x, w: gather_gemm(x, w, table, groups=groups), [x, weight], [grad]
    )
    return [f64(array) for array in (*values, *grads)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_product_and_its_gradients_are_numpys(instruction_set, dtype, shape):
    rows, taps, groups, inputs, outputs = shape
    read, *arrays = layer(*shape, dtype)
    x, weight, grad = map(f64, arrays)
    x, grad = (array.reshape(rows, groups, -1).swapaxes(0, 1) for array in (x, grad))
    weight = weight.reshape(groups, outputs, taps, inputs)
    y, by_x, by_weight = np.zeros_like(grad), np.zeros_like(x), np.zeros_like(weight)
    for tap in range(taps):
        has = read[tap] >= 0
        sources = read[tap, has]
        y[:, has] += x[:, sources] @ weight[:, :, tap].swapaxes(1, 2)
        by_x[:, sources] += grad[:, has] @ weight[:, :, tap]
        by_weight[:, :, tap] = grad[:, has].swapaxes(1, 2) @ x[:, sources]
    wanted = y.swapaxes(0, 1), by_x.swapaxes(0, 1), by_weight
    for got, want in zip(passes(read, *arrays, groups), wanted):
        assert_close(got, want.reshape(got.shape), dtype)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_bits_do_not_depend_on_the_threads(instruction_set, shape):
    arrays, usual, results = layer(*shape, mx.float32), mlx_lattice.backend_info()["threads"], []
    try:
        for threads in (1, 2, 7):
            mlx_lattice.set_num_threads(threads)
            results.append(b"".join(array.tobytes() for array in passes(*arrays, shape[2])))
    finally:
        mlx_lattice.set_num_threads(usual)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(70, 300), (150, 3, 1, 1, 161)])
def test_a_packed_weight_gives_what_its_dense_form_does(instruction_set, dtype, bits, shape):
    rng = np.random.default_rng(0)
    coords = random_coords(rng, 60)
    x = SparseTensor(coords, randn(rng, len(coords), shape[-1], dtype=dtype))
    packed = quantize_weight(randn(rng, *shape, dtype=dtype), bits=bits)
    size = 1 if packed.is_pointwise else shape[1:4]
    got, want = (
        ops.conv3d(x, w, kernel_size=size).feats for w in (packed, dequantize_weight(packed))
    )
    assert_close(got, want, dtype)
