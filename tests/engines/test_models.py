"""Whole models in real engines, against the outputs that PyTorch gave at export."""

import re
import subprocess
import sys

import pytest

from trt_deform import build_engine, examples

pytestmark = pytest.mark.gpu

NAMES = [
    "rt_detr",
    "d_fine",
    "mask2former",
    "deformable_detr_sizes",
    "deformable_detr",
    "aliked",
    "demo",
    "dcnv3",
    "dcnv4",
    "rewritten_conv",
    "rewritten_aggregate",
    "rewritten_attn",
]
WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, onnx=None); "
    "from trt_deform.cli import main; sys.exit(main(sys.argv[1:]))"
)


def verify_in_a_new_process(onnx, engine):
    command = [sys.executable, "-c", WITHOUT_TORCH, "verify", str(onnx), str(engine)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.returncode, result.stdout


def build(onnx, engine, fp16):
    cache = onnx.with_suffix(f".fp{16 if fp16 else 32}.timing")
    return build_engine(onnx, engine, fp16=fp16, timing_cache=cache, progress=False)


@pytest.mark.parametrize("fp16", [True, False], ids=["fp16", "fp32"])
@pytest.mark.parametrize("name", NAMES)
def test_engine_passes_verify(exported, name, fp16, tmp_path, record_property):
    onnx = exported(name)
    shapes = {next(iter(case.inputs.values())).shape for case in examples.load(onnx).cases}
    assert len({shape[0] for shape in shapes}) > 1
    assert len({shape[1:] for shape in shapes}) > 1 or not name.endswith("sizes")

    status, report = verify_in_a_new_process(onnx, build(onnx, tmp_path / "m.engine", fp16))
    assert status == 0, report
    assert "skipped" not in report
    assert f"Tolerance: {2e-2 if fp16 else 1e-4:g}" in report
    record_property(
        f"worst error of {name}, {fp16=}", max(map(float, re.findall(r"error (\S+)", report)))
    )


def test_verify_fails_on_the_engine_of_another_model(exported, tmp_path):
    """The two networks take and give the same shapes."""
    engine = build(exported("dcnv3"), tmp_path / "other.engine", fp16=False)
    status, report = verify_in_a_new_process(exported("dcnv4"), engine)
    assert status != 0
    assert re.search(r"FAILED \S+: error \d", report)
    assert "Traceback" not in report
