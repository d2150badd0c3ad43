"""The research code that people copy, whose extensions export must never call."""

import sys
from importlib import import_module

import pytest
import torch
from torch import nn

from tests.export import research
from tests.export.detectors import seeded
from tests.export.parity import Calls, assert_computes, assert_exports, operators
from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export import export, without_extensions
from trt_deform_export.functional import deform_attn

pytestmark = pytest.mark.usefixtures("quiet")

LAYERS = {
    "dcn": (lambda: nn.Sequential(research.DCN(3, 8, 2), research.DCN(8, 4, 1, 2)), nodes.CONV, 2),
    "centernet": (lambda: research.OldDCN(3, 8), nodes.CONV, 1),
    "dcnv3": (
        lambda: research.AggregationNet(
            research.DCNv3(8, 2, kernel=(3, 5)), research.DCNv3(8, 4, scale=2.0, remove_center=1)
        ),
        nodes.AGGREGATE,
        2,
    ),
    "dcnv4": (lambda: research.AggregationNet(research.DCNv4(16, 4)), nodes.AGGREGATE, 1),
    "deformable_detr": (research.MSDeformAttn, nodes.ATTN, 1),
    "bevformer": (
        lambda: research.MSDeformAttn(research.MultiScaleDeformableAttnFunction_fp32),
        nodes.ATTN,
        1,
    ),
    "flash": (research.FlashDeformAttn, nodes.ATTN, 1),
}


def compute_with_the_reference(monkeypatch):
    for name, kind in list(vars(research).items()):
        if hasattr(kind, "expected"):
            monkeypatch.setattr(
                kind, "__call__" if name == "DCNv2Function" else "apply", kind.expected
            )
    monkeypatch.setattr(research, "dcn_v2_conv", research._DCNv2.expected)
    monkeypatch.setattr(research.FlashDeformAttn, "rounded", False)


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
@pytest.mark.parametrize("exporter", ["tracing", "dynamo"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer(path, monkeypatch, name, exporter):
    make, op, layers = LAYERS[name]
    model = seeded(make())
    axes = {"in0": [0, 2, 3]}
    assert_exports(model, torch.randn(1, 3, 16, 20), path, op, layers, exporter, dynamic_axes=axes)
    compute_with_the_reference(monkeypatch)
    assert_computes(path, model, torch.randn(3, 3, 28, 12))


def test_the_offset_split_and_what_follows_are_fused(path):
    model = seeded(nn.Sequential(research.DCN(8, 8), nn.BatchNorm2d(8), nn.ReLU()))
    assert_exports(model, torch.randn(1, 8, 9, 9), path, nodes.CONV, 1)
    assert operators(path) == ["Conv", nodes.CONV]


def sampler(discrete, by_level):
    def deformable_attention_core_func_v2(
        value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list,
        method="default",
    ):  # fmt: skip
        value = torch.cat(value, 3).permute(0, 3, 1, 2) if by_level else value
        inputs = [value, torch.tensor(value_spatial_shapes), sampling_locations, attention_weights]
        return research.truth(nodes.ATTN, inputs, points=num_points_list, discrete=discrete)

    return deformable_attention_core_func_v2


@pytest.mark.parametrize(("discrete", "by_level"), [(1, False), (2, False), (2, True)])
def test_the_variant_that_the_copy_computes_is_chosen(path, monkeypatch, discrete, by_level):
    def attend(value, locations, weights):
        value = value.permute(0, 2, 3, 1).split([21, 8], 3) if by_level else value
        return function(value, [(3, 7), (2, 4)], locations, weights, [1, 3], method="discrete")

    def inputs(batch):
        rows = (batch, 9, 2, 4)
        return torch.randn(batch, 29, 2, 4), torch.rand(*rows, 2), torch.rand(rows)

    function = sampler(discrete, by_level)
    monkeypatch.setattr(research, function.__name__, function, raising=False)
    assert_exports(Calls(attend), inputs(1), path, nodes.ATTN, 1)
    assert_computes(path, attend, *inputs(3))


def test_a_copy_that_computes_something_else_is_refused(path, monkeypatch):
    def ms_deform_attn_core_pytorch(
        value, value_spatial_shapes, sampling_locations, attention_weights
    ):
        return deform_attn(value, value_spatial_shapes, 1 - sampling_locations, attention_weights)

    function = ms_deform_attn_core_pytorch
    monkeypatch.setattr(research, function.__name__, function, raising=False)
    model = Calls(lambda value, *rest: function(value, [(3, 4)], *rest))
    inputs = torch.randn(1, 12, 2, 4), torch.rand(1, 5, 2, 1, 3, 2), torch.rand(1, 5, 2, 1, 3)
    with pytest.raises(ExportError, match="ms_deform_attn_core_pytorch does not compute"):
        assert_exports(model, inputs, path, nodes.ATTN, 1)


@pytest.mark.parametrize(
    ("options", "converted"),
    [
        ({}, True),
        ({"sampler": torch.nn.functional.grid_sample, "gain": 1}, True),
        ({"gain": 2.0}, False),
        ({"gain": torch.ones(())}, False),
        ({"with_weights": True}, False),
    ],
)
def test_a_copy_may_have_more_options_that_change_nothing(path, monkeypatch, options, converted):
    def ms_deform_attn_core_pytorch(
        value, value_spatial_shapes, sampling_locations, attention_weights,
        sampler=None, gain=1.0, with_weights=False,
    ):  # fmt: skip
        maps = value[:, :, 0].transpose(1, 2).unflatten(2, value_spatial_shapes[0])
        grid = 2 * sampling_locations[:, :, 0, 0] - 1
        samples = (sampler or torch.nn.functional.grid_sample)(maps, grid, align_corners=False)
        rows = gain * (samples * attention_weights[:, None, :, 0, 0]).sum(3).transpose(1, 2)
        return (rows, attention_weights) if with_weights else rows

    def attend(value, *rest):
        result = function(value, [(3, 4)], *rest, **options)
        return result[0] if "with_weights" in options else result

    def inputs():
        return torch.randn(1, 12, 1, 4), torch.rand(1, 5, 1, 1, 3, 2), torch.rand(1, 5, 1, 1, 3)

    function = ms_deform_attn_core_pytorch
    monkeypatch.setattr(research, function.__name__, function, raising=False)
    report = export(Calls(attend), inputs(), path)
    assert ("ms_deform_attn_core_pytorch" in str(report)) == converted
    assert_computes(path, attend, *inputs())


def test_code_imports_without_its_extension(tmp_path, monkeypatch):
    (tmp_path / "dcnv3_func.py").write_text(
        "import DCNv3, pkg_resources, own_cuda\n"
        "version = float(pkg_resources.get_distribution('DCNv3').version)\n"
    )
    (tmp_path / "flash_deform_attn_func.py").write_text(
        "import torch\nmajor = torch.cuda.get_device_properties(0).major\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with without_extensions("own_cuda"):
        module = import_module("dcnv3_func")
        assert import_module("flash_deform_attn_func").major > 0
        with pytest.raises(ImportError):
            import_module("some_other_module")
    del sys.modules["dcnv3_func"], sys.modules["flash_deform_attn_func"]
    with pytest.raises(ExportError, match=r"DCNv3\.dcnv3_forward belongs to a compiled extension"):
        module.DCNv3.dcnv3_forward()
    with pytest.raises(ImportError):
        import_module("DCNv3")
