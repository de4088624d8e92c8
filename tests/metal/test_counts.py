"""The counted figures of `make bench-metal` may not get worse. Tighten a bound that improves."""

import mlx.core as mx
import pytest

from benchmarks import metal
from benchmarks.cases import Scan
from benchmarks.dispatches import count_dispatches

from support import SHARED, needs_shared
from support.metal import needs_clang, on_linux

pytestmark = [pytest.mark.metal, on_linux, needs_clang]


@needs_shared
@pytest.mark.parametrize(
    ("scan", "dispatches", "share"),
    [
        ("ign_town.laz@0.5", 415, 0.737),
        pytest.param("indoor_office_rgbd.pcd@0.02", 415, 0.779, marks=pytest.mark.stress),
    ],
)
def test_a_training_step(scan, dispatches, share):
    figures = metal.counted(Scan.read(str(SHARED / "data/scans" / scan)))
    assert figures["dispatches_per_step"] <= dispatches
    assert figures["useful_share"] >= share


def test_the_traffic_of_a_wide_layer():
    figures = metal.against_steel()
    assert figures["device_bytes_over_steel"] <= 1.041
    assert figures["threadgroup_bytes_over_steel"] <= 1


def test_dispatches_are_counted_from_the_graph():
    a = mx.array([[1.0, 2], [3, 4]])
    joined = mx.concatenate([(a + a).T.reshape(-1), mx.stop_gradient(a).reshape(-1), a.sum(0)])
    assert count_dispatches([joined]) == {"Add": 1, "copy": 1, "Sum": 2, "Concatenate": 3}
