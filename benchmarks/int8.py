"""The INT8 kernels against the FP16 ones, on the first six rows: python -m benchmarks.int8"""

from __future__ import annotations

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

from trt_deform.library import native
from trt_deform.system import driver

from .gpu import GpuNode, new_stream
from .green import enter_green_context
from .orin import LIMITS
from .workloads import WORKLOADS, Workload, in_int8


def fastest(node: GpuNode, stream: int, orin: bool) -> tuple[float, str]:
    """Afterwards the node holds that plan's result."""
    plan = min(node.plans(orin), key=lambda plan: node.time(stream, plan, orin))
    return node.time(stream, plan, orin), f"{plan.kernel}, {plan.block_size} threads"


def both_types(name: str) -> tuple[Workload, Workload]:
    return (case := WORKLOADS[name]("float16")), in_int8(case)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sms", type=int, default=LIMITS.sm_count, help="0 for the whole GPU")
    parser.add_argument("--orin", action="store_true", help="with Orin's L1 and plans")
    options = parser.parse_args()
    names, library, ratios = list(WORKLOADS)[:6], native.load_library(tensorrt=False), []
    with ThreadPoolExecutor() as pool:
        rows = list(pool.map(both_types, names))
        firsts = list(pool.map(lambda row: row[1].image(0).expected(), rows))
    with driver.primary_context(0):
        if options.sms:
            enter_green_context(options.sms)
        stream = new_stream()
        for name, cases, first in zip(names, rows, firsts):
            nodes = [GpuNode(library, case) for case in cases]
            (half, _), (int8, plan) = (fastest(node, stream, options.orin) for node in nodes)
            if (error := abs(nodes[1].read()[:1] - first).max()) > 1:
                raise SystemExit(f"{name}: the timed output is off by {error:g}.")
            ratios.append(half / int8)
            print(f"{name:18} FP16 {half:7.1f} us  INT8 {int8:7.1f} us  {ratios[-1]:.2f}x  {plan}")
    print(f"The convolution's geometric mean: {statistics.geometric_mean(ratios[:5]):.2f}x")


if __name__ == "__main__":
    main()
