"""jetson/jetpack4/: under Python 3.6 with a made-up GPU, and on a real one."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.data import REPOSITORY
from tests.device import onnx_writer
from tests.device.models import MODELS, conv_inputs, convolve, relative_error
from tools import installers, toolchains
from trt_deform import build_engine
from trt_deform.formats import detector, frames
from trt_deform.library import native
from trt_deform.system import toolchain

from .test_cpp_example import images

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
# TensorRT 8.2's binding API, with whole detectors and one other engine:
# y = -x, for x of [1 to 4, 3, 4, 6].
TENSORRT = '''
import ctypes, re, types
import numpy as np

__version__ = "8.2.1.8"
def init_libnvinfer_plugins(logger, namespace): pass

class Logger:
    WARNING = 2
    def __init__(self, severity): pass

class Runtime:
    def __init__(self, logger): pass
    def deserialize_cuda_engine(self, plan):
        if plan.startswith(b"--"): return Detector(plan.decode())
        return Engine() if plan == b"plan" else None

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

class Detector:
    """Its plan is trtexec's options for shapes. It saves each call's inputs as CALL.npz, and its
    boxes are the numbers from 0 up. A layout that is wider than 99 is refused."""
    num_optimization_profiles, calls = 1, 0
    def __init__(self, plan):
        self.bounds, self.given = {}, {}
        for name, shape in re.findall(r"(frame\\w*):([0-9x]+)", plan):
            self.bounds.setdefault(name, []).append([int(size) for size in shape.split("x")])
        outputs = {"boxes": (3, 4), "scores": (3,), "labels": (3,), "count": (1,)}
        self.names, self.outputs = [*self.bounds, *outputs], outputs
        self.num_bindings = len(self.names)
    def binding_is_input(self, index): return index < len(self.bounds)
    def get_binding_name(self, index): return self.names[index]
    def get_binding_dtype(self, index):
        floats = ["boxes", "scores"] + ["frame"] * (len(self.bounds) == 1)
        return types.SimpleNamespace(name="FLOAT" if self.names[index] in floats else "INT32")
    def get_binding_shape(self, index):
        name = self.names[index]
        if name in self.outputs: return (self.given[0][0], *self.outputs[name])
        return [a if a == b else -1 for a, _, b in zip(*self.bounds[name])]
    def get_profile_shape(self, profile, index): return self.bounds[self.names[index]]
    def create_execution_context(self): return self
    def set_binding_shape(self, index, shape): self.given[index] = shape
    def execute_v2(self, addresses):
        x = {}
        for index, name in enumerate(self.names):
            shape = self.given.get(index) or self.get_binding_shape(index)
            memory = (ctypes.c_int * int(np.prod(shape))).from_address(addresses[index])
            x[name] = np.ndarray(shape, self.get_binding_dtype(index).name[0].lower(), memory)
        np.savez(str(self.calls), **{name: x[name] for name in self.bounds})
        x["boxes"].flat = np.arange(x["boxes"].size)
        x["scores"][:], x["labels"][:], x["count"][:] = [0.9, 0.2, 0.9], 1, 2
        if "frame_layout" in x: x["count"][x["frame_layout"][:, 1] > 99] = -1
        self.calls += 1
        return True
'''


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

    def infer(*arguments, output="out.npz", script=INFER):
        command = [python, "-B", script, *arguments, *(["-o", output] if output else [])]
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


@pytest.fixture
def build(stack, shell, tmp_path):
    """build.sh on a detector of this batch. The plan holds trtexec's options for shapes."""
    shell.environment.update(BUILD_DIR=str(tmp_path / "build"), PYTHON=str(stack[0]))
    shell.stub("cmake", f"cp {stack[1]}/libcuda.so.1 libtrt_deform.so")
    shell.stub("trtexec", 'echo "${@:6}" > "${2#*=}"')

    def build(batch, *options, packed=True):
        sizes = {"min_frame": (4, 4), "opt_frame": (10, 10), "max_frame": (30, 30)}
        kind = {"packed": True} if packed else {"frame_type": "float32"}
        model = detector.Description("detr", (8, 8), ("cat", "dog"), **sizes, **kind)
        inputs = {"frame": ("int32", (batch, "words"))}
        graph = onnx_writer.model([], inputs, {}, {"weights": np.zeros(999, np.float32)})
        (tmp_path / "m.onnx").write_bytes(
            graph + onnx_writer.metadata(detector.KEY, model.to_json())
        )
        return shell.run("jetpack4/build.sh", tmp_path / "m.onnx", *options)

    return build


def detect(infer, *sizes):
    made, paths = images(Path(), *sizes)
    done = infer("m.engine", *paths, output=None, script=INFER.with_name("detect.py"))
    return done, made, [dict(np.load(path)) for path in sorted(Path().glob("?.npz"))]


@pytest.mark.parametrize(("batch", "options", "least"), [("n", ["--batch", "2"], 1), (2, [], 2)])
def test_a_packed_detector_is_built_and_run_on_mixed_sizes(infer, build, batch, options, least):
    assert "jetpack4/detect.py" in build(batch, *options).stdout
    assert Path("m.engine").read_text().split() == [
        f"--minShapes=frame:{least}x4,frame_layout:{least}x5",
        "--optShapes=frame:2x76,frame_layout:2x5",
        "--maxShapes=frame:2x900,frame_layout:2x5",
    ]
    done, made, (first, last) = detect(infer, (5, 7), (21, 3), (1, 1))
    boxes = "  dog 0.900 0.0 1.0 2.0 3.0", "  dog 0.900 12.0 13.0 14.0 15.0"
    assert done.stdout.splitlines() == ["0.ppm", boxes[0], "1.ppm", boxes[1], "2.ppm", boxes[0]]
    model = detector.Description("detr", (8, 8), ("cat",), frame_order="bgr", packed=True)
    np.testing.assert_equal(first, frames.inputs_for([x[..., ::-1] for x in made[:2]], model))
    assert last["frame_layout"].tolist() == [[1, 1, 1, 3, 0], [0] * 5][:least]


def test_a_float_detector_gets_frames_in_its_own_order(infer, build):
    assert build(1, packed=False).returncode == 0
    assert Path("m.engine").read_text().split()[::2] == [
        "--minShapes=frame:1x4x4x3",
        "--maxShapes=frame:1x30x30x3",
    ]
    done, made, calls = detect(infer, (5, 7), (21, 4))
    assert done.stdout.count("dog") == 2, done.stderr
    np.testing.assert_equal(calls, [{"frame": frame[None]} for frame in made])


@pytest.mark.parametrize(("size", "message"), [((40, 40), "up to 3,600"), ((1, 100), "Resize")])
def test_a_frame_that_a_detector_cannot_take_gets_one_line(infer, build, size, message):
    build(1)
    done, _, _ = detect(infer, size)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_a_stored_detector_is_described(build, shell, tmp_path):
    stored = tmp_path / "stored.onnx"
    stored.write_bytes((REPOSITORY / "tests/released/cdd8146/detector.onnx").read_bytes())
    assert shell.run("jetpack4/build.sh", stored).returncode == 0
    model = detector.read(stored)
    assert detector.parse((tmp_path / "stored.engine.detector.json").read_text(), "") == model
    assert "--maxShapes=frame:1x{}x{}x3".format(*model.max_frame) in shell.calls("trtexec")[0]


def test_given_shapes_are_kept_and_a_wrong_batch_is_refused(build, shell, tmp_path):
    for batch, options, message in [
        (2, ["--batch", "3"], "a fixed batch of 2"),
        ("n", ["--batch", "0"], "0 is not a batch"),
        ("n", ["--batch", "2", "--shapes=frame:2x8"], "given no shapes"),
    ]:
        done = build(batch, *options)
        assert done.returncode == 1 and message in done.stderr
    assert not shell.calls("cmake") and not list(tmp_path.glob("m.engine*"))
    assert build(1, "--optShapes=frame:1x8").returncode == 0
    assert (tmp_path / "m.engine").read_text() == "--optShapes=frame:1x8\n"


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
