"""The chain's kernel against the reference, on a GPU and on the CPU."""

from functools import partial

import numpy as np
import pytest

from benchmarks import chain_workloads
from benchmarks.gpu import TOLERANCE, GpuNode, relative_error
from tests.marks import slow

from . import emulation
from .chain_cases import CHAINS, random_chain, sines
from .planted import passes

each_type = pytest.mark.parametrize("dtype", ["float32", "float16"])
#: Each value of TRT_DEFORM_FORCE_PATH, and the kernel that it gives FP16.
PATHS = {"": "mma", "wmma": "mma884", "simt": "simt"}


@pytest.fixture(scope="module")
def emulated_chain(tmp_path_factory):
    return emulation.compile_library(tmp_path_factory.mktemp("chain"), operators=["chain"])


@pytest.fixture(params=[slow("emulated"), pytest.param("gpu", marks=pytest.mark.gpu)])
def node_of(request):
    if request.param == "gpu":
        return partial(GpuNode, request.getfixturevalue("gpu"))
    return partial(emulation.AlignedNode, request.getfixturevalue("emulated_chain"))


def check(node, case, plans=None):
    """Every plan on a GPU. On the CPU each kernel, block size and number of chunks once."""
    expected, tolerance = case.expected_all(), TOLERANCE[case.inputs[0].dtype.name]
    seen = set()
    for plan in plans or node.plans():
        traits = {("kernel", plan.variant % 100), plan.block_size, ("split", plan.variant // 1000)}
        if isinstance(node, emulation.AlignedNode) and traits <= seen:
            continue
        seen |= traits
        node.run(plan)
        errors = list(map(relative_error, node.read_all(), expected))
        assert np.max(errors) <= tolerance, (plan.kernel, plan.block_size, errors)


@each_type
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("path", PATHS)
def test_hard_chains(node_of, path, name, dtype, monkeypatch):
    monkeypatch.setenv("TRT_DEFORM_FORCE_PATH", path)
    case = CHAINS[name](dtype)
    node = node_of(case)
    if dtype == "float16" and name != "widest":
        assert {plan.kernel.split()[0] for plan in node.plans()} == {PATHS[path]}
    check(node, case)


@each_type
@pytest.mark.parametrize("seed", range(24))
def test_random_chains(node_of, seed, dtype, monkeypatch):
    monkeypatch.setenv("TRT_DEFORM_FORCE_PATH", ["", "", "wmma", "simt"][seed % 4])
    case = random_chain(dtype, seed)
    check(node_of(case), case)


@pytest.mark.parametrize("name", ["decoder", "wide in a row"])
@each_type
def test_hidden_layers_in_chunks(node_of, name, dtype, monkeypatch):
    """With many blocks for each SM, chunks are on offer because more blocks then fit."""
    monkeypatch.setenv("TRT_DEFORM_SM_COUNT", "1")
    case = {
        "decoder": partial(chain_workloads.decoder, (1, 90), width=32, hidden=1024),
        "wide in a row": partial(CHAINS["wide in a row"], rows=70),
    }[name](dtype)
    node = node_of(case)
    plans = [plan for plan in node.plans() if "split" in plan.kernel]
    assert plans
    check(node, case, plans)


@pytest.mark.parametrize("path", PATHS)
def test_fp32_steps_stay_exact_in_fp16(node_of, path, monkeypatch):
    monkeypatch.setenv("TRT_DEFORM_FORCE_PATH", path)
    case = sines("float16")
    node = node_of(case)
    node.run()
    assert node.read(1).dtype == np.float32
    assert relative_error(node.read(1), case.expected_all()[1]) < 1e-5


@pytest.mark.parametrize("rows", [(5, 3), (3, 27)])
def test_a_shared_input_starts_again_within_a_block(node_of, rows):
    case = chain_workloads.encoder(rows, width=32, hidden=32)
    check(node_of(case), case)


@pytest.mark.gpu
@each_type
@pytest.mark.parametrize("make", [chain_workloads.decoder, chain_workloads.encoder])
@pytest.mark.parametrize(("width", "hidden"), [(128, 512), (256, 1024), (384, 1024), (512, 2048)])
def test_layers_at_their_real_widths(gpu, make, width, hidden, dtype):
    case = make((2, 301), dtype, width, hidden)
    check(GpuNode(gpu, case), case)


CHECK = """
import sys
from pathlib import Path
from tests.kernels import chain_cases, emulation, test_chain

folder = Path(sys.argv[1])
library = emulation.compile_library(folder, folder / "plugins", None, ["chain"])
print("compiled", flush=True)
for name in ("every kind", "reads its residual", "encoder"):
    case = chain_cases.CHAINS[name]("float16")
    test_chain.check(emulation.AlignedNode(library, case), case)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("kernels/chain.cu", "", ""),
        ("kernels/chain.cu", "if (in.barrier) __syncthreads();", ""),
        ("kernels/chain.cu", "if (in.waits) finish_copies();", ""),
        ("kernels/chain.cu", "min(a.block_rows, a.rows - first)", "a.block_rows"),
        ("kernels/chain_rows.cuh", "column + e < in.width ? x : 0.f", "x"),
        ("ops/chain_program.cpp", "d.is_product() ? d.b == d.a :", "d.is_product() ? false :"),
    ],
    ids=["none", "barrier", "wait", "rows beyond the end", "padding", "in place"],
)
def test_a_planted_fault_is_found(tmp_path, file, right, wrong):
    assert passes(CHECK, tmp_path, file, right, wrong) == (right == wrong)
