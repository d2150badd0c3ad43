"""The batch that `rewrite` gives a whole detector."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from skimage import data

from trt_deform.formats import detector
from trt_deform.formats.frames import inputs_for
from trt_deform_export import rewrite
from trt_deform_export.graph.ir.storage import input_slots
from trt_deform_export.graph.pipeline import run_model

SETTINGS = {"mean": 0, "std": 1, "resize": "stretch", "head": "centernet", "max_detections": 5}
STARTS = {
    "free": "x = Identity(image)",
    "baked": "s = Constant<value_ints=[1, 3, 16, 24]>()  x = Reshape(image, s)",
    "merged": "x = ReduceMax<axes=[0]>(image)",
    "mixed": "m = ReduceMean<axes=[0]>(image)  x = Add(image, m)",
}


def network(path, batch, start):
    model = parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13]>
        g (float[{batch}, 3, 16, 24] image) => (float[?, 2, 8, 12] hm, float[?, 2, 8, 12] wh) {{
            {STARTS[start]}  hm = Conv<strides=[2, 2]>(x, w)  wh = Exp(hm)
        }}""")
    weights = np.random.default_rng(0).normal(size=(2, 3, 2, 2)).astype("f4")
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("declared", "start", "shapes", "batch"),
    [
        (3, "free", None, 3),
        ("n", "free", "4x3x16x24", 4),
        ("n", "free", None, -1),
        *(("n", start, None, 1) for start in ("baked", "merged", "mixed")),
    ],
)
@pytest.mark.parametrize("examples", [False, True])
def test_it_is_the_files(tmp_path, declared, start, shapes, batch, examples):
    bare, path = network(tmp_path / "bare.onnx", declared, start), tmp_path / "m.onnx"
    if examples:
        rewrite(bare, bare := tmp_path / "checked.onnx")
    report, model = rewrite(bare, path, shapes=shapes, detector=SETTINGS), onnx.load(path)
    assert input_slots(model)["frame"].shape[0] == batch
    assert any("fixed batch of 1" in note for note in report.notes) == (start != "free")

    frames = [data.chelsea()[n::9, :: 5 + n] for n in range(batch if batch > 0 else 5)]
    rewrite(network(bare, 1, start), single := tmp_path / "single.onnx", detector=SETTINGS)
    rewrite(path, path)
    found = run_model(onnx.load(path), inputs_for(frames, detector.read(path)))
    for boxes, frame in zip(found["boxes"], frames):
        alone = run_model(onnx.load(single), inputs_for([frame], detector.read(single)))
        assert alone["count"] > 0
        np.testing.assert_allclose(boxes, alone["boxes"][0], atol=1e-3)
