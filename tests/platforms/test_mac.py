"""What a Mac would meet, as far as stand-ins can show it."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import mlx.core as mx
import mlx.nn
import pytest
from mlx.optimizers import SGD

from mlx_lattice import training
from mlx_lattice.kernels import every_variant, threads
from mlx_lattice.kernels.values import graph_size
from mlx_lattice.training.loop.ranks import Ranks
from mlx_lattice.training.loop.step import descend
from scripts import metal_names

import emulator
from emulator.sources import generated_sources
from support.metal import SOURCES

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("levels", "count"),
    [
        ({"Performance": 6, "Efficiency": 4}, 6),
        ({"Super": 5, "Performance": 10}, 15),
        ({}, os.cpu_count()),
    ],
)
def test_threads_are_for_all_but_efficiency_cores(monkeypatch, levels, count):
    answers = {"hw.nperflevels": str(len(levels) or "")}
    for i, (name, cores) in enumerate(levels.items()):
        answers |= {f"hw.perflevel{i}.name": name, f"hw.perflevel{i}.physicalcpu": str(cores)}
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(threads, "sysctl", answers.get)
    monkeypatch.delenv("MLX_LATTICE_THREADS", raising=False)
    assert threads._default_threads() == count


def test_the_loader_thread_gives_up_its_streams(monkeypatch):
    cleared = []
    monkeypatch.setattr(mx, "clear_streams", lambda: cleared.append(threading.get_ident()))
    loaded = training.prefetch(lambda _: threading.get_ident(), range(9))
    worker = next(loaded)
    loaded.close()
    assert cleared == [worker]


@pytest.mark.parametrize(
    ("ours", "clash"),
    [
        ("template <typename T> inline T ceildiv(T a) { return a; }", {"ceildiv"}),
        ("struct Limits { int x; };", {"Limits"}),
        ("constant constexpr int SIZE = 4;", {"SIZE"}),
        ("{ int WIDTH = 3; }", {"WIDTH"}),
        ("inline int other(int a) { int SIZE = ceildiv(a); return SIZE; } // Limits", set()),
    ],
)
def test_a_clash_with_the_preamble_is_found(ours, clash):
    theirs = """#define WIDTH 2
    template <typename U> struct Limits { static const U max = 1; };
    static constant int SIZE = 8;
    template <typename T, typename U> inline T ceildiv(T n, U m) { return n / m; }"""
    assert metal_names.clashes(theirs, ours) == clash


def test_the_offline_compiler_is_given_every_source():
    sources = generated_sources(every_variant(mx.float32, [8]))
    assert all(any(f"lattice_{name}_" in program for program in sources) for name in SOURCES)
    assert all("[[kernel]]" in text for text in sources.values())
    assert isinstance(mx.fast.metal_kernel, emulator.Emulator) != mx.metal.is_available()


@pytest.mark.parametrize(
    ("machine", "translated", "version", "cause"),
    [
        ("x86_64", "0", "15.1", "Intel"),
        ("x86_64", "1", "15.1", "Rosetta"),
        ("arm64", "0", "13.6", "macOS 14"),
    ],
)
def test_setup_says_what_is_wrong_with_a_mac(tmp_path, machine, translated, version, cause):
    for name, body in {
        "uname": f'[ "$1" = -s ] && echo Darwin || echo {machine}',
        "sysctl": f"echo {translated}",
        "sw_vers": f"echo {version}",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", ROOT / "scripts/setup.sh"], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, cause in done.stderr) == (1, True)


def test_no_work_is_queued_behind_a_sum_over_ranks(monkeypatch):
    sums, ranks, model = [], Ranks(), mlx.nn.Linear(2, 1)
    ranks.group = "any"
    ranks.total = lambda value: (sums.append(value + 0), sums[-1])[1]
    step = descend(model, SGD(0.1), lambda: model(mx.ones(2)).sum(), mx.float32, ranks)
    waiting = []
    monkeypatch.setattr(mx, "async_eval", lambda _: waiting.append(graph_size(sums)))
    step.start()
    assert waiting == [1, 1]
