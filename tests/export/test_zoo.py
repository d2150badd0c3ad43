"""The benchmark's peers compute what our files do, and hold nothing of ours."""

import numpy as np
import onnx
import onnxruntime
import pytest

from trt_deform.comparison.compare import compare_case
from trt_deform.formats import examples
from trt_deform_export import rewrite
from trt_deform_export.graph.pipeline import run_model

from . import detectors, timed, zoo

pytestmark = pytest.mark.slow
SHALLOW = {
    "flash_intern_image_t": lambda: (
        timed.flash_intern_image(depths=(1, 1)),
        zoo.photograph(32, 48),
        None,
    ),
    "deformable_detr_r50": lambda: (detectors.deformable_detr(), zoo.photograph(128, 160), None),
    "rt_detr_r18_detector": lambda: (detectors.rt_detr(), zoo.photograph(128, 160), None),
}


@pytest.mark.parametrize("name", [*SHALLOW, "d_fine_s_decoder", "rf_detr_nano_decoder"])
def test_the_stock_export_gives_the_examples(tmp_path, monkeypatch, name):
    monkeypatch.setattr(zoo, "FULL_SIZE", {**zoo.FULL_SIZE, **SHALLOW})
    zoo.write(name, tmp_path, batch=3, opset=17)
    ours, peer = tmp_path / f"{name}.onnx", tmp_path / f"{name}.stock.onnx"
    (own, *_), (case, *_) = (
        examples.load(p).cases for p in (ours, peer if "detector" in name else ours)
    )
    for first in (next(iter(each.inputs.values())) for each in (own, case)):
        assert len(first) == 3 and not np.array_equal(first[0], first[1])
    assert bool(own.detector) == ("detector" in name) and not case.detector
    model = onnx.load(peer)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 17)]
    assert "GridSample" in {node.op_type for node in model.graph.node}
    found = onnxruntime.InferenceSession(peer).run(list(case.outputs), case.inputs)
    assert all(r.passed for r in compare_case(dict(zip(case.outputs, found)), case, 1e-3))
    nvidia = tmp_path / f"{name}.nvidia.onnx"
    assert nvidia.exists() == name.startswith("deformable")
    if nvidia.exists():
        ops = [node.op_type for node in onnx.load(nvidia).graph.node]
        assert ops.count("MultiscaleDeformableAttnPlugin_TRT") == 2 and "GridSample" not in ops
        rewrite(nvidia, tmp_path / "back.onnx")
        found = run_model(onnx.load(tmp_path / "back.onnx"), case.inputs)
        assert all(result.passed for result in compare_case(found, case, 1e-3))
