"""A detector's mAP from RGB and NV12: python -m benchmarks.detectors.accuracy MODEL DATA

NV12 has lost some colour, so it is compared with the RGB that OpenCV makes of the same bytes.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from trt_deform import Detector, Frame

from . import bccd, decoding

SOURCES = ("RGB", "NV12", "NV12 through OpenCV")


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


def mean_precision(detector: Detector, data: Path, source: str = "RGB") -> float:
    """COCO's mAP on the validation images in the folder `data`."""
    names, found = bccd.read_labels(data / "val.json"), []
    for rgb in (bccd.load_frame(data / "val" / name) for name in names):
        found.append(decoding.whole(detector(frame_from(source, rgb)), rgb.shape[:2]))
    return bccd.average_precision(data / "val.json", found)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a whole detector's engine or ONNX file")
    parser.add_argument("data", type=Path, help="the folder that has val and val.json")
    options = parser.parse_args()
    with Detector(options.model) as detector:
        for source in SOURCES:
            print(f"{source}: {mean_precision(detector, options.data, source):.2%}")


if __name__ == "__main__":
    main()
