"""Finds the state dict in a checkpoint file."""

import re
from collections import deque
from itertools import islice
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..storage.files import PathLike
from .elements import decoded, element_named
from .pickles import Call
from .torch_files import TorchFile, is_number, is_tensor

# The words under which training scripts keep tensors that are not weights.
_NOT_WEIGHTS = {"optim", "optimizer", "optimizers", "scheduler", "schedulers", "scaler", "rng"}
_PARAMETER_NAMES = ("weight", "bias", "kernel")
_MOST_ENTRIES, _LONGEST_NAME = 2**18, 2**10
_MOST_CANDIDATES = 2**10
_NUMBERS_AN_ENTRY = 64  # a list of losses is quick to pass over


class _Search:
    """Objects may be shared or circular, so the work is bounded."""

    def __init__(self) -> None:
        self._left = _MOST_ENTRIES

    def _spend(self, entries: int, name: str = "") -> None:
        self._left -= 1 + entries
        if self._left < 0 or len(name) > _LONGEST_NAME:
            raise ValueError("it holds too many entries or is nested too deeply")

    def entries(self, value: Any) -> dict[str, Any]:
        """What a mapping or a list holds. For a whole pickled model, that is its state dict."""
        if isinstance(value, Call) and isinstance(value.state, dict) and "_modules" in value.state:
            return self._state_dict(value)
        return self._items(value)

    def _items(self, value: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        match value:
            case dict():
                found = value
            case list() | tuple():
                holders = (
                    (str(i), item)
                    for i, item in enumerate(value)
                    if isinstance(item, dict | list | tuple | Call)
                )
                found = dict(islice(holders, self._left + 1))
                self._spend(len(value) // _NUMBERS_AN_ENTRY)
            case Call(arguments=([*pairs],)) if (
                value.name == "collections.OrderedDict"
            ):  # Python 2's
                self._spend(len(pairs))
                found = {
                    p[0]: p[1]
                    for p in pairs
                    if isinstance(p, list) and len(p) == 2 and isinstance(p[0], str)
                }
            case Call() if not is_tensor(value):
                found = value.items
        self._spend(len(found))
        return found

    def _state_dict(self, model: Call) -> dict[str, Any]:
        found, waiting = {}, [("", model)]
        while waiting:
            prefix, module = waiting.pop()
            state = module.state if isinstance(module.state, dict) else {}
            unsaved = state.get("_non_persistent_buffers_set", [])
            unsaved = (
                unsaved.arguments[0] if isinstance(unsaved, Call) and unsaved.arguments else unsaved
            )
            unsaved = unsaved if isinstance(unsaved, list) else []
            self._spend(len(unsaved), prefix)
            skipped = {name for name in unsaved if isinstance(name, str)}
            for part in ("_parameters", "_buffers"):
                for name, value in self._items(state.get(part)).items():
                    self._spend(0, name)
                    if name not in skipped:
                        found[prefix + name] = value
            for name, child in reversed(self._items(state.get("_modules")).items()):
                self._spend(0, name)
                if isinstance(child, Call):
                    waiting.append((f"{prefix}{name}.", child))
        return found

    def state_dicts(self, root: Any, key: str | None) -> dict[str, dict[str, Any]]:
        """Each mapping that holds tensors, by its dotted path, the shallowest first."""
        found, waiting, seen = {}, deque([("", root)]), set()
        while waiting:
            path, value = waiting.popleft()
            entries = self.entries(value)
            if "param_groups" in entries and not _leads_to(path, key):  # an optimizer's state
                continue
            tensors = {name: item for name, item in entries.items() if is_tensor(item)}
            if tensors and (path == key or not isinstance(value, list | tuple)):
                found[path] = tensors
            for name, item in entries.items():
                if (
                    isinstance(item, dict | list | tuple | Call)
                    and not is_tensor(item)
                    and len(name) < 200
                ):
                    inner = f"{path}.{name}".removeprefix(".")
                    if _leads_to(inner, key) or not (id(item) in seen or len(inner) > 200):
                        seen.add(id(item))
                        waiting.append((inner, item))
        return found


def _leads_to(path: str, key: str | None) -> bool:
    return key is not None and (not path or f"{key}.".startswith(f"{path}."))


def _is_incidental(path: str, found: dict[str, dict[str, Any]]) -> bool:
    """Whether the tensors at this path are a training's records, such as its best loss."""
    tensors = found[path]
    if any("." in name or name in _PARAMETER_NAMES for name in tensors):
        return False
    holds_another = any(other != path and _leads_to(path, other) for other in found)
    words = set(re.split(r"[\W_]+", path.lower()))
    return holds_another or bool(words & _NOT_WEIGHTS) or all(map(is_number, tensors.values()))


def _chosen(found: dict[str, dict[str, Any]], key: str | None) -> dict[str, Any]:
    if not found:
        raise ValueError("it holds no state dict")
    if key is not None:
        options = [key] if key in found else []
    elif len(found) > _MOST_CANDIDATES:
        options = list(found)
    else:
        options = [path for path in found if not _is_incidental(path, found)] or list(found)
    if len(options) == 1:
        return found[options[0]]
    listed = ", ".join(map(repr, (options or list(found))[:12]))
    problem = "it holds several state dicts" if options else f"it has no state dict at {key!r}"
    raise ValueError(f"{problem}; pass as key one of {listed}")


def _named(name: str, read: Any, *arguments: Any) -> mx.array:
    try:
        array: mx.array = read(*arguments)
    except ValueError as error:
        raise ValueError(f"{name[:200]!r}: {error}") from None
    return array


def _safetensor(entry: dict[str, Any]) -> mx.array:
    element = element_named(entry["dtype"])
    if max(entry["shape"], default=0) >= 2**31:
        raise ValueError(f"its shape {entry['shape']} is too large")
    return decoded(np.frombuffer(entry["data"], element.dtype).reshape(entry["shape"]), element)


def _read(data: bytes, key: str | None) -> dict[str, mx.array]:
    import safetensors

    if data[8:9] == b"{" and not data.startswith(b"PK\x03\x04"):
        if key is not None:
            raise ValueError("a safetensors file is one state dict, so it takes no key")
        try:
            entries = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is a truncated or damaged safetensors file: {error}") from None
        return {name: _named(name, _safetensor, entry) for name, entry in sorted(entries)}
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("it is only a Git LFS pointer; fetch the file with `git lfs pull`")
    file = TorchFile(data)
    tensors = _chosen(_Search().state_dicts(file.root, key), key)
    return {name: _named(name, file.array, tensor) for name, tensor in tensors.items()}


def read_checkpoint(path: PathLike, *, key: str | None = None) -> dict[str, mx.array]:
    """The state dict in a file from ``torch.save``, or in a safetensors file, without PyTorch.

    The file may be a state dict, a training checkpoint that holds one, or a whole pickled model.
    Nothing that it names is imported or called, so it is safe to read one from a stranger. Names
    and types are kept, except that floats of 8 and 64 bits become float32. A damaged file, or a
    sparse, quantized or complex tensor, is a ValueError.

    Args:
        path: The file, whatever its suffix: ``.pt``, ``.pth``, ``.ckpt``, ``.bin`` and so on.
        key: The dotted path of the state dict, such as ``'ema'`` or ``'model.encoder'``. A file
            with several needs it, and the error lists them. An optimizer's state is not one.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        arrays = _read(Path(path).read_bytes(), key)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    mx.eval(arrays)
    return arrays
