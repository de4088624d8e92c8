"""A program written against a release keeps working. Never regenerate the files beside it."""

import importlib
import json
import pickle
from pathlib import Path

import mlx.core as mx
import pytest

from support import surface

HERE = Path(__file__).parent
RELEASE = json.loads((HERE / "0.1.0.json").read_text())
NEW_DEFAULTS = {"views": "4"}
"""Each has its step in the changelog."""


def assert_takes_the_same_calls(now, then):
    if then is None:
        return
    current = {name: (i, kind, default) for i, (name, kind, default) in enumerate(now)}
    for i, (name, kind, default) in enumerate(then):
        if kind.startswith("VAR_"):
            assert kind in {kind for _, kind, _ in now}
            current = {key: value for key, value in current.items() if value[1] != kind}
            continue
        position, new_kind, new_default = current.pop(name)
        assert new_kind in (kind, "POSITIONAL_OR_KEYWORD"), name
        assert kind == "KEYWORD_ONLY" or position == i, name
        default = NEW_DEFAULTS.get(name, default)
        assert default is None or new_default in (default, "None"), name  # None: not given
    assert all(default or kind.startswith("VAR_") for _, kind, default in current.values())


@pytest.mark.parametrize("entry", RELEASE["exported"], ids=lambda entry: entry["paths"][0])
def test_an_exported_name(entry):
    value, *others = (
        getattr(importlib.import_module(module), name)
        for module, name in (path.split(":") for path in entry["paths"])
    )
    assert all(other is value for other in others)
    now = surface.described(value)
    assert_takes_the_same_calls(now["signature"], entry["signature"])
    assert set(entry.get("bases", ())) <= set(now.get("bases", ()))
    for name, then in entry.get("members", {}).items():
        assert_takes_the_same_calls(now["members"][name], then)


@pytest.mark.parametrize(("command", "flags"), RELEASE["commands"], ids=lambda item: str(item)[:30])
def test_a_command_line(command, flags):
    now = surface.commands()[command]
    for flag, (count, default, required, choices) in flags.items():
        assert now[flag][:2] == [count, NEW_DEFAULTS.get(flag.lstrip("-"), default)], flag
        assert required or not now[flag][2], flag
        assert set(choices) <= set(now[flag][3]), flag
    assert not any(facts[2] for flag, facts in now.items() if flag not in flags)


def test_pickled_tensors():
    padded, far = pickle.loads((HERE / "tensors.pickle").read_bytes())
    assert (padded.coords.tolist()[2:], padded.feats.tolist()) == (
        [[1, 2, 0, 0], [7, 7, 7, 7]],
        [[0], [1], [2], [3]],
    )
    assert (padded.stride, padded.batch_counts, padded.dtype) == ((1, 2, 1), (1, 2), mx.float16)
    assert (far.coords.tolist(), far.feats.tolist(), far.batch_counts) == (
        [[0, 2**40, 0, 0]],
        [[5, 6]],
        (1, 0),
    )
