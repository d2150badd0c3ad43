"""Writes every model that the engine tests need: python -m tests.engines.models DIR [NAME...]"""

import sys
from pathlib import Path

import torch

from tests.export import zoo
from trt_deform_export import export


def wide_layer_norm(folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)) * 2).eval()
    export(model, 2000 * torch.randn(2, 512, 64), Path(folder, "wide_layer_norm.onnx"))


if __name__ == "__main__":
    for name in zoo.SMALL:
        zoo.write(name, sys.argv[1])
    wide_layer_norm(sys.argv[1])
