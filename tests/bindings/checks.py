"""What test_versions.py runs with each version's bindings.

Nothing can be built with them, so the builder gets mocks that have only the real classes' members.
"""

import os
from unittest import mock

import numpy as np
import pytest
import tensorrt as trt

from tests.device import fake_tensorrt, onnx_writer
from tests.device.models import OPERATORS
from trt_deform import SetupError
from trt_deform.building import builder
from trt_deform.formats import onnx_file
from trt_deform.library import backend, native, plugin_fields
from trt_deform.operators import nodes
from trt_deform.runtime.ports import Port
from trt_deform.system.toolchain import numbers

VERSION = numbers(trt.__version__)


def test_these_are_the_bindings_in_use():
    assert backend.tensorrt() is trt and numbers(os.environ["EXPECTED_TENSORRT"]) == VERSION


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_every_value_of_a_field_is_read(dtype):
    fields = plugin_fields.Fields(trt, {"points": np.array([3, 6, 3], dtype)})
    (field,) = fields.collection
    values = plugin_fields.reader(trt)(field)
    assert values.dtype == dtype and values.tolist() == [3, 6, 3]
    if VERSION < (10, 16) and numbers(np.__version__) >= (2, 0):
        assert field.data.tolist() == [3, 3, 3]


def test_bindings_that_cannot_be_read_are_refused(monkeypatch):
    for name in ("_from_bindings", "_from_struct"):
        monkeypatch.setattr(plugin_fields, name, lambda field: np.full(field.size, 3))
    with pytest.raises(SetupError, match="numpy<2"):
        plugin_fields.reader.__wrapped__(trt)


def like(kind, **results):
    found = mock.NonCallableMock(spec_set=dir(kind))
    for method, result in results.items():
        getattr(found, method).return_value = result
    return found


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Gives the network's flags, the builder's flags, and the outline of what was parsed."""
    cache = like(trt.ITimingCache, serialize=b"timings")
    config = like(
        trt.IBuilderConfig, get_tactic_sources=31, create_timing_cache=cache, get_timing_cache=cache
    )
    tensor = like(trt.ITensor)
    tensor.configure_mock(name="x", shape=(1, 2), is_shape_tensor=False)
    network = like(trt.INetworkDefinition, get_input=tensor)
    network.num_inputs, network.num_layers = 1, 0
    maker = like(
        trt.Builder,
        create_network=network,
        create_builder_config=config,
        create_optimization_profile=like(trt.IOptimizationProfile),
    )
    parser = like(trt.OnnxParser, parse=True)
    monkeypatch.setattr(trt, "Builder", lambda _: maker)
    monkeypatch.setattr(trt, "OnnxParser", lambda *_: parser)

    def build(dtype, fp16):
        inputs, attributes = OPERATORS[nodes.CONV](dtype)
        source = tmp_path / "m.onnx"
        source.write_bytes(onnx_writer.plugin_model(nodes.CONV, inputs, ["weight"], attributes))
        options = builder.Options(fp16, timing_cache=tmp_path / "cache", optimization_level=0)
        library = native.load_library(tensorrt=False)
        builder._serialize(source, onnx_file.read(source), library, None, options)
        (bits,), members = maker.create_network.call_args[0], trt.NetworkDefinitionCreationFlag
        return (
            {name for name, flag in members.__members__.items() if bits >> int(flag) & 1},
            {call[0][0].name for call in config.set_flag.call_args_list},
            onnx_file.read(source, parser.parse.call_args[0][0]),
        )

    return build


def test_an_fp32_graph_stays_fp32(build):
    _, flags, graph = build(np.float32, fp16=False)
    assert not flags and not graph.has_fp16


def test_an_fp32_graph_in_fp16_gets_the_flag_or_new_types(build):
    network, flags, graph = build(np.float32, fp16=True)
    if VERSION < (11, 0):
        assert flags == {"FP16"} and "STRONGLY_TYPED" not in network and not graph.has_fp16
    else:
        assert not flags and graph.fp16


@pytest.mark.parametrize("asked", [False, True])
def test_an_fp16_graph_is_built_strongly_typed(build, asked):
    network, flags, graph = build(np.float16, fp16=asked)
    assert network == {"STRONGLY_TYPED"} and not flags and graph.fp16


@pytest.mark.parametrize(
    ("fake", "real"),
    [
        (fake_tensorrt.Engine, "ICudaEngine"),
        (fake_tensorrt.Context, "IExecutionContext"),
        (fake_tensorrt.Inspector, "EngineInspector"),
    ],
)
def test_what_the_runner_uses_of_the_fakes_exists(fake, real):
    real = getattr(trt, real)
    missing = {name for name in vars(fake) if not name.startswith("_") and not hasattr(real, name)}
    assert missing <= {"had_context", "device_memory_size"}
    assert hasattr(trt.ICudaEngine, "device_memory_size_v2")


def test_the_runners_callbacks_and_types():
    assert isinstance(Port(None, None, False, False).allocator(trt), trt.IOutputAllocator)
    start = backend.mark()
    trt.ILogger.log(backend.logger(), trt.ILogger.Severity.ERROR, "by way of C++")
    assert backend.errors_since(start) == ["by way of C++"]
    for name in ("float32", "float16", "int32", "int64", "uint8", "bool"):
        assert backend.numpy_dtype(getattr(trt, name), "x") == name
