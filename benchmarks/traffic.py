"""The L2 bytes of each deformable row's best plan: python -m benchmarks.traffic RESULTS.json

A large L2 hides what a Jetson would fetch from memory, so ncu's count of L2 bytes is the estimate.
"""

from __future__ import annotations

import csv
import json
import subprocess
import sys
from pathlib import Path

from trt_deform.library import native
from trt_deform.system import driver

from .gpu import GpuNode
from .results import WorkloadRow
from .workloads import WORKLOADS


def launch(rows: list[WorkloadRow]) -> None:
    library = native.load_library(tensorrt=False)
    with driver.primary_context(0):
        for row in rows:
            node = GpuNode(library, WORKLOADS[row["workload"]]("float16"))
            node.run(next(plan for plan in node.plans() if plan.variant == row["best_variant"]))


def main(results: str, child: str = "") -> None:
    rows = [row for row in json.loads(Path(results).read_text()) if row["workload"] in WORKLOADS]
    if child:
        return launch(rows)
    command = ["ncu", "--clock-control", "none", "--metrics", "lts__t_bytes.sum", "--csv"]
    command += [
        "--print-units",
        "base",
        sys.executable,
        "-m",
        "benchmarks.traffic",
        results,
        "child",
    ]
    lines = subprocess.check_output(command, text=True).splitlines()
    totals: list[float] = []
    for kernel in csv.DictReader(line for line in lines if line.startswith('"')):
        if "reduce" not in kernel["Kernel Name"]:  # that one ends the row before it
            totals.append(0)
        totals[-1] += float(kernel["Metric Value"].replace(",", ""))
    for row, total in zip(rows, totals):
        tensors = row["bytes"] / 1e6
        print(f"{row['workload']:22}L2 {total / 1e6:7.1f} MB, tensors {tensors:6.1f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
