"""A detector's mAP from RGB and NV12: python -m benchmarks.detectors.accuracy MODEL DATA

NV12 has lost some colour, so it is compared with the RGB that OpenCV makes of the same bytes.
On so few images the smallest errors move mAP by a tenth of a point. So a figure is the mean of
four: on the images as they are, and mirrored across, down and both ways.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from trt_deform import Detector, Frame

from . import bccd, decoding

SOURCES = ("RGB", "NV12", "NV12 through OpenCV")
#: The steps along an image's rows and down its columns.
MIRRORINGS = ((1, 1), (-1, 1), (1, -1), (-1, -1))


def frame_from(source: str, rgb: np.ndarray) -> np.ndarray | Frame:
    if source == "RGB":
        return rgb
    import cv2

    planar = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
    luma, chroma = np.split(planar, [len(rgb)])
    nv12 = np.vstack([luma, chroma.reshape(2, -1).T.reshape(chroma.shape)])
    if source == "NV12":
        return Frame(nv12, "nv12-bt601")
    return cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12)


def mean_precision(
    detector: Detector, data: Path, source: str = "RGB", steps: tuple[int, int] = MIRRORINGS[0]
) -> float:
    """COCO's mAP on the validation images in the folder `data`, in one of their mirrorings."""
    names, found = bccd.read_labels(data / "val.json"), []
    for rgb in (bccd.load_frame(data / "val" / name) for name in names):
        frame = frame_from(source, np.ascontiguousarray(rgb[:: steps[1], :: steps[0]]))
        seen = decoding.whole(detector(frame), rgb.shape[:2])
        found.append(replace(seen, boxes=seen.boxes * (*steps, 1, 1) + np.less((*steps, 1, 1), 0)))
    return bccd.average_precision(data / "val.json", found)[0]


def in_each_mirroring(detector: Detector, data: Path, source: str = "RGB") -> list[float]:
    return [mean_precision(detector, data, source, steps) for steps in MIRRORINGS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a whole detector's engine or ONNX file")
    parser.add_argument("data", type=Path, help="the folder that has val and val.json")
    parser.add_argument("--source", action="append", choices=SOURCES, help="default: each")
    parser.add_argument("--json", type=Path, help="write each mirroring's mAP there")
    options, figures = parser.parse_args(), {}
    with Detector(options.model) as detector:
        for source in options.source or SOURCES:
            each = figures[source] = in_each_mirroring(detector, options.data, source)
            print(f"{source}: {np.mean(each):.2%}, and {each[0]:.2%} unmirrored")
    if options.json:
        options.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
