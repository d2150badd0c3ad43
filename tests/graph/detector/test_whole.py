"""Whole detectors around networks that give fixed tables, against Pillow and plain loops."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

from trt_deform import ExportError, InputError, VerificationError, verify
from trt_deform.formats import detector, examples, frames
from trt_deform.operators import nodes
from trt_deform_export import lower, rewrite
from trt_deform_export.graph.passes import lower_decode
from trt_deform_export.graph.pipeline import run_model, runner

HEIGHT, WIDTH = 32, 48
#: It is twice as high as the network's input, and four times as wide.
FRAME = np.zeros((1, 64, 192, 3), np.uint8)
LOGITS = np.array([[-9, 2, -9], [0, -9, 1], [-9, -9, -9], [-9, -9, -9]])
BOXES = np.array([[0.5, 0.5, 0.25, 0.5], [0.125, 0.25, 0.5, 0.25], [0.5] * 4, [0.5] * 4])
FIRST, SECOND = [72, 16, 120, 48], [0, 8, 72, 24]
STATED = {"mean": 0, "std": 1, "resize": "stretch"}
DETR = {"logits": LOGITS, "pred_boxes": BOXES}


def network(folder, outputs, opset=13, shape=(1, 3, HEIGHT, WIDTH), notes=None):
    """Each output is its table plus nothing of the image."""
    nodes = [
        helper.make_node("Relu", ["image"], ["bright"]),
        helper.make_node("ReduceMax", ["bright"], ["most"], keepdims=0),
        helper.make_node("Mul", ["most", "tiny"], ["nothing"]),
    ]
    constants, infos = [numpy_helper.from_array(np.array(1e-20, "f4"), "tiny")], []
    for name, table in outputs.items():
        constants.append(numpy_helper.from_array(np.array([table], "f4"), f"{name}_table"))
        nodes.append(helper.make_node("Sub", [f"{name}_table", "less"], [name]))
        infos.append(helper.make_tensor_value_info(name, 1, [1, *np.shape(table)]))
    nodes.insert(3, helper.make_node("Floor", ["nothing"], ["less"]))
    image = helper.make_tensor_value_info("image", 1, shape)
    model = helper.make_model(
        helper.make_graph(nodes, "g", [image], infos, constants),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=8,
    )
    helper.set_model_props(model, notes or {})
    onnx.save(model, folder / "bare.onnx")
    return folder / "bare.onnx"


def whole(folder, outputs, settings=None, stated=STATED, **options):
    settings = {**stated, **(settings or {})} or True
    made = {name: options.pop(name) for name in ("opset", "shape", "notes") if name in options}
    rewrite(network(folder, outputs, **made), folder / "m.onnx", detector=settings, **options)
    return onnx.load(folder / "m.onnx"), detector.read(folder / "m.onnx")


def assert_finds(model, boxes, scores, labels):
    found, count = run_model(model, frames.packed(FRAME, "rgb")), len(labels)
    assert [found[name].dtype for name in detector.OUTPUTS] == ["f4", "f4", "i4", "i4"]
    assert found["count"].tolist() == [[count]] and found["labels"][0, :count].tolist() == labels
    np.testing.assert_allclose(found["boxes"][0, :count], boxes, atol=1e-3)
    np.testing.assert_allclose(found["scores"][0, :count], scores, atol=1e-3)
    assert not any(found[name][0, count:].any() for name in detector.OUTPUTS[:3])


def seen(model):
    """A function from a frame to the network's input."""
    name = next(n for n in model.graph.node if n.output[0] == "bright").input[0]
    run = runner(model, [name])
    return lambda frame: run(frames.packed([frame], "rgb"))[name][0].transpose(1, 2, 0)


@pytest.mark.parametrize("resize", detector.RESIZES)
def test_any_frame_is_resized_as_pillow_does(tmp_path, resize):
    steps = {"resize": resize, "network_order": "bgr", "scale": 1, "mean": [1, 2, 3], "std": 2}
    prepare = seen(whole(tmp_path, DETR, {**steps, "fill": 114})[0])
    for height, width in [(32, 48), (5, 7), (1, 1), (33, 96), (35, 96), (700, 13), (271, 480)]:
        frame = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
        gain, (rows, columns) = min(HEIGHT / height, WIDTH / width), (HEIGHT, WIDTH)
        if resize != "stretch":
            rows, columns = max(round(height * gain), 1), max(round(width * gain), 1)
        top, left = np.array([HEIGHT - rows, WIDTH - columns]) // 2 * (resize == "letterbox")
        wanted = np.full((HEIGHT, WIDTH, 3), 114.0)
        for channel in range(3):
            plane = Image.fromarray(frame[..., 2 - channel].astype("f4"))
            plane = plane.resize((columns, rows), Image.Resampling.BILINEAR)
            wanted[top : top + rows, left : left + columns, channel] = plane
        np.testing.assert_allclose(prepare(frame), (wanted - [1, 2, 3]) / 2, atol=0.01)


def test_without_antialiasing_it_is_opencvs(tmp_path):
    cv2 = pytest.importorskip("cv2")
    prepare = seen(whole(tmp_path, DETR, {"antialias": False, "scale": 1})[0])
    for size in [(9, 11), (271, 480)]:
        frame = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        wanted = cv2.resize(frame.astype("f4"), (WIDTH, HEIGHT))
        np.testing.assert_allclose(prepare(frame), wanted, atol=0.02)


def heat_maps():
    heat, size, shift = np.full((2, 8, 12), -20.0), np.ones((2, 8, 12)), np.zeros((2, 8, 12))
    heat[1, 3, 5], heat[1, 3, 6], heat[0, 1, 1] = 2, 1.5, 0
    size[:, 3, 5], size[:, 1, 1], shift[:, 3, 5], shift[:, 1, 1] = (3, 4), (6, 2), 1, (0.5, 1)
    return {"reg": shift, "wh": size, "hm": heat}


def rows(boxes, *columns):
    return np.vstack([np.column_stack([boxes, *columns]), np.zeros((9, 4 + len(columns)))])


PIXELS = BOXES[[0, 0, 1]] * [WIDTH, HEIGHT, WIDTH, HEIGHT]
CORNERS = np.hstack([PIXELS[:, :2] - PIXELS[:, 2:] / 2, PIXELS[:, :2] + PIXELS[:, 2:] / 2])
USUAL = [FIRST, SECOND], [0.881, 0.5], [1, 0]
HEADS = {
    "detr": (DETR, ([FIRST, SECOND, SECOND], [0.881, 0.731, 0.5], [1, 2, 0])),
    "detr-softmax": (
        {"a": BOXES, "b": [[-20, 5, 3], [3, -20, 3], [-9, -9, 9], [-9, -9, 9]]},
        USUAL,
    ),
    "detr-end2end": ({"y": rows(BOXES[:2], [0.881, 0.5], [1, 0])}, USUAL),
    "centernet": (heat_maps(), USUAL),
    "yolo": ({"y": rows(PIXELS, [0.1, 0, 0.5], [0.881, 0.8, 0]).T}, USUAL),
    "yolov5": ({"y": rows(PIXELS, [1, 0.9, 0.625], [0, 0, 0.8], [0.881, 0.9, 0])}, USUAL),
    "yolo-end2end": ({"y": rows(CORNERS[1:], [0.881, 0.5], [1, 0])}, USUAL),
}


@pytest.mark.parametrize("head", detector.HEADS)
def test_each_head_is_recognised_and_decoded(tmp_path, head):
    outputs, wanted = HEADS[head]
    settings = {"classes": "a, b"} if head in ("detr-softmax", "yolov5") else {}
    model, description = whole(tmp_path, outputs, settings, fp16=head != "yolo", opset=11)
    assert description.head == head
    assert [node.op_type for node in model.graph.node if "frame" in node.input] == [nodes.FRAME]
    assert_finds(model, *wanted)


def test_boxes_leave_a_letterbox(tmp_path):
    model, _ = whole(tmp_path, HEADS["yolo"][0], {"resize": "letterbox"}, target="jetpack4")
    assert model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT32
    assert_finds(model, [[72, 0, 120, 64], [0, 0, 72, 16]], [0.881, 0.5], [1, 0])


def test_nms_is_greedy_along_a_chain_and_within_a_class(tmp_path):
    chain = [[4 + at, 8, 8, 8] for at in range(40)]
    scores = 0.9 - np.arange(40) / 100
    table = rows([*chain, chain[0]], [*scores, 0], [0] * 40 + [0.3])
    model, _ = whole(tmp_path, {"y": table.T})
    boxes = [[4 * at, 8, 4 * at + 32, 24] for at in (*range(0, 40, 2), 0)]
    assert_finds(model, boxes, [*scores[::2], 0.3], [0] * (len(boxes) - 1) + [1])


def test_boxes_that_are_inside_out_suppress_nothing(tmp_path):
    table = rows([[8, 8, -4, 4], [30, 8, 2, 2]], [0.9, 0.8], [0, 0])
    boxes = [[40, 12, 24, 20], [116, 14, 124, 18]]
    assert_finds(whole(tmp_path, {"y": table.T}, {"head": "yolo"})[0], boxes, [0.9, 0.8], [0, 0])


def test_a_whole_detector_can_be_lowered_rewritten_and_verified(tmp_path):
    model, description = whole(tmp_path, DETR, shape=("n", 3, "h", "w"), shapes="1x3x32x48")
    lower(tmp_path / "m.onnx", tmp_path / "low.onnx")
    rewrite(tmp_path / "low.onnx", tmp_path / "again.onnx", fp16=True)
    assert detector.read(tmp_path / "again.onnx") == description
    assert_finds(onnx.load(tmp_path / "again.onnx"), *HEADS["detr"][1])
    found = run_model(model, examples.load(tmp_path / "again.onnx").cases[0].inputs)
    assert verify(tmp_path / "again.onnx", outputs=found).passed
    with pytest.raises(VerificationError, match="lacks row 0"):
        verify(tmp_path / "again.onnx", outputs={**found, "boxes": found["boxes"] * 0.9})
    with pytest.raises(InputError, match="already"):
        rewrite(tmp_path / "m.onnx", tmp_path / "twice.onnx", detector=True)


def test_without_its_examples_it_is_rewritten_on_a_frame_that_it_takes(tmp_path):
    whole(tmp_path, DETR)
    (tmp_path / "m.onnx.examples.npz").unlink()
    rewrite(tmp_path / "m.onnx", tmp_path / "again.onnx")
    cases = examples.load(tmp_path / "again.onnx").cases
    assert {case.outputs["count"].item() for case in cases} == {3}


def test_wrong_decoding_is_not_written(tmp_path, monkeypatch):
    right = lower_decode._corners
    monkeypatch.setattr(lower_decode, "_corners", lambda e, a, b: right(e, b, a))
    with pytest.raises(ExportError, match="differs from the model"):
        whole(tmp_path, DETR)
    assert not (tmp_path / "m.onnx").exists()


def test_settings_come_from_the_files_beside_it_and_from_its_metadata(tmp_path):
    (tmp_path / "config.json").write_text("// not a model's")
    notes = {"names": "{0: 'cat', 1: 'dog'}"}
    _, found = whole(tmp_path, HEADS["yolo"][0], stated={}, notes=notes)
    assert (found.classes, found.resize, found.fill) == (("cat", "dog"), "letterbox", 114)
    steps = {"image_mean": [0.5] * 3, "size": {"height": HEIGHT, "width": WIDTH}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(steps))
    (tmp_path / "config.json").write_text(
        '{"model_type": "detr", "id2label": {"1": "b", "0": "a"}}'
    )
    _, found = whole(tmp_path, DETR, {"std": 3}, stated={})
    assert (found.head, found.classes) == ("detr-softmax", ("a", "b"))
    assert (found.mean, found.std, found.resize) == ((0.5,) * 3, (3,) * 3, "stretch")


@pytest.mark.parametrize("missing", STATED)
def test_the_preprocessing_must_be_stated_and_a_head_implies_none(tmp_path, missing):
    stated = {name: value for name, value in STATED.items() if name != missing}
    with pytest.raises(InputError, match=f"prepared: {missing}"):
        whole(tmp_path, HEADS["yolo"][0], {"head": "yolo"}, stated)


def test_a_frame_may_fill_a_part_of_the_input_and_be_rounded_down(tmp_path):
    steps = {"resize": "letterbox-corner", "fit": (30, 40), "rounding": ("down", "nearest")}
    prepare = seen(whole(tmp_path, DETR, steps)[0])
    for size, wanted in (((39, 80), (19, 40)), ((60, 39), (30, 20))):
        inside = prepare(np.full((*size, 3), 255, np.uint8))[..., 0] > 0.99
        assert (inside[:, 0].sum(), inside[0].sum(), inside.sum()) == (*wanted, np.prod(wanted))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": "ssd"}, "head cannot be 'ssd'"),
        ({"head": "centernet"}, "not those of centernet.*logits 1x4x3"),
        ({"treshold": 0.5}, "no setting 'treshold'"),
        ({"packed": False}, "no setting 'packed'"),
        ({"classes": ["one"]}, "1 class names"),
        ({"classes": "lost.txt"}, "no file lost.txt"),
        ({"classes": {"a": 1}}, "(?i)class"),
        ({"outputs": ["boxes"]}, "no output 'boxes'"),
        ({"outputs": 3}, "outputs cannot be"),
        ({"frames": [np.zeros((4, 4, 3))]}, "uint8"),
        ({"frames": [np.zeros((99, 9, 3), "u1")], "max_frame": (64, 64)}, "99x9"),
        ({"preprocessor": 3}, "preprocessor"),
        ({"fit": (99, 9)}, "exceeds"),
    ],
)
def test_wrong_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        whole(tmp_path, DETR, settings)
    assert not (tmp_path / "m.onnx").exists()
