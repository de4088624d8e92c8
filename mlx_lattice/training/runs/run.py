"""The run folder: ``run.json``, a checkpoint, and the last and the best weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx.nn import Module
from mlx.optimizers import Optimizer

from ...core.conventions import assuming_lattice
from ...io.storage import PathLike
from ...kernels import backend_info, tuning
from ..loop.checkpoints import (
    BEST,
    CHECKPOINT,
    FORMAT_VERSION,
    WEIGHTS,
    Checkpoints,
    load_into,
    read_json,
    read_tensors,
    state_of,
    write_json,
    write_tensors,
)
from ..scans.schema import Schema, schema_from, schema_record
from .networks import build_network
from .settings import Settings, settings_record

__all__ = ["Run", "Settings", "load_schema"]

CONFIG = "run.json"
METRICS = "metrics.json"
SCHEMA = "schema.json"
LOSS_PICTURE, PREDICTION_PICTURE, VALIDATION_PICTURE = PICTURES = (
    "loss.png",
    "prediction.png",
    "validation.png",
)
BUILTIN = "builtin:"

_PRETRAINED = Path(__file__).parents[2] / "pretrained"


def load_schema(bundle: PathLike) -> Schema:
    """The schema that ``mlx-lattice export`` put beside the artifact in the folder ``bundle``."""
    with read_json(Path(bundle) / SCHEMA) as (record, _):
        return schema_from(
            {k: v for k, v in record.items() if k not in ("weights_sha256", "missing")}
        )


def _builtin(name: str) -> Path:
    known = sorted(path.parent.name for path in _PRETRAINED.glob(f"*/{CONFIG}"))
    if name not in known:
        raise ValueError(
            f"there is no {BUILTIN}{name}; there is {', '.join(BUILTIN + k for k in known)}"
        )
    return _PRETRAINED / name


@dataclass(frozen=True)
class Run:
    """A run folder, with what it was asked to do and what it learned of the data.

    Args:
        folder: Where it is.
        settings: What it was asked to do.
        schema: How a scan becomes its network's input.
        version: The format of its files.
        scans_mean: If the schema is inherited from another run, each input channel's mean over this
            run's own scans, by which a resumed run knows them.
    """

    folder: Path
    settings: Settings
    schema: Schema
    version: int = FORMAT_VERSION
    scans_mean: tuple[float, ...] = ()

    @classmethod
    def open(cls, folder: PathLike) -> "Run":
        """The run in ``folder``, or one of the package's own, such as ``builtin:airborne``."""
        if str(folder).startswith(BUILTIN):
            folder = _builtin(str(folder).removeprefix(BUILTIN))
        if not (path := Path(folder) / CONFIG).is_file():
            hint = (
                f"; did you mean {BUILTIN}{folder}?"
                * (_PRETRAINED / Path(folder).name / CONFIG).exists()
            )
            raise FileNotFoundError(f"{folder} is not a run folder: it has no {CONFIG}{hint}")
        with read_json(path) as (record, version):
            settings, schema = Settings(**record["settings"]), schema_from(record["schema"])
            return cls(path.parent, settings, schema, version, tuple(record.get("scans_mean", ())))

    def save(self) -> None:
        """Write ``run.json``."""
        self.folder.mkdir(parents=True, exist_ok=True)
        record: dict[str, Any] = {
            "settings": settings_record(self.settings, self.version),
            "schema": schema_record(self.schema, self.version),
        }
        if self.scans_mean:
            record["scans_mean"] = self.scans_mean
        write_json(self.folder / CONFIG, record, self.version)

    def record_kernels(self, variants: dict[str, str]) -> None:
        """Add to ``run.json`` the back end in use, and the Metal variant that ran each problem."""
        with read_json(self.folder / CONFIG) as (record, version):
            info, earlier = backend_info(), record.get("kernels", {}).get("variants", {})
        kernels = {key: info[key] for key in ("backend", "instruction_set", "fallbacks")}
        if info["backend"] == "metal":
            kernels |= {"device": tuning.device(), "tuned": bool(tuning.winners())}
        kernels["variants"] = dict(sorted((earlier | variants).items()))
        write_json(self.folder / CONFIG, record | {"kernels": kernels}, version)

    def new_model(self) -> Any:
        """The run's network, with fresh weights."""
        with assuming_lattice():
            return build_network(self.settings, len(self.schema.mean), len(self.schema.classes))

    def save_weights(self, model: Module) -> None:
        """Write the parameters of ``model`` as the run's final ones."""
        write_tensors(self.folder / WEIGHTS, model.parameters(), self.version)

    def save_checkpoint(self, model: Module, optimizer: Optimizer, losses: list[float]) -> None:
        """Write ``model``, ``optimizer`` and the ``losses`` so far, whose number is the step.

        All random draws follow from the seed and the step, so those two are the random state.
        """
        tree, metadata = state_of(model, optimizer, losses)
        write_tensors(
            self.folder / CHECKPOINT, tree, self.version, seed=self.settings.seed, **metadata
        )

    def restore(self, model: Module, optimizer: Optimizer) -> list[float]:
        """Load any checkpoint into ``model`` and ``optimizer``, and return each step's loss."""
        return Checkpoints(self.folder).restore(model, optimizer).losses

    def model(self, *, best: bool = False) -> Any:
        """The trained network, in evaluation mode.

        Args:
            best: Whether to take the weights that scored best on ``val``, in place of the last.
        """
        if not (path := self.folder / (BEST if best else WEIGHTS)).exists():
            cause = (
                "was not scored on --val"
                if best
                else "is not finished; continue it with train --resume"
            )
            raise ValueError(f"the run in {self.folder} {cause}")
        load_into(model := self.new_model(), read_tensors(path)[0], path)
        return model.eval()
