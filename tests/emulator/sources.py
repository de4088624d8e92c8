"""The text that MLX would hand to Metal for some variants, with nothing run."""

from unittest.mock import patch

import mlx.core as mx

from mlx_lattice.kernels import runner
from mlx_lattice.kernels.backends.metal import launch
from mlx_lattice.kernels.backends.metal.probes import probes

from . import REAL_KERNEL, _generated


def generated_sources(variants):
    """Each program's source by its name."""
    sources = {}

    def recorder(*arguments, **definition):
        kernel = REAL_KERNEL(*arguments, **definition)

        def run(*, inputs, init_value=None, stream=None, **options):
            name, sources[name], _ = _generated(kernel, inputs, options)
            return list(map(mx.zeros, options["output_shapes"], options["output_dtypes"]))

        return run

    launch.compiled.cache_clear()
    try:
        with patch.object(mx.fast, "metal_kernel", recorder):
            for variant in variants:
                for operands in probes(variant):
                    runner(variant)(*operands)
    finally:
        launch.compiled.cache_clear()
    return sources
