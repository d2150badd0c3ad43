"""Whole detectors with their frameworks' settings: python -m tests.engines.sourced DIR"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.detectors import bccd, models
from tests.data import BCCD
from tests.export import detectors
from trt_deform.cli import main
from trt_deform.formats.images import IMAGENET
from trt_deform_export import export


def padded_rtdetr(folder):
    """The trained RT-DETR from the command line, and what transformers' pipeline finds."""
    size = {"height": bccd.HEIGHT, "width": bccd.WIDTH}
    processor = transformers.RTDetrImageProcessor(
        size={f"max_{name}": side for name, side in size.items()},
        do_pad=True,
        pad_size=size,
        do_normalize=True,
        image_mean=IMAGENET[0],
        image_std=IMAGENET[1],
    )
    with tempfile.TemporaryDirectory() as saved:
        models.trained("rtdetr").save_pretrained(saved)
        processor.save_pretrained(saved)
        words = "export", saved, "-o", folder / "rtdetr_folder.onnx", "--detector"
        assert main([*map(str, words), "--inputs", str(BCCD / "val"), "--strict"]) == 0
        pipeline = transformers.pipeline("object-detection", saved, device="cpu")
    # The pipeline cuts its corners down to whole pixels, which would cost it mAP.
    pipeline._get_bounding_box = lambda box: box.tolist()
    found = [pipeline(str(file), threshold=0.001) for file in sorted((BCCD / "val").iterdir())]
    (folder / "rtdetr_folder.pipeline.json").write_text(json.dumps(found))


def masked_detr(folder):
    size = {"shortest_edge": 96, "longest_edge": 128}
    settings = {"preprocessor": transformers.DeformableDetrImageProcessor(size=size)}
    torch.manual_seed(0)
    example = torch.rand(1, 3, 96, 128)
    export(detectors.deformable_detr(), example, folder / "masked_detr.onnx", detector=settings)


if __name__ == "__main__":
    masked_detr(Path(sys.argv[1]))
    if BCCD.exists():
        padded_rtdetr(Path(sys.argv[1]))
