"""The C++ IPluginV3 adapter. TENSORRT_V3_INCLUDE_DIR names TensorRT 11's headers."""

import contextlib
import ctypes
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import GpuNode, relative_error
from tests.data import REPOSITORY
from tests.device import onnx_writer
from tests.device.operators import forms
from trt_deform.library import abi
from trt_deform.operators import nodes
from trt_deform.system import driver, toolchain

from . import cases
from .test_numerics import int8_references

PLUGINS = REPOSITORY / "plugins"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with the library that has this adapter, and with the code that drives it."""
    headers = os.environ.get("TENSORRT_V3_INCLUDE_DIR") or pytest.skip(
        "needs TENSORRT_V3_INCLUDE_DIR, a folder of TensorRT 11's headers"
    )
    folder, nvcc = tmp_path_factory.mktemp("v3"), toolchain.find_nvcc().path
    arch = driver.device(0).arch if driver.device_count() else 87
    options = [f"-DTRT_DEFORM_ARCHS={arch}", f"-DCMAKE_CUDA_COMPILER={nvcc}"]
    options += [f"-DTENSORRT_INCLUDE_DIR={os.path.abspath(headers)}", "-DTENSORRT_LIBRARY="]
    subprocess.run(["cmake", "-S", PLUGINS, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)
    command = [nvcc, "-shared", "-Xcompiler=-fPIC,-w", f"-I{headers}", f"-I{PLUGINS / 'ops'}"]
    command += [Path(__file__).with_name("drive_v3.cpp"), "-o", folder / "drive.so"]
    subprocess.run(command, check=True)
    return folder


def load_and_build(library, *routes):
    trt = toolchain.import_tensorrt()
    toolchain.share_symbols(toolchain.bound_tensorrt())
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    for i, route in enumerate(routes):
        load = ctypes.CDLL if route == "dlopen" else trt.get_plugin_registry().load_library
        # The registry declines to load any library twice; the plugins must stay usable.
        assert load(library) or routes[:i] == ("registry",)
    for case in (make("float16") for make in (cases.conv, cases.aggregate, cases.attn)):
        inputs = {f"in{i}": array for i, array in enumerate(case.inputs)}
        network = builder.create_network(0)
        parser = trt.OnnxParser(network, logger)
        assert parser.parse(onnx_writer.plugin_model(case.op, inputs, (), case.attributes))
        assert builder.build_serialized_network(network, builder.create_builder_config())


@pytest.mark.parametrize(
    "routes", ["dlopen dlopen", "registry", "dlopen registry", "registry registry"]
)
def test_every_way_of_loading_registers_the_plugins(built, routes):
    pytest.importorskip("tensorrt_rtx")
    command = [sys.executable, "-m", __name__, built / "libtrt_deform.so", *routes.split()]
    assert subprocess.run(command).returncode == 0


def test_another_major_version_is_told_and_its_registry_left_alone(built, tmp_path):
    (tmp_path / "old.c").write_text(
        "int getInferLibVersion() { return 8502; } void* getPluginRegistry() { return 0; }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "old.c", "-o", "old.so"], cwd=tmp_path, check=True)
    program = "import ctypes, sys; [ctypes.CDLL(p, ctypes.RTLD_GLOBAL) for p in sys.argv[1:]]"
    command = [sys.executable, "-c", program, tmp_path / "old.so", built / "libtrt_deform.so"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0
    assert "cannot register its plugins" in result.stderr


def timing_id(built, op, attributes, layer="a", block_size="auto", **variables):
    library, caller = abi.Library(built / "libtrt_deform.so"), ctypes.CDLL(str(built / "drive.so"))
    caller.timing_id.restype = ctypes.c_char_p
    fields, _alive = abi.fields_of(attributes)
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for name in ("BLOCK_SIZE", "FORCE_PATH", "SM_COUNT"):
            patch.setenv(f"TRT_DEFORM_{name}", variables.get(name, ""))
        if block_size != "auto":
            stack.enter_context(library.block_size(block_size))
        names = (name.encode() for name in (library.path, op, layer))
        return caller.timing_id(*names, fields, len(fields))


def test_the_timing_id_tells_apart_all_that_changes_a_layers_speed(built):
    # In a process of its own, since loading the library registers its plugins.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def id_of(*arguments, **options):
            return pool.submit(timing_id, built, *arguments, **options).result()

        ids = []
        for op, defaults in nodes.DEFAULTS.items():
            given = {"points": (4, 4)} if "points" in defaults else {}
            ids.append(id_of(op, given))
            assert id_of(op, {**defaults, **given}, layer="other") == ids[-1]
            for name, value in {**defaults, **given}.items():
                most = nodes.spec_of(op).attributes()[name].most
                changed = 64 if name == "block_size" else another(value, most)
                ids.append(id_of(op, {**given, **forms.NEEDS.get(name, {}), name: changed}))
            for options in (
                {"block_size": 128},
                {"BLOCK_SIZE": "default"},
                {"FORCE_PATH": "simt"},
                {"SM_COUNT": "4"},
            ):
                ids.append(id_of(op, given, **options))
    assert all(ids)
    assert len(set(ids)) == len(ids)


def another(value, most):
    """The nearest valid value."""
    if isinstance(value, tuple):
        return (*value[:-1], value[-1] + 1)
    if isinstance(value, float):
        return float(np.nextafter(value, np.inf, dtype="f4"))
    return value + 1 if value < most else value - 1


@pytest.mark.gpu
@pytest.mark.parametrize("cached", [False, True])
def test_adapter_gives_the_numbers_of_the_reference(gpu, built, cached):
    library, caller = abi.Library(built / "libtrt_deform.so"), ctypes.CDLL(str(built / "drive.so"))
    assert library.info["adapter"] == "v3"
    for case in (f(t, s) for f in cases.RANDOM.values() for t in cases.TOLERANCE for s in range(4)):
        node = GpuNode(gpu, case)
        node.poison()
        fields, _alive = abi.fields_of(case.attributes)
        addresses = [buffer.address for buffer in (*node.inputs, *node.outputs)]
        failed_line = caller.drive(
            library.path.encode(),
            case.op.encode(),
            fields,
            len(fields),
            (abi.Tensor * len(addresses))(*node.tensors, *node.results),
            len(node.inputs),
            (ctypes.c_void_p * len(addresses))(*addresses),
            ctypes.c_void_p(node.workspace.address),
            ctypes.c_size_t(node.workspace.size),
            cached,
        )
        assert failed_line == 0
        (plan,) = library.take_loaded()
        assert plan["tuned"] != cached
        if case.op in nodes.INT8:
            kernel = node.plans()[0].kernel if cached else plan["kernel"]
            assert abs(node.read() - int8_references(case)(kernel)).max() <= 1
        else:
            error = relative_error(node.read(), case.expected())
            assert error <= cases.TOLERANCE[case.inputs[0].dtype]


if __name__ == "__main__":
    load_and_build(*sys.argv[1:])
