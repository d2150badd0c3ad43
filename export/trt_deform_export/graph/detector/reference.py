"""A whole detector's preprocessing and decoding in NumPy, which its graph is checked against."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trt_deform.formats.detector import (
    COEFFICIENTS,
    EMBEDDINGS,
    KEYPOINTS,
    OUTPUTS,
    PROTOTYPES,
    Description,
)
from trt_deform.operators.arithmetic import softmax
from trt_deform.operators.decode import HEADS, Candidates, Decode
from trt_deform.operators.frame import PIXEL_FORMATS, Placement
from trt_deform.operators.masks import MaskSteps

from .heads import Arrays, Head
from .source import HEAT, MASKS, SHIFT

#: CenterNet moves a keypoint to the nearest of this many peaks that score above that,
PEAKS, LEAST_PEAK = 100, 0.1
#: if it is in the box and within this share of the box's longer side. Fainter peaks are put far.
REACH, FAR = 0.3, -1e4
#: An embedding is divided by at least this, as in torch's `normalize`.
LEAST_LENGTH = 1e-12


def decoder(head: Head, config: Description) -> Decode:
    return Decode(
        head=HEADS.index(head.kind),
        parts=3 if head.has_sides else len(head.outputs),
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
    with np.errstate(over="ignore"):
        arrays = [*_parts(outputs, head), np.array([placement(frame, config)])]
        *found, rows = decode.reference(decode.by_role(arrays))
    results = {n: x.astype(spec.dtype) for n, x, spec in zip(OUTPUTS, found, decode.outputs())}
    extras = following(outputs, head, frame, config, rows[0].astype(int))
    return {**results, **{name: x[None].astype(np.float32) for name, x in extras.items()}}


def candidates(outputs: Arrays, head: Head, frame: np.ndarray, config: Description) -> Candidates:
    """Those that the detector chooses among, with boxes in the frame's pixels."""
    decode = decoder(head, config)
    with np.errstate(over="ignore"):
        boxes, scores, *rest = decode.candidates([part[0] for part in _parts(outputs, head)])
    return Candidates(decode.in_frame(boxes, placement(frame, config)), scores.clip(0), *rest)


def following(
    outputs: Arrays, head: Head, frame: np.ndarray, config: Description, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """What comes with the boxes of these rows, without the batch axis.

    A network that has a mask for each query does not tell its factors. So here those masks are the
    prototypes, and a row's coefficients pick its own.
    """
    roles = (*config.extras, *{COEFFICIENTS} & head.extras.keys())
    found = {role: _of(outputs, head, role)[rows] for role in roles}
    if MASKS in head.extras:
        found[PROTOTYPES] = outputs[head.extras[MASKS].output][0]
        if COEFFICIENTS not in found:
            found[COEFFICIENTS] = rows[:, None] == np.arange(head.places)
    if head.has_directions:
        lengths = np.linalg.norm(found[EMBEDDINGS].astype(float), axis=1, keepdims=True)
        found[EMBEDDINGS] = found[EMBEDDINGS] / lengths.clip(LEAST_LENGTH)
    if KEYPOINTS in found:
        points, sure = np.split(found[KEYPOINTS].astype(float), [2], 2)
        if head.kind == "centernet":
            points = points + _cells(head)[rows, None]
            points = snapped(points, outputs, head, rows) if HEAT in head.extras else points
        pairs = np.tile(points * head.unit(config.size), 2)
        points = decoder(head, config).in_frame(pairs, placement(frame, config))[..., :2]
        sure = _sigmoid(sure) if head.extras[KEYPOINTS].logits else sure
        found[KEYPOINTS] = np.dstack([points, sure if sure.size else np.ones(points.shape[:2])])
    return found


def snapped(points: np.ndarray, outputs: Arrays, head: Head, rows: np.ndarray) -> np.ndarray:
    """CenterNet's keypoints [K, P, 2], in cells, once they have moved to their heat maps' peaks."""
    _, sides, *shift = (x[0].reshape(len(x[0]), -1).T[rows] for x in _parts(outputs, head))
    centres, result = _cells(head)[rows] + (shift[0] if shift else 0.5), points.copy()
    places = _cells(head) + (_of(outputs, head, SHIFT) if SHIFT in head.extras else 0.5)
    for joint, heat in enumerate(outputs[head.extras[HEAT].output][0]):
        around = sliding_window_view(np.pad(heat, 1, "edge"), (3, 3)).max((2, 3))
        scores = ((_sigmoid(heat) if head.extras[HEAT].logits else heat) * (heat == around)).ravel()
        best = np.argsort(-scores, kind="stable")[:PEAKS]
        peaks = np.where(scores[best, None] > LEAST_PEAK, places[best], FAR)
        apart = np.linalg.norm(points[:, joint, None] - peaks, axis=2)
        nearest = peaks[apart.argmin(1)]
        moves = (abs(nearest - centres) <= sides / 2).all(1) & (
            apart.min(1) <= REACH * sides.max(1)
        )
        result[moves, joint] = nearest[moves]
    return result


def _of(outputs: Arrays, head: Head, role: str) -> np.ndarray:
    return np.asarray(head.extras[role].of(outputs[head.extras[role].output])[0])


def _cells(head: Head) -> np.ndarray:
    return np.argwhere(np.ones(head.shapes[0][2:]))[:, ::-1]


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def _parts(outputs: Arrays, head: Head) -> list[np.ndarray]:
    """The decoding node's inputs."""
    parts = [outputs[name] for name in head.outputs]
    if head.trailing:
        return np.split(parts[0], [-head.trailing], 2 - head.transposed)[:1]
    if head.clamped:
        return [parts[0], parts[1].clip([-np.inf, -np.inf, 0, 0])]
    if head.has_sides:
        before, after = np.split(parts[1], 2, 1)
        return [parts[0], before + after, (after - before) / 2 + [*parts, 0.5][2]]
    return _of_masks(parts[0][0], parts[1][0], head.grid) if head.grid else parts


def _of_masks(logits: np.ndarray, masks: np.ndarray, grid: tuple[int, ...]) -> list[np.ndarray]:
    """A box encloses its mask, and a score is multiplied by the mask's mean probability.

    Before that, only as many pairs of query and class are kept as there are queries.
    """
    scores, boxes = softmax(logits.astype(float))[:, :-1], np.zeros((len(masks), 4))
    scores[scores < np.sort(scores, None)[-len(masks)]] = 0
    down, across = MaskSteps().weights(masks.shape[1:], grid, Placement(0, 0, *grid, *grid))
    for row, mask in enumerate(masks):
        mask = down @ mask @ across.T
        scores[row] *= _sigmoid(mask[mask > 0]).sum() / max((mask > 0).sum(), 1)
        if scores[row].any():
            x, y = (np.flatnonzero((mask > 0).any(axis)) for axis in (0, 1))
            low, high = np.array([[x[0], y[0]], [x[-1] + 1, y[-1] + 1]]) / grid[::-1]
            boxes[row] = *(low + high) / 2, *(high - low)
    return [scores[None], boxes[None]]
