"""The text that MLX would hand to Metal for some variants, with nothing run."""

from unittest.mock import patch

import mlx.core as mx

from mlx_lattice.kernels import runner
from mlx_lattice.kernels.backends.metal import launch
from mlx_lattice.kernels.backends.metal.probes import probes

from . import launching


def generated_sources(variants):
    """Each program's source by its name."""
    sources = {}

    def record(each):
        sources[each.name] = each.text
        return [mx.zeros(*output) for output in each.outputs.values()]

    launch.compiled.cache_clear()
    try:
        with patch.object(mx.fast, "metal_kernel", launching(record)):
            for variant in variants:
                for operands in probes(variant):
                    runner(variant)(*operands)
    finally:
        launch.compiled.cache_clear()
    return sources
