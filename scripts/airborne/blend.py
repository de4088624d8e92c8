"""Averages a run's weights with those that it started from, and makes it wary of the ground."""

import argparse
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_map

from mlx_lattice import training

from .built import GROUND

_EARLIER_SHARE = 0.25
_CAUTION = 1.5  # off the ground's logit: a false point spoils a terrain, and a missed one hardly


def _blended(earlier: mx.array, later: mx.array) -> mx.array:
    return (later + _EARLIER_SHARE * (earlier.astype(mx.float32) - later)).astype(later.dtype)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("earlier", "later", "out"):
        parser.add_argument(name, type=Path, help="a run folder")
    given = parser.parse_args()
    earlier, later = (training.Run.open(folder) for folder in (given.earlier, given.later))
    model, run = later.model(), replace(later, folder=given.out)
    model.update(tree_map(_blended, earlier.model().parameters(), model.parameters()))
    model.head.bias -= mx.where(mx.array(run.schema.classes) == GROUND, _CAUTION, 0)
    model.set_dtype(mx.float16)
    run.save()
    run.save_weights(model)
