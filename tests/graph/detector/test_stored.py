"""`rewrite` of whole detectors: those of version 1, and those that have the two plugins."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from skimage import data
from torchvision.ops import batched_nms, box_convert

from tests.graph.build import ops
from tests.marks import slow
from tests.released import FOLDER, each
from trt_deform import ExportError, InputError, verify
from trt_deform.cli import main
from trt_deform.formats import detector, examples
from trt_deform.formats.frames import frames_in, inputs_for
from trt_deform.operators import nodes
from trt_deform_export import lower, rewrite
from trt_deform_export.graph.detector import attach, reference
from trt_deform_export.graph.pipeline import run_model

STORED = FOLDER / "cdd8146"
PLAIN = STORED / "detector.onnx"
CROWD, LETTERBOX = (STORED / f"detectors/{n}.onnx" for n in ("crowd_jetpack4", "letterbox_fp16"))
#: No file was checked on it.
FRAME = data.chelsea()[::5, ::4]


def found(path):
    config = detector.read(path)
    inputs = inputs_for([FRAME], config)
    return {name: x[0] for name, x in run_model(onnx.load(path), inputs).items()}


def assert_same_best(new, old):
    new, old = found(new), found(old)
    same = abs(new["boxes"][:, None] - old["boxes"][:3]).max(2) < 0.5
    same &= abs(new["scores"][:, None] - old["scores"][:3]) < 0.02
    same &= new["labels"][:, None] == old["labels"][:3]
    assert old["count"] > 0 and same.any(0).all()


def has_plugins(path):
    counts = ops(onnx.load(path))
    return (counts[nodes.FRAME], counts[nodes.DECODE], counts["TopK"]) == (1, 1, 0)


def edited(path, folder, edit):
    model = onnx.load(path)
    edit(model)
    onnx.save(model, folder / "old.onnx")
    return folder / "old.onnx"


@each("detectors/*.onnx")
def test_the_plugins_replace_the_steps(path, tmp_path):
    report, config = rewrite(path, new := tmp_path / "m.onnx", strict=True), detector.read(path)
    assert has_plugins(new) and report.target == examples.load(path).target
    assert detector.read(new) == replace(config, packed=config.frame_type == "uint8")
    assert any("NMS was wrong" in note for note in report.notes) == (path == CROWD)
    assert_same_best(new, path)
    assert verify(new, outputs=run_model(onnx.load(new), examples.load(new).cases[0].inputs)).passed


def test_a_crowd_gets_exact_nms(tmp_path):
    rewrite(CROWD, new := tmp_path / "m.onnx")
    missed = 0
    for old, case in zip(examples.load(CROWD).cases, examples.load(new).cases):
        rows = torch.from_numpy(run_model(onnx.load(CROWD), old.inputs, ["y"])["y"][0].T)
        scores, labels = rows[:, 4:].max(1)
        kept = batched_nms(box_convert(rows[:, :4], "cxcywh", "xyxy"), scores, labels, 0.1)[:120]
        for outputs in (case.outputs, run_model(onnx.load(new), case.inputs)):
            assert outputs["count"] == len(kept)
            np.testing.assert_allclose(outputs["scores"][0, : len(kept)], scores[kept], atol=1e-4)
        missed += len(kept) - old.outputs["count"][0]
    assert missed > 0


@pytest.mark.parametrize("copy", [shutil.copy, lower])
def test_it_needs_no_examples_and_may_be_lowered(tmp_path, copy):
    copy(PLAIN, old := tmp_path / "old.onnx")
    report = rewrite(old, new := tmp_path / "m.onnx")
    assert any("made-up" in note for note in report.notes) == (copy is shutil.copy)
    assert has_plugins(new) and all(c.outputs["count"].all() for c in examples.load(new).cases)
    assert_same_best(new, PLAIN)


def described(**fields):
    def edit(model):
        (entry,) = (entry for entry in model.metadata_props if entry.key == detector.KEY)
        entry.value = json.dumps({**json.loads(entry.value), **fields})

    return edit


def renamed(model):
    for number, node in enumerate(model.graph.node):
        node.name = node.name.replace("detector/", f"node{number}/")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (renamed, "not as they were written"),
        (described(network_order="bgr"), "description says"),
        (described(iou=0.3), "description says"),
        (described(iou=None), "description says"),
        (described(clip=False), "description says"),
        (described(head="centernet"), "does not have 1 parts"),
    ],
)
def test_an_old_nms_that_cannot_be_replaced_is_refused(tmp_path, edit, reason):
    with pytest.raises(ExportError, match=f"loses boxes in a crowd.*{reason}"):
        rewrite(edited(CROWD, tmp_path, edit), new := tmp_path / "m.onnx")
    assert not new.exists()


def test_other_steps_without_nms_are_kept_with_the_reason(tmp_path):
    old = STORED / "detectors/softmax_int8.onnx"
    report = rewrite(edited(old, tmp_path, renamed), new := tmp_path / "m.onnx")
    assert "not as they were written" in report.warnings[0]
    assert not ops(onnx.load(new))[nodes.FRAME]
    assert_same_best(new, old)


@pytest.mark.parametrize("path", [PLAIN, slow(CROWD), slow(LETTERBOX)], ids=lambda path: path.stem)
def test_pictures_and_frames_become_its_examples(path, tmp_path, capsys):
    def command(source, *inputs):
        return main(list(map(str, ["rewrite", source, "--inputs", *inputs, "-o", new])))

    config, new = detector.read(path), tmp_path / "m.onnx"
    Image.fromarray(FRAME).save(photo := tmp_path / "photo.png")
    np.save(array := tmp_path / "frame.npy", FRAME[:50])
    own = FRAME[..., :: -1 if config.frame_order == "bgr" else 1]
    for source in (path, new):  # of version 1, and then with the plugins
        assert command(source, photo, array) == 0
        saved = [frames_in(case.inputs)[0] for case in examples.load(new).cases]
        assert len(saved) == 2 and (saved[0] == own).all() and (saved[1] == FRAME[:50]).all()
    for wrong, message in ((FRAME[..., 0], "A frame cannot be"), (FRAME[:3], "is outside")):
        np.save(array, wrong)
        assert command(new, array) == 1 and message in capsys.readouterr().err
    assert command(new, photo, "--imagenet") == 1 and "Leave out" in capsys.readouterr().err


def test_wrong_plugin_nodes_are_not_written(tmp_path, monkeypatch):
    def wrong(head, config):
        return reference.decoder(head, replace(config, iou=0.5))

    monkeypatch.setattr(attach, "reference", type("Wrong", (), {"decoder": wrong}))
    with pytest.raises(ExportError, match="differs from the original"):
        rewrite(CROWD, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", [PLAIN, LETTERBOX])
def test_one_with_the_plugins_is_rewritten(path, tmp_path):
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    rewrite(path, first)
    rewrite(first, second)
    assert first.read_bytes() == second.read_bytes()
    examples.path_for(first).unlink()
    report = rewrite(first, second, fp16=True, target="jetpack7", strict=True)
    assert report.target == "jetpack7" and has_plugins(second)
    assert all(case.outputs["count"].all() for case in examples.load(second).cases)
    assert_same_best(second, path)
    for whole in (path, first):
        with pytest.raises(InputError, match="whole detector already"):
            rewrite(whole, second, detector=True)
    lower(first, second)
    assert "they were lowered" in " ".join(rewrite(second, first).warnings)
    assert_same_best(first, path)
