"""From a frame to boxes, with a model that has its own preprocessing and decoding."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Mapping, Sequence, cast

import numpy as np

from trt_deform.errors import EngineError, InputError
from trt_deform.files import PathLike, quoted
from trt_deform.formats import destinations, detector, engine_file, frames, images
from trt_deform.formats.detector import INPUT, OUTPUTS, Description
from trt_deform.formats.shapes import Shape, spell, spell_range
from trt_deform.library import others
from trt_deform.runtime.engine import Engine
from trt_deform.runtime.memory import DeviceArray
from trt_deform.runtime.tensors import TensorSpec
from trt_deform.system import packages

if TYPE_CHECKING:
    from PIL.Image import Image

    from trt_deform.runtime.interfaces import Input

#: The least score worth showing to a person.
SHOWN = 0.3
_MAKE_ONE = "Make one with `trt-deform export --detector` or `trt-deform rewrite --detector`."
_log = logging.getLogger("trt_deform")


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one frame, best first.

    Attributes:
        boxes: float32 [N, 4], as (x1, y1, x2, y2) in the frame's pixels.
        scores: float32 [N].
        labels: int32 [N], which index `classes`.
        classes: the name of each label; empty for an engine without its side file.

    Example:
        >>> found = detector(frame)
        >>> for box, score, name in zip(found.boxes, found.scores, found.names):
        ...     print(f"{name} {score:.2f} at {box.round()}")
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: Sequence[str] = field(default=(), repr=False)

    @property
    def names(self) -> list[str]:
        """Each box's class, or its label's number where the name is not known."""
        known = range(len(self.classes))
        return [self.classes[n] if n in known else str(n) for n in self.labels.tolist()]

    def __len__(self) -> int:
        return len(self.scores)


def is_detector(engine: Engine) -> bool:
    return list(engine.inputs) == [INPUT] and engine.outputs.keys() >= set(OUTPUTS)


class Detector:
    """A whole detector. Call it with a frame, from any thread; close it, or use `with`.

    Args:
        path: an engine, as a file or loaded; or an ONNX file, which runs on the CPU.
        threshold: leave out boxes that score less, beyond those that the model leaves out.
        frame_order: "rgb" or "bgr", as the model was exported. Only an engine without its side
            file needs it.
        device, block_size, cuda_graph, mapped, plugins: as for `Engine`.

    Attributes:
        classes: the name of each label; empty for an engine without its side file.
        frame_order: "rgb" or "bgr", the order in which frames must have their colours.
        description: the preprocessing and decoding that the model records, or None.
        engine: the Engine, or None for an ONNX file.

    Example:
        >>> with Detector("model.engine", threshold=0.3) as detector:
        ...     found = detector(PIL.Image.open("street.jpg"))
        >>> print(found.names, found.boxes)
    """

    def __init__(
        self,
        path: PathLike | Engine,
        device: int = 0,
        *,
        threshold: float = 0.0,
        frame_order: str | None = None,
        block_size: int | str | None = None,
        cuda_graph: bool = True,
        mapped: bool | None = None,
        plugins: others.Libraries = (),
    ) -> None:
        if not (isinstance(threshold, (int, float, np.floating)) and 0 <= threshold <= 1):
            raise InputError(f"{threshold!r} is not a threshold.", "Give a score from 0 to 1.")
        if frame_order not in (None, *detector.ORDERS):
            raise InputError(f"{frame_order!r} is not a frame order.", 'Give "rgb" or "bgr".')
        self.threshold, self._stated_order = threshold, frame_order
        self.path = path.path if isinstance(path, Engine) else Path(path)
        self.engine: Engine | None = None
        self.description: Description | None = None
        self._on_cpu: Callable[[Mapping[str, Input]], Mapping[str, np.ndarray]] | None = None
        self._warned = False
        if isinstance(path, Engine):
            self._adopt(path)
        elif destinations.ONNX.is_named(self.path):
            self._load_onnx()
        else:
            engine = Engine(
                path,
                device,
                block_size=block_size,
                cuda_graph=cuda_graph,
                mapped=mapped,
                plugins=plugins,
            )
            try:
                self._adopt(engine)
            except BaseException:
                engine.close()
                raise
        self.classes: Sequence[str] = self.description.classes if self.description else ()

    def _adopt(self, engine: Engine) -> None:
        if not is_detector(engine):
            raise InputError(
                f"{self.path} is not a whole detector: it takes {', '.join(engine.inputs)} and "
                f"gives {', '.join(engine.outputs)}.",
                _MAKE_ONE,
            )
        record, side = engine_file.read_record(self.path), engine_file.record_path(self.path)
        if record and record.detector:
            self.description = detector.parse(record.detector, side)
        self.frame_order = self._order(side)
        self.engine, self._frame = engine, engine.inputs[INPUT]

    def _order(self, record: Path) -> str:
        """Nothing in an engine tells it, and frames in the wrong order give plausible boxes."""
        order = self.description.frame_order if self.description else self._stated_order
        if order is None:
            raise InputError(
                f"{record} is not there to say whether {self.path} takes RGB or BGR frames.",
                "Copy it with the engine, or make both with `trt-deform build`. In Python, "
                '`frame_order="rgb"` or "bgr" states the order that the model was exported with.',
            )
        if self._stated_order not in (None, order):
            raise InputError(
                f"{self.path} takes {order} frames, not {self._stated_order}.",
                "Give it those, or export with another --frame-order.",
            )
        return order

    def _load_onnx(self) -> None:
        self.description = detector.read(self.path)
        if self.description is None:
            raise InputError(f"{self.path} is not a whole detector.", _MAKE_ONE)
        self.frame_order = self._order(self.path)
        model = packages.workstation("graph.ir.storage", "graph").load_model(self.path)
        self._on_cpu = packages.workstation("graph.pipeline", "graph").runner(model)
        # The default engine's range, so that both get the same pixels.
        shapes = self.description.frame_shapes()
        dtype = np.dtype(self.description.frame_type)
        self._frame = TensorSpec(INPUT, dtype, (1, -1, -1, 3), shapes)

    def __call__(self, frame: Input) -> Detections:
        """Detect objects in one frame.

        Args:
            frame: uint8 [H, W, 3] in `frame_order`, on the host or the GPU; or a PIL image. One on
                the host that is outside the engine's sizes is resized first, with a warning.

        Returns:
            The boxes that reach the threshold, best first, in the frame's own pixels.
        """
        layout = frame.layout if type(frame) is DeviceArray else _gpu_layout(frame)
        scale = None
        if layout is not None:
            frame = self._gpu_frame(layout)
        else:
            frame, scale = self._host_frame(frame)
        inputs: Mapping[str, Input] = {INPUT: frame}
        if self.description and self.description.packed:
            inputs = frames.inputs_for(list(np.asarray(frame)), self.description)
        if self.engine is not None:
            outputs: Mapping[str, np.ndarray] = self.engine(inputs, on_device=False)
        elif self._on_cpu is not None:
            outputs = self._on_cpu(inputs)
        else:
            raise EngineError(f"The detector {self.path} is closed.", "Load it again.")
        scores = outputs["scores"][0, : outputs["count"].item()]
        count = np.count_nonzero(scores >= self.threshold)
        boxes = outputs["boxes"][0, :count]
        if scale is not None:
            boxes = (boxes * scale).astype(np.float32)
        return Detections(boxes, scores[:count], outputs["labels"][0, :count], self.classes)

    @property
    def least_score(self) -> float:
        """Below this, no box is given: `threshold`, or the model's own if that is higher."""
        return max(float(self.threshold), self.description.threshold if self.description else 0)

    def ordered(self, rgb: np.ndarray) -> np.ndarray:
        """A view of an RGB frame in `frame_order`, or the other way round."""
        return rgb[..., ::-1] if self.frame_order == "bgr" else rgb

    def _gpu_frame(self, layout: Mapping[str, object]) -> _GpuFrame:
        if self.engine is None:
            raise InputError(
                f"The frame is on the GPU, and {self.path} runs on the CPU.",
                "Copy the frame to the host, or use an engine.",
            )
        frame = _GpuFrame(layout)
        if len(frame.shape) != 4 or frame.shape[::3] != (1, 3):
            raise _not_a_frame(frame.given)
        if not self._frame.fits(frame.shape):
            raise InputError(*self._out_of_range(frame.shape))
        return frame

    def _host_frame(self, frame: Input) -> tuple[np.ndarray, np.ndarray | None]:
        """The model's input; and if that had to be resized, the factors that undo it in a box."""
        if hasattr(frame, "getbands"):  # Pillow's, which knows its own colours
            frame = self.ordered(images.pixels_of(cast("Image", frame)))
        given = array = np.asarray(frame)
        if array.dtype != np.uint8 and array.dtype != self._frame.dtype:
            kind = f"holds {array.dtype}" if array.ndim else f"is {type(frame).__name__}"
            raise InputError(
                f"The frame {kind}; expected an array of uint8.",
                "Pass the pixels as they are, from 0 to 255: the detector scales them itself.",
            )
        if array.ndim == 4 and len(array) == 1:
            array = array[0]
        if array.ndim == 2:
            array = array[..., None]
        if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
            raise _not_a_frame(given.shape)
        if array.dtype.kind == "f" and _is_scaled(array):
            raise InputError(
                "The frame's values are not from 0 to 255: it has been scaled or normalised.",
                "Pass the pixels as they are: the detector scales them itself.",
            )
        shape = (1, *array.shape[:2], 3)
        array = np.broadcast_to(array[..., :3], shape)  # grey is repeated, and alpha dropped
        if self._frame.fits(shape):
            return array, None
        size = self._nearest_size(shape)
        if not self._warned:
            self._warned = True
            cause, remedy = self._out_of_range(shape)
            _log.warning("%s Such frames are first resized on the CPU. %s", cause, remedy)
        scale = np.tile(np.divide(shape[1:3], size)[::-1], 2)
        return images.resized(array[0], size)[None], scale

    def _nearest_size(self, shape: Shape) -> Shape:
        """A size in range, of the same proportions unless the model stretches frames anyway."""
        low, _, high, size = np.array([*self._frame.range, shape])[:, 1:3]
        least, most = max(low / size), min(high / size)
        if self.description and self.description.resize == "stretch":
            return tuple(np.clip(size, low, high).tolist())
        if least > most:
            raise InputError(*self._out_of_range(shape))
        return tuple(np.rint(size * np.clip(1, least, most)).astype(int).tolist())

    def _out_of_range(self, shape: Shape) -> tuple[str, str]:
        smallest, _, largest = self._frame.range
        low, high = list(map(min, smallest, shape)), list(map(max, largest, shape))
        taken = spell_range(self._frame.range)
        cause = f"The frame is {spell(shape)}, and {self.path} takes {taken}."
        if self.engine is None:
            return cause, f"Resize it, or export with `--max-frame {spell(high[1:3])}`."
        record = engine_file.read_record(self.path)
        model = self.path.parent / record.onnx if record else self.path.with_suffix(".onnx")
        return (
            cause,
            f"Build for it with `trt-deform build {quoted(model)} --min-shapes {spell(low)} "
            f"--max-shapes {spell(high)}`.",
        )

    def close(self) -> None:
        """Free the model. Detections stay valid."""
        self._on_cpu = None
        if self.engine is not None:
            self.engine.close()

    def __enter__(self) -> Detector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def shown_threshold(description: Description | None) -> float:
    """A model's own threshold if it was given one; its default is low, for measuring mAP."""
    own = description.threshold if description else 0
    return own if own > Description.threshold else SHOWN


def _is_scaled(frame: np.ndarray) -> bool:
    """By a few thousand of its pixels. Bicubic resizing may leave some a little out of range."""
    sample = frame[:: len(frame) // 64 + 1, :: frame.shape[1] // 64 + 1, :3]
    low, high = sample.min(), sample.max()
    if low < 0 and high < 8:
        return True
    return not high < 512 or (high <= 1 and bool((sample % 1).any()))


def _gpu_layout(frame: object) -> Mapping[str, object] | None:
    try:
        return getattr(frame, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError) as error:  # such as torch's, for a tensor with a gradient
        raise InputError(f"Cannot use the frame on the GPU: {error}") from error


class _GpuFrame:
    """A caller's array on the GPU, with a batch axis."""

    def __init__(self, layout: Mapping[str, object]) -> None:
        self.given = self.shape = tuple(cast(Shape, layout["shape"]))
        strides = cast("Shape | None", layout.get("strides"))
        if len(self.shape) == 3:
            self.shape, strides = (1, *self.shape), strides and (0, *strides)
        self.__cuda_array_interface__ = {**layout, "shape": self.shape, "strides": strides}


def _not_a_frame(shape: Shape) -> InputError:
    return InputError(
        f"The frame has shape {spell(shape)}; expected height x width x 3.",
        "Pass one frame at a time, with its colours on the last axis.",
    )
