"""The file in which ``mlx-lattice tune`` keeps the fastest variant of each problem."""

import hashlib
import json
import os
import platform
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import mlx.core as mx
from platformdirs import user_cache_path

from ...advice import warn
from .launch import source

FORMAT_VERSION = 1
_TUNABLE = {"direct", "tall", "split", "fine", "staged", "gather_mm", "segmented_mm"}


def path() -> Path:
    named = os.environ.get("MLX_LATTICE_TUNING")
    return Path(named) if named else user_cache_path("mlx-lattice") / "tuning.json"


@cache
def device() -> dict[str, str]:
    """Everything that a timing depends on, other than the problem."""
    names = sorted(entry.name for entry in files("mlx_lattice.metal").iterdir())
    text = "".join(source(name) for name in names if name.endswith((".metal", ".h")))
    return {
        "gpu": str(mx.device_info(mx.gpu)["device_name"]) if mx.metal.is_available() else "none",
        "system": f"{platform.system()} {platform.mac_ver()[0] or platform.release()}",
        "mlx": version("mlx"),
        "kernels": hashlib.sha256(text.encode()).hexdigest()[:16],
    }


def encode(chosen: Mapping[str, str]) -> bytes:
    record = {"format_version": FORMAT_VERSION, "device": device(), "winners": chosen}
    return json.dumps(record, indent=1, sort_keys=True).encode() + b"\n"


def _decode(data: bytes) -> dict[str, str]:
    record = json.loads(data)
    if record["format_version"] != FORMAT_VERSION:
        raise ValueError(f"it has format version {record['format_version']}")
    if changed := [key for key, value in device().items() if record["device"][key] != value]:
        raise ValueError(f"it is stale: it was made for another {' and '.join(changed)}")
    chosen: dict[str, str] = record["winners"]
    if unknown := set(chosen.values()) - _TUNABLE:
        raise ValueError(f"it names the unknown variant {unknown.pop()!r}")
    return chosen


@cache
def winners() -> dict[str, str]:
    """The stored variant for each problem. The file is read once in a process."""
    try:
        return _decode(path().read_bytes())
    except FileNotFoundError:
        return {}
    except (
        json.JSONDecodeError,
        UnicodeError,
        RecursionError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        cause = f"it is damaged ({error!r})"
    except (OSError, ValueError) as error:
        cause = str(error)
    advice = "Run `mlx-lattice tune` again, or delete it."
    warn(f"{path()} is ignored, because {cause}. {advice}")
    return {}
