"""The model that comes with the package."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest

from mlx_lattice import training


def test_it_is_under_two_megabytes():
    folder = files("mlx_lattice") / "pretrained/airborne"
    assert sum(len(path.read_bytes()) for path in folder.iterdir()) < 2_000_000


@pytest.mark.filterwarnings("ignore:.*(intensity|return)")
@pytest.mark.parametrize("density", [2, 12])
def test_it_labels_a_scene_unlike_its_own_from_positions_alone(density):
    town, labeller = (
        training.synthetic_town(60, density),
        training.Labeller.open("builtin:airborne"),
    )
    labels = training.predict(labeller.model, labeller.schema, replace(town, fields={}), views=1)
    for code in (2, 5, 6):
        assert (labels[town["classification"] == code] == code).mean() > 0.95
    # It takes most lone shrubs for "the rest", as its card says, but not for ground or buildings.
    assert np.isin(labels[town["classification"] == 4], [1, 3, 4, 5]).mean() > 0.95


@pytest.mark.filterwarnings("ignore:.*(intensity|return)")
@pytest.mark.parametrize("scale", [0.01, 100])
def test_it_refuses_a_scan_at_another_scale_until_its_units_are_named(scale):
    town, labeller = training.synthetic_town(30, 2), training.Labeller.open("builtin:airborne")
    with pytest.raises(ValueError, match="check its units"):
        training.network_input(labeller.schema, replace(town, xyz=town.xyz * scale))
    with pytest.warns(UserWarning, match="do not suit"):
        training.network_input(labeller.schema, replace(town, xyz=town.xyz * scale), units="m")
