"""What a model's source, which is its framework or a file's metadata, says about how to use it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, Dict, Mapping, NamedTuple, Sequence, Tuple, Union

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.detector import Description
from trt_deform.formats.images import Preprocessing

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from .candidates import Candidates

#: Some of the fields of a `Description`.
Fields = Dict[str, Any]
#: A height and a width.
Size = Tuple[int, int]
#: Where a network has what comes with a box. The keys are "masks" (one for each query, or
#: prototypes), "mask_coefficients" (unless they are a table's last columns), "keypoints" and
#: "embeddings". A value is an output's name; "" for the one output of a fitting shape; or the shape
#: of the last columns of the head's table, such as (17, 3) for keypoints.
Extras = Mapping[str, Union[str, Sequence[int]]]
#: With the second and third, a centernet head moves its keypoints to their own heat maps' peaks.
MASKS, HEAT, SHIFT = "masks", "keypoint_heat", "keypoint_shift"
#: The name of the input that tells a network where the bars of a letterbox are.
MASK = "pixel_mask"


@dataclass(frozen=True)
class CheckFrame:
    """A frame on which the framework's own prediction is compared with the detector's."""

    #: uint8 [height, width, 3], in RGB.
    frame: np.ndarray
    config: Description
    #: Whether the network has another size than the framework would choose, so it must be told.
    resized: bool
    #: The detector's input to the network, [1, 3, H, W]. The framework's model runs on this in
    #: place of its own input, which is rounded to bytes: that alone could change a top-k.
    image: np.ndarray
    #: The network's outputs for `image` that the head reads, in the head's order.
    outputs: Sequence[np.ndarray]
    #: The PyTorch module that is exported, on the CPU; None for an ONNX file.
    model: Any = None
    #: Its further outputs, under the keys of `Extras`. A table in `outputs` keeps all its columns.
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)


class Prediction(NamedTuple):
    """The framework's result on a `CheckFrame`. A part is None if it has no code for that."""

    #: Its input to the network, [3, h, w]. It may lack bars below and to the right.
    image: ArrayLike | None
    #: Its boxes by their corners in the frame's pixels, their scores and their labels.
    rows: tuple[ArrayLike, ArrayLike, ArrayLike] | None
    #: For each of the rows: a mask [height, width] of the frame's size, which is set where not 0;
    masks: ArrayLike | None = None
    #: keypoints [P, 2 or 3] in the frame's pixels, where the third number is a confidence;
    keypoints: ArrayLike | None = None
    #: and an embedding.
    embeddings: ArrayLike | None = None


@dataclass
class Source:
    """One model's settings, as far as its source gives them. The empty one says nothing."""

    #: For messages, such as "transformers".
    name: str = ""
    fields: Fields = field(default_factory=dict)
    #: The heads that the network may have.
    heads: Sequence[str] = ()
    #: The outputs that the head reads, where the network has them under these names.
    outputs: Sequence[str] = ()
    #: How the head's table is made of the network's outputs, if it is not one of them.
    candidates: Candidates | None = None
    #: What comes with a box. How a mask is made of it is in `fields`.
    extras: Extras = field(default_factory=dict)
    #: A regular expression for the outputs that serve only training.
    training_outputs: str = ""
    #: Whether the head has a last class that is never used, and so needs no name.
    spare_label: bool = False
    #: Whether the framework takes a query's negative width or height for 0.
    clamps_sizes: bool = False
    #: Whether the network needs a pixel mask to make sense of an input with bars.
    reads_mask: bool = False
    #: Whether the framework has no fixed size, and swaps the sides of `size` for a portrait frame.
    turns: bool = False
    #: If so, and its results depend on the bars: the multiple to which it pads a frame's sides.
    pads_to: int = 0
    #: The framework's upscaling of frames is adopted up to this factor.
    most_enlargement: float = float("inf")
    #: Why `fields` lacks a setting that the source would be expected to give.
    objection: str = ""
    #: The framework's own prediction, if the framework is installed.
    predict: Callable[[CheckFrame], Prediction] | None = None

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How the network's input is normalised, if that is known."""
        if "mean" not in self.fields:
            return None
        white = 255 * self.fields.get("scale", 1 / 255)
        mean, std = (np.divide(self.fields[name], white).tolist() for name in ("mean", "std"))
        return Preprocessing(mean, std, self.fields.get("network_order") == "bgr")


def unsupported(result: str) -> InputError:
    """The refusal of a network that gives `result`, such as "rotated boxes"."""
    return InputError(
        f"This network gives {result}, and a whole detector gives upright boxes, with their masks, "
        "keypoints or embeddings.",
        "Convert it without --detector, and get its raw outputs from trt_deform.Engine.",
    )
