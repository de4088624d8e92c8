import mlx.core as mx
import numpy as np
import pytest
from hypothesis import strategies as st
from lattice_contract import submanifold_conv3d_f32_to_f64

from mlx_lattice import SparseTensor, dequantize_weight, ops, quantize_weight

from support import (
    PADDING,
    ROWS,
    assert_close,
    assert_gradient,
    count,
    f64,
    for_examples,
    line,
    on_line,
    oracle,
    randn,
    random_tensor,
    sites,
    triples,
    values,
)

FORMS = ["lattice", "torch", "target", "subm", "transpose", "target_transpose", "generative"]
NORMALIZED = ["subm", "transpose", "target_transpose", "generative"]
CHANNELS = st.sampled_from([(3, 5, 1), (1, 1, 1), (4, 20, 1), (33, 17, 1), (6, 9, 3), (11, 11, 11)])
A, A_WEIGHT = {0: 1, 1: 2, 2: 3}, mx.array([1.0, 10, 100]).reshape(1, 3, 1, 1, 1)


def check_form(rng, form, dtype, rows, padding, channels, k, s, p, d, normalized=False):
    inputs, outputs, groups = channels
    up = "transpose" in form or form == "generative"
    if form == "subm":
        k, s, p = tuple(size | 1 for size in k), (1, 1, 1), (0, 0, 0)
    if form == "generative":
        p, d = (0, 0, 0), (1, 1, 1)
    x = random_tensor(
        rng, rows // (4 if up else 1), inputs, dtype, s if up else 1, padding, extent=2
    )
    target = random_tensor(rng, 30, 1, stride=1 if up else s, padding=padding, extent=2)
    taps = oracle.offsets(k, p, d, centred=not up and form != "torch")
    if "target" in form:
        want = sites(target)
    elif up or form == "torch":
        want = (oracle.grow_rows if up else oracle.torch_rows)(sites(x), s, taps)
    else:
        want = oracle.down_rows(sites(x), s)
    window = {"stride": s, "padding": p, "dilation": d}
    name, options = {
        "lattice": ("conv3d", {**window, "convention": "lattice"}),
        "torch": ("conv3d", {**window, "convention": "torch"}),
        "target": ("conv3d", {**window, "coordinates": target, "convention": "lattice"}),
        "subm": ("subm_conv3d", {"dilation": d}),
        "transpose": ("conv_transpose3d", window),
        "target_transpose": ("conv_transpose3d", {**window, "coordinates": target}),
        "generative": ("generative_conv_transpose3d", {"stride": s}),
    }[form]
    op = getattr(ops, f"normalized_{name}" if normalized else name)

    def function(feats, weight, bias):
        padded = mx.concatenate([feats, x.feats[count(x) :]])
        y = op(x.replace(feats=padded), weight, bias, groups=groups, **options)
        if form == "torch" and (k, p, d) == (s, (0, 0, 0), (1, 1, 1)):
            assert want == oracle.down_rows(sites(x), s)
        assert sites(y) == want
        assert y.stride == ((1, 1, 1) if up else s)
        return y.feats[: len(want)]

    def reference(feats, weight, bias):
        y = oracle.dense_conv(sites(x), feats, want, weight, s, taps, up, groups)
        if normalized and not (form == "subm" and k == d == (1, 1, 1)):
            energy = oracle.dense_conv(
                sites(x), np.ones_like(feats), want, weight**2, s, taps, up, groups
            )
            y = y / np.sqrt(energy + 1e-8)
        return y + bias

    weight = randn(rng, outputs, *k, inputs // groups, dtype=dtype)
    bias = randn(rng, outputs, dtype=dtype)
    assert_gradient(function, reference, [x.feats[: count(x)], weight, bias], rng, dtype)


GEOMETRY = {
    "rows": ROWS, "padding": PADDING, "k": triples(1, 3), "s": triples(1, 3), "p": triples(0, 1),
    "d": triples(1, 2),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_value_and_gradients_match_a_dense_grid(backend, dtype, form):
    def check(rng, **case):
        check_form(rng, form, dtype, **case)

    for_examples(check, 20 if dtype == mx.float32 else 8, channels=CHANNELS, **GEOMETRY)


@pytest.mark.parametrize("form", NORMALIZED)
def test_normalized_forms_match_a_dense_grid(backend, dtype, form):
    def check(rng, **case):
        check_form(rng, form, dtype, normalized=True, **case)

    for_examples(check, 6, channels=st.sampled_from([(3, 5, 1), (6, 9, 3)]), **GEOMETRY)


@pytest.mark.parametrize("channels", [(40, 70, 1), (96, 20, 1), (48, 48, 2), (37, 37, 37)])
def test_wide_and_ragged_channels(backend, channels):
    ones = (1, 1, 1)
    check_form(
        np.random.default_rng(1), "subm", mx.float32, 70, 0, channels, (3, 1, 3), ones, ones, ones
    )


def test_many_rows_cross_every_block_boundary(backend):
    rng = np.random.default_rng(2)
    rows = 2500 if backend == "metal" else 14000
    x = random_tensor(rng, rows, 3, extent=8 if backend == "metal" else 12)
    for k in ((1, 1, 3), (1, 1, 1)):
        taps = oracle.offsets(k, 0, 1, True)
        assert_gradient(
            lambda feats, weight: ops.subm_conv3d(x.replace(feats=feats), weight).feats,
            lambda feats, w, taps=taps: oracle.dense_conv(
                sites(x), feats, sites(x), w, 1, taps, False
            ),
            [x.feats, randn(rng, 7, *k, 3)],
            rng,
        )


def test_submanifold_matches_the_contract(backend):
    def check(rng, rows, k, d):
        k = tuple(size | 1 for size in k)
        x = random_tensor(rng, rows, 3)
        weight = randn(rng, int(np.prod(k)), 3, 2)
        bias = randn(rng, 2)
        want = submanifold_conv3d_f32_to_f64(
            sites(x),
            x.feats.tolist(),
            weight.tolist(),
            kernel_size=k,
            dilation=d,
            bias=bias.tolist(),
        )
        got = ops.subm_conv3d(x, weight, bias, kernel_size=k, dilation=d)
        assert_close(got.feats, np.array(want).reshape(-1, 2))

    for_examples(check, 10, rows=ROWS, k=triples(1, 4), d=triples(1, 2))


def test_non_finite_features_reach_only_their_neighbours(backend):
    def check(rng, bad):
        x = random_tensor(rng, 60, 2)
        feats = f64(x.feats)
        feats[0, 0] = feats[-1, 1] = bad
        weight = randn(rng, 3, 3, 3, 3, 2)
        with np.errstate(invalid="ignore"):
            taps = oracle.offsets((3, 3, 3), 0, 1, True)
            want = oracle.dense_conv(sites(x), feats, sites(x), f64(weight), 1, taps, False)
        assert np.isfinite(want).any()
        assert_close(ops.subm_conv3d(x.replace(feats=feats), weight).feats, want)

    for_examples(check, 6, bad=st.sampled_from([np.nan, np.inf, -np.inf]))


@pytest.mark.parametrize("axis", range(3))
def test_taps_are_not_mirrored_and_rows_keep_their_order(backend, axis):
    weight = A_WEIGHT.swapaxes(1, 1 + axis)
    y = ops.subm_conv3d(line({2: 3, 0: 1, 1: 2}, axis=axis), weight)
    assert y.feats[:, 0].tolist() == [32, 210, 321]


def test_gradients_of_the_worked_example(backend):
    x = line(A)
    grads = mx.grad(lambda f, w: ops.subm_conv3d(x.replace(feats=f), w).feats.sum(), (0, 1))(
        x.feats, A_WEIGHT
    )
    assert [g.reshape(-1).tolist() for g in grads] == [[11, 111, 110], [3, 6, 5]]


def test_empty_input_gives_empty_output_and_zero_gradient(backend):
    x = SparseTensor(np.zeros((0, 4), np.int32), np.zeros((0, 1)))
    weight = mx.ones((3, 3, 3, 3, 1))
    assert ops.conv3d(x, weight, stride=2).shape == (0, 3)
    assert not mx.grad(lambda w: ops.subm_conv3d(x, w).feats.sum())(weight).any()


def test_upsampling_needs_no_earlier_downsample(backend):
    weight = mx.array([1.0, 10]).reshape(1, 2, 1, 1, 1)
    assert on_line(ops.conv_transpose3d(line({0: 5}, stride=2), weight)) == {0: 5, 1: 50}
    far = SparseTensor([[0, 285, 280, 256]], [[1.0]], 2)
    grown = ops.generative_conv_transpose3d(far, mx.ones((1, 2, 2, 2, 1)))
    assert sites(grown) == [
        (0, x, y, z) for x in (570, 571) for y in (560, 561) for z in (512, 513)
    ]


def test_groups_keep_channels_apart(backend):
    y = ops.subm_conv3d(line({0: (1, 10), 1: (2, 20)}), mx.ones((2, 3, 1, 1, 1)), groups=2)
    assert y.feats.tolist() == [[3, 30], [3, 30]]


def test_half_precision_sums_in_float32(backend, dtype):
    cube = np.argwhere(np.ones((1, 3, 3, 3)))
    y = ops.subm_conv3d(
        SparseTensor(cube, mx.ones((27, 128), dtype)), mx.ones((1, 3, 3, 3, 128), dtype)
    )
    assert (y.dtype, y.feats[13, 0].item()) == (dtype, 3456)


def test_variants_in_one_evaluation_do_not_mix(backend):
    wide = mx.pad(A_WEIGHT, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)])
    ys = [
        ops.subm_conv3d(line(A).astype(t), w).feats
        for t in (mx.float16, mx.float32)
        for w in (A_WEIGHT, wide)
    ]
    mx.eval(ys)
    assert [y[:, 0].tolist() for y in ys] == [[210, 321, 32]] * 4


def test_a_weight_changed_in_place_is_read_anew():
    x, weight = line(A), mx.array(A_WEIGHT)
    first = ops.subm_conv3d(x, weight)
    weight *= 2
    assert (values(ops.subm_conv3d(x, weight)) == 2 * values(first)).all()


def test_targets_may_be_tensors_keys_or_arrays():
    x = line(A)
    target = np.array([[0, 3, 0, 0], [0, 9, 0, 0]])
    key = x.coord_manager.insert_coords(target)
    for coordinates in (target, key, SparseTensor(target, np.zeros((2, 1)))):
        assert on_line(ops.conv3d(x, A_WEIGHT, [0.5], coordinates=coordinates)) == {3: 3.5, 9: 0.5}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(5, 40), (8, 40, 5), (5, 2, 2, 2, 40), (5, 1, 1, 1, 40)])
def test_packed_weights_mean_their_dense_form(backend, dtype, bits, shape):
    rng = np.random.default_rng(0)
    x, weight = random_tensor(rng, 5, 40, dtype, stride=2), randn(rng, *shape, dtype=dtype)
    packed = quantize_weight(weight, bits=bits)
    dense = dequantize_weight(packed)
    assert (dense.shape, dense.dtype, packed.storage_in_channels) == (shape, dtype, 64)
    assert np.abs(f64(dense) - f64(weight)).max() < 8 / (2**bits - 1) + 0.05
    size = 1 if packed.is_pointwise else 2
    for op in (ops.conv3d, ops.normalized_conv_transpose3d):
        got, want = (op(x, w, kernel_size=size, stride=2).feats for w in (packed, dense))
        assert_close(got, want, dtype)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: ops.conv3d(x, A_WEIGHT, kernel_size=3), "weight's kernel"),
        (lambda x: ops.conv3d(x, mx.ones((8, 1, 1))), "27 taps"),
        (lambda x: ops.conv3d(x, mx.ones((1, 3, 3, 3, 2))), "2 input channels"),
        (lambda x: ops.conv3d(x, mx.ones(3)), "weight must be"),
        (lambda x: ops.conv3d(x, A_WEIGHT, mx.ones(2)), "bias must have shape"),
        (lambda x: ops.conv3d(x, A_WEIGHT, stride=0), "stride must be from 1"),
        (lambda x: ops.conv3d(x, A_WEIGHT, stride=1.5), "stride must be an integer"),
        (lambda x: ops.conv3d(x, A_WEIGHT, padding=(1, 1)), "three ints"),
        (lambda x: ops.conv3d(x, A_WEIGHT, convention="cuda"), "convention"),
        (lambda x: ops.conv3d(x, A_WEIGHT, stride=2, coordinates=x), "must have stride"),
        (lambda x: ops.conv3d(x.feats, A_WEIGHT), "must be a SparseTensor"),
        (lambda x: ops.conv3d(x.astype(mx.int32), A_WEIGHT), "float32, float16 or bfloat16"),
        (lambda x: ops.subm_conv3d(x, mx.ones((1, 2, 2, 2, 1))), "odd"),
        (lambda x: ops.conv_transpose3d(x, A_WEIGHT), "divisible"),
        (lambda x: ops.pool3d(x, kernel_size=1000), "the limit is 32768"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(line(A))
