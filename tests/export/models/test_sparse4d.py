import importlib
import sys

import onnx
import pytest
from torch import nn

from tests.export import sparse4d
from tests.export.parity import Calls, assert_computes, assert_exports, operators
from tests.graph.build import input_types, pinned_ops
from trt_deform.operators import nodes
from trt_deform_export import export, without_extensions

pytestmark = pytest.mark.filterwarnings("ignore:Default grid_sample")
OWN = {2: "gated", 3: "gated", "fallback": "fallback"}


@pytest.mark.parametrize("form", OWN)
def test_each_form_is_exported_as_it_computes(path, form):
    model = sparse4d.Head(form, layers=2)
    assert_exports(model, sparse4d.frame(0), path, nodes.MULTIVIEW, 2)
    first, second = (n for n in onnx.load(path).graph.node if n.op_type == nodes.MULTIVIEW)
    assert first.input[0] == second.input[0]  # one flattened copy
    assert "ReduceSum" not in operators(path)

    inputs = sparse4d.frame(4, batch=3)
    assert_computes(path, model.computing(OWN[form]), *inputs, tolerance=1e-5)
    (other,) = set(OWN.values()) - {OWN[form]}
    with pytest.raises(AssertionError):
        assert_computes(path, model.computing(other), *inputs, tolerance=1e-2)


def test_the_projection_stays_fp32_for_points_behind_a_camera(path):
    model = sparse4d.Head(3)
    export(model, sparse4d.frame(0), path, fp16=True, strict=True)
    written = onnx.load(path)
    assert pinned_ops(written)["MatMul"] == 1
    assert input_types(written, nodes.MULTIVIEW)[:4] == ["float16", "int32", "int32", "float32"]
    assert_computes(path, model.computing("gated"), *sparse4d.frame(3), tolerance=3e-3)


@pytest.mark.parametrize("form", [2, "fallback"])
def test_anchors_and_map_sizes_may_be_dynamic(path, form):
    model = sparse4d.Head(form)
    axes = {"instance_feature": {1: "A"}, "anchor": {1: "A"}, "fine": [3, 4], "coarse": [3, 4]}
    export(model, sparse4d.frame(0), path, "jetpack4", dynamic_axes=axes, strict=True)
    assert "ReduceSum" not in operators(path)
    inputs = sparse4d.frame(1, anchors=17, levels=[(9, 4), (2, 7)])
    assert_computes(path, model.computing(OWN[form]), *inputs, tolerance=1e-5)


@pytest.mark.parametrize(
    ("setting", "value", "converted"),
    [
        ("on_points", nn.Tanh(), True),
        ("on_samples", Calls(lambda samples: samples.relu_()), False),
        ("sampling", {"align_corners": True}, False),
    ],
)
def test_a_changed_fallback_keeps_its_meaning(path, setting, value, converted):
    model = sparse4d.Head("fallback")
    setattr(model.layers[0], setting, value)
    report = export(model, sparse4d.frame(0), path)
    assert (nodes.MULTIVIEW in report.nodes) == converted != ("GridSample" in operators(path))
    assert_computes(path, model, *sparse4d.frame(2), tolerance=1e-5)


def test_the_missing_extension_imports(tmp_path, monkeypatch):
    (tmp_path / "sparse_ops").mkdir()
    (tmp_path / "sparse_ops/__init__.py").write_text("from . import deformable_aggregation_ext")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError):
        importlib.import_module("sparse_ops")
    with without_extensions():
        importlib.import_module("sparse_ops")
    del sys.modules["sparse_ops"]
