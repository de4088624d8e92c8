"""What each command does. The first line is its summary."""

DESCRIPTIONS = {
    "train": """Train a model on labelled scans.

        Writes the weights, a checkpoint, metrics.json and pictures into RUN. Ctrl-C saves a
        checkpoint.
    """,
    "demo": """Train on a generated scene, in under a minute.

        It also leaves two generated tiles in the folder scans, which the manual's examples use.
    """,
    "predict": """Label every point of a scan, or of every scan in a folder.

        Point order, the other fields and a LAS header with its CRS are kept, and so are classes
        that the model cannot give. A point without a finite position gets the run's ignore
        label, or 0. In a folder, finished files are skipped, a damaged one is reported at the
        end, and under mlx.launch the ranks share the work.
    """,
    "evaluate": """Score a model, or the files that it labelled, against true labels.

        --map merges the true and the predicted labels alike. With LAS's classes, the height
        error of the terrain is given too.
    """,
    "info": "Describe a scan, or each in a folder: its points, bounds, units, fields and classes.",
    "convert": """Write a scan, or each in a folder, in another format.

        What that format cannot hold is converted where that is exact, and otherwise refused.
        Between LAS, LAZ, binary PLY and .bin, a file of any size takes the same memory.
    """,
    "export": """Turn a run into a lattice artifact.

        The graph takes voxels and gives class scores. schema.json beside it says how to make
        the voxels.
    """,
    "inspect": "List an artifact's inputs, outputs, ops and weights.",
    "verify": "Check an artifact's graph, and its weights against the graph.",
    "run": """Run an artifact on plain tensors.

        A sparse output N is written as N.coords (physical), N.features and N.active.
    """,
    "doctor": """Check every op and its gradient on this machine's back end.

        The exit status is 1 on a mismatch, or if a Metal kernel fell back to the portable path.
    """,
    "bench": """Time a convolution and a U-Net on each back end, in about a minute.

        The table is in Markdown, ready to paste into a report.
    """,
    "tune": """Time the Metal convolution variants on this Mac, and keep the fastest.

        Later runs use them. Each variant adds in its own order, so results then differ in
        rounding from those of an untuned machine.
    """,
}

ENVIRONMENT = {
    "MLX_LATTICE_BACKEND": "metal, native or portable; default: by MLX's device",
    "MLX_LATTICE_THREADS": "the CPU threads; default: one for each performance core",
    "MLX_LATTICE_CONVENTION": "lattice, for calls that would be refused for naming no convention",
    "MLX_LATTICE_TUNING": "the file that tune writes and later programs read",
    "MLX_LATTICE_MAX_GRAPH_TOKENS": "raises the limit on the size of an artifact's graph",
}
