"""What comes with a box, around networks that give fixed tables, against values worked by hand."""

import numpy as np
import onnx
import pytest

from tests.graph.build import Net, ops
from tests.marks import slow
from trt_deform import ExportError
from trt_deform.formats import detector, frames
from trt_deform_export import lower, models, rewrite
from trt_deform_export.graph.detector import following
from trt_deform_export.graph.detector.source import Prediction, Source
from trt_deform_export.graph.pipeline import run_model

from .test_whole import DETR, FIRST, FRAME, HEADS, SECOND, STATED, heat_maps, whole

RANDOM = np.random.default_rng(0)
YOLO, FINAL = HEADS["yolo"][0]["y"], HEADS["yolo-end2end"][0]["y"]
#: The rows of their two detections.
KEPT = {"yolo": [0, 2], "yolo-end2end": [0, 1]}
PROTOTYPES = RANDOM.normal(size=(5, 8, 12))
POINTS = np.array([[10.25, 5, 0.75], [60, -3, 0.5]]) + np.arange(12)[:, None, None] * [1, 2, 0]


def found(model, count):
    outputs = run_model(model, frames.packed(FRAME, "rgb"))
    assert outputs["count"].item() == count
    return {
        name: x[0] if name == "mask_prototypes" else x[0, :count] for name, x in outputs.items()
    }


def table(head, columns):
    if head == "yolo":
        return np.vstack([YOLO, columns.reshape(12, -1).T])
    return np.hstack([FINAL, columns.reshape(12, -1)[:11]])


@pytest.mark.parametrize("head", KEPT)
def test_a_tables_last_columns_are_its_prototypes_coefficients(tmp_path, head):
    columns = RANDOM.normal(size=(12, 5))
    outputs = {"y": table(head, columns), "z": PROTOTYPES}
    model, config = whole(tmp_path, outputs, fp16=head == "yolo")
    got = found(model, 2)
    assert (config.head, len(config.classes), config.masks.crop) == (head, 2, True)
    np.testing.assert_allclose(got["boxes"], [FIRST, SECOND], atol=1e-3)
    np.testing.assert_allclose(got["mask_coefficients"], columns[KEPT[head]], atol=2e-3)
    np.testing.assert_allclose(got["mask_prototypes"], PROTOTYPES, atol=2e-3)
    assert got["mask_coefficients"].dtype == "f4"
    assert got["mask_prototypes"].dtype == ("f2" if head == "yolo" else "f4")


@pytest.mark.parametrize(
    ("head", "numbers", "target"), [("yolo", 3, "jetpack4"), ("yolo-end2end", 2, "jetpack7")]
)
def test_keypoints_leave_the_letterbox(tmp_path, head, numbers, target):
    settings = {"extras": f"keypoints=2x{numbers}", "resize": "letterbox", "clip": numbers == 3}
    outputs = {"y": table(head, POINTS[..., :numbers])}
    model, config = whole(tmp_path, outputs, settings, target=target)
    wanted = (POINTS[KEPT[head]] - [0, 8, 0]) * [4, 4, 1]
    wanted = wanted.clip(0, [192, 64, 1]) if numbers == 3 else np.where([0, 0, 1], 1, wanted)
    assert config.extras == ("keypoints",) and config.masks is None
    np.testing.assert_allclose(found(model, 2)["keypoints"], wanted, atol=1e-3)


@pytest.mark.parametrize("own_output", [False, slow(True)])
def test_in_fp16_keypoints_are_still_computed_in_fp32(tmp_path, own_output):
    """From 2048 on, FP16 has only even numbers."""
    net = Net()
    one = net.Sigmoid(
        net.Mul(net.ReduceMax(net.input("x", net.random(1, 3, 32, 48)), keepdims=0), 0.0)
    )
    points = net.Add(net.Mul(one, np.full((1, 12, 2), 1.5, "f4")), 2048.0)
    rows = net.Add(net.Sub(one, 0.5), np.float32(YOLO.T[None]))
    parts = [rows, net.Unsqueeze(points, [2])] if own_output else [net.Concat(rows, points, axis=2)]
    onnx.save(net.model(*parts), path := tmp_path / "m.onnx")
    extras = {"keypoints": "y1" if own_output else (1, 2)}
    settings = {**STATED, "head": "yolo", "clip": False, "extras": extras}
    rewrite(path, path, fp16=True, detector=settings)
    assert found(onnx.load(path), 2)["keypoints"].tolist() == [[[4 * 2048.75, 2 * 2048.75, 1]]] * 2


def test_any_output_with_a_row_for_each_query_follows_under_its_name(tmp_path):
    depth, points = np.arange(4.0), RANDOM.random((4, 3, 3)) * [1, 1, 9]
    outputs = {**DETR, "depth": depth, "x": np.outer([1, 2, 3], depth), "pred_keypoints": points}
    model, config = whole(tmp_path, outputs, {"extras": {"embeddings": "x"}})
    got = found(model, 3)
    assert set(config.extras) == {"depth", "embeddings", "keypoints"}
    assert got["depth"].tolist() == [0, 1, 1]
    assert got["embeddings"].tolist() == [[0, 0, 0], [1, 2, 3], [1, 2, 3]]
    points = np.dstack([points[..., :2] * [192, 64], 1 / (1 + np.exp(-points[..., 2]))])
    np.testing.assert_allclose(got["keypoints"], points[[0, 1, 1]], atol=1e-3)

    model, config = whole(tmp_path, outputs, {"outputs": "logits,pred_boxes"})
    assert config.outputs == detector.OUTPUTS and '"extras"' not in config.to_json()


@pytest.mark.parametrize("fp16", [False, slow(True)])
def test_fairmots_four_sides_and_its_embeddings_of_unit_length(tmp_path, fp16):
    maps, sides = heat_maps(), np.ones((4, 8, 12))
    maps["hm"], sides[:, 3, 5] = maps["hm"][1:], (1, 2, 3, 0.5)
    identities = RANDOM.normal(size=(6, 8, 12))
    identities[:, 3, 5] = 300, 0, -400, 0, 0, 0  # their squares are beyond FP16's range
    got = found(whole(tmp_path, {**maps, "wh": sides, "id": identities}, fp16=fp16)[0], 1)
    # The centre is at (6, 4), and a cell is 16 pixels wide and 8 high.
    np.testing.assert_allclose(got["boxes"], [[80, 16, 144, 36]], atol=1e-3)
    np.testing.assert_allclose(got["embeddings"], [[0.6, 0, -0.8, 0, 0, 0]], atol=1e-6)


def centernet_pose():
    """The best box reaches from (4.5, 2) to (7.5, 6), so a keypoint moves by up to 1.2 cells."""
    offsets, heat = np.zeros((5, 2, 8, 12)), np.full((5, 8, 12), -9.0)
    offsets[..., 3, 5] = (1, 1), (1, 1), (2, 0), (1, 2.5), (1, 0)
    heat[0, 4, 6] = heat[0, 0, 0] = 1  # the nearer one is taken
    heat[0, 4, 7], heat[0, 3, 7] = 0, -1  # these are no peaks
    heat[1, 4, 6] = -3  # too faint
    heat[2, 3, 7] = 1  # which its shift puts outside the box
    heat[3, 3, 6] = 1  # too far
    heat[4, 3, 6] = -2  # just bright enough
    shifts = np.broadcast_to(np.reshape([0.75, 0.25], (2, 1, 1)), (2, 8, 12))
    return {**heat_maps(), "hps": offsets.reshape(10, 8, 12), "hm_hp": heat, "hp_offset": shifts}


@pytest.mark.parametrize("fp16", [False, slow(True)])
def test_centernets_keypoints_move_to_their_peaks(tmp_path, fp16):
    outputs, cells = centernet_pose(), np.array([(6, 4), (6, 4), (7, 3), (6, 5.5), (6, 3)])
    plain = {name: x for name, x in outputs.items() if name not in ("hm_hp", "hp_offset")}
    got = found(whole(tmp_path, plain, fp16=fp16)[0], 2)["keypoints"]
    np.testing.assert_allclose(got[0], np.c_[cells * [16, 8], np.ones(5)], atol=1e-3)
    cells[[0, 4]] += 0.75, 0.25
    got = found(whole(tmp_path, outputs, fp16=fp16)[0], 2)["keypoints"]
    np.testing.assert_allclose(got[0, :, :2], cells * [16, 8], atol=1e-3)


def test_without_boxes_masks_give_their_bounds_and_weigh_the_scores(tmp_path):
    """Of the pairs of query and class, the best three are kept, and one has an empty mask."""
    masks, logits = np.full((3, 8, 12), -5.0), np.log([[6, 3, 1], [1, 5, 4], [1, 8, 1]])
    masks[0, 2:4, 3:9], masks[1, 7, 0], masks[1, 5, 2] = np.log(3), np.log(9), np.log(7 / 3)
    model, _ = whole(tmp_path, {"y": logits, "masks": masks}, {"masks": {"bounds": True}})
    got = found(model, 2)
    np.testing.assert_allclose(got["scores"], [0.6 * 0.75, 0.5 * 0.8], atol=1e-5)
    np.testing.assert_allclose(got["boxes"], [[48, 16, 144, 32], [0, 40, 48, 64]], atol=1e-3)


PRODUCTS = {
    "einsum": lambda n, q, x: n.Einsum(q, x, equation="bqc,bchw->bqhw"),
    "biased": lambda n, q, x: n.Add(0.3, n.Einsum(x, q, equation="bchw, bnc -> bnhw")),
    "scaled": lambda n, q, x: n.Div(
        n.Reshape(n.Sub(n.MatMul(q, n.Reshape(x, [0, 0, -1])), 0.5), [0, 0, 8, 12]), 3.0
    ),
    "cells first": lambda n, q, x: n.Transpose(
        n.Reshape(
            n.MatMul(
                n.Transpose(n.Reshape(x, [0, 0, -1]), perm=[0, 2, 1]),
                n.Transpose(q, perm=[0, 2, 1]),
            ),
            [0, 8, 12, 4],
        ),
        perm=[0, 3, 1, 2],
    ),
    "shuffled": lambda n, q, x: n.Reshape(n.Einsum(q, x, equation="bqc,bchw->bhqw"), [0, 4, 8, 12]),
    "sigmoid": lambda n, q, x: n.Sigmoid(PRODUCTS["einsum"](n, q, x)),
}


def queries(folder, product):
    """A network whose every output depends on the image, with any batch."""
    net = Net()
    x = net.input("x", net.random(1, 3, 32, 48), {0: "n"})
    cells = net.Conv(x, net.random(6, 3, 4, 4, scale=0.3), strides=[4, 4])
    q = net.Reshape(net.Conv(x, net.random(24, 3, 32, 48, scale=0.02)), [0, 4, 6])
    heads = net.linear(q, 6, 3), net.Sigmoid(net.linear(q, 6, 4)), PRODUCTS[product](net, q, cells)
    onnx.save(net.model(*heads), folder / "bare.onnx")
    return folder / "bare.onnx"


MASKED = {**STATED, "head": "detr", "extras": "masks=y2"}


@pytest.mark.parametrize(
    ("product", "count", "fp16"),
    [
        slow("einsum", 6, False),
        ("biased", 7, True),
        slow("scaled", 7, False),
        ("cells first", 6, False),
        slow("shuffled", 4, False),
        ("sigmoid", 4, False),
    ],
)
def test_the_last_product_is_taken_out_whatever_its_form(tmp_path, product, count, fp16):
    bare, path = queries(tmp_path, product), tmp_path / "m.onnx"
    rewrite(bare, path, detector=MASKED, fp16=fp16)
    model, pictures = onnx.load(path), RANDOM.integers(256, size=(3, 32, 48, 3), dtype=np.uint8)
    got = run_model(model, frames.packed(pictures, "rgb"))
    logits, _, masks = run_model(
        onnx.load(bare), {"x": pictures.transpose(0, 3, 1, 2) / 255}
    ).values()
    best = logits.reshape(3, -1).argmax(1) // 3
    made = np.einsum("nc,nchw->nhw", got["mask_coefficients"][:, 0], got["mask_prototypes"])
    np.testing.assert_allclose(made, masks[range(3), best], atol=0.03 if fp16 else 1e-4)
    assert got["mask_prototypes"].shape == (3, count, 8, 12)
    assert detector.read(path).masks.bias == -0.5 * (product == "sigmoid")
    assert ops(model)["Einsum"] == (count == 4)


@pytest.mark.slow
def test_it_can_be_lowered_and_rewritten(tmp_path):
    outputs = {"y": table("yolo", np.c_[POINTS.reshape(12, -1)[:, :5], POINTS[:, 0]])}
    model, _ = whole(tmp_path, {**outputs, "z": PROTOTYPES}, {"extras": "masks=z,keypoints=1x3"})
    lower(tmp_path / "m.onnx", tmp_path / "low.onnx")
    rewrite(tmp_path / "m.onnx", tmp_path / "half.onnx", fp16=True)
    wanted = found(model, 2)
    assert wanted["keypoints"][0].tolist() == [[41, 10, 0.75]]
    for name in ("low", "half"):
        for output, values in found(onnx.load(tmp_path / f"{name}.onnx"), 2).items():
            np.testing.assert_allclose(values, wanted[output], atol=2e-3)


@pytest.mark.slow
def test_a_wrong_gather_is_not_written(tmp_path, monkeypatch):
    right = following._gathered
    monkeypatch.setattr(
        following,
        "_gathered",
        lambda e, x, extra, rows: right(e, x, extra, e.op("Sub", rows, rows)),
    )
    with pytest.raises(ExportError, match=r"differs from the model.*depth"):
        whole(tmp_path, {**DETR, "depth": np.arange(4.0)})


@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        ({}, ""),
        ({"moved": 1.5}, "keypoints are 1.5 pixels"),
        ({"sure": 0.9}, "other confidences"),
        ({"crop": False}, "masks overlap"),
    ],
)
def test_the_check_against_the_framework_covers_them(tmp_path, monkeypatch, spoilt, message):
    def predict(check):
        """Its masks fill their boxes."""
        scale = np.divide(check.frame.shape[:2], check.config.size)[::-1]
        boxes = np.array([[18, 8, 30, 24], [0, 4, 18, 12]]) * np.tile(scale, 2)
        y, x = np.indices(check.frame.shape[:2])
        masks = [(x >= a) & (x < c) & (y >= b) & (y < d) for a, b, c, d in boxes]
        points = POINTS[[0, 2], :1] * [*scale, spoilt.get("sure", 1)] + [
            spoilt.get("moved", 0),
            0,
            0,
        ]
        return Prediction(None, (boxes, [0.881, 0.5], [1, 0]), masks, points)

    fields = {"mean": [0] * 3, "std": [1] * 3, "resize": "stretch"}
    fields["masks"] = {"crop": spoilt.get("crop", True)}
    source = Source("toy", fields, extras={"masks": "", "keypoints": (1, 3)}, predict=predict)
    monkeypatch.setattr(models, "of_file", lambda *_: source)
    outputs = {"y": table("yolo", np.c_[np.ones(12), POINTS[:, 0]]), "z": np.ones((1, 8, 12))}
    if message:
        with pytest.raises(ExportError, match=f"toy's own prediction.*{message}"):
            whole(tmp_path, outputs, stated={})
    else:
        assert whole(tmp_path, outputs, stated={})[1].masks.crop
