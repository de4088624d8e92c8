"""Positions, colour, intensity, labels and text mean the same in every format, or are refused."""

import csv
import itertools
import json
import os
import shutil
import struct
import subprocess
from dataclasses import replace

import laspy
import numpy as np
import pye57
import pyproj
import pytest

from mlx_lattice import io
from mlx_lattice.cli import main
from mlx_lattice.io import Description, Frame, PointCloud, Unit, Units, read_points, write_points

from support import in_metres

pytestmark = pytest.mark.filterwarnings("ignore:.*(needs doubles|rounded to the float32)")

RGB = ("red", "green", "blue")
FOOT = Unit("foot", 0.3048)
WRITABLE = ".las .laz .ply .pcd .e57 .ptx .bin .npy .npz .csv .tsv .xyz .pts .parquet .feather .h5"
WORDS = ["oak", "", "007", "12.10", "=1+1", "-x", "@a", "'", "''+", "NA", " a", 'a "b", c', "é\n木"]


def frames():
    return [None, Frame.of(2154), Frame.of("EPSG:2263+5703"), Frame(units=Units(FOOT, FOOT))]


def any_cloud(rng):
    """A cloud, and the shares of their range that its colour and intensity have."""
    count, fields, ranges, shares = 40, {}, {}, {}
    xyz = rng.choice([0, 0, 7e5]) + rng.uniform(-40, 40, (count, 3)).round(rng.choice([2, 4]))
    for role, names in ("colour", RGB), ("intensity", ("intensity",)):
        scales = [("u1", 0, 255), ("u2", 0, 65535), ("f8", 0, 1), ("u2", 0, 1023), ("i2", -9, 90)]
        kind, low, high = scales[rng.choice(5, p=[0.4, 0.2, 0.2, 0.1, 0.1])]
        values = low + (high - low) * rng.random((len(names), count)) * rng.choice([1, 1, 0.003])
        if rng.random() < 0.8:
            fields |= dict(zip(names, values.astype(kind)))
            ranges[role] = np.dtype(kind), (low, high)
            shares[role] = (values.astype(kind).astype(float) - low) / (high - low)
    if rng.random() < 0.5:
        fields["label"] = rng.integers(0, 300, count)
    if rng.random() < 0.3:
        fields["note"] = rng.choice(WORDS, count)
    return PointCloud(
        xyz, fields, description=Description(frames()[rng.integers(4)], ranges)
    ), shares


def was_written(path, cloud):
    try:
        write_points(path, cloud)
    except ValueError as error:
        assert "would be written without" in str(error) and not path.exists()
    return path.exists()


def check(found, cloud, shares):
    np.testing.assert_allclose(in_metres(found), in_metres(cloud), rtol=0, atol=1e-4)
    assert bool(found.crs) == bool(cloud.crs)
    for role, want in shares.items():
        names, (low, high) = found.roles[role]
        got = (np.array([found[name] for name in names], float) - low) / (high - low)
        np.testing.assert_allclose(got, want, atol=1 / 255 if role == "colour" else 1e-6)
    for name in {"label", "note"} & cloud.fields.keys():
        assert found[name].tolist() == cloud[name].tolist()


@pytest.mark.parametrize("first", WRITABLE.split())
def test_meaning_survives_every_ordered_pair_of_formats(tmp_path, first):
    waiting = set(WRITABLE.split())
    for seed in range(400):
        cloud, shares = any_cloud(np.random.default_rng([seed, *first.encode()]))
        if not was_written(source := tmp_path / f"{seed}{first}", cloud):
            continue
        check(read := read_points(source), cloud, shares)
        read.fields = {name: read[name] for name in cloud.fields}  # less what the format added
        for second in WRITABLE.split() if seed < 3 else sorted(waiting):
            if was_written(target := tmp_path / f"{seed}-again{second}", read):
                check(read_points(target), cloud, shares)
                waiting.discard(second)
        if seed >= 3 and not waiting:
            return
    pytest.fail(f"every write to {waiting} was refused")


@pytest.mark.parametrize("suffix", WRITABLE.split())
def test_a_name_comes_back_or_is_refused(tmp_path, suffix):
    names = [
        "Pulse width",
        "höhe",
        "=2+2",
        "a (m)",
        "a/b",
        "#",
        "_",
        "xyz",
        "1",
        "a,b",
        "n" * 40,
        " a",
        "a\nb",
    ]
    for number, name in enumerate(names):
        path, cloud = tmp_path / f"{number}{suffix}", PointCloud(np.eye(3) + 0.5, {name: [5, 6, 7]})
        if was_written(path, cloud):
            assert read_points(path)[name].tolist() == [5, 6, 7]
    assert not was_written(
        tmp_path / f"a{suffix}", PointCloud(np.eye(3), {"a": [1] * 3, "A": [2] * 3})
    )


@pytest.mark.parametrize("words", [WORDS, ["007", "7", "1E5"], ["", ""], ["NA", "nan"]])
def test_text_opens_as_no_formula_and_comes_back(tmp_path, words):
    write_points(path := tmp_path / "a.csv", PointCloud(np.ones((len(words), 3)), {"=a": words}))
    with open(path, encoding="utf-8", newline="") as file:
        assert not any(row[3].startswith(tuple("=+-@0")) for row in csv.reader(file))
    assert read_points(path)["=a"].tolist() == words


def test_codes_with_leading_zeros_are_text_and_labels_are_not(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,code,class\n1,2,3,007,02\n4,5,6,12,06\n")
    cloud = read_points(tmp_path / "a.csv")
    assert (cloud["code"].tolist(), cloud["class"].tolist()) == (["007", "12"], [2, 6])


def test_one_long_cell_does_not_widen_every_row(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,n\n1,2,3," + "w" * 10_000 + "\n" + "1,2,3,ok\n" * 5000)
    cloud = read_points(tmp_path / "a.csv")
    assert cloud["n"].nbytes < 10**6
    for suffix in (".csv", ".parquet", ".h5"):
        write_points(path := tmp_path / f"b{suffix}", cloud)
        assert (
            path.stat().st_size < 10**6 and read_points(path)["n"].tolist() == cloud["n"].tolist()
        )


def las_with(path, *records, version="1.2"):
    las = laspy.create(point_format=6 if version == "1.4" else 1, file_version=version)
    las.header.global_encoding.wkt = version == "1.4"
    las.vlrs.extend(laspy.VLR("LASF_Projection", number, "", data) for number, data in records)
    las.x, las.y, las.z = np.array([[1000.0, 1100], [2000, 2100], [0, 100]])
    las.write(path)
    return read_points(path)


def keys(values):
    shorts = [1, 1, 0, len(values), *(n for key in values for n in (key, 0, 1, values[key]))]
    return 34735, struct.pack(f"<{len(shorts)}H", *shorts)


@pytest.mark.parametrize(
    ("values", "name", "metres"),
    [
        ({1024: 1, 3072: 26915, 4096: 5703}, "NAVD88", (1, 1)),
        ({1024: 1, 3072: 26915, 3076: 9002, 4099: 9001}, "UTM zone 15N", (0.3048, 1)),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9002, 4099: 9002}, None, (0.3048, 0.3048)),
    ],
)
@pytest.mark.parametrize("suffix", [".las", ".ply", ".xyz"])
def test_geotiff_keys_reach_another_format(tmp_path, suffix, values, name, metres):
    write_points(tmp_path / "b.npz", las_with(tmp_path / "a.las", keys(values)))
    write_points(tmp_path / f"c{suffix}", read_points(tmp_path / "b.npz"))
    cloud = read_points(tmp_path / f"c{suffix}")
    assert np.ptp(in_metres(cloud), axis=0)[1:] == pytest.approx(np.multiply(metres, 100))
    assert name in cloud.crs.to_wkt() if name else cloud.crs is None


def test_a_crs_that_cannot_be_read_is_not_taken_for_metres(tmp_path, capsys):
    cloud = las_with(
        tmp_path / "a.las", (2112, b'PROJCS["x"]],UNIT["foot",0.3048]]'), version="1.4"
    )
    assert cloud.crs is None
    assert main(["predict", "builtin:airborne", f"{tmp_path}/a.las", "-o", f"{tmp_path}/b.las"])
    assert "WKT that cannot be read; name its --units" in capsys.readouterr().err


def test_a_prj_beside_a_tile_goes_into_its_copy_as_wkt_1(tmp_path):
    (tmp_path / "a.prj").write_text(pyproj.CRS(2994).to_wkt("WKT1_ESRI"))
    write_points(tmp_path / "b.las", las_with(tmp_path / "a.las", version="1.4"))
    (record,) = laspy.read(tmp_path / "b.las").vlrs.get("WktCoordinateSystemVlr")
    assert record.string.startswith("PROJCS") and pyproj.CRS(record.string).to_epsg() == 2994


def test_a_prj_of_ours_goes_when_its_file_is_replaced(tmp_path):
    write_points(tmp_path / "a.csv", PointCloud(np.eye(3), description=Description(Frame.of(2154))))
    write_points(tmp_path / "a.npy", PointCloud(np.eye(3)))
    assert read_points(tmp_path / "a.csv").crs and not read_points(tmp_path / "a.npy").crs
    write_points(tmp_path / "a.csv", PointCloud(np.eye(3)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "a.npy"]


def test_a_reprojected_las_gets_a_grid_and_a_crs_that_suit_it(tmp_path):
    cloud = las_with(tmp_path / "a.las", keys({1024: 1, 3072: 26915}))
    cloud.xyz[:, :2] = np.array([2.3, 48.8]) + cloud.xyz[:, :2] / 73_001e3
    cloud.description = replace(cloud.description, frame=Frame.of(4326))
    write_points(tmp_path / "b.las", cloud)
    again = read_points(tmp_path / "b.las")
    np.testing.assert_allclose(again.xyz, cloud.xyz, rtol=0, atol=1e-9)
    assert again.crs.to_epsg() == 4326


def test_a_new_las_fills_the_standard_fields_that_other_tools_read(tmp_path):
    fields = {"intensity": [0.1, 0.9], "scan_angle_rank": [-15, 12], "gps_time": [3.9e8, 3.9e8 + 1]}
    write_points(tmp_path / "a.las", PointCloud(np.eye(3)[:2], fields))
    las = laspy.read(tmp_path / "a.las")
    assert (list(las.intensity), list(las.scan_angle)) == ([6554, 58982], [-2500, 2000])
    assert las.header.global_encoding.gps_time_type == 1


def test_normals_get_the_names_of_each_format(tmp_path):
    write_points(
        tmp_path / "a.pcd", PointCloud(np.eye(3), dict(zip(("nx", "ny", "nz"), np.eye(3))))
    )
    write_points(tmp_path / "b.ply", read_points(tmp_path / "a.pcd"))
    assert b"FIELDS x y z normal_x normal_y normal_z" in (tmp_path / "a.pcd").read_bytes()
    assert read_points(tmp_path / "b.ply").roles["normals"] == io.Role(("nx", "ny", "nz"), (-1, 1))


def test_an_e57_states_its_limits_and_its_bounds(tmp_path):
    fields = {"intensity": [0.4, 0.5, 0.55], "row": [0, 0, 1], "column": [0, 1, 0]}
    write_points(tmp_path / "a.e57", PointCloud(np.eye(3), fields))
    header = (file := pye57.E57(str(tmp_path / "a.e57"))).get_header(0)
    assert (header.intensityMinimum, header.intensityMaximum) == (0, 1)
    assert (header.xMaximum, header.rowMaximum) == (1, 1)
    file.close()


MESH = (
    "ply\nformat ascii 1.0\nelement vertex 3\nproperty float x\nproperty float y\n"
    "property float z\nelement face 1\nproperty list uchar int vertex_indices\nend_header\n"
    "0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n"
)


@pytest.mark.parametrize(("name", "text"), [("a.ply", MESH), ("a.csv", "Site 4\nx,y,z\n1,2,3\n")])
def test_a_file_is_replaced_by_less_of_itself_only_if_asked(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    convert = ["convert", str(path), str(path), "--overwrite"]
    assert (
        main(convert) == main(["predict", "builtin:airborne", str(path), "-o", *convert[2:]]) == 1
    )
    assert path.read_text() == text
    assert main([*convert, "--lossy"]) == 0 and path.read_bytes() != text.encode()


def test_a_las_that_counts_none_of_its_points_is_refused(tmp_path):
    las_with(path := tmp_path / "a.las")
    data = path.read_bytes()
    path.write_bytes(data[:107] + bytes(4) + data[111:])
    with pytest.raises(ValueError, match="counts no points"):
        read_points(path)


def test_a_rerun_clears_what_a_killed_write_left(tmp_path):
    def chunks():
        yield PointCloud(np.eye(3))
        shutil.copytree(tmp_path / "first", tmp_path / "killed")

    (tmp_path / "first").mkdir()
    io.write_chunks(tmp_path / "first/a.ply", chunks())
    assert list((tmp_path / "killed").glob(".*.partial"))
    write_points(tmp_path / "killed/a.ply", PointCloud(np.eye(3)))
    assert os.listdir(tmp_path / "killed") == ["a.ply"]


def test_convert_takes_a_folder_and_goes_on_after_a_damaged_scan(tmp_path, capsys):
    (tmp_path / "in/b").mkdir(parents=True)
    (tmp_path / "in/a.las").write_text("no LAS")
    write_points(tmp_path / "in/b/c.laz", PointCloud(np.eye(3)))
    (tmp_path / "in/b/c.laz").rename(tmp_path / "in/b/c.copc.laz")
    assert main(["convert", f"{tmp_path}/in", f"{tmp_path}/out"]) == 1
    assert "1 of 2 scans failed" in capsys.readouterr().err
    assert read_points(tmp_path / "out/b/c.laz").xyz.tolist() == np.eye(3).tolist()


@pytest.mark.skipif(not shutil.which("pdal"), reason="PDAL is not installed")
@pytest.mark.parametrize(
    ("suffix", "depth"), list(itertools.product([".las", ".laz", ".ply", ".pcd"], ["u1", "u2"]))
)
def test_pdal_reads_the_same_positions_colour_and_crs(tmp_path, suffix, depth):
    rng, white = np.random.default_rng(0), np.iinfo(depth).max
    xyz = np.array([7e5, 6.6e6, 0] if suffix != ".pcd" else 0) + rng.uniform(0, 90, (50, 3)).round(
        3
    )
    colour = rng.integers(0, white, (3, 50), depth)
    cloud = PointCloud(xyz, dict(zip(RGB, colour)), description=Description(Frame.of(2154)))
    write_points(path := tmp_path / f"a{suffix}", cloud)
    subprocess.run(
        ["pdal", "translate", path, tmp_path / "b.csv", "--writers.text.precision=9"], check=True
    )
    found = np.genfromtxt(tmp_path / "b.csv", delimiter=",", names=True, case_sensitive="lower")
    np.testing.assert_allclose(np.c_[found["x"], found["y"], found["z"]], xyz, rtol=0, atol=1e-5)
    scale = 256 if depth == "u1" and "la" in suffix else 1
    np.testing.assert_array_equal([found[name] for name in RGB], colour.astype(int) * scale)
    if "la" in suffix:
        told = json.loads(subprocess.check_output(["pdal", "info", "--metadata", path]))
        assert pyproj.CRS(told["metadata"]["srs"]["wkt"]).to_epsg() == 2154


def test_words_for_a_colour_are_not_taken_for_its_copy(tmp_path):
    fields = {**dict.fromkeys(RGB, np.uint8([1, 2, 3])), "colour": ["ash", "tan", "jet"]}
    assert not was_written(tmp_path / "a.ply", PointCloud(np.eye(3), fields))
