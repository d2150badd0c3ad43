"""Files that take each image's size and decode their own boxes, as whole detectors."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from skimage import data
from torchvision.ops import box_convert

from tests.marks import slow
from trt_deform import Detector, InputError
from trt_deform.cli import main
from trt_deform.formats import detector, onnx_file
from trt_deform.operators import nodes
from trt_deform_export import rewrite

SIZE, ROWS, CLASSES = (32, 48), 12, 3
SETTINGS = {"mean": 0, "std": 1, "resize": "stretch"}
FRAMES = data.chelsea()[::3, ::2], data.coffee()[::2, ::5], data.astronaut()[::4, ::4]
#: What multiplies the corners, given the sizes and the corners from 0 to 1.
SCALINGS = {
    "width": lambda sizes, boxes: boxes * sizes.repeat(1, 2)[:, None],
    "height": lambda sizes, boxes: boxes * sizes.flip(1).repeat(1, 2)[:, None],
    "longer side": lambda sizes, boxes: boxes * sizes.amax(1)[:, None, None],
    "inverse": lambda sizes, boxes: 1e6 * boxes / sizes.repeat(1, 2)[:, None],
}


class Deployed(torch.nn.Module):
    def __init__(self, scaling):
        super().__init__()
        torch.manual_seed(0)
        self.cells, self.scaling = torch.nn.Conv2d(3, 4 + CLASSES, 8, 8), SCALINGS[scaling]

    def forward(self, images, sizes):
        rows = self.cells(8 * images - 4).flatten(2).transpose(1, 2).sigmoid()
        boxes = self.scaling(sizes, box_convert(rows[..., :4], "cxcywh", "xyxy"))
        scores, best = rows[..., 4:].flatten(1).topk(ROWS)
        chosen = (best // CLASSES)[..., None].repeat(1, 1, 4)
        return best - best // CLASSES * CLASSES, boxes.gather(1, chosen), scores


def written(folder, scaling="width", batch=None, sizes=None, names="labels boxes scores", axes=()):
    inputs = ["images", "orig_target_sizes"]
    sizes = torch.full((batch or 1, 2), 64) if sizes is None else sizes
    torch.onnx.export(
        Deployed(scaling),
        (torch.rand(batch or 1, 3, *SIZE), sizes),
        path := folder / "theirs.onnx",
        input_names=inputs,
        output_names=names.split(),
        dynamic_axes=None if batch else {inputs[0]: [0, *axes], inputs[1]: [0]},
        opset_version=16,
        dynamo=False,
    )
    return path


@torch.no_grad()
def assert_right(path, pixels=0.5, rows=ROWS):
    """Against the model, given each frame's width and height."""
    for frame, found in zip(FRAMES, Detector(path)(list(FRAMES))):
        planes = [
            Image.fromarray(x).resize(SIZE[::-1], Image.BILINEAR)
            for x in np.float32(frame).transpose(2, 0, 1)
        ]
        x = torch.tensor(np.array(planes))[None] / 255
        labels, boxes, scores = (
            y[0].numpy() for y in Deployed("width")(x, torch.tensor([frame.shape[1::-1]]))
        )
        same = abs(boxes[:, None] - found.boxes).max(2) < pixels
        same &= (abs(scores[:, None] - found.scores) < 2e-3) & (labels[:, None] == found.labels)
        assert len(found.scores) == ROWS and same.any(1)[:rows].all()


@pytest.mark.parametrize(
    ("first", "batch", "options"),
    [
        ("width", None, {}),
        slow("height", 2, {"names": "a b c"}),
        slow("height", None, {"sizes": torch.full((1, 2), 64.0)}),
        slow("width", 4, {"sizes": torch.full((1, 2), 64)}),
    ],
)
def test_boxes_are_in_the_frames_pixels(tmp_path, first, batch, options):
    theirs = written(tmp_path, first, batch, **options)
    report = rewrite(theirs, path := tmp_path / "m.onnx", detector=SETTINGS)
    assert any(f"{first} first" in note for note in report.notes)
    assert onnx_file.input_shapes(path)["frame"][0] == (batch or -1)
    assert_right(path, 0.01)


@pytest.mark.slow
def test_in_fp16_the_boxes_are_computed_in_fp32(tmp_path):
    rewrite(written(tmp_path), path := tmp_path / "m.onnx", detector=SETTINGS, fp16=True)
    gathers = [node for node in onnx.load(path).graph.node if node.op_type == "GatherElements"]
    assert gathers and all(node.name.startswith(nodes.FP32_PREFIX) for node in gathers)
    assert_right(path, rows=ROWS // 2)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", ["1x3x32x48", "images:2x3x32x48,orig_target_sizes:2x2"])
def test_one_command_with_shapes_pictures_and_examples(tmp_path, shapes):
    theirs, path = written(tmp_path, axes=(2, 3)), tmp_path / "m.onnx"
    rewrite(theirs, theirs, shapes={"images": (1, 3, *SIZE), "orig_target_sizes": (1, 2)})
    Image.fromarray(FRAMES[0]).save(photo := tmp_path / "a.png")
    words = f"--mean 0 --std 1 --resize stretch --classes a,b,c --shapes {shapes} --inputs"
    assert main(["rewrite", str(theirs), "-o", str(path), *words.split(), str(photo)]) == 0
    assert detector.read(path).classes == ("a", "b", "c")
    assert_right(path, 0.01)


@pytest.mark.parametrize("scaling", ["longer side", slow("inverse")])
def test_other_uses_of_the_second_input_are_refused(tmp_path, scaling):
    with pytest.raises(InputError, match="does not scale the boxes"):
        rewrite(written(tmp_path, scaling, 1), tmp_path / "m.onnx", detector=SETTINGS)


def test_other_outputs_are_refused(tmp_path):
    model = onnx.load(path := written(tmp_path))
    del model.graph.output[0]
    onnx.save(model, path)
    with pytest.raises(InputError, match="It has boxes, scores"):
        rewrite(path, tmp_path / "m.onnx", detector=SETTINGS)
