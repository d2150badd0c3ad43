"""Writes every model that the engine tests need: python -m tests.engines.models DIR [NAME...]"""

import sys
from pathlib import Path
from unittest import mock

import onnx
import torch

from benchmarks.detectors import bccd, models
from tests.data import REPOSITORY
from tests.export import driving, zoo
from tests.graph import decoder, quantized
from trt_deform_export import export, quantize
from trt_deform_export.graph.detector import peaks


def wide_layer_norm(folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)) * 2).eval()
    export(model, 2000 * torch.randn(2, 512, 64), Path(folder, "wide_layer_norm.onnx"))


class Fusable(torch.nn.Module):
    """Depthwise upsampling, then a transformer's feed-forward block."""

    def __init__(self):
        super().__init__()
        self.up = torch.nn.ConvTranspose2d(32, 32, 4, 2, 1, groups=32)
        self.first, self.second = torch.nn.Linear(32, 64), torch.nn.Linear(64, 32)
        self.norm = torch.nn.LayerNorm(32)

    def forward(self, x):
        rows = self.up(x).flatten(2).transpose(1, 2)
        return self.norm(rows + self.second(self.first(rows).relu()))


def fusable(folder):
    torch.manual_seed(0)
    export(Fusable(), torch.randn(1, 32, 8, 8), Path(folder, "fusable.onnx"))


def int8(folder):
    onnx.save(quantized.network(), source := Path(folder, "layers.onnx"))
    for name, fp16 in (("layers.int8", False), ("layers.int8_fp16", True)):
        quantize(source, Path(folder, f"{name}.onnx"), quantized.inputs(32), fp16=fp16)
    onnx.save(quantized.neck(), source := Path(folder, "neck.onnx"))
    quantize(source, Path(folder, "neck.int8.onnx"), quantized.inputs(32, shape=(1, 32, 64, 64)))
    onnx.save(quantized.encoder(), source := Path(folder, "encoder.onnx"))
    rows = quantized.inputs(32, shape=(1, 256, 64))
    quantize(source, Path(folder, "encoder.int8.onnx"), rows, linear=True)


def heads_at_peaks(folder):
    """The trained CenterNet's heads are too small for the exporter to choose this form."""
    photo, path = REPOSITORY / "docs/sample/blood.jpg", Path(folder, "centernet_peaks.onnx")
    settings = {**bccd.DETECTOR, "frames": [bccd.load_frame(photo)]}
    with mock.patch.object(peaks, "LEAST_SAVED", 0):
        export(models.trained("centernet"), bccd.load_image(photo), path, detector=settings)


if __name__ == "__main__":
    for name in zoo.SMALL:
        zoo.write(name, sys.argv[1])
    wide_layer_norm(sys.argv[1])
    fusable(sys.argv[1])
    int8(sys.argv[1])
    decoder.write(sys.argv[1])
    heads_at_peaks(sys.argv[1])
    driving.write(sys.argv[1])
