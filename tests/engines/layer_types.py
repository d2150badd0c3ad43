"""The types in which an engine's plugins really run. An FP16 build only permits FP16."""

import numpy as np

from trt_deform import Engine
from trt_deform.library import backend
from trt_deform.operators import nodes

#: TensorRT's default, for a test of the formats that it chooses. Level 0 times each once, cold.
TIMED = {"optimization_level": 3}


def _call(engine):
    """Of dynamic shapes, the inspector knows only those of the last call."""
    engine({name: np.ones(spec.range[1], spec.dtype) for name, spec in engine.inputs.items()})


def after_the_frame(engine_path):
    """The inspector's description of the first layer that works on the frame plugin's image."""
    with Engine(engine_path, cuda_graph=False) as engine:
        _call(engine)
        layers = engine.layers()
        (name,) = (plan["layer"] for plan in engine.plans if plan["op"] == nodes.FRAME)
    (place,) = (i for i, layer in enumerate(layers) if layer["Name"] == name)
    image = {layers[place]["Outputs"][0]["Name"]}
    for layer in layers[place + 1 :]:
        if image & {tensor["Name"] for tensor in layer["Inputs"]}:
            if layer["LayerType"] != "NoOp":
                return layer
            image.add(layer["Outputs"][0]["Name"])
    raise AssertionError(f"No layer reads {image}: {layers}")


def assert_plugins_ran_in_fp16(engine_path):
    library = backend.load_plugins(0)
    with Engine(engine_path, cuda_graph=False) as engine:
        before = [library.launch_count(dtype) for dtype in ("float16", "float32")]
        _call(engine)
        half, single = (library.launch_count(t) - n for t, n in zip(("float16", "float32"), before))
    assert half and not single, f"{single} of {half + single} plugins ran in FP32"
