"""The kernels' tests on the CPU find the faults that a GPU's sanitizers look for."""

import pytest

from .planted import passes

CHECK = """
import sys
from functools import partial
from pathlib import Path
from tests.kernels import detector_cases, emulation, test_decode, test_frame

library = emulation.compile_library(Path(sys.argv[1]), Path(sys.argv[1], "plugins"))
print("compiled", flush=True)
for name in ("odd rows", "skipped pixels", "bgr up to the last word"):
    case = detector_cases.FRAMES[name]()
    node = emulation.EmulatedNode(library, case)
    test_frame.check(node, case, node.plans())
case = detector_cases.DECODINGS["a crowd"]()
test_decode.check(emulation.EmulatedNode(library, case), case)
test_decode.test_a_launch_needs_no_clean_workspace(partial(emulation.EmulatedNode, library))
"""


@pytest.mark.slow
def test_the_nanos_products_are_right(tmp_path):
    """It alone lacks dp2a, so no GPU that runs these tests takes that code."""
    assert passes(CHECK, tmp_path, "kernels/frame.cu", "#if TD_ARCH >= 61", "#if 0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("frame.cu", "results, sums);\n      __syncthreads();", "results, sums);"),
        ("frame.cu", "min(word + 2, last)", "word + 2"),
        ("frame.cu", "+ 4 * capacity(threads)", "+ 3 * capacity(threads)"),
        ("decode.cu", "+ 1;\n    __syncthreads();", "+ 1;"),
        ("decode.cu", "cudaMemsetAsync(workspace, 0, parts.keys, stream)", "cudaSuccess"),
    ],
    ids=["barrier", "over-read", "shared memory", "barrier in NMS", "stale workspace"],
)
def test_a_planted_fault_is_found(tmp_path, file, right, wrong):
    assert not passes(CHECK, tmp_path, f"kernels/{file}", right, wrong)
