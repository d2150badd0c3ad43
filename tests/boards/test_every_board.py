"""The cross-compile, and every plan against each board's limits and ptxas's real figures."""

import ctypes
import math
import os
import subprocess
from pathlib import Path

import pytest

from tools import cross_compile, ptxas, toolchains
from trt_deform import abi, nodes
from trt_deform.errors import PluginError

from . import problems

KIB = 1024
BOARDS = {
    "Nano": abi.Device(53, 1, 1024, 32768, 48 * KIB),
    "TX2": abi.Device(62, 2, 1024, 32768, 48 * KIB),
    "Xavier NX": abi.Device(72, 6, 1024, 65536, 96 * KIB),
    "AGX Xavier": abi.Device(72, 8, 1024, 65536, 96 * KIB),
    "Orin Nano": abi.Device(87, 4, 1024, 65536, 163 * KIB),
    "AGX Orin": abi.Device(87, 16, 1024, 65536, 163 * KIB),
    "Thor": abi.Device(110, 20, 1024, 65536, 227 * KIB),
}
ADDRESS = 1 << 20  # never read


@pytest.fixture(scope="module")
def jobs():
    try:
        return cross_compile.compile_boards()
    except toolchains.MissingToolError as error:
        pytest.skip(str(error))


class Simulator:
    """A job's objects, linked to a CUDA runtime that records launches instead of making them."""

    def __init__(self, job, folder):
        path = folder / f"{job.name}.so"
        include = toolchains.cuda_file(job.nvcc, "include", "cuda_runtime_api.h").parent
        runtime = toolchains.cuda_file(job.nvcc, "lib", "libcudart_static.a")
        inputs = [Path(__file__).with_name("simulated_cuda.cpp"), *job.objects(), runtime]
        # Of two definitions the first wins, so the real runtime only fills the gaps.
        flags = ["-shared", "-fPIC", "-Wl,-z,muldefs,-Bsymbolic", "-ldl", "-lrt", "-lpthread"]
        includes = [f"-I{include}", f"-I{job.folder}/plugins/ops"]
        subprocess.run(["g++", *includes, *inputs, *flags, "-o", path], check=True)
        self.library = abi.Library(path)
        self.library.dll.take_launches.restype = ctypes.c_char_p
        self.kernels = {(kernel.symbol, kernel.arch): kernel for kernel in job.kernels()}

    def launches(self, op, problem, board, plan):
        self.library.dll.simulate(ctypes.byref(board))
        data = [ADDRESS] * len(problem.inputs)
        op.enqueue(problem.inputs, data, ADDRESS, ADDRESS, plan=plan)
        for line in self.library.dll.take_launches().decode().splitlines():
            symbol, *figures = line.split()
            yield (self.kernels[symbol, board.arch], *map(int, figures))


@pytest.fixture(scope="module")
def simulators(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulators")
    made = [(job, Simulator(job, folder)) for job in jobs.values() if not job.target.arm]
    return {arch: simulator for job, simulator in made for arch in job.target.archs}


@pytest.fixture(autouse=True)
def unforced(monkeypatch):
    for name in ("TRT_DEFORM_FORCE_PATH", "TRT_DEFORM_SM_COUNT", "TRT_DEFORM_BLOCK_SIZE"):
        monkeypatch.delenv(name, raising=False)


def refusal(board, kernel, x, y, z, threads, shared, opted_in):
    """Why CUDA would refuse this launch, if it would."""
    # As in cuda_occupancy.h: a warp's registers come in units of 256, and warps in fours.
    registers = math.ceil(kernel.registers / 8) * 256 * math.ceil(threads / 128) * 4
    if not 0 < threads <= board.threads_per_block:
        return f"{threads} threads"
    if registers > board.registers_per_block:
        return f"{threads} threads of {kernel.registers} registers"
    if opted_in + kernel.shared_bytes > board.shared_per_block:
        return f"an opt-in of {opted_in} bytes beside {kernel.shared_bytes} static ones"
    if shared > (opted_in or 48 * KIB - kernel.shared_bytes):
        return f"{shared} + {kernel.shared_bytes} bytes of shared memory"
    if not (0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16):
        return f"a grid of {x}x{y}x{z}"
    return None


@pytest.mark.parametrize("name", BOARDS)
def test_every_plan_launches(simulators, name):
    """Not only the default: tuning or a block size may choose any of them."""
    board = BOARDS[name]
    simulator, faults = simulators[board.arch], {}
    for problem in problems.ALL:
        op = simulator.library.create(problem.op, problem.attributes)
        plans = op.plans(problem.inputs, board)
        assert plans, str(problem)
        for plan in plans:
            launches = list(simulator.launches(op, problem, board, plan))
            assert launches, f"{plan.kernel} of {problem}"
            for kernel, *launch in launches:
                reason = refusal(board, kernel, *launch)
                if reason:
                    faults.setdefault(kernel.name, f"{reason}: {plan.kernel} of {problem}")
    assert not faults, "\n".join(f"{kernel}: {fault}" for kernel, fault in faults.items())


def test_a_block_of_1024_is_refused_on_a_tx2(simulators):
    board, simulator = BOARDS["TX2"], simulators[62]
    problem = next(problems.conv(16, 3, 256, 26, 20))
    op = simulator.library.create(nodes.CONV, {**problem.attributes, "block_size": 1024})
    with pytest.raises(PluginError, match=r"(?s)block size 1024.*sm_62.*256"):
        op.plans(problem.inputs, board)
    # Rightly so: its real registers would not fit.
    op = simulator.library.create(nodes.CONV, problem.attributes)
    kernel = next(simulator.launches(op, problem, board, None))[0]
    assert "registers" in refusal(board, kernel, 1, 1, 1, 1024, 0, 0)


@pytest.mark.parametrize("name", BOARDS)
def test_no_tuned_kernel_spills(simulators, name):
    """The tuned kernels are those that the tuner may choose for a benchmark's shape."""
    board = BOARDS[name]
    simulator, kernels = simulators[board.arch], set()
    for problem in problems.BENCHMARKS:
        op = simulator.library.create(problem.op, problem.attributes)
        for plan in op.plans(problem.inputs, board):
            kernels |= {launch[0] for launch in simulator.launches(op, problem, board, plan)}
    assert len(kernels) >= 2 * len(nodes.DEFAULTS)
    spills = sorted(f"{k.name}: {k.spilled_bytes} bytes" for k in kernels if k.spilled_bytes)
    assert not spills, "\n".join(spills)


def test_the_arm_objects_are_for_arm(jobs):
    objects = jobs["arm"].objects()
    assert len(objects) == len(jobs["thor"].objects()) > 0
    assert {path.read_bytes()[18] for path in objects} == {183}  # e_machine: EM_AARCH64


@pytest.mark.parametrize(("job", "version"), [("nano-tx2", "3.10"), ("xavier-orin", "3.16")])
def test_old_cmake_builds_the_library(jobs, job, version):
    assert list(jobs[job].folder.glob(f"CMakeFiles/{version}.*"))
    library = abi.Library(jobs[job].folder / "libtrt_deform.so")
    assert tuple(library.info["archs"]) == jobs[job].target.archs


def test_the_adapters_compile_against_each_tensorrt(jobs):
    headers = os.environ.get("TRT_DEFORM_HEADER_SETS")
    if not headers:
        pytest.skip("TRT_DEFORM_HEADER_SETS does not name a folder of TensorRT header sets")
    assert cross_compile.compile_adapters(Path(headers))
    assert list((cross_compile.FOLDER / "adapters").rglob("plugin_v?.cpp.o"))


def test_spills_are_read_from_the_report():
    (kernel,) = ptxas.parse("""
ptxas info    : Compiling entry function '_Z4fillIfEvPT_' for 'sm_53'
ptxas info    : Function properties for _Z4fillIfEvPT_
    16 bytes stack frame, 12 bytes spill stores, 20 bytes spill loads
ptxas info    : Used 64 registers, used 1 barriers, 4224 bytes smem, 344 bytes cmem[0]
""")
    assert kernel == ptxas.Kernel("_Z4fillIfEvPT_", "fill<float>", 53, 64, 20, 4224)
