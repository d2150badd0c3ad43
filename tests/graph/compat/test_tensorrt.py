"""A real TensorRT parser takes what the passes write. No GPU is needed."""

import numpy as np
import pytest

from tests.graph.passes.test_lowering import FORMS, single_node
from trt_deform.system import toolchain
from trt_deform_export.graph.pipeline import lower_model, prepare

from .test_parser_bugs import WORKED_AROUND
from .test_targets import NEWER, model_of

pytest.importorskip("tensorrt_rtx")


@pytest.fixture(scope="module")
def parse():
    trt = toolchain.import_tensorrt()
    if trt.__name__ != "tensorrt_rtx":
        pytest.skip("only TensorRT-RTX starts without a GPU")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)

    def parse(model):
        network = builder.create_network(0)
        parser = trt.OnnxParser(network, logger)
        assert parser.parse(model.SerializeToString()), parser.get_error(0)
        return len(network.get_output(0).shape), network.get_output(0).dtype.name

    return parse


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("form", [FORMS[i] for i in (3, 8, 12, 15, 16)])
def test_lowered_fp16_graphs_are_strongly_typed(parse, form, dynamic):
    model, _ = single_node(*form, dynamic, dtype=np.float16)
    assert parse(lower_model(model)) == (3 if "points" in form[1] else 4, "HALF")


def test_decomposed_ops_parse_in_fp16(parse):
    for name, make in NEWER.items():
        assert parse(prepare(model_of(make)[0], "jetpack5", fp16=True))[1] == "FLOAT", name


@pytest.mark.parametrize("target", ["jetpack5", "jetpack6"])
def test_workarounds_parse(parse, target):
    for name in sorted(WORKED_AROUND.keys() - {"RoiAlign"}):  # RTX lacks the plugin for that
        model = model_of(WORKED_AROUND[name][0], opset=20)[0]
        assert parse(prepare(model, target, fp16=True))[1] == "FLOAT", name
