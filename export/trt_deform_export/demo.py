"""The whole path on one model: export, build, run, and compare with PyTorch."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import trt_deform
from trt_deform.comparison.compare import FP16_TOLERANCE, FP32_TOLERANCE, compare
from trt_deform.errors import InputError, SetupError, VerificationError
from trt_deform.files import PathLike, write_bytes
from trt_deform.formats import examples
from trt_deform.system import driver, toolchain

from .graph.ir.storage import load_model
from .graph.pipeline import run_model

_MODEL = "resnet18_dcn.onnx"
_ABOUT = "resnet18_dcn.labels.json"
_ABOUT_VERSION = 1
_RUNS = 200
_UNTRAINED = "none: the weights are not trained"


def main(output_dir: PathLike, fp16: bool = False) -> int:
    """Without torch, as on a Jetson, it takes the model that another machine left in the folder."""
    folder = Path(output_dir)
    onnx_path = folder / _MODEL
    if find_spec("torch") or not onnx_path.exists():
        export_model(folder, fp16 and _is_strongly_typed())
    else:
        print(f"PyTorch is not installed; using {onnx_path} as it is.")
    case, labels = _read(folder)

    engine_path = trt_deform.build_engine(onnx_path, fp16=fp16)
    print(f"Built {engine_path} with {toolchain.import_tensorrt().__name__}.")
    if driver.device_count():
        outputs, milliseconds = _run(engine_path, case.inputs)
        latency = f"{milliseconds:.2f} ms on {driver.device().name}, copies included"
    else:
        print("There is no GPU, so the engine was NOT run. The lowered graph ran on the CPU.")
        outputs = run_model(load_model(onnx_path), case.inputs)
        latency = "not measured"

    tolerance = FP16_TOLERANCE if fp16 else FP32_TOLERANCE
    (result,) = compare(outputs, case.outputs, tolerance)
    logits = outputs["logits"][0].astype(np.float64)
    probability = 1 / np.exp(logits - logits.max()).sum()
    label = f"{labels[logits.argmax()]} ({probability:.0%})" if labels else _UNTRAINED
    print(f"Label:   {label}")
    print(f"Error:   {result.error:.1e} relative to PyTorch, in {'FP16' if fp16 else 'FP32'}")
    print(f"Latency: {latency}")
    if not result.passed:
        raise VerificationError(
            f"The error is above {tolerance:g}.", "`trt-deform doctor` tests each kernel."
        )
    return 0


def export_model(folder: Path, fp16: bool = False) -> None:
    """Write what `main` needs on a machine that has no torch."""
    try:
        from . import demo_model
        from .exporter import export
    except ModuleNotFoundError as error:
        raise SetupError(
            f"The demo needs the package {error.name}, which is not installed.",
            "Run `make demo` in trt-deform's repository, or copy its folder from a workstation.",
        ) from error

    model, trained = demo_model.make_model()
    image = demo_model.photograph()
    export(model, image, folder / _MODEL, fp16=fp16, input_names=["image"], output_names=["logits"])
    # Seeded weights know no class, so no program that reads this file may name one.
    labels = [name if trained else _UNTRAINED for name in demo_model.labels()]
    about = {"version": _ABOUT_VERSION, "trained": trained, "labels": labels}
    write_bytes(folder / _ABOUT, json.dumps(about).encode())


def _is_strongly_typed() -> bool:
    trt = toolchain.import_tensorrt()
    return trt.__name__ == "tensorrt_rtx" or not hasattr(trt.BuilderFlag, "FP16")


def _read(folder: Path) -> tuple[examples.Case, list[str]]:
    """The example, and the names of the classes if the weights are trained."""
    saved = examples.load(folder / _MODEL)
    with suppress(OSError, ValueError, KeyError, TypeError):
        about = json.loads((folder / _ABOUT).read_bytes())
        if saved and about["version"] == _ABOUT_VERSION:
            return saved.cases[0], about["labels"] if about["trained"] else []
    raise InputError(
        f"{folder} lacks the demo's examples or labels.",
        "Copy the whole folder, made by the same release of trt-deform.",
    )


def _run(engine_path: Path, inputs: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], float]:
    """The outputs, and the median time of a call in milliseconds."""
    times = []
    with trt_deform.Engine(engine_path) as engine:
        for _ in range(_RUNS):
            start = time.perf_counter()
            outputs = engine(inputs["image"])
            times.append(time.perf_counter() - start)
    return outputs, 1e3 * float(np.median(times))
