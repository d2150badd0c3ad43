"""Replacements against their originals, on inputs of a kind that the example lacks."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torchvision import ops

from tests.export import openmmlab, sparse4d
from tests.export.parity import TARGET, Calls, assert_computes, operators
from tests.graph.compat.test_boxes import ROIS, samples_in_tensorrt
from trt_deform.errors import ExportError
from trt_deform_export import export
from trt_deform_export.graph.pipeline import run_model

from .test_openmmlab import candidates, gpu_only, kept_by_hand

pytestmark = pytest.mark.usefixtures("quiet")


def run(path, *inputs):
    model = onnx.load(path)
    return run_model(model, {i.name: x.numpy() for i, x in zip(model.graph.input, inputs)})


@pytest.mark.parametrize("exporter", TARGET)
def test_an_empty_roi_of_torchvision(path, exporter):
    model = Calls(lambda x, rois: ops.roi_align(x, rois, (2, 3), 0.3, aligned=True))
    x, rois = torch.randn(1, 2, 6, 8), nn.functional.pad(torch.from_numpy(ROIS), (1, 0))
    options = {"input_names": ["x", "rois"], "exporter": exporter}
    export(model, (x, rois[[0] * len(rois)]), path, TARGET[exporter], **options)
    assert_computes(path, model, x, rois)
    (counts,) = samples_in_tensorrt(onnx.load(path), {"x": x.numpy(), "rois": rois.numpy()})
    assert (counts > 0).all()


@pytest.mark.parametrize("package", ["torchvision", "mmcv"])
def test_a_box_with_swapped_corners_suppresses_nothing(path, package):
    if package == "mmcv":
        pytest.importorskip("mmcv")
        nms = openmmlab.operators().nms
    model = Calls(lambda *t: nms(*t, 0.5)[1] if package == "mmcv" else ops.nms(*t, 0.5))
    export(model, candidates(3)[:2], path)
    inputs = torch.tensor([[9.0, 9, 1, 1], [1, 1, 9, 9], [1, 1, 9, 8]]), torch.tensor([3.0, 2, 1])
    assert run(path, *inputs)["output"].tolist() == ops.nms(*inputs, 0.5).tolist() == [0, 1]


@pytest.mark.parametrize("agnostic", [False, True])
def test_mmcv_keeps_classes_apart_from_its_split_on(path, agnostic):
    pytest.importorskip("mmcv")
    nms, settings = openmmlab.operators().batched_nms, {"iou_threshold": 0.1, "split_thr": 25}
    model = Calls(lambda *tensors: nms(*tensors, settings, agnostic))
    axes = {name: {0: "count"} for name in "bsl"}
    export(model, candidates(20), path, input_names=list("bsl"), dynamic_axes=axes)
    corners, scores, labels = candidates(40)
    inputs = corners - corners.max() - 1, scores, labels  # mmcv's own step between classes is 0
    assert_computes(path, lambda *tensors: kept_by_hand(*tensors, 0.1), *inputs)


@pytest.mark.parametrize(
    ("target", "exporter"),
    [("jetpack4", "tracing"), ("jetpack5", "tracing"), ("jetpack6", "dynamo")],
)
@pytest.mark.parametrize("boolean", [True, False])
def test_a_query_whose_keys_are_all_masked(path, target, exporter, boolean):
    def attend(x, shown):
        mask = shown if boolean else torch.zeros(4, 4).masked_fill(~shown, -torch.inf)
        return nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    x, shown = torch.randn(1, 2, 4, 8), torch.ones(4, 4).tril().bool()
    export(Calls(attend), (x, shown), path, target, exporter=exporter)
    shown[2] = False
    assert not attend(x, shown)[:, :, 2].any()
    np.testing.assert_allclose(run(path, x, shown)["output"], attend(x, shown), atol=1e-5)


def test_levels_in_another_order_are_refused(path):
    parameters = "value, value_spatial_shapes, value_level_start_index, sampling_locations, "
    apply = gpu_only("MSDeformAttnFunction", parameters + "attention_weights, im2col_step")
    tables = torch.tensor([[2, 3], [1, 2]]), torch.tensor([2, 0])
    inputs = torch.randn(1, 8, 1, 4), torch.rand(1, 3, 1, 2, 2, 2), torch.rand(1, 3, 1, 2, 2)
    with pytest.raises(ExportError, match=r"start at \[2, 0\], and the plugin needs \[0, 6\]"):
        export(Calls(lambda value, *rest: apply(value, *tables, *rest, 64)), inputs, path)


def test_a_function_is_tried_on_the_cpu_but_never_enters_an_extension(path):
    def exported(body):
        parameters = "value, value_spatial_shapes, sampling_locations, attention_weights"
        apply = gpu_only("MSDeformAttnFunction", parameters, body)
        return export(Calls(lambda value, *rest: apply(value, [(2, 4)], *rest)), inputs, path)

    inputs = torch.randn(1, 8, 1, 4), torch.rand(1, 8, 1, 1, 2, 2), torch.rand(1, 8, 1, 1, 2)
    with pytest.raises(ExportError, match="MSDeformAttnFunction does not compute"):
        exported("return value.flatten(2)")
    # Each stands for a kernel that returns without a word, and leaves its output as it was.
    library = torch.library.Library("unchecked", "FRAGMENT")
    library.define("launch(Tensor x) -> Tensor")
    library.impl("launch", torch.zeros_like, "CPU")
    for call in ("onnxruntime').get_device()", "torch').ops.unchecked.launch(value)"):
        assert exported(f"__import__('{call}; return value.flatten(2)").nodes


@pytest.mark.filterwarnings("ignore:Default grid_sample")
def test_sparse4d_samples_that_are_also_limited(path):
    class DeformableFeatureAggregation(sparse4d.DeformableFeatureAggregation):
        @staticmethod
        def feature_sampling(feature_maps, places):
            grid = (2 * places - 1).flatten(0, 1)
            levels = [nn.functional.grid_sample(m.flatten(0, 1), grid) for m in feature_maps]
            shape = (*places.shape[:2], len(levels), sparse4d.CHANNELS, *places.shape[2:4])
            return torch.stack(levels, 1).clamp(max=9).reshape(shape).permute(0, 4, 1, 2, 5, 3)

    model = sparse4d.Head("fallback")
    model.layers[0] = DeformableFeatureAggregation("fallback")
    export(model, sparse4d.frame(0), path)
    features, anchors, fine, *rest = sparse4d.frame(1)
    assert_computes(path, model, features, anchors, 50 * fine, *rest)
    assert "GridSample" in operators(path)
