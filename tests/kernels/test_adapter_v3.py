"""The C++ IPluginV3 adapter on the GPU. TENSORRT_V3_INCLUDE_DIR names TensorRT 10 or 11 headers."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from benchmarks.gpu import Node, relative_error
from trt_deform import abi, toolchain

from . import cases

pytestmark = pytest.mark.gpu
PLUGINS = Path(__file__).parents[2] / "plugins"


@pytest.fixture(scope="module")
def adapter(gpu, tmp_path_factory):
    """The library with that adapter, and the driver."""
    headers = os.environ.get("TENSORRT_V3_INCLUDE_DIR") or pytest.skip(
        "needs TENSORRT_V3_INCLUDE_DIR, a folder of TensorRT 10 or 11 headers"
    )
    folder = tmp_path_factory.mktemp("v3")
    options = [f"-DTRT_DEFORM_ARCHS={gpu.current_device().arch}", "-DTENSORRT_LIBRARY="]
    options += [f"-DTENSORRT_INCLUDE_DIR={os.path.abspath(headers)}"]
    subprocess.run(["cmake", "-S", PLUGINS, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)
    command = [toolchain.find_nvcc().path, "-shared", "-Xcompiler=-fPIC,-w", f"-I{headers}"]
    command += [f"-I{PLUGINS / 'ops'}", Path(__file__).with_name("drive_v3.cpp")]
    subprocess.run([*command, "-o", folder / "drive.so"], check=True)
    return abi.Library(folder / "libtrt_deform.so"), ctypes.CDLL(str(folder / "drive.so"))


def test_adapter_gives_the_numbers_of_the_reference(gpu, adapter):
    library, driver = adapter
    assert library.info["adapter"] == "v3"
    for case in (f(t, s) for f in cases.RANDOM.values() for t in cases.TOLERANCE for s in range(4)):
        node = Node(gpu, case)
        node.output.poison()
        fields, _alive = abi.fields_of(case.attributes)
        addresses = [buffer.address for buffer in (*node.inputs, node.output)]
        failed_line = driver.drive(
            library.path.encode(),
            case.op.encode(),
            fields,
            len(fields),
            (abi.Tensor * len(addresses))(*node.tensors, node.result),
            len(node.inputs),
            (ctypes.c_void_p * len(addresses))(*addresses),
            ctypes.c_void_p(node.workspace.address),
            ctypes.c_size_t(node.workspace.size),
        )
        assert failed_line == 0
        assert relative_error(node.read(), case.expected()) <= cases.TOLERANCE[case.inputs[0].dtype]
        assert [plan["tuned"] for plan in library.take_loaded()] == [True]
