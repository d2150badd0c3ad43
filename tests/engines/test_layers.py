"""Networks of a few layers in real engines, against the float64 reference."""

import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.gpu import relative_error
from benchmarks.workloads import Workload
from tests.device import onnx_writer
from tests.device.onnx_writer import node
from tests.engines.layer_types import TIMED, assert_plugins_ran_in_fp16
from tests.kernels import cases
from trt_deform import BuildError, Engine, build_engine, reference, verify
from trt_deform.formats import engine_file, examples
from trt_deform.library import backend
from trt_deform.operators import nodes

pytestmark = pytest.mark.gpu
each_type = pytest.mark.parametrize("dtype", ["float32", "float16"])


def named(case):
    return {f"in{i}": array for i, array in enumerate(case.inputs)}


def build(tmp_path, model, **options):
    (tmp_path / "m.onnx").write_bytes(model)
    return build_engine(tmp_path / "m.onnx", progress=False, **options)


def build_case(tmp_path, case, dynamic=None, **options):
    model = onnx_writer.plugin_model(case.op, named(case), (), case.attributes, dynamic)
    fp16 = case.inputs[0].dtype == np.float16
    path = build(tmp_path, model, fp16=fp16, **options)
    if fp16 and case.op in nodes.DEFORMABLE:
        assert_plugins_ran_in_fp16(path)
    return path


def check(engine, case):
    error = relative_error(engine(named(case))["y"], case.expected())
    assert error <= cases.TOLERANCE[case.inputs[0].dtype]


@each_type
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("op", [op for op in cases.RANDOM if "int8" not in op])
@pytest.mark.usefixtures("fp16_plugins")
def test_one_node(tmp_path, op, seed, dtype):
    case = cases.RANDOM[op](dtype, seed)
    if dtype == "float32":
        inputs = [x.astype(dtype) if x.dtype == np.float16 else x for x in case.inputs]
        case = Workload(case.op, inputs, case.attributes)
    # The builder may take FP32 offsets down to FP16, so give it values that both types hold.
    elif op != "attn" or case.attributes["reference_mode"]:
        for array in case.inputs[1:4]:
            array[...] = array.astype(np.float16)
    with Engine(build_case(tmp_path, case)) as engine:
        check(engine, case)


@each_type
@pytest.mark.usefixtures("fp16_plugins")
def test_smallest_and_largest_shapes_alternate(tmp_path, dtype):
    small, usual, large = (
        cases.conv(dtype, shape) for shape in ((1, 16, 4, 5), (2, 16, 20, 20), (48, 16, 37, 41))
    )
    maps = ("in0", "in1", "in2")
    shapes = {name: [named(case)[name].shape for case in (small, usual, large)] for name in maps}
    dynamic = {name: {0: "n", 2: "h", 3: "w"} for name in maps}
    with Engine(build_case(tmp_path, usual, dynamic, shapes=shapes)) as engine:
        for case in (small, large, small, usual, large):
            check(engine, case)


@pytest.mark.parametrize("source", ["constant", "input", "shape"])
def test_int64_level_shapes(tmp_path, source):
    case = cases.attn("float32", levels=[(9, 11)])
    value, shapes, locations, weights = case.inputs
    inputs = {"value": value, "locations": locations, "weights": weights}
    constants, graph, options = {}, [], {}
    if source == "constant":
        constants["wide"] = np.int64(shapes)
    elif source == "input":
        inputs["wide"] = np.int64(shapes)
    else:
        inputs["map"] = np.zeros((9, 11), np.float32)
        constants["row"] = np.int64([1, 2])
        graph = [node("Shape", ["map"], ["size"]), node("Reshape", ["size", "row"], ["wide"])]
        options["shapes"] = {"map": [(1, 1), (5, 5), (9, 11)]}
    graph += [
        node("Cast", ["wide"], ["shapes"], to=onnx_writer.TYPES["int32"]),
        node(nodes.ATTN, ["value", "shapes", "locations", "weights"], ["y"], **case.attributes),
    ]
    specs = {**inputs, "map": ("float32", ("h", "w"))} if source == "shape" else inputs
    model = onnx_writer.model(graph, specs, {"y": ("float32", None)}, constants)
    with Engine(build(tmp_path, model, **options)) as engine:
        for _ in range(3):  # later calls may replay a graph
            assert relative_error(engine(inputs)["y"], case.expected()) <= 1e-5


def test_fp16_build_keeps_locations_in_fp32(tmp_path):
    case = cases.FIELD["locations near 1"]("float16")
    inputs = named(case)
    assert inputs["in2"].dtype == np.float32
    graph = [
        node("Mul", ["in2", "two"], ["doubled"], name=f"{nodes.FP32_PREFIX}double"),
        node("Sub", ["doubled", "in2"], ["locations"], name=f"{nodes.FP32_PREFIX}restore"),
        node(nodes.ATTN, ["in0", "in1", "locations", "in3"], ["y"], **case.attributes),
    ]
    model = onnx_writer.model(graph, inputs, {"y": ("float16", None)}, {"two": np.float32(2)})
    path = build(tmp_path, model, fp16=True)
    assert_plugins_ran_in_fp16(path)
    with Engine(path) as engine:
        assert relative_error(engine(inputs)["y"], case.expected()) <= 1e-3


def test_one_fp16_cast_leaves_the_rest_of_the_engine_in_fp32(tmp_path):
    case = cases.attn("float32")
    inputs = named(case)
    graph = [
        node("Cast", ["in3"], ["half"], to=onnx_writer.TYPES["float16"]),
        node("Cast", ["half"], ["weights"], to=onnx_writer.TYPES["float32"]),
        node("Mul", ["in0", "large"], ["value"]),
        node(nodes.ATTN, ["value", "in1", "in2", "weights"], ["y"], **case.attributes),
    ]
    inputs["in3"][...] = inputs["in3"].astype(np.float16)
    model = onnx_writer.model(graph, inputs, {"y": ("float32", None)}, {"large": np.float32(1e6)})
    path = build(tmp_path, model)
    assert not engine_file.read_record(path).fp16
    with pytest.raises(AssertionError, match="ran in FP32"):
        assert_plugins_ran_in_fp16(path)
    with Engine(path) as engine:
        assert relative_error(engine(inputs)["y"], 1e6 * case.expected()) <= 1e-5


def test_fp16_build_keeps_layer_norm_in_fp32(exported, tmp_path):
    """Its inputs deviate by more than 256, so their squares overflow FP16."""
    onnx = exported("wide_layer_norm")
    engine = build_engine(onnx, tmp_path / "m.engine", fp16=True, progress=False)
    assert verify(onnx, engine).passed


def test_tensorrt_8_fuses_the_forms_that_the_exporter_writes(exported, tmp_path):
    onnx = exported("fusable")
    path = build_engine(onnx, tmp_path / "m.engine", fp16=True, progress=False)
    assert verify(onnx, path).passed
    with Engine(path) as engine:
        layers = engine.profile(examples.load(onnx).cases[0].inputs)
    # Later versions give the whole block to their compiler, and name it otherwise.
    if backend.tensorrt().__version__.startswith("8.5"):
        for parts in (("Gemm", "Relu"), ("Gemm", "MatMul/Add"), ("Mul + ", "ReduceSum")):
            assert any(all(part in name for part in parts) for name in layers), list(layers)


@each_type
@pytest.mark.usefixtures("fp16_plugins")
def test_builds_in_a_small_workspace(tmp_path, dtype):
    case = cases.conv(dtype, (4, 64, 256, 256), 64)
    with Engine(build_case(tmp_path, case, workspace=64 << 20)) as engine:
        last = engine(named(case))["y"][3:]
    assert relative_error(last, case.image(3).expected()) <= cases.TOLERANCE[last.dtype]


@pytest.mark.parametrize("block_size", [64, 512])
@pytest.mark.usefixtures("fp16_plugins")
def test_block_size_of_the_build_and_of_the_node(tmp_path, block_size):
    case = cases.conv("float16")
    own = Workload(case.op, case.inputs, {**case.attributes, "block_size": 128})
    for node_case, expected in ((case, block_size), (own, 128)):
        with Engine(build_case(tmp_path, node_case, block_size=block_size)) as engine:
            assert [plan["block_size"] for plan in engine.plans] == [expected]
            check(engine, case)


def test_block_size_that_cannot_launch_is_refused_at_build_time(tmp_path):
    with pytest.raises(BuildError, match=r"(?s)block size 1024.*64, 128, 256, 512"):
        build_case(tmp_path, cases.conv("float16"), block_size=1024)
    assert not (tmp_path / "m.engine").exists()


def test_shapes_that_disagree_are_refused_at_build_time(tmp_path):
    case = cases.conv("float32")
    case.attributes["stride"] = (2, 2)
    with pytest.raises(BuildError, match="offset: expected 2x18x5x6, got 2x18x9x11"):
        build_case(tmp_path, case)


@pytest.mark.usefixtures("fp16_plugins")
def test_a_new_process_reports_the_tuned_plan_and_times_nothing(tmp_path):
    before = backend.load_plugins(0).tuning_count()
    path = build_case(tmp_path, cases.conv("float16", (3, 32, 31, 29)))
    assert backend.load_plugins(0).tuning_count() > before
    program = (
        "from trt_deform.library import backend; "
        "import json, sys, numpy, trt_deform; engine = trt_deform.Engine(sys.argv[1]); "
        "engine({name: numpy.ones(spec.shape) for name, spec in engine.inputs.items()}); "
        "print(json.dumps([engine.plans, backend.load_plugins(0).tuning_count()]))"
    )
    (plan,), tunings = json.loads(subprocess.check_output([sys.executable, "-c", program, path]))
    assert plan["tuned"] and plan["block_size"] > 0 and plan["kernel"]
    assert tunings == 0


def test_no_reformat_around_a_plugin_between_convolutions(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 64, 128, 128), np.float32)
    sizes = {"before": 64, "offsets": 27, "after": 64}
    weights = {k: rng.standard_normal((n, 64, 3, 3), np.float32) / 24 for k, n in sizes.items()}
    filters = rng.standard_normal((64, 3, 3, 64), np.float32) / 24
    pads = (1, 1, 1, 1)
    attributes = {"padding": pads, "mask_mode": 2, "mask_sigmoid": 1, "relu": 1}
    graph = [
        node("Conv", ["x", "before"], ["a"], pads=pads),
        node("Conv", ["a", "offsets"], ["packed"], pads=pads),
        node(nodes.CONV, ["a", "packed", "filters"], ["b"], name="plugin", **attributes),
        node("Conv", ["b", "after"], ["y"], pads=pads),
    ]
    model = onnx_writer.model(
        graph, {"x": x}, {"y": ("float32", None)}, {**weights, "filters": filters}
    )

    def dense(maps, name):
        inputs = [maps, np.zeros((1, 18, 128, 128)), weights[name].transpose(0, 2, 3, 1)]
        return reference.compute(nodes.CONV, inputs, {"padding": pads})

    a = dense(x, "before")
    b = reference.compute(nodes.CONV, [a, dense(a, "offsets"), filters], attributes)
    path = build(tmp_path, model, fp16=True, **TIMED)
    assert_plugins_ran_in_fp16(path)
    with Engine(path) as engine:
        assert relative_error(engine(x=x)["y"], dense(b, "after")) <= 2e-2
        times = engine.profile({"x": x})
    print(times)
    layers = list(times)
    inner = layers[layers.index("a_node") : layers.index("y_node")]
    assert [name for name in inner if "reformat" in name.lower()] == []


def test_damaged_plugin_bytes_give_no_plugin_and_no_crash():
    if backend.load_plugins(0).info["adapter"] != "v2":
        pytest.skip("needs TensorRT 8: only IPluginV2 serialises itself")
    trt, rng = backend.tensorrt(), np.random.default_rng(0)
    creator = trt.get_plugin_registry().get_plugin_creator(nodes.CONV, "1", "")
    whole = bytes(creator.create_plugin("layer", trt.PluginFieldCollection([])).serialize())
    assert creator.deserialize_plugin("layer", whole) is not None
    assert not any(creator.deserialize_plugin("layer", whole[:n]) for n in range(len(whole)))
    loaded = 0
    for _ in range(1000):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(len(whole), size=2)] = rng.integers(256, size=2)
        loaded += creator.deserialize_plugin("layer", damaged.tobytes()) is not None
    assert loaded < 900
