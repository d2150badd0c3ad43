"""The respelling before TensorRT's parser, checked with onnx's own reader."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.graph.build import attributes, run
from tests.released import each
from trt_deform.formats.repairs import repaired

from .test_targets import model_of


def single(op, domain="", **given):
    # A long name, so that a length takes more than one byte.
    node = helper.make_node(op, ["a", "b"], ["y"], "n" * 120, domain=domain, **given)
    return helper.make_model(helper.make_graph([node], "g", [], []))


def read_back(model):
    return onnx.load_from_string(repaired(model.SerializeToString()))


@pytest.mark.parametrize(
    ("op", "given", "expected"),
    [
        (
            "GridSample",
            {"mode": "linear", "align_corners": 1},
            {"mode": "bilinear", "align_corners": 1},
        ),
        ("GridSample", {"mode": "cubic"}, {"mode": "bicubic"}),
        ("ScatterND", {"reduction": "none"}, {}),
        ("Einsum", {"equation": "Bij,Bjk->Bik"}, {"equation": "abc,acd->abd"}),
        ("Trilu", {}, {"upper": 1}),
        ("RoiAlign", {}, {"sampling_ratio": 0}),
        ("Selu", {"alpha": 2.0}, {"alpha": 2.0, "gamma": 1.05070102214813232421875}),
    ],
)
def test_only_the_misread_attribute_changes(op, given, expected):
    assert read_back(single(op, **given)) == single(op, **expected)


@pytest.mark.parametrize(
    "model",
    [
        single("GridSample", mode="nearest"),
        single("GridSample", "theirs", mode="linear"),
        single("Resize", mode="linear"),
        single("ScatterND", reduction="add"),
        single("Trilu", upper=0),
    ],
    ids=lambda model: model.graph.node[0].op_type,
)
def test_a_file_that_needs_nothing_is_not_copied(model):
    data = model.SerializeToString()
    assert repaired(data) is data


def test_subgraphs_and_functions_are_respelled():
    def nested(mode):
        inner = single("GridSample", mode=mode).graph
        model = single("Loop", body=single("If", then_branch=inner, else_branch=inner).graph)
        model.functions.append(helper.make_function("own", "F", [], [], inner.node, []))
        return model

    assert read_back(nested("linear")) == nested("bilinear")


def test_an_equation_keeps_its_meaning():
    model, feeds = model_of(lambda net, x: net.Einsum(x, x, equation="bBij,bAkj->bABik"))
    assert attributes(read_back(model), "Einsum")["equation"].islower()
    np.testing.assert_allclose(run(read_back(model), feeds)[0], run(model, feeds)[0], atol=1e-5)


def test_damage_is_left_for_the_reader_to_name():
    data = single("GridSample", mode="linear").SerializeToString()
    for damaged in (data[: len(data) // 2], b"\xff" * 20, b""):
        assert repaired(damaged) is damaged


@each("warp*.onnx")
def test_a_released_warp_is_bilinear(path):
    assert attributes(onnx.load(path), "GridSample")["mode"] == b"linear"
    assert attributes(read_back(onnx.load(path)), "GridSample")["mode"] == b"bilinear"
