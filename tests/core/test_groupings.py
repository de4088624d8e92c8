from itertools import pairwise, product

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import ops
from mlx_lattice.core.curves import CURVES
from mlx_lattice.extend import Coordinates

from support import SHARED, needs_shared, random_coords
from support.transformer import curve_code, patches


def members(segments):
    return [segments.indices.tolist()[a:b] for a, b in pairwise(segments.offsets.tolist())]


@needs_shared
@pytest.mark.parametrize("curve", CURVES)
def test_codes_are_the_references_at_every_depth(curve):
    stored = mx.load(str(SHARED / "peers/ptv3/codes.safetensors"))
    for depth in range(1, 17):
        cells = Coordinates(np.pad(np.array(stored[f"depth{depth}.cells"]), [(0, 0), (1, 0)]))
        assert (
            ops.curve_codes(cells, curve, depth=depth).tolist()
            == stored[f"depth{depth}.{curve}"].tolist()
        )


@pytest.mark.parametrize("dimension", [1, 2, 3, 4])
@pytest.mark.parametrize("curve", ["hilbert", "hilbert-trans"])
def test_a_hilbert_curve_steps_to_a_neighbour(curve, dimension):
    rows = np.array([(0, *cell) for cell in product(range(8), repeat=dimension)])
    order = np.array(ops.curve_order(Coordinates(rows, dimension=dimension), curve))
    assert (np.abs(np.diff(rows[order], axis=0)).sum(1) == 1).all()


@pytest.mark.parametrize("depth", [0, 5, 15, 32])
@pytest.mark.parametrize("curve", CURVES)
def test_the_order_holds_for_many_batches_and_wide_coordinates(curve, depth):
    rng = np.random.default_rng(depth)
    rows = np.column_stack([rng.choice([0, 9, 70000], 300), rng.integers(0, 2**depth, (300, 3))])
    want = sorted(range(300), key=lambda i: (rows[i, 0], curve_code(rows[i, 1:], curve, depth)))
    assert ops.curve_order(Coordinates(rows), curve, depth=depth).tolist() == want


def test_a_batch_that_reaches_below_zero_is_moved_up():
    rows = np.array([[0, -3, 2, 1], [2, 1, 1, -9], [0, 0, 5, 0]])
    moved = np.array([[0, 0, 2, 1], [2, 1, 1, 0], [0, 3, 5, 0]])
    assert (
        ops.curve_codes(Coordinates(rows)).tolist() == ops.curve_codes(Coordinates(moved)).tolist()
    )


def test_what_a_curve_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="below 2\\^32"):
        ops.curve_order(Coordinates([[0, 2**32, 0, 0]]))
    with pytest.raises(ValueError, match="codes of 66 bits"):
        ops.curve_codes(Coordinates([[0, 2**21, 0, 0]]))
    with pytest.raises(ValueError, match="depth must be from 3"):
        ops.curve_codes(Coordinates([[0, 4, 0, 0]]), depth=2)
    with pytest.raises(ValueError, match="spans more than"):
        ops.curve_order(Coordinates([[0, -(2**63), 0, 0], [0, 2**63 - 1, 0, 0]]))


@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("size", [1, 16, 40, 1000])
def test_a_short_last_patch_borrows_keys(size, shrink):
    rows = random_coords(np.random.default_rng(0), 150, batches=(0, 0, 0, 0, 3)) + np.array(
        [0, 3, 3, 3]
    )
    cells = Coordinates(rows)
    groups = ops.patch_groups(cells, size, "hilbert", shrink=shrink)
    assert list(zip(members(groups.queries), members(groups.keys))) == list(
        patches(rows, size, "hilbert", 3, shrink)
    )
    assert ops.patch_groups(cells, size, "hilbert", shrink=shrink) is groups


@pytest.mark.parametrize("shift", [(0, 0, 0), (1, -2, 7)])
def test_a_window_holds_the_rows_of_one_shifted_cell(shift):
    rows, want = random_coords(np.random.default_rng(0), 200, extent=6), {}
    for i, window in enumerate((rows + np.array([0, *shift])) // (1, 4, 3, 5)):
        want.setdefault(tuple(window), []).append(i)
    assert members(ops.window_groups(Coordinates(rows), (4, 3, 5), shift).keys) == list(
        want.values()
    )


def test_clouds_pair_up_by_batch():
    groups = ops.cloud_groups(
        Coordinates([[1, 0], [0, 0], [1, 1]], dimension=1),
        Coordinates([[2, 0, 0, 0], [1, 0, 0, 0]]),
    )
    assert (members(groups.queries), members(groups.keys)) == ([[1], [0, 2], []], [[], [1], [0]])


def test_an_empty_set_has_no_groups():
    cells = Coordinates(np.zeros((0, 4), int))
    for groups in (
        ops.patch_groups(cells, 4, shrink=True),
        ops.window_groups(cells, 4, 1),
        ops.cloud_groups(cells),
    ):
        assert groups.queries.count == groups.pair_count() == 0
