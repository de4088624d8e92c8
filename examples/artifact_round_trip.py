"""Export a quantized U-Net as a lattice artifact, load it, and run it on another cloud."""

import tempfile

import mlx.core as mx
import mlx.nn
import numpy as np

from mlx_lattice import SparseTensor, ops
from mlx_lattice.artifact import export_lattice_artifact, load_lattice_program
from mlx_lattice.models import MinkUNet


def cloud(seed: int) -> SparseTensor:
    rng = np.random.default_rng(seed)
    return ops.voxelize(rng.normal(size=(5000, 3)), rng.normal(size=(5000, 4)), voxel_size=0.2)


model = MinkUNet(in_channels=4, out_channels=10)
model.eval()
mlx.nn.quantize(model, bits=8)

with tempfile.TemporaryDirectory() as folder:
    export_lattice_artifact(model, cloud(0), folder)
    program = load_lattice_program(folder)

error = float(mx.abs(program(cloud(1)).values - model(cloud(1)).values).max())
print(f"{len(program.plan.ops)} ops; the largest difference from the model is {error:.1e}")
assert error < 1e-5
