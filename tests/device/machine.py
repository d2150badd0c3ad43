"""A made-up machine: a file tree, a driver, TensorRT and a plugin project that compiles at once."""

import os
import shutil
import sys
import types

from trt_deform.errors import SetupError
from trt_deform.library import compiler
from trt_deform.system import driver, toolchain

ARCHS = {
    "10": (53, 62, 72, 75),
    "11": (53, 62, 72, 87),
    "12": (53, 72, 87, 90),
    "13": (87, 90, 110),
}
TOOLS = ("cmake", "make", "gcc", "g++", "as", "ld", "sh", "sleep", "uname")

# Real CMake and a real shared library, which has only the functions that loading calls.
PROJECT = r"""
cmake_minimum_required(VERSION 3.10)
project(tiny NONE)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE cuda)
string(REGEX MATCH "[0-9]+\\.[0-9]+" cuda "${cuda}")
string(REPLACE ";" "," archs "${TRT_DEFORM_ARCHS}")
set(tensorrt null)
set(adapter null)
if(NOT TRT_DEFORM_ADAPTER STREQUAL NONE)
  file(READ ${TENSORRT_INCLUDE_DIR}/NvInferVersion.h header)
  string(REGEX MATCHALL "[0-9]+" tensorrt "${header}")
  string(REPLACE ";" "." tensorrt "\"${tensorrt}\"")
  set(adapter "\"v2\"")
endif()
configure_file(tiny.c configured.c)
add_custom_target(trt_deform sh ${CMAKE_SOURCE_DIR}/compile.sh VERBATIM)
"""
SOURCE = r"""
#define TEXT(...) #__VA_ARGS__
const char* td_build_info(void) {
  return TEXT({"abi": 1, "sources": "@TRT_DEFORM_SOURCES_ID@", "archs": [@archs@],
               "cuda": "@cuda@", "tensorrt": @tensorrt@, "adapter": @adapter@});
}
const char* td_schemas(void) { return "{}"; }
void td_last_error(void) {}
void td_run(void) {}
void td_take_loaded(void) {}
void td_tuning_count(void) {}
"""
COMPILE = """
echo half > libtrt_deform.so
echo $$ >> '{root}/compiles'
while [ -e '{root}/hold' ]; do sleep 0.02; done
exec gcc -shared -fPIC -nostdlib configured.c -o libtrt_deform.so
"""


class Machine:
    def __init__(self, root, monkeypatch):
        self.root, self.patch = root, monkeypatch
        self.cache = root / "the cache"
        for tool in TOOLS:
            self.link(f"usr/bin/{tool}", shutil.which(tool))
        self.write("plugins/CMakeLists.txt", PROJECT)
        self.write("plugins/tiny.c", SOURCE)
        self.write("plugins/compile.sh", COMPILE.format(root=root))
        for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "CXX", "LD_LIBRARY_PATH"):
            monkeypatch.delenv(name, raising=False)
        for name in ("TENSORRT_INCLUDE_DIR", "TRT_DEFORM_LIBRARY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(root / "usr/bin"))
        monkeypatch.setenv("TRT_DEFORM_CACHE", str(self.cache))
        monkeypatch.setattr(toolchain, "ROOT", root)
        monkeypatch.setattr(toolchain, "_pip_folders", lambda: [root / "site-packages"])
        monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda _: str(root / "venv/bin"))
        monkeypatch.setattr(compiler, "sources_folder", lambda: root / "plugins")
        monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
        self.set_gpus()
        self.set_module("tensorrt", None)
        self.set_module("pycuda", None)

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def link(self, name, target):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            path.unlink()
        path.symlink_to(target)

    def remove(self, pattern):
        paths = list(self.root.glob(pattern))
        assert paths
        for path in paths:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def install_cuda(self, version, folder=None):
        """By default as JetPack does it: off PATH, with /usr/local/cuda linked to it."""
        release = version.rpartition(".")[0]
        if not folder:
            folder = f"usr/local/cuda-{release}"
            self.link("usr/local/cuda", f"cuda-{release}")
        archs = ",".join(f"'sm_{arch}'" for arch in ARCHS[version[:2]])
        nvcc = self.write(
            f"{folder}/bin/nvcc",
            f'#!/bin/sh\necho "Cuda compilation tools, release {release}, V{version}"\n'
            f'echo "Allowed values for this option:  {archs}."\n',
        )
        nvcc.chmod(0o755)
        self.write(f"{folder}/targets/aarch64-linux/lib/libcudart_static.a")
        return nvcc

    def install_headers(self, version, folder="usr/include/aarch64-linux-gnu"):
        parts = dict(zip(("MAJOR", "MINOR", "PATCH"), version.split(".")))
        if toolchain.numbers(version) < (10, 13):
            lines = [f"#define NV_TENSORRT_{name} {n} //!< A part." for name, n in parts.items()]
        else:
            lines = [f"#define TRT_{name}_ENTERPRISE {n}" for name, n in parts.items()]
            lines += [f"#define NV_TENSORRT_{name} TRT_{name}_ENTERPRISE" for name in parts]
        return self.write(f"{folder}/NvInferVersion.h", "\n".join(lines)).parent

    def install_tensorrt(self, version):
        """The library, its headers and its Python bindings."""
        name = f"usr/lib/aarch64-linux-gnu/libnvinfer.so.{version}"
        library = self.write(name)
        self.link(name.rsplit(".", 2)[0], library.name)
        self.install_headers(version)
        self.set_module("tensorrt", __version__=version, Builder=object)
        self.patch.setattr(toolchain, "_mapped", lambda _: library)
        self.patch.setattr(toolchain, "share_symbols", lambda _: None)

    def set_module(self, name, present=True, **attributes):
        module = types.ModuleType(name) if present else None
        if module:
            vars(module).update(attributes)
        self.patch.setitem(sys.modules, name, module)
        if name == "pycuda":
            self.patch.setitem(sys.modules, "pycuda.driver", module)
        toolchain.import_tensorrt.cache_clear()

    def set_gpus(self, *archs, cuda="13.0", integrated=True):
        def device(index=0):
            if not archs:
                raise SetupError("libcuda.so.1 cannot be loaded.", "Use a GPU.")
            return driver.Device(index, "Test GPU", archs[index], 8, integrated, True, 8 << 30)

        self.patch.setattr(driver, "device", device)
        self.patch.setattr(driver, "device_count", lambda: len(archs))
        self.patch.setattr(driver, "version", lambda: cuda if archs else None)

    @property
    def compiles(self):
        """The process id of every compile that has started."""
        path = self.root / "compiles"
        return [int(pid) for pid in path.read_text().split()] if os.path.exists(path) else []
