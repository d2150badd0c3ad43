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

from benchmarks.gpu import GpuNode, worst_error
from tests.data import REPOSITORY
from tests.device import onnx_writer
from tests.device.operators import forms
from trt_deform.library import abi
from trt_deform.operators import nodes
from trt_deform.system import driver, toolchain

from . import cases, detector_cases, emulation, test_frame
from .test_numerics import int8_references

PLUGINS = REPOSITORY / "plugins"


@pytest.fixture(scope="module")
def headers():
    return os.environ.get("TENSORRT_V3_INCLUDE_DIR") or pytest.skip(
        "needs TENSORRT_V3_INCLUDE_DIR, a folder of TensorRT 11's headers"
    )


def compile_driver(folder, headers):
    command = [toolchain.find_nvcc().path, "-shared", "-Xcompiler=-fPIC,-w", f"-I{headers}"]
    command += [f"-I{PLUGINS / 'ops'}", Path(__file__).with_name("drive_v3.cpp")]
    subprocess.run([*command, "-o", folder / "drive.so"], check=True)
    return ctypes.CDLL(str(folder / "drive.so"))


@pytest.fixture(scope="module")
def built(tmp_path_factory, headers):
    """A folder with the library that has this adapter, and with the code that drives it."""
    folder, nvcc = tmp_path_factory.mktemp("v3"), toolchain.find_nvcc().path
    arch = driver.device(0).arch if driver.device_count() else 87
    options = [f"-DTRT_DEFORM_ARCHS={arch}", f"-DCMAKE_CUDA_COMPILER={nvcc}"]
    options += [f"-DTENSORRT_INCLUDE_DIR={os.path.abspath(headers)}", "-DTENSORRT_LIBRARY="]
    subprocess.run(["cmake", "-S", PLUGINS, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)
    compile_driver(folder, headers)
    return folder


def model_of(case):
    inputs = {f"in{i}": array for i, array in enumerate(case.inputs)}
    rules = nodes.spec_of(case.op).of(case.attributes).outputs()
    outputs = {f"out{i}": (r.dtype or case.inputs[0].dtype, None) for i, r in enumerate(rules)}
    attributes = {name: np.asarray(value).tolist() for name, value in case.attributes.items()}
    node = onnx_writer.node(case.op, list(inputs), list(outputs), **attributes)
    return onnx_writer.model([node], inputs, outputs)


def load_and_build(library, *routes):
    trt = toolchain.import_tensorrt()
    toolchain.share_symbols(toolchain.bound_tensorrt())
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    for i, route in enumerate(routes):
        load = ctypes.CDLL if route == "dlopen" else trt.get_plugin_registry().load_library
        # The registry declines to load any library twice; the plugins must stay usable.
        assert load(library) or routes[:i] == ("registry",)
    single = [make("float16") for make in (cases.conv, cases.aggregate, cases.attn)]
    for case in single + [make("float16", 3) for make in detector_cases.RANDOM.values()]:
        network = builder.create_network(0)
        parser = trt.OnnxParser(network, logger)
        assert parser.parse(model_of(case))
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
            given = forms.required(op)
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
    """A valid one. The last of a decoding's heads needs no other attribute to change."""
    if isinstance(value, tuple):
        return (*value[:-1], value[-1] + 1)
    if isinstance(value, float):
        return float(np.nextafter(value, np.inf if value < most else 0, dtype="f4"))
    return value - 1 if value == most else value + 1 if value else int(most)


def drive(caller, library, case, node, cached):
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
        len(node.outputs),
        (ctypes.c_void_p * len(addresses))(*addresses),
        ctypes.c_void_p(node.workspace.address),
        ctypes.c_size_t(node.workspace.size),
        cached,
    )
    assert failed_line == 0


def some_cases(makers):
    return [make(dtype, seed) for make in makers for dtype in cases.TOLERANCE for seed in range(4)]


def check_outputs(node, case):
    """Rounding to 1/256 of a level keeps a frame from FP32's precision."""
    if case.op == nodes.FRAME and node.results[0].type == abi.FLOAT:
        assert test_frame.levels_off(node.read(), case) < test_frame.TOLERANCE
        assert np.array_equal(node.read(1), case.expected_all()[1])
    else:
        error = worst_error(node.read_all(), case.expected_all())
        assert error <= cases.TOLERANCE[abi.DTYPES[node.results[0].type]]


@pytest.mark.gpu
@pytest.mark.parametrize("cached", [False, True])
def test_adapter_gives_the_numbers_of_the_reference(gpu, built, cached):
    library, caller = abi.Library(built / "libtrt_deform.so"), ctypes.CDLL(str(built / "drive.so"))
    assert library.info["adapter"] == "v3"
    for case in some_cases(cases.EVERY_OPERATOR.values()):
        node = GpuNode(gpu, case)
        drive(caller, library, case, node, cached)
        (plan,) = library.take_loaded()
        assert plan["tuned"] != cached
        if case.op in nodes.INT8:
            kernel = node.plans()[0].kernel if cached else plan["kernel"]
            assert abs(node.read() - int8_references(case)(kernel)).max() <= 1
        else:
            check_outputs(node, case)


def drive_on_the_cpu(folder, headers):
    library = emulation.compile_library(folder, tensorrt=headers)
    caller = compile_driver(folder, headers)
    for case in some_cases(detector_cases.RANDOM.values()):
        node = emulation.EmulatedNode(library, case)
        drive(caller, library, case, node, cached=True)
        check_outputs(node, case)


def test_adapter_passes_on_several_outputs(headers, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(drive_on_the_cpu, tmp_path, headers).result()


if __name__ == "__main__":
    load_and_build(*sys.argv[1:])
