import numpy as np
import pye57
import pytest

from mlx_lattice.io import PointCloud, read_points, write_points

from support import SHARED, needs_shared

TURNED = "2\n1\n10 20 30\n0 1 0\n-1 0 0\n0 0 1\n0 1 0 0\n-1 0 0 0\n0 0 1 0\n10 20 30 1\n"
PTX = f"{TURNED}1 2 3 0.25 9 8 7\n0 0 0 0.5\n{TURNED}4 5 6 0.75 1 2 3\n1 0 0 1 0 0 0\n"
PLACED = [[8, 21, 33], [np.nan] * 3, [5, 24, 36], [10, 21, 30]]


@pytest.mark.parametrize("suffix", [".ptx", ".e57"])
def test_ptx_scans_take_their_poses_and_keep_them(tmp_path, suffix):
    (tmp_path / "a.ptx").write_text(PTX)
    write_points(path := tmp_path / f"b{suffix}", read_points(tmp_path / "a.ptx"))
    cloud = read_points(path)
    np.testing.assert_allclose(cloud.xyz, PLACED)
    assert (cloud["scan"].tolist(), cloud["red"].tolist()) == ([0, 0, 1, 1], [9, 0, 1, 0])
    if suffix == ".e57":
        scan = pye57.E57(str(path)).read_scan(0, ignore_missing_fields=True)
        np.testing.assert_allclose([scan[f"cartesian{axis}"][0] for axis in "XYZ"], PLACED[0])
    else:
        assert np.loadtxt(path, skiprows=10, max_rows=1).tolist() == [1, 2, 3, 0.25, 9, 8, 7]


@pytest.mark.parametrize("lines", [1, 9, 11, 13, 23])
def test_a_cut_ptx_is_refused(tmp_path, lines):
    (tmp_path / "a.ptx").write_text("\n".join(PTX.split("\n")[:lines]))
    with pytest.raises(ValueError, match="cannot read"):
        read_points(tmp_path / "a.ptx")


def test_every_scan_of_an_e57_is_placed(tmp_path):
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        for turn in ([1.0, 0, 0, 0], [0.5**0.5, 0, 0, 0.5**0.5]):
            data = {f"cartesian{axis}": np.array([i, 1.0]) for i, axis in enumerate("XYZ", 1)}
            file.write_scan_raw(data, rotation=np.array(turn), translation=np.array([10.0, 20, 30]))
    cloud = read_points(tmp_path / "a.e57")
    np.testing.assert_allclose(cloud.xyz[::2], [[11, 22, 33], PLACED[0]])
    assert cloud.units.vertical.metres == 1


def test_an_empty_cloud_is_a_scan_too(tmp_path):
    for name in ("a.e57", "a.ptx"):
        write_points(tmp_path / name, PointCloud(np.zeros((0, 3))))
        assert len(read_points(tmp_path / name)) == 0


@needs_shared
@pytest.mark.filterwarnings("ignore:.*without the source's")
@pytest.mark.parametrize(
    ("name", "points", "finite"),
    [
        ("bunnyInt32", 30571, 30571),
        ("ColouredCubeFloat", 7680, 7680),
        ("ZeroPoints", 0, 0),
        ("tiny_spherical", 360, 180),
        ("scaled_integer_intensity", 2, 2),
        ("translationWithoutRotation", 4, 4),
    ],
)
def test_real_e57_files(tmp_path, name, points, finite):
    cloud = read_points(path := SHARED / f"data/e57/{name}.e57")
    assert (len(cloud), cloud.finite.sum()) == (points, finite)
    if points:
        scan = pye57.E57(str(path)).read_scan(0, ignore_missing_fields=True)
        want = np.transpose([scan[f"cartesian{axis}"] for axis in "XYZ"])
        np.testing.assert_allclose(cloud.xyz[cloud.finite], want, atol=1e-6)
    write_points(tmp_path / "a.e57", cloud)
    again = read_points(tmp_path / "a.e57")
    np.testing.assert_allclose(again.xyz, cloud.xyz, atol=1e-12)
    np.testing.assert_equal(again.fields, cloud.fields)
