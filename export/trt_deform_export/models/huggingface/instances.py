"""transformers' models for instance segmentation: how their masks are made, and their own masks."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from trt_deform.formats.detector import Description
from trt_deform_export.graph.detector.source import MASKS, Fields, Prediction, Source

#: The model type that has masks and no boxes, and its outputs.
BOXLESS, OUTPUTS = "mask2former", ("class_queries_logits", "masks_queries_logits")
#: Its processor takes every mask to this size, whatever the image's.
_GRID = 384, 384
#: Those of the best rows are made, for the check.
_COMPARED = 20


def describe_boxless(source: Source, config: Fields, given: Fields) -> None:
    """After `source` has got its processor's steps."""
    fields = source.fields
    source.heads, source.outputs, source.extras = ["detr"], OUTPUTS[:1], {MASKS: ""}
    fields["masks"] = {"grid": _GRID, "nearest": True, "drop_empty": True, "bounds": True}
    # Scores come rounded to six decimals, so fainter ones cannot be compared.
    fields["threshold"] = Description.threshold
    fields.update({"max_detections": config["num_queries"]} if "num_queries" in config else {})
    if "mean" in fields and fields.get("resize") != "stretch":
        for name in ("resize", "size", "fit", "rounding", "fill"):
            fields.pop(name, None)
        fields.update({"resize": "stretch"} if given.get("resize") == "stretch" else {})
        fields["antialias"] = True
        source.objection = (
            "This processor gives each image a size of its own, and bars would change a "
            "Mask2Former's scores: give --resize stretch, and --shapes in your frames' proportions."
        )


def of_boxless(processor: Any, outputs: Any, size: Sequence[int], image: np.ndarray) -> Prediction:
    """It has no boxes, so they are the bounds of its masks at their own size."""
    import torch
    from torchvision.ops import masks_to_boxes

    own, in_frame = _instances(processor, outputs, _GRID), _instances(processor, outputs, size)
    best = sorted(own, reverse=True)
    boxes = masks_to_boxes(torch.stack([own[key] for key in best])) if best else torch.zeros(0, 4)
    boxes = (boxes.numpy() + np.array([0, 0, 1, 1])) * np.tile(np.divide(size, _GRID)[::-1], 2)
    scores, labels = np.reshape(best, (-1, 2)).T
    return Prediction(image, (boxes, scores, labels), _picked(in_frame, best, size))


def masks_of(processor: Any, outputs: Any, size: Sequence[int], found: Any) -> np.ndarray:
    """Those of the best boxes that `post_process_object_detection` has `found`."""
    rows = zip(found["scores"].tolist(), found["labels"].tolist())
    best = [(round(score, 6), label) for score, label in rows][: outputs.logits.shape[1]]
    return _picked(_instances(processor, outputs, size), best, size)


def _instances(processor: Any, outputs: Any, size: Sequence[int]) -> dict[tuple[float, int], Any]:
    """The masks that are not empty, by their scores and labels."""
    (found,) = processor.post_process_instance_segmentation(
        outputs, threshold=0.0, target_sizes=[tuple(size)], return_binary_maps=True
    )
    keys = ((each["score"], each["label_id"]) for each in found["segments_info"])
    return dict(zip(keys, found["segmentation"]))


def _picked(
    masks: dict[tuple[float, int], Any], keys: Sequence[tuple[float, int]], size: Sequence[int]
) -> np.ndarray:
    return np.array([np.asarray(masks.get(key, np.zeros(size))) > 0 for key in keys[:_COMPARED]])
