from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import strategies as st

from mlx_lattice import SparseTensor, ops

from support import (
    PADDING,
    ROWS,
    for_examples,
    oracle,
    random_coords,
    random_tensor,
    sites,
    triples,
    values,
)

TOP = 2**31 - 1


def tuples(array):
    return [tuple(row) for row in array.tolist()]


def test_set_functions_match_python_sets_and_allow_repeats():
    def check(rng, left, right, stride, scale):
        a, b = (rng.integers(-2, 2, (n, 4)) * scale for n in (left, right))
        a = a.astype(np.int32) if scale == 1 else a
        p, q = tuples(a), tuples(b)
        assert sites(ops.union_coords(a, b)) == oracle.first_seen(p + q)
        assert sites(ops.intersection_coords(a, b)) == oracle.first_seen(c for c in p if c in q)
        assert sites(ops.downsample_coords(a, stride)) == oracle.down_rows(p, stride)
        assert ops.inverse_map(a, b).tolist() == [p.index(c) if c in p else -1 for c in q]
        assert ops.contains_coords(a, b).tolist() == [c in p for c in q]

    for_examples(
        check, left=ROWS, right=ROWS, stride=triples(1, 4), scale=st.sampled_from([1, 2**61])
    )


def test_relations_list_the_edges_of_the_model():
    def check(rng, rows, padding, k, s, p, d, kind):
        x = random_tensor(rng, rows, 1, padding=padding, extent=2)
        target = random_tensor(rng, 9, 1, stride=s, extent=2)
        window = {"kernel_size": k, "stride": s, "padding": p, "dilation": d}
        taps = oracle.offsets(k, p, d, kind != "transposed")
        if kind != "transposed":
            window["convention"] = "lattice"
        if kind == "target":
            out, cached = sites(target), partial(ops.target_kernel_relation, x, target, **window)
            built = ops.build_target_kernel_relation(
                x.coords, target.coords, active_rows=x.active_rows, **window
            )
        elif kind == "transposed":
            out = oracle.grow_rows(sites(x), s, taps)
            cached = partial(ops.transposed_kernel_relation, x, **window)
            built = ops.build_transposed_kernel_relation(x.coords, x.active_rows, k, s, p, d)
        else:
            out, cached = oracle.down_rows(sites(x), s), partial(ops.kernel_relation, x, **window)
            built = ops.build_kernel_relation(x.coords, x.active_rows, k, s, p, d, "lattice")
        want = oracle.edges(sites(x), out, s, taps, kind == "transposed")
        assert cached() is cached()
        for relation in (cached(), built):
            edges = relation.edges
            assert (
                list(zip(*(c.tolist() for c in (edges.out_rows, edges.kernel_ids, edges.in_rows))))
                == want
            )
            assert relation.counts.tolist() == [len(want), len(out)]
            assert tuples(relation.out_coords)[: len(out)] == out
            table = np.array(relation.require_implicit_gemm().out_in_map)
            assert [(o, t, table[o, t]) for o, t in np.argwhere(table >= 0)] == want
            masks = np.array(relation.implicit_gemm.row_masks)
            assert ((masks[:, :1] >> np.arange(len(taps)) & 1) == (table >= 0)).all()
            for column, view in enumerate(
                (relation.out_view, relation.kernel_view, relation.in_view)
            ):
                keys = np.repeat(np.arange(view.row_offsets.size - 1), np.diff(view.row_offsets))
                assert [want[e][column] for e in view.edge_ids.tolist()] == keys.tolist()

    for_examples(
        check, 40, rows=ROWS, padding=PADDING, k=triples(1, 3), s=triples(1, 2), p=triples(0, 1),
        d=triples(1, 2), kind=st.sampled_from(["forward", "target", "transposed"]),
    )  # fmt: skip


def test_offsets_centre_only_odd_axes():
    assert ops.kernel_offsets((3, 1, 2), 2) == tuple((x, 0, z) for x in (-2, 0, 2) for z in (0, 2))


def test_coordinates_never_wrap():
    ends = SparseTensor(np.int32([[0, TOP, 0, 0], [0, -TOP - 1, 0, 0]]), [[1.0], [2.0]], 2)
    assert ops.subm_conv3d(ends, mx.ones((1, 3, 3, 3, 1))).feats.tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="outside the range of int32"):
        ops.pool_transpose3d(ends)
    with pytest.raises(ValueError, match="outside the range of int32"):
        ops.child_coords_from_indices(ends.coords, [0, 0])
    wide = ends.replace(coords=ends.coords.astype(mx.int64))
    assert sites(ops.pool_transpose3d(wide))[4] == (0, 2 * TOP + 1, 0, 0)
    with pytest.raises(ValueError, match="outside the range of int64"):
        ops.pool3d(SparseTensor([[0, 2**63 - 1, 0, 0]], [[1.0]]), kernel_size=3, stride=1)


def test_sizes_past_the_limits_are_refused_at_once():
    x = SparseTensor(np.argwhere(np.ones((1, 50, 50, 50))), np.ones((125000, 1)), 2)
    with pytest.raises(ValueError, match=r"2\^31 table entries"):
        ops.pool3d(x, kernel_size=31, stride=1)
    with pytest.raises(ValueError, match=r"2\^29 generated rows"):
        ops.pool_transpose3d(x, kernel_size=20)
    with pytest.raises(ValueError, match="edges"):
        ops.knn_relation(x, k=10**5)


def z_curve(row):
    return row[0], sum(
        (row[1 + a] >> bit & 1) << 3 * bit + a for bit in range(64) for a in range(3)
    )


def test_morton_order_follows_the_z_curve():
    rng = np.random.default_rng(0)
    small = np.abs(random_coords(rng, 50, extent=2**20))
    assert ops.morton_codes(small).tolist() == [
        (b << 60) + code for b, code in map(z_curve, small.tolist())
    ]
    for coords in (small, random_coords(rng, 50, 2**30, batches=(0, 9, 16))):
        ordering = ops.morton_sort_coords(coords)
        assert ordering.coords.tolist() == sorted(coords.tolist(), key=z_curve)
        assert ordering.coords[ordering.inverse_rows].tolist() == coords.tolist()
    for clash in ([[0, 2**20, 0, 0], [1, 0, 0, 0]], [[16, 0, 0, 0]]):
        with pytest.raises(ValueError, match="morton_order"):
            ops.morton_codes(clash)


def test_occupancy_round_trip():
    def check(rng, rows, padding):
        x = random_tensor(rng, rows, 1, padding=padding)
        parents = ops.occupancy_downsample(x.coords, x.active_rows)
        children = ops.occupancy_expand(parents.coords, parents.occupancy)
        order = oracle.down_rows(sites(x), 2)
        place = {
            c: (order.index(oracle.down_rows([c], 2)[0]), c[1] % 2 + c[2] % 2 * 2 + c[3] % 2 * 4)
            for c in sites(x)
        }
        assert (sites(parents), sites(children)) == (order, sorted(place, key=place.get))
        assert list(zip(children.parent_rows.tolist(), children.child_indices.tolist())) == sorted(
            place.values()
        )

    for_examples(check, rows=ROWS, padding=PADDING)


def test_neighbour_search_matches_all_pairs():
    def check(rng, rows, queries, padding, most, radius):
        source, query = (
            random_tensor(rng, n, 1, padding=padding, extent=5) for n in (6 * rows, queries)
        )
        if radius is None:
            most = most or 3
            relation = ops.knn_relation(source, query, k=most)
        else:
            relation = ops.radius_relation(source, query, radius=radius, max_neighbors=most)
        want, candidates = [], sites(source)
        for q, c in enumerate(sites(query)):
            near = sorted(
                (sum((a - b) ** 2 for a, b in zip(c, s)), i)
                for i, s in enumerate(candidates)
                if s[0] == c[0]
            )
            near = [pair for pair in near if radius is None or pair[0] <= radius**2][:most]
            want += [(q, i, rank, distance) for rank, (distance, i) in enumerate(near)]
        edges = relation.edges
        columns = edges.query_rows, edges.source_rows, edges.neighbor_ids, relation.distances
        assert list(zip(*(column.tolist() for column in columns))) == want
        assert relation.counts.tolist() == [len(want), len(sites(query))]
        gathered = ops.gather_neighbor_features(source, relation)
        assert gathered[:, 0].tolist() == values(source)[[i for _, i, _, _ in want], 0].tolist()

    most, radius = st.sampled_from([5, 1, 70, None]), st.sampled_from([None, 0, 2, 7.5])
    for_examples(check, 40, rows=ROWS, queries=ROWS, padding=PADDING, most=most, radius=radius)


def test_a_radius_that_is_a_root_reaches_that_distance():
    cube = np.argwhere(np.ones((1, 3, 3, 3)))
    found = [
        ops.build_radius_relation(cube, cube[13:14], radius=r).edge_capacity
        for r in (3**0.5, 1.732)
    ]
    assert found == [27, 19]


def test_equal_points_give_their_lowest_rows():
    rng = np.random.default_rng(0)
    coords = np.zeros((3000, 4), np.int32)
    coords[:, 1:3] = rng.integers(0, 3, (3000, 2)) * (rng.random((3000, 1)) < 0.2)
    found = np.array(ops.build_knn_relation(coords, coords[:40], k=70).edges.source_rows)
    distances = ((coords[:40, None] - coords) ** 2).sum(axis=2)
    assert (found.reshape(40, 70) == np.argsort(distances, axis=1, kind="stable")[:, :70]).all()
