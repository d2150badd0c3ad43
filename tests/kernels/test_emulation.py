"""The kernels' tests on the CPU find the faults that a GPU's sanitizers look for."""

import shutil
import subprocess
import sys

import pytest

from tests.data import REPOSITORY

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
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("frame.cu", "", ""),
        ("frame.cu", "total += weight;\n      }\n      __syncthreads();", "total += weight; }"),
        ("frame.cu", "min(word + 2, last)", "word + 2"),
        ("frame.cu", "+ 4 * capacity(threads)", "+ 3 * capacity(threads)"),
        ("decode.cu", "__syncthreads();\n    kept = s.kept;", "kept = s.kept;"),
        ("decode.cu", "cudaMemsetAsync(workspace, 0, parts.keys, stream)", "cudaSuccess"),
    ],
    ids=["right", "barrier", "over-read", "shared memory", "barrier in NMS", "stale workspace"],
)
def test_a_planted_fault_is_found(tmp_path, file, right, wrong):
    source = shutil.copytree(REPOSITORY / "plugins", tmp_path / "plugins") / "kernels" / file
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    command = [sys.executable, "-c", CHECK, tmp_path]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert "compiled" in done.stdout and (done.returncode == 0) == (right == wrong), done.stderr
