"""What INT8 costs the masks, keypoints and other outputs that come with a detector's boxes."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable

import numpy as np

from trt_deform.comparison import extras
from trt_deform.formats.detector import Description
from trt_deform.formats.frames import sizes_in
from trt_deform.operators.arithmetic import overlaps

from .samples import Arrays

#: As in mAP, where an overlap counts in full from 0.95 on, and not at all below 0.5.
_STEPS = np.linspace(0.05, 0.5, 10)


def worst(
    runs: Iterable[tuple[Arrays, Arrays, Arrays]], config: Description, least: float
) -> tuple[str, float]:
    """The one that loses most, in points of mAP, among the boxes that both models find.

    Each run is an input, the original's outputs and the quantized model's. The original's boxes
    count from a score of `least` on.
    """
    lost: dict[str, list[float]] = defaultdict(list)
    for inputs, *sides in runs:
        for slot, size in enumerate(sizes_in(inputs)):
            want, got = ({name: side[name][slot] for name in config.outputs} for side in sides)
            boxes, count = want["boxes"][: want["count"].item()], got["count"].item()
            near = overlaps(boxes, got["boxes"][:count])
            near *= want["labels"][: len(boxes), None] == got["labels"][:count]
            rows = np.flatnonzero((near >= 0.5).any(1) & (want["scores"][: len(boxes)] >= least))
            lengths = np.maximum(boxes[:, 2:] - boxes[:, :2], 1)
            for extra in (
                extras.of_frame(got, want, lengths, size[::-1], config) if len(rows) else ()
            ):
                errors = extra.errors((rows, near[rows].argmax(1)))
                lost[extra.name] += (errors[:, None] > _STEPS).mean(1).tolist()
    drops = [(name, 100 * float(np.mean(each))) for name, each in lost.items()]
    return max(drops, key=lambda drop: drop[1], default=("", 0.0))
