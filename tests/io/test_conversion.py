"""Any cloud into each format and from there into each other one, seen through other readers."""

import csv
import itertools
import pickle
import warnings

import laspy
import numpy as np
import plyfile
import pye57
import pypcd4
import pyproj
import pytest

from mlx_lattice import io
from mlx_lattice.io import PointCloud, read_points, write_points

RGB = ("red", "green", "blue")


def with_laspy(path):
    las = laspy.read(path)
    return {n: np.asarray(las[n]) for n in (*"xyz", *las.point_format.dimension_names)}


def with_plyfile(path):
    vertices = plyfile.PlyData.read(path)["vertex"].data
    return {name: vertices[name] for name in vertices.dtype.names}


def with_pypcd(path):
    data = pypcd4.PointCloud.from_path(path).pc_data
    found = {name.replace("__000", "_"): data[name] for name in data.dtype.names}
    packed = (found["rgb"].view("u4") >> 16).astype("u1")
    assert (packed == found["red"] >> (8 if found["red"].max() > 255 else 0)).all()
    return found


def with_pye57(path):
    file = pye57.E57(str(path))
    header, buffers = file.get_header(0), pye57.libe57.VectorSourceDestBuffer()
    arrays = {name: np.zeros(header.point_count) for name in header.point_fields}
    for name, array in arrays.items():
        buffers.append(
            pye57.libe57.SourceDestBuffer(file.image_file, name, array, len(array), True, True)
        )
    (reader := header.points.reader(buffers)).read()
    reader.close()
    return {
        name.split(":")[-1].removeprefix("cartesian").removeprefix("color").lower(): array
        for name, array in arrays.items()
    }


def with_csv(path):
    with open(path, newline="") as file:
        names, *rows = csv.reader(file)
    return dict(zip(names, np.array(rows, float).T))


def with_numpy(path):
    stored = np.load(path)
    if path.suffix == ".npy":
        return {name: stored[name] for name in stored.dtype.names}
    return dict(zip("xyz", stored["xyz"].T)) | dict(stored)


READERS = {
    ".las": with_laspy,
    ".laz": with_laspy,
    ".ply": with_plyfile,
    ".pcd": with_pypcd,
    ".e57": with_pye57,
    ".csv": with_csv,
    ".npy": with_numpy,
    ".npz": with_numpy,
}


def any_cloud(rng):
    count = int(rng.integers(20, 60))
    low, span = [
        ([-3, -3, 0], [6, 6, 3]),
        ([7e5, 6.6e6, 100], [900, 900, 80]),
        ([8, 46, 1000], [0.01, 0.01, 500]),
    ][rng.integers(3)]
    depth = rng.choice(["u1", "u2"])
    fields = {name: rng.integers(0, np.iinfo(depth).max + 1, count, depth) for name in RGB}
    fields["intensity"] = rng.choice([rng.random(count), rng.integers(0, 4096, count)])
    fields["classification"] = rng.integers(0, 200, count, "u1")
    for name in ("pulse width", "pt_src_id", "flag"):
        kind = rng.choice(["i1", "u2", "i4", "u4", "i8", "f4", "f8", "?"])
        fields[name] = (rng.random(count) * 100).astype(kind)
    fields["several"] = rng.random((count, rng.choice([2, 3, 5])), "f4")
    return PointCloud(low + span * rng.random((count, 3)), fields), np.array(span)


def check(path, cloud, span):
    found = {name.replace(" ", "_"): v for name, v in READERS[path.suffix](path).items()}
    found |= {name.removeprefix("extra_"): v for name, v in found.items() if "extra_" in name}
    if "several" in found:
        found |= {f"several_{i}": values for i, values in enumerate(found["several"].T)}
    xyz = np.stack([found[axis] for axis in "xyz"], axis=1)
    assert (np.abs(xyz - cloud.xyz) <= 2e-9 * (span + 2)).all()
    for name, values in list(cloud.columns().items())[3:]:
        got = found[name.replace(" ", "_")]
        deeper = name in RGB and values.dtype == "u1" and got.max() > 255
        np.testing.assert_array_equal(got, values * np.uint16(256) if deeper else values, name)
        if name in RGB and path.suffix in (".las", ".laz", ".ply"):  # the type tells the depth
            assert got.itemsize == (2 if got.max() > 255 else 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("first", READERS)
def test_values_keep_their_meaning_between_any_two_formats(tmp_path, first, seed):
    cloud, span = any_cloud(np.random.default_rng([seed, *first.encode()]))
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", ".*needs doubles")
        write_points(source := tmp_path / f"a{first}", cloud)
        check(source, cloud, span)
        for second in READERS:
            write_points(target := tmp_path / f"b{second}", read_points(source))
            check(target, cloud, span)


@pytest.mark.filterwarnings("ignore:.*(is written without|rounded to)")
@pytest.mark.parametrize(
    ("first", "second"), list(itertools.permutations([".bin", ".ptx", ".ply"], 2))
)
def test_the_narrow_formats_keep_what_they_have_a_place_for(tmp_path, first, second):
    rng = np.random.default_rng(0)
    table = np.c_[rng.normal(size=(300, 3)), rng.random(300), rng.integers(0, 256, (300, 3))]
    table = table.astype("f4")
    fields = dict(zip(("intensity", *RGB), table.T[3:]), other=np.arange(300))
    with pytest.warns(UserWarning, match="without the fields other"):
        write_points(tmp_path / f"a{first}", PointCloud(table[:, :3], fields), lossy=True)
        write_points(
            path := tmp_path / f"b{second}", read_points(tmp_path / f"a{first}"), lossy=True
        )
    readers = {
        ".bin": lambda: np.fromfile(path, "<f4").reshape(-1, 7),
        ".ptx": lambda: np.loadtxt(path, skiprows=10),
        ".ply": lambda: np.transpose(list(with_plyfile(path).values())),
    }
    np.testing.assert_array_equal(readers[second](), table)


def test_fractions_become_las_colour_and_still_come_back(tmp_path):
    values = np.array([0, 0.3, 1])
    write_points(tmp_path / "a.las", PointCloud(np.eye(3), dict.fromkeys(RGB, values)))
    write_points(tmp_path / "b.las", read_points(tmp_path / "a.las"))
    assert laspy.read(tmp_path / "b.las").red.tolist() == [0, 19660, 65535]
    assert read_points(tmp_path / "b.las")["red"].tolist() == values.tolist()


@pytest.mark.parametrize("suffix", [".las", ".ply", ".pcd", ".e57"])
def test_a_name_that_a_format_cannot_hold_is_changed_only_if_asked(tmp_path, suffix):
    fields = {"höhe " * 8 + end: np.array([i]) for i, end in enumerate("ab")}
    with pytest.raises(ValueError, match="without the name"):
        write_points(tmp_path / f"a{suffix}", PointCloud([[1, 2, 3]], fields))
    with pytest.warns(UserWarning, match="without the name"):
        write_points(tmp_path / f"a{suffix}", PointCloud([[1, 2, 3]], fields), lossy=True)
    again = read_points(tmp_path / f"a{suffix}").fields
    assert [
        values.item() for name, values in again.items() if "he_h" in name.replace(" ", "_")
    ] == [0, 1]


def las_of(path, crs=None):
    header = laspy.LasHeader(version="1.4", point_format=7)
    header.add_extra_dim(laspy.ExtraBytesParams("amplitude", "f4"))
    if crs:
        header.add_crs(pyproj.CRS(crs))
    data = laspy.LasData(header)
    data.x = data.y = data.z = np.arange(1.0, 4)
    data.red = data.green = data.blue = data.amplitude = np.array([50, 120, 254])
    data.write(path)
    return read_points(path)


@pytest.mark.parametrize("suffix", [".pcd", ".ptx", ".ply"])
@pytest.mark.filterwarnings("ignore:.*is written without")
def test_eight_bits_of_colour_in_a_las_do_not_turn_black(tmp_path, suffix):
    write_points(out := tmp_path / f"out{suffix}", las_of(tmp_path / "in.las"), lossy=True)
    assert read_points(out)["red"].dtype == np.uint8
    assert read_points(out)["red"].tolist() == [50, 120, 254]


def test_a_field_that_is_taken_out_of_a_las_is_gone(tmp_path):
    cloud = las_of(tmp_path / "in.las")
    cloud.fields = {"intensity": cloud["intensity"]}
    write_points(tmp_path / "out.las", cloud)
    written = laspy.read(tmp_path / "out.las")
    assert not list(written.point_format.extra_dimensions)
    assert list(written.return_number) == [1, 1, 1]


def test_a_refusal_can_cross_to_another_process(tmp_path):
    with pytest.raises(ValueError, match="without the fields odd") as refusal:
        write_points(tmp_path / "a.bin", PointCloud(np.eye(3), {"odd": np.arange(3)}))
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


@pytest.mark.parametrize("name", ["color", "rgb"])
def test_a_field_is_left_out_unasked_only_if_it_repeats_the_colour(tmp_path, name):
    colour = np.uint8([[200, 30, 40], [50, 160, 70], [80, 90, 255]])
    cloud = PointCloud(np.eye(3), dict(zip(("red", "green", "blue"), colour.T)))
    cloud.fields[name] = colour if name == "color" else colour @ np.uint32([65536, 256, 1])
    write_points(tmp_path / "a.ptx", cloud)
    assert read_points(tmp_path / "a.ptx")["green"].tolist() == [30, 160, 90]
    later = PointCloud(cloud.xyz, cloud.fields | {name: cloud[name][::-1]})
    with pytest.raises(ValueError, match=f"without the fields {name}"):
        io.write_chunks(tmp_path / "a.ptx", [cloud, later])
    for other in np.arange(3), colour[::-1]:
        cloud.fields[name] = other
        with pytest.raises(ValueError, match=f"without the fields {name}"):
            write_points(tmp_path / "a.ptx", cloud)


@pytest.mark.parametrize("suffix", [".las", ".ply", ".csv"])
@pytest.mark.parametrize("code", [6247, 9311, 5513])
def test_a_crs_that_wkt_1_lacks_or_alters_is_kept(tmp_path, suffix, code):
    cloud = PointCloud(np.eye(3), description=io.Description(io.Frame.of(code)))
    write_points(tmp_path / f"a{suffix}", cloud)
    assert read_points(tmp_path / f"a{suffix}").crs == pyproj.CRS(code)


def test_gaps_in_the_classes_become_never_classified_in_las(tmp_path):
    (tmp_path / "a.csv").write_text("X,Y,Z,Classification\n1,2,3,2\n4,5,6,\n7,8,9,6\n")
    write_points(tmp_path / "a.las", read_points(tmp_path / "a.csv"))
    assert list(laspy.read(tmp_path / "a.las").classification) == [2, 0, 6]


def test_classes_that_las_cannot_hold_keep_their_gaps(tmp_path):
    classes = np.array([0, np.nan, 259])
    write_points(tmp_path / "a.las", PointCloud(np.eye(3), {"classification": classes}))
    np.testing.assert_array_equal(read_points(tmp_path / "a.las")["classification"], classes)
