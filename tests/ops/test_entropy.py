import numpy as np
import pytest

from mlx_lattice import ops

CODERS = [
    (ops.range_encode_from_prob, ops.range_decode_from_prob),
    (ops.rans_encode_from_prob, ops.rans_decode_from_prob),
]


def test_cdf_follows_its_formula():
    cdf = np.array(ops.normalized_cdf([[0.25, 0.0, 0.75], [2.0, -1.0, 0.5]]))
    assert cdf.dtype == np.int16
    assert cdf.view(np.uint16).tolist() == [[0, 16384, 16385, 0], [0, 65534, 65535, 0]]
    assert ops.range_decode(cdf, ops.range_encode(cdf, [1, 2])).tolist() == [1, 2]


@pytest.mark.parametrize(("encode", "decode"), CODERS)
@pytest.mark.parametrize("rows", [0, 1, 3000])
def test_round_trip_costs_about_the_entropy(encode, decode, rows):
    rng = np.random.default_rng(0)
    prob = rng.dirichlet(np.ones(6), rows).astype(np.float32)
    symbols = (prob.cumsum(1)[:, :-1] < rng.random((rows, 1))).sum(1)
    stream = encode(prob, symbols)
    assert decode(prob, stream).tolist() == symbols.tolist()
    assert len(stream) <= -np.log2(prob[np.arange(rows), symbols]).sum() / 8 * 1.01 + 20


@pytest.mark.parametrize(("encode", "decode"), CODERS)
def test_damage_is_an_error(encode, decode):
    rng = np.random.default_rng(0)
    prob = rng.dirichlet(np.ones(4), 200)
    stream = encode(prob, rng.integers(0, 4, 200))
    for bad in (
        stream[:3],
        stream[:-8],
        b"\2" + stream[1:],
        stream[:8] + b"\xff" * 40,
        stream[:8] + bytes(40),
    ):
        with pytest.raises(ValueError, match="stream"):
            decode(prob, bad)
    with pytest.raises(ValueError, match="other probabilities"):
        decode(prob[::-1], stream)
    with pytest.raises(ValueError, match="out of range"):
        encode(prob, np.full(200, 4))


def test_a_stream_does_not_depend_on_the_table_s_memory_order():
    prob = np.tile([[0.1, 0.8, 0.1], [0.5, 0.125, 0.375]], (6, 1))
    cdf, symbols = np.array(ops.normalized_cdf(prob)), [0, 1, 2] * 4
    by_columns = np.asfortranarray(cdf)
    assert ops.range_encode(by_columns, symbols) == ops.range_encode(cdf, symbols)
    first_release = bytes.fromhex("0152000098808d2b6acb9613")  # from `by_columns`
    assert ops.range_decode(by_columns, first_release).tolist() == symbols
