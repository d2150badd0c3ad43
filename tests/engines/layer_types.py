"""The types in which an engine's plugins really run. An FP16 build only permits FP16."""

from contextlib import contextmanager
from unittest import mock

from trt_deform import Engine, precision


def assert_plugins_ran_in_fp16(engine_path):
    with Engine(engine_path) as engine:
        layers = engine.layers()
    plugins = [layer for layer in layers if layer["LayerType"].startswith("Plugin")]
    assert plugins, f"no plugin among {[layer['LayerType'] for layer in layers]}"
    for layer in plugins:
        # "Row major linear FP16 format" in TensorRT 8, "Half" in 10.
        formats = [layer[side][0]["Format/Datatype"] for side in ("Inputs", "Outputs")]
        half = all("FP16" in text or "Half" in text for text in formats)
        assert half, f"{layer['Name']} ran in FP32: {formats}"


@contextmanager
def plugins_held_to_fp16():
    """For FP16 builds of networks so small that FP32 would be faster than the conversions."""
    pin_fp32 = precision.pin_fp32

    def pin(trt, network, graph):
        count = pin_fp32(trt, network, graph)
        for layer in map(network.get_layer, range(network.num_layers)):
            if layer.type.name.startswith("PLUGIN") and not layer.precision_is_set:
                layer.precision = trt.float16
                count += 1
        return count

    with mock.patch.object(precision, "pin_fp32", pin):
        yield
