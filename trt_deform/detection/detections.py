"""What a detector found in one frame."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.detector import EMBEDDINGS, KEYPOINTS
from trt_deform.formats.masks import PackedMasks


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one frame, best first.

    Attributes:
        boxes: float32 [N, 4], as (x1, y1, x2, y2) in the frame's pixels.
        scores: float32 [N].
        labels: int32 [N], which index `classes`.
        classes: the name of each label; empty for an engine without its side file.
        extras: by name, each further output [N, ...] of the model that comes with a box.

    `masks`, `keypoints` and `embeddings` are None unless the model has them.

    Example:
        >>> found = detector(frame)
        >>> for box, score, name in zip(found.boxes, found.scores, found.names):
        ...     print(f"{name} {score:.2f} at {box.round()}")
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: Sequence[str] = field(default=(), repr=False)
    extras: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    _packed: PackedMasks | None = field(default=None, repr=False)

    @property
    def names(self) -> list[str]:
        """Each box's class, or its label's number where the name is not known."""
        known = range(len(self.classes))
        return [self.classes[n] if n in known else str(n) for n in self.labels.tolist()]

    @property
    def keypoints(self) -> np.ndarray | None:
        """float32 [N, P, 3]: x and y in the frame's pixels, and a confidence."""
        return self.extras.get(KEYPOINTS)

    @property
    def embeddings(self) -> np.ndarray | None:
        """float32 [N, E]."""
        return self.extras.get(EMBEDDINGS)

    @property
    def has_masks(self) -> bool:
        return self._packed is not None

    @functools.cached_property
    def masks(self) -> np.ndarray | None:
        """bool [N, H, W] in the frame's pixels, unpacked from bits on first use."""
        return self._packed.unpacked(range(len(self))) if self._packed else None

    def mask(self, index: int) -> np.ndarray:
        """bool [H, W]: one mask, without unpacking the others."""
        return np.asarray(self._bits().unpacked([index])[0])

    def mask_window(self, index: int) -> tuple[tuple[slice, slice], np.ndarray]:
        """One mask at its object's cost: the rows and columns that hold it, and its pixels there.

        Example:
            >>> place, pixels = found.mask_window(0)
            >>> frame[place][pixels] = 0
        """
        return self._bits().window(index)

    def rle(self, index: int) -> dict[str, Any]:
        """One mask as COCO stores it, with `size` and `counts`."""
        return self._bits().rle(index)

    def coco_fields(self, index: int) -> dict[str, Any]:
        """A detection's `segmentation` and `keypoints` as in COCO's results, where it has them."""
        fields: dict[str, Any] = {"segmentation": self.rle(index)} if self.has_masks else {}
        if self.keypoints is not None:
            points = np.nan_to_num(self.keypoints[index]).astype(float)
            fields["keypoints"] = points.round(3).ravel().tolist()
        return fields

    def _bits(self) -> PackedMasks:
        if self._packed is None:
            raise InputError(
                "These detections have no masks.",
                "Export a model that gives masks, and leave its detector's `with_masks` on.",
            )
        return self._packed

    def __len__(self) -> int:
        return len(self.scores)
