"""What a model does with one input, layer by layer."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn

from ..core.observe import observing
from ..core.quantized import weight_by_tap
from ..core.relation import link_down, link_up
from ..core.tensor import SparseTensor
from ..io.storage import PathLike, write_bytes
from ..nn.inspection import LayerNames, evaluating
from ..ops.conv import kernel_spec

_PARAMETERS = ("weight", "bias", "scale")


@dataclass(frozen=True)
class LayerSummary:
    """One op, which as a GEMM has ``pairs`` rows, from ``in_channels`` to ``out_channels``."""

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
        return sum(layer.flops for layer in self.layers)

    @property
    def parameters(self) -> int:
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


def _pairs(op: str, a: dict[str, Any], result: SparseTensor) -> int:
    spec = kernel_spec(
        a["weight"], a["kernel_size"], a.get("stride", 1), a.get("padding", 0), a.get("dilation", 1)
    )
    source, out = a["x"]._sites, result._sites
    link = (
        link_up(source, spec, out)
        if "transpose" in op
        else link_down(source, spec, out, a.get("convention", "lattice"))
    )
    return link.table.pair_count()


def summary(model: nn.Module, *inputs: Any, scale_sim: PathLike | None = None) -> Summary:
    """Each layer's rows, pairs, parameters and FLOPs for ``model(*inputs)`` in evaluation mode.

    ``scale_sim`` names a CSV file for ``Summary.to_scale_sim``.
    """
    names, layers = LayerNames(model), []

    def record(op: str, a: dict[str, Any], result: Any) -> None:
        rows = result._sites.count if isinstance(result, SparseTensor) else result.shape[0]
        sizes = {key: a[key].size for key in _PARAMETERS if isinstance(a.get(key), mx.array)}
        pairs, channels = 0, result.shape[1]
        if "conv" in op or op.startswith("linear"):
            kernel = weight_by_tap(a["weight"])
            pairs, channels = _pairs(op, a, result) if "conv" in op else rows, kernel.shape[2]
            sizes["weight"] = kernel.size
        shown = a["kind"] if op.endswith("activation") else op
        layers.append(
            LayerSummary(
                names.current(), shown, rows, pairs, channels, result.shape[1], sum(sizes.values())
            )
        )

    with evaluating(model), observing(record):
        model(*inputs)
    found = Summary(tuple(layers))
    if scale_sim is not None:
        found.to_scale_sim(scale_sim)
    return found
