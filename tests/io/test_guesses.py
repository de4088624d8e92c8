"""Files that do not say what they hold, or hold more than points."""

import struct

import numpy as np
import plyfile
import pytest

from mlx_lattice.io import read_points, write_points
from mlx_lattice.io.text import lines

from support import SHARED, in_metres, needs_shared

RGB = ["red", "green", "blue"]


def parts(count=840):
    rng = np.random.default_rng(0)
    normals = rng.normal(size=(count, 3))
    return {
        "p": rng.normal(size=(count, 3)) * [9, 9, 1],
        "i": rng.random(count),
        "c": rng.integers(0, 256, (count, 3)),
        "n": normals / np.linalg.norm(normals, axis=1, keepdims=True),
        "r": np.arange(count) % 32,
        "l": rng.integers(0, 9, count),
    }


def table(layout):
    return np.column_stack([parts()[letter] for letter in layout]).astype("<f4")


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("pi", ["intensity"]),
        ("pir", ["column_4", "column_5"]),
        ("pc", RGB),
        ("pn", ["nx", "ny", "nz"]),
        ("pic", ["intensity", *RGB]),
        ("pcl", [*RGB, "column_7"]),
    ],
)
def test_a_sweeps_values_tell_its_columns(tmp_path, layout, names):
    table(layout).tofile(tmp_path / "a.bin")
    cloud = read_points(tmp_path / "a.bin")
    assert list(cloud.fields) == names
    np.testing.assert_array_equal(np.transpose(list(cloud.columns().values())), table(layout))
    write_points(tmp_path / "b.bin", cloud)
    assert (tmp_path / "b.bin").read_bytes() == table(layout).tobytes()


@needs_shared
def test_a_real_sweep_needs_no_label_file_to_tell(tmp_path):
    rows = np.fromfile(SHARED / "data/driving/rellis_offroad.bin", "<f4").reshape(-1, 4)
    rows.tofile(tmp_path / "a.bin")
    np.testing.assert_array_equal(read_points(tmp_path / "a.bin").xyz, rows[:, :3])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.random.default_rng(0).normal(size=840).astype("f4"), "ambiguous.*`columns="),
        (table("p"), "ambiguous.*`columns="),
        (np.random.default_rng(0).random(12 * 11, "f4"), "ambiguous.*`columns="),
        (table("picr"), "ambiguous.*`columns="),
        (table("pc").ravel()[:-2], "truncated"),
        (table("pi").astype("f8") / 3, "not float32"),
        (parts()["l"].astype("u1"), "not float32"),
    ],
)
def test_an_unsettled_sweep_is_refused(tmp_path, values, cause):
    values.tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match=cause):
        read_points(tmp_path / "a.bin")


@pytest.mark.parametrize("layout", ["pi", "pc", "pn", "pic", "pcn", "pii"])
def test_a_label_column_changes_no_name_before_it(tmp_path, layout):
    np.savetxt(tmp_path / "a.txt", table(layout))
    np.savetxt(tmp_path / "b.txt", table(layout + "l"))
    bare, labelled = read_points(tmp_path / "a.txt"), read_points(tmp_path / "b.txt")
    assert list(labelled.fields)[:-1] == list(bare.fields)
    assert (labelled["column_4"] == next(iter(bare.fields.values()))).all()


@pytest.mark.parametrize("block", [7, 2**20])
@pytest.mark.parametrize(
    ("text", "options", "last"),
    [
        ("x,y,z,R,G,B\nm,m,m,,,\n1.5,2,3,0,0,7\n4,5,6,0,0,8\n", {}, [7, 8]),
        ("x y z i\n[m] [m] [m]\n1.5 2 3 7\nx y z i\n[m] [m] [m]\n4 5 6 8\n", {}, [7, 8]),
        (
            '"X\n(m)";Y;Z;n\n1,5;2;3;"a\n\n# ""b""\n7"\n4;5;6;12" pipe\n',
            {},
            ['a\n\n# "b"\n7', '12" pipe'],
        ),
        (
            'x,y,z,n\n1.5,2,3,"1;2;3;4;5"\n# it\'s "open\n4,5,6,"1|2|3|4"\n',
            {},
            ["1;2;3;4;5", "1|2|3|4"],
        ),
        ("1,5:2:3\n4:5:6\n", {"delimiter": ":"}, None),
        ('x,y,z,i\n"1,500",2,3,"7,000"\n4,5,6,8\n', {"decimal": ","}, [7, 8]),
        ("a b c d e\nP1 3 2 1.5 7\nP2 6 5 4 8\n", {"columns": "_,z,y,x,code"}, [7, 8]),
        ("x,y,z,名前\n1.5,2,3,木\n4,5,6,家\n", {"encoding": "shift_jis"}, ["木", "家"]),
    ],
)
def test_text_that_needs_care_or_a_word_from_the_caller(
    tmp_path, monkeypatch, block, text, options, last
):
    monkeypatch.setattr(lines, "_BLOCK", block)
    (tmp_path / "a.txt").write_bytes(text.encode(options.get("encoding", "utf-8")))
    cloud = read_points(tmp_path / "a.txt", **options)
    assert cloud.xyz.tolist() == [[1.5, 2, 3], [4, 5, 6]]
    assert [v.tolist() for v in cloud.fields.values()][-1:] == ([last] if last else [])
    if "R,G" in text:
        assert list(cloud.fields) == RGB and cloud["b"] is cloud["blue"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": 2}, "at least 3"),
        ({"columns": "a,b,c"}, "x, y and z"),
        ({"columns": 4}, "3 values where 4"),
        ({"delimiter": "::"}, "one character"),
        ({"decimal": "'"}, "decimal must"),
        ({"encoding": "nonesuch"}, "no encoding"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, options, cause):
    (tmp_path / "a.txt").write_text("1 2 3\n")
    with pytest.raises(ValueError, match=cause):
        read_points(tmp_path / "a.txt", **options)


def test_an_open_quote_does_not_swallow_the_rows_below(tmp_path):
    (tmp_path / "a.csv").write_text('x,y,z,n\n1,2,3,"a\n4,5,6,b\n')
    with pytest.raises(ValueError, match="line 2 opens a quote"):
        read_points(tmp_path / "a.csv")


@pytest.mark.parametrize(("text", "order"), [(True, "="), (False, "<")])
def test_lists_on_vertices_are_passed_over(tmp_path, text, order):
    rows = [(i, np.arange(i), 2 * i, 3 * i, np.arange(3 - i), 10 + i) for i in range(3)]
    layout = [("x", "f4"), ("a", "O"), ("y", "f8"), ("z", "i2"), ("b", "O"), ("red", "u1")]
    element = plyfile.PlyElement.describe(np.array(rows, layout), "vertex", {"b": "i4"})
    plyfile.PlyData([element], text, order, comments=["by hand"]).write(tmp_path / "a.ply")
    cloud = read_points(tmp_path / "a.ply")
    assert (cloud.xyz[2].tolist(), cloud["red"].tolist()) == ([2, 4, 6], [10, 11, 12])
    with pytest.warns(UserWarning, match="list 'a', list 'b'"):
        write_points(tmp_path / "b.ply", cloud)
    assert plyfile.PlyData.read(tmp_path / "b.ply").comments[0] == "by hand"


def test_faces_and_a_pose_in_an_archive_are_no_fields(tmp_path):
    np.savez(tmp_path / "a.npz", vertices=np.eye(3), faces=np.zeros((9, 3), int), pose=np.eye(4))
    cloud = read_points(tmp_path / "a.npz")
    assert not cloud.fields
    with pytest.warns(UserWarning, match="without the faces"):
        write_points(tmp_path / "b.npz", cloud)
    assert list(np.load(tmp_path / "b.npz")) == ["xyz", "pose"]


@pytest.mark.parametrize("padding", [0, 3, 20000])
@pytest.mark.parametrize("kind", ["ascii", "binary", "binary_compressed"])
def test_pcd_with_padding_and_a_field_of_several_values(tmp_path, kind, padding):
    values = np.arange(10, dtype="<f4").reshape(2, 5)
    blocks = values[:, :3].T.tobytes() + values[:, 3:].tobytes()
    packed = b"".join(bytes([19]) + blocks[i : i + 20] for i in (0, 20))
    body = {
        "ascii": b"0 1 2 3 4\n5 6 7 8 9\n",
        "binary": b"".join(v[:3].tobytes() + bytes(padding) + v[3:].tobytes() for v in values),
        "binary_compressed": struct.pack("<II", len(packed), 40) + packed,
    }[kind]
    head = f"FIELDS x y z _ h\nSIZE 4 4 4 1 4\nTYPE F F F U F\nCOUNT 1 1 1 {padding} 2\nPOINTS 2\n"
    (path := tmp_path / "a.pcd").write_bytes(f"{head}DATA {kind}\n".encode() + body)
    for _ in range(2):
        cloud = read_points(path)
        np.testing.assert_equal((cloud.xyz, cloud.fields), (values[:, :3], {"h": values[:, 3:]}))
        write_points(path, cloud)


def test_numbered_points_are_refused_until_the_columns_are_named(tmp_path):
    rows = [f"{100 + 2 * i},77057{i}.02,627754{i}.77,24.1{i}" for i in range(6)]
    (path := tmp_path / "a.csv").write_text("\n".join(rows))
    with pytest.raises(ValueError, match=r"numbers the points.*columns='id,x,y,z'"):
        read_points(path)
    assert read_points(path, columns="id,x,y,z").xyz[0].tolist() == [770570.02, 6277540.77, 24.1]
    path.write_text("".join(f"{row},GND\n" for row in rows))
    with pytest.raises(ValueError, match="once it has a name"):
        read_points(path)


def test_a_column_with_the_other_decimal_mark_is_pointed_out(tmp_path):
    (path := tmp_path / "a.csv").write_text("x;y;z;time\n1,5;2;3;1.23\n2,5;2;3;1.24\n")
    with pytest.warns(UserWarning, match="'time' is read as text"):
        assert read_points(path)["time"].tolist() == ["1.23", "1.24"]


@pytest.mark.parametrize(
    ("heading", "metres"),
    [
        ("X [ft],Y [ft],Z [ft],max (mm)", [0.3048, 0.3048]),
        ("Easting (US survey feet),Northing (US survey feet),Elevation (m),n", [1200 / 3937, 1]),
        ("x_ft,y_ft,z,n", [0.3048, None]),
        ("x,y,z,n\nmm,mm,[cm],", [0.001, 0.01]),
        ("x [m],y [m],z [m],max [ft]", [None, None]),
    ],
)
def test_a_text_header_tells_its_units(tmp_path, heading, metres):
    (tmp_path / "a.csv").write_text(f"{heading}\n1.5,2,3,4\n")
    cloud = read_points(tmp_path / "a.csv")
    assert [unit and unit.metres for unit in cloud.units] == metres
    assert cloud.xyz.tolist() == [[1.5, 2, 3]]
    for suffix in (".laz", ".pcd", ".e57", ".csv") if any(metres) else ():
        write_points(tmp_path / f"b{suffix}", cloud)
        np.testing.assert_allclose(
            in_metres(read_points(tmp_path / f"b{suffix}")), in_metres(cloud)
        )


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("pi", ["column_4"]),
        ("pcn", [*RGB, "nx", "ny", "nz"]),
        ("pcr", ["column_4"]),
        ("plll", ["column_4"]),
    ],
)
def test_columns_are_named_only_if_they_cannot_be_mistaken(tmp_path, layout, names):
    np.savetxt(tmp_path / "a.txt", table(layout))
    assert list(read_points(tmp_path / "a.txt").fields)[: len(names)] == names


def test_another_columns_unit_is_not_that_of_the_positions(tmp_path):
    (tmp_path / "a.csv").write_text("X,Y,Z,Antenna height (ft)\n1.5,2.5,3.5,6.1\n")
    assert not any(read_points(tmp_path / "a.csv").units)
