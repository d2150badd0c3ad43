"""A frame's masks as the kernel writes them: bits, for a window around each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable

import numpy as np

#: The columns of a table of windows, as in TdMaskWindow.
TOP, LEFT, HEIGHT, WIDTH, OFFSET, FILLED = range(6)
WINDOW_FIELDS = 6


def words_used(windows: np.ndarray) -> int:
    ends = windows[:, OFFSET] + windows[:, HEIGHT] * (windows[:, WIDTH] + 31 >> 5)
    return int(ends.max(initial=0))


@dataclass(eq=False)
class PackedMasks:
    #: The frame's height and width.
    size: tuple[int, ...]
    #: int64 [n, WINDOW_FIELDS].
    windows: np.ndarray
    #: uint32, flat.
    words: np.ndarray

    @classmethod
    def of(cls, masks: Iterable[np.ndarray], size: tuple[int, ...]) -> PackedMasks:
        """From bool [H, W] for each."""
        windows, parts, offset = [], [np.zeros(0, np.uint32)], 0
        for mask in masks:
            y, x = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
            if not len(y):
                windows.append((0,) * WINDOW_FIELDS)
                continue
            part = mask[y[0] : y[-1] + 1, x[0] : x[-1] + 1]
            windows.append((y[0], x[0], *part.shape, offset, 1))
            part = np.pad(part, [(0, 0), (0, -part.shape[1] % 32)])
            parts.append(np.packbits(part.ravel(), bitorder="little").view(np.uint32))
            offset += len(parts[-1])
        table = np.array(windows, np.int64).reshape(-1, WINDOW_FIELDS)
        return cls(size, table, np.concatenate(parts))

    def window(self, index: int) -> tuple[tuple[slice, slice], np.ndarray]:
        """The rows and columns of the frame outside which a mask is empty, and its pixels there."""
        top, left, height, width, offset, _ = self.windows[index].tolist()
        pitch = -(-width // 32)
        rows = self.words[offset : offset + height * pitch].view(np.uint8)
        bits = np.unpackbits(rows, bitorder="little").reshape(height, 32 * pitch)
        return np.s_[top : top + height, left : left + width], bits[:, :width].view(bool)

    def unpacked(self, indices: Iterable[int]) -> np.ndarray:
        """bool [n, H, W]."""
        chosen = list(indices)
        masks = np.zeros((len(chosen), *self.size), bool)
        for mask, index in zip(masks, chosen):
            place, pixels = self.window(index)
            mask[place] = pixels
        return masks

    def rle(self, index: int) -> dict[str, object]:
        """In COCO's compressed run-length encoding, which goes down one column after another."""
        (rows, columns), pixels = self.window(index)
        height, width = self.size
        x, y = np.nonzero(np.diff(np.pad(pixels.T, [(0, 0), (1, 1)])))
        places = (columns.start + x) * height + rows.start + y
        changes, times = np.unique(places, return_counts=True)
        # A run may go on from a column's end to the next one's start.
        changes = changes[(times == 1) & (changes < height * width)]
        runs = np.diff(np.concatenate([[0], changes, [height * width]]))
        return {"size": [height, width], "counts": _spelled(runs)}


def _spelled(runs: np.ndarray) -> str:
    """Five bits to a letter, lowest first, with a sixth that says whether more follow."""
    values = np.concatenate([runs[:3], runs[3:] - runs[1:-2]])[:, None]
    shifted = values >> 5 * np.arange(7)
    more = (shifted < -16) | (shifted > 15)
    used = np.hstack([np.ones_like(more[:, :1]), more[:, :-1]])
    return str(((shifted & 31) + 32 * more + 48)[used].astype(np.uint8).tobytes().decode())
