import errno
import io
import json
import os
import struct

import laspy
import numpy as np
import plyfile
import pytest
import safetensors.numpy

from mlx_lattice.io import PointCloud, find_scans, read_points, write_points
from mlx_lattice.storage.records import load_tensors

from support import SHARED, needs_shared

XYZ = [[1.5, -2.25, 3.0], [4000.125, 5.0, 6.5]]
SUFFIXES = [".las", ".laz", ".ply", ".pcd", ".npy", ".npz", ".xyz", ".pts", ".csv", ".tsv", ".PLY"]

pytestmark = pytest.mark.filterwarnings("ignore:.*needs doubles")


def sample(points=50):
    rng = np.random.default_rng(0)
    fields = {
        name: rng.integers(0, 256, points).astype(np.uint8)
        for name in ("red", "green", "blue", "classification")
    }
    return PointCloud(
        rng.uniform(0, 90, (points, 3)) + np.array([6e5, 6e6, 0]),
        {**fields, "score": rng.random(points)},
    )


def shared_files():
    folders = [SHARED / "data" / name for name in ("formats", "scans")] if SHARED.is_dir() else []
    found = [
        (f / name, want)
        for f in folders
        for name, want in json.loads((f / "expected.json").read_text()).items()
    ]
    return [pytest.param(*pair, id=pair[0].name) for pair in found] or [(None, None)]


@needs_shared
@pytest.mark.filterwarnings("ignore:.*(points alone|needs doubles)")
@pytest.mark.parametrize(("path", "want"), shared_files())
def test_real_files_read_to_their_expected_values(path, want, tmp_path):
    cloud = read_points(path)
    xyz = cloud.xyz[cloud.finite]
    assert (len(cloud), len(xyz), cloud.xyz.dtype) == (
        want["points"],
        want["finite_points"],
        np.float64,
    )
    expected = [want[key] for key in ("bbox_min", "bbox_max", "first_finite_xyz")]
    np.testing.assert_allclose([xyz.min(0), xyz.max(0), xyz[0]], expected, rtol=1e-12, atol=1e-9)
    assert all(name in cloud for name in want["fields"] if name.lower() not in "xyz_")
    if "first_rgb" in want:
        assert want["first_rgb"] in [
            [cloud[c][rows][0] for c in ("red", "green", "blue")]
            for rows in (slice(1), cloud.finite)
        ]
    if "classes" in want:
        assert dict(zip(*np.unique_counts(cloud["Classification"]))) == {
            int(k): n for k, n in want["classes"].items()
        }
    write_points(copy := tmp_path / path.name.replace(".copc", ""), cloud)
    again = read_points(copy)
    np.testing.assert_equal((again.xyz, again.fields), (cloud.xyz, cloud.fields))
    if isinstance(cloud.header, laspy.LasHeader):
        before, after = laspy.read(path), laspy.read(copy)
        assert before.points.array.tobytes() == after.points.array.tobytes()
        kept = [
            [
                (r.user_id, r.record_data_bytes())
                for r in [*las.vlrs, *(las.evlrs or [])]
                if "Proj" in r.user_id
            ]
            for las in (before, after)
        ]
        assert kept[0] == kept[1]


@pytest.mark.parametrize("points", [0, 1, 50])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip(tmp_path, suffix, points):
    cloud, path = sample(points), tmp_path / f"cloud{suffix}"
    write_points(path, cloud)
    again = read_points(path)
    np.testing.assert_allclose(again.xyz, cloud.xyz, rtol=0, atol=1e-6 if "la" in suffix else 0)
    for name, values in cloud.fields.items():
        deeper = "la" in suffix and name in ("red", "green", "blue")
        np.testing.assert_array_equal(again[name], values * np.uint16(256) if deeper else values)


@pytest.mark.parametrize("suffix", SUFFIXES[2:])
def test_non_finite_points_keep_their_place(tmp_path, suffix):
    xyz = [[np.nan, 0, 1], [1, 2, 3], [np.inf, 0, -np.inf]]
    write_points(tmp_path / f"a{suffix}", PointCloud(xyz))
    np.testing.assert_equal(read_points(tmp_path / f"a{suffix}").xyz, xyz)


@pytest.mark.parametrize(("text", "order"), [(True, "="), (False, "<"), (False, ">")])
def test_ply_agrees_with_plyfile(tmp_path, text, order):
    vertices = np.array(
        [(*row, 10) for row in XYZ], [("X", "f8"), ("Y", "f4"), ("Z", "f8"), ("Label", "u1")]
    )
    faces = np.array([([0, 1, 0],), ([1, 0],)], [("vertex_indices", "O")])
    elements = [
        plyfile.PlyElement.describe(faces, "face"),
        plyfile.PlyElement.describe(vertices, "vertex"),
    ]
    plyfile.PlyData(elements, text, order).write(tmp_path / "a.ply")
    cloud = read_points(tmp_path / "a.ply")
    assert (cloud.xyz.tolist(), cloud["label"].tolist()) == (XYZ, [10, 10])
    with pytest.warns(UserWarning, match="without the element 'face'"):
        write_points(tmp_path / "b.ply", cloud)
    assert plyfile.PlyData.read(tmp_path / "b.ply")["vertex"].data.tolist() == vertices.tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "Name,Easting,Northing,Z_m,label\n#1,1.5,-2.25,3,7\n# a note\nb,4000.125,5,6.5,8\n",
        "x, y, z, label\n1.5,-2.25,3,7\n4000.125,5,6.5,8",
        "Relevé 2 of 3\r\n\r\nX;Y;Z;Label\r\n1,5;-2,25;3;7\r\n;;;\r\n4000,125;5;6,5;8\r\n",
        'sep=,\n"Label","X (m)","Y (m)","Z (m)",\n7,"1,5","-2,25",3,\n8,"4.000,125",5,"6,5",\n',
        "//X Y Z label\r1.5  -2.25 3 7\r# note\r 4.000125E3 +5 6.5 8 \r",
        "name\tz\tx\ty\tlabel\nfirst one\t3\t1.5\t-2.25\t7\nb\t6.5\t4,000.125\t5\t8\n",
        "x, y, z, label\n1.5, -2.25, 3, 7\nx, y, z, label\n4000.125, 5, 6.5, 8\n",
    ],
)
def test_text_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "a.CSV").write_bytes(text.encode(encoding))
    cloud = read_points(tmp_path / "a.CSV")
    assert (cloud.xyz.tolist(), cloud["label"].tolist()) == (XYZ, [7, 8])


@pytest.mark.parametrize(
    "text",
    [
        "1,5 -2,25 3\n4000,125 5 6,5\n",
        "Scan of the yard\n1.5,-2.25,3\n4000.125,5,6.5\n",
        "1\n1.5 -2.25 3\n1\n4000.125 5 6.5",
    ],
)
def test_text_without_a_header(tmp_path, text):
    (tmp_path / "a.xyz").write_text(text)
    assert read_points(tmp_path / "a.xyz").xyz.tolist() == XYZ


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y,z\n1,5,2,5,3,5\n", "line 2 has 6 values.*semicolons"),
        ("1,5,2,5,3,5\n", "ambiguous whether its commas"),
        ('x,y,z\n"1,234",2,3\n', "ambiguous whether the comma in '1,234'"),
        ("x;y;z\n1,5;2.5;3\n", "line 2: '2.5' is not a number"),
        ("1 2 3\n4 5\n", "line 2 has 2 values"),
        ("1 oops 3\n4 5 6\n", "line 1: 'oops'"),
        ("x,y,z\n#DIV/0!,2,3\n", "line 2: '#DIV/0!'"),
        ("#REF! 2 3\n4 5 6\n", "line 1: '#REF!'"),
        ("id a b c\n1 2 3 4\n", "named x, y and z"),
        (",0,1,2\n0,1.5,2,3\n", "named x, y and z"),
        ("0,1,2\n1.5,2.0,3.0\n", "whether line 1 is a point or numbers the columns"),
        ("x;y;z;tags\n1.500;2.250;3.125;1,2\n", "ambiguous whether the comma"),
        ("10 200 300\t255\t0\t0\n", "spaces in line 1 separate columns or thousands"),
        ("1 2\n4 5 6\n", "line 2 has 3 values"),
        ("x,y,z,n\n1,2,3,4.5\n1,2,3,5\n1,2,3,1.2.3\n", "line 4: '1.2.3'"),
        ("a,b,c\n1,2,3\n", "named x, y and z"),
        ("x,y,z,X\n1,2,3,4\n", "two columns are named"),
        ("3\n1 2 3\n4 5 6\n", "2 points, not 3"),
        ("", "no line holds a point"),
    ],
)
def test_ambiguous_or_damaged_text_names_the_cause(tmp_path, text, cause):
    (tmp_path / "a.xyz").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_points(tmp_path / "a.xyz")


@pytest.mark.parametrize(
    ("text", "xyz", "last"),
    [
        ('x,y,z,tags\n1.500,2.250,3.125,"1,2"\n', [[1.5, 2.25, 3.125]], ["1,2"]),
        (
            "x;y;z;host\n1.500;2.250;3.125;192.168.100.200\n",
            [[1.5, 2.25, 3.125]],
            ["192.168.100.200"],
        ),
        ("x;y;z;i\n1,500;2,250;3,125;0,5\n", [[1.5, 2.25, 3.125]], [0.5]),
        ("x,y,z,name\n1,2,3,-\n4,5,6,e1\n", [[1, 2, 3], [4, 5, 6]], ["-", "e1"]),
        ("1.5 2.5 3.5\t255\t0\t7\n", [[1.5, 2.5, 3.5]], [7]),
        ("x y z\tr\tg\tb\n10 200 300\t255\t0\t7\n", [[10, 200, 300]], [7]),
        ("x\ty\tz\ti\n10 200,5\t2\t3\t7\n", [[10200.5, 2, 3]], [7]),
        (
            "1,2,,\n1,,,3\n4,5,6,7\n",
            [[1, 2, np.nan], [1, np.nan, np.nan], [4, 5, 6]],
            [np.nan, 3, 7],
        ),
        ("NA NA NA NA\n4 5 6 7\n", [[np.nan] * 3, [4, 5, 6]], [np.nan, 7]),
    ],
)
def test_odd_cells_leave_the_positions_alone(tmp_path, text, xyz, last):
    (tmp_path / "a.xyz").write_text(text)
    cloud = read_points(tmp_path / "a.xyz")
    np.testing.assert_equal((cloud.xyz, [*cloud.fields.values()][-1].tolist()), (xyz, last))


def test_a_word_among_numbers_is_kept_and_pointed_out(tmp_path):
    (tmp_path / "a.csv").write_text("id,x,y,z\n1,0,0,0\nCP1,0,0,0\n3,0,0,0\n")
    with pytest.warns(UserWarning, match="'id' is read as text, because line 3 has 'CP1'"):
        assert read_points(tmp_path / "a.csv")["id"].tolist() == ["1", "CP1", "3"]


@pytest.mark.parametrize("suffix", [".xyz", ".pts", ".csv", ".tsv"])
@pytest.mark.parametrize(
    "values",
    [
        ["", "b c"],
        ["a\n\n# b\n1 2 3", "c\td"],
        ["a", "1"],
        ['1;2;3;"4', "5,6"],
        [b"a", b"b"],
        [2**64 - 1, 2**64 - 2],
    ],
)
def test_words_and_large_integers_come_back_from_text(tmp_path, suffix, values):
    write_points(tmp_path / f"a{suffix}", PointCloud(XYZ, {"c": np.array(values)}))
    again = read_points(tmp_path / f"a{suffix}")
    assert again.xyz.tolist() == XYZ
    assert again["c"].tolist() == [v.decode() if isinstance(v, bytes) else v for v in values]


def test_a_first_point_may_count_from_zero(tmp_path):
    (tmp_path / "a.csv").write_text("0,1,2\n3,4,5.5\n")
    assert read_points(tmp_path / "a.csv").xyz.tolist() == [[0, 1, 2], [3, 4, 5.5]]


def test_sweeps_and_their_labels(tmp_path):
    rng = np.random.default_rng(0)
    kitti = rng.random((20, 4), np.float32)
    nuscenes = np.column_stack([rng.normal(size=(20, 4)), np.arange(20)]).astype(np.float32)
    for folder in ("velodyne", "labels"):
        (tmp_path / folder).mkdir()
    kitti.tofile(tmp_path / "velodyne/0.bin")
    nuscenes.tofile(tmp_path / "1.pcd.bin")
    (np.arange(20, dtype="<u4") | 9 << 16).tofile(tmp_path / "labels/0.label")
    assert find_scans([tmp_path]) == [tmp_path / "1.pcd.bin", tmp_path / "velodyne/0.bin"]
    write_points(tmp_path / "copy.bin", read_points(tmp_path / "velodyne/0.bin"))
    cloud = read_points(tmp_path / "copy.bin")
    assert (cloud.xyz == kitti[:, :3]).all()
    assert (cloud["label"].tolist(), set(cloud["instance"])) == (list(range(20)), {9})
    assert read_points(tmp_path / "1.pcd.bin")["ring"].tolist() == list(range(20))
    np.ones(20, np.float32).tofile(tmp_path / "2.bin")
    with pytest.raises(ValueError, match="ambiguous in how many columns"):
        read_points(tmp_path / "2.bin")
    assert len(read_points(tmp_path / "2.bin", columns=5)) == 4


def test_predictions_never_pass_for_a_sweeps_true_labels(tmp_path):
    for folder in ("velodyne", "labels", "predictions"):
        (tmp_path / folder).mkdir()
    np.full((3, 4), 0.5, np.float32).tofile(sweep := tmp_path / "velodyne/0.bin")
    np.ones(3, "<u4").tofile(tmp_path / "labels/0.label")
    cloud = read_points(sweep)
    cloud.fields["label"] = np.array([7, 8, 9])
    with pytest.raises(ValueError, match="would compete with"):
        write_points(sweep, cloud)
    write_points(tmp_path / "predictions/0.bin", cloud)
    assert read_points(tmp_path / "predictions/0.bin")["label"].tolist() == [7, 8, 9]
    assert read_points(sweep)["label"].tolist() == [1, 1, 1]
    (tmp_path / "predictions/0.label").rename(sweep.with_suffix(".label"))
    with pytest.raises(ValueError, match="ambiguous whether"):
        read_points(sweep)


def test_pcd_keeps_its_grid_and_viewpoint(tmp_path):
    (tmp_path / "a.pcd").write_text(
        "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 1\nHEIGHT 2\nVIEWPOINT 1.5 0 0 0 1 0 0\n"
        "POINTS 2\nDATA ascii\n1 2 3\n4 5 6\n"
    )
    cloud, pose = read_points(tmp_path / "a.pcd"), (1.5, 0, 0, 0, 1, 0, 0)
    for rows, grid in (([0, 1], (1, 2)), ([0, 1, 1], (3, 1))):
        write_points(tmp_path / "b.pcd", cloud.select(rows))
        assert read_points(tmp_path / "b.pcd").header == (*grid, pose)
    write_points(tmp_path / "b.las", cloud)
    assert read_points(tmp_path / "b.las").xyz.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_float64_tensors_are_refused_by_name(tmp_path):
    safetensors.numpy.save_file({"feats": np.ones(2)}, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=r"'feats' .* is float64"):
        load_tensors(tmp_path / "a.safetensors")


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]), allow_pickle=True)
    np.savez(tmp_path / "a.npz", xyz=XYZ, extra=np.array([{}, {}]))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ValueError, match="pickled"):
            read_points(tmp_path / name)


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".pcd", ".npy", ".npz"])
def test_truncation_anywhere_is_refused(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_points(path, sample())
    whole = path.read_bytes()
    for size in np.linspace(0, len(whole) - 9, 25).astype(int):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cannot read"):
            read_points(path)


def huge_npy(_):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 3)}
    )
    return file.getvalue()


@pytest.mark.parametrize(
    ("suffix", "inflate"),
    [
        *(
            (s, lambda data: data[:247] + struct.pack("<Q", 10**12) + data[255:])
            for s in (".las", ".laz")
        ),
        (".ply", lambda data: data.replace(b"vertex 50", b"vertex 1000000000000")),
        (".pcd", lambda data: data.replace(b" 50\n", b" 1000000000000\n")),
        (".npy", huge_npy),
    ],
)
def test_a_header_that_promises_too_much_is_refused(tmp_path, suffix, inflate):
    path = tmp_path / f"a{suffix}"
    write_points(path, sample())
    path.write_bytes(inflate(path.read_bytes()))
    with pytest.raises(ValueError, match=r"1000000000000"):
        read_points(path)


@pytest.mark.parametrize(
    ("name", "cloud", "cause"),
    [
        ("a.las", PointCloud([[np.nan, 0, 0]]), "not finite"),
        ("a.ply", PointCloud([[0, 0, 0]], {"id": np.array([2**60 + 1])}), "no type that holds"),
        ("a.pcd", PointCloud([[0, 0, 0]], {"note": np.array(["a"])}), "without the fields note"),
        ("a.ptx", sample(), "without the fields classification, score"),
        ("a.bin", sample(), "without the fields"),
        ("a.stl", sample(), "ending in one of"),
        ("a.obj", sample(), "only read"),
        ("points3D.txt", sample(), "only read"),
        ("a.copc.laz", sample(), "no COPC"),
        ("a.bin", PointCloud([[8.1234567, 46.1234567, 0]]), "precision"),
        ("a.las", PointCloud([[0.001, 0, 0], [9e6, 0, 0]]), "precision"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, cloud, cause):
    with pytest.raises(ValueError, match=cause):
        write_points(tmp_path / name, cloud)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    write_points(tmp_path / "a.laz", sample(3))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_points(tmp_path / "a.laz", sample(9))
    assert ([p.name for p in tmp_path.iterdir()], len(read_points(tmp_path / "a.laz"))) == (
        ["a.laz"],
        3,
    )


@pytest.mark.parametrize("suffix", [".las", ".pcd", ".npz", ".csv"])
def test_awkward_values_come_back(tmp_path, suffix):
    fields = {"intensity": np.array([-1613.5, 0.25]), "stamp": np.array([2**53 + 1, 0])}
    write_points(tmp_path / f"a{suffix}", PointCloud(XYZ, fields))
    write_points(tmp_path / f"b{suffix}", read_points(tmp_path / f"a{suffix}"))
    again = read_points(tmp_path / f"b{suffix}")
    assert all(again[name].tolist() == values.tolist() for name, values in fields.items())


def test_replacing_a_file_keeps_its_mode_and_its_links(tmp_path):
    (tmp_path / "a.ply").touch(0o600)
    (tmp_path / "link.ply").symlink_to("a.ply")
    write_points(tmp_path / "link.ply", sample(3))
    assert (len(read_points(tmp_path / "a.ply")), (tmp_path / "a.ply").stat().st_mode & 0o777) == (
        3,
        0o600,
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # with which NumPy 2.2 reads 44
def test_a_text_value_beyond_its_declared_type_is_refused(tmp_path):
    header = "ply\nformat ascii 1.0\nelement vertex 1\n"
    header += "".join(f"property float {axis}\n" for axis in "xyz")
    (path := tmp_path / "bright.ply").write_text(
        f"{header}property uchar red\nend_header\n0 0 0 300\n"
    )
    with pytest.raises(ValueError, match="300"):
        read_points(path)
