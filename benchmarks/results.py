"""What `python -m benchmarks --json` writes: a list of WorkloadRows. Times are in microseconds."""

from __future__ import annotations

from typing import TypedDict


class Measurement(TypedDict):
    """One workload in one data type."""

    us: float
    error: float
    default_us: float
    best_fixed_us: float
    best_fixed: str
    best_variant: int
    plans: dict[int, float]  # by variant
    bytes: int
    workspace_bytes: int
    floor_us: float
    peers: dict[str, float]
    peer_errors: dict[str, float]


class WorkloadRow(Measurement):
    """The FP16 measurement, with the FP32 one, if any, inside it."""

    workload: str
    gpu: str
    fp32: Measurement | None


class PeerTime(TypedDict, total=False):
    """A line that benchmarks.peer prints. A floor has no `error`."""

    row: str
    peer: str
    us: float
    error: float
