"""How many of ALIKED's keypoints another model keeps: python -m benchmarks.keypoints ONNX OTHER

The keypoints are the best peaks of the score map, on ONNX's saved examples of the first one's
size. OTHER is an engine, or an ONNX file that runs on the CPU.
"""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from trt_deform import Engine
from trt_deform.formats import destinations, examples
from trt_deform.system.packages import workstation

#: As in ALIKED's own suppression of lesser peaks.
RADIUS = 2
COUNT = 200


def keypoints(scores: np.ndarray) -> np.ndarray:
    """The (y, x) of the best peaks in one map."""
    windows = np.lib.stride_tricks.sliding_window_view(scores, (2 * RADIUS + 1,) * 2)
    inner = scores[RADIUS:-RADIUS, RADIUS:-RADIUS]
    peaks = inner == windows.max((2, 3))
    return np.argwhere(peaks)[np.argsort(-inner[peaks])[:COUNT]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("onnx", type=Path)
    parser.add_argument("other", type=Path)
    options = parser.parse_args()
    if (saved := examples.load(options.onnx)) is None:
        parser.error("the model needs its examples")
    shape = saved.cases[0].inputs["image"].shape
    cases = [case for case in saved.cases if case.inputs["image"].shape == shape]
    with ExitStack() as stack:
        if destinations.ONNX.is_named(options.other):
            model = workstation("graph.ir.storage", "graph").load_model(options.other)
            run = workstation("graph.pipeline", "graph").runner(model)
        else:
            run = stack.enter_context(Engine(options.other))
        gaps = []
        for case in cases:
            theirs, ours = (keypoints(o["scores"][0, 0]) for o in (case.outputs, run(case.inputs)))
            gaps += abs(theirs[:, None] - ours).max(2).min(1).tolist()
    same, near = (np.mean(np.array(gaps) <= most) for most in (0, 1))
    print(f"Of {len(gaps)} keypoints in {len(cases)} images {same:.1%} stay; {near:.1%} to a pixel")


if __name__ == "__main__":
    main()
