"""Calibration: the range of each tensor that is to be quantized, by onnxruntime's histograms."""

from __future__ import annotations

import io
from contextlib import redirect_stdout
from typing import Sequence

import numpy as np
import onnx
from onnxruntime.quantization.calibrate import HistogramCollector

from trt_deform.errors import ExportError
from trt_deform_export.graph.pipeline import runner

from .samples import Samples

#: onnxruntime's entropy method is left out: it costs the trained detectors 3 to 11 points of mAP.
METHODS = ("percentile", "max")
_PERCENTILE = 99.999
_BINS, _LEVELS = 2048, 255


def ranges(
    model: onnx.ModelProto, tensors: Sequence[str], samples: Samples, method: str
) -> dict[str, float]:
    """The magnitude beyond which each tensor's values are to be clipped."""
    run = runner(model, tensors, only=True)
    largest = dict.fromkeys(tensors, 0.0)
    for number, values in enumerate(map(run, samples.each("Ranges")), 1):
        for name in tensors:
            if not np.isfinite(peak := np.abs(values[name]).max(initial=0)):
                raise ExportError(
                    f"On calibration input {number}, the tensor {name!r} has NaN or an infinity.",
                    "Check how the inputs are scaled, or keep the layers that read it out.",
                )
            largest[name] = max(largest[name], float(peak))
    live = [name for name in tensors if largest[name]]
    if method == "max" or not live:
        return largest

    # onnxruntime's calibrators hold every run's tensors, so only their collector is used. It adds
    # bins without end if the first image is dark, unless it is first shown each range.
    collector = HistogramCollector(method, True, _BINS, _LEVELS, _PERCENTILE, "same")
    with redirect_stdout(io.StringIO()):
        collector.collect({name: np.array([0, largest[name]], "f4") for name in live})
        for counts, *_ in collector.get_histogram_dict().values():
            counts[:] = 0
        for values in map(run, samples.each("Histograms")):
            collector.collect({name: values[name] for name in live})
        found = collector.compute_collection_result()
    clipped = {name: float(np.abs(found[name][:2]).max()) for name in live}
    return {name: clipped.get(name) or peak for name, peak in largest.items()}
