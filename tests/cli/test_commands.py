import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import laspy
import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import artifact, training
from mlx_lattice.cli import main
from mlx_lattice.io import PointCloud, read_points, write_points

from support import assert_close

SMALL = ["--widths", "8,8", "--crops", "2", "--crop-voxels", "400"]
COMMAND = [sys.executable, "-P", "-m", "mlx_lattice.cli"]


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    path = tmp_path_factory.mktemp("scans") / "town.laz"
    write_points(path, training.synthetic_town(60, 3))
    las = laspy.read(path)
    las.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('LOCAL_CS["yard"]'))
    las.write(path)
    return path


@pytest.fixture(scope="module")
def trained(scan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert run("train", scan.parent, "--holdout", 0.3, "--steps", 120, *SMALL, "--out", folder) == 0
    return folder


def weights(folder):
    return {name: np.array(a) for name, a in mx.load(str(folder / "weights.safetensors")).items()}


def test_training_learns_and_scores_every_held_out_point(scan, trained):
    metrics, x = json.loads((trained / "metrics.json").read_text()), read_points(scan).xyz[:, 0]
    assert metrics["accuracy"] > 0.9
    assert metrics["points"] == (x > np.percentile(x, 70)).sum()
    assert {"loss.png", "prediction.png"} <= {path.name for path in trained.iterdir()}


def test_held_out_labels_steer_nothing(scan, tmp_path):
    cloud = read_points(scan)
    cloud["classification"][cloud.xyz[:, 0] > np.percentile(cloud.xyz[:, 0], 70)] = 9
    write_points(tmp_path / "changed.laz", cloud)
    for name, path in (("a", scan), ("b", tmp_path / "changed.laz")):
        run("train", path, "--holdout", 0.3, "--steps", 3, *SMALL, "--out", tmp_path / name)
    np.testing.assert_equal(weights(tmp_path / "a"), weights(tmp_path / "b"))


def test_predict_keeps_order_fields_and_crs_and_evaluate_scores_it(scan, trained, tmp_path, capsys):
    out = tmp_path / "labelled.las"
    assert run("predict", trained, scan, "-o", out) == 0
    before, after = laspy.read(scan), laspy.read(out)
    assert all((before[name] == after[name]).all() for name in ("X", "Y", "Z", "intensity"))
    assert after.vlrs.get("WktCoordinateSystemVlr")[0].string == 'LOCAL_CS["yard"]'
    capsys.readouterr()
    for source in (out, trained):
        assert run("evaluate", source, scan, "--json") == 0
        assert (
            json.loads(capsys.readouterr().out)["accuracy"]
            == (before.classification == after.classification).mean()
            > 0.9
        )
    assert run("info", out, "--json") == 0
    assert json.loads(capsys.readouterr().out)["points"] == len(before)


@pytest.mark.parametrize("xyz", [np.zeros((0, 3)), [[np.nan, 0, 0]], [[1, 2, 3], [np.inf, 0, 0]]])
def test_points_without_a_position_get_label_zero(trained, tmp_path, xyz):
    write_points(tmp_path / "a.ply", PointCloud(xyz, {"intensity": np.ones(len(xyz))}))
    assert run("predict", trained, tmp_path / "a.ply", "-o", tmp_path / "b.ply") == 0
    cloud = read_points(tmp_path / "b.ply")
    assert ((cloud["classification"] != 0) == cloud.finite).all()


def test_export_and_the_artifact_commands(scan, trained, tmp_path, capsys):
    bundle = tmp_path / "bundle"
    inputs = tmp_path / "in.safetensors"
    out = tmp_path / "out.safetensors"
    assert (
        run("export", trained, "-o", bundle)
        == run("artifact", "verify", bundle)
        == run("artifact", "inspect", bundle)
        == 0
    )
    assert "lattice.subm_conv3d" in capsys.readouterr().out
    opened = training.Run.open(trained)
    x, _ = training.network_input(opened.schema, read_points(scan))
    mx.save_safetensors(
        str(inputs), {"x_coords": x.coords, "x_features": x.feats, "x_active": x.active_rows}
    )
    assert run("artifact", "run", bundle, inputs, "-o", out) == 0
    assert_close(mx.load(str(out))["output.features"], opened.model()(x).feats)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_and_validation_files(scan, tmp_path, dtype):
    write_points(val := tmp_path / "val.ply", training.synthetic_town(60, 3, 1))
    options = ["--dtype", dtype, "--steps", 60, *SMALL]
    assert run("train", scan, "--val", val, *options, "--out", tmp_path) == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["accuracy"] > 0.8


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_resumes_to_the_same_weights(scan, trained, tmp_path, stop):
    arguments = ["train", scan.parent, "--holdout", 0.3, "--steps", 120, *SMALL, "--out", tmp_path]
    process = subprocess.Popen(
        [*COMMAND, *map(str, arguments), "--checkpoint-every", "7"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (tmp_path / "checkpoint.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(stop)
    errors = process.communicate()[1]
    assert not (tmp_path / "weights.safetensors").exists()
    assert stop == signal.SIGKILL or (process.returncode, "saved step" in errors) == (130, True)
    assert run("train", "--resume", "--out", tmp_path) == 0
    np.testing.assert_equal(weights(tmp_path), weights(trained))


def free_port_pair():
    """Below the ports that the system gives to outgoing connections."""
    for port in range(21_000, 22_000, 2):
        with suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port
    raise OSError("no two ports are free")


def test_two_ranks_match_one_process_on_the_joined_batch(scan, tmp_path):
    arguments = [
        "train",
        str(scan),
        "--ignore-label",
        "2",
        "--steps",
        "3",
        "--widths",
        "8,8",
        "--crop-voxels",
        "400",
        "--learning-rate",
        "1e-3",
    ]
    launch = [
        str(Path(sys.executable).with_name("mlx.launch")),
        "-n",
        "2",
        "--starting-port",
        str(free_port_pair()),
        "--",
    ]
    rank = [
        *COMMAND,
        *arguments,
        "--crops",
        "2",
        "--sync-batch-norm",
        "--out",
        str(tmp_path / "two"),
    ]
    done = subprocess.run(
        [*launch, *rank], capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL
    )
    assert done.stdout.count("The run is in") == 1, done.stderr
    assert run(*arguments, "--crops", 4, "--out", tmp_path / "one") == 0
    two, one = weights(tmp_path / "two"), weights(tmp_path / "one")
    for name, want in one.items():
        np.testing.assert_allclose(two[name], want, rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train nowhere.laz -o {new}", "there is no file or folder"),
        ("train {scan} -o {run}", "--resume, --overwrite"),
        ("train {scan} -o {run} --resume --seed 5", "cannot resume with seed=5"),
        ("train {scan} -o {new} --label-field kind", "no field 'kind'; the fields are intensity"),
        ("train {scan} -o {new} --features classification", "cannot also be a feature"),
        ("train {scan} -o {new} --features scalar_classification", "cannot also be a feature"),
        ("train {scan} -o {new} --label-field label --features classification", "cannot also be"),
        ("evaluate {scan} {scan} --predicted-field label", "no field 'label'"),
        ("train {scan} -o {new} --classes 70,71", "no finite point with one of the classes"),
        ("train {scan} -o {new} --holdout 1", "holdout"),
        ("train {scan} -o {new} --voxel-size 0", "voxel_size must be a positive"),
        ("train {scan} -o {new} --steps 0", "steps must be"),
        ("train {scan} -o {new} --widths 8", "at least two widths"),
        (
            "train {scan} -o {new} --learning-rate 1e30 --widths 8,8 --crop-voxels 99",
            "lower --learning-rate",
        ),
        ("train {scan} -o {new} --widths 100000,100000", "GB for its weights"),
        ("train {scan} -o {new} --depth 10000000", "depths must be"),
        ("train {scan} -o {new} --init {run} --widths 16,32,32,48,48", "the run has (8, 8)"),
        ("train {scan} -o {run} --resume --crops 4", "the run has 2"),
        ("train {scan} -o {new} --widths 0,8", "widths must be"),
        ("evaluate {run} {scan} --predicted-field a", "not for a run"),
        ("artifact run {run} {scan} -o {new}.npz", "is a safetensors file"),
        ("export {run} -o {run} --overwrite", "holds a run"),
        ("train -o {new}", "at least one scan"),
        ("predict {new} {scan} -o {new}.laz", "not a run folder"),
        ("predict {run} {scan} -o {scan}", "--overwrite"),
        ("predict {run} {scan} -o {new}.stl", "ending in one of"),
        ("info {run}/run.json", "ending in one of"),
        ("artifact verify {run}", "graph.mlir is missing"),
    ],
)
def test_a_mistake_gives_one_line(scan, trained, tmp_path, capsys, arguments, cause):
    assert run(*arguments.format(scan=scan, run=trained, new=tmp_path / "new").split()) == 1
    lines = [
        line
        for line in capsys.readouterr().err.splitlines()
        if line and not line.startswith("training")
    ]
    assert len(lines) == 1
    assert cause in lines[0]


@pytest.mark.parametrize(
    "name", ["train", "demo", "predict", "evaluate", "info", "export", "doctor", "artifact run"]
)
def test_help_and_unknown_flags(capsys, name):
    for flag, status in (("--help", 0), ("--nonsense", 2)):
        with pytest.raises(SystemExit) as stopped:
            run(*name.split(), flag)
        assert stopped.value.code == status
    shown = capsys.readouterr()
    assert f"usage: mlx-lattice {name}" in shown.out
    assert shown.err.count("\n") == 1


def test_a_later_format_is_refused(trained, tmp_path):
    (tmp_path / "run.json").write_text(
        (trained / "run.json").read_text().replace('"format_version": 2', '"format_version": 3')
    )
    with pytest.raises(ValueError, match="format version 3"):
        training.Run.open(tmp_path)


@pytest.mark.parametrize("mistake", [["--widths", 8], ["--learning-rate", 1e30, *SMALL]])
def test_settings_that_cannot_work_overwrite_nothing(scan, trained, mistake):
    before = {path.name: path.read_bytes() for path in trained.iterdir()}
    assert run("train", scan, *mistake, "--overwrite", "--out", trained) == 1
    assert {path.name: path.read_bytes() for path in trained.iterdir()} == before


def test_an_artifact_is_not_saved_over_a_run(trained):
    opened = training.Run.open(trained)
    x, _ = training.network_input(opened.schema, training.synthetic_town(10))
    with pytest.raises(ValueError, match="holds a training run"):
        artifact.export_lattice_artifact(opened.model(), x, trained)


def test_an_exported_run_labels_a_scan_by_itself(scan, trained, tmp_path):
    assert run("export", trained, "-o", tmp_path / "bundle") == 0
    opened, cloud = training.Run.open(trained), read_points(scan)
    program = artifact.load_lattice_program(tmp_path / "bundle")
    labels = training.predict(program, training.load_schema(tmp_path / "bundle"), cloud, views=2)
    assert (labels == training.predict(opened.model(), opened.schema, cloud, views=2)).all()


@pytest.mark.filterwarnings("default")
def test_scans_that_name_their_fields_differently_train_together(scan, tmp_path, capsys):
    cloud = read_points(scan)
    renamed = {"scalar_Intensity": cloud["intensity"], "label": cloud["classification"]}
    write_points(ply := tmp_path / "a.ply", PointCloud(cloud.xyz, renamed))
    assert run("train", ply, scan, "--steps", 2, *SMALL, "--out", tmp_path / "run") == 0
    shown = capsys.readouterr()
    assert shown.out.startswith(f"2 scan(s), {2 * len(cloud):,} labelled")
    assert "without 'label' gives its labels from 'classification'" in shown.err
    out = tmp_path / "b.laz"
    assert run("predict", tmp_path / "run", scan, "-o", out) == 0
    capsys.readouterr()
    assert run("evaluate", out, scan, "--json") == 0
    accuracy = (read_points(out)["label"] == cloud["classification"]).mean()
    assert json.loads(capsys.readouterr().out)["accuracy"] == accuracy < 1


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("positions", "intensity", "cause"),
    [
        (1000, 1, "check its units"),
        ([1e-5, 1e-5, 1], 1, "degrees; reproject"),
        (3.28, 1, "--units ft"),
        (1, np.nan, "no values in intensity"),
    ],
)
def test_other_units_are_refused_and_missing_values_pointed_out(
    scan, trained, tmp_path, capsys, positions, intensity, cause
):
    cloud = read_points(scan)
    other = PointCloud(
        (cloud.xyz - cloud.xyz[0]) * positions, {"intensity": cloud["intensity"] * intensity}
    )
    write_points(tmp_path / "a.npz", other)
    status = run("predict", trained, tmp_path / "a.npz", "-o", tmp_path / "b.npz", "--views", 1)
    assert status == (0 if positions == 1 else 1)
    assert cause in capsys.readouterr().err


def test_a_far_outlier_is_named_as_the_cause(scan, trained, tmp_path, capsys):
    cloud = read_points(scan)
    cloud.xyz[0, 0] = 3.4e38
    write_points(path := tmp_path / "a.npz", cloud)
    assert run("train", path, "-o", tmp_path / "run") == 1
    assert run("predict", trained, path, "-o", tmp_path / "b.npz") == 1
    first, second = capsys.readouterr().err.splitlines()
    assert ("very far from the rest" in first, "far outliers" in second) == (True, True)


@pytest.mark.filterwarnings("default")
def test_evaluate_points_out_a_class_that_is_never_predicted(scan, tmp_path, capsys):
    cloud = read_points(scan)
    cloud["classification"][cloud["classification"] == 4] = 5
    write_points(tmp_path / "a.laz", cloud)
    assert run("evaluate", tmp_path / "a.laz", scan) == 0
    assert "no point is predicted as 4" in capsys.readouterr().err


def test_a_second_ignore_label_is_not_dropped(scan, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("train", scan, "--ignore-label", 2, "--ignore-label", 4, "-o", tmp_path)
    assert "takes one label" in capsys.readouterr().err


@pytest.mark.filterwarnings("default")
def test_a_validation_scan_inside_the_training_folder_is_not_trained_on(tmp_path, capsys):
    for seed in range(2):
        write_points(tmp_path / f"{seed}.ply", training.synthetic_town(30, 1, seed))
    for val, scored in ((tmp_path / "1.ply", "held-out"), (tmp_path, "training")):
        run(
            "train",
            tmp_path,
            "--val",
            val,
            "--steps",
            1,
            *SMALL,
            "--overwrite",
            "--out",
            tmp_path / "run",
        )
        shown = capsys.readouterr().out
        assert shown.startswith("1 scan" if scored == "held-out" else "2 scan")
        assert f"Scores on the {scored} points" in shown


@pytest.mark.filterwarnings("default")
def test_evaluate_notices_the_wrong_file_or_field(scan, tmp_path, capsys):
    cloud = read_points(scan)
    write_points(tmp_path / "reversed.laz", cloud.select(np.arange(len(cloud))[::-1]))
    assert (run("evaluate", tmp_path / "reversed.laz", scan), run("evaluate", scan, scan)) == (1, 0)
    first, second = capsys.readouterr().err.splitlines()
    assert ("in their order" in first, "--predicted-field" in second) == (True, True)
