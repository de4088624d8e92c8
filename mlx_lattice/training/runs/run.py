"""The run folder, with ``run.json``, a checkpoint and weights; and the bundle made from it."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import msgspec
from lattice_contract import ARTIFACT_GRAPH_FILE
from mlx.nn import Module, quantize
from mlx.optimizers import Optimizer

from ... import artifact
from ...artifact.bundle import SCHEMA_FILE, replacing_bundle
from ...core.conventions import assuming_lattice
from ...core.tensor import SparseTensor
from ...kernels import Call, backend_info, tuning
from ...models.attributes import fixed_arrays, unpack_into, without_fixed
from ...storage import records
from ...storage.files import PathLike, replacing_files, whole_files
from .. import pictures
from ..loop.checkpoints import (
    BEST,
    CHECKPOINT,
    VALIDATION,
    WEIGHTS,
    Checkpoints,
    History,
    load_into,
    state_of,
)
from ..scans.schema import Schema
from .networks import build_network, network_config
from .settings import Settings
from .upgrade import earlier_network_config, with_training_units

CONFIG = "run.json"
METRICS = "metrics.json"
RUN_FILES = (CONFIG, CHECKPOINT, WEIGHTS, BEST, VALIDATION, METRICS, *pictures.NAMES)
BUILTIN = "builtin:"

_PRETRAINED = Path(__file__).parents[2] / "pretrained"


class _RunRecord(msgspec.Struct):
    settings: dict[str, Any]
    schema: Schema
    scans_mean: tuple[float, ...] = ()
    network: dict[str, Any] | None = None


class _BundleRecord(msgspec.Struct):
    weights_sha256: str | None = None
    missing: int = 0


def load_schema(bundle: PathLike) -> Schema:
    """The schema that ``mlx-lattice export`` put beside the artifact in the folder ``bundle``."""
    return records.read_json(whole_files(Path(bundle)) / SCHEMA_FILE, Schema)[0]


def is_bundle(path: PathLike) -> bool:
    return (whole_files(Path(path)) / ARTIFACT_GRAPH_FILE).exists()


def is_run(path: PathLike) -> bool:
    return str(path).startswith(BUILTIN) or (whole_files(Path(path)) / CONFIG).exists()


def open_bundle(path: PathLike) -> tuple[Any, Schema, int]:
    """Its program, its schema, and the label of a point that gets none."""
    folder = whole_files(Path(path))
    if not (folder / SCHEMA_FILE).is_file():
        raise FileNotFoundError(f"{path} has no {SCHEMA_FILE}; export the bundle from a run")
    program = artifact.load_lattice_program(folder)
    record, _ = records.read_json(folder / SCHEMA_FILE, _BundleRecord)
    if record.weights_sha256 not in (None, records.file_checksum(folder / WEIGHTS)):
        raise ValueError(f"{folder / WEIGHTS} is damaged: it does not match its checksum")
    return program, load_schema(folder), record.missing


def _write_arrays(path: Path, model: Module, **metadata: Any) -> None:
    """All that ``Run.model`` needs: the parameters, and the arrays that are none."""
    fixed, listing = fixed_arrays(model)
    records.write_tensors(path, model.parameters() | fixed, **listing, **metadata)


def _run_folder(name: PathLike) -> Path:
    builtins = {BUILTIN + path.parent.name: path.parent for path in _PRETRAINED.glob(f"*/{CONFIG}")}
    if str(name) in builtins:
        return builtins[str(name)]
    if str(name).startswith(BUILTIN):
        raise ValueError(f"there is no {name}; there is {', '.join(sorted(builtins))}")
    if not is_run(name):
        hint = f"; did you mean {BUILTIN}{name}?" if f"{BUILTIN}{name}" in builtins else ""
        raise FileNotFoundError(f"{name} is not a run folder: it has no {CONFIG}{hint}")
    return whole_files(Path(name))


@dataclass(frozen=True)
class Run:
    """A run folder, with what it was asked to do and what it learned of the data.

    Args:
        folder: The folder.
        settings: What the run was asked to do.
        schema: How a scan becomes its network's input.
        version: The format of the files that it was read from. It is saved in the newest.
        scans_mean: If the schema is inherited from another run, each input channel's mean over this
            run's own scans, by which a resumed run knows them.
        network: The model's arguments, but for its channels; by default those of the settings.
    """

    folder: Path
    settings: Settings
    schema: Schema
    version: int = records.FORMAT_VERSION
    scans_mean: tuple[float, ...] = ()
    network: dict[str, Any] | None = field(default=None, compare=False)

    @classmethod
    def open(cls, folder: PathLike) -> "Run":
        """The run in ``folder``, or one of the package's own, such as ``builtin:airborne``."""
        path = _run_folder(folder) / CONFIG
        record, version = records.read_json(path, _RunRecord)
        try:
            settings = Settings(**record.settings)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        schema = with_training_units(record.schema, settings)
        network = earlier_network_config(settings) if record.network is None else record.network
        return cls(path.parent, settings, schema, version, record.scans_mean, network)

    def _config(self) -> dict[str, Any]:
        return network_config(self.settings) if self.network is None else self.network

    def save(self, **more: Any) -> None:
        """Write ``run.json``, with ``more`` entries if any are given."""
        self.folder.mkdir(parents=True, exist_ok=True)
        record = {"settings": asdict(self.settings), "schema": asdict(self.schema)}
        if self.scans_mean:
            more["scans_mean"] = self.scans_mean
        records.write_json(
            self.folder / CONFIG,
            record | {"network": self._config()} | more,
            records.FORMAT_VERSION,
        )

    def record_kernels(self, variants: dict[str, str]) -> None:
        """Add to ``run.json`` the back end in use, and the Metal variant that ran each problem."""
        path, info = self.folder / CONFIG, backend_info()
        record = records.read_json(path, dict[str, Any])[0] if path.exists() else {}
        earlier = record.get("kernels", {}).get("variants", {})
        kernels = {key: info[key] for key in ("backend", "instruction_set", "fallbacks")}
        if info["backend"] == "metal":
            kernels |= {"device": tuning.device(), "tuned": bool(tuning.winners())}
        self.save(kernels=kernels | {"variants": dict(sorted((earlier | variants).items()))})

    def new_model(self) -> Any:
        """The run's network, with fresh weights."""
        channels = len(self.schema.mean), len(self.schema.classes)
        with assuming_lattice():
            return build_network(self.settings.model, self._config(), *channels)

    def save_weights(self, model: Module) -> None:
        """Write the parameters and other arrays of ``model`` as the run's final ones."""
        _write_arrays(self.folder / WEIGHTS, model)

    def save_checkpoint(self, model: Module, optimizer: Optimizer, losses: list[float]) -> None:
        """Write ``model``, ``optimizer`` and the ``losses`` so far, whose number is the step.

        All random draws follow from the seed and the step, so those two are the random state.
        """
        tree, metadata = state_of(model, optimizer, losses)
        records.write_tensors(self.folder / CHECKPOINT, tree, seed=self.settings.seed, **metadata)

    def restore(self, model: Module, optimizer: Optimizer) -> list[float]:
        """Load any checkpoint into ``model`` and ``optimizer``, and return each step's loss."""
        return Checkpoints(self.folder).restore(model, optimizer).losses

    def model(self, *, best: bool = False) -> Any:
        """The trained network, in evaluation mode.

        Args:
            best: Whether to take the weights that scored best on ``val``, in place of the last.
        """
        path = self.folder / (BEST if best else WEIGHTS)
        if not path.exists():
            cause = "was not scored on `val`" if best else "is not finished; `resume=True` goes on"
            raise ValueError(f"the run in {self.folder} {cause}")
        model = self.new_model()
        arrays, metadata = records.read_tensors(path)
        load_into(model, without_fixed(arrays), path)
        unpack_into(model, arrays, metadata)
        return model.eval()

    def export(self, bundle: PathLike, *, bits: int | None = None, best: bool = False) -> None:
        """Write the network as an artifact, with the schema. An earlier bundle is replaced whole.

        Args:
            bundle: The folder to write.
            bits: 4 or 8, to pack the weights.
            best: Whether to take the weights that scored best on ``val``, in place of the last.
        """
        model = self.model(best=best)
        if bits:
            quantize(model, bits=bits)
        example = SparseTensor(
            [[0, i, 0, 0] for i in range(3)], mx.ones((3, len(self.schema.mean)))
        )
        with replacing_bundle(bundle) as stage:
            artifact.export_lattice_artifact(model, example, stage)
            more = _BundleRecord(
                records.file_checksum(stage / WEIGHTS), self.settings.ignore_label or 0
            )
            record = asdict(self.schema) | msgspec.structs.asdict(more)
            records.write_json(stage / SCHEMA_FILE, record, records.FORMAT_VERSION)


class RunFiles(Checkpoints):
    """A loop's state in a run folder. Another run there stays whole until this has a checkpoint."""

    def __init__(self, run: Run, earlier: Run | None) -> None:
        super().__init__(run.folder)
        self._run, self._earlier = run, earlier
        self._replaces = not earlier and any((run.folder / name).exists() for name in RUN_FILES)
        self._variants: dict[str, str] = {}

    def note(self, call: Call) -> None:
        if call.problem:
            self._variants[str(call.problem)] = call.variant.name

    def restore(self, model: Module, optimizer: Optimizer) -> History:
        if not self._earlier:
            return History()
        history = super().restore(model, optimizer)
        then, now = ({Path(p).name for p in run.settings.val} for run in (self._earlier, self._run))
        if then != now:
            history.scores.clear()  # scores on other scans say nothing of which weights are best
        return history

    def begin(self) -> None:
        if not self._replaces:
            self._run.record_kernels(self._variants)

    def save_best(self, model: Module, step: float) -> None:
        _write_arrays(self.folder / BEST, model, step=step)

    def save_state(self, model: Module, optimizer: Optimizer, losses: list[float]) -> None:
        run = replace(self._run, folder=self.folder)
        run.record_kernels(self._variants)
        run.save_checkpoint(model, optimizer, losses)

    def save(self, model: Module, optimizer: Optimizer, history: History, scored: bool) -> None:
        if not self._replaces:
            return super().save(model, optimizer, history, scored)
        with replacing_files(self._run.folder, RUN_FILES) as stage:
            self.folder = stage
            super().save(model, optimizer, history, scored)
        self.folder, self._replaces = self._run.folder, False
