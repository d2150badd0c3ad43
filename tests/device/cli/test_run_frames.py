"""`trt-deform run` on a whole detector, and the options that make one."""

import json
import resource
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.device import clips
from trt_deform import Detections
from trt_deform.cli import commands, main
from trt_deform.detection.drawing import colour, draw

Image = pytest.importorskip("PIL.Image")
Iterator = pytest.importorskip("PIL.ImageSequence").Iterator
AppendingTiffWriter = pytest.importorskip("PIL.TiffImagePlugin").AppendingTiffWriter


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


def test_a_video_of_any_name_is_drawn_at_its_times(run):
    colours = [
        np.full((64, 96, 3), rgb, np.uint8) for rgb in ((255, 0, 0), (0, 0, 255), (128, 0, 0))
    ]
    clips.write("clip", colours, [0, 0.04, 2], "matroska")
    for _ in ("new", "again"):
        printed = run("clip", "-o", "out.mp4", "--json")
    saved = json.loads(printed.out)
    assert [(i["frame"], i["time"]) for i in saved["images"]] == [(0, 0), (1, 0.04), (2, 2)]
    assert ([box["image_id"] for box in saved["annotations"]], printed.err) == ([1, 1, 3], "")
    drawn, times = clips.read("out.mp4")
    assert times == pytest.approx([0, 0.04, 2])
    green = drawn[0][..., 1]
    assert green[:10, 20:60].mean() > 50 > green[45:55, 5:40].mean()  # the label, and bare red


def test_damage_is_passed_and_a_cut_is_a_failure_that_keeps_the_results(run):
    path = clips.write("v.mp4", clips.moving(30), options={"movflags": "faststart"})
    whole, places = path.read_bytes(), clips.places(path)
    clips.spoil(path, 6)
    printed = run("v.mp4", "--json")
    marks = {image["frame"]: "damaged" in image for image in json.loads(printed.out)["images"]}
    assert marks == {n: n in (7, 8, 9) for n in range(30) if n != 6}
    assert "v.mp4 is damaged" in printed.err
    path.write_bytes(whole[: places[20][0]])
    assert "cut short after frame 19" in run("v.mp4", "in/a.png", "-o", "out", status=1).err
    assert len(json.loads(Path("out/detections.json").read_text())["images"]) == 21


def test_without_pyav_images_still_run(run, monkeypatch):
    Path("in/notes.txt").write_text("no image")
    monkeypatch.setitem(sys.modules, "av", None)
    assert "Skipped in/notes.txt: it is not an image" in run("in").err
    Path("in/v.mp4").write_bytes(b"a video")
    assert "[video]" in run("in", status=1).err


@pytest.mark.parametrize("name", ["s.tif", "s.gif"])
def test_every_page_is_run(run, name):
    first, *others = (Image.new("RGB", (96, 64), (red, 0, 0)) for red in (255, 0, 204))
    first.save(name, save_all=True, append_images=others, duration=[20, 500, 40])
    for _ in ("new", "again"):
        saved = json.loads(run(name, "-o", "out", "--json").out)
    assert [image["frame"] for image in saved["images"]] == [0, 1, 2]
    assert [box["score"] for box in saved["annotations"]] == [0.9, 0.5, 0.72, 0.4]
    with Image.open(f"out/{name}") as drawn:
        pages = [(p.convert("RGB").getpixel((0, 50)), dict(p.info)) for p in Iterator(drawn)]
    assert [rgb for rgb, _ in pages] == [(255, 0, 0), (0, 0, 0), (204, 0, 0)]
    assert name == "s.tif" or [info["duration"] for _, info in pages] == [20, 500, 40]
    assert "cannot be drawn in one.jpg" in run(name, "-o", "one.jpg", status=1).err
    run(name, "-o", "arrays", "--mean", "0", model="image")
    firsts = [np.load(f"arrays/{name}.{page}.npz")["y"][0, 0, 0, 0] for page in range(3)]
    assert firsts == pytest.approx([-1, 0, -0.8])


def test_pillow_says_what_is_an_image_and_what_is_a_page(run):
    red, small = Image.new("RGB", (96, 64), "red"), Image.new("RGB", (24, 16))
    for name, form in [("c.jfif", "JPEG"), ("d", "PNG"), ("e.tga", "TGA"), ("f.mp4", "JPEG")]:
        red.save(f"in/{name}", form)
    with AppendingTiffWriter("in/h.tif", True) as file:
        for page, subfile in [(red, 0), (small, 1)]:
            page.save(file, "TIFF", tiffinfo={254: subfile})
            file.newFrame()
    found = json.loads(run("in", "--json").out)["images"]
    assert [Path(image["file_name"]).stem for image in found] == list("abcdefh")
    assert run("in", "--imagenet", model="image").out.count("y: ") == 7


def test_a_photographs_preview_is_no_page(run):
    pytest.importorskip("PIL", "9.3", "no earlier Pillow writes MPO")
    red, small = Image.new("RGB", (96, 64), "red"), Image.new("RGB", (24, 16))
    red.save("in/g.jpg", "MPO", save_all=True, append_images=[small])
    found = json.loads(run("in", "--json").out)["images"]
    assert [Path(image["file_name"]).stem for image in found] == list("abg")
    assert run("in", "--imagenet", model="image").out.count("y: ") == 3


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.bmp", "x.gif", "x.ppm", "x.tif", "x.webp"])
def test_only_its_own_pictures_are_replaced(run, name):
    for _ in ("new", "again"):
        run("in/a.png", "-o", name)
    with Image.open(name) as drawn:
        assert drawn.convert("RGB").getpixel((0, 50))[0] > 240
        drawn.rotate(180).save(name)  # now it is the user's work
    edited = Path(name).read_bytes()
    assert "did not draw" in run("in/a.png", "-o", name, status=1).err
    assert Path(name).read_bytes() == edited


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("b.tif.png", b"a photograph that is damaged"),
        ("v.mp4", None),
        ("detections.json", b'{"images": [], "annotations": [],}'),
        ("detections.json", b'{"image": 1}\n{"image": 2}\n'),
    ],
)
def test_nothing_else_in_the_output_folder_is_replaced(run, name, data):
    video = clips.write("in/v.mp4", clips.moving(2))
    Path("out").mkdir()
    Path("out", name).write_bytes(data or video.read_bytes())
    assert "would overwrite" in run("in", "-o", "out", status=1).err
    assert {p.name: p.read_bytes() for p in Path("out").iterdir()} == {
        name: data or video.read_bytes()
    }


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.tif", "x.json", "x.avi", "x.mp4", "x.mkv"])
def test_a_failed_write_keeps_the_old_file(run, fake_engine, capsys, name):
    Image.fromarray(clips.moving(1)[0]).save("noise.png")
    is_video = name[-3:] in ("avi", "mp4", "mkv")
    source = str(clips.write("v.mp4", clips.moving(20))) if is_video else "noise.png"
    run(source, "-o", name)
    words = ["run", str(fake_engine("small_detector")), source, "-o", name]
    good, files = Path(name).read_bytes(), sorted(Path().iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (len(good) // 2, len(good) * 19 // 20):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            status = main(words)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (status, Path(name).read_bytes(), sorted(Path().iterdir())) == (1, good, files)
        assert f"Cannot write {name}" in capsys.readouterr().err


def test_an_input_that_is_named_as_the_output_is_kept(run):
    for name in "ab":
        np.savez(f"{name}.npz", frame=np.zeros((1, 32, 48, 3), np.uint8))
    assert "are an input" in run("-o", "a.npz", "b.npz", status=1).err
    for _ in ("new", "again"):
        run("-o", "c.npz", "b.npz")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in -o in", "would overwrite an input"),
        ("in/a.png -o in/a.png", "would overwrite an input"),
        ("in -o out.png", "Give -o a folder"),
        ("in/a.png -o out.mp4", "cannot be drawn"),
        ("in -o labels.json", "would overwrite another JSON file"),
        ("in --json in/a.png", "would overwrite an image"),
        ("in --imagenet", "does its own preprocessing"),
        ("in --threshold 50", "not a threshold"),
        ("labels.json", "Cannot read labels.json as an image or a video"),
        ("in/a.png -o x.png --json x.png", "cannot hold both"),
        ("in/a.png -o in/b.tif", "did not draw"),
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
    printed = run("in", "--imagenet", model="image")
    assert "y: 1x3x4x6 float32" in printed.out
    assert "Skipped in/notes.txt" in printed.err
    assert "for a detector's" in run("in", "--json", model="image", status=1).err


@pytest.mark.parametrize("command", ["export", "rewrite"])
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", False),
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
