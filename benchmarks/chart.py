"""Draws the speed-ups over spconv from the JSON of ``make bench``: chart.py IN.json OUT.png."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

RATIO = "x spconv, one thread each"

record = json.loads(Path(sys.argv[1]).read_text())
means = {name: row[RATIO] for name, row in record["geometric_means"].items() if RATIO in row}
figure = Figure((7.5, 3.6), dpi=110, layout="constrained")
axes = figure.subplots()
axes.barh(list(means), list(means.values()), color="#a9c6e8", label="geometric mean")
for i, name in enumerate(means):
    ratios = [row["ratios"][RATIO] for row in record["results"][name].values()]
    axes.scatter(ratios, [i] * len(ratios), s=12, color="#1f5a96", label=None if i else "one scan")
axes.axvline(1, color="black", linewidth=0.8)
axes.invert_yaxis()
axes.set_xlabel("times as fast as spconv on the CPU (one thread each)")
figure.legend(loc="outside upper right", ncols=2, frameon=False)
figure.savefig(sys.argv[2])
