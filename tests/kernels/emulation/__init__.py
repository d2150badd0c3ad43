"""Some of the library's operators, with their own kernels compiled for the CPU.

It shows wrong results, missing barriers and accesses beyond a buffer. It says nothing of speed.
"""

import ctypes
import mmap
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.gpu import GpuNode
from tests.data import REPOSITORY
from tools import toolchains
from trt_deform.library import abi
from trt_deform.system import toolchain

HERE = Path(__file__).parent
OPERATORS = ("frame", "decode", "masks")


def with_calls(source):
    """Each asm statement as a call of its instruction's function in ptx_on_cpu.h."""

    def call(statement):
        operands = re.findall(r'"[+=]?[frl]"\(((?:[^()]|\([^()]*\))*)\)', statement[0])
        return f"ptx::{statement[1].replace('.', '_')}({', '.join(operands)});"

    return re.sub(r'asm(?: volatile)?\("([\w.]+).*?\);$', call, source, flags=re.S | re.M)


def for_orin(plugins, folder):
    """A copy of the kernels that has Orin's instructions, and g++'s options for it."""
    kernels = shutil.copytree(plugins / "kernels", folder / "orin")
    for path in kernels.iterdir():
        source = path.read_text().replace("extern __shared__ uint4 shared[];", "")
        path.write_text(with_calls(source))
    return kernels, ["-DEMULATED_ARCH=870", "-include", HERE / "ptx_on_cpu.h"]


def compile_library(folder, plugins=REPOSITORY / "plugins", tensorrt=None, operators=OPERATORS):
    """With a folder of TensorRT's headers, it has the IPluginV3 adapter too.

    Other `operators` than the usual ones are compiled with Orin's instructions.
    """
    operators = tuple(dict.fromkeys([*operators, "masks"]))  # which the C ABI itself calls
    nvcc = toolchain.find_nvcc()
    include = toolchains.cuda_file(nvcc, "include", "cuda_runtime_api.h").parent
    info = (plugins / "ops/build_info.h.in").read_text()
    (folder / "build_info.h").write_text(re.sub(r"@\w+@", "87", info))
    declared = re.findall(r"OperatorType (\w+)_type\(\);", (plugins / "ops/operator.h").read_text())
    common = "abi", "attributes", "device", "layer", "operator", "tensor", "tuner"
    own = [path.stem for name in operators for path in (plugins / "ops").glob(f"{name}*.cpp")]
    lines = [f'#include "ops/{name}.cpp"' for name in (*common, *own)]
    compiled = "".join((plugins / f"ops/{name}.cpp").read_text() for name in own)
    lines += [
        f'OperatorType trt_deform::{name}_type() {{ return {{"{name}"}}; }}'
        for name in declared
        if f" {name}_type() " not in compiled
    ]
    (folder / "ops.cpp").write_text("\n".join(lines))
    compiler = ["g++", "-std=c++17", "-O1", "-fPIC", "-fno-strict-aliasing", "-Wno-attributes"]
    compiler += [f"-I{plugins}", f"-I{folder}", "-isystem", include]
    kernels, ptx = (
        (plugins / "kernels", []) if operators == OPERATORS else for_orin(plugins, folder)
    )
    for name in operators:
        source = ["-include", HERE / "cuda_on_cpu.h", *ptx, "-xc++", kernels / f"{name}.cu"]
        subprocess.run([*compiler, *source, "-c", "-o", folder / f"{name}.o"], check=True)
    parts = [folder / "ops.cpp", HERE / "cuda_on_cpu.cpp", *(folder / f"{n}.o" for n in operators)]
    parts += [toolchains.cuda_file(nvcc, "lib", "libcudart_static.a"), "-ldl", "-lrt", "-lpthread"]
    if tensorrt:
        compiler += ["-DTD_ADAPTER=3", "-isystem", tensorrt]
        parts[:0] = [plugins / f"tensorrt/{n}.cpp" for n in ("common", "plugin_v3", "registry")]
    options = ["-shared", "-Wl,-z,muldefs,-Bsymbolic", "-o", folder / "emulated.so"]
    subprocess.run([*compiler, *parts, *options], check=True)
    return abi.Library(folder / "emulated.so")


class GuardedBuffer:
    """`ExactBuffer` on the host. It ends as near to a page that faults as its alignment lets it."""

    input_alignment = None

    def __init__(self, size, alignment=16):
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
        for guard in (whole, whole[-mmap.PAGESIZE :]):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), 1, 0) == 0
        start = mmap.PAGESIZE + (room - size) // alignment * alignment
        self._bytes, self.size = whole[start : start + size], size
        self.address = whole.ctypes.data + start
        self.poison()

    @classmethod
    def of(cls, array):
        buffer = cls(array.nbytes, cls.input_alignment or array.itemsize)
        buffer._bytes[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return buffer

    def poison(self):
        self._bytes[:] = 0xFF

    def read(self, shape, dtype):
        return self._bytes.view(dtype).reshape(shape).copy()


class EmulatedNode(GpuNode):
    buffer = GuardedBuffer


class AlignedBuffer(GuardedBuffer):
    input_alignment = 16


class AlignedNode(EmulatedNode):
    """For an operator whose inputs must start at whole vectors."""

    buffer = AlignedBuffer
