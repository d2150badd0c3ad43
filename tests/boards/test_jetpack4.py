"""jetson/jetpack4/infer.py: under Python 3.6 with a made-up GPU, and on a real one."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.data import REPOSITORY
from tests.device.models import MODELS, conv_inputs, convolve, relative_error
from tools import installers, toolchains
from trt_deform import build_engine
from trt_deform.library import native
from trt_deform.system import toolchain

INFER = REPOSITORY / "jetson/jetpack4/infer.py"

DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return 0; }
int cuCtxSetCurrent(void* context) { return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuMemAlloc_v2(void** address, size_t size) { return !(*address = malloc(size)); }
int cuMemFree_v2(void* address) { free(address); return 0; }
int cuMemcpyHtoD_v2(void* to, void* from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoH_v2(void* to, void* from, size_t size) { memcpy(to, from, size); return 0; }
"""
# TensorRT 8.2's binding API, with one engine: y = -x, for x of [1 to 4, 3, 4, 6].
TENSORRT = """
import ctypes, types
import numpy as np

__version__ = "8.2.1.8"
def init_libnvinfer_plugins(logger, namespace): pass

class Logger:
    WARNING = 2
    def __init__(self, severity): pass

class Runtime:
    def __init__(self, logger): pass
    def deserialize_cuda_engine(self, plan): return Engine() if plan == b"plan" else None

class Engine:
    num_bindings, num_optimization_profiles = 2, 1
    def binding_is_input(self, index): return index == 0
    def get_binding_name(self, index): return "xy"[index]
    def get_binding_dtype(self, index): return types.SimpleNamespace(name="FLOAT")
    def get_binding_shape(self, index): return (-1, 3, 4, 6)
    def get_profile_shape(self, profile, index): return [(n, 3, 4, 6) for n in (1, 1, 4)]
    def create_execution_context(self): return Context()

class Context:
    def set_binding_shape(self, index, shape): self.shape = shape
    def get_binding_shape(self, index): return self.shape
    def execute_v2(self, addresses):
        floats = ctypes.c_float * (self.shape[0] * 72)
        x, y = (np.frombuffer(floats.from_address(a), np.float32) for a in addresses)
        y[:] = -x
        return True
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Python 3.6 with the numpy and OpenCV versions of JetPack 4.6, and the folder of fakes."""
    try:
        python = toolchains.python("3.6", "numpy==1.13.3", "opencv-python-headless==4.1.1.26")
    except installers.MissingToolError as error:
        pytest.skip(str(error))
    fakes = tmp_path_factory.mktemp("fakes")
    (fakes / "tensorrt.py").write_text(TENSORRT)
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", fakes / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    (fakes / "libnvinfer.so.8").symlink_to("libcuda.so.1")
    return python, fakes


@pytest.fixture
def infer(stack, tmp_path, monkeypatch):
    python, fakes = stack
    monkeypatch.chdir(tmp_path)
    Path("m.engine").write_bytes(b"plan")
    Path("libtrt_deform.so").symlink_to(fakes / "libcuda.so.1")
    environment = {**os.environ, "PYTHONPATH": str(fakes), "LD_LIBRARY_PATH": str(fakes)}

    def infer(*arguments, output="out.npz"):
        command = [python, INFER, *arguments, "-o", output]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return infer


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_arrays_of_any_type_and_order(infer, name):
    x = np.asfortranarray(np.arange(3 * 72.0).reshape(3, 3, 4, 6))
    np.save("x.npy", x)
    np.savez("x.npz", x=x)
    done = infer("m.engine", name)
    assert "y: float32 (3, 3, 4, 6)" in done.stdout, done.stderr
    assert np.array_equal(np.load("out.npz")["y"], -x)


def test_an_image_becomes_rgb(infer):
    Path("red.ppm").write_bytes(b"P6 10 10 255\n" + bytes([255, 51, 0]) * 100)
    assert infer("m.engine", "red.ppm").returncode == 0
    assert np.allclose(np.load("out.npz")["y"][0].T, [-1, -0.2, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.engine big.npy", "(5, 3, 4, 6); expected (1, 3, 4, 6) to (4, 3, 4, 6)"),
        ("m.engine named.npz", "Expected the inputs ['x']; got ['z']"),
        ("m.engine m.engine", "as an image"),
        ("big.npy big.npy", "Cannot load big.npy"),
        ("m.engine big.npy --library absent.so", "absent.so"),
    ],
)
def test_bad_input_gets_one_line(infer, arguments, message):
    np.save("big.npy", np.zeros((5, 3, 4, 6)))
    np.savez("named.npz", z=np.zeros(1))
    done = infer(*arguments.split())
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr
    assert not Path("out.npz").exists()


def test_the_output_keeps_its_link_and_its_mode(infer):
    np.save("x.npy", np.ones((1, 3, 4, 6)))
    real = Path("kept/real.npz")
    real.parent.mkdir()
    np.savez(real, old=np.zeros(1))
    real.chmod(0o640)
    Path("out.npz").symlink_to(real)
    assert infer("m.engine", "x.npy").returncode == 0
    assert Path("out.npz").is_symlink()
    assert list(np.load(real)) == ["y"]
    assert real.stat().st_mode & 0o777 == 0o640
    assert os.listdir("kept") == ["real.npz"]


@pytest.mark.parametrize("other", ["m.engine", "x.npy", "weights.pt", "m.onnx.examples.npz"])
def test_a_file_of_another_kind_is_not_replaced(infer, other):
    np.save("x.npy", np.ones((1, 3, 4, 6)))
    np.savez("m.onnx.examples.npz", manifest=np.zeros(1))
    with zipfile.ZipFile("weights.pt", "w") as archive:
        archive.writestr("weights/data.pkl", "weights")
    before = Path(other).read_bytes()
    done = infer("m.engine", "x.npy", output=other)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert f"{other} is not a .npz file of outputs" in done.stderr
    assert Path(other).read_bytes() == before


@pytest.mark.gpu
def test_a_real_engine(tmp_path):
    trt = toolchain.import_tensorrt()
    if not hasattr(trt.ICudaEngine, "num_bindings"):
        pytest.skip("needs TensorRT 8's binding API")
    model, inputs = MODELS["conv"], conv_inputs(batch=3)
    engine = build_engine(model.write(tmp_path / "conv.onnx"), shapes=model.shapes)
    np.savez(tmp_path / "in.npz", **inputs)
    options = ["--library", native.load_library().path, "-o", tmp_path / "out.npz"]
    subprocess.run([sys.executable, INFER, engine, tmp_path / "in.npz", *options], check=True)
    assert relative_error(np.load(tmp_path / "out.npz")["y"], convolve(**inputs)) <= 1e-5
