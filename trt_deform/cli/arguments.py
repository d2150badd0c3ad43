"""The command line's arguments and exit statuses; commands.py does the work."""

from __future__ import annotations

import argparse
import logging
import os
import re
import sys
import traceback
from importlib import metadata
from pathlib import Path
from typing import Callable, Sequence

from trt_deform.building.builder import LIBRARY_TACTICS
from trt_deform.detection.detector import SHOWN
from trt_deform.errors import Error, InternalError, own_faults

from . import commands, detector_options

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_FP16_GRAPH = "write an FP16 graph, for strongly typed builds by other tools"
_INPUTS = ".npy, .npz, image, folder, or NAME=FILE"
_RUN_OUTPUT = (
    "a .npz or .npy file; for several runs, a folder. For a detector: an image or a video to draw "
    "in, a .json file, or a folder for both"
)
_SHAPES = "such as x:1x3x640x640"
_STRICT = "fail on any warning, and write nothing"
_VERBOSE = "show TensorRT's log, and the traceback of a fault in trt-deform"

#: Adds an argument to one command.
_Add = Callable[..., argparse.Action]
#: Adds a command.
_Command = Callable[..., _Add]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one `trt-deform` command. An expected failure is printed, and not raised.

    Args:
        argv: the words after the program's name; by default those of `sys.argv`.

    Returns:
        The exit status: 0 on success, 1 on a failure, 2 with no command, 130 after Ctrl-C and 141
        on a closed pipe. `--help` and wrong options raise SystemExit, as argparse does.

    Example:
        >>> status = main(["build", "model.onnx", "--fp16"])
    """
    parser, words = _parser(), sys.argv[1:] if argv is None else list(argv)
    # Known first, so that files may come after options as well as before them.
    arguments, rest = parser.parse_known_args(_one_library_each(words))
    if rest and (not hasattr(arguments, "files") or any(a.startswith("-") for a in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.files += rest
    if arguments.command is None:
        parser.print_help()
        return 2
    if arguments.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("trt_deform").setLevel(logging.DEBUG)
    if hasattr(sys.stdout, "reconfigure"):  # a file's name need not be valid in the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with own_faults():
            status = getattr(commands, arguments.command)(arguments)
            sys.stdout.flush()
        return int(status or 0)
    except BrokenPipeError:  # as in `trt-deform bench m.engine | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        if arguments.verbose and isinstance(error, InternalError):
            fault = error.__cause__ or error
            traceback.print_exception(type(fault), fault, fault.__traceback__)
        print(f"Error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 1


def _one_library_each(words: Sequence[str]) -> list[str]:
    """`--plugins a.so b.so`, with the option repeated: as a list it would take the model too."""
    spelled: list[str] = []
    for word in words:
        if spelled[-2:-1] == ["--plugins"] and re.fullmatch(r"[^-].*\.so(\.\d+)*", word):
            spelled.append("--plugins")
        spelled.append(word)
    return spelled


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMG])(?:I?B)?)?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512 (MiB) or 2G")
    return int(float(match[1]) * _UNITS[match[2] or "M"])


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not numbers with commas between") from None


def _percent(text: str) -> float:
    try:
        return float(text.rstrip("%"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 2.5") from None


def _words(text: str) -> list[str]:
    return re.findall(r"[^,;\s]+", text.lower())


def _version() -> str:
    try:
        return metadata.version("trt-deform")
    except metadata.PackageNotFoundError:
        return "from a checkout"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trt-deform",
        description="Deformable convolution and attention, from PyTorch to TensorRT.",
    )
    parser.add_argument("--version", action="version", version=f"trt-deform {_version()}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, device: bool = True) -> _Add:
        sub = subparsers.add_parser(name, help=summary, description=summary)
        sub.add_argument("-v", "--verbose", action="store_true", help=_VERBOSE)
        if device:
            sub.add_argument("--device", type=int, default=0, metavar="N", help="the GPU (0)")
        return sub.add_argument

    _workstation_commands(command)
    _build_commands(command)
    _engine_commands(command)
    return parser


def _workstation_commands(command: _Command) -> None:
    add = command("demo", "export, build and run a DCNv2 ResNet-18 on a photograph", False)
    add("-o", "--output", type=Path, default=Path("trt-deform-demo"), help="a folder for its files")
    add("--fp16", action="store_true", help="run in FP16")

    add = command("export", "export a PyTorch model to ONNX with plugin nodes", False)
    add(
        "model",
        help="module:callable, file.py:callable, a checkpoint of ultralytics or rfdetr, an mmdet "
        "config, or a Hugging Face name or folder",
    )
    add("-o", "--output", type=Path, default=Path("model.onnx"), help="the ONNX file (model.onnx)")
    add("--weights", type=Path, help="a checkpoint or a safetensors file")
    add("--weights-key", metavar="KEY", help="which of a checkpoint's sets to take, such as ema")
    add("--shapes", action="append", help=f"the inputs' shapes, {_SHAPES},ids:1x16:int64")
    _example_options(add)
    add("--dynamic", action="append", metavar="AXES", help="axes that may vary, such as x:0,2,3")
    for option, metavar, text in (
        ("--multiple-of", "N", "dynamic sizes are multiples of this, such as 32 or x:2,3=32"),
        ("--size-range", "RANGE", "dynamic sizes lie in this, such as 64..2048 or x:0=1..8"),
        ("--accept", "FILE:LINE", "write the graph though this line of Python is frozen in it"),
    ):
        add(option, action="append", metavar=metavar, help=text)
    add("--target", default="jetpack5", help="jetpack4, jetpack5 (default), jetpack6 or jetpack7")
    add("--fp16", action="store_true", help=_FP16_GRAPH)
    add("--strict", action="store_true", help=_STRICT)
    detector_options.declare(add)

    add = _conversion(command, "rewrite", "turn other projects' deformable nodes into plugin nodes")
    add("--target", help="the JetPack to fit the file to (the oldest possible from jetpack5 on)")
    add("--fp16", action="store_true", help=_FP16_GRAPH)
    add("--shapes", action="append", help=f"the shapes to check at and resize images to, {_SHAPES}")
    _example_options(add)
    add("--strict", action="store_true", help=_STRICT)
    detector_options.declare(add)

    _conversion(command, "lower", "turn plugin nodes into standard ONNX")

    add = _conversion(command, "quantize", "calibrate on images, and write an INT8 model")
    many = {"nargs": "+", "action": "extend", "default": []}
    add("--calibration", **many, required=True, metavar="INPUT", help=_INPUTS)
    add("--exclude", **many, metavar="LAYER", help="keep these in floating point; * is a wildcard")
    add("--include", **many, metavar="LAYER", help="quantize these linear or decoder layers too")
    add(
        "--linear", action="store_true", help="quantize linear layers and attention, but no decoder"
    )
    add(
        "--max-drop",
        type=_percent,
        metavar="PERCENT",
        help="the most to lose (detectors 1, else 5)",
    )
    add("--method", default="percentile", help="of the ranges: percentile (default) or max")
    add("--fp16", action="store_true", help=_FP16_GRAPH)
    add("--shapes", action="append", help=f"what images are resized to, {_SHAPES}")
    _image_options(add)
    add("-q", "--quiet", action="store_true", help="show no progress")


def _example_options(add: _Add) -> None:
    add("--inputs", nargs="+", action="extend", metavar="INPUT", help=f"real examples: {_INPUTS}")
    _image_options(add)


def _image_options(add: _Add) -> None:
    add("--mean", type=_numbers, help="subtracted from pixels in [0, 1], such as 0.5,0.5,0.5 (0)")
    add("--std", type=_numbers, help="divides pixels after that (1)")
    add("--imagenet", action="store_true", help="use ImageNet's mean and std")
    add("--bgr", action="store_true", help="blue first")


def _conversion(command: _Command, name: str, summary: str) -> _Add:
    add = command(name, summary, False)
    add("onnx", type=Path, help="the ONNX file")
    add("-o", "--output", type=Path, help="the new ONNX file (beside the old one)")
    return add


def _block_size_option(add: _Add, default: str) -> None:
    add("--block-size", metavar="SIZE", help=f"auto, default, or 64 to 1024 threads ({default})")


def _mapped_option(add: _Add) -> None:
    summary = "use host memory in place (auto: on a Jetson, what is read at most once)"
    add("--mapped", choices=commands.MAPPED, default="auto", help=summary)


def _plugins_option(add: _Add) -> None:
    add(
        "--plugins",
        type=Path,
        action="append",
        default=[],
        metavar="LIB",
        help="further plugin libraries",
    )


def _build_commands(command: _Command) -> None:
    add = command("plugins", "compile the plugin library and print its path")
    add("--arch", type=_words, action="extend", help="such as 87 or 72,87 (this machine's GPU)")
    add("-o", "--output", type=Path, help="also copy the library here")
    add("--install", type=Path, metavar="FOLDER", help="also write it here as a CMake package")

    add = command("build", "build a TensorRT engine from an ONNX file")
    add("onnx", type=Path, help="the ONNX file")
    add("-o", "--output", type=Path, help="the engine file (beside the ONNX file)")
    add("--fp16", action="store_true", help="compute in FP16, but for coordinates and norms")
    add("--tf32", action="store_true", help="allow TF32 in FP32 products")
    _block_size_option(add, "auto")
    add("--shapes", "--opt-shapes", "--optShapes", action="append", help=f"the usual, {_SHAPES}")
    add("--min-shapes", "--minShapes", action="append", metavar="SHAPES", help="the smallest")
    add("--max-shapes", "--maxShapes", action="append", metavar="SHAPES", help="the largest")
    add("--batch", type=int, metavar="N", help="a whole detector's most frames in one call (1)")
    add("--workspace", type=_size, metavar="MIB", help="a layer's scratch memory limit")
    add("--timing-cache", type=Path, metavar="FILE", help="layer timings (beside the engine)")
    add(
        "--tactic-sources",
        type=_words,
        default=[],
        metavar="LIST",
        help=f"allow any of {','.join(LIBRARY_TACTICS)}",
    )
    add("--optimization-level", type=int, metavar="0..5", help="from TensorRT 8.6 on (its own)")
    _plugins_option(add)
    add("-q", "--quiet", action="store_true", help="show no progress")


def _engine_commands(command: _Command) -> None:
    add = command("run", "run an engine on arrays or images, or a detector on images or videos")
    add("engine", type=Path, help="the engine file; or a whole detector's ONNX file, on the CPU")
    add("files", nargs="*", metavar="INPUT", help=f"{_INPUTS}; for a detector, a video too")
    add("-o", "--output", type=Path, help=_RUN_OUTPUT)
    add("--threshold", type=float, metavar="SCORE", help=f"a detector's least score ({SHOWN})")
    add("--json", nargs="?", const="-", metavar="FILE", help="COCO JSON, to a file or to stdout")
    add("--shapes", action="append", help=f"what images are resized to, {_SHAPES}")
    _image_options(add)
    _block_size_option(add, "as built")
    _mapped_option(add)
    _plugins_option(add)

    add = command("eval", "measure a detector's mAP, or its agreement with another")
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="an engine, an ONNX file or detections from `run`; then a data.yaml, or the folder of "
        "images and one of: COCO annotations, a data.yaml, a folder of YOLO's or VOC's labels, "
        "another model, or detections (the engine's own ONNX file)",
    )
    add("--json", action="store_true", help="print JSON")
    add("--classes", metavar="NAMES", help="the labels' names in the annotations, as a,b,c")
    add("--threshold", type=float, metavar="SCORE", help=f"another model's least score ({SHOWN})")
    _plugins_option(add)

    add = command("verify", "check an engine against PyTorch's saved outputs")
    add("files", nargs="+", metavar="FILE", help="the ONNX file, the engine, or both")
    add(
        "--outputs", type=Path, metavar="FILE", help="check these outputs (.npz, .npy), with no GPU"
    )
    add("--fp16", action="store_true", help="build in FP16; or say that what is checked is FP16")
    add("--tolerance", type=float, help="in place of the usual limit for the relative error")
    add("--layers", action="store_true", help="on failure, name the first diverging plugin layer")
    _plugins_option(add)

    add = command("bench", "measure an engine's latency, memory and layers")
    add("engine", type=Path, help="the engine file")
    add("--shapes", action="append", help=f"{_SHAPES}, or frames as 4x720x1280x3 (the usual)")
    add("--runs", type=int, default=200, help="timed calls (200)")
    _block_size_option(add, "as built")
    _mapped_option(add)
    add("--sweep", action="store_true", help="also time every block size")
    add("--no-cuda-graph", action="store_true", help="launch each kernel separately")
    add("--json", nargs="?", const="-", metavar="FILE", help="JSON, to a file or to stdout")
    _plugins_option(add)

    add = command("doctor", "check this machine, and say how to fix it")
    add("--json", action="store_true", help="print JSON")
