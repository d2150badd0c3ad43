"""Whole detectors with their frameworks' settings: python -m tests.engines.sourced DIR"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.detectors import bccd, models
from tests.data import BCCD
from tests.export import detectors
from tests.export.models import packages
from tests.export.test_whole_extras import POSES, Poses
from trt_deform import Detector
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


def mask2former():
    processor = transformers.Mask2FormerImageProcessor(size={"height": 96, "width": 128})
    return detectors.mask2former(), (96, 128), {"preprocessor": processor}


@torch.no_grad()
def rfdetr():
    """Its queries are alike, so that rounding may reorder the proposals that they get."""
    model = packages.rfdetr("RFDETRSegNano")
    network = model.model.model
    for table in (network.query_feat.weight, network.refpoint_embed.weight):
        table.copy_(0.3 * table[:1].clone())
    network.segmentation_head.bias.fill_(0.25)
    return model, (120, 120), {}


def yolo(task, second):
    """On these frames, none of NMS's choices is close."""
    settings = {"threshold": 0.3, "frames": [FRAMES[0], second]}
    return packages.yolo(task), (packages.SIZE,) * 2, settings


def shaded(frame):
    """Plain areas would give tied scores."""
    frame, (height, width, _) = frame.clip(0, 250), frame.shape
    light = np.outer(np.linspace(0.95, 1, height), np.linspace(1, 0.96, width))[..., None]
    return np.uint8(
        frame * light + np.random.default_rng(0).integers(8, size=frame.shape) * light / 2
    )


FRAMES = shaded(packages.FRAME), shaded(packages.FRAME[20:, ::-1])
#: Each gives a model, its network's size, and the settings that its source lacks.
WITH_EXTRAS = {
    "rfdetr_seg": rfdetr,
    "mask2former_whole": mask2former,
    "yolo_segment": lambda: yolo("segment", FRAMES[1]),
    "yolo_pose": lambda: yolo("pose", shaded(packages.FRAME[14:, 9:])),
    "centernet_pose": lambda: (Poses(), (64, 64), POSES),
}


def with_extras(folder, name):
    """Export checks the file against its package. What the file finds is saved beside it."""
    model, size, settings = WITH_EXTRAS[name]()
    path = folder / f"{name}.onnx"
    export(model, torch.zeros(1, 3, *size), path, detector={"frames": FRAMES, **settings})
    found = Detector(path)(FRAMES[0])
    arrays = {"boxes": found.boxes, "scores": found.scores, "labels": found.labels, **found.extras}
    arrays.update({"masks": found.masks} if found.has_masks else {})
    np.savez_compressed(path.with_suffix(".found.npz"), frame=FRAMES[0], **arrays)


if __name__ == "__main__":
    for each in WITH_EXTRAS:
        with_extras(Path(sys.argv[1]), each)
    masked_detr(Path(sys.argv[1]))
    if BCCD.exists():
        padded_rtdetr(Path(sys.argv[1]))
