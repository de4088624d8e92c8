"""Keeps a loop's state in a run folder, where an earlier run may have to make way."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from mlx.nn import Module
from mlx.optimizers import Optimizer

from ...kernels import Call
from ..loop.checkpoints import BEST, CHECKPOINT, VALIDATION, WEIGHTS, Checkpoints, History
from .run import CONFIG, METRICS, PICTURES, Run

RUN_FILES = (CHECKPOINT, WEIGHTS, BEST, VALIDATION, METRICS, *PICTURES, CONFIG)

_STAGE = ".new"


def finish_replacing(folder: Path) -> None:
    """Put a staged run in the old one's place if it is whole. A crash in here can be made good."""
    stage = folder / _STAGE
    if (stage / CHECKPOINT).exists():
        if (stage / CONFIG).exists():
            for name in RUN_FILES:
                (folder / name).unlink(missing_ok=True)
        for name in (CONFIG, BEST, VALIDATION, CHECKPOINT):
            if (stage / name).exists():
                os.replace(stage / name, folder / name)
    shutil.rmtree(stage, ignore_errors=True)


class RunFiles(Checkpoints):
    """With ``replacing``, the earlier run stays whole until this one has a checkpoint."""

    def __init__(self, run: Run, replacing: bool) -> None:
        self._final = run
        self._run = replace(run, folder=run.folder / _STAGE) if replacing else run
        self._variants: dict[str, str] = {}
        super().__init__(self._run.folder)

    def note(self, call: Call) -> None:
        if call.problem:
            self._variants[str(call.problem)] = call.variant.name

    def begin(self) -> None:
        if not (self.folder / CONFIG).exists() or Run.open(self.folder) != self._run:
            self._run.save()

    def save_state(self, model: Module, optimizer: Optimizer, losses: list[float]) -> None:
        self._run.record_kernels(self._variants)
        self._run.save_checkpoint(model, optimizer, losses)

    def save(self, model: Module, optimizer: Optimizer, history: History, scored: bool) -> None:
        super().save(model, optimizer, history, scored)
        if self._run is not self._final:
            finish_replacing(self._final.folder)
            self._run, self.folder = self._final, self._final.folder
