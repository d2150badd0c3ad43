"""The cross-compile, and every plan against each board's limits and ptxas's real figures."""

import ctypes
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.data import REPOSITORY
from tests.marks import slow
from tools import cross_compile, installers, ptxas, toolchains
from trt_deform.errors import PluginError
from trt_deform.library import abi
from trt_deform.operators import nodes

from . import problems
from .test_cmake_package import assert_c_abi_is_linked, run

KIB = 1024
BOARDS = {
    "Nano": abi.DeviceLimits(53, 1, 1024, 32768, 48 * KIB),
    "TX2": abi.DeviceLimits(62, 2, 1024, 32768, 48 * KIB),
    "Xavier NX": abi.DeviceLimits(72, 6, 1024, 65536, 96 * KIB),
    "AGX Xavier": abi.DeviceLimits(72, 8, 1024, 65536, 96 * KIB),
    "Orin Nano": abi.DeviceLimits(87, 4, 1024, 65536, 163 * KIB),
    "AGX Orin": abi.DeviceLimits(87, 16, 1024, 65536, 163 * KIB),
    "Thor": abi.DeviceLimits(110, 20, 1024, 65536, 227 * KIB),
}
# Each board with each build that serves it. CUDA 11.2 has only a near relative of Orin's sm_87.
BUILDS = {
    f"{name}, {build}": (board, build)
    for name, board in {**BOARDS, "sm_86": abi.DeviceLimits(86, 16, 1024, 65536, 99 * KIB)}.items()
    for build, target in cross_compile.TARGETS.items()
    if board.arch in target.archs and not target.arm
}
ADDRESS = 1 << 20  # never read


@pytest.fixture(scope="module")
def jobs():
    try:
        return cross_compile.compile_boards()
    except installers.MissingToolError as error:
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
        data, outputs = [ADDRESS] * len(problem.inputs), op.outputs(problem.inputs)
        if len(outputs) == 1:
            op.enqueue(problem.inputs, data, ADDRESS, ADDRESS, plan=plan)
        else:
            op.run(problem.inputs, outputs, data + [ADDRESS] * len(outputs), ADDRESS, plan=plan)
        for line in self.library.dll.take_launches().decode().splitlines():
            symbol, *figures = line.split()
            yield (self.kernels[symbol, board.arch], *map(int, figures))


@pytest.fixture(scope="module")
def simulators(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulators")
    return {name: Simulator(job, folder) for name, job in jobs.items() if not job.target.arm}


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


@pytest.mark.parametrize("name", BUILDS)
def test_every_plan_launches(simulators, name):
    """Not only the default: tuning or a block size may choose any of them."""
    board, build = BUILDS[name]
    simulator, faults = simulators[build], {}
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


def test_a_layer_that_was_not_tuned_for_its_format_runs_one_of_its_own_plans(simulators):
    """With a timing cache, TensorRT may store a plugin without timing the format that it chose."""
    board, simulator = BOARDS["AGX Orin"], simulators["orin"]
    ops = [simulator.library.create(p.op, p.attributes) for p in problems.BENCHMARKS]
    plans = [op.plans(p.inputs, board) for op, p in zip(ops, problems.BENCHMARKS)]
    winners = {0} | {plan.variant for offered in plans for plan in offered}
    for op, problem, offered in zip(ops, problems.BENCHMARKS, plans):
        own = [list(simulator.launches(op, problem, board, plan)) for plan in offered]
        fields = {name: values.copy() for name, values in op.stored_fields().items()}
        for winner in winners:
            fields["stored_choice"][2] = winner
            loaded = simulator.library.create(problem.op, fields, building=False)
            launches = list(simulator.launches(loaded, problem, board, None))
            assert launches in (own if winner else own[:1]), f"{winner} for {problem}"


def test_a_block_of_1024_is_refused_on_a_tx2(simulators):
    board, simulator = BOARDS["TX2"], simulators["nano-tx2"]
    problem = next(problems.conv(16, 3, 256, 26, 20))
    op = simulator.library.create(nodes.CONV, {**problem.attributes, "block_size": 1024})
    with pytest.raises(PluginError, match=r"(?s)block size 1024.*sm_62.*256"):
        op.plans(problem.inputs, board)
    # Rightly so: its real registers would not fit.
    op = simulator.library.create(nodes.CONV, problem.attributes)
    direct = next(plan for plan in op.plans(problem.inputs, board) if plan.kernel == "direct")
    kernel = next(simulator.launches(op, problem, board, direct))[0]
    assert "registers" in refusal(board, kernel, 1, 1, 1, 1024, 0, 0)


@pytest.mark.parametrize("name", BUILDS)
def test_no_tuned_kernel_spills_or_has_a_stack_frame(simulators, name):
    """The tuned kernels are those that the tuner may choose for a benchmark's shape."""
    board, build = BUILDS[name]
    simulator, kernels = simulators[build], set()
    for problem in problems.BENCHMARKS:
        op = simulator.library.create(problem.op, problem.attributes)
        for plan in op.plans(problem.inputs, board):
            kernels |= {launch[0] for launch in simulator.launches(op, problem, board, plan)}
    assert len(kernels) >= 2 * len(nodes.DEFAULTS)
    assert {problem.op for problem in problems.BENCHMARKS} == set(nodes.SPECS)
    faults = [k for k in kernels if k.stack_bytes]
    assert not faults, "\n".join(sorted(kernel.local_memory() for kernel in faults))


def copies(kernels):
    """Those whose frame holds more than spills. Frames are rounded up, to 16 bytes at most."""
    return [k.local_memory() for k in kernels if k.stack_bytes > -(-k.spilled_bytes // 16) * 16]


@pytest.mark.parametrize("build", cross_compile.TARGETS)
def test_no_kernel_keeps_arguments_or_arrays_on_the_stack(jobs, build):
    assert jobs[build].kernels()
    assert not copies(jobs[build].kernels())


def test_cuda_11s_copy_of_the_arguments_is_caught(jobs, tmp_path):
    """The attention kernels, with a loop that indexes their arguments as that compiler cannot."""
    job = jobs["jetpack5"]
    kernels = job.folder / "plugins/kernels"
    source, loops = re.subn(
        r"for \(; point >= count;.*\) {",
        "for (; point >= p.level_points[level]; point -= p.level_points[level++]) {",
        (kernels / "deform_attn_task.cuh").read_text(),
    )
    assert loops == 1
    copy = shutil.copytree(kernels, tmp_path / "kernels")
    source = source.replace("scale, count", "scale, p.level_points[level]")
    (copy / "deform_attn_task.cuh").write_text(source)
    command = [job.nvcc.path, "-ccbin", job.options["CMAKE_CXX_COMPILER"]]
    command += ["-cubin", "-arch=sm_72", "-Xptxas=-v", "deform_attn.cu"]
    done = subprocess.run(command, cwd=copy, capture_output=True, text=True, check=True)
    bad = ptxas.parse(done.stderr)
    assert len(copies(bad)) == len(bad) > 0


@pytest.mark.parametrize("names", ["not damaged", slow("damaged")])
def test_the_c_abi_passes_its_tests_on_arm(jobs, names):
    library = jobs["arm"].folder / "libtrt_deform.so"
    assert library.read_bytes()[18] == 183  # e_machine: EM_AARCH64
    try:
        python = toolchains.arm_python()
    except installers.MissingToolError as error:
        pytest.skip(str(error))
    command = [*python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels/test_abi.py"]
    # These compute a reference, whose products take minutes when they are emulated.
    command += ["-k", f"{names} and not references_shape"]
    environment = {**os.environ, "PYTHONPATH": "", "TRT_DEFORM_LIBRARY": str(library)}
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    assert re.search(r"^\d+ passed, \d+ deselected in", done.stdout, re.MULTILINE), (
        done.stdout + done.stderr
    )


@pytest.mark.parametrize(
    ("job", "version"), [("nano-tx2", "3.10"), ("orin", "3.16"), ("jetpack5", "3.16")]
)
def test_old_cmake_builds_the_library(jobs, job, version):
    assert list(jobs[job].folder.glob(f"CMakeFiles/{version}.*"))
    library = abi.Library(jobs[job].folder / "libtrt_deform.so")
    assert tuple(library.info["archs"]) == jobs[job].target.archs


@pytest.mark.parametrize("job", ["nano-tx2", slow("orin")])
def test_old_cmake_installs_a_package_that_it_finds(jobs, job, tmp_path):
    cmake, prefix = jobs[job].cmake, tmp_path / "prefix"
    script = jobs[job].folder / "cmake_install.cmake"
    run(cmake, f"-DCMAKE_INSTALL_PREFIX={prefix}", "-P", script, cwd=tmp_path)
    assert_c_abi_is_linked(cmake, prefix, tmp_path / "user")


@pytest.mark.parametrize(
    ("job", "release"),
    [("nano-tx2", "12.6"), ("orin", "12.6"), ("jetpack5", "11.2"), ("thor", "13.0")],
)
def test_each_build_is_by_its_own_cuda_release(jobs, job, release):
    assert abi.Library(jobs[job].folder / "libtrt_deform.so").info["cuda"] == release


def test_jetpack_5s_build_is_by_the_old_gcc(jobs):
    for compiled in jobs["jetpack5"].objects():
        assert re.search(rb"GCC: \([^)]*\) 9\.4", compiled.read_bytes())


def test_the_adapters_compile_against_each_tensorrt(jobs):
    headers = os.environ.get("TRT_DEFORM_HEADER_SETS")
    if not headers:
        pytest.skip("TRT_DEFORM_HEADER_SETS does not name a folder of TensorRT header sets")
    assert cross_compile.compile_adapters(Path(headers))
    assert list((cross_compile.FOLDER / "adapters").rglob("plugin_v?.cpp.o"))


def test_spills_and_frames_are_read_from_the_report():
    (kernel,) = ptxas.parse("""
ptxas info    : Compiling entry function '_Z4fillIfEvPT_' for 'sm_53'
ptxas info    : Function properties for _Z4fillIfEvPT_
    16 bytes stack frame, 12 bytes spill stores, 20 bytes spill loads
ptxas info    : Used 64 registers, used 1 barriers, 4224 bytes smem, 344 bytes cmem[0]
""")
    assert kernel == ptxas.Kernel("_Z4fillIfEvPT_", "fill<float>", 53, 64, 20, 4224, 16)
