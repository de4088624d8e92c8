import struct

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr

from mlx_lattice.io import (
    PointCloud,
    read_chunks,
    read_points,
    write_chunks,
    write_points,
)
from mlx_lattice.io.las import records

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def made(path, version="1.4", number=6, *extra, crs=None, vlrs=()):
    header = laspy.LasHeader(version=version, point_format=number)
    header.add_extra_dims(list(extra))
    header.vlrs.extend(vlrs)
    if crs:
        header.add_crs(pyproj.CRS(crs))
    points = laspy.ScaleAwarePointRecord.zeros(9, header=header)
    points.array.view("u1")[:] = np.random.default_rng(0).integers(0, 64, points.array.nbytes)
    if number >= 9:
        points.scanner_channel[:] = 1
    laspy.LasData(header, points).write(path)
    return bytearray(path.read_bytes())


def copied(path, data=None, name="b.las"):
    if data:
        path.write_bytes(data)
    write_points(path.with_name(name), read_points(path))
    return path.with_name(name).read_bytes()


@pytest.mark.parametrize(
    ("minor", "number"),
    [(0, 1), (1, 0), (1, 3), (2, 2), (3, 4), (3, 5), *((4, n) for n in range(6, 11))],
)
def test_every_version_comes_back_byte_for_byte(tmp_path, minor, number):
    vlr = laspy.VLR("sixteen_letters", 7, "d" * 31, b"\0\1\2")
    data = made(path := tmp_path / "a.las", f"1.{max(minor, 2)}", number, vlrs=[vlr])
    data[25], data[26:58] = minor, "Géomètre".encode("cp1252").ljust(32, b"\0")
    data = data.replace(b"letters\0", b"letter\xe9s").replace(b"d" * 31 + b"\0", "é".encode() * 16)
    assert copied(path, data) == data
    copied(path, name="b.laz")
    assert copied(tmp_path / "b.laz", name="c.las") == data


def test_extra_bytes_keep_their_text_and_no_data_and_get_true_ranges(tmp_path):
    extra = laspy.ExtraBytesParams("Hohe", "i2", "uber", np.zeros(1), np.array([0.01]), [-999])
    data = made(path := tmp_path / "a.las", "1.4", 6, extra)
    path.write_bytes(data.replace(b"Hohe", b"H\xf6he").replace(b"uber", b"\xfcber"))
    cloud = read_points(path)
    cloud.fields["höhe"] = np.array([5, np.nan, 1, 9, 2, 2, 2, 2, 2])
    cloud.fields["wide"] = np.arange(27.0).reshape(9, 3)
    write_chunks(path, [cloud.select(slice(3)), cloud.select(slice(3, 9))])
    data = path.read_bytes()
    assert b"H\xf6he" in data and b"\xfcber" in data
    path.write_bytes(data.replace(b"H\xf6he", b"Hohe").replace(b"\xfcber", b"uber"))
    las = laspy.read(path)
    height, wide = las.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    assert (height.no_data, height.min, height.max, las["Hohe"].array[1]) == (-999, 1, 9, -999)
    assert (wide.min.tolist(), wide.max.tolist()) == ([0, 1, 2], [24, 25, 26])


@pytest.mark.parametrize("second", ["described", "undescribed", "a standard name"])
def test_all_extra_bytes_survive_a_new_field(tmp_path, second):
    extra = laspy.ExtraBytesParams("first", "u2"), laspy.ExtraBytesParams("secondone", "u4")
    data = made(path := tmp_path / "a.las", "1.4", 6, *extra)
    want = laspy.read(path).secondone
    data[395:397] = struct.pack("<H", 192)
    data[621:621] = data[375:429] if second != "undescribed" else bytes(54)
    struct.pack_into("<II", data, 96, 375 + 2 * 246, 1 + (second != "undescribed"))
    path.write_bytes(data.replace(b"secondone", b"intensity") if "name" in second else data)
    cloud = read_points(path)
    cloud.fields["added"] = np.arange(9, dtype="u1")
    write_points(path, cloud)
    *_, kept, added = read_points(path).fields.values()
    assert (kept.tobytes(), added.tolist()) == (want.tobytes(), list(range(9)))
    assert "name" in second or laspy.read(path).added.tolist() == list(range(9))


@pytest.mark.parametrize("minor", [3, 4])
@pytest.mark.parametrize("name", ["b.las", "b.laz"])
def test_waveform_packets_are_kept_where_the_header_says(tmp_path, minor, name, monkeypatch):
    data, packets = made(path := tmp_path / "a.las", f"1.{minor}", 4), bytes(range(200))
    data[6] |= 2
    struct.pack_into("<Q", data, 227, len(data))
    if minor == 4:
        struct.pack_into("<QI", data, 235, len(data), 1)
    path.write_bytes(
        data + struct.pack("<2s16sHQ32s", b"", b"LASF_Spec", 65535, 200, b"") + packets
    )
    whole = copied(path, name=name)
    assert whole[struct.unpack_from("<Q", whole, 227)[0] + 60 :] == packets
    monkeypatch.setattr(records, "_LARGE", 64)
    write_chunks(tmp_path / name, read_chunks(path, 4))
    assert (tmp_path / name).read_bytes() == whole


def test_waveforms_of_several_channels_are_not_garbled(tmp_path):
    made(tmp_path / "a.las", "1.4", 9)
    cloud = read_points(tmp_path / "a.las")
    cloud["scanner_channel"][::2] = 0
    with pytest.raises(ValueError, match="several scanner channels"):
        write_points(tmp_path / "a.laz", cloud)


def test_packets_in_another_file_are_pointed_out(tmp_path):
    data = made(path := tmp_path / "a.las", "1.3", 4)
    data[6] |= 4
    with pytest.warns(UserWarning, match=r"\.wdp"):
        copied(path, data)


def test_the_legacy_count_is_read_and_written(tmp_path):
    data = made(path := tmp_path / "a.las", "1.4", 1)
    struct.pack_into("<I", data, 107, 9)
    struct.pack_into("<Q", data, 247, 0)
    data = copied(path, data)
    assert struct.unpack_from("<I", data, 107) == struct.unpack_from("<Q", data, 247) == (9,)


def test_a_new_header_is_valid_and_no_finer_than_the_points(tmp_path):
    xyz = [[600000.25, 46.123456789, 3], [600001.5, 46.2, 1000.1234]]
    write_points(tmp_path / "a.las", PointCloud(xyz, {"scalar_Intensity": np.array([3.0, 4])}))
    las = laspy.read(tmp_path / "a.las")
    assert las.header.global_encoding.wkt and las.header.scales.tolist() == [1e-3, 1e-9, 1e-4]
    assert (list(las.return_number), list(las.intensity)) == ([1, 1], [3, 4])


@pytest.mark.parametrize("value", [np.nan, 1e6])
def test_a_value_beyond_scaled_extra_bytes_is_refused(tmp_path, value):
    made(path := tmp_path / "a.las", "1.4", 6, laspy.ExtraBytesParams("hag", "i2", "", [0], [0.01]))
    cloud = read_points(path)
    cloud["hag"][0] = value
    with pytest.raises(ValueError, match="'hag' does not fit"):
        write_points(path, cloud)


@pytest.mark.parametrize(
    ("crs", "metres"),
    [
        ("EPSG:2263+5703", [1200 / 3937, 1]),
        ("EPSG:2154", [1, 0]),
        ("EPSG:4979", [None, 1]),
        (None, [0, 0]),
    ],
)
def test_units_come_from_the_crs(tmp_path, crs, metres):
    made(tmp_path / "a.las", crs=crs)
    cloud = read_points(tmp_path / "a.las")
    assert [unit.metres if unit else 0 for unit in cloud.units] == pytest.approx(metres)
    if crs == "EPSG:4979":
        with pytest.raises(ValueError, match="in degrees"):
            write_points(tmp_path / "b.e57", cloud)
        write_points(tmp_path / "b.ply", cloud)
        assert read_points(tmp_path / "b.ply").units.vertical.metres == 1
        return
    write_points(tmp_path / "b.e57", cloud.select(slice(1)))
    write_points(tmp_path / "c.las", read_points(tmp_path / "b.e57"))
    again = read_points(tmp_path / "c.las")
    if crs:  # the same place on the earth
        places = [
            pyproj.Transformer.from_crs(c.crs, cloud.crs.to_2d()).transform(*c.xyz[0, :2] / 1000)
            for c in (cloud, again)
        ]
        np.testing.assert_allclose(*places, atol=1e-3)
    assert bool(again.crs) == bool(crs)


@pytest.mark.parametrize("vertical", [(4099, 0, 1, 9003), (4096, 0, 1, 6360)])
def test_units_come_from_geotiff_keys(tmp_path, vertical):
    keys = GeoKeyDirectoryVlr()
    keys.parse_record_data(
        struct.pack("<16H", 1, 1, 0, 3, 3072, 0, 1, 32767, 3076, 0, 1, 9002, *vertical)
    )
    made(tmp_path / "a.las", "1.2", 1, vlrs=[keys])
    assert [unit.name for unit in read_points(tmp_path / "a.las").units] == [
        "foot",
        "US survey foot",
    ]


@pytest.mark.parametrize("point_format", [3, 8, 10])
def test_any_needed_field_is_decoded_without_the_others(tmp_path, point_format):
    las = laspy.LasData(laspy.LasHeader(version="1.4", point_format=point_format))
    las.add_extra_dim(laspy.ExtraBytesParams("depth", "u2"))
    rng = np.random.default_rng(0)
    las.x, las.y, las.z = rng.random((3, 99))
    for name in set(las.point_format.dimension_names) - {*"XYZ", "scanner_channel"}:
        las[name] = rng.integers(0, 2, 99)
    las.write(path := tmp_path / "a.laz")
    whole = read_points(path)
    for name in whole.fields:
        (part,) = read_chunks(path, needed=[name])
        np.testing.assert_equal((part.xyz, part.fields), (whole.xyz, {name: whole[name]}))
