"""The Python IPluginV3, driven in the order that TensorRT documents, with its real bindings."""

import ctypes
from contextlib import ExitStack

import numpy as np
import pytest

from tests.device.models import OPERATORS, relative_error
from trt_deform import PluginError, SetupError, reference
from trt_deform.library import backend, native, plugin_fields, plugin_v3
from trt_deform.operators import nodes
from trt_deform.system import driver

TYPES = {"float32": "FLOAT", "float16": "HALF", "int32": "INT32"}


@pytest.fixture
def trt(monkeypatch):
    try:
        module = backend.tensorrt()
    except SetupError:
        module = None
    if not hasattr(module, "IPluginV3"):
        pytest.skip("needs TensorRT 10 or later, or TensorRT-RTX")
    create = plugin_v3._Plugin.__init__

    def create_for_good(plugin, *arguments):
        """As TensorRT does, own each plugin: 10.3 crashes if Python frees one."""
        create(plugin, *arguments)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(plugin))

    monkeypatch.setattr(plugin_v3._Plugin, "__init__", create_for_good)
    return module


def describe(trt, array):
    dynamic, desc = trt.DynamicPluginTensorDesc(), trt.PluginTensorDesc()
    desc.dims, desc.format = trt.Dims(array.shape), trt.TensorFormat.LINEAR
    desc.type = getattr(trt.DataType, TYPES[array.dtype.name])
    dynamic.desc = desc
    dynamic.min = dynamic.opt = dynamic.max = trt.Dims(array.shape)
    return dynamic


def make_creator(trt, op, errors, library=None):
    return plugin_v3.creator(trt, library or native.load_library(tensorrt=False), op, errors.append)


def fields_of(creator, attributes):
    schema = creator.library.schemas[creator.name]
    arrays = {name: np.array(value, schema[name], ndmin=1) for name, value in attributes.items()}
    return plugin_fields.Fields(creator.trt, arrays)


def build_and_reload(trt, op, arrays, outputs, attributes, library=None):
    """The plugin as an execution context holds it just before enqueue, and its workspace size."""
    creator = make_creator(trt, op, [], library)
    ins, outs = ([describe(trt, array) for array in side] for side in (arrays, outputs))
    fields = fields_of(creator, attributes)
    parsed = creator.create_plugin("layer", fields.collection, trt.TensorRTPhase.BUILD)
    build = parsed.clone().get_capability_interface(trt.PluginCapabilityType.BUILD)
    assert build.get_output_data_types([d.desc.type for d in ins]) == [d.desc.type for d in outs]
    assert trt.IPluginV3OneBuild.num_outputs.fget(build) == len(outs)
    for position in range(len(ins + outs)):
        assert build.supports_format_combination(position, ins + outs, len(ins))
    build.configure_plugin(ins, outs)
    workspace = build.get_workspace_size(ins, outs)

    stored = build.get_fields_to_serialize()
    loaded = creator.create_plugin("layer", stored, trt.TensorRTPhase.RUNTIME)
    del parsed, build, stored
    runtime = loaded.get_capability_interface(trt.PluginCapabilityType.RUNTIME)
    attached = runtime.attach_to_context(None)
    attached.set_tactic(0)
    descs = [d.desc for d in ins], [d.desc for d in outs]
    attached.on_shape_change(*descs)
    return attached, descs, workspace


def case(op, dtype):
    inputs, attributes = OPERATORS[op](dtype)
    arrays = list(inputs.values())
    expected = reference.compute(op, arrays, attributes)
    return arrays, np.full(expected.shape, np.nan, dtype), attributes, expected


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-3)])
@pytest.mark.parametrize("op", OPERATORS)
def test_enqueue_matches_the_reference(trt, op, dtype, tolerance):
    arrays, output, attributes, expected = case(op, dtype)
    with driver.primary_context(0), ExitStack() as stack:
        stream = ctypes.c_void_p()
        driver.call("cuStreamCreate", ctypes.byref(stream), 1)
        stack.callback(driver.call, "cuStreamDestroy_v2", stream)

        def upload(array):
            address = ctypes.c_uint64()
            driver.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(array.nbytes))
            stack.callback(driver.call, "cuMemFree_v2", address)
            driver.copy(address.value, array.ctypes.data, array.nbytes, stream.value)
            driver.synchronize(stream.value)
            return address.value

        plugin, descs, size = build_and_reload(trt, op, arrays, [output], attributes)
        *inputs, result, workspace = map(upload, [*arrays, output, np.ones(size + 1, np.uint8)])
        plugin.enqueue(*descs, inputs, [result], workspace, stream.value)
        driver.copy(output.ctypes.data, result, output.nbytes, stream.value)
        driver.synchronize(stream.value)
    assert relative_error(output, expected) < tolerance


@pytest.mark.parametrize("op", [*OPERATORS, nodes.FRAME, nodes.DECODE])
def test_attributes_survive_serialisation(trt, op):
    spec = nodes.spec_of(op)
    attributes, arrays = spec.self_test("float32")
    operator = spec.of(attributes)
    rules = zip(operator.output_shapes([x.shape for x in arrays]), operator.outputs())
    outputs = [np.empty(shape, rule.dtype or "float32") for shape, rule in rules]
    plugin, _, _ = build_and_reload(trt, op, arrays, outputs, attributes)
    stored = {name: values.tolist() for name, values in plugin.op.stored_fields().items()}
    assert {name: stored[name] for name in attributes} == {
        name: np.array(value, "f4", ndmin=1).tolist() for name, value in attributes.items()
    }
    assert {field.name for field in plugin.creator.field_names} == set(nodes.DEFAULTS[op])


def test_failures_are_reported_with_their_cause(trt):
    errors = []
    creator = make_creator(trt, nodes.CONV, errors)
    fields = fields_of(creator, {"groups": 1})
    assert creator.create_plugin("layer", fields.collection, trt.TensorRTPhase.RUNTIME) is None
    assert "damaged" in errors.pop()
    plugin = creator.create_plugin("layer", fields.collection, trt.TensorRTPhase.BUILD)
    with pytest.raises(PluginError):
        plugin.on_shape_change([describe(trt, np.zeros(3, np.float32)).desc], [])
    assert "TrtDeformConv 'layer'" in errors.pop()


def timing_id(creator, attributes, layer="layer"):
    fields = fields_of(creator, attributes)
    plugin = creator.create_plugin(layer, fields.collection, creator.trt.TensorRTPhase.BUILD)
    # Through the bindings' own property, which is what TensorRT reads.
    return creator.trt.IPluginV3OneBuild.timing_cache_id.fget(plugin.clone())


def test_only_layers_that_run_alike_share_a_timing_cache_id(trt, monkeypatch):
    conv, aggregate = (make_creator(trt, op, []) for op in (nodes.CONV, nodes.AGGREGATE))
    monkeypatch.delenv("TRT_DEFORM_BLOCK_SIZE", raising=False)
    ids = [timing_id(conv, {}), timing_id(aggregate, {})]
    assert timing_id(conv, {"groups": 1}, "another name") == ids[0]
    for change in ({"stride": (1, 2)}, {"stride": (2, 1)}, {"groups": 2}, {"block_size": 64}):
        ids.append(timing_id(conv, change))
    ids.append(timing_id(aggregate, {"offset_scale": 1.0000001}))
    with conv.library.block_size(128):
        ids.append(timing_id(conv, {}))
    with monkeypatch.context() as patch:
        patch.setenv("TRT_DEFORM_BLOCK_SIZE", "256")
        ids.append(timing_id(conv, {}))
    monkeypatch.setitem(conv.library.info, "sources", "another release")
    ids.append(timing_id(conv, {}))
    assert len(set(ids)) == len(ids)
