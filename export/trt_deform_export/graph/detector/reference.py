"""A whole detector's preprocessing and decoding in NumPy, which its graph is checked against."""

from __future__ import annotations

import numpy as np

from trt_deform.formats.detector import OUTPUTS, Description
from trt_deform.operators.decode import HEADS, Decode
from trt_deform.operators.frame import PIXEL_FORMATS, Placement

from .heads import Arrays, Head


def decoder(head: Head, config: Description) -> Decode:
    return Decode(
        head=HEADS.index(head.kind),
        parts=len(head.outputs),
        transposed=int(head.transposed),
        logits=int(head.logits),
        size=config.size,
        masked=int(config.pixel_mask),
        threshold=float(config.threshold),
        iou=1.0 if config.iou is None else float(config.iou),
        max_detections=config.max_detections,
        clip=int(config.clip),
    )


def placement(frame: np.ndarray, config: Description) -> Placement:
    return config.preprocess.placement(*frame.shape[:2])


def pixel_mask(frame: np.ndarray, config: Description) -> np.ndarray:
    """[1, height, width]: 1 where the network's input has the frame, and 0 in the bars."""
    top, left, rows, columns, *_ = placement(frame, config)
    mask = np.zeros((1, *config.size), np.int64)
    mask[:, top : top + rows, left : left + columns] = 1
    return mask


def preprocess(frame: np.ndarray, config: Description) -> np.ndarray:
    """The network's input for a frame [height, width, 3]."""
    image = config.preprocess.image(frame, PIXEL_FORMATS.index(config.frame_order))
    return np.ascontiguousarray(image[None], np.float32)


def frame_of(image: np.ndarray, config: Description) -> np.ndarray:
    """The frame that comes nearest to giving this input [3, height, width]."""
    pixels = (image.transpose(1, 2, 0) * config.std + config.mean) / config.scale
    pixels = pixels[..., :: 1 if config.frame_order == config.network_order else -1]
    return np.asarray(np.nan_to_num(pixels).clip(0, 255).round(), np.uint8, order="C")


def postprocess(
    outputs: Arrays, head: Head, frame: np.ndarray, config: Description
) -> dict[str, np.ndarray]:
    """The detector's outputs for the network's, on one frame."""
    decode = decoder(head, config)
    arrays = [*(outputs[name] for name in head.outputs), np.array([placement(frame, config)])]
    with np.errstate(over="ignore"):
        results = zip(OUTPUTS, decode.reference(decode.by_role(arrays)), decode.outputs())
    return {name: values.astype(spec.dtype) for name, values, spec in results}


def candidates(
    outputs: Arrays, head: Head, frame: np.ndarray, config: Description
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The boxes in the frame's pixels, scores and labels that the detector chooses among."""
    decode = decoder(head, config)
    with np.errstate(over="ignore"):
        boxes, scores, labels, _ = decode.candidates([outputs[name][0] for name in head.outputs])
    return decode.in_frame(boxes, placement(frame, config)), scores.clip(0), labels
