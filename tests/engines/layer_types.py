"""The types in which an engine's plugins really run. An FP16 build only permits FP16."""

import numpy as np

from trt_deform import Engine
from trt_deform.library import backend


def assert_plugins_ran_in_fp16(engine_path):
    library = backend.load_plugins(0)
    with Engine(engine_path, cuda_graph=False) as engine:
        before = [library.launch_count(dtype) for dtype in ("float16", "float32")]
        engine({name: np.ones(spec.range[1], spec.dtype) for name, spec in engine.inputs.items()})
        half, single = (library.launch_count(t) - n for t, n in zip(("float16", "float32"), before))
    assert half and not single, f"{single} of {half + single} plugins ran in FP32"
