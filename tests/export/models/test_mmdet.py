"""mmdet's real detectors, from a config and a checkpoint to a file that matches mmdet."""

import socket
import sys
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from tests.export import mmdet_configs
from tests.export.mmdet_configs import IN_PROPORTION, resized
from tests.export.parity import TARGET, free_orders, operators
from tests.marks import slow
from trt_deform import InputError, SetupError, cli
from trt_deform.comparison.compare import compare
from trt_deform.formats import examples
from trt_deform.formats.detector import read as description
from trt_deform.operators import nodes
from trt_deform_export import export, load_mmdet, models
from trt_deform_export.graph.detector import settings
from trt_deform_export.graph.pipeline import run_model
from trt_deform_export.loading import command_line

from .whole import FRAMES, assert_batches, assert_refused, assert_same_boxes

SIZE = (96, 128)


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a download"))


@pytest.fixture
def compiled_ops(monkeypatch):
    return partial(mmdet_configs.use_torchvision, monkeypatch)


def samples():
    from mmdet.structures import DetDataSample

    return [DetDataSample(metainfo={"img_shape": SIZE, "batch_input_shape": SIZE})]


def command(config, checkpoint, path, *options):
    words = ["export", config, "--weights", checkpoint, "--shapes", "1x3x96x128", "-o", path]
    assert cli.main([*map(str, words), *options]) == 0


def assert_gives(path, x, expected):
    actual = run_model(onnx.load(path), {"x": x.numpy()})
    assert actual.keys() == expected.keys()
    for outcome in compare(actual, expected, 1e-4, free_orders(path, expected)):
        assert outcome.passed, outcome


@pytest.mark.parametrize(("name", "layers"), [("fcos", 6), ("atss", 4)])
@torch.no_grad()
def test_dense_detectors(path, compiled_ops, name, layers):
    config, checkpoint, detector = mmdet_configs.write(name, path.parent)
    command(config, checkpoint, path, "--strict")
    assert operators(path).count(nodes.CONV) == layers
    compiled_ops()
    x = torch.randn(1, 3, *SIZE)
    kinds = zip(("cls_scores", "bbox_preds", "score_factors"), detector(x))
    assert_gives(path, x, {f"{k}_{i}": t for k, levels in kinds for i, t in enumerate(levels)})


@torch.no_grad()
def test_mask2former(path):
    config, checkpoint, detector = mmdet_configs.write("mask2former", path.parent)
    command(config, checkpoint, path, "--strict")
    assert operators(path).count(nodes.ATTN) == 1
    x = torch.randn(1, 3, *SIZE)
    scores, masks = detector(x, samples())
    assert_gives(path, x, {"cls_scores": scores[-1], "mask_preds": masks[-1]})


@torch.no_grad()
def test_dino_as_mmdet_made_it(path):
    _, _, detector = mmdet_configs.write("dino", path.parent)
    export(detector, torch.randn(1, 3, *SIZE), path)
    assert operators(path).count(nodes.ATTN) == 3
    x = torch.randn(1, 3, *SIZE)
    scores, boxes = detector(x, samples())
    assert_gives(path, x, {"cls_scores": scores[-1], "bbox_preds": boxes[-1]})


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["tracing", "dynamo"])
@torch.no_grad()
def test_cascade_rcnn(path, compiled_ops, capsys, monkeypatch, exporter):
    config, checkpoint, detector = mmdet_configs.write("cascade", path.parent)
    monkeypatch.setattr(command_line, "export", partial(export, exporter=exporter))
    command(config, checkpoint, path, "--strict", "--target", TARGET[exporter])
    assert "The mask head is not exported" in capsys.readouterr().out
    counts = [operators(path).count(op) for op in (nodes.CONV, nodes.DECODE, "NonMaxSuppression")]
    assert counts == [3, 1, 0]
    sizes = [node.name for node in onnx.load(path).graph.node if node.op_type == "Exp"]
    assert sizes and all(name.startswith(nodes.FP32_PREFIX) for name in sizes)
    assert not any(order.ragged for order in examples.load(path).cases[0].orders)
    compiled_ops()
    x = torch.randn(1, 3, *SIZE)
    features = detector.extract_feat(x)
    (found,) = detector.rpn_head.predict(features, samples())
    rois = torch.nn.functional.pad(found.bboxes, (1, 0))
    assert len(set(detector.roi_head.bbox_roi_extractor[0].map_roi_levels(rois, 4).tolist())) > 1
    (rois,), (scores,), (deltas,) = detector.roi_head._refine_roi(
        features, rois, [samples()[0].metainfo], (len(rois),)
    )
    names = "proposals", "proposal_scores", "cls_scores", "bbox_preds"
    expected = zip(names, (rois[:, 1:], found.scores, scores, deltas))
    assert_gives(path, x, {name: tensor[None] for name, tensor in expected})


def test_images_are_normalised_as_the_config_says(path, capsys, monkeypatch):
    config, checkpoint, detector = mmdet_configs.write("fcos", path.parent)
    pixels = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path.with_name("a.png"))
    given = []
    monkeypatch.setattr(command_line, "export", lambda _, inputs, *__, **___: given.append(inputs))
    command(config, checkpoint, path, "--inputs", str(path.with_name("a.png")))
    assert "BGR" in capsys.readouterr().out
    as_read = torch.from_numpy(pixels[..., ::-1].copy()).permute(2, 0, 1)
    expected = detector.data_preprocessor({"inputs": [as_read]})["inputs"]
    np.testing.assert_allclose(given[0]["x"], expected, atol=1e-3)


@pytest.mark.parametrize("name", ["deformable", slow("dino")])
def test_a_detr_gives_the_boxes_of_inference_detector(path, name):
    from mmdet.apis import inference_detector
    from mmengine import DefaultScope

    config, checkpoint, _ = mmdet_configs.write(name, path.parent)
    resized(config, IN_PROPORTION)
    Image.fromarray(FRAMES[0][::-1]).save(photo := path.with_name("a.png"))
    words = ["export", config, "--weights", checkpoint, "--detector", "--inputs", photo, "-o", path]
    assert cli.main(list(map(str, words))) == 0
    steps = description(path)
    assert (steps.size, steps.classes, steps.pixel_mask) == (SIZE, ("a", "b", "c"), True)
    detector = load_mmdet(config, checkpoint).detector
    detector.data_preprocessor.pad_size_divisor = 32
    # That pads these to the network's size. Each rank of DINO's top-k has its own query, so its
    # frames need no resizing, whose rounding to bytes would swap some.
    for frame in (FRAMES[0][:67, :128], FRAMES[1][:96, :99]) if name == "dino" else FRAMES:
        with DefaultScope.overwrite_default_scope("mmdet"):
            found = inference_detector(detector, frame[..., ::-1].copy()).pred_instances
        assert_same_boxes(path, frame, found.bboxes, found.scores, found.labels)


@pytest.mark.parametrize(("options", "batch"), [slow(["--dynamic=0"], None), slow([], 2)])
def test_a_batch_of_mixed_sizes(path, options, batch):
    config, checkpoint, _ = mmdet_configs.write("deformable", path.parent)
    from mmdet.apis import inference_detector
    from mmengine import DefaultScope

    resized(config, IN_PROPORTION)
    words = ["export", config, "--weights", checkpoint, "--detector", "-o", path]
    assert cli.main([*map(str, words), *(options or ["--shapes=2x3x96x128"])]) == 0
    detector = load_mmdet(config, checkpoint).detector
    detector.data_preprocessor.pad_size_divisor = 32

    def predict(frame):
        with DefaultScope.overwrite_default_scope("mmdet"):
            found = inference_detector(detector, frame[..., ::-1].copy()).pred_instances
        return found.bboxes, found.scores, found.labels

    assert_batches(path, batch, predict)


@pytest.mark.parametrize(
    "spoilt",
    [{"network_order": "bgr"}, {"std": [1] * 3}, {"reads_mask": False}, {"clip": False}],
    ids=lambda spoilt: next(iter(spoilt)),
)
def test_a_spoilt_setting_is_refused(path, monkeypatch, spoilt):
    config, checkpoint, _ = mmdet_configs.write("deformable", path.parent)
    resized(config, IN_PROPORTION)
    model, x = load_mmdet(config, checkpoint), torch.rand(1, 3, *SIZE)
    assert_refused(monkeypatch, lambda: export(model, x, path, detector=True), path, **spoilt)


@pytest.mark.parametrize(
    ("steps", "photo", "wanted"),
    [
        ([IN_PROPORTION], (400, 600), (SIZE, None, "letterbox-corner", None)),
        ([IN_PROPORTION], (600, 400), (SIZE[::-1], None, "letterbox-corner", None)),
        ([IN_PROPORTION], (18, 24), ((18, 24), None, "letterbox-corner", None)),
        ([{"type": "Resize", "scale": (120, 90)}], (18, 24), ((90, 120), None, "stretch", None)),
        (
            [
                {**IN_PROPORTION, "scale": (100, 100)},
                {"type": "Pad", "size": (128, 128), "pad_val": {"img": (114,) * 3}},
            ],
            (400, 600),
            ((128, 128), (100, 100), "letterbox-corner", 114),
        ),
    ],
)
def test_the_size_and_the_resizing_are_the_test_pipelines(path, steps, photo, wanted):
    config, checkpoint, _ = mmdet_configs.write("deformable", path.parent)
    resized(config, *steps)
    source = models.of_model(load_mmdet(config, checkpoint), {})
    chosen = settings.gather({"frames": [np.zeros((*photo, 3), np.uint8)]}, source)
    chosen.takes_mask = True
    found = chosen.config(chosen.size())
    assert (found.size, found.fit, found.resize, found.fill) == wanted
    assert bool(chosen.warnings) == (found.size == photo) and not found.antialias


def test_a_config_without_weights_is_refused(path, capsys):
    config, _, _ = mmdet_configs.write("fcos", path.parent)
    assert cli.main(["export", str(config), "--shapes", "1x3x96x128", "-o", str(path)]) == 1
    assert "--weights" in capsys.readouterr().err and not path.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no config file"),
        ("size = 3", "file.py:callable"),
        ("import torch\nclass Net(torch.nn.Module): pass", "file.py:callable"),
        ("model = dict(type='Nothing')", "Nothing is not in"),
        ("model = dict(type='GLIP', language_model={})", "prompt as text"),
        ("_base_ = 'absent.py'", "absent.py"),
    ],
)
def test_bad_configs(tmp_path, text, message):
    if text:
        (tmp_path / "config.py").write_text(text)
    with pytest.raises(InputError, match=message):
        load_mmdet(tmp_path / "config.py")


@pytest.mark.slow
def test_a_distillations_teacher_is_not_downloaded(tmp_path):
    config, _, _ = mmdet_configs.write("gfl", tmp_path)
    teacher = {"teacher_config": str(config), "teacher_ckpt": "https://example.invalid/gfl.pth"}
    model = {"type": "KnowledgeDistillationSingleStageDetector", **teacher}
    (student := tmp_path / "ld.py").write_text(f"_base_ = {str(config)!r}\nmodel = {model!r}\n")
    assert load_mmdet(student).detector.bbox_head.num_classes == 3


def test_without_mmdet(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmdet.models", None)
    with pytest.raises(SetupError, match="pip install mmdet"):
        load_mmdet("config.py")
