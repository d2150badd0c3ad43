"""From cameras' frames to a network's input: resizing, colour conversion and normalisation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, NamedTuple

import numpy as np

from .attributes import AttributeValue, attribute, mode
from .limits import MAX_FRAME_SIDE, MAX_SCALE, NodeError, within
from .shapes import InputShapes
from .spec import FP32, INT32, InputSpec, Operator, OutputSpec

#: In the order of their numbers in a layout. NV12 has the limited range unless it says "full".
PIXEL_FORMATS = (
    *("rgb", "bgr", "rgba", "bgra", "grey"),
    *("nv12-bt601", "nv12-bt601-full", "nv12-bt709", "nv12-bt709-full"),
)
FIRST_NV12 = PIXEL_FORMATS.index("nv12-bt601")
#: For each format, a pixel's bytes in the first plane.
PIXEL_BYTES = (3, 3, 4, 4, 1, 1, 1, 1, 1)
RESIZES = ("stretch", "letterbox", "letterbox-corner")
OUTPUT_TYPES = ("float32", "float16", "int8")
MAX_WORDS = 1 << 29


class Layout(NamedTuple):
    """How one frame lies in its bytes. A height of 0 leaves the batch's slot empty."""

    height: int
    width: int
    #: An index into PIXEL_FORMATS.
    format: int
    #: The bytes from one row to the next, in either plane.
    pitch: int
    #: The byte at which NV12's second plane starts.
    chroma: int = 0

    @property
    def row_bytes(self) -> int:
        odd = self.width % 2 if self.format >= FIRST_NV12 else 0
        return self.width * PIXEL_BYTES[self.format] + odd

    @property
    def end(self) -> int:
        """The bytes up to the last one that belongs to a pixel."""
        last_rows = [self.pitch * (self.height - 1)]
        if self.format >= FIRST_NV12:
            last_rows.append(self.chroma + self.pitch * ((self.height - 1) // 2))
        return max(last_rows) + self.row_bytes

    def lies_within(self, size: int) -> bool:
        """Whether it means something, and all of its pixels are among so many bytes."""
        return (
            1 <= min(self.height, self.width) <= max(self.height, self.width) <= MAX_FRAME_SIDE
            and 0 <= self.format < len(PIXEL_FORMATS)
            and self.pitch >= self.row_bytes
            and (self.chroma >= 0 or self.format < FIRST_NV12)
            and self.end <= size
        )

    def samples(self, data: np.ndarray) -> np.ndarray:
        """[height, width, 3]: each pixel's three samples, from the frame's flat bytes."""
        y, x = np.arange(self.height)[:, None, None], np.arange(self.width)[:, None]
        step = PIXEL_BYTES[self.format]
        places = y * self.pitch + x * step + np.arange(3) * (step > 1)
        if self.format >= FIRST_NV12:
            places[..., 1:] = self.chroma + y // 2 * self.pitch + x // 2 * 2 + np.arange(2)
        return np.asarray(data[places])


class Placement(NamedTuple):
    """Where a frame lies in the network's input, and its own size."""

    top: int = 0
    left: int = 0
    rows: int = 0
    columns: int = 0
    #: It is 0 for an empty slot, and -1 for a layout that was refused.
    height: int = 0
    width: int = 0


@dataclass(frozen=True)
class Preprocess(Operator):
    op = "TrtDeformFrame"
    is_deformable = False
    channel_axis = 1

    #: The height and the width of the network's input.
    size: tuple[int, ...] = attribute((1, 1), 1, MAX_FRAME_SIDE)
    #: The part of it that a frame is scaled into; 0 is all.
    fit: tuple[int, ...] = attribute((0, 0), 0, MAX_FRAME_SIDE)
    #: An index into RESIZES.
    resize: int = mode(len(RESIZES) - 1)
    #: Whether a letterbox rounds the frame's new height, and its new width, down.
    round_down: tuple[int, ...] = attribute((0, 0), 0, 1)
    antialias: int = mode()
    #: 0 takes bytes with their layouts; 1 takes floats in RGB, and 2 in BGR.
    floats: int = mode(2)
    #: Whether the network takes BGR. The next three are in its order.
    bgr: int = mode()
    scale: tuple[float, ...] = attribute((1.0, 1.0, 1.0), -MAX_SCALE, MAX_SCALE)
    bias: tuple[float, ...] = attribute((0.0, 0.0, 0.0), -MAX_SCALE, MAX_SCALE)
    #: The output in the bars.
    fill: tuple[float, ...] = attribute((0.0, 0.0, 0.0), -MAX_SCALE, MAX_SCALE)
    #: An index into OUTPUT_TYPES.
    output_type: int = mode(len(OUTPUT_TYPES) - 1)
    #: The quantization scale of an INT8 image.
    output_scale: float = attribute(1.0, 0, MAX_SCALE)

    def check_attributes(self) -> None:
        if any(part > whole for part, whole in zip(self.fit, self.size)):
            raise NodeError(f"fit {self.fit} must not exceed size {self.size}")
        if not np.float32(self.output_scale):
            raise NodeError("output_scale must be above 0")

    @property
    def area(self) -> tuple[int, ...]:
        """`fit`, with its zeros filled in."""
        return tuple(part or whole for part, whole in zip(self.fit, self.size))

    def inputs(self) -> list[InputSpec]:
        if self.floats:
            return [InputSpec("frame", FP32)]
        return [InputSpec("frame", INT32), InputSpec("layout", INT32)]

    def outputs(self) -> list[OutputSpec]:
        batch = ("frame", 0)
        return [
            OutputSpec([batch, 3, *self.size], OUTPUT_TYPES[self.output_type]),
            OutputSpec([batch, len(Placement._fields)], "float32"),
        ]

    def check_shapes(self, shapes: InputShapes) -> None:
        if self.floats:
            for side in shapes.expect("frame", "N", "H", "W", 3)[1:3]:
                within("the frame's height or width", side, MAX_FRAME_SIDE)
            return
        batch, words = shapes.expect("frame", "N", "words")
        within("the number of a frame's words", words, MAX_WORDS)
        shapes.expect("layout", batch, len(Layout._fields))

    def placement(self, height: int, width: int) -> Placement:
        own, fit = np.array([height, width]), np.array(self.area)
        inner = fit
        if RESIZES[self.resize] != "stretch":
            exact = own * fit[::-1] / own[::-1]
            inner = np.where(self.round_down, np.floor(exact), np.rint(exact)).clip(1, fit)
        start = (self.size - inner) // 2 * (RESIZES[self.resize] == "letterbox")
        return Placement(*map(int, (*start, *inner, *own)))

    def image(self, samples: np.ndarray, format: int) -> np.ndarray:
        """[3, height, width] in real numbers, from one frame's samples [H, W, 3]."""
        top, left, rows, columns, height, width = self.placement(*samples.shape[:2])
        down, across = self.weights(height, rows), self.weights(width, columns)
        resized = down @ samples.transpose(2, 0, 1) @ across.T
        matrix = colour_matrix(format)[:: -1 if self.bgr else 1]
        pixels = (resized.transpose(1, 2, 0) @ matrix[:, :3].T + matrix[:, 3]).clip(0, 255)
        image = np.zeros((*self.size, 3)) + self.fill
        image[top : top + rows, left : left + columns] = pixels * self.scale + self.bias
        return image.transpose(2, 0, 1)

    def weights(self, old: int, new: int) -> np.ndarray:
        """[new, old]: a triangle around each new pixel's centre."""
        distances = abs((np.arange(new)[:, None] + 0.5) * old / new - (np.arange(old) + 0.5))
        weights = (1 - distances / (max(old / new, 1) if self.antialias else 1)).clip(0)
        return np.asarray(weights / weights.sum(1, keepdims=True))

    def reference(self, arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ...]:
        frames = arrays["frame"]
        images = np.zeros((len(frames), 3, *self.size)) + np.reshape(self.fill, (3, 1, 1))
        placements = np.zeros((len(frames), len(Placement._fields)))
        for slot, frame in enumerate(frames):
            if self.floats:
                samples, format = np.fmin(np.fmax(frame, 0), 255), self.floats - 1
            else:
                layout = Layout(*map(int, arrays["layout"][slot]))
                if not layout.lies_within(4 * frame.size):
                    placements[slot] = Placement(height=-1 if layout.height else 0)
                    continue
                samples, format = layout.samples(frame.astype("<i4").view(np.uint8)), layout.format
            images[slot] = self.image(samples, format)
            placements[slot] = self.placement(*samples.shape[:2])
        if OUTPUT_TYPES[self.output_type] == "int8":
            images = np.rint(images / self.output_scale).clip(-128, 127)
        return images, placements

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        """The kernel rounds to 1/256 of a level, which is 1e-5 of a pixel: hence the bias."""
        words = np.random.RandomState(0).randint(-(2**31), 2**31, (2, 720)).astype(np.int32)
        layouts = [Layout(24, 40, 0, 120), Layout(24, 40, FIRST_NV12, 41, 1000)]
        attributes: dict[str, AttributeValue] = {
            "size": (16, 20),
            "resize": 1,
            "antialias": 1,
            "scale": (0.01, 0.02, 0.03),
            "bias": (5.0, 10.0, -20.0),
            "output_type": OUTPUT_TYPES.index(dtype),
        }
        return attributes, [words, np.array(layouts, np.int32)]


def colour_matrix(format: int) -> np.ndarray:
    """[3, 4]: the factors of a pixel's samples in red, green and blue, and an offset for each."""
    name = PIXEL_FORMATS[format]
    if format < FIRST_NV12:
        return np.eye(3, 4)[:: -1 if name.startswith("bgr") else 1]
    red, blue = (0.2126, 0.0722) if "709" in name else (0.299, 0.114)
    luma = np.array([red, 1 - red - blue, blue])
    differences = (np.eye(3)[[2, 0]] - luma) / (2 - 2 * np.array([[blue], [red]]))
    ranges, black = ((255, 255, 255), 0) if name.endswith("full") else ((219, 224, 224), 16)
    inverse = np.linalg.inv(np.vstack([luma, differences]) * np.reshape(ranges, (3, 1)) / 255)
    return np.column_stack([inverse, -inverse @ (black, 128, 128)])
