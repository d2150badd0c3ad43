"""Models for the engine tests and benchmarks: python -m tests.export.zoo DIR [NAME...]

Each is written as DIR/NAME.onnx, with its examples file. Without names it writes the small ones.
With --stock, its peers for `benchmarks.engines` are written beside it.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.data import SHARED
from trt_deform.formats import examples
from trt_deform.formats.images import IMAGENET, Preprocessing
from trt_deform_export import demo_model, export
from trt_deform_export.demo_model import photograph

from . import detectors, openmmlab, research, stock, timed
from .centernet import on_dla34, on_resnet18
from .detectors import seeded

ALIKED_WEIGHTS = SHARED / "data" / "aliked-t16.pth"
BATCH = {0: "batch"}
SIZES = {0: "batch", 2: "height", 3: "width"}


class DenseMaps(nn.Module):
    def __init__(self):
        from kornia.feature import ALIKED

        super().__init__()
        self.aliked = ALIKED("aliked-t16")
        self.aliked.load_state_dict(torch.load(ALIKED_WEIGHTS, "cpu", weights_only=True))

    def forward(self, image):
        return dict(zip(("features", "scores"), self.aliked.extract_dense_map(image)))


def aliked():
    image = photograph(128, 160)
    return DenseMaps(), (image - image.min()) / (image.max() - image.min()), BATCH


def aggregation_net(layer):
    layers = layer(64, 4), layer(64, 2, scale=2.0, remove_center=1)
    return seeded(research.AggregationNet(*layers)), photograph(96, 128), BATCH


def deformable_detr_r50():
    return detectors.deformable_detr_r50(), photograph(800, 1333), None


def centernet():
    return seeded(on_resnet18()), photograph(512, 512), None


def centernet_dla34():
    return seeded(on_dla34()), photograph(512, 512), None


def rt_detr_r18():
    return detectors.rt_detr_r18(), photograph(640, 640), None


def flash_intern_image_t():
    return timed.flash_intern_image(), photograph(224, 224), None


# Each returns the model, its example and the dynamic axes of its image.
SMALL = {
    "demo": lambda: (demo_model.make_model()[0], photograph(), BATCH),
    "aliked": aliked,
    "deformable_detr": lambda: (detectors.deformable_detr(), photograph(128, 160), BATCH),
    "rt_detr": lambda: (detectors.rt_detr(), photograph(128, 160), BATCH),
    "deformable_detr_sizes": lambda: (detectors.deformable_detr(), photograph(128, 160), SIZES),
    "d_fine": lambda: (detectors.d_fine(), photograph(128, 160), BATCH),
    "mask2former": lambda: (detectors.mask2former(), photograph(128, 160), BATCH),
    "dcnv3": lambda: aggregation_net(research.DCNv3),
    "dcnv4": lambda: aggregation_net(research.DCNv4),
    "channels_first": lambda: (seeded(research.ChannelsFirstNet()), photograph(96, 128), BATCH),
    "dyhead": lambda: (seeded(openmmlab.DyHead()), photograph(64, 96), BATCH),
    "restated": lambda: (openmmlab.Restated(), photograph(16, 16), None),
    "roi_nms": lambda: (seeded(openmmlab.RoiNms()), photograph(64, 64), BATCH),
}
FULL_SIZE = {
    **{
        make.__name__: make
        for make in (
            deformable_detr_r50,
            centernet,
            centernet_dla34,
            rt_detr_r18,
            flash_intern_image_t,
        )
    },
    "rt_detr_r18_detector": rt_detr_r18,
    "rt_detr_r18_decoder": lambda: timed.with_inputs(detectors.RTDetrDecoder()),
    "d_fine_s_decoder": lambda: timed.with_inputs(timed.DFineDecoder()),
    "rf_detr_nano_decoder": lambda: timed.with_inputs(timed.RFDetrDecoder()),
    "rf_detr_seg_nano": lambda: (timed.rf_detr_seg_nano(), photograph(312, 312), None),
}
#: The settings of those that are whole detectors.
WHOLE = {
    "rt_detr_r18_detector": {"resize": "stretch", "mean": IMAGENET[0], "std": IMAGENET[1]},
    "rf_detr_seg_nano": True,
}


def on_images(name, folder, like):
    """The folder's images as examples, scaled as the model was trained."""
    scaling = Preprocessing() if name == "aliked" else Preprocessing(*IMAGENET)
    files = sorted(Path(folder).iterdir())
    return [torch.tensor(scaling.load(file, like.shape, np.dtype("f4"))) for file in files]


def at_batch(example, batch):
    """Two samples in turn, so that the files compress. An image's second is its mirror image."""
    if isinstance(example, torch.Tensor):
        return torch.cat([example, example.flip(-1)])[torch.arange(batch) % 2]
    return tuple(tensor[torch.arange(batch) % len(tensor)] for tensor in example)


def write(name, folder, images=None, batch=1, opset=None, **options):
    """With `opset`, also the stock export at that opset."""
    model, example, axes = {**SMALL, **FULL_SIZE}[name]()
    if images:
        example, *others = on_images(name, images, example)
        options["examples"] = [at_batch(other, batch) for other in others]
    example, path = at_batch(example, batch), Path(folder, f"{name}.onnx")
    if isinstance(example, torch.Tensor):
        options.update(input_names=["image"], dynamic_axes={"image": axes} if axes else None)
    report = export(model, example, path, detector=WHOLE.get(name), **options)
    if not opset or not isinstance(model, nn.Module):  # a package's object has no peer
        return report
    peer = path.with_suffix(".stock.onnx")
    if name in WHOLE:  # its peer is the bare network
        names = ["logits", "pred_boxes"]
        with torch.no_grad():
            outputs = [output.numpy() for output in stock.Outputs(model, names)(example)]
        case = examples.Case({"image": example.numpy()}, dict(zip(names, outputs)))
    else:
        case = examples.load(path).cases[0]
    inputs = {key: torch.tensor(array) for key, array in case.inputs.items()}
    stock.write(model, inputs, list(case.outputs), peer, opset)
    if name in WHOLE:
        examples.save(peer, examples.Examples([case], unordered=names))
    if stock.takes_nvidias_plugin(model):
        stock.write(
            model, inputs, list(case.outputs), path.with_suffix(".nvidia.onnx"), opset, True
        )
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("names", nargs="*", help=f"also: {', '.join(FULL_SIZE)}")
    parser.add_argument("--list", action="store_true", help="list the small models")
    parser.add_argument("--target", default="jetpack5")
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--images", help="a folder of images, which become the examples")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument(
        "--stock",
        type=int,
        nargs="?",
        const=stock.OPSET,
        metavar="OPSET",
        help=f"also write the stock export ({stock.OPSET}; TensorRT 8.5 needs 16 for LayerNorm)",
    )
    options = parser.parse_args()
    if options.list:
        print(*SMALL, sep="\n")
        return
    if not options.folder or set(options.names) - {*SMALL, *FULL_SIZE}:
        parser.error(f"give a folder, and names from {', '.join([*SMALL, *FULL_SIZE])}")
    for name in options.names or SMALL:
        given = options.folder, options.images, options.batch, options.stock
        write(name, *given, target=options.target, fp16=options.fp16)


if __name__ == "__main__":
    main()
