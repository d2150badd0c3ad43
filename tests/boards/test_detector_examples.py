"""The examples in jetson/ on a whole detector. Programs that only a board has are stood in for."""

import configparser
import http.server
import json
import os
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.device.conftest import fake_engine, fake_gpu, real_engine  # noqa: F401
from tests.device.models import MODELS
from trt_deform import Detector
from trt_deform.library import backend
from trt_deform.system import toolchain

from .shell import JETSON
from .test_examples import triton_config

# ruff: noqa: F811

#: What the parser uses of DeepStream's header.
DEEPSTREAM = """
#include <vector>
enum NvDsInferDataType { FLOAT, HALF, INT8, INT32 };
struct NvDsInferLayerInfo {
  NvDsInferDataType dataType; struct { unsigned numElements; } inferDims;
  const char* layerName; void* buffer;
};
struct NvDsInferNetworkInfo { unsigned width, height; };
struct NvDsInferParseDetectionParams { std::vector<float> perClassPreclusterThreshold; };
struct NvDsInferObjectDetectionInfo {
  unsigned classId; float left, top, width, height, detectionConfidence;
};
#define CHECK_CUSTOM_PARSE_FUNC_PROTOTYPE(name)
"""
NVINFER = """
#include <cstdio>
#include <dlfcn.h>
#include "nvdsinfer_custom_impl.h"
using Objects = std::vector<NvDsInferObjectDetectionInfo>;
using Parse = bool(const std::vector<NvDsInferLayerInfo>&, const NvDsInferNetworkInfo&,
                   const NvDsInferParseDetectionParams&, Objects&);
int main(int, char** argv) {
  auto parse = (Parse*)dlsym(dlopen(argv[1], RTLD_LAZY), argv[2]);
  float boxes[] = {1,-2, 4, 9, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1}, scores[] = {.9, .8, .2, .9};
  int labels[] = {1, 7, 0, 0}, count = 3;
  Objects found;
  if (!parse({{INT32, {1}, "count", &count}, {FLOAT, {4}, "scores", scores},
              {INT32, {4}, "labels", labels}, {FLOAT, {16}, "boxes", boxes}}, {8, 6}, {{.3, .3}},
             found) || parse({}, {}, {}, found)) return 1;
  for (auto& o : found)
    printf("%u %g %g %g %g %g\\n", o.classId, o.detectionConfidence,
           o.left, o.top, o.width, o.height);
}
"""


@pytest.fixture
def board(shell):
    shell.environment.update(PYTHON=sys.executable, PYTHONPATH=str(JETSON.parent))
    return shell


def test_deepstream_gets_a_parser_that_loads_the_plugins(board, fake_engine, tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    headers = tmp_path / "sources/includes"
    headers.mkdir(parents=True)
    (headers / "nvdsinfer_custom_impl.h").write_text(DEEPSTREAM)
    board.environment["DEEPSTREAM"] = str(tmp_path)
    library = 'int puts(const char*); __attribute__((constructor)) void f() { puts("plugins"); }'
    board.stub("trt-deform", f"echo '{library}' | gcc -xc -shared -fPIC - -o \"$3\"")
    board.stub("gst-launch-1.0")
    refused = board.run("deepstream/detect.sh", fake_engine("detector"), __file__)
    assert refused.returncode == 1 and "--frame-type float32" in refused.stderr
    engine = fake_engine("float_detector")
    done = board.run("deepstream/detect.sh", engine, __file__)
    assert done.returncode == 0, done.stderr
    folder, config = Path(f"{engine}.deepstream"), configparser.ConfigParser()
    (words,) = board.calls("gst-launch-1.0")
    assert {f"config-file-path={folder}/nvinfer.txt", "height=32", "width=48"} <= set(words)
    config.read(folder / "nvinfer.txt")
    values = config["property"]
    assert (values["infer-dims"], values["num-detected-classes"]) == ("3;32;48", "2")
    assert (folder / values["model-engine-file"]).read_bytes() == engine.read_bytes()
    assert (folder / values["labelfile-path"]).read_text() == "cat\ntraffic light\n"
    command = ["g++", "-xc++", "-", f"-I{headers}", "-ldl", "-o", tmp_path / "nvinfer"]
    subprocess.run(command, input=NVINFER, text=True, check=True)
    command = [command[-1], folder / values["custom-lib-path"], values["parse-bbox-func-name"]]
    assert subprocess.check_output(command, text=True) == "plugins\n1 0.9 1 0 3 6\n"


def test_triton_is_configured_and_its_client_prints_boxes(board, fake_engine, tmp_path, capsys):
    for name in ("trt-deform", "tritonserver"):
        board.stub(name)
    engine = fake_engine("small_detector")
    assert board.run("triton/serve.sh", engine).returncode == 0
    assert f"--model-repository={engine}.triton/models" in board.calls("tritonserver")[0]
    folder = Path(f"{engine}.triton/models/detector")
    assert (folder / "1/model.plan").read_bytes() == engine.read_bytes()
    config, model = triton_config(folder / "config.pbtxt"), MODELS["small_detector"]
    assert [(tensor.name, tuple(tensor.dims)) for tensor in config.output] == [*model.OUTPUT_SHAPES]
    as_json = pytest.importorskip("google.protobuf.json_format").MessageToDict

    class Triton(http.server.BaseHTTPRequestHandler):
        def answer(self, path, body):
            self.send_response(200 if self.path == f"/v2/models/{config.name}/{path}" else 404)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.answer("config", as_json(config, preserving_proto_field_name=True))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            start = int(self.headers["Inference-Header-Content-Length"])
            (given,) = json.loads(body[:start])["inputs"]
            data = body[start:][: given["parameters"]["binary_data_size"]]
            frame = np.frombuffer(data, given["datatype"].lower()).reshape(given["shape"])
            outputs = [
                {
                    "name": n,
                    "shape": np.shape(a),
                    "data": np.array(a, model.outputs[n]).ravel().tolist(),
                }
                for n, a in model.compute(**{given["name"]: frame}).items()
            ]
            self.answer("infer", {"outputs": outputs})

    pytest.importorskip("PIL.Image").new("RGB", (48, 32), "red").save(tmp_path / "a.png")
    client = runpy.run_path(str(JETSON / "triton/client.py"))["main"]
    with http.server.HTTPServer(("127.0.0.1", 0), Triton) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            client([str(tmp_path / "a.png"), "--url", f"http://127.0.0.1:{server.server_port}"])
        finally:
            server.shutdown()
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  traffic light 0.900 6.0 4.0 24.0 12.0",
        "  cat 0.500 24.0 16.0 42.0 32.0",
    ]


@pytest.fixture
def video(tmp_path):
    """The example's names, and a video that is red but for its second frame."""
    cv2, path = pytest.importorskip("cv2"), str(tmp_path / "v.avi")
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 12, (96, 64))
    for number in range(6):
        writer.write(np.full((64, 96, 3), (255, 0, 0) if number == 1 else (0, 0, 255), np.uint8))
    writer.release()
    return runpy.run_path(str(JETSON / "video.py"))["main"].__globals__, path


@pytest.mark.parametrize("name", ["detector", "small_detector"])
def test_boxes_are_drawn_on_a_video(fake_engine, video, tmp_path, capsys, name):
    (example, source), output = video, str(tmp_path / "out.avi")
    example["main"]([str(fake_engine(name)), source, "-o", output, "--frames", "4"])
    summary = capsys.readouterr().out.splitlines()[-1]
    assert summary.startswith("4 frames, ")
    assert all(part in summary for part in ("frames a second", "capture", "inference", "drawing"))
    drawn = [frame[50, 84, 1] > 60 for frame in example["frames"](output)]  # on the cat's edge
    assert drawn == [True, False, True, True]


def test_the_three_stages_overlap_and_a_failure_ends_them(fake_engine, video, monkeypatch):
    example, source = video
    together = threading.Barrier(3, timeout=10)

    def meeting(function, at):
        calls = iter(range(9))

        def call(*arguments):
            if next(calls) == at:
                together.wait()
            return function(*arguments)

        return call

    monkeypatch.setattr(example["cv2"], "cvtColor", meeting(example["cv2"].cvtColor, 2))
    monkeypatch.setattr(Detector, "__call__", meeting(Detector.__call__, 1))
    monkeypatch.setitem(example, "draw", meeting(example["draw"], 0))
    threads, engine = threading.active_count(), str(fake_engine("detector"))
    example["main"]([engine, source])
    with pytest.raises(SystemExit, match="Cannot read a frame"):
        example["main"]([engine, f"{source}.absent"])
    assert threading.active_count() == threads


def compile_detect(headers, *options):
    command = [toolchain.find_nvcc().path, "-std=c++17", "-isystem", headers, *options]
    subprocess.run([*command, "-Xcompiler=-Wall,-Werror", JETSON / "cpp/detect.cpp"], check=True)


def test_the_cpp_program_compiles_against_each_tensorrt(tmp_path):
    sets = os.environ.get("TRT_DEFORM_HEADER_SETS") or pytest.skip(
        "TRT_DEFORM_HEADER_SETS does not name a folder of TensorRT header sets"
    )
    folders = [path.parent for path in Path(sets).glob("**/NvInfer.h")]
    assert folders
    for folder in folders:
        compile_detect(folder, "-c", "-Xcompiler=-fsyntax-only", "-o", tmp_path / "detect.o")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["detector", "float_detector"])
def test_the_cpp_program_prints_the_boxes(real_engine, tmp_path, name):
    tensorrt = toolchain.bound_tensorrt()
    headers = toolchain.find_headers(tensorrt) or pytest.skip("needs TensorRT's headers")
    program, frame = tmp_path / "detect", np.full((32, 48, 3), (255, 0, 0), np.uint8)
    link = f"-Xlinker={tensorrt.path},-rpath,{tensorrt.path.parent},--allow-shlib-undefined"
    compile_detect(headers.path, link, "-ldl", "-o", program)
    (tmp_path / "a.ppm").write_bytes(b"P6\n# a comment\n48 32\n255\n" + frame.tobytes())
    command = [program, backend.load_plugins(0).path, real_engine(name), tmp_path / "a.ppm"]
    assert subprocess.check_output(command, text=True, timeout=120).splitlines() == [
        "1 0.900 6.0 4.0 24.0 12.0",
        "0 0.500 24.0 16.0 42.0 32.0",
    ]
