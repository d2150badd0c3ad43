"""Real parses and builds: by TensorRT-RTX with no GPU, or by whichever TensorRT has a GPU."""

import hashlib
import json
import logging
import signal
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest

from tests import released
from tests.data import REPOSITORY
from tests.device import onnx_writer
from tests.device.models import MODELS, OPERATORS, conv_inputs, relative_error
from tests.device.onnx_writer import node
from trt_deform import BuildError, Engine, InputError, SetupError, build_engine, reference
from trt_deform.building import builder, parsing, progress
from trt_deform.cli import main
from trt_deform.formats import detector, engine_file, examples
from trt_deform.library import backend
from trt_deform.operators import nodes
from trt_deform.system import driver


@pytest.fixture(autouse=True)
def trt():
    try:
        module = backend.tensorrt()
    except SetupError:
        pytest.skip("needs TensorRT or TensorRT-RTX")
    if not backend.is_rtx(module) and not driver.device_count():
        pytest.skip("only TensorRT-RTX builds without a GPU")
    return module


def write(folder, op, inputs, attributes, constants=("weight", "shapes")):
    constants = [name for name in constants if name in inputs]
    (folder / "m.onnx").write_bytes(onnx_writer.plugin_model(op, inputs, constants, attributes))
    return folder / "m.onnx"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("op", OPERATORS)
def test_each_operator_builds(tmp_path, op, dtype):
    inputs, attributes = OPERATORS[op](dtype)
    path = build_engine(write(tmp_path, op, inputs, attributes), fp16=dtype == np.float16)
    plan, record = engine_file.read(path)
    assert op.encode() in plan
    if op == nodes.AGGREGATE:
        assert np.float32(attributes["offset_scale"]).tobytes() in plan
    assert (record.fp16, record.tensorrt) == (dtype == np.float16, backend.version())


def test_shapes_default_to_the_examples(tmp_path, caplog, capsys):
    model = MODELS["layers"]
    onnx = model.write(tmp_path / "m.onnx")
    examples.save(onnx, examples.Examples([model.case(conv_inputs(n)) for n in (2, 1, 3)]))
    record = json.loads(engine_file.record_path(build_engine(onnx)).read_text())
    assert record["shapes"]["x"] == [[1, 8, 5, 6], [2, 8, 5, 6], [3, 8, 5, 6]]
    assert (record["version"], record["onnx"]) == (2, "m.onnx")
    assert record["onnx_sha256"] == hashlib.sha256(onnx.read_bytes()).hexdigest()
    assert "No shapes given" in caplog.text
    assert "Building m.onnx: done in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": (0, 1)}, "stride"),
        ({"stride": (1, 1, 1)}, "stride"),
        ({"groups": 0.5}, "groups"),
        ({"offset_groups": 2}, "offset"),
    ],
)
def test_a_plugins_refusal_is_reported_and_keeps_the_old_engine(tmp_path, change, message, capfd):
    inputs, attributes = OPERATORS[nodes.CONV](np.float32)
    (tmp_path / "m.engine").write_text("old")
    with pytest.raises(BuildError, match=f"m.onnx: TrtDeformConv.*{message}"):
        build_engine(write(tmp_path, nodes.CONV, inputs, {**attributes, **change}))
    assert (tmp_path / "m.engine").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2
    assert "builder.py" not in capfd.readouterr().err


def test_a_large_convolution_builds_with_a_small_workspace(tmp_path):
    inputs = {
        "x": np.broadcast_to(np.float32(0), (4, 64, 256, 256)),
        "offset": np.broadcast_to(np.float32(0), (4, 18, 256, 256)),
        "weight": np.ones((64, 3, 3, 64), np.float32),
    }
    onnx = write(tmp_path, nodes.CONV, inputs, {"padding": (1, 1, 1, 1)})
    plan, _ = engine_file.read(build_engine(onnx, workspace=64 << 20))
    assert inputs["weight"].tobytes() in plan


def test_ctrl_c_stops_a_build_although_tensorrt_swallows_exceptions(tmp_path, caplog):
    class Interrupt(logging.Handler):
        def emit(self, _):
            log.removeHandler(self)
            signal.raise_signal(signal.SIGINT)

    def parse(*arguments):
        log.addHandler(Interrupt())
        real_parse(*arguments)

    model, log, real_parse = MODELS["image"], logging.getLogger("trt_deform"), parsing.parse
    caplog.set_level(logging.DEBUG, "trt_deform")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(parsing, "parse", parse), pytest.raises(KeyboardInterrupt):
        build_engine(model.write(tmp_path / "m.onnx"), shapes=model.shapes)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_the_block_size_argument_wins_over_the_environment(tmp_path, monkeypatch):
    onnx = write(tmp_path, nodes.ATTN, *OPERATORS[nodes.ATTN](np.float32))
    monkeypatch.setenv("TRT_DEFORM_BLOCK_SIZE", "many")
    with pytest.raises(BuildError, match="TRT_DEFORM_BLOCK_SIZE is 'many'") as caught:
        build_engine(onnx)
    assert caught.value.remedy.startswith("Set it to auto")
    assert engine_file.read_record(build_engine(onnx, block_size=128)).block_size == "128"


def test_an_unknown_op_is_named(tmp_path):
    spec = "float32", (1,)
    graph = onnx_writer.model([node("Mystery", ["x"], ["y"])], {"x": spec}, {"y": spec})
    (tmp_path / "m.onnx").write_bytes(graph)
    with pytest.raises(BuildError, match=r"(?s)could not parse.*Mystery"):
        build_engine(tmp_path / "m.onnx")


@pytest.mark.parametrize("op", OPERATORS)
def test_each_operator_of_an_fp32_graph_builds_in_fp16(tmp_path, op):
    source = write(tmp_path, op, *OPERATORS[op](np.float32))
    before = source.read_bytes()
    assert engine_file.read_record(build_engine(source, fp16=True)).fp16
    assert source.read_bytes() == before


@released.each("*.onnx")
def test_a_released_file_builds_in_fp16_when_strongly_typed(path, tmp_path, trt):
    if not backend.is_rtx(trt):
        pytest.skip("tests/engines builds these on a GPU")
    assert main(["build", str(path), "--fp16", "--quiet", "-o", str(tmp_path / "m.engine")]) == 0
    assert engine_file.read_record(tmp_path / "m.engine").fp16


def test_a_strongly_typed_fp16_engine_holds_fp16_weights(tmp_path, trt):
    if hasattr(trt.BuilderFlag, "FP16"):
        pytest.skip("a weakly typed TensorRT may choose FP32")
    inputs, attributes = OPERATORS[nodes.CONV](np.float32)
    source = write(tmp_path, nodes.CONV, inputs, attributes)
    forms = [inputs["weight"].astype(kind).tobytes() for kind in (np.float32, np.float16)]
    for fp16 in (False, True):
        plan, _ = engine_file.read(build_engine(source, fp16=fp16))
        assert [form in plan for form in forms] == [not fp16, fp16]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 100}, "not a block size"),
        ({"workspace": -1}, "not a workspace limit"),
        ({"tactic_sources": ["magic"]}, "Unknown tactic sources"),
        ({"engine_path": "m.onnx"}, "would overwrite"),
        ({"engine_path": "m.onnx/m.engine"}, "Cannot write"),
        ({"timing_cache": "m.onnx"}, "would overwrite an ONNX file"),
        ({"timing_cache": "m.engine"}, "would overwrite one of its own"),
        ({"timing_cache": "m.engine.json"}, "name of an engine's side file"),
        ({"engine_path": "."}, "Cannot write"),
    ],
)
def test_a_wrong_request_is_refused_at_once(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        build_engine(MODELS["image"].write(tmp_path / "m.onnx"), **options)


PARSE_DAMAGED = """
import sys
import time
from pathlib import Path
from tests.device.formats.test_files import damaged
from tests.device.models import MODELS
from trt_deform import Error
from trt_deform.building import builder, parsing, progress
from trt_deform.formats import onnx_file
from trt_deform.library import backend

path, trt, refused = Path(sys.argv[1]), backend.tensorrt(), 0
backend.load_plugins(0)
maker = trt.Builder(backend.logger())
whole = MODELS["layers"].write(path).read_bytes()
for data in damaged(whole, 3000):
    path.write_bytes(data)
    try:
        graph = onnx_file.read(path)
        network = builder._network(trt, maker)
        parsing.parse(trt.OnnxParser(network, backend.logger()), path, graph)
    except Error:
        refused += 1
print(refused)
"""


def test_no_damage_that_the_reader_lets_through_crashes_the_parser(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PARSE_DAMAGED, tmp_path / "m.onnx"],
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=200,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert int(done.stdout.split()[-1]) > 2000


@pytest.mark.gpu
def test_the_timing_cache_is_kept_and_a_damaged_one_replaced(tmp_path, caplog):
    model, cache = MODELS["image"], tmp_path / "timings"
    onnx = model.write(tmp_path / "m.onnx")
    for expected_notices in (0, 0, 1):
        if expected_notices:
            cache.write_bytes(b"?" * 100)
        build_engine(onnx, shapes=model.shapes, timing_cache=cache)
        assert caplog.text.count("Replacing the timing cache") == expected_notices
        assert cache.read_bytes().strip(b"?")


@pytest.mark.gpu
def test_the_block_size_is_stored_and_can_be_replaced_when_loading(tmp_path):
    inputs, attributes = OPERATORS[nodes.ATTN](np.float32)
    expected = reference.compute(nodes.ATTN, list(inputs.values()), attributes)
    path = build_engine(write(tmp_path, nodes.ATTN, inputs, attributes), block_size=128)
    for given, used in [(None, 128), (256, 256)]:
        with Engine(path, block_size=given) as engine:
            assert [plan["block_size"] for plan in engine.plans] == [used]
            outputs = engine({name: inputs[name] for name in engine.inputs})
        assert relative_error(outputs["y"], expected) < 1e-5


@pytest.mark.gpu
def test_an_input_whose_values_are_a_shape(tmp_path):
    inputs = {"x": ("float32", (2, 6)), "size": ("int32", (2,))}
    graph = [node("Reshape", ["x", "size"], ["y"])]
    onnx, x = tmp_path / "m.onnx", np.arange(12, dtype=np.float32).reshape(2, 6)
    onnx.write_bytes(onnx_writer.model(graph, inputs, {"y": ("float32", None)}))
    cases = [examples.Case({"x": x, "size": np.int32([-1, n])}, {}) for n in (4, 2, 6)]
    examples.save(onnx, examples.Examples(cases))
    with Engine(build_engine(onnx)) as engine:
        assert engine.layers()
        for width in (2, 6, 6, 6, 6, 3):
            assert np.array_equal(engine(x, [-1, width])["y"], x.reshape(-1, width))
        with pytest.raises(InputError, match="cannot take these inputs"):
            engine(x, [-1, 5])
        assert engine.layers()


def test_the_optimization_level_reaches_tensorrt_or_is_said_not_to(tmp_path, trt, caplog):
    onnx = MODELS["layers"].write(tmp_path / "m.onnx")
    with pytest.raises(InputError, match="6 is not an optimization level"):
        build_engine(onnx, optimization_level=6)
    own = trt.Builder(backend.logger())
    config = builder._configure(trt, own, None, builder.Options(optimization_level=1))
    if hasattr(trt.IBuilderConfig, "builder_optimization_level"):
        assert config.builder_optimization_level == 1
    else:
        assert "has no optimization levels" in caplog.text


def test_progress_counts_what_tensorrt_8_times(trt, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    with progress.Progress("Building", True):
        for text in ("--- Timing Runner: a (CaskConvolution)", "Tactic: 1", "--- Timing Runner: b"):
            backend.logger().log(trt.ILogger.VERBOSE, text)
        time.sleep(0.5)
    assert "s, 2 kinds of kernel timed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ([], None),
        (["--max-shapes", "1x3840x3840x3"], [(16, 16), (1080, 1920), (3840, 3840)]),
        (["--max-shapes", "frame:1x720x1280x3"], [(16, 16), (720, 1280), (720, 1280)]),
        (["--shapes", "1x720x1280x3"], [(720, 1280)] * 3),
    ],
)
def test_a_whole_detector_is_built_for_its_frames(tmp_path, options, sizes):
    model = MODELS["detector"]
    assert main(["build", str(model.write(tmp_path / "m.onnx")), "--quiet", *options]) == 0
    record = engine_file.read_record(tmp_path / "m.engine")
    assert detector.parse(record.detector, "it") == model.description
    expected = [(1, *size, 3) for size in sizes] if sizes else model.description.frame_shapes()
    assert record.shapes["frame"] == list(map(list, expected))


@pytest.mark.parametrize("name", ["packed", "float_batch"])
def test_a_whole_detector_is_built_for_a_batch(tmp_path, name):
    path = MODELS[name].write(tmp_path / "m.onnx")
    assert main(["build", str(path), "--quiet", "--batch", "4", "--max-shapes", "1x32x40x3"]) == 0
    record = engine_file.read_record(tmp_path / "m.engine")
    assert record.frames == [[1, 16, 16, 3], [4, 32, 40, 3], [4, 32, 40, 3]]
    packed = {"frame": [[1, 64], [4, 960], [4, 1280]], "frame_layout": [[1, 5], [4, 5], [4, 5]]}
    assert record.shapes == (packed if name == "packed" else {"frame": record.frames})
