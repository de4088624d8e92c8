"""A wave of spikes crosses the voxel graph of a cloud, one compiled step at a time."""

import mlx.core as mx
import numpy as np

from mlx_lattice import ops
from mlx_lattice.events import CSR, BinaryArray
from mlx_lattice.training import synthetic_town

cloud = synthetic_town(size=48)
voxels = ops.voxelize(cloud.xyz, cloud.xyz, voxel_size=0.5)  # each voxel keeps its mean position
synapses = CSR.from_relation(ops.submanifold_kernel_relation(voxels), 0.45)
print(synapses)


@mx.compile
def step(potential: mx.array, spikes: mx.array) -> tuple[mx.array, mx.array]:
    """Leaky integrate-and-fire. A neuron that fires falls far below rest."""
    potential = 0.9 * potential + synapses @ BinaryArray(spikes)
    fired = potential > 1
    return mx.where(fired, -50, potential), fired


x = np.array(voxels.values[:, 0])
potential, spikes = mx.zeros(voxels.capacity), mx.array(x < 1)  # type: ignore[arg-type]
fronts = []
for tick in range(80):
    potential, spikes = step(potential, spikes)
    active = np.array(spikes)
    if tick % 20 == 19:
        fronts.append(x[active].max())
        print(f"tick {tick + 1}: {active.mean():.1%} fire, and the front is at {fronts[-1]:.0f} m")
assert fronts == sorted(fronts) and fronts[-1] > 20
