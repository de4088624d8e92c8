"""Counts the GPU dispatches that evaluating an MLX graph would take.

The count errs upwards: wherever MLX may need a second kernel or a copy, it is charged one.
"""

import io
import re
from collections import Counter, defaultdict
from functools import cache
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

# These share their input's buffer. The first leave it as contiguous as it was.
_ALIASES = {"StopGradient", "CustomTransforms", "Copy", "Squeeze", "ExpandDims", "Depends"}
_STRIDED = {"Transpose", "Broadcast", "Slice", "Split"}
_RESHAPES = {"Reshape", "Flatten", "Unflatten", "AsStrided", "Contiguous"}
# A long reduction takes two passes, a deep product is split along its depth, and a scatter or an
# update first copies what it changes.
_TWICE = {"Sum", "Max", "Min", "Prod", "And", "Or", "Matmul", "AddMM", "SliceUpdate", "Pad"}
_NEED_CONTIGUOUS = {"CustomKernel", "Softmax", "LogSumExp", *_RESHAPES}


def count_dispatches(outputs: Any) -> Counter[str]:
    """By primitive, for the unevaluated arrays of a tree."""
    dot = io.StringIO()
    mx.export_to_dot(dot, *dict(tree_flatten(outputs)).values())
    text = dot.getvalue()
    names = dict(re.findall(r'\{ (\d+) \[label ="([^"]+)"', text))
    makers = {array: node for node, array in re.findall(r'^(\d+) -> "(\w+)"', text, re.MULTILINE)}
    inputs = defaultdict(list)
    for array, node in re.findall(r'^"(\w+)" -> (\d+)', text, re.MULTILINE):
        inputs[node].append(array)

    @cache
    def strided(array: str) -> bool:
        name = names.get(node := makers.get(array, ""))
        if name == "CustomTransforms":  # its own results come last
            return strided(inputs[node][-1])
        return strided(inputs[node][0]) if name in _ALIASES else name in _STRIDED

    counts: Counter[str] = Counter()
    for node, name in names.items():
        if name in _NEED_CONTIGUOUS:
            counts["copy"] += sum(map(strided, inputs[node]))
        if name == "Concatenate":
            counts[name] += len(inputs[node])
        elif name not in _ALIASES | _STRIDED | _RESHAPES:
            counts[name] += 2 if name in _TWICE or name.startswith("Scatter") else 1
    return +counts
