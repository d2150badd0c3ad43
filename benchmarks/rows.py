"""Every row of `python -m benchmarks`, and the folder of each that its peers read."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from .chain_workloads import CHAIN_WORKLOADS
from .detector_workloads import DETECTOR_WORKLOADS
from .workloads import WORKLOADS, Workload

_FP16 = {**DETECTOR_WORKLOADS, **CHAIN_WORKLOADS}
#: The types that each row is timed in.
ROWS = {
    **dict.fromkeys(WORKLOADS, ("float16", "float32")),
    **dict.fromkeys(_FP16, ("float16",)),
}


def workload(folder: Path) -> Workload:
    """The folder is named WORKLOAD.DTYPE."""
    if folder.stem in _FP16:
        return _FP16[folder.stem]()
    return WORKLOADS[folder.stem](folder.suffix[1:])


def prepare(folder: Path) -> Workload:
    """Write the reference's outputs. A peer is held to the first."""
    case = workload(folder)
    first, *others = case.expected_all()
    folder.mkdir()
    np.save(folder / "expected.npy", first)
    np.savez(folder / "others.npz", *others)
    return case


def expected(folder: Path) -> list[np.ndarray]:
    with np.load(folder / "others.npz") as others:
        return [np.load(folder / "expected.npy"), *others.values()]
