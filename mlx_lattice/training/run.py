"""The run folder: ``run.json``, ``checkpoint.safetensors`` and ``weights.safetensors``."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer
from mlx.utils import tree_flatten, tree_unflatten

from ..core.points import float_triple
from ..core.types import choice, integer, positive
from ..io.storage import PathLike, encode_tensors, load_tensors, write_bytes
from ..kernels import backend_info, tuning
from ..models import MinkUNet
from .dataset import Schema, several
from .units import VoxelSize

FORMAT_VERSION = 1
DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
CONFIG = "run.json"
CHECKPOINT = "checkpoint.safetensors"
WEIGHTS = "weights.safetensors"
METRICS = "metrics.json"
SCHEMA = "schema.json"
PICTURES = "loss.png", "prediction.png"


@dataclass(frozen=True)
class Settings:
    """What a run is asked to do. ``ScanDataset`` explains the fields that may be None."""

    scans: tuple[str, ...]
    val: tuple[str, ...] = ()
    holdout: float = 0.0
    label_field: str | None = None
    features: tuple[str, ...] | None = None
    classes: tuple[int, ...] | None = None
    ignore_label: int | None = None
    voxel_size: VoxelSize | None = None
    widths: tuple[int, ...] = (24, 32, 48, 64, 64)
    depth: int = 1
    steps: int = 620
    crops: int = 4
    crop_voxels: int = 4500
    learning_rate: float = 4e-3
    dtype: str = "float32"
    sync_batch_norm: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        values = vars(self)
        values |= {name: several(values[name]) for name in ("features", "classes", "widths")}
        values |= {name: tuple(map(str, several(values[name]))) for name in ("scans", "val")}
        if self.voxel_size is not None:
            values["voxel_size"] = float_triple(self.voxel_size, "voxel_size")
        for name in ("depth", "steps", "crops", "crop_voxels"):
            integer(getattr(self, name), name, 1)
        integer(self.seed, "seed")
        positive(self.learning_rate, "learning_rate")
        choice(self.dtype, DTYPES, "dtype")
        for size in self.voxel_size or ():
            positive(size, "voxel_size")


def _check_version(version: Any, path: Path) -> None:
    if version is None:
        raise ValueError(f"{path} has no format version, so it was not written by a run")
    if str(version) != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this mlx-lattice reads "
            f"{FORMAT_VERSION}; upgrade it"
        )


def write_json(path: Path, record: dict[str, Any]) -> None:
    write_bytes(
        path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2).encode() + b"\n"
    )


@contextmanager
def _read_json(path: Path) -> Iterator[dict[str, Any]]:
    """The record without its version. What the block finds missing in it is damage."""
    try:
        record = json.loads(path.read_bytes())
        _check_version(record.pop("format_version"), path)
        yield record
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def _schema(record: dict[str, Any]) -> Schema:
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in record.items()}
    return Schema(**fields)


def load_schema(bundle: PathLike) -> Schema:
    """The schema that ``mlx-lattice export`` put beside an artifact."""
    with _read_json(Path(bundle) / SCHEMA) as record:
        return _schema(record)


@dataclass(frozen=True)
class Run:
    """A run folder, with what it was asked to do and what it learned of the data."""

    folder: Path
    settings: Settings
    schema: Schema

    @classmethod
    def open(cls, folder: PathLike) -> "Run":
        path = Path(folder) / CONFIG
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a run folder: it has no {CONFIG}")
        with _read_json(path) as record:
            return cls(path.parent, Settings(**record["settings"]), _schema(record["schema"]))

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(
            self.folder / CONFIG, {"settings": asdict(self.settings), "schema": asdict(self.schema)}
        )

    def record_kernels(self, variants: dict[str, str]) -> None:
        """Add to ``run.json`` the back end in use, and the Metal variant that ran each problem."""
        with _read_json(self.folder / CONFIG) as record:
            info, earlier = backend_info(), record.get("kernels", {}).get("variants", {})
        kernels = {key: info[key] for key in ("backend", "instruction_set", "fallbacks")}
        if info["backend"] == "metal":
            kernels |= {"device": tuning.device(), "tuned": bool(tuning.winners())}
        kernels["variants"] = dict(sorted((earlier | variants).items()))
        write_json(self.folder / CONFIG, record | {"kernels": kernels})

    def new_model(self) -> MinkUNet:
        schema, settings = self.schema, self.settings
        return MinkUNet(len(schema.mean), len(schema.classes), settings.widths, settings.depth)

    def _write(self, name: str, tree: Any, **metadata: Any) -> None:
        text = {
            key: str(value) for key, value in {"format_version": FORMAT_VERSION, **metadata}.items()
        }
        write_bytes(self.folder / name, encode_tensors(dict(tree_flatten(tree)), text))

    def _read(self, name: str) -> Any:
        tensors, metadata = load_tensors(self.folder / name)
        _check_version(metadata.get("format_version"), self.folder / name)
        return tree_unflatten(list(tensors.items()))

    def save_weights(self, model: MinkUNet) -> None:
        self._write(WEIGHTS, model.parameters())  # type: ignore[no-untyped-call]

    def save_checkpoint(self, model: MinkUNet, optimizer: Optimizer, losses: list[float]) -> None:
        """All random draws follow from the seed and the step, so those two are the random state."""
        tree = {
            "model": model.parameters(),  # type: ignore[no-untyped-call]
            "optimizer": optimizer.state,
            "losses": mx.array(losses),
        }
        self._write(CHECKPOINT, tree, step=len(losses), seed=self.settings.seed)

    def restore(self, model: MinkUNet, optimizer: Optimizer) -> list[float]:
        """Load the checkpoint if there is one, and return the loss of each step done."""
        if not (self.folder / CHECKPOINT).exists():
            return []
        tree = self._read(CHECKPOINT)
        model.load_weights(list(dict(tree_flatten(tree["model"])).items()))
        optimizer.state = tree["optimizer"]
        return list(tree["losses"].tolist())

    def model(self) -> MinkUNet:
        """The trained network, in evaluation mode."""
        if not (self.folder / WEIGHTS).exists():
            raise ValueError(
                f"the run in {self.folder} is not finished; continue it with train --resume"
            )
        model = self.new_model()
        model.load_weights(list(dict(tree_flatten(self._read(WEIGHTS))).items()))
        model.eval()
        return model
