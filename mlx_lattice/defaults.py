"""The defaults and the choices of training and prediction. The command's help reads them too."""

from typing import Any

SETTINGS: dict[str, Any] = {
    "val": (),
    "holdout": 0.0,
    "widths": (16, 32, 32, 48, 48),
    "depth": 1,
    "steps": 1100,
    "crops": 4,
    "crop_voxels": 4500,
    "learning_rate": 4e-3,
    "dtype": "float32",
    "sync_batch_norm": False,
    "seed": 0,
    "model": "MinkUNet",
    "model_config": "{}",
    "class_map": (),
    "class_names": (),
}
"""Of ``training.Settings``. Any other setting is chosen from the scans."""

CHECKPOINT_EVERY = 50  # steps
VIEWS = 4
MEMORY = 1.25  # GB

DTYPES = ("float32", "float16", "bfloat16")
PRESETS = ("airborne", "indoor", "driving")
READING = ("columns", "delimiter", "decimal", "encoding")
"""The keywords of ``io.read_points``."""
