"""From a folder of tiles to labelled tiles."""

import itertools
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import laspy
import mlx.core as mx
import numpy as np
import pyproj
import pytest

from mlx_lattice import training
from mlx_lattice.cli import main
from mlx_lattice.io import PointCloud, read_points, write_points
from mlx_lattice.storage.files import locked
from mlx_lattice.training.labelling.pipeline import Pipeline

SMALL = ["--widths", "8,8", "--crops", "2", "--crop-voxels", "400"]
COMMAND = [sys.executable, "-P", "-m", "mlx_lattice.cli"]


def run(*arguments):
    return main(list(map(str, arguments)))


def report(capsys, *arguments):
    capsys.readouterr()
    assert run("evaluate", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """A town whole and in four tiles, another town, and a run."""
    folder, town = tmp_path_factory.mktemp("survey"), training.synthetic_town(60, 3)
    town.xyz = town.xyz.round(3)
    write_points(folder / "town.laz", town)
    write_points(folder / "other.laz", training.synthetic_town(40, 3, 1))
    (folder / "tiles").mkdir()
    for tile in range(4):
        write_points(folder / f"tiles/{tile}.laz", town.select(quarters(town) == tile))
    options = ["--map=4=5", "--class-names=ground,tree,house", "--steps=100", "--score-every=40"]
    assert not run(
        "train",
        folder / "town.laz",
        "--val",
        folder / "other.laz",
        *options,
        *SMALL,
        "-o",
        folder / "run",
    )
    return folder


def quarters(cloud):
    return (cloud.xyz[:, :2] > np.median(cloud.xyz[:, :2], axis=0)) @ [1, 2]


def test_validation_is_scored_on_the_way_and_the_best_weights_are_kept(survey, capsys):
    metrics = json.loads((survey / "run/metrics.json").read_text())
    assert [row["step"] for row in metrics["validation"]] == [40, 80, 100]
    assert metrics["names"] == {"2": "ground", "5": "tree", "6": "house"}
    assert (survey / "run/validation.png").exists()
    assert report(capsys, survey / "run", survey / "other.laz")["miou"] == metrics["miou"] > 0.8
    assert report(capsys, survey / "run", survey / "other.laz", "--best")["miou"] > 0.8


def test_tiles_on_disk_and_neighbouring_files_give_the_labels_of_the_whole(
    survey, tmp_path, capsys
):
    opened, town = training.Run.open(survey / "run"), read_points(survey / "town.laz")
    want = training.predict_with_confidence(opened.model(), opened.schema, town, views=2)
    options = ["--views", 2, "--confidence", "--label-field", "found"]
    assert not run("predict", survey / "run", survey / "tiles", "-o", tmp_path, *options)
    got = [read_points(tmp_path / f"{tile}.laz") for tile in range(4)]
    order = np.argsort(quarters(town), kind="stable")
    assert (np.concatenate([tile["found"] for tile in got]) == want.labels[order]).mean() > 0.999
    confidence = np.concatenate([tile["confidence"] for tile in got])
    assert np.quantile(np.abs(confidence - want.confidence[order]), 0.99) < 0.02
    scores = report(
        capsys, tmp_path, survey / "tiles", "--map", "4=5", "--picture", tmp_path / "a.png"
    )
    assert scores["points"] == len(town) and 0.9 < scores["accuracy"] < 1
    assert (tmp_path / "a.png").exists()


def test_a_small_memory_changes_few_labels_or_is_refused(survey, tmp_path):
    cloud = training.synthetic_town(260, 1, 2)
    write_points(tmp_path / "a.ply", cloud.select(np.random.default_rng(0).permutation(len(cloud))))

    def labels(memory):
        labeller = training.Labeller.open(survey / "run", views=1, memory=memory)
        return np.concatenate([part.labels for _, part in labeller.label(tmp_path / "a.ply")])

    assert (labels(4) == labels(0.04)).mean() > 0.999
    with pytest.raises(ValueError, match=r"one tile alone needs 0.0\d+ GB"):
        labels(0.001)


@pytest.mark.parametrize("buffer", [0, 3])
def test_more_tiles_than_a_group_holds_leave_no_seam(survey, tmp_path, buffer):
    town, labeller = (
        training.synthetic_town(120, 3),
        training.Labeller.open(survey / "run", views=1),
    )
    town.xyz, town.fields["id"] = town.xyz.round(3), np.arange(len(town))
    (tmp_path / "in").mkdir()
    for i, j in np.ndindex(6, 6):
        is_inside = (np.abs(town.xyz[:, :2] + 1e-4 - [20 * i + 10, 20 * j + 10]) < 10 + buffer).all(
            1
        )
        write_points(tmp_path / f"in/{i}{j}.laz", town.select(is_inside))
    done = training.label_files(labeller, tmp_path / "in", tmp_path / "out")
    want = training.predict(labeller.model, labeller.schema, town, views=1)
    tiles = list(map(read_points, done.files))
    same = np.concatenate([tile["classification"] == want[tile["id"]] for tile in tiles])
    assert len(tiles) == 36 and same.mean() > 0.995


def test_an_error_in_the_network_stops_every_stage_and_writes_nothing(survey, tmp_path):
    labeller, threads = training.Labeller.open(survey / "run"), threading.active_count()

    def failing(x):
        y = labeller.model(x)
        error = mx.linalg.inv(mx.zeros((3, 3)) * y.values.sum(), stream=mx.cpu)[0, 0]
        return y.with_values(y.values + error)

    with pytest.raises(RuntimeError, match="LU factorization"):
        training.label_files(replace(labeller, model=failing), survey / "tiles", tmp_path)
    assert (list(tmp_path.iterdir()), threading.active_count()) == ([], threads)


def test_more_loader_threads_give_the_same_bits(survey):
    dataset, found = training.ScanDataset(survey / "town.laz"), []
    for threads in (1, 3):
        settings = training.Settings((), widths=(4, 4), crop_voxels=200, steps=9)
        mx.random.seed(0)
        model = training.Run(survey, settings, dataset.schema).new_model()
        task = training.Segmentation(dataset, settings, prepare=model.prepare)
        task.loader_threads = threads
        found.append(training.fit(model, training.FusedAdamW(0.0), task, 9).losses)
    assert found[0] == found[1]


@pytest.mark.parametrize("moves", range(1, 9))
def test_a_killed_export_leaves_a_bundle_that_opens(survey, tmp_path, monkeypatch, moves):
    opened, real, count = training.Run.open(survey / "run"), os.replace, itertools.count(1)
    opened.export(tmp_path / "a", bits=8)

    def copying(*arguments):  # what a kill at this instant would leave
        real(*arguments)
        if next(count) == moves:
            shutil.copytree(tmp_path / "a", tmp_path / "b")

    monkeypatch.setattr(os, "replace", copying)
    opened.export(tmp_path / "a")
    assert training.Labeller.open(tmp_path / "b").schema == opened.schema
    opened.export(tmp_path / "b")
    assert contents(tmp_path / "b") == contents(tmp_path / "a")


def test_a_killed_folder_is_finished_by_a_rerun(survey, tmp_path, capsys):
    command = ["predict", survey / "run", survey / "tiles", "--format", "ply", "-o"]
    process = subprocess.Popen([*COMMAND, *command, tmp_path / "a"], stderr=subprocess.DEVNULL)
    while not (tmp_path / "a/0.ply").exists():
        assert process.poll() is None
        time.sleep(0.002)
    process.kill()
    process.wait()
    (tmp_path / "a/3.ply").unlink(missing_ok=True)
    (tmp_path / "a/.3.ply.0123abcd.partial").touch()
    (tmp_path / "a/.3.ply.writing").touch()
    assert not run(*command, tmp_path / "a") and "Skipped" in capsys.readouterr().out
    assert not run(*command, tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize("bits", [[], ["--bits", 8]])
def test_a_bundle_serves_as_a_run(survey, tmp_path, capsys, bits):
    assert not run("export", survey / "run", "-o", tmp_path / "bundle", *bits)
    assert report(capsys, tmp_path / "bundle", survey / "other.laz")["miou"] > 0.8
    data = (weights := tmp_path / "bundle/weights.safetensors").read_bytes()
    weights.write_bytes(data[:-8] + bytes(8))
    assert run("predict", tmp_path / "bundle", survey / "other.laz", "-o", tmp_path / "a.laz") == 1
    assert "checksum" in capsys.readouterr().err


def test_a_crs_in_feet_is_converted_and_a_withheld_point_keeps_its_label(survey, tmp_path):
    las = laspy.read(survey / "other.laz")
    cloud = PointCloud(np.c_[las.x, las.y, las.z] * 3937 / 1200, {"intensity": las.intensity})
    cloud.fields |= {
        "withheld": np.arange(len(cloud)) == 0,
        "classification": np.where(np.arange(len(cloud)) == 0, 7, 1),
    }
    write_points(tmp_path / "a.laz", cloud)
    (cloud := read_points(tmp_path / "a.laz")).header.add_crs(pyproj.CRS(2263))
    write_points(tmp_path / "a.laz", cloud)
    for source, name in ((tmp_path / "a.laz", "feet.laz"), (survey / "other.laz", "metres.laz")):
        assert not run(
            "predict",
            survey / "run",
            source,
            "-o",
            tmp_path / name,
            "--picture",
            tmp_path / "a.png",
        )
    feet, metres = (
        read_points(tmp_path / name)["classification"] for name in ("feet.laz", "metres.laz")
    )
    assert feet[0] == 7 and (feet == metres).mean() > 0.999


def test_a_run_is_extended_and_fine_tuned(survey, tmp_path, capsys):
    shutil.copytree(survey / "run", tmp_path / "a")
    assert run("train", "--resume", "--steps", 90, "-o", tmp_path / "a") == 1
    assert not run("train", "--resume", "--steps", 104, "-o", tmp_path / "a")
    assert json.loads((tmp_path / "a/metrics.json").read_text())["steps"] == 104
    options = [
        "--init",
        tmp_path / "a",
        "--steps",
        1,
        "--learning-rate",
        1e-9,
        "--crop-voxels",
        400,
    ]
    assert not run(
        "train", survey / "other.laz", *options, "--classes", "6,4,2,5", "-o", tmp_path / "b"
    )
    old, new = (training.Run.open(tmp_path / name).model() for name in "ab")
    assert mx.allclose(new.head.weight[mx.array([2, 3, 0])], old.head.weight, atol=1e-6)
    assert mx.allclose(new.stem.conv.weight, old.stem.conv.weight, atol=1e-6)
    assert not run("train", "--resume", "--steps", 2, "-o", tmp_path / "b")
    assert run("train", survey / "town.laz", "--resume", "--steps", 3, "-o", tmp_path / "b") == 1
    assert "not the scans" in capsys.readouterr().err
    assert (
        run("train", survey / "other.laz", *options, "--widths", "8,16", "-o", tmp_path / "c") == 1
    )


@pytest.mark.parametrize("model", ["spvcnn", "ptv3"])
def test_the_other_models_train_and_predict(survey, tmp_path, capsys, model):
    assert not run(
        "train", survey / "town.laz", "--model", model, "--steps", 60, *SMALL, "-o", tmp_path
    )
    assert report(capsys, tmp_path, survey / "other.laz", "--views", 1)["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            "train {s}/town.laz --val {s}/other.laz {t}/bare.ply -o {t}/new",
            "bare.ply: there is no field",
        ),
        ("train {s}/town.laz {t}/bare.ply -o {t}/new", "bare.ply: it has positions only"),
        ("train {s}/town.laz --model resnet -o {t}/new", "does not segment"),
        ("train {s}/town.laz --class-names a,b -o {t}/new", "a name for each"),
        ("train {s}/town.laz --map 1 -o {t}/new", "LABEL=VALUE"),
        ("train {s}/town.laz --units yards -o {t}/new", "units must be"),
        ("train {s}/town.laz -o {t}/bare.ply/new", "Not a directory"),
        ("predict {s}/run {s}/town.laz -o {t}/a.ptx", "would be written without"),
        ("predict {s}/run {s}/tiles -o {s}/tiles", "another folder"),
        ("predict {s}/run {s}/town.laz -o {t}/a.laz --picture {t}/a.gif", "a .png file"),
        ("predict builtin:lunar {s}/town.laz -o {t}/a.laz", "no builtin:lunar"),
        ("evaluate {s}/tiles {s}/town.laz", "has no labels for"),
    ],
)
def test_a_mistake_shows_before_the_work(survey, tmp_path, capsys, monkeypatch, arguments, cause):
    write_points(tmp_path / "bare.ply", PointCloud(training.synthetic_town(9).xyz))
    monkeypatch.setattr(training.trainer, "fit", None)
    monkeypatch.setattr(Pipeline, "run", None)
    assert run(*arguments.format(s=survey, t=tmp_path).split()) == 1
    assert cause in capsys.readouterr().err


def test_evaluate_finds_the_predictions_and_their_order(survey, tmp_path, capsys):
    cloud = read_points(survey / "other.laz")
    cloud.xyz[-1], labels = 0, cloud["classification"]
    write_points(truth := tmp_path / "a.ply", PointCloud(cloud.xyz, {"label": labels}))
    write_points(
        tmp_path / "b.laz", PointCloud(cloud.xyz, {"label": np.where(labels == 4, 5, labels)})
    )
    assert run("evaluate", tmp_path / "b.laz", truth, "--classes", "2,4,5") == 0
    assert capsys.readouterr().out.splitlines()[2].split() == [
        "4",
        "0",
        "0",
        f"{(labels == 4).sum():,}",
    ]
    cloud.xyz[:-1] = cloud.xyz[-2::-1]
    write_points(tmp_path / "c.npz", cloud)
    assert run("evaluate", tmp_path / "c.npz", truth) == 1


def test_nothing_is_lost_to_a_second_process_a_full_disk_or_damage(survey, tmp_path, capsys):
    shutil.copytree(survey / "run", folder := tmp_path / "run")
    before, command = (
        contents(folder),
        ["train", survey / "other.laz", "--steps", "2", "--overwrite", "-o", folder],
    )
    with locked(folder):
        assert (
            "another process"
            in subprocess.run([*COMMAND, *command], capture_output=True, text=True).stderr
        )

    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))

    done = subprocess.run(
        [*COMMAND, *command], capture_output=True, text=True, preexec_fn=small_disk
    )
    assert "checkpoint.safetensors" in done.stderr and contents(folder) == before
    (folder / "weights.safetensors").write_bytes(before["weights.safetensors"][:-4] + b"0000")
    shutil.copy(folder / "best.safetensors", folder / "checkpoint.safetensors")
    assert (
        run("evaluate", folder, survey / "other.laz") == run("train", "--resume", "-o", folder) == 1
    )
    said = capsys.readouterr().err
    assert "checksum" in said and "not a checkpoint" in said


def test_predict_never_touches_the_callers_model(survey):
    opened, cloud = training.Run.open(survey / "run"), read_points(survey / "other.laz")
    model, want = opened.model().train(), training.predict(opened.model(), opened.schema, cloud)
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(training.predict, model, opened.schema, cloud) for _ in range(2)]
        while not all(job.done() for job in jobs):
            assert model.stem.norm.training
            time.sleep(0.001)
    assert all((job.result() == want).all() for job in jobs)


def start_ranks(folder, *commands):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in commands]
    (folder / "hosts").write_text(
        json.dumps([[f"127.0.0.1:{s.getsockname()[1]}"] for s in sockets])
    )
    for each in sockets:
        each.close()
    return [
        subprocess.Popen(
            ["env", f"MLX_RANK={rank}", "MLX_HOSTFILE=hosts", *COMMAND, *map(str, command)],
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, command in enumerate(commands)
    ]


def endings(ranks):
    return [(rank.communicate(timeout=90)[1], rank.returncode) for rank in ranks]


def test_ranks_resume_from_rank_zero_alone_and_share_a_folder(survey, tmp_path):
    shutil.copytree(survey / "run", tmp_path / "a")
    for commands in (
        [["train", "--resume", "--steps", 102, "-o", name] for name in "ab"],
        [["predict", "a", survey / "tiles", "-o", "out", "--views", 1]] * 2,
        [["predict", "a", survey / "tiles", "-o", "alone", "--views", 1]],
    ):
        assert not any(code for _, code in endings(start_ranks(tmp_path, *commands)))
    assert not (tmp_path / "b").exists()
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


@pytest.mark.parametrize(("scan", "seed", "key"), [("town.laz", 1, "seed"), ("other.laz", 0, "")])
def test_ranks_that_disagree_do_not_start(survey, tmp_path, scan, seed, key):
    commands = [
        ["train", survey / s, "--seed", n, *SMALL, "-o", "a"]
        for s, n in (("town.laz", 0), (scan, seed))
    ]
    assert all(
        f"disagree on {key}" in said and code == 1
        for said, code in endings(start_ranks(tmp_path, *commands))
    )


def test_when_a_rank_dies_the_other_stops(survey, tmp_path):
    ranks = start_ranks(
        tmp_path, *[["train", survey / "town.laz", "--steps", 9999, *SMALL, "-o", "a"]] * 2
    )
    while not (tmp_path / "a/run.json").exists():
        assert ranks[0].poll() is None
        time.sleep(0.05)
    ranks[1].kill()
    (said, code), _ = endings(ranks)
    assert code == 1 and said.count("mlx-lattice: error") == 1 and "Traceback" not in said


@pytest.mark.filterwarnings("ignore:passed over")
def test_other_validation_scans_start_the_scores_afresh_and_may_lack_labels(survey, tmp_path):
    shutil.copytree(survey / "run", tmp_path / "run")
    shutil.copytree(survey / "tiles", tmp_path / "val")
    write_points(tmp_path / "val/bare.ply", PointCloud(read_points(survey / "other.laz").xyz))
    assert not run(
        "train", "--resume", "--steps=101", "--val", tmp_path / "val", "-o", tmp_path / "run"
    )
    assert json.loads((tmp_path / "run/metrics.json").read_text())["best_step"] == 101


def test_fine_tuning_refuses_another_preset(survey, tmp_path, capsys):
    assert run(
        "train", survey / "other.laz", "--init", survey / "run", "--preset=indoor", "-o", tmp_path
    )
    assert "preset=indoor" in capsys.readouterr().err


def test_predictions_in_a_standard_field_are_found_and_a_confidence_is_kept(
    survey, tmp_path, capsys
):
    scan, out = read_points(survey / "other.laz"), tmp_path / "out.laz"
    scan.fields["confidence"] = np.full(len(scan), 7, np.float32)
    write_points(source := tmp_path / "in.laz", scan)
    assert not run(
        "predict", survey / "run", source, "-o", out, "--label-field=user_data", "--confidence"
    )
    labelled = read_points(out)
    assert (labelled["confidence"] == 7).all() and labelled["user_data_confidence"].max() <= 1
    right = (
        labelled["user_data"] == np.where(scan["classification"] == 4, 5, scan["classification"])
    ).mean()
    assert report(capsys, out, source, "--map=4=5")["accuracy"] == pytest.approx(right) != 1


def test_a_bundle_gives_its_runs_label_to_a_point_without_a_position(survey, tmp_path):
    assert not run(
        "train",
        survey / "other.laz",
        "--ignore-label=4",
        "--steps=1",
        *SMALL,
        "-o",
        tmp_path / "run",
    )
    assert not run("export", tmp_path / "run", "-o", tmp_path / "bundle")
    assert training.Labeller.open(tmp_path / "bundle").missing == 4


def test_info_describes_each_scan_of_a_folder(survey, capsys):
    assert not run("info", survey / "tiles", "--json")
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    tiles = sorted((survey / "tiles").glob("*.laz"))
    assert [(row["scan"], row["points"]) for row in found] == [
        (str(tile), len(laspy.read(tile).points)) for tile in tiles
    ]
