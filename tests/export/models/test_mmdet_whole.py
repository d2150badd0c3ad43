"""mmdet's detectors from one command, against its inference_detector."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from tests.export import mmdet_configs
from tests.export.mmdet_configs import FRAME, IN_PROPORTION, predict, write_whole
from tests.marks import slow
from trt_deform import Detector, ExportError, InputError, build_engine, cli
from trt_deform.formats.detector import read as description
from trt_deform.operators import nodes
from trt_deform.system import toolchain
from trt_deform_export import export, load_mmdet, lower, quantize, rewrite
from trt_deform_export.graph.detector import candidates

from .whole import assert_same_boxes

#: They need no resizing, whose rounding to bytes would move a score, and are padded to 96 x 128.
FRAMES = FRAME[:70], FRAME[:, :100]
FIXED = IN_PROPORTION, {"type": "Pad", "size": (128, 96), "pad_val": {"img": (114,) * 3}}
STRETCHED = ({"type": "Resize", "scale": (128, 96)},)
PADDED = IN_PROPORTION, {"type": "Pad", "size_divisor": 16}


def exported(path, config, checkpoint, *options):
    """mmdet's own model."""
    words = ["export", config, "--weights", checkpoint, "--detector", "-o", path, *options]
    assert cli.main(list(map(str, words))) == 0
    detector = load_mmdet(config, checkpoint).detector
    detector.data_preprocessor.pad_size_divisor = 32
    return detector


def assert_every_box(path, detector, frames=FRAMES):
    with pytest.MonkeyPatch.context() as patch:
        mmdet_configs.use_torchvision(patch)
        predictions = [map(np.asarray, predict(detector, frame)) for frame in frames]
    for found, (boxes, scores, labels) in zip(Detector(path)(list(frames)), predictions):
        same = abs(boxes[:, None] - found.boxes).max(2) < 0.02
        same &= (abs(scores[:, None] - found.scores) < 2e-4) & (labels[:, None] == found.labels)
        assert len(found.scores) == len(scores) >= 5 and same.any(0).all() and same.any(1).all()


OTHERS = "fcos vfnet gfl retina fsaf tood fovea reppoints yolof faster cascade single"


@pytest.mark.parametrize("name", ["atss", *map(slow, f"{OTHERS} detr conditional dab".split())])
def test_every_box_is_mmdets(path, name):
    assert_every_box(path, exported(path, *write_whole(name, path.parent)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "steps", "frames"),
    [
        ("rtmdet", FIXED, FRAMES),
        ("yolox", FIXED, FRAMES),
        ("retina", PADDED, [FRAME[:83], FRAME[:, :115]]),
        ("gfl", STRETCHED, [FRAME]),
        ("faster", STRETCHED, [FRAME]),
    ],
)
def test_boxes_are_cut_off_where_the_pipeline_ends_the_image(path, name, steps, frames):
    assert_every_box(path, exported(path, *write_whole(name, path.parent, *steps)), frames)


@pytest.mark.slow
def test_ddq_keeps_only_its_distinct_queries(path):
    def enlarge(detector):
        detector.bbox_head.reg_branches[0][-1].bias[2:] += 2

    torch.manual_seed(0)
    config, checkpoint, _ = mmdet_configs.write("ddq", path.parent, adjust=enlarge)
    mmdet_configs.resized(config, IN_PROPORTION)
    with config.open("a") as file:
        file.write("model.update(dqs_cfg=dict(iou_threshold=0.1), test_cfg=dict(max_per_img=9))\n")
    detector = exported(path, config, checkpoint)
    assert_every_box(path, detector)
    assert not detector.bbox_head.cache_dict["distinct_query_mask"][-1].all()


@pytest.mark.slow
@pytest.mark.parametrize(("photo", "size"), [(FRAME[:50], (64, 128)), (FRAME[:, :72], (128, 96))])
def test_the_network_is_as_large_as_mmdet_pads_the_examples(path, photo, size):
    photo = np.array(Image.fromarray(photo).resize((96, 128))) if size[0] > size[1] else photo
    Image.fromarray(photo).save(file := path.with_name("a.png"))
    detector = exported(path, *write_whole("atss", path.parent), "--inputs", file)
    assert description(path).size == size
    assert_every_box(path, detector, [photo, photo[:, ::-1]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gfl", "faster"])
def test_a_batch_of_resized_frames(path, monkeypatch, name):
    detector = exported(path, *write_whole(name, path.parent), "--dynamic", "0")
    assert_every_box(path, detector)
    mmdet_configs.use_torchvision(monkeypatch)
    large = FRAMES[0].repeat(2, 0).repeat(2, 1)
    assert_same_boxes(path, large, *predict(detector, large))


@pytest.mark.slow
def test_the_users_settings_take_the_place_of_the_configs(path):
    config, checkpoint = write_whole("gfl", path.parent)
    options = "--threshold", 0.3, "--iou", 0.3, "--max-detections", 20
    detector = exported(path, config, checkpoint, *options)
    detector.bbox_head.test_cfg.update(score_thr=0.3, max_per_img=20, nms={"iou_threshold": 0.3})
    assert_every_box(path, detector)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gfl", "faster"])
def test_in_fp16_the_boxes_are_computed_in_fp32(path, name):
    exported(path, *write_whole(name, path.parent), "--fp16")
    graph = onnx.load(path).graph
    made = {output: node for node in graph.node for output in node.output}
    # The table of the last decoding node, or the boxes of each level's.
    ends = [n.input[-1 if name == "gfl" else 0] for n in graph.node if n.op_type == nodes.DECODE]
    pending, seen = ends[:-1] if name == "gfl" else ends[-1:], set()
    while pending:
        node = made.get(pending.pop())
        if node and node.op_type != "Cast" and not node.domain and node.name not in seen:
            assert node.name.startswith(nodes.FP32_PREFIX), node.name
            seen.add(node.name)
            pending += node.input[: 1 if node.op_type in ("Reshape", "Expand", "Slice") else None]
    assert len(seen) > 15


@pytest.mark.slow
def test_it_can_be_lowered_rewritten_and_quantized(path):
    detector, other = exported(path, *write_whole("atss", path.parent)), path.with_name("b.onnx")
    for convert in (lower, rewrite):
        convert(path, other)
        assert_every_box(other, detector)
    quantize(path, other, [{"frame": frame} for frame in FRAMES], max_drop=99, progress=False)
    assert len(Detector(other)(FRAME).scores) >= 5


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--fp16", "--dynamic=0", "--target=jetpack7"]])
def test_tensorrt_rtx_builds_a_dense_head(path, options):
    pytest.importorskip("tensorrt_rtx")
    if toolchain.import_tensorrt().__name__ != "tensorrt_rtx":
        pytest.skip("only TensorRT-RTX builds without a GPU")
    Image.fromarray(FRAME).save(photo := path.with_name("a.png"))
    exported(path, *write_whole("atss", path.parent), "--inputs", photo, *options)
    engine = build_engine(path, fp16=True, block_size="default", progress=False)
    assert nodes.DECODE.encode() in engine.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [{"most": 10}, {"threshold": 0.3}, {"drops_empty": False}])
def test_another_choice_of_candidates_is_refused(path, monkeypatch, wrong):
    def spoilt(*values):
        return right(**{**vars(right(*values)), **wrong})

    right, model = candidates.BestOfLevels, load_mmdet(*write_whole("fcos", path.parent))
    monkeypatch.setattr(candidates, "BestOfLevels", spoilt)
    with pytest.raises(ExportError, match="differs from mmdet's own prediction"):
        export(model, torch.rand(1, 3, 96, 128), path, detector={"frames": [FRAME]})


@pytest.mark.parametrize(("most", "threshold", "tied"), [(2, 0, 0.4), (3, 0, 0), (2, 0.5, 0)])
def test_a_tie_at_a_levels_limit_is_left_out_of_the_comparison(most, threshold, tied):
    scores = np.array([[[0.4, 0.1], [0.9, 0.4]]], np.float32)
    level = {f"{candidates.SCORES}_0": scores, f"{candidates.BOXES}_0": np.ones((1, 2, 4))}
    found = candidates.BestOfLevels(most, threshold, True).tied_at(level)
    assert found == pytest.approx(tied, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "test_cfg", "reason"),
    [
        ("gfl", {"nms": {"type": "soft_nms"}}, "soft_nms"),
        slow("gfl", {"nms": {"class_agnostic": True}}, "class_agnostic"),
        slow("gfl", {"nms_pre": 20000}, "nms_pre from 1 to 16,384"),
        slow("gfl", {"min_bbox_size": 4}, "min_bbox_size"),
        ("paa", {}, "PAAHead decodes boxes in a way of its own"),
        slow("faster", {"rcnn": {"nms": {"type": "soft_nms"}}}, "soft_nms"),
        slow("faster", {"rpn": {"nms_pre": -1}}, "fixed shapes"),
        slow("mask2former", {}, "MaskFormer makes its prediction"),
    ],
)
def test_what_cannot_be_matched_is_refused(path, name, test_cfg, reason):
    *_, detector = mmdet_configs.write(name, path.parent, test_cfg)
    with pytest.raises(InputError, match=reason):
        export(detector, torch.rand(1, 3, 96, 128), path, detector=True)
