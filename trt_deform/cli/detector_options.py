"""The options of `export` and `rewrite` that make a whole detector."""

from __future__ import annotations

import argparse
import re
from typing import Callable

from trt_deform.formats import detector, images
from trt_deform.operators.decode import HEADS
from trt_deform.operators.frame import RESIZES

#: Each is passed on under its own name, and implies --detector.
_SETTINGS = (
    "head classes preprocessor resize fill antialias scale frame_order frame_type network_order "
    "threshold iou max_detections max_frame outputs extras clip"
)


def _frame_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+) *[xX×,] *(\d+)\s*", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, such as 2160x3840")
    return int(match[1]), int(match[2])


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _factor(text: str) -> float:
    top, _, bottom = text.partition("/")
    try:
        return float(top) / float(bottom or 1)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 1 or 1/255") from None


def declare(add: Callable[..., argparse.Action]) -> None:
    add(
        "--detector",
        action="store_true",
        help="write a whole detector, from a frame to boxes; the options below imply it",
    )
    add("--head", choices=HEADS, help="how to decode the outputs (told from them)")
    add("--outputs", type=_names, metavar="NAMES", help="those that the head reads, as a,b")
    add("--extras", metavar="PAIRS", help="what comes with a box, as masks=output1,keypoints=17x3")
    add("--classes", metavar="NAMES", help="the classes' names, as a,b,c or a file")
    add(
        "--preprocessor",
        metavar="NAME",
        help="a Hugging Face image processor: name, folder or file",
    )
    add("--resize", choices=RESIZES, help="how a frame gets the network's size")
    add("--fill", type=float, metavar="VALUE", help="the pixel value of a letterbox's bars")
    add("--antialias", action="store_const", const=True, help="resize as Pillow does")
    add("--no-antialias", action="store_const", const=False, dest="antialias", help="as OpenCV")
    add("--scale", type=_factor, help="multiplies pixels, before --mean and --std (1/255)")
    add("--frame-order", choices=detector.ORDERS, help="the colours of the frames (rgb)")
    add("--frame-type", choices=("uint8", "float32"), help="float32 is for DeepStream (uint8)")
    add("--network-order", choices=detector.ORDERS, help="the colours that the network takes")
    add("--threshold", type=float, metavar="SCORE", help="boxes must score more (0.001)")
    add("--iou", type=float, help="NMS drops a box that overlaps a better one by more")
    add("--clip", action="store_const", const=True, help="cut boxes off at the frame's edges")
    add("--no-clip", action="store_const", const=False, dest="clip", help="let them reach beyond")
    add("--max-detections", type=int, metavar="N", help="the outputs' rows")
    add("--max-frame", type=_frame_size, metavar="HxW", help="the largest frame to build for")


def settings(arguments: argparse.Namespace) -> dict[str, object] | bool:
    """The value of the keyword `detector`: False if none of the options is given."""
    given = {name: getattr(arguments, name) for name in _SETTINGS.split()}
    given = {name: value for name, value in given.items() if value is not None}
    if not given and not arguments.detector:
        return False
    if arguments.imagenet:
        given["mean"], given["std"] = images.IMAGENET
    for name in ("mean", "std"):
        if values := getattr(arguments, name):
            given[name] = tuple(values * 3 if len(values) == 1 else values)
    if arguments.bgr:
        given.setdefault("network_order", "bgr")
    return given or True
