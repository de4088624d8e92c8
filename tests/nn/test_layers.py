import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

from mlx_lattice import SparseTensor, dequantize_weight, nn, ops, quantize_weight

from support import assert_close, f64, line, random_tensor, sites, values

X = random_tensor(np.random.default_rng(0), 40, 32, stride=2, padding=3)
CONVOLUTIONS = {
    "Conv3d": (
        ops.conv3d,
        {"kernel_size": (3, 2, 1), "stride": 2, "padding": 1, "convention": "torch"},
    ),
    "SubmConv3d": (ops.subm_conv3d, {"dilation": 2}),
    "ConvTranspose3d": (ops.conv_transpose3d, {"kernel_size": 3, "padding": 1, "groups": 2}),
    "GenerativeConvTranspose3d": (ops.generative_conv_transpose3d, {}),
    "NormalizedSubmConv3d": (ops.normalized_subm_conv3d, {"eps": 0.1}),
    "NormalizedConvTranspose3d": (ops.normalized_conv_transpose3d, {"dilation": 2}),
    "NormalizedGenerativeConvTranspose3d": (
        ops.normalized_generative_conv_transpose3d,
        {"eps": 0.1},
    ),
}


@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_layer_is_its_op_before_and_after_quantizing(name, bits):
    op, options = CONVOLUTIONS[name]
    model = mlx.nn.Sequential(getattr(nn, name)(32, 6, **options))
    weight, bias = model.layers[0].weight, mx.arange(6.0)
    assert 0.9 < f64(weight).max() * np.sqrt(weight[0].size) <= 1
    model.layers[0].bias = bias
    if bits:
        mlx.nn.quantize(model, bits=bits)
        weight = dequantize_weight(quantize_weight(weight, bits=bits))
        assert model.layers[0].weight.dtype == mx.uint32
        assert model.trainable_parameters() == {"layers": [{}]}
    got, want = model(X), op(X, weight, bias, **options)
    assert sites(got) == sites(want)
    assert_close(got.feats, want.feats)


def test_quantized_weights_load_into_a_layer_built_as_quantized(tmp_path):
    for dense, fresh in (
        (nn.Linear(32, 5), nn.QuantizedLinear(32, 5)),
        (nn.SubmConv3d(32, 5), nn.QuantizedSubmConv3d(32, 5)),
    ):
        dense.to_quantized().save_weights(str(tmp_path / "w.safetensors"))
        fresh.load_weights(str(tmp_path / "w.safetensors"))
        assert np.abs(values(fresh(X)) - values(dense(X))).max() < 0.15
    with pytest.raises(ValueError, match="cannot be made from"):
        nn.QuantizedConv3d.from_conv(dense)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, ()) for name in ("ReLU", "Sigmoid", "SiLU", "Tanh", "Softplus", "GELU", "SELU")),
        ("GELU", ("tanh",)),
        ("LeakyReLU", (0.3,)),
        ("ELU", (0.5,)),
        ("PReLU", (32,)),
        ("Linear", (32, 3)),
        ("LayerNorm", (32,)),
        ("RMSNorm", (32,)),
        ("BatchNorm", (32,)),
    ],
)
def test_feature_layers_match_their_mlx_namesakes(name, arguments):
    ours, theirs = getattr(nn, name)(*arguments), getattr(mlx.nn, name)(*arguments)
    theirs.update(ours.parameters())
    assert isinstance(ours, type(theirs))
    assert_close(values(ours(X)), theirs(mx.array(values(X))))


def test_per_sample_norms_match_mlx_on_one_sample():
    x = random_tensor(np.random.default_rng(0), 30, 6, batches=(0,))
    assert_close(
        nn.GroupNorm(2, 6)(x).feats,
        mlx.nn.GroupNorm(2, 6, pytorch_compatible=True)(x.feats[None])[0],
    )
    assert_close(nn.InstanceNorm(6)(x).feats, mlx.nn.InstanceNorm(6)(x.feats[None])[0])


def test_running_statistics_skip_padding_and_empty_batches(backend):
    layer = nn.BatchNorm(32, momentum=0.5)
    layer(X)
    layer(ops.prune(X, []))
    assert_close(layer.running_mean, values(X).mean(0) / 2)
    assert_close(layer.running_var, (1 + values(X).var(0)) / 2)
    layer.eval()
    assert_close(
        values(layer(X)),
        (values(X) - f64(layer.running_mean)) / np.sqrt(f64(layer.running_var) + 1e-5),
    )


def test_layers_without_parameters():
    x = line({0: 1, 1: -3, 2: 5}, stride=2)
    for layer, want in (
        (nn.Pool3d(mode="max"), [1, 5]),
        (nn.SumPool3d(), [-2, 5]),
        (nn.MaxPool3d(kernel_size=3), [1, 5]),
        (nn.AvgPool3d(), [-1, 5]),
        (nn.GlobalSumPool(), [3]),
        (nn.GlobalAvgPool(), [1]),
        (nn.GlobalMaxPool(), [5]),
        (nn.BinaryStep(2), [0, 0, 1]),
        (lambda x: nn.Pruning()(x, [True, False, True]), [1, 5]),
        (lambda x: nn.PoolTranspose3d()(x, line({3: 0})), [-3]),
        (lambda x: nn.TrilinearUpsample3d()(x, line({3: 0})), [1]),
    ):
        y = layer(x)
        assert (y.feats if isinstance(y, SparseTensor) else y)[:, 0].tolist() == want


@pytest.mark.parametrize("kind", [nn.ResidualBlock, nn.BottleneckBlock])
@pytest.mark.parametrize("width", [32, 8])
def test_blocks_are_their_unfused_formula(kind, width):
    block, y = kind(32, width), X
    for i, layer in enumerate(block.layers):
        y = ops.batch_norm(layer.conv(ops.relu(y) if i else y))
    skip = X if width == 32 else ops.batch_norm(block.shortcut.conv(X))
    assert_close(values(block(X)), values(ops.relu(y + skip)))


@pytest.mark.parametrize(
    "layer",
    [
        *(
            getattr(nn, name)()
            for name in ("ELU", "SELU", "PReLU", "BinaryStep", "Dropout", "GELU")
        ),
        *(getattr(nn, name)(32) for name in ("BatchNorm", "LayerNorm", "RMSNorm", "InstanceNorm")),
        nn.GroupNorm(4, 32),
        nn.BatchNorm(32).eval(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_rowwise_layer_takes_a_plain_matrix(layer):
    x, results = random_tensor(np.random.default_rng(0), 20, 32, batches=(0,)), []
    for given in (x, x.feats):
        mx.random.seed(1)
        results.append(layer(given))
    assert_close(results[0].feats, results[1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv3d(32, 8),
        lambda: nn.SubmConv3d(32, 8),
        lambda: nn.NormalizedSubmConv3d(32, 8),
        lambda: nn.QuantizedSubmConv3d(32, 8),
        lambda: nn.GenerativeConvTranspose3d(32, 8),
        lambda: nn.ConvBlock(nn.ConvTranspose3d(32, 8)).eval(),
        lambda: nn.ResidualBlock(32, 8).eval(),
        lambda: nn.BottleneckBlock(32, 32).eval(),
    ],
)
def test_every_convolution_and_block_takes_its_target_second(make):
    layer = make()
    whole = layer(X)
    want = ops.prune(whole, [5, 1, 7])
    for target in (want, want.coordinates, want.coords):
        got = layer(X, target)
        assert sites(got) == sites(want)
        assert_close(got.feats, want.feats)


def test_quantizing_a_subclass_keeps_its_behaviour_or_refuses():
    class Wide(nn.SubmConv3d):
        def __init__(self):
            super().__init__(32, 4, kernel_size=5)

    class Doubled(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) * 2

    model = mlx.nn.Sequential(Wide())
    want = values(model(X))
    mlx.nn.quantize(model, bits=8)
    mlx.nn.quantize(model, bits=8)
    assert np.abs(values(model(X)) - want).max() < 0.01
    gated = Wide()
    gated.gate = mx.ones(4)
    for layer, lost in ((Doubled(32, 4), "__call__"), (gated, "gate")):
        with pytest.raises(ValueError, match=f"cannot quantize {type(layer).__name__}.*{lost}"):
            mlx.nn.quantize(mlx.nn.Sequential(layer))


def test_running_statistics_stay_float32_in_a_narrow_model(backend):
    model = mlx.nn.Sequential(norm := nn.BatchNorm(1, momentum=0.001))
    norm.running_mean = mx.array([5.001])
    model.set_dtype(mx.bfloat16)
    assert (norm.weight.dtype, norm.running_mean.item()) == (mx.bfloat16, np.float32(5.001))
    model(mx.full((4, 1), 6, mx.bfloat16))
    assert norm.running_mean.item() == pytest.approx(5.002, abs=1e-5)


@pytest.mark.parametrize("layer", [nn.Linear(1, 1), nn.SubmConv3d(1, 1), nn.PReLU()])
def test_a_float32_weight_s_gradient_does_not_pass_through_half_precision(backend, layer):
    x = line(dict.fromkeys(range(0, 600, 2), -1000)).astype(mx.float16)
    _, grads = mlx.nn.value_and_grad(layer, lambda: layer(x).feats.astype(mx.float32).sum())()
    assert grads["weight"].min().item() == -300_000
