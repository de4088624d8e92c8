"""What a model does with one input, layer by layer."""

import csv
import io
import math
import re
from dataclasses import dataclass
from typing import Any

from mlx import nn
from mlx.utils import tree_flatten

from ..core.records import Record, recording
from ..kernels import Identity
from ..nn.inspection import LayerNames, evaluating
from ..storage.files import PathLike, write_bytes
from .costs import cost_of


@dataclass(frozen=True)
class LayerSummary:
    """One op, which as a GEMM has ``pairs`` rows, from ``in_channels`` to ``out_channels``.

    Args:
        name: The layer's.
        op: The op's name.
        rows: Of its result.
        pairs: Of an input row and an output row that meet.
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        parameters: The numbers that it learns.
    """

    name: str
    op: str
    rows: int
    pairs: int
    in_channels: int
    out_channels: int
    parameters: int

    @property
    def flops(self) -> int:
        """Two for each multiply-add of a convolution or linear map; other ops count as 0."""
        return 2 * self.pairs * self.in_channels * self.out_channels


@dataclass(frozen=True)
class Summary:
    """The ops of one forward pass, in order. Printing it gives a table."""

    layers: tuple[LayerSummary, ...]

    @property
    def flops(self) -> int:
        """The floating-point operations of all layers, two for each multiply-add."""
        return sum(layer.flops for layer in self.layers)

    @property
    def parameters(self) -> int:
        """The learned numbers of all layers."""
        return sum(layer.parameters for layer in self.layers)

    def __repr__(self) -> str:
        rows = [["layer", "op", "rows", "pairs", "parameters", "FLOPs"]]
        rows += [
            [s.name, s.op, *(f"{n:,}" for n in (s.rows, s.pairs, s.parameters, s.flops))]
            for s in self.layers
        ]
        rows.append(["total", "", "", "", f"{self.parameters:,}", f"{self.flops:,}"])
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join(
            "  ".join(
                cell.ljust(w) if i < 2 else cell.rjust(w)
                for i, (cell, w) in enumerate(zip(row, widths))
            )
            for row in rows
        )

    def to_scale_sim(self, path: PathLike) -> None:
        """Write the multiplying layers as SCALE-Sim GEMMs: M pairs, N outputs, K inputs."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator=",\n")  # SCALE-Sim drops the last field of a line
        writer.writerow(["Layer", "M", "N", "K"])
        for layer in self.layers:
            if layer.flops:
                name = re.sub(r"\W+", "_", layer.name).strip("_")
                writer.writerow([name, layer.pairs, layer.out_channels, layer.in_channels])
        write_bytes(path, text.getvalue().encode())


def summary(model: nn.Module, *inputs: Any, scale_sim: PathLike | None = None) -> Summary:
    """Each layer's rows, pairs, parameters and FLOPs for ``model(*inputs)`` in evaluation mode.

    ``scale_sim`` names a CSV file for ``Summary.to_scale_sim``.

    Args:
        model: The network.
        inputs: Its arguments.
        scale_sim: The file to write, if any.
    """
    names, layers = LayerNames(model), []

    own = set(map(Identity, dict(tree_flatten(model.parameters())).values()))

    def note(record: Record) -> None:
        (rows, *rest), (parameters, pairs, inputs) = (
            record.result.array.shape or (1,),
            cost_of(record, own),
        )
        outputs = math.prod(rest)
        channels = outputs if inputs is None else inputs, outputs
        layers.append(
            LayerSummary(names.current(), record.name, rows, pairs, *channels, parameters)
        )

    with evaluating(model), names.followed(), recording(note):
        model(*inputs)
    found = Summary(tuple(layers))
    if scale_sim is not None:
        found.to_scale_sim(scale_sim)
    return found
