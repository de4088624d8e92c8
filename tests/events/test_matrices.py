import operator

import mlx.core as mx
import numpy as np
import pytest
from scipy import sparse

from mlx_lattice import events, ops
from mlx_lattice.events import CSC, CSR, BinaryArray, FixedNumPerPost, FixedNumPerPre

from support import assert_close, f64, line

ROWS, COLS, DATA = [2, 0, 2, 0, 2], [3, 1, 0, 1, 2], [1.0, 2, 3, 4, 5]
DENSE = sparse.coo_array((DATA, (ROWS, COLS)), (3, 4)).toarray()


@pytest.fixture(params=[CSR, CSC])
def matrix(request):
    return request.param.from_coo(DATA, ROWS, COLS, shape=(3, 4))


def test_conversions_describe_one_matrix(matrix):
    kind = type(matrix)
    assert (matrix.nse, matrix.shape, matrix.T.shape, matrix.dtype) == (
        5,
        (3, 4),
        (4, 3),
        mx.float32,
    )
    for same in (
        matrix,
        matrix.tocsr(),
        matrix.tocsc(),
        matrix.T.T,
        kind.fromdense(DENSE),
        kind.from_scipy(sparse.lil_array(DENSE)),
    ):
        assert f64(same.todense()).tolist() == same.to_scipy().toarray().tolist() == DENSE.tolist()
    shared = matrix.with_data(2.0)
    assert {
        m.data.size for m in (shared.T, shared.tocsr(), shared.tocsc(), -shared * 3, shared[1:])
    } == {1}
    assert shared.todense()[0, 1] == 4


@pytest.mark.parametrize(
    "rows", [0, -1, slice(1, None), slice(None, None, -2), [2, -3, 2], [], np.array([1])]
)
def test_row_selection(matrix, rows):
    assert np.array_equal(np.array(matrix[rows]), DENSE[rows])


@pytest.mark.parametrize(
    "op", [operator.add, operator.sub, operator.mul, operator.truediv, operator.mod]
)
def test_arithmetic_acts_on_the_stored_values(matrix, op):
    stored, dense = matrix.to_scipy().tocoo(), np.arange(-12.5, -1).reshape(3, 4)
    for other, at_entries in (
        (-1.5, -1.5),
        (dense, dense[stored.coords]),
        (matrix * 0.3, stored.data * np.float32(0.3)),
    ):
        assert_close(op(matrix, other).data, op(stored.data, at_entries))
        assert_close(op(other, matrix).data, op(at_entries, stored.data))
    assert_close(abs(-(+matrix)).todense(), DENSE)
    with pytest.raises(ValueError, match="same structure"):
        op(matrix, type(matrix).fromdense(DENSE))


def test_structure_helpers_are_stable():
    def lists(arrays):
        assert {a.dtype for a in arrays} == {mx.int32}
        return [a.tolist() for a in arrays]

    indptr, indices, _ = by_rows = events.coo2csr(ROWS, COLS, shape=(3, 4))
    assert lists(by_rows) == [[0, 2, 2, 5], [1, 1, 3, 0, 2], [1, 3, 0, 2, 4]]
    assert lists(events.coo_to_csc_index(ROWS, COLS, shape=(3, 4))) == [
        [0, 1, 3, 4, 5],
        [2, 0, 0, 2, 2],
        [2, 1, 3, 4, 0],
    ]
    assert lists(events.csr_to_coo_index(indptr, indices)) == [[0, 0, 2, 2, 2], [1, 1, 3, 0, 2]]
    by_columns = events.csr_to_csc_index(indptr, indices, shape=(3, 4))
    assert lists(by_columns) == [[0, 1, 3, 4, 5], [2, 0, 0, 2, 2], [3, 0, 1, 4, 2]]
    assert lists(events.csc_to_csr_index(*by_columns[:2], shape=(3, 4))) == [
        [0, 2, 2, 5],
        [1, 1, 0, 2, 3],
        [1, 2, 0, 3, 4],
    ]
    assert events.csr_to_csc_index(indptr, indices, shape=(3, 4), include_perm=False)[2] is None


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ((1.0, [0, 3], [0, 1, 2]), "indices holds 3, which is out of range"),
        ((1.0, [0, -1], [0, 1, 2]), "indices holds -1"),
        ((1.0, np.array([0, 2**32]), [0, 1, 2]), "indices holds 4294967296"),
        ((1.0, [0.0, 1.0], [0, 1, 2]), "indices must be a vector of integers"),
        ((1.0, [0, 1], [0, 2]), "indptr must have length 3"),
        ((1.0, [0, 1], [1, 1, 2]), "indptr must start at 0"),
        ((1.0, [0, 1], [0, 1, 1]), "indptr must end at"),
        ((1.0, [0, 1], [0, 3, 2]), "non-decreasing order"),
        (([1.0, 2, 3], [0, 1], [0, 1, 2]), "data must be"),
    ],
)
def test_a_wrong_structure_is_refused_by_name(arrays, cause):
    with pytest.raises(ValueError, match=cause):
        CSR(arrays, shape=(2, 3))


def test_other_mistakes(matrix):
    with pytest.raises(ValueError, match="rows holds 3"):
        CSR.from_coo(1.0, [3], [0], shape=(3, 3))
    with pytest.raises(ValueError, match=r"shape \(4,\) or \(4, batch\)"):
        matrix @ mx.ones(3)
    with pytest.raises(IndexError, match="out of range"):
        matrix[3]


def test_fixed_numbers_of_connections(backend):
    data, indices = mx.array([[1.0, 2], [3, 4]]), [[2, 0], [1, 1]]
    pre, dense = FixedNumPerPre((data, indices), shape=(2, 3)), [[2, 0, 1], [0, 7, 0]]
    assert pre.todense().tolist() == pre.tocsc().todense().tolist() == dense
    assert (type(pre.T), pre.T.indices.tolist(), pre.T.data.shape) == (
        FixedNumPerPost,
        indices,
        (2, 2),
    )
    post = FixedNumPerPost((2.0, indices), shape=(3, 2))
    assert ((BinaryArray([1, 1]) @ pre).tolist(), (post @ BinaryArray([0, 5])).tolist()) == (
        [2, 7, 1],
        [0, 4, 0],
    )
    assert mx.grad(lambda w: (pre.with_data(w) @ mx.array([1.0, 2, 3])).sum())(data).tolist() == [
        [3, 1],
        [2, 2],
    ]


def test_events_travel_over_a_cloud():
    x, spike = line({0: 0, 1: 0, 2: 0, 9: 0}), BinaryArray([1, 0, 0, 0])
    assert (CSR.from_relation(ops.submanifold_kernel_relation(x)) @ spike).tolist() == [1, 1, 0, 0]
    knn = ops.knn_relation(x, k=2)
    assert CSR.from_relation(knn, knn.distances).todense()[3].tolist() == [0, 0, 49, 0]
