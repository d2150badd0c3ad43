"""From a frame to boxes, with a model that has its own preprocessing and decoding."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence, overload

import numpy as np

from trt_deform.errors import EngineError, InputError
from trt_deform.files import PathLike
from trt_deform.formats import (
    destinations,
    detector,
    engine_file,
    frame_profile,
    frames,
    size_rules,
)
from trt_deform.formats.detector import (
    COEFFICIENTS,
    INPUT,
    KEYPOINTS,
    LAYOUT,
    MASK_OUTPUTS,
    OUTPUTS,
    PROTOTYPES,
    Description,
)
from trt_deform.formats.masks import FILLED, PackedMasks
from trt_deform.formats.shapes import Shape
from trt_deform.library import others
from trt_deform.runtime.engine import Engine
from trt_deform.runtime.masks import MaskMaker, MaskRun, Sizes, kept
from trt_deform.runtime.tensors import TensorSpec
from trt_deform.system import packages

from .detections import Detections
from .feeding import PackedFeeder, PictureFeeder, Prepared

if TYPE_CHECKING:
    from .feeding import FrameLike

#: The least score worth showing to a person.
SHOWN = 0.3
_MAKE_ONE = "Make one with `trt-deform export --detector` or `trt-deform rewrite --detector`."


def is_detector(engine: Engine) -> bool:
    return frames.is_whole(engine.inputs, engine.outputs)


class Detector:
    """A whole detector. Call it with a frame or a list, from any thread; close it, or use `with`.

    Args:
        path: an engine, as a file or loaded; or an ONNX file, which runs on the CPU.
        threshold: leave out boxes that score less, beyond those that the model leaves out.
        frame_order: "rgb" or "bgr", as the model was exported. Only an engine without its side
            file needs it.
        device, block_size, cuda_graph, mapped, plugins: as for `Engine`.

    Attributes:
        classes: the name of each label; empty for an engine without its side file.
        frame_order: "rgb" or "bgr", the order of the colours in an array that is no `Frame`.
        batch: the most frames in one call of the engine.
        description: the preprocessing and decoding that the model records, or None.
        engine: the Engine, or None for an ONNX file.
        with_masks: whether calls make the model's masks. Set it to False to save their time; a
            model that drops a detection whose mask is empty then keeps it.

    Example:
        >>> with Detector("model.engine", threshold=0.3) as detector:
        ...     found = detector(PIL.Image.open("street.jpg"))
        ...     each = detector([Frame(array, "nv12-bt709") for array in cameras])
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
        self._masks: MaskMaker | None = None
        self._on_cpu: Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]] | None = None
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
        self.with_masks = bool(self.description and self.description.masks)
        stretches = bool(self.description and self.description.resize == "stretch")
        self._feeder = (PackedFeeder if LAYOUT in self._inputs else PictureFeeder)(
            self._frame, self.frame_order, stretches, self.path, self.engine is None
        )
        self.batch: int = self._feeder.batch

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
        self._inputs = list(engine.inputs)
        rows = engine.outputs["scores"].shape[1:]
        self._extras: Sequence[str] = [
            name
            for name, spec in engine.outputs.items()
            if name not in OUTPUTS and spec.shape[1:2] == rows
        ]
        if self.description:
            self._adopt_outputs(self.description, engine.outputs)
            self._masks = engine._mask_maker(self.description) if self.description.masks else None
        elif PROTOTYPES in engine.outputs:
            raise InputError(
                f"{side} is not there to say how {self.path} makes its masks.",
                "Copy it with the engine, or make both with `trt-deform build`.",
            )

    def _adopt_outputs(self, description: Description, outputs: Mapping[str, TensorSpec]) -> None:
        if missing := [name for name in description.outputs if name not in outputs]:
            raise InputError(
                f"{self.path} lacks {', '.join(missing)}, which its description names.",
                "Export and build it again.",
            )
        if description.masks and outputs[COEFFICIENTS].dtype != np.float32:
            raise InputError(f"{COEFFICIENTS} of {self.path} is not FP32.", "Export it again.")
        self._extras = description.extras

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
        ranges, _ = frame_profile.plan(self.path, self.description, {})
        dtype = np.dtype("int32" if self.description.packed else self.description.frame_type)
        rules = size_rules.read(self.path).get(INPUT, {})
        self._frame = TensorSpec(INPUT, dtype, ranges[INPUT][1], ranges[INPUT], rules)
        self._inputs, self._extras = list(ranges), self.description.extras

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, frame: list[Any] | tuple[Any, ...]
    ) -> list[Detections]: ...

    @overload
    def __call__(self, frame: FrameLike) -> Detections: ...

    def __call__(self, frame: Any) -> Detections | list[Detections]:
        """Detect objects in one frame, or in each of a list.

        Args:
            frame: a `Frame`, a PIL image, or uint8 on the host or the GPU: [H, W, 3] in
                `frame_order`, [H, W, 4] likewise, or grey [H, W]. One on the host that the engine
                was not built for is resized first, with a warning. A list may have any length, and
                mix sizes and formats.

        Returns:
            The boxes that reach the threshold, best first, in the frame's own pixels; for a list,
            a list of them.
        """
        if type(frame) is Prepared or not isinstance(frame, (list, tuple)):
            return self._run([self.prepare(frame)])[0]
        prepared = [
            self.prepare(each, f"Frame {number} of the list") for number, each in enumerate(frame)
        ]
        kinds: dict[Shape, list[int]] = {}
        for number, each in enumerate(prepared):
            kinds.setdefault(each.kind, []).append(number)
        found: dict[int, Detections] = {}
        for numbers in kinds.values():
            for start in range(0, len(numbers), self.batch):
                batch = numbers[start : start + self.batch]
                found.update(zip(batch, self._run([prepared[number] for number in batch])))
        return [found[number] for number in range(len(prepared))]

    def prepare(self, frame: FrameLike, name: str = "") -> Prepared:
        """Check a frame ahead of the call that takes the result. A refusal starts with `name`."""
        try:
            return self._feeder.prepare(frame)
        except InputError as error:
            if not name:
                raise
            raise InputError(f"{name}: {error.cause}", error.remedy) from error

    def _run(self, batch: Sequence[Prepared]) -> list[Detections]:
        inputs: dict[str, Any] = self._feeder.inputs(batch)
        threshold, with_masks = self.threshold, self.with_masks
        masks: Sequence[PackedMasks] = ()
        if self.engine is not None:
            sizes = [Sizes(frame.layout[:2], frame.size) for frame in batch] * with_masks
            sequel = MaskRun(self._masks, sizes, threshold) if self._masks else None
            outputs: Mapping[str, np.ndarray] = self.engine._call((), inputs, sequel=sequel)
            masks = sequel.found if sequel else ()
        elif self._on_cpu is not None:
            whole = inputs[INPUT].on_host(self._frame.dtype)
            outputs = self._on_cpu({**inputs, INPUT: whole})
            if with_masks and PROTOTYPES in outputs:
                masks = [self._cpu_masks(outputs, *each, threshold) for each in enumerate(batch)]
        else:
            raise EngineError(f"The detector {self.path} is closed.", "Load it again.")
        found = []
        for slot, frame in enumerate(batch):
            if outputs["count"].item(slot) < 0:
                raise EngineError(
                    f"{self.path} refused the frame with the {frame.layout}.",
                    "Export and build it again with this release. If that fails too, report it.",
                )
            rows: slice | np.ndarray = slice(kept(outputs, slot, threshold))
            packed = masks[slot] if masks else None
            if packed and self._drops_empty:
                rows = np.flatnonzero(packed.windows[:, FILLED])
                packed.windows = packed.windows[rows]
            boxes, scores, labels = (outputs[name][slot, rows] for name in OUTPUTS[:3])
            extras = {name: outputs[name][slot, rows] for name in self._extras}
            if frame.scale is not None:
                boxes = (boxes * frame.scale).astype(np.float32)
                if KEYPOINTS in extras:
                    factors = np.array([*frame.scale[:2], 1], np.float32)
                    extras[KEYPOINTS] = extras[KEYPOINTS] * factors
            found.append(Detections(boxes, scores, labels, self.classes, extras, packed))
        return found

    @property
    def _drops_empty(self) -> bool:
        steps = self.description and self.description.masks
        return bool(steps and steps.drop_empty)

    def _cpu_masks(
        self, outputs: Mapping[str, np.ndarray], slot: int, frame: Prepared, threshold: float
    ) -> PackedMasks:
        assert self.description
        count = kept(outputs, slot, threshold)
        coefficients, prototypes = (outputs[name][slot] for name in MASK_OUTPUTS)
        boxes = outputs["boxes"][slot, :count] * (1 if frame.scale is None else frame.scale)
        masks = self.description.each_mask(
            coefficients[:count], prototypes, boxes, frame.layout[:2], frame.size
        )
        return PackedMasks.of(masks, frame.size)

    @property
    def least_score(self) -> float:
        """Below this, no box is given: `threshold`, or the model's own if that is higher."""
        return max(float(self.threshold), self.description.threshold if self.description else 0)

    def ordered(self, rgb: np.ndarray) -> np.ndarray:
        """A view of an RGB frame in `frame_order`, or the other way round."""
        return rgb[..., ::-1] if self.frame_order == "bgr" else rgb

    def close(self) -> None:
        """Free the model. Detections stay valid."""
        self._on_cpu = None
        if self.engine is not None:
            self.engine.close()
        if self._masks:
            self._masks.release()

    def __enter__(self) -> Detector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def shown_threshold(description: Description | None) -> float:
    """A model's own threshold if it was given one; its default is low, for measuring mAP."""
    own = description.threshold if description else 0
    return own if own > Description.threshold else SHOWN
