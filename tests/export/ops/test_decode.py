"""The decoding node inside a network, as mmdet's proposals use it."""

import numpy as np
import onnx
import pytest
import torch

from tests.export.parity import TARGET, Calls, operators
from trt_deform import ExportError, reference
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export import export
from trt_deform_export.graph.pipeline import run_model
from trt_deform_export.models.mmdet.rcnn import best_after_nms
from trt_deform_export.ops import emit

pytestmark = pytest.mark.usefixtures("quiet")


def scattered(batch, rows=200):
    corners, sides = 150 * torch.rand(2, batch, rows, 2)
    scores, groups = torch.rand(batch, rows, 1), torch.randint(3, (batch, rows, 1))
    return torch.cat([corners, corners + 80 + sides / 4, scores, groups], 2)


@pytest.mark.parametrize("most", [20, 300])
def test_pytorch_gives_the_references_outputs(most):
    table, attributes = scattered(2), {"head": 6, "iou": 0.5, "max_detections": most}
    table[..., 4] = table[..., 4].round(decimals=1)  # ties, and zeros
    expected = reference.compute(nodes.DECODE, [table.numpy()], attributes)
    for actual, wanted in zip(emit.outputs(nodes.DECODE, [table], attributes), expected):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(("exporter", "target"), [*TARGET.items(), ("tracing", "jetpack4")])
def test_a_long_chain(path, exporter, target):
    """Each box overlaps only its neighbours, so the first decides the fate of the last."""
    model = Calls(lambda table: best_after_nms(table, 0.7, 120)[0])
    options = {"input_names": ["table"], "dynamic_axes": {"table": [0]}, "exporter": exporter}
    export(model, scattered(2), path, target, **options)
    assert operators(path) == [nodes.DECODE]
    (order,) = examples.load(path).cases[0].orders
    assert list(order.axes.values()) == [[1]] and not order.ragged
    chain = np.tile(np.arange(200)[:, None] * [1, 0, 1, 0, -1, 0] + [0, 0, 8, 8, 200, 0], (3, 1, 1))
    chain[1, 0, 4], chain[2, 1::2, 5] = 0, 1
    (boxes,) = run_model(onnx.load(path), {"table": chain}).values()
    assert boxes[:, :100, 0].tolist() == [[*range(0, 200, 2)], [*range(1, 200, 2)], [*range(100)]]
    assert not boxes[:2, 100:].any()


def export_ranked(path, first, error, fault=1.0):
    """Each rank has a weight of its own, and the graph's scores are off by `error`."""

    def forward(table):
        exporting = torch.onnx.is_in_onnx_export()
        table = table * (1 + exporting * error * torch.arange(5.0)[:, None] * torch.eye(6)[4])
        boxes, _ = best_after_nms(table, 0.5, 5)
        return boxes * torch.arange(1.0, 6)[:, None] * (fault if exporting else 1.0)

    places = zip((0, 20, 21, 40, 41), (first, 0.9, 0.5, 0.3, 0.1))
    table = torch.tensor([[[x, 0, x + 9, 9, score, 0] for x, score in places]])
    return export(Calls(forward), table, path, "jetpack7", exporter="tracing")


def test_only_a_tie_is_excused(path):
    assert any("tied scores" in text for text in export_ranked(path, 0.9000002, 1e-6).warnings)
    for wrong in (0.9000002, 1e-6, 1.2), (0.95, 0.1):
        with pytest.raises(ExportError, match="differs from PyTorch"):
            export_ranked(path, *wrong)


def test_its_boxes_are_computed_in_fp32(path):
    """From 1,024 on, FP16 resolves only whole pixels."""
    shift = torch.tensor([1500.0] * 4 + [0, 0])
    model, table = Calls(lambda table: best_after_nms(table + shift, 0.7, 9)[0]), scattered(1)
    export(model, table, path, fp16=True, input_names=["table"])
    (boxes,) = run_model(onnx.load(path), {"table": table.numpy()}).values()
    np.testing.assert_allclose(boxes, model(table), atol=1e-3)
