"""Every plan of a sample of cases under compute-sanitizer."""

import shutil
import subprocess
import sys

import pytest

from benchmarks.gpu import Node
from trt_deform import abi, driver, nodes

from . import cases

NAMES = [name for name in cases.FIELD if "wild" in name or "map of" in name]
SEEDS = range(6)


def launch_everything(library_path, op):
    library, launches = abi.Library(library_path), 0
    with driver.primary_context(0), pytest.MonkeyPatch.context() as patch:
        for dtype in ("float32", "float16"):
            random = [cases.RANDOM[op](dtype, seed).image(0) for seed in SEEDS]
            field = [cases.FIELD[name](dtype) for name in NAMES]
            for i, case in enumerate(random + [c for c in field if c.op == random[0].op]):
                older = case.op == nodes.CONV and dtype == "float16"
                for path in ("", "simt", "wmma") if older else ("",):
                    patch.setenv("TRT_DEFORM_FORCE_PATH", path)
                    node = Node(library, case, hwc8=i % 3 > 0)
                    for plan in node.plans():
                        node.enqueue(plan)
                        launches += 1
                    node.read()
    print(launches, "launches")


@pytest.mark.gpu
@pytest.mark.parametrize("op", cases.RANDOM)
@pytest.mark.parametrize("tool", ["racecheck", "memcheck"])
def test_sanitizer_finds_nothing(library, tool, op, record_property):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1"]
    command += [sys.executable, "-m", __name__, library.path, op]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout[:4000]
    assert " launches" in result.stdout
    assert "SUMMARY: 0 errors" in result.stdout or "(0 errors, 0 warnings)" in result.stdout
    record_property(f"{tool} of {op}", " ".join(result.stdout.split()[-14:]))


if __name__ == "__main__":
    launch_everything(*sys.argv[1:])
