"""`make test-torch` runs these. The real spconv, where it is installed, keeps its own name."""

import pytest
import torch

import mlx_lattice.torch

mlx_lattice.torch.install()
torch.set_num_threads(1)  # spconv is wrong on two


@pytest.fixture(autouse=True)
def _seeded_torch():
    torch.manual_seed(0)
