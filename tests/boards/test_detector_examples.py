"""DeepStream and Triton with a whole detector. Their programs are stood in for."""

import configparser
import http.server
import json
import runpy
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from trt_deform.formats import engine_file, frames
from trt_deform.formats.detector import Description
from trt_deform.operators.frame import PIXEL_FORMATS

from .shell import JETSON
from .test_examples import triton_config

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


def engine_for(folder, batches=(1, 1, 1), version=2, **settings):
    """An engine's two files. Its frames are from 16x16, through 32x48, to 64x96."""
    model = Description("detr", (8, 8), ("cat", "traffic light"), max_detections=4, **settings)
    sides = [(64,), (1152,), (6144,)] if model.packed else [(16, 16, 3), (32, 48, 3), (64, 96, 3)]
    engine_file.write(
        folder / "m.engine",
        memoryview(b"ptrt plan"),
        **dict.fromkeys(("onnx", "tensorrt", "gpu", "block_size"), ""),
        arch=87,
        fp16=False,
        tf32=False,
        shapes={"frame": [(batch, *side) for batch, side in zip(batches, sides)]},
        detector={**model.to_dict(), "version": version},
    )
    return folder / "m.engine"


def test_deepstream_gets_a_parser_that_loads_the_plugins(board, tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    headers = tmp_path / "sources/includes"
    headers.mkdir(parents=True)
    (headers / "nvdsinfer_custom_impl.h").write_text(DEEPSTREAM)
    board.environment["DEEPSTREAM"] = str(tmp_path)
    library = 'int puts(const char*); __attribute__((constructor)) void f() { puts("plugins"); }'
    board.stub("trt-deform", f"echo '{library}' | gcc -xc -shared -fPIC - -o \"$3\"")
    board.stub("gst-launch-1.0")
    engine = engine_for(tmp_path, frame_type="float32")
    done = board.run("deepstream/detect.sh", engine, __file__)
    assert done.returncode == 0, done.stderr
    folder, config = Path(f"{engine}.deepstream"), configparser.ConfigParser()
    (words,) = board.calls("gst-launch-1.0")
    assert {f"config-file-path={folder}/nvinfer.txt", "height=32", "width=48"} <= set(words)
    assert {"batch-size=1", "enable-padding=0", "video-sink=fakesink"} <= set(words)
    assert "nvmultistreamtiler" not in words
    config.read(folder / "nvinfer.txt")
    values = config["property"]
    assert (values["infer-dims"], values["num-detected-classes"]) == ("3;32;48", "2")
    assert (folder / values["model-engine-file"]).read_bytes() == engine.read_bytes()
    assert (folder / values["labelfile-path"]).read_text() == "cat\ntraffic light\n"
    command = ["g++", "-xc++", "-", f"-I{headers}", "-ldl", "-o", tmp_path / "nvinfer"]
    subprocess.run(command, input=NVINFER, text=True, check=True)
    command = [command[-1], folder / values["custom-lib-path"], values["parse-bbox-func-name"]]
    assert subprocess.check_output(command, text=True) == "plugins\n1 0.9 1 0 3 6\n"


@pytest.fixture
def deepstream(board):
    for name in ("trt-deform", "g++", "gst-launch-1.0"):
        board.stub(name)
    return lambda *arguments: board.run("deepstream/detect.sh", *arguments)


@pytest.mark.parametrize("batches", [(1, 2, 4), (4, 4, 4)])
def test_deepstreams_sources_share_a_batch(deepstream, board, tmp_path, batches):
    engine = engine_for(tmp_path, batches, frame_type="float32", resize="letterbox")
    video = tmp_path / "a kitchen sink"
    video.touch()
    done = deepstream(engine, __file__, "rtsp://camera.invalid/1", video, "nv3dsink")
    assert done.returncode == 0, done.stderr
    (words,) = board.calls("gst-launch-1.0")
    assert [word for word in words if word.startswith(("location=", "uri=", "mux."))] == [
        *(f"location={__file__}", "mux.sink_0", "uri=rtsp://camera.invalid/1", "mux.sink_1"),
        *(f"location={video}", "mux.sink_2"),
    ]
    assert {"batch-size=3", "live-source=1", "enable-padding=1", "video-sink=nv3dsink"} < {*words}
    assert " ! nvmultistreamtiler rows=2 columns=2 ! nvvideoconvert ! " in " ".join(words)
    assert "\nbatch-size=4\n" in Path(f"{engine}.deepstream/nvinfer.txt").read_text()


@pytest.mark.parametrize(
    ("settings", "last", "message"),
    [
        ({"packed": True}, __file__, "--frame-type float32"),
        ({"version": 1}, __file__, "--frame-type float32"),
        ({"version": 1, "frame_type": "float32"}, __file__, "`trt-deform rewrite`"),
        ({"frame_type": "float32"}, "absent.mp4", "absent.mp4: No such file"),
    ],
    ids=["packed", "stored bytes", "stored floats", "absent"],
)
def test_deepstream_is_not_started_in_vain(deepstream, board, tmp_path, settings, last, message):
    done = deepstream(engine_for(tmp_path, **settings), __file__, last)
    assert done.returncode == 1 and message in done.stderr
    assert not board.calls("gst-launch-1.0")


def respond(config, inputs, wanted, order):
    """As Triton would. A frame's first box is its last pixel in RGB and its width."""
    slots, first = len(inputs["frame"]), [-1] * (config.max_batch_size > 0)
    assert list(inputs) == [tensor.name for tensor in config.input]
    for tensor in config.input:
        dims, shape = [*first, *tensor.dims], inputs[tensor.name].shape
        assert len(dims) == len(shape) and all(a in (-1, b) for a, b in zip(dims, shape))
    found = {
        tensor.name: np.zeros([slots] * len(first) + [*tensor.dims], int)
        for tensor in config.output
        if not wanted or {"name": tensor.name} in wanted
    }
    found["scores"] = found["scores"] + [0.9, 0.2, 0.9, 0.9]
    for slot in range(slots):
        if "frame_layout" in inputs:
            assert 64 <= inputs["frame"].shape[1] <= 6144
            height, _, format, *_ = inputs["frame_layout"][slot]
            if not height:
                continue
            order = PIXEL_FORMATS[format]
        (frame,) = frames.frames_in({name: x[slot : slot + 1] for name, x in inputs.items()})
        found["boxes"][slot, 0] = *frame[-1, -1, :: -1 if order == "bgr" else 1], frame.shape[1]
        found["labels"][slot], found["count"][slot] = 1, 2
    return [{"name": n, "shape": x.shape, "data": x.ravel().tolist()} for n, x in found.items()]


@contextmanager
def triton(config, order="rgb", together=1):
    """Its address, and the requests' inputs. It answers once it has `together` requests."""
    as_json = pytest.importorskip("google.protobuf.json_format").MessageToDict
    requests, queue = [], threading.Barrier(together, timeout=10)

    class Triton(http.server.BaseHTTPRequestHandler):
        def answer(self, path, body):
            self.send_response(200 if self.path == f"/v2/models/{config.name}/{path}" else 404)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.answer("config", as_json(config, preserving_proto_field_name=True))

        def do_POST(self):
            header = self.rfile.read(int(self.headers["Inference-Header-Content-Length"]))
            inputs = {}
            for given in json.loads(header)["inputs"]:
                data = self.rfile.read(given["parameters"]["binary_data_size"])
                dtype = given["datatype"].lower().replace("fp", "float")
                inputs[given["name"]] = np.frombuffer(data, dtype).reshape(given["shape"])
            requests.append(inputs)
            queue.wait()
            wanted = json.loads(header).get("outputs")
            self.answer("infer", {"outputs": respond(config, inputs, wanted, order)})

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Triton) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.fixture
def serve(board, tmp_path):
    """Runs serve.sh on an engine, and gives the configuration."""

    def serve(*batches, **settings):
        for name in ("trt-deform", "tritonserver"):
            board.stub(name)
        engine = engine_for(tmp_path, *batches, **settings)
        assert board.run("triton/serve.sh", engine).returncode == 0
        assert f"--model-repository={engine}.triton/models" in board.calls("tritonserver")[0]
        folder = Path(f"{engine}.triton/models/detector")
        assert (folder / "1/model.plan").read_bytes() == engine.read_bytes()
        return triton_config(folder / "config.pbtxt")

    return serve


def ask(url, folder, *sizes):
    """Runs the client on an image of each size. It gives them, and what should be printed."""
    image, made, lines = pytest.importorskip("PIL.Image"), [], []
    for number, size in enumerate(sizes):
        made.append(np.random.default_rng(number).integers(256, size=(*size, 3), dtype=np.uint8))
        image.fromarray(made[-1]).save(folder / f"{number}.png")
        box = " ".join(f"{value}.0" for value in (*made[-1][-1, -1], size[1]))
        lines += [str(folder / f"{number}.png"), f"  traffic light 0.900 {box}"]
    runpy.run_path(str(JETSON / "triton/client.py"))["main"]([*lines[::2], "--url", url])
    return made, lines


def tensors(config):
    names = config.input[0].DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    return {x.name: (names[x.data_type].name[5:], *x.dims) for x in (*config.input, *config.output)}


def test_triton_joins_requests_of_one_size_for_a_dynamic_engine(serve, tmp_path, capsys):
    config = serve((1, 3, 3), packed=True)
    assert config.max_batch_size == 3 and config.HasField("dynamic_batching")
    assert tensors(config) == {
        "frame": ("INT32", -1),
        "frame_layout": ("INT32", 5),
        "boxes": ("FP32", 4, 4),
        "scores": ("FP32", 4),
        "labels": ("INT32", 4),
        "count": ("INT32", 1),
    }
    with triton(config, together=3) as (url, requests):
        made, lines = ask(url, tmp_path, *[(21, 33)] * 3)
    assert capsys.readouterr().out.splitlines() == lines
    model = Description("detr", (8, 8), ("cat",), packed=True)
    wanted = [frames.inputs_for([frame], model) for frame in made]
    np.testing.assert_equal(
        *(sorted(x, key=lambda r: r["frame"][0, 0]) for x in (requests, wanted))
    )


@pytest.mark.parametrize(
    ("batch", "settings", "frame", "count", "calls"),
    [
        (2, {"packed": True, "frame_order": "bgr"}, ("INT32", 2, -1), (2, 1), 3),
        (2, {"frame_type": "float32"}, ("FP32", 2, -1, -1, 3), (2, 1), 4),
        (1, {"version": 1, "frame_order": "bgr"}, ("UINT8", 1, -1, -1, 3), (1,), 5),
    ],
)
def test_triton_is_sent_a_fixed_batch_whole(
    serve, tmp_path, capsys, batch, settings, frame, count, calls
):
    config = serve((batch,) * 3, **settings)
    assert config.max_batch_size == 0 and not config.HasField("dynamic_batching")
    assert (tensors(config)["frame"], tensors(config)["count"]) == (frame, ("INT32", *count))
    with triton(config, settings.get("frame_order")) as (url, requests):
        _, lines = ask(url, tmp_path, (20, 30), (20, 30), (17, 31), (64, 96), (3, 3))
    assert capsys.readouterr().out.splitlines() == lines
    assert len(requests) == calls


def test_triton_is_told_of_further_outputs_and_asked_for_the_boxes(serve, tmp_path, capsys):
    config = serve((1, 3, 3), 3, packed=True, masks={"crop": True}, extras=("keypoints",))
    assert list(tensors(config))[6:] == ["mask_coefficients", "mask_prototypes", "keypoints"]
    with triton(config) as (url, _):
        _, lines = ask(url, tmp_path, (21, 33))
    assert capsys.readouterr().out.splitlines() == lines


def test_tritons_client_refuses_a_frame_that_is_too_large(serve, tmp_path):
    with triton(serve(packed=True)) as (url, requests), pytest.raises(SystemExit, match="24,576"):
        ask(url, tmp_path, (100, 100))
    assert not requests
