"""The frame and decoding nodes in standard ONNX, against the reference on the kernels' cases."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.kernels import detector_cases as cases
from trt_deform import reference
from trt_deform.operators import nodes, spec_of
from trt_deform_export.graph.pipeline import lower_model, run_model


def model_of(case, dynamic):
    def info(name, dtype, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    operator = spec_of(case.op).of(case.attributes)
    feeds = operator.by_role(case.inputs)
    inputs = [
        info(name, x.dtype, [f"{name}{i}" if dynamic else n for i, n in enumerate(x.shape)])
        for name, x in feeds.items()
    ]
    outputs = [info(f"y{i}", np.dtype(o.dtype), None) for i, o in enumerate(operator.outputs())]
    names = [output.name for output in outputs]
    node = helper.make_node(case.op, feeds, names, "node", domain=nodes.DOMAIN, **vars(operator))
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid(nodes.DOMAIN, 1)]
    graph = helper.make_graph([node], "one", inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), feeds


def check(case, dynamic=False, change=None):
    model, feeds = model_of(case, dynamic)
    lowered = lower_model(model)
    onnx.checker.check_model(lowered, full_check=True)
    assert not any(node.domain for node in lowered.graph.node)
    expected = reference.compute(case.op, case.inputs, {**case.attributes, **(change or {})})
    for ours, right in zip(run_model(lowered, feeds).values(), expected, strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-5, atol=1e-4 * (ours.ndim > 2))
    return lowered


@pytest.mark.parametrize("name", cases.FRAMES)
def test_hard_frames(name):
    check(cases.FRAMES[name]())


@pytest.mark.parametrize("seed", range(15))
def test_mixed_batches(seed):
    check(cases.random_frames(seed), dynamic=seed % 2)


@pytest.mark.parametrize("name", [name for name in cases.DECODINGS if "finite" not in name])
def test_hard_outputs(name):
    check(cases.DECODINGS[name]())


@pytest.mark.parametrize("seed", range(42))
def test_every_head(seed):
    check(cases.random_head(seed), dynamic=seed % 2)


def test_a_wrong_lowering_is_seen():
    with pytest.raises(AssertionError):
        check(cases.FRAMES["odd rows"](), change={"antialias": 0})
    with pytest.raises(AssertionError):
        check(cases.head("yolo", iou=0.2), change={"iou": 0.4})


def test_coordinates_and_weights_are_pinned():
    for case in (cases.FRAMES["odd rows"](), cases.head("centernet", iou=0.5)):
        sums = [n for n in check(case).graph.node if n.op_type in ("MatMul", "ReduceSum", "Floor")]
        assert sums and all(node.name.startswith(nodes.FP32_PREFIX) for node in sums)
