"""Looks for cliffs: python -m benchmarks.sweep times seeded convolutions against torchvision.

It fails if a layer is slower than torchvision, or its untuned plan over 15% slower than `auto`.
"""

from __future__ import annotations

import argparse
import random
from typing import NamedTuple

import numpy as np

from trt_deform import VerificationError
from trt_deform.library import abi, native
from trt_deform.system import driver

from . import workloads
from .gpu import TOLERANCE, GpuNode, new_stream, relative_error, time_loop
from .torch_peers import torchvision_call

UNTUNED_LIMIT = 1.15
_WIDTHS = (3, 16, 18, 24, 32, 36, 48, 64, 64, 72, 96, 128, 128, 144, 160, 256, 256, 320, 512)
_MAPS = (
    (13, 21),
    (20, 20),
    (25, 42),
    (40, 40),
    (56, 56),
    (64, 64),
    (76, 136),
    (128, 128),
    (180, 320),
)
#: Of one image's input or samples' positions, as in networks whose maps shrink as they widen.
_MOST_VALUES = 8 << 20


class Layer(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int
    outputs: int
    kernel: int
    groups: int
    offset_groups: int

    def workload(self, dtype: str) -> workloads.Workload:
        return workloads.conv(
            self.batch,
            self.channels,
            self.height,
            self.width,
            dtype,
            outputs=self.outputs,
            kernel=self.kernel,
            groups=self.groups,
            offset_groups=self.offset_groups,
        )


class Times(NamedTuple):
    auto: float
    untuned: float
    torchvision: float


def layers(count: int, seed: int = 0) -> list[Layer]:
    pick = random.Random(seed).choice
    found: list[Layer] = []
    while len(found) < count:
        channels, (height, width), batch = pick(_WIDTHS), pick(_MAPS), pick((1, 1, 1, 2, 4))
        outputs, kernel = (
            pick((channels, channels, pick(_WIDTHS[1:]))),
            pick((1, 3, 3, 3, 3, 3, 5, 7)),
        )
        groups = pick((1, 1, 1, 1, 1, 2, 4, 32, channels))
        offset_groups = pick((1, 1, 1, 1, 2, 4, 8, 16, groups))
        divides = not (channels % groups or outputs % groups or channels % offset_groups)
        values = batch * height * width * max(channels, outputs, offset_groups * kernel**2)
        if divides and values <= _MOST_VALUES:
            found.append(
                Layer(batch, channels, height, width, outputs, kernel, groups, offset_groups)
            )
    return found


def measure(library: abi.Library, case: workloads.Workload, stream: int) -> Times:
    """Each of our timed results is compared with torchvision's in float64."""
    node, expected = GpuNode(library, case), torchvision_call(case, exact=True)().cpu().numpy()

    def checked() -> float:
        microseconds, output = node.time(stream), node.read()
        if not (error := relative_error(output, expected)) <= TOLERANCE[output.dtype.name]:
            raise VerificationError(f"The timed output has the error {error:.2g}.")
        return microseconds

    untuned = checked()
    node.tune()
    return Times(checked(), untuned, time_loop(torchvision_call(case), 0))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chosen, failed = layers(options.layers, options.seed), False
    library = native.load_library(tensorrt=False)
    with driver.primary_context(0):
        stream = new_stream()
        for dtype in TOLERANCE:
            results = []
            for layer in chosen:
                results.append(times := measure(library, layer.workload(dtype), stream))
                print(dtype, layer, *(f"{name} {us:.1f}" for name, us in times._asdict().items()))
            auto, untuned, peer = np.transpose(results)
            slower, loose = (auto > peer).sum(), (untuned > UNTUNED_LIMIT * auto).sum()
            print(f"{dtype}: {slower} slower than torchvision, {loose} with a poor untuned plan")
            failed |= bool(slower or loose)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
