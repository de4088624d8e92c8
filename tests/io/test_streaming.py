import json

import numpy as np
import pytest

from mlx_lattice.cli import main
from mlx_lattice.io import PointCloud, read_chunks, read_points, write_chunks, write_points

from support import python

STREAMED = [".las", ".laz", ".ply", ".bin"]


def sweep(count=1000):
    rng = np.random.default_rng(0)
    xyz = np.sort(rng.normal(size=(count, 3)), axis=0).astype("f4") * np.float32([99, 9, 1])
    intensity = np.r_[rng.integers(0, 99, count - 1), 0.5]  # only the last needs a float
    return PointCloud(xyz, {"intensity": intensity, "label": np.arange(count) % 7})


@pytest.mark.parametrize("suffix", [*STREAMED, ".csv", ".pcd"])
def test_chunks_give_the_same_file_and_the_same_points(tmp_path, suffix):
    cloud, whole, cut = sweep(), tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    write_points(whole, cloud)
    write_chunks(cut, (cloud.select(slice(i, i + 300)) for i in range(0, 1500, 300)))
    assert whole.read_bytes() == cut.read_bytes()
    chunks = list(read_chunks(cut, 400))
    assert [len(chunk) for chunk in chunks] == [400, 400, 200]
    for name, values in read_points(whole).columns().items():
        assert (np.concatenate([chunk.columns()[name] for chunk in chunks]) == values).all()


@pytest.mark.parametrize("suffix", STREAMED)
def test_a_bad_chunk_leaves_the_earlier_file(tmp_path, suffix):
    write_points(path := tmp_path / f"a{suffix}", sweep(50))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="differ in their field"):
        write_chunks(path, iter([sweep(), PointCloud(np.eye(3))]))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_convert_says_what_it_leaves_out(tmp_path, capsys):
    (source := tmp_path / "a.txt").write_text("1,5|2|3|7|oak\nNA|0|0|8|elm\n")
    command = ["convert", str(source), str(tmp_path / "b.laz"), "--columns", "x,y,z,class,kind"]
    assert main(command) == 1 and "--lossy" in capsys.readouterr().err
    assert (main([*command, "--lossy"]), main(command)) == (0, 1)
    said = capsys.readouterr().err
    assert all(part in said for part in ("fields kind", "is not finite", "--overwrite"))
    assert main(["info", str(tmp_path / "b.laz"), "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["max"], record["fields"]["class"]) == ([1.5, 2, 3], "int64, 7 to 7")


@pytest.mark.parametrize("millions", [4, pytest.param(50, marks=pytest.mark.stress)])
def test_memory_does_not_follow_the_files_size(tmp_path, millions):
    done = python(f"""
import os, numpy as np
from mlx_lattice import cli, io
from support import peak_resident
os.chdir({str(tmp_path)!r})
xyz = np.random.default_rng(0).integers(0, 9000, (100_000, 3)) / 100
io.write_chunks("a.laz", [io.PointCloud(xyz)] * {10 * millions})
for command in ("convert a.laz b.ply", "convert b.ply c.las", "info c.las --json"):
    assert cli.main(command.split()) == 0
print(peak_resident())
""")
    *_, described, peak = done.stdout.splitlines()
    assert json.loads(described)["points"] == millions * 10**6, done.stderr
    assert float(peak) < 500e6
