"""mmcv's RoIAlign and NMS, as the standard nodes that TensorRT reads as mmcv computes them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping, Tuple

import torch
from torch import Tensor

from trt_deform.errors import ExportError
from trt_deform_export.graph.compat.boxes import MAX_CANDIDATES
from trt_deform_export.ops.traced_sizes import Pair, pair

if TYPE_CHECKING:
    from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext

#: The IoU threshold, the score threshold, and the most boxes to keep if that is positive.
_Limits = Tuple[float, float, int]
_LOWEST = torch.finfo(torch.float32).min
_AFTERWARDS = "Return the boxes and scores, and suppress them after the engine."
_NMS_OPTIONS = {"iou_threshold", "offset", "score_threshold", "max_num"}


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Pair,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
) -> Tensor:
    from torchvision import ops

    size, ratio, scale = pair(output_size), max(int(sampling_ratio), 0), float(spatial_scale)
    if pool_mode == "max" and ratio:
        # ONNX's "max" is of each sample's four weighted corners, so each sample gets its own bin.
        samples = ops.roi_align(input, rois, [ratio * n for n in size], scale, 1, bool(aligned))
        return torch.max_pool2d(samples, [ratio, ratio])
    if pool_mode != "avg":
        raise ExportError(
            f"roi_align with pool_mode={pool_mode!r} and sampling_ratio={ratio} has no ONNX form.",
            "Use pool_mode='avg', or 'max' with a sampling_ratio above 0.",
        )
    return ops.roi_align(input, rois, size, scale, ratio, bool(aligned))


def nms(
    bboxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0,
    max_num: int = -1,
) -> Tensor:
    if offset:  # sides are x2 - x1 + 1
        bboxes = bboxes + torch.tensor([0.0, 0.0, 1.0, 1.0])
    # Without a threshold, TensorRT would drop the scores that are not positive.
    least = float(score_threshold) if score_threshold > 0 else _LOWEST
    limits = float(iou_threshold), least, int(max_num)
    if torch.jit.is_tracing():
        return _TracedNms.apply(upright(bboxes), scores, limits)
    return _suppress(upright(bboxes), scores, limits)


def upright(boxes: Tensor) -> Tensor:
    """A box whose corners are swapped overlaps no other in PyTorch. ONNX would swap them back."""
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat([low, torch.maximum(low, high)], -1)


def nms_by_class(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: Mapping[str, float | str] | None,
    class_agnostic: bool,
) -> tuple[Tensor, Tensor]:
    """In one step, where from `split_thr` boxes on the original loops over the classes."""
    if nms_cfg is None:
        kept = scores.sort(descending=True)[1]
    else:
        if nms_cfg.get("type", "nms") != "nms":
            raise ExportError(f"TensorRT has no {nms_cfg['type']}.", _AFTERWARDS)
        given = {"iou_threshold" if key == "iou_thr" else key: nms_cfg[key] for key in nms_cfg}
        options = {key: float(given[key]) for key in _NMS_OPTIONS & given.keys()}
        agnostic = nms_cfg.get("class_agnostic", class_agnostic)
        step = torch.tensor(0.0) if agnostic else boxes.max() + 1
        if (split := int(nms_cfg.get("split_thr", MAX_CANDIDATES + 1))) <= MAX_CANDIDATES:
            # The loop always keeps classes apart, and the one step only if no corner is negative.
            loops = torch.as_tensor(boxes.shape[0] >= split)
            step = torch.where(loops, boxes.max() - boxes.min() + 2, step)
        apart = boxes + (idxs.to(boxes) * step)[:, None]
        kept = nms(apart, scores, **options)  # type: ignore[arg-type]
    return torch.cat([boxes[kept], scores[kept][:, None]], 1), kept


def _suppress(boxes: Tensor, scores: Tensor, limits: _Limits) -> Tensor:
    from torchvision import ops

    overlap, least, most = limits
    rows = (scores > least).nonzero()[:, 0]
    kept = ops.nms(boxes[rows], scores[rows], overlap)
    return rows[kept[:most] if most > 0 else kept]


class _TracedNms(torch.autograd.Function):
    """One node has all three limits, so that only one size depends on the values."""

    @staticmethod
    def forward(_: object, boxes: Tensor, scores: Tensor, limits: _Limits) -> Tensor:
        return _suppress(boxes, scores, limits)

    @staticmethod
    def symbolic(
        graph: GraphContext, boxes: torch.Value, scores: torch.Value, limits: _Limits
    ) -> torch.Value:
        if graph.opset < 16:
            raise ExportError("TensorRT 8.2 pads the result of NMS to a fixed size.", _AFTERWARDS)
        overlap, least, most = limits
        inputs = (
            graph.op("Unsqueeze", each, _constant(graph, axes))
            for each, axes in ((boxes, [0]), (scores, [0, 1]))
        )
        values = most if most > 0 else MAX_CANDIDATES, overlap, least
        found = graph.op("NonMaxSuppression", *inputs, *(_constant(graph, [n]) for n in values))
        return graph.op("Gather", found, _constant(graph, 2), axis_i=1)


def _constant(graph: GraphContext, value: object) -> torch.Value:
    return graph.op("Constant", value_t=torch.tensor(value))
