from itertools import product

import numpy as np
import pytest
from hypothesis import strategies as st

import mlx_lattice
from mlx_lattice import ops
from mlx_lattice.core import coordinates
from mlx_lattice.core.curves import CURVES
from mlx_lattice.core.window import Window
from mlx_lattice.extend import Coordinates
from mlx_lattice.kernels import geometry

from support import for_examples

CORNERS = [0, -7, 2**31 - 41, -(2**31), 2**63 - 45, -(2**63) + 4]


def block(rng, count, dimension, corner=0, side=None):
    side = side or {1: 40, 2: 14, 3: 8, 4: 5}[dimension]
    cells = rng.integers(0, side, (count, dimension)) + corner
    rows = np.unique(np.column_stack([rng.choice([0, 1, 5], count), cells]), axis=0)
    is_narrow = -(2**31) <= corner < 2**31
    return rng.permutation(rows).astype(np.int32 if is_narrow else np.int64)


def window_of(dimension, *fields):
    return Window(*((field,) * dimension for field in fields))


def hashed(fine, coarse, window):
    return np.array(
        Coordinates(fine.rows, dimension=fine.dimension).index.neighbours(
            coarse.rows, window, False
        )
    )


def test_tables_from_the_octree_are_the_hashed_ones(monkeypatch):
    def check(rng, count, dimension, corner, levels, fields):
        is_refined = property(lambda self: self.stride[0] < 2**levels)
        monkeypatch.setattr(Coordinates, "_has_few_parents", is_refined)
        fine = Coordinates(block(rng, count, dimension, corner), dimension=dimension)
        window = window_of(dimension, *fields)
        assert window.is_near
        assert np.array_equal(fine.table_from(fine, window).host(), hashed(fine, fine, window))
        coarse, halves = fine.parents(2), window_of(dimension, 2, 2, 0, 1)
        above = [(batch, *(c // 2 for c in cell)) for batch, *cell in fine.rows.tolist()]
        assert list(map(tuple, coarse.rows.tolist())) == list(dict.fromkeys(above))
        down, cells = coarse.table_from(fine, halves), np.array(fine.cells_in(coarse).rows)
        assert np.array_equal(down.host(), hashed(fine, coarse, halves))
        assert list(map(tuple, coarse.rows[cells].tolist())) == above
        up = down.inverse.host()
        assert np.array_equal(up.max(axis=0, initial=-1), cells)
        assert all(down.host()[tap, up[tap, row]] == row for tap, row in np.argwhere(up >= 0))

    for_examples(
        check,
        150,
        count=st.sampled_from([300, 0, 1, 20]),
        dimension=st.integers(1, 4),
        corner=st.sampled_from(CORNERS),
        levels=st.integers(1, 5),
        fields=st.sampled_from(
            [(3, 1, -1, 1), (5, 1, -2, 1), (3, 1, -2, 2), (3, 1, 0, 1), (4, 1, -1, 1)]
        ),
    )


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("stride", [1, 2**28, 2**30])
def test_a_dense_set_takes_the_octree_by_itself(threads, stride):
    fine = Coordinates(block(np.random.default_rng(0), 60000, 3, -9, 32), stride)
    window, usual = window_of(3, 3, 1, -1, 1), mlx_lattice.backend_info()["threads"]
    mlx_lattice.set_num_threads(threads)
    try:
        table = fine.table_from(fine, window).host()
    finally:
        mlx_lattice.set_num_threads(usual)
    assert ("index" in vars(fine)) == (stride == 2**30)  # which has no coarser level
    assert np.array_equal(table, hashed(fine, fine, window))


def test_scattered_rows_are_hashed():
    fine = Coordinates(block(np.random.default_rng(0), 2 * coordinates._FEWEST_REFINED, 3, 0, 999))
    fine.table_from(fine, window_of(3, 3, 1, -1, 1))
    assert "_halving" not in vars(fine)


@pytest.mark.parametrize("fields", [(3, 1, -1, 1), (2, 2, 0, 1)])
def test_a_repeated_row_is_named(fields):
    rows = [(0, *cell) for cell in product(range(16), repeat=3)]
    fine = Coordinates([*rows, rows[77]])
    with pytest.raises(ValueError, match="rows 77 and 4096"):
        fine.parents(fields[1]).table_from(fine, window_of(3, *fields))


@pytest.mark.parametrize("curve", CURVES)
def test_a_coarser_level_has_the_order_that_it_would_sort_to(curve):
    def check(rng, count, dimension, corner):
        level = Coordinates(block(rng, count, dimension, corner), dimension=dimension)
        level.parents(2).parents(2)
        for depth in (12, 11, 10):
            alone = Coordinates(level.rows, dimension=dimension)
            codes = np.array(ops.curve_codes(alone, curve, depth=depth))
            order = ops.curve_order(level, curve, depth=depth)
            assert order.tolist() == np.argsort(codes, kind="stable").tolist()
            level = level.parents(2)

    for_examples(
        check,
        count=st.sampled_from([200, 0, 1]),
        dimension=st.integers(1, 4),
        corner=st.sampled_from([0, -3, 1021, 2500]),
    )


@pytest.mark.parametrize("shift", [0, 12, 25, 56])
def test_the_sampled_share_of_parents_is_near_the_true_one_on_any_grid(shift):
    rows = np.argwhere(np.ones((1, 32, 32, 32))) << shift
    rows = np.ascontiguousarray(rows, np.int32 if shift < 32 else np.int64)
    assert geometry.parent_share(rows) == pytest.approx(1 if shift else 1 / 8, abs=0.02)
