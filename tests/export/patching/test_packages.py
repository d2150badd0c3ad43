"""The packages that install from PyPI, as they are."""

from functools import partial

import pytest
import torch
import torchvision
from torch import nn
from torchvision.ops import DeformConv2d
from torchvision.ops import deform_conv2d as renamed

from tests.export import zoo
from tests.export.detectors import seeded
from tests.export.parity import Calls, assert_computes, assert_exports
from tests.marks import slow
from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export import export, without_extensions
from trt_deform_export.demo_model import photograph

pytestmark = pytest.mark.usefixtures("quiet")
both_exporters = pytest.mark.parametrize("exporter", ["tracing", "dynamo"])


class Subclass(DeformConv2d):
    def __init__(self):
        super().__init__(6, 6, (3, 5), (2, 1), (1, 2), groups=2)
        self.offset = nn.Conv2d(6, 3 * 45, (3, 5), (2, 1), (1, 2))

    def forward(self, x):
        offset, mask = self.offset(x).split([90, 45], 1)
        return super().forward(x, offset, mask.sigmoid())


class EveryWayToCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.subclass, self.module = Subclass(), DeformConv2d(6, 6, 3, padding=1, bias=False)
        self.offset = nn.Conv2d(6, 18, 1)
        self.kept = partial(renamed, padding=1)

    def forward(self, x):
        x = self.subclass(x)
        offset, weight = self.offset(x), self.module.weight
        x = self.module(x, offset)
        x = renamed(x, offset, weight, None, 1, (1, 1))
        x = torchvision.ops.deform_conv2d(input=x, weight=weight, offset=offset, padding=1)
        x = self.kept(x, offset, weight)
        options = (self.subclass.bias, *[1] * 8, False)
        return torch.ops.torchvision.deform_conv2d(x, weight, offset, offset, *options)


@both_exporters
def test_torchvision(path, exporter):
    model = EveryWayToCall()
    axes = {"in0": [0, 2, 3]}
    assert_exports(
        model, torch.randn(1, 6, 9, 12), path, nodes.CONV, 6, exporter, dynamic_axes=axes
    )
    assert_computes(path, model, torch.randn(3, 6, 16, 7))


@pytest.mark.skipif(not zoo.ALIKED_WEIGHTS.exists(), reason="needs ALIKED's trained weights")
@pytest.mark.parametrize("exporter", ["tracing", slow("dynamo")])
def test_aliked(path, exporter):
    model, image, _ = zoo.aliked()
    axes = {"in0": [0, 2, 3] if exporter == "tracing" else [0]}
    assert_exports(model, image, path, nodes.CONV, 4, exporter, dynamic_axes=axes)
    size = (150, 70) if exporter == "tracing" else image.shape[2:]
    assert_computes(path, model.eval(), torch.rand(3, 3, *size))


def test_kornia_attention(path):
    from kornia.models.rt_detr.architecture.rtdetr_head import MultiScaleDeformableAttention

    def inputs(batch):
        return torch.randn(batch, 5, 16), torch.rand(batch, 5, 2, 4), torch.randn(batch, 26, 16)

    layer = seeded(MultiScaleDeformableAttention(16, 2, 2, 3))
    model = Calls(lambda *tensors: layer(*tensors, [(4, 5), (2, 3)]))
    model.layer = layer
    assert_exports(model, inputs(1), path, nodes.ATTN, 1)
    assert_computes(path, model, *inputs(3))


@pytest.fixture(scope="module")
def mmcv():
    pytest.importorskip("mmcv")
    with without_extensions():
        from mmcv import ops
    return ops


def by_torchvision(layer, x, offset, mask=None):
    bias = None if mask is None else layer.bias
    return renamed(x, offset, layer.weight, bias, layer.stride, layer.padding, layer.dilation, mask)


MMCV_OPTIONS = {"stride": (2, 1), "padding": (1, 2), "groups": 2, "deform_groups": 3}


@pytest.mark.parametrize("modulated", [False, True])
def test_mmcv_conv(path, mmcv, modulated):
    def inputs(batch):
        shapes = (6, 9, 12), (90, 5, 12), (45, 5, 12)
        return tuple(torch.randn(batch, *shape) for shape in shapes[: 2 + modulated])

    kind = mmcv.ModulatedDeformConv2d if modulated else mmcv.DeformConv2d
    layer = seeded(kind(6, 4, (3, 5), **MMCV_OPTIONS))
    assert_exports(layer, inputs(1), path, nodes.CONV, 1)
    assert_computes(path, partial(by_torchvision, layer), *inputs(3))


@both_exporters
@pytest.mark.parametrize("modulated", [False, True])
def test_mmcv_pack(path, mmcv, modulated, exporter):
    def expected(x):
        offset, *mask = layer.conv_offset(x).split(90, 1)
        return by_torchvision(layer, x, offset, *map(torch.sigmoid, mask))

    kind = mmcv.ModulatedDeformConv2dPack if modulated else mmcv.DeformConv2dPack
    layer = seeded(kind(6, 4, (3, 5), **MMCV_OPTIONS))
    assert_exports(layer, torch.randn(1, 6, 9, 12), path, nodes.CONV, 1, exporter)
    assert_computes(path, expected, torch.randn(3, 6, 9, 12))


def test_mmcv_attention_with_level_sizes_as_an_input(path, mmcv):
    def inputs(batch, shapes):
        value = torch.randn(batch, sum(h * w for h, w in shapes), 16)
        return torch.randn(batch, 5, 16), value, torch.rand(batch, 5, 2, 2), torch.tensor(shapes)

    layer = seeded(mmcv.MultiScaleDeformableAttention(16, 2, 2, 3, batch_first=True))
    model = Calls(lambda q, v, r, s: layer(q, value=v, reference_points=r, spatial_shapes=s))
    model.layer = layer
    options = {
        "dynamic_axes": {"in0": [0], "in1": [0, 1], "in2": [0]},
        "second_inputs": inputs(2, [(3, 8), (2, 2)]),
    }
    assert_exports(model, inputs(1, [(4, 5), (2, 3)]), path, nodes.ATTN, 1, **options)
    assert_computes(path, model, *inputs(3, [(7, 2), (5, 4)]))


def test_mmcv_pooling_is_refused_by_name(path, mmcv):
    model = nn.Sequential(Calls(lambda x: pool(x, torch.tensor([[0.0, 0, 0, 4, 4]]))))
    pool = model[0].pool = mmcv.DeformRoIPool(2)
    with pytest.raises(ExportError, match=r"0.pool \(DeformRoIPool\).*deform_roi_pool_forward"):
        export(model, torch.randn(1, 4, 8, 8), path)


def test_ultralytics(path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "0")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(path.parent))
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    layers = [[-1, 1, "Conv", [16, 3, stride]] for stride in (8, 2, 2)]
    head = [[[0, 1, 2], 1, "RTDETRDecoder", [8, 256, 20, 4, 8, 2, 64]]]
    model = tasks.RTDETRDetectionModel({"nc": 8, "backbone": layers, "head": head}, verbose=False)
    seeded(model).model[-1].export = True
    assert_exports(model, photograph(128, 160), path, nodes.ATTN, 2)
    assert_computes(path, model, torch.randn(3, 3, 128, 160))


@pytest.mark.parametrize("export_mode", [False, slow(True)])
def test_rfdetr(path, export_mode):
    config = pytest.importorskip("rfdetr.config")
    from rfdetr.models import build_model_from_config

    options = {"num_queries": 20, "num_select": 20, "out_feature_indexes": [1, 2], "device": "cpu"}
    model = seeded(build_model_from_config(config.RFDETRNanoConfig(resolution=128, **options)))
    encoder = model.backbone[0].encoder.encoder.encoder
    encoder.layer = encoder.layer[:2]
    names = None if export_mode else ["pred_logits", "pred_boxes"]
    if export_mode:
        model.export()
    assert_exports(model, photograph(128, 128), path, nodes.ATTN, 2, output_names=names)
    assert_computes(path, model, torch.randn(3, 3, 128, 128))
