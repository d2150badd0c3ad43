"""`trt-deform run` on a whole detector, and the options that make one."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from trt_deform import Detections
from trt_deform.cli import commands, main
from trt_deform.detection.drawing import colour, draw

Image = pytest.importorskip("PIL.Image")


@pytest.fixture
def run(fake_engine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    Image.new("RGB", (96, 64), "red").save("in/a.png")
    Image.new("RGB", (48, 32), "blue").save("in/b.tif")

    def call(*words, model="small_detector", status=0):
        assert main(["run", str(fake_engine(model)), *words]) == status
        return capsys.readouterr()

    return call


def test_an_image_is_printed_and_drawn(run):
    lines = run("in/a.png", "-o", "out.png").out.splitlines()
    assert lines[:3] == [
        "in/a.png: 2 with a score of 0.3 or more",
        "  traffic light  0.900  (12.0, 8.0) to (48.0, 24.0)",
        "  cat            0.500  (48.0, 32.0) to (84.0, 64.0)",
    ]
    drawn = Image.open("out.png")
    assert [drawn.getpixel(at) for at in ((12, 20), (84, 50))] == [colour(1), colour(0)]
    assert drawn.getpixel((0, 50)) == drawn.getpixel((66, 50)) == (255, 0, 0)
    assert "3 with a score of 0.05" in run("in/a.png", "--threshold", "0.05").out


def test_boxes_beyond_the_frame_and_any_name_can_be_drawn():
    boxes = np.float32([[-9, -9, 1e9, 70], [60, 30, 50, 20], [np.nan] * 4])
    found = Detections(boxes, np.float32([0.9, 0.8, 0.7]), np.int32([0, 1, 2]), ("猫", "a\nb"))
    drawn = draw(np.zeros((64, 96, 3), np.uint8), found)
    assert [tuple(drawn[at]) for at in ((63, 95), (50, 0), (30, 55))] == [*map(colour, (0, 0, 1))]


def test_a_folder_gives_coco_json_and_names_what_it_skips(run, tmp_path):
    for name in ("notes.txt", "broken.jpg", "._a.png"):
        (tmp_path / "in" / name).write_text("no image")
    (tmp_path / "in/more").mkdir()
    for _ in ("new", "again"):
        errors = run("in", "-o", "out").err
    for name in ("notes.txt", "broken.jpg", "._a.png", "more"):
        assert f"Skipped in/{name}: " in errors
    names = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert names == ["a.png", "b.tif.png", "detections.json"]
    saved = json.loads((tmp_path / "out/detections.json").read_text())
    assert saved == json.loads(run("in", "--json").out)
    assert [image["file_name"] for image in saved["images"]] == ["in/a.png", "in/b.tif"]
    theirs = pytest.importorskip("pycocotools.coco").COCO("out/detections.json")
    first, second = theirs.loadRes(saved["annotations"]).imgToAnns[1]
    assert (first["bbox"], first["score"], second["score"]) == ([12, 8, 36, 16], 0.9, 0.5)
    assert theirs.cats[first["category_id"]]["name"] == "traffic light"


def test_a_video(run):
    cv2 = pytest.importorskip("cv2")
    writer = cv2.VideoWriter("v.avi", cv2.VideoWriter_fourcc(*"MJPG"), 12, (96, 64))
    for bgr in ((0, 0, 255), (255, 0, 0), (0, 0, 128)):
        writer.write(np.full((64, 96, 3), bgr, np.uint8))
    writer.release()
    saved = json.loads(run("v.avi", "-o", "out.mp4", "--json").out)
    assert [image["frame"] for image in saved["images"]] == [0, 1, 2]
    assert [box["image_id"] for box in saved["annotations"]] == [1, 1, 3]
    drawn = cv2.VideoCapture("out.mp4")
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (3, 12)
    green = drawn.read()[1][..., 1]
    assert green[:10, 20:60].mean() > 50 > green[45:55, 5:40].mean()  # the label, and bare red


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in -o in", "would overwrite an input"),
        ("in/a.png -o in/a.png", "would overwrite an input"),
        ("in -o out.png", "Give -o a folder"),
        ("in/a.png -o out.mp4", "cannot be drawn"),
        ("in -o labels.json", "would overwrite another JSON file"),
        ("in --json in/a.png", "would overwrite an image"),
        ("in --imagenet", "has its own steps"),
        ("in --threshold 50", "not a threshold"),
        ("labels.json", "Cannot read the image"),
        ("", "nothing to run on"),
    ],
)
def test_refusals(run, tmp_path, words, message):
    (tmp_path / "labels.json").write_text('{"images": [], "annotations": []}')
    assert message in run(*words.split(), status=1).err


def test_arrays_and_other_engines(run, tmp_path):
    np.save("frame.npy", np.full((32, 48, 3), (0, 0, 255), np.uint8))
    assert "2 with a score" in run("frame.npy").out
    run("in/a.png", "--bgr", "-o", "raw.npz")
    assert np.load("raw.npz")["scores"][0, 0] == pytest.approx(0.9)
    (tmp_path / "in/notes.txt").touch()
    printed = run("in", model="image")
    assert "y: 1x3x4x6 float32" in printed.out
    assert "Skipped in/notes.txt" in printed.err
    assert "for a detector's" in run("in", "--json", model="image", status=1).err


@pytest.mark.parametrize("command", ["export", "rewrite"])
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", None),
        ("--detector", True),
        ("--fill 0 --no-antialias", {"fill": 0, "antialias": False}),
        ("--detector --std 2 --bgr", {"std": (2, 2, 2), "network_order": "bgr"}),
        ("--scale 1/4 --max-frame 30x40", {"scale": 0.25, "max_frame": (30, 40)}),
    ],
)
def test_the_options_that_make_a_detector(monkeypatch, command, words, expected):
    calls = []

    def record(*_, **options):
        calls.append(options.get("detector"))

    side = SimpleNamespace(export_named=record, rewrite=record, check_destination=lambda _: None)
    monkeypatch.setattr(commands, "workstation", lambda *_: side)
    assert main([command, "model", *words.split()]) == 0
    assert calls == [expected]
