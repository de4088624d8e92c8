"""No way for a command to end prints a traceback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mlx_lattice.cli import doctor, main

from support import python

INSTALLED = Path(sys.executable).with_name("mlx-lattice")


@pytest.mark.parametrize("arguments", [["--help"], ["doctor"], ["doctor", "--json"]])
def test_a_closed_pipe(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    environment = {**os.environ, "PYTHONWARNINGS": "ignore", "PYTHONUNBUFFERED": ""}
    done = subprocess.run(
        [INSTALLED, *arguments], stdout=writer, stderr=subprocess.PIPE, env=environment
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_while_the_package_is_imported():
    done = python("""
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda e, a: e == "import" and a[0] == "numpy" and os.kill(os.getpid(), 2))
from mlx_lattice.cli import main
sys.exit(main(["doctor"]))
""")
    assert (done.returncode, done.stderr.count("\n")) == (130, 1)


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["predict", "--nonsense"]])
def test_help_and_mistyped_flags_need_no_mlx(arguments):
    done = python(f"""
import sys
sys.modules["mlx"] = sys.modules["numpy"] = None
from mlx_lattice.cli import main
main({arguments})
""")
    assert done.returncode == (0 if "--help" in arguments else 2)
    assert "mlx-lattice" in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_a_broken_setup_is_one_line():
    environment = {**os.environ, "MLX_LATTICE_THREADS": "many"}
    done = subprocess.run([INSTALLED, "doctor"], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "MLX_LATTICE_THREADS" in done.stderr


@pytest.mark.parametrize(
    ("message", "advised"),
    [
        ("[metal::malloc] Attempting to allocate 90000000000 bytes", True),
        ("[METAL] Command buffer execution failed: Insufficient Memory", True),
        ("[METAL] Command buffer execution failed: Caused GPU Timeout Error", True),
        ("[metal::Device] Unable to build metal library from source", False),
    ],
)
def test_an_error_of_the_gpu_is_one_line(monkeypatch, capsys, message, advised):
    def fail():
        raise RuntimeError(message)

    monkeypatch.setattr(doctor, "self_check", fail)
    assert main(["doctor"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert ("smaller crops" in line) == advised
