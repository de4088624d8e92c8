import gc
import pickle
import weakref

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import Coordinates, SparseTensor, ops
from mlx_lattice.core.coords import CoordinateManager
from mlx_lattice.kernels import native

from support import line, on_line, sites

COORDS = [[1, 0, 0, 0], [0, 1, 0, 0], [1, 2, 0, 0], [7, 7, 7, 7]]


def padded():
    return SparseTensor(mx.array(COORDS), mx.arange(4.0)[:, None], (1, 2, 1), active_rows=3)


def test_members():
    x = padded()
    assert (x.shape, x.stride, x.active_count.tolist(), x.batch_counts) == (
        (4, 1),
        (1, 2, 1),
        [3],
        (1, 2),
    )
    assert [rows.tolist() for rows in x.batch_rows] == [[1], [0, 2]]
    coords, feats = x.decomposed_coordinates_and_features
    assert (coords[1].tolist(), feats[1].tolist()) == ([[0, 0, 0], [2, 0, 0]], [[0], [2]])
    assert (
        repr(x) == "SparseTensor(rows=3, capacity=4, channels=1, batches=2, "
        "stride=(1, 2, 1), dtype=float32)"
    )


def test_replace_keeps_the_set_only_for_new_features():
    x = padded()
    assert x.replace(feats=mx.ones((4, 5))).coord_key is x.coord_key
    assert x.astype(mx.float16).reuse_coords_from(x).dtype == mx.float16
    moved = x.replace(stride=4)
    assert (moved.same_coords(x), moved.active_rows.item()) == (False, 4)
    with pytest.raises(ValueError, match="do not share"):
        moved.reuse_coords_from(x)


def test_components_and_pickles_keep_padding_and_empty_batches():
    for x in (padded(), SparseTensor(COORDS[:3], np.ones((3, 1)), batch_counts=(1, 2, 0))):
        for y in (
            SparseTensor.from_components(x.export_components()),
            pickle.loads(pickle.dumps(x)),
        ):
            assert (sites(y), y.shape, y.stride, y.batch_counts) == (
                sites(x),
                x.shape,
                x.stride,
                x.batch_counts,
            )


def test_the_manager_names_sets_without_keeping_them():
    manager, coords = CoordinateManager(), mx.array(COORDS)
    key = manager.insert_coords(coords, 2)
    assert key == manager.insert_coords(coords, 2) != manager.insert_coords(coords)
    assert manager.coords(key) is coords
    assert not CoordinateManager().owns(key)
    x = SparseTensor(coords, mx.ones((4, 1)), 2, coord_key=key, coord_manager=manager)
    assert ops.pool3d(x).coord_key == ops.max_pool3d(x).coord_key
    other = manager.insert_coords([COORDS[2], [9, 9, 9, 9]], 2)
    assert manager.inverse_map(key, other).tolist() == [2, -1]
    assert manager.submanifold_kernel_relation(key) is ops.submanifold_kernel_relation(x)
    with pytest.raises(ValueError, match="manager-owned"):
        SparseTensor(mx.array(COORDS), x.feats, 2, coord_key=key, coord_manager=manager)


def test_geometry_goes_with_its_last_tensor_without_a_collection():
    gc.disable()
    try:
        x, target = line({0: 1, 1: 2}), line({1: 1, 5: 1})
        coarse = ops.pool3d(x)
        results = [
            x + target,
            ops.conv3d(x, mx.ones((1, 1)), coordinates=target),
            ops.pool_transpose3d(coarse, x),
        ]
        alive = [weakref.ref(t.coordinates) for t in (target, results[0], x, coarse)]
        del target, results
        assert [ref() is None for ref in alive] == [True, True, False, False]
        del x, coarse
        assert not any(ref() for ref in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [np.array, mx.array])
def test_changing_an_array_later_changes_no_tensor(make):
    coords, manager = make([[0, 0, 0, 0], [0, 1, 0, 0]]), CoordinateManager()
    x = SparseTensor(coords, [[1.0], [2.0]], coord_manager=manager)
    coords[1, 1] = 2**30
    x.coords[0, 1] = 77
    table = ops.submanifold_kernel_relation(x).require_implicit_gemm().out_in_map
    np.asarray(table)[:] = 10**9
    assert on_line(ops.subm_conv3d(x, mx.ones((1, 3, 3, 3, 1)))) == {0: 3, 1: 3}
    assert manager.insert_coords(coords) != x.coord_key


def test_strided_and_broadcast_views(backend):
    coords = np.asfortranarray(np.array([[0, i, 0, 0] for i in range(6)]))[::-2]
    for feats in (
        mx.arange(12.0).reshape(2, 6).T[::2],
        mx.broadcast_to(mx.array([1.0, 2]), (3, 2)),
    ):
        x, weight = SparseTensor(coords, feats), mx.broadcast_to(mx.array(1.0), (1, 5, 1, 1, 2))
        rows = np.array(feats).sum(1)
        assert (
            ops.subm_conv3d(x, weight).feats[:, 0].tolist()
            == np.convolve(rows, [1, 1, 1], "same").tolist()
        )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"coords": np.zeros((2, 3), int)}, r"shape \(N, 4\)"),
        ({"coords": np.zeros((2, 4))}, "use voxelize"),
        ({"coords": np.full((2, 4), 2**63, np.uint64)}, "range of int64"),
        ({"feats": np.ones(2)}, "rows, channels"),
        ({"feats": np.ones((3, 1))}, "one row per coordinate"),
        ({"feats": [["a"], ["b"]]}, "real numbers"),
        ({"active_rows": 3}, "active_rows must be from 0 to 2"),
        ({"batch_counts": (1, 2)}, "must sum"),
        ({"batch_counts": (2, 0)}, "disagrees with the batch column"),
        ({"stride": -1}, "stride"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        SparseTensor(**{"coords": COORDS[:2], "feats": np.ones((2, 1)), **arguments})


def test_assigning_to_features_changes_no_tensor():
    feats = mx.ones((1, 1))
    x = SparseTensor([[0, 0, 0, 0]], feats)
    assert (x.feats is feats) == (native is not None)
    feats += 1
    for shown in (x.feats, ops.reindex_sparse(x, x).feats, x.astype(mx.float32).feats):
        shown *= 0
    assert x.feats.item() == 1


def test_an_iterated_model_does_not_keep_its_history():
    _first = y = line({0: 1, 1: 2})
    history = []
    for _ in range(100):
        y = ops.pool_transpose3d(ops.avg_pool3d(y))
        history.append(weakref.ref(y.coordinates))
    assert sum(kept() is not None for kept in history) < 10
    assert ops.avg_pool3d(y).same_coords(ops.max_pool3d(y))


def test_a_negative_batch_survives_a_pickle():
    assert sites(pickle.loads(pickle.dumps(SparseTensor([[-1, 0, 0, 0]], [[1.0]])))) == [
        (-1, 0, 0, 0)
    ]


def test_a_chain_of_joins_keeps_no_intermediate_set():
    frames, history = [line({i: 1, i + 1: 1}) for i in range(5)], []
    total = frames[0]
    for frame in frames[1:]:
        total = total + frame
        history.append(weakref.ref(total.coordinates))
    assert [kept() is None for kept in history] == [True, True, True, False]
    assert (frames[0] + frames[1]).same_coords(frames[0] + frames[1])


def test_the_coordinate_set_has_no_padding_and_cannot_be_changed():
    x = padded()
    assert (len(x.coordinates), x.values.tolist(), x.dimension) == (3, [[0], [1], [2]], 3)
    assert x.with_values(x.values + 1).feats.tolist() == [[1], [2], [3], [0]]
    assert x.coordinates.lookup(COORDS[::-1]).tolist() == [-1, 2, 1, 0]
    with pytest.raises(ValueError, match="read-only"):
        x.coordinates.rows[0, 0] = 5
    own = Coordinates([[0, 5], [1, 6]], 2, dimension=1)
    a, b = (SparseTensor(own, [[1.0], [2.0]]) for _ in range(2))
    assert (a.same_coords(b), a.stride, a.coords.tolist()) == (True, (2,), [[0, 5], [1, 6]])
    assert pickle.loads(pickle.dumps([a, own]))[0].coords.tolist() == own.rows.tolist()
    with pytest.raises(ValueError, match="one row per coordinate"):
        x.with_values(x.feats)


def test_derived_sets_belong_to_their_source_s_manager():
    x = line({0: 1, 1: 2})
    y = ops.pool3d(x)
    assert x.coord_manager.owns(y.coord_key)
    assert x.coord_manager.insert_coords(y.coords, 2) == y.coord_key


def test_many_batches_decompose_with_their_gradient():
    batches = np.random.default_rng(0).integers(0, 1500, 4000)
    x = SparseTensor(np.column_stack([batches, np.arange(4000)]), mx.ones((4000, 1)), dimension=1)

    def weighted(feats):
        parts = x.replace(feats=feats).decomposed_features
        assert [len(part) for part in parts] == np.bincount(batches).tolist()
        return mx.stack([i * part.sum() for i, part in enumerate(parts)]).sum()

    assert mx.grad(weighted)(x.feats)[:, 0].tolist() == batches.tolist()
