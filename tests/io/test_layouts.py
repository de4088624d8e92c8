import numpy as np
import pytest

from mlx_lattice.io import PointCloud, find_scans, read_points, write_points

TABLE = np.c_[np.random.default_rng(0).random((6, 3)), np.arange(18).reshape(6, 3)]


def at(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def only_scan(folder):
    (scan,) = find_scans(folder)
    cloud = read_points(scan)
    assert cloud["blue"].tolist() == TABLE[:, 5].tolist()
    return cloud


@pytest.mark.filterwarnings("ignore:passed over")
def test_s3dis(tmp_path):
    np.savetxt(at(tmp_path / "Area_1/Area_1_alignmentAngle.txt"), [1])
    for name, rows in {"office_1": TABLE, "Annotations/chair_1": TABLE[:2]}.items():
        np.savetxt(at(tmp_path / f"Area_1/office_1/{name}.txt"), rows)
    np.savetxt(stairs := tmp_path / "Area_1/office_1/Annotations/stairs_12.txt", TABLE[2:])
    stairs.write_text(stairs.read_text().replace(" ", "\x10", 1))
    assert only_scan(tmp_path)["label"].tolist() == [8, 8, 12, 12, 12, 12]


def test_semantic3d(tmp_path):
    np.savetxt(tmp_path / "a.txt", np.insert(TABLE, 3, 5, axis=1))
    np.savetxt(tmp_path / "a.labels", range(6), "%d")
    assert only_scan(tmp_path)["label"].tolist() == list(range(6))
    np.savetxt(tmp_path / "a.labels", range(5), "%d")
    with pytest.raises(ValueError, match="5 labels for 6 points"):
        read_points(tmp_path / "a.txt")


def test_scannet(tmp_path):
    colours = dict(zip(("red", "green", "blue"), TABLE.T[3:]))
    palette = dict.fromkeys((*colours, "label"), np.arange(6))
    for name, fields in {"clean": {}, "clean_2": colours, "clean_2.labels": palette}.items():
        write_points(tmp_path / f"scene0000_00_vh_{name}.ply", PointCloud(TABLE[:, :3], fields))
    assert only_scan(tmp_path)["label"].tolist() == list(range(6))


def test_pointcept(tmp_path):
    arrays = {"coord": TABLE[:, :3], "color": TABLE[:, 3:], "segment20": np.arange(6)[:, None]}
    for name, values in {**arrays, "segment200": np.ones(6), "pose": np.eye(4)}.items():
        np.save(at(tmp_path / f"train/scene0/{name}.npy"), values)
    assert only_scan(tmp_path)["label"].tolist() == list(range(6))


def test_semantic_kitti_with_linked_sweeps(tmp_path):
    TABLE[:, :4].astype("f4").tofile(at(tmp_path / "kitti/00/velodyne/0.bin"))
    np.full(6, 40, "u4").tofile(at(tmp_path / "sem/00/labels/0.label"))
    at(tmp_path / "sem/00/voxels/0.bin").write_bytes(bytes(64))
    (tmp_path / "sem/00/calib.txt").write_text("P0: 1 2 3")
    (tmp_path / "sem/00/velodyne").symlink_to(tmp_path / "kitti/00/velodyne")
    (tmp_path / "sem/00/circle").symlink_to(tmp_path / "sem")
    (scan,) = find_scans(tmp_path / "sem")
    assert read_points(scan)["label"].tolist() == [40] * 6
