"""Times other implementations, in a process of their own: some hang, and some need another Python.

A module of peers has PEERS, a dict from a name to a function. That takes a Workload and the folder
of the row's files, and yields a Candidate for each of the peer's settings; the fastest one counts.
"""

from __future__ import annotations

import importlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterable

import numpy as np

from trt_deform.system import driver

from .gpu import relative_error
from .rows import workload

#: Peers lose up to a few percent to FP16 coordinates. More means that the call itself is wrong.
LARGEST_ERROR = 0.1


@dataclass
class Candidate:
    time: Callable[[], float]  # microseconds for one launch
    read: Callable[[], np.ndarray] | None  # what the timed launches computed; None for a floor


def main(module: str, *folders: str) -> None:
    """Print a line of JSON for each peer and row. A row's folder is named WORKLOAD.DTYPE."""
    try:
        peers = importlib.import_module(module).PEERS
    except ImportError as error:
        print(f"No peers from {module}: {error}", file=sys.stderr)
        return
    rows = {Path(f): workload(Path(f)) for f in folders}
    with driver.primary_context(0):
        for name, peer in peers.items():
            for folder, case in rows.items():
                try:
                    result = _fastest(peer(case, folder), folder)
                except ImportError as error:
                    print(f"No peer {name}: {error}", file=sys.stderr)
                    break
                except Exception as error:
                    print(f"{name} failed on {folder.name}: {error!r}", file=sys.stderr)
                    continue
                if result:
                    print(json.dumps({"row": folder.name, "peer": name, **result}), flush=True)


def _fastest(candidates: Iterable[Candidate], folder: Path) -> dict[str, float] | None:
    best: dict[str, float] | None = None
    for candidate in candidates:
        microseconds = candidate.time()
        if best and best["us"] <= microseconds:
            continue
        best = {"us": microseconds}
        if candidate.read:
            expected = np.load(folder / "expected.npy")
            best["error"] = relative_error(candidate.read().reshape(expected.shape), expected)
            if not best["error"] <= LARGEST_ERROR:
                raise ValueError(f"its output has the error {best['error']:.2g}")
    return best


if __name__ == "__main__":
    main(*sys.argv[1:])
