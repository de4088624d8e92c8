"""What the tests of the PyTorch front end share."""

import copy
from types import SimpleNamespace

import numpy as np
import torch

from mlx_lattice.torch.spconv import constants, conv, modules, pool, tensor, voxels

ours = SimpleNamespace(
    **{k: v for m in (conv, constants, modules, pool, tensor, voxels) for k, v in vars(m).items()}
)


def cells(rng, count, shape, batches=2):
    """Distinct int32 indices, with each batch's rows together."""
    chosen = np.sort(rng.permutation(batches * np.prod(shape))[:count])
    rows = np.column_stack(np.unravel_index(chosen, (batches, *shape)))
    rows = rng.permutation(rows)
    return torch.tensor(rows[np.argsort(rows[:, 0], kind="stable")], dtype=torch.int32)


def in_order(indices, features):
    order = np.lexsort(indices.numpy().T[::-1])
    return indices[order], features[order]


def assert_same(got, want, tolerance=2e-5):
    scale = max(float(want.detach().abs().max()), 1) if want.numel() else 1
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance * scale)


def assert_same_with_gradients(function, oracle, *tensors):
    results = []
    for each in (function, oracle):
        own = [copy.deepcopy(t.detach()).requires_grad_() for t in tensors]
        y = each(*own)
        weights = torch.linspace(-1, 2, y.numel()).sin().view(y.shape)
        results.append([y, *torch.autograd.grad((y * weights).sum(), own)])
    for got, want in zip(*results):
        assert_same(got, want)
