"""Files that other tools wrote, in the formats of tables, graphics and data sets."""

import struct

import h5py
import laspy
import numpy as np
import plyfile
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from mlx_lattice import io
from mlx_lattice.clouds.fields import default_label_field
from mlx_lattice.io import find_scans, read_points

XYZ = [[1.5, 2.5, 3.5], [4.5, 5.5, 6.5]]
COLOURS = [[255, 128, 0], [10, 20, 30]]


def check(path, **fields):
    cloud = read_points(path)
    assert cloud.xyz.tolist() == XYZ
    assert {name: cloud[name].tolist() for name in fields} == fields
    return cloud


@pytest.mark.parametrize("write", [feather.write_feather, parquet.write_table])
def test_a_table_with_half_floats_gaps_and_lists(tmp_path, write):
    columns = dict(zip("XYZ", np.array(XYZ, "f2").T.copy()))
    columns |= {
        "kind": pa.array(["oak", None]).dictionary_encode(),
        "gap": [1, None],
        "list": [[1], [2, 3]],
    }
    path = tmp_path / ("a.parquet" if write is parquet.write_table else "a.feather")
    write(pa.table(columns), path)
    cloud = check(path, kind=["oak", ""])
    assert np.isnan(cloud["gap"][1]) and cloud.description.unread == ("column 'list'",)


def test_hdf5_is_read_as_an_archive_and_no_other_file_with_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(points=XYZ, colors=np.uint8(COLOURS), label=[[2], [6]])
        file["other"] = h5py.ExternalLink("b.h5", "/")
    assert check(tmp_path / "a.h5", green=[128, 20]).description.unread == ("entry 'other'",)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.update(data=np.ones((5, 100, 3)), pos=np.ones((5, 3)))
    with pytest.raises(ValueError, match="batch of clouds"):
        read_points(tmp_path / "b.h5")
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file.create_dataset("xyz", (10**11, 3), "f8", chunks=True)
    with pytest.raises(ValueError, match="promises more"):
        read_points(tmp_path / "c.h5")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_only_the_vertices_of_an_obj_are_points(tmp_path, encoding):
    text = "v 1.5 2.5 3.5 1 0.5 0 # é\r\nvn 0 0 1\r\n\r\n v\t4.5 5.5 6.5 0 0 0\r\nvt 0 0\r\nf 1 2 1"
    (tmp_path / "a.obj").write_bytes(text.encode(encoding))
    assert check(tmp_path / "a.obj", green=[0.5, 0]).description.unread == ("faces",)


@pytest.mark.parametrize("suffix", [".txt", ".bin"])
def test_a_colmap_model_is_one_scan(tmp_path, suffix):
    rows = [(7 - i, *XYZ[i], *COLOURS[i], 0.5, *range(4 + 2 * i)) for i in range(2)]
    text = "# 3D point list\n" + "".join(" ".join(map(str, row)) + "\n" for row in rows)
    packed = (struct.pack(f"<Q3d3BdQ{len(r) - 8}i", *r[:8], len(r) // 2 - 4, *r[8:]) for r in rows)
    data = text.encode() if suffix == ".txt" else struct.pack("<Q", 2) + b"".join(packed)
    for name in ("points3D", "images", "cameras"):
        (tmp_path / f"{name}{suffix}").write_bytes(data)
    (path,) = find_scans(tmp_path)
    check(path, green=[128, 20], id=[7, 6])
    path.write_bytes(data[:-30])
    with pytest.raises(ValueError, match="cannot read"):
        read_points(path)


def test_a_splat(tmp_path):
    rows = (struct.pack("<6f8B", *XYZ[i], 1, 1, 1, *COLOURS[i], 9, 0, 0, 0, 0) for i in range(2))
    (tmp_path / "a.splat").write_bytes(b"".join(rows))
    check(tmp_path / "a.splat", green=[128, 20], alpha=[9, 9])


def test_an_image_of_points_is_read_row_by_row(tmp_path):
    image = np.random.default_rng(0).random((4, 8, 3))
    np.savez(tmp_path / "a.npz", xyz=image, label=np.arange(32).reshape(4, 8))
    cloud = read_points(tmp_path / "a.npz")
    np.testing.assert_equal((cloud.xyz, cloud["label"]), (image.reshape(-1, 3), np.arange(32)))


@pytest.mark.parametrize("channels", [[1, 1], [0, 1]])
def test_laz_items_of_version_4(tmp_path, channels):
    las = laspy.create(point_format=7, file_version="1.4")
    las.x, las.y, las.z, las.red, las.scanner_channel = *np.transpose(XYZ), [1000, 60000], channels
    las.write(tmp_path / "a.laz")
    data = bytearray((tmp_path / "a.laz").read_bytes())
    first = data.index(b"laszip encoded") + 90
    data[first] = data[first + 6] = 4
    (tmp_path / "a.laz").write_bytes(data)
    if len(set(channels)) == 1:
        check(tmp_path / "a.laz", red=[1000, 60000])
    else:
        with pytest.raises(ValueError, match="several scanner channels"):
            read_points(tmp_path / "a.laz")


def test_dales_names_its_element_and_its_labels_in_its_own_way(tmp_path):
    layout = [*((axis, "f4") for axis in "xyz"), ("sem_class", "i4")]
    rows = np.array([(*xyz, 8) for xyz in XYZ], layout)
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "testing")]).write(tmp_path / "a.ply")
    assert default_label_field(check(tmp_path / "a.ply", sem_class=[8, 8])) == "sem_class"


def test_scannetpp_has_its_main_label_first(tmp_path):
    np.save(tmp_path / "coord.npy", XYZ)
    np.save(tmp_path / "segment.npy", [[5, -1, -1], [7, 2, -1]])
    check(tmp_path, label=[5, 7], other_labels=[[-1, -1], [2, -1]])


def test_a_room_of_mmdetection3d_is_one_scan(tmp_path):
    files = {
        "points": np.float32(np.c_[XYZ, COLOURS]),
        "semantic_mask": [3, 4],
        "instance_mask": [0, 9],
    }
    for folder, values in files.items():
        (tmp_path / folder).mkdir()
        np.asarray(values).tofile(tmp_path / folder / "room.bin")
    (path,) = find_scans(tmp_path)
    check(path, green=[128, 20], label=[3, 4], instance=[0, 9])


def test_hdf5_reads_the_matrices_and_the_bytes_that_it_was_given(tmp_path):
    fields = {"spread": np.arange(18.0).reshape(2, 3, 3), "name": np.array(["é".encode(), b"a"])}
    io.write_points(tmp_path / "a.h5", io.PointCloud(np.eye(2, 3), fields))
    cloud = io.read_points(tmp_path / "a.h5")
    assert np.array_equal(cloud["spread"], fields["spread"])
    assert cloud["name"].tolist() == ["é", "a"]


def test_long_numbers_beside_a_null_keep_their_digits(tmp_path):
    columns = dict.fromkeys("xyz", (0.5, 1.5)) | {"id": [2**60 + 1, None], "count": [3, None]}
    parquet.write_table(pa.table({n: list(v) for n, v in columns.items()}), tmp_path / "a.parquet")
    cloud = io.read_points(tmp_path / "a.parquet")
    assert cloud["id"].tolist() == [str(2**60 + 1), ""]
    assert np.array_equal(cloud["count"], [3, np.nan], equal_nan=True)
    with pytest.raises(ValueError, match="it has 5 columns, not the 3 given"):
        io.read_points(tmp_path / "a.parquet", columns="x,y,z")
