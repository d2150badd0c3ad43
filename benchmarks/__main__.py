"""Times every row in FP16, and the deformable ones in FP32 too, with the installed peers."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from trt_deform import Error, InputError, VerificationError
from trt_deform.files import write_bytes
from trt_deform.library import abi, native
from trt_deform.operators import nodes
from trt_deform.system import driver

from .gpu import TOLERANCE, GpuNode, new_stream, worst_error
from .green import enter_green_context
from .orin import LIMITS
from .results import Measurement, PeerTime, WorkloadRow
from .rows import ROWS, expected, prepare
from .workloads import Workload

BYTES_PER_MICROSECOND = 4.3e6  # an H200's memory, for the floor of rows that have no dense twin
PEERS = ["benchmarks.tensorrt_peers", "benchmarks.torch_peers", "benchmarks.cvcuda_peers"]


def write_lowered(case: Workload, path: Path) -> None:
    """The attention node as standard ONNX, if the exporter's packages are installed."""
    try:
        from onnx import helper, numpy_helper

        from trt_deform_export.graph.ir.storage import save_model
        from trt_deform_export.graph.pipeline import lower_model
    except ImportError as error:
        print(f"No GridSample peer: {error}", file=sys.stderr)
        return
    value, shapes, locations, weights = case.inputs
    arrays = {"value": value, "locations": locations, "weights": weights, "y": value}
    *inputs, output = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    )
    output.type.tensor_type.ClearField("shape")
    names = ["value", "shapes", "locations", "weights"]
    node = helper.make_node(case.op, names, ["y"], domain=nodes.DOMAIN, **case.attributes)
    constants = [numpy_helper.from_array(shapes, "shapes")]
    model = helper.make_model(
        helper.make_graph([node], "attention", inputs, [output], constants),
        opset_imports=[helper.make_opsetid("", 16), helper.make_opsetid(nodes.DOMAIN, 1)],
        ir_version=8,
    )
    save_model(lower_model(model), path)


def time_ours(
    library: abi.Library, case: Workload, folder: Path, stream: int, orin: bool
) -> Measurement:
    node = GpuNode(library, case)
    plans = node.plans(orin)
    times = [node.time(stream, plan, orin) for plan in plans]
    best = plans[int(np.argmin(times))]
    if not orin:  # the tuner would time with this GPU's own L1
        node.tune()
    microseconds = node.time(stream, best if orin else None, orin)
    outputs = node.read_all()
    error = worst_error(outputs, expected(folder))
    if not error <= TOLERANCE[outputs[0].dtype.name]:
        raise VerificationError(f"{folder.name}: the timed output has the error {error:.2g}.")
    moved = sum(x.nbytes for x in (*case.inputs, *outputs))
    return {
        "us": microseconds,
        "error": error,
        "default_us": times[0],
        "best_fixed_us": min(times),
        "best_fixed": f"{best.kernel}, {best.block_size} threads",
        "best_variant": best.variant,
        "plans": {plan.variant: us for plan, us in zip(plans, times)},
        "bytes": moved,
        "workspace_bytes": node.workspace.size,
        "floor_us": moved / BYTES_PER_MICROSECOND,
        "peers": {},
        "peer_errors": {},
    }


def time_peers(python: str, module: str, folders: list[Path], limit: float) -> Iterator[PeerTime]:
    command = [python, "-m", "benchmarks.peer", module, *map(str, folders)]
    try:
        printed = subprocess.run(command, stdout=subprocess.PIPE, timeout=limit).stdout
    except subprocess.TimeoutExpired as stopped:
        print(f"{module} was stopped after {limit:g} s.", file=sys.stderr)
        printed = stopped.stdout or b""
    return (json.loads(line) for line in printed.splitlines() if line.startswith(b'{"row"'))


def measure(options: argparse.Namespace, scratch: Path) -> list[WorkloadRow]:
    driver.require_gpu()
    library = native.load_library(tensorrt=False)
    names = [name for name in ROWS if any(part in name for part in options.rows)]
    folders = [scratch / f"{name}.{dtype}" for name in names for dtype in ROWS[name]]
    with ThreadPoolExecutor(6) as pool:
        cases = list(pool.map(prepare, folders))
    with driver.primary_context(0):
        sms = enter_green_context(options.sms) if options.sms else driver.device(0).sm_count
        stream = new_stream()
        rows = {
            f.name: time_ours(library, c, f, stream, options.orin) for f, c in zip(folders, cases)
        }

    modules = [] if options.no_peers or options.sms else PEERS
    for case, folder in zip(cases, folders):
        if modules and case.op == nodes.ATTN:
            write_lowered(case, folder / "lowered.onnx")
    for module in modules + options.peers:
        python = options.tensorrt_python if "tensorrt" in module else sys.executable
        for peer in time_peers(python, module, folders, options.timeout):
            row = rows[peer["row"]]
            if "error" in peer:
                row["peers"][peer["peer"]] = peer["us"]
                row["peer_errors"][peer["peer"]] = peer["error"]
            else:
                row["floor_us"] = peer["us"]
    gpu = f"{driver.device(0).name}, {sms} SMs" + ", Orin's L1" * options.orin
    return [
        {
            "workload": name,
            **rows[f"{name}.float16"],
            "gpu": gpu,
            "fp32": rows.get(f"{name}.float32"),
        }
        for name in names
    ]


def show(name: str, row: Measurement) -> None:
    peers = sorted(row["peers"].items(), key=lambda peer: peer[1])
    ratio = f"{peers[0][1] / row['us']:4.1f}x " if peers else ""
    print(
        f"{name:26}{row['us']:8.1f} us  error {row['error']:.1e}  default {row['default_us']:.1f}"
        f"  best {row['best_fixed_us']:.1f}  {row['bytes'] / row['us'] / 1000:.0f} GB/s  {ratio}"
        + ", ".join(f"{peer} {us:.1f}" for peer, us in peers)
    )


def check_report_path(path: Path) -> None:
    if path.exists() and not re.match(rb'(\[\s*(\]|\{\s*"workload")|$)', path.read_bytes()):
        raise InputError(f"{path} is not a report of these benchmarks.", "Name another file.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", default=[""], help="parts of workloads' names (default: all)")
    add("--json", metavar="FILE", help="write the results there")
    add("--no-peers", action="store_true", help="leave out the built-in peers")
    add("--sms", type=int, help="use only this many SMs, and time no peers")
    add("--orin", action="store_true", help="use 8 SMs with Orin's L1 and plans, and time no peers")
    add("--peers", action="append", default=[], metavar="MODULE", help="see benchmarks/peer.py")
    add("--tensorrt-python", default=sys.executable, help="the Python that has TensorRT")
    add("--timeout", type=float, default=600, help="seconds for each module of peers")
    options = parser.parse_args(arguments)
    options.sms = LIMITS.sm_count if options.orin else options.sms
    try:
        if options.json:
            check_report_path(Path(options.json))
        with tempfile.TemporaryDirectory() as scratch:
            results = measure(options, Path(scratch))
        if options.json:
            write_bytes(options.json, json.dumps(results, indent=1).encode())
    except Error as error:
        sys.exit(str(error))
    for row in results:
        show(row["workload"], row)
        if row["fp32"]:
            show("  FP32", row["fp32"])


if __name__ == "__main__":
    main()
