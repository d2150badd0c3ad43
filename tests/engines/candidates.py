"""Whole detectors whose tables are made of their networks' outputs.

python -m tests.engines.candidates DIR
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.export import mmdet_configs
from tests.graph.detector import test_target_sizes
from trt_deform_export import export, load_mmdet, rewrite

FRAMES = mmdet_configs.FRAME[:70], mmdet_configs.FRAME[:, :100]


def atss_dyhead(folder, scratch):
    """What mmdet itself finds in the first frame is saved beside it."""
    model, path = load_mmdet(*mmdet_configs.write_whole("atss", scratch)), folder / "atss_dyhead"
    example, settings = torch.zeros(1, 3, 96, 128), {"frames": FRAMES}
    export(model, example, path.with_suffix(".onnx"), detector=settings, strict=True)
    with pytest.MonkeyPatch.context() as patch:
        mmdet_configs.use_torchvision(patch)
        found = zip(("boxes", "scores", "labels"), mmdet_configs.predict(model.detector, FRAMES[0]))
    np.savez(path.with_suffix(".found.npz"), frame=FRAMES[0], **dict(found))


def target_sizes(folder, scratch):
    settings = {**test_target_sizes.SETTINGS, "frames": test_target_sizes.FRAMES}
    rewrite(test_target_sizes.written(scratch), folder / "target_sizes.onnx", detector=settings)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        atss_dyhead(Path(sys.argv[1]), Path(temporary))
        target_sizes(Path(sys.argv[1]), Path(temporary))
