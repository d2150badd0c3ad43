"""Peak memory of `export` and `rewrite`, as a multiple of the model's weights.

    python -m benchmarks.memory [--megabytes 256] [conv linear deformable]

Each figure is the peak resident memory of a fresh process, above what it held after its imports
and a first conversion of a tiny model. For `export` it includes the PyTorch model's own weights.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import resource
import tempfile
from pathlib import Path
from typing import Callable

#: The most that `export` may need.
LIMIT = 4
KINDS = ("conv", "linear", "deformable")
_LAYERS = 16


def export_ratio(kind: str, megabytes: int, path: Path, dynamic: bool, fp16: bool) -> float:
    import torch
    from torch import nn
    from torchvision.ops import DeformConv2d

    from trt_deform_export import export

    class Deformable(nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.offset = nn.Conv2d(width, 18, 1)
            self.conv = DeformConv2d(width, width, 3, padding=1)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.conv(x, self.offset(x))

    def layer(width: int) -> nn.Module:
        if kind == "linear":
            return nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU())
        conv = nn.Conv2d(width, width, 3, padding=1) if kind == "conv" else Deformable(width)
        return nn.Sequential(conv, nn.BatchNorm2d(width), nn.ReLU())

    def convert(layers: int, width: int) -> int:
        torch.manual_seed(0)
        model = nn.Sequential(*(layer(width) for _ in range(layers)))
        example = torch.randn((1, 4, width) if kind == "linear" else (1, width, 4, 4))
        export(model, example, path, fp16=fp16, dynamic_axes={"input": [0]} if dynamic else None)
        return sum(tensor.nbytes for tensor in model.state_dict().values())

    taps = 1 if kind == "linear" else 9
    width = round(((megabytes << 20) / (4 * _LAYERS * taps)) ** 0.5 / 8) * 8
    return _ratio(lambda: convert(1, 8), lambda: convert(_LAYERS, width))


def rewrite_ratio(tiny: Path, source: Path, fp16: bool) -> float:
    from trt_deform_export import rewrite

    def convert(path: Path) -> int:
        rewrite(path, path.with_name("rewritten.onnx"), fp16=fp16)
        return path.stat().st_size

    return _ratio(lambda: convert(tiny), lambda: convert(source))


def _ratio(warm_up: Callable[[], int], convert: Callable[[], int]) -> float:
    """Both functions return the bytes of their model's weights."""
    with contextlib.redirect_stdout(io.StringIO()):
        warm_up()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        weights = convert()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / weights


def in_child(measure: Callable[..., float], *arguments: str | int | Path) -> float:
    """A process starts with its parent's peak, so the parent here is a small server."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(measure, arguments)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kinds", nargs="*", default=KINDS, help=", ".join(KINDS))
    parser.add_argument("--megabytes", type=int, default=256, help="of weights (256)")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"unknown kinds: {', '.join(sorted(unknown))}")
    worst, size = 0.0, arguments.megabytes
    with tempfile.TemporaryDirectory() as folder:
        tiny, path = Path(folder, "tiny.onnx"), Path(folder, "model.onnx")
        in_child(export_ratio, "deformable", 1, tiny, False, False)
        for kind in arguments.kinds:
            for dynamic, fp16 in ((True, True), (False, True), (True, False), (False, False)):
                ratio = in_child(export_ratio, kind, size, path, dynamic, fp16)
                worst = max(worst, ratio)
                print(f"export  {kind:10} {dynamic=:d} {fp16=:d} {ratio:5.1f}", flush=True)
            for fp16 in (True, False):
                ratio = in_child(rewrite_ratio, tiny, path, fp16)
                print(f"rewrite {kind:10} {'':9} {fp16=:d} {ratio:5.1f}", flush=True)
    return int(worst > LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
