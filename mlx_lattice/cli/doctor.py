"""``doctor``."""

import argparse
import json
import os
from itertools import groupby
from typing import Any

from ..validation import self_check


def _print(report: dict[str, Any]) -> None:
    print(", ".join(f"{name} {number}" for name, number in report["versions"].items()))
    for key in ("chip", "os", "platform", "device", "backend", "instruction_set", "threads"):
        print(f"{key.replace('_', ' ')}: {report[key]}")
    if report["device"] == "gpu":
        print("gpu:", ", ".join(f"{key} {value}" for key, value in report["device_info"].items()))
    if report["native_problem"]:
        print(f"the CPU kernels are not in use: {report['native_problem']}")
    print(
        f"\n{'error in value, gradient':28}"
        + "".join(f"{name:>19}" for name in report["tolerances"])
    )
    for op, checks in groupby(report["checks"], lambda check: check["op"]):
        cells = (
            ("error" if "failure" in c else f"{c['value_error']:.0e}, {c['gradient_error']:.0e}")
            + ("" if c["ok"] else " FAIL")
            for c in checks
        )
        print(f"{op:28}" + "".join(f"{cell:>19}" for cell in cells))
    for failure in dict.fromkeys(
        check["failure"] for check in report["checks"] if "failure" in check
    ):
        print(failure)
    if variants := report["variants"]:
        print(f"\n{sum(v['ok'] for v in variants)} of {len(variants)} Metal variants pass.")
    for kernel, cause in report["fallbacks"].items():
        print(f"the Metal kernel {kernel} fell back {cause}")
    print(
        "\nEvery op agrees with its dense counterpart."
        if report["ok"]
        else "\nFAILED. Please report `mlx-lattice doctor --json`."
    )


def doctor_command(arguments: argparse.Namespace) -> int:
    os.environ["MLX_ENABLE_TF32"] = "0"  # or an M5 would round what is to be held to float32
    report = self_check()
    if arguments.json:
        print(json.dumps(report, indent=1))
    else:
        _print(report)
    return 0 if report["ok"] else 1
