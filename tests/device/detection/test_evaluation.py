"""`trt-deform eval`. The test detector's boxes are known, so its figures follow by hand."""

import json
from pathlib import Path

import numpy as np
import pytest

from trt_deform.cli import main
from trt_deform.detection import metric, pairing
from trt_deform.formats.coco import Box

from .test_labels import MODEL, NAMES, rows, write, xml

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("pycocotools")
pytest.importorskip("tqdm")

# Traffic lights: the best detection is right. Cats: the best is in an image with no cat, and the
# next overlaps its cat by 0.72, which passes 5 of the 10 IoU limits at a precision of 1/2.
EXPECTED = {"map": (1 + 0.25) / 2, "map50": (1 + 0.5) / 2, "map75": 0.5}


def labels():
    names = ("a.png", "b é.png", "c.png")
    return {
        "images": [
            {"id": n, "file_name": name, "height": 64, "width": 96} for n, name in enumerate(names)
        ],
        "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "traffic light"}],
        "annotations": [
            {"id": 1, "image_id": 0, "category_id": 1, "bbox": [12, 8, 36, 16], "area": 576},
            {"id": 2, "image_id": 1, "category_id": 0, "bbox": [48, 32, 36, 23], "area": 828},
        ],
    }


@pytest.fixture
def evaluate(fake_engine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for image, red in zip(labels()["images"], (255, 200, 0)):
        Image.new("RGB", (96, 64), (red, 0, 0)).save(f"images/{image['file_name']}")
    for name in ("detector", "small_detector"):
        fake_engine(name)

    def call(stored, *words, model="detector.engine", folder="images", status=0, encoding="utf-8"):
        if isinstance(stored, dict):
            Path("labels.json").write_text(json.dumps(stored, ensure_ascii=False), encoding)
            stored = "labels.json"
        assert main(["eval", model, folder, *filter(None, [stored]), *words]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in words else printed

    return call


def figures(report):
    return pytest.approx({key: report[key] for key in EXPECTED}, abs=1e-6)


@pytest.mark.parametrize("model", ["detector.engine", "small_detector.engine", "detector.onnx"])
def test_map(evaluate, model):
    if model.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    report = evaluate(labels(), "--json", model=model)
    assert figures(report) == EXPECTED
    assert (report["images"], report["map_large"], report["classes"]["cat"]["map"]) == (
        3,
        None,
        0.25,
    )


def test_the_table_and_the_bar(evaluate):
    printed = evaluate(labels())
    lines = [line.split() for line in printed.out.splitlines()]
    assert lines[1] == [
        "cat",
        "1",
        "25.0",
        "50.0",
        "0.0",
        "50.0",
        "-",
        "-",
        "50.0",
    ]  # no false cat is small
    assert lines[3][:4] == ["all", "2", "62.5", "75.0"]
    assert "3/3" in printed.err


def each(part, **changes):
    def edit(stored):
        for entry in stored[part]:
            for key, change in changes.items():
                entry[key] = change(entry.get(key))
                if entry[key] is None:
                    del entry[key]

    return edit


def polygons(stored):
    for entry in stored["annotations"]:
        x, y, width, height = entry.pop("bbox")
        entry["segmentation"] = [[x, y, x + width, y, x + width, y + height]]


def listed_again(stored, shift=0.0):
    """The first image with its box, and the second without."""
    stored["images"] += [{"id": 7, "file_name": "./a.png"}, {"id": 8, "file_name": "b é.png"}]
    again = {"image_id": 7, "category_id": 1, "bbox": [12.2 + shift, 8, 36, 16]}
    stored["annotations"].append(again)


VARIANTS = {
    "other ids": [
        each("categories", id=lambda n: 90 - n),
        each("annotations", category_id=lambda n: 90 - n),
    ],
    "ids as text": [each("images", id=str), each("annotations", category_id=float)],
    "box ids of 0": [each("annotations", id=lambda _: 0, iscrowd=lambda _: "0")],
    "bare boxes": [each("annotations", area=lambda _: None, id=lambda _: None)],
    "numbers as text": [each("annotations", bbox=lambda box: list(map(str, box)))],
    "drawn backwards": [each("annotations", bbox=lambda b: [b[0] + b[2], b[1], -b[2], b[3]])],
    "polygons": [polygons],
    "no sizes": [each("images", height=lambda _: None, width=lambda _: 0)],
    "Windows paths": [each("images", file_name=lambda name: f"C:\\data\\{name.upper()}")],
    "addresses": [each("images", file_name=lambda name: "/upload/" + name.replace(" ", "%20"))],
    "spellings": [each("categories", name=lambda name: name.title().replace(" ", "_"))],
    "empty parent": [lambda stored: stored["categories"].insert(0, {"id": 7, "name": "cat"})],
    "merged with itself": [lambda stored: [part.extend(list(part)) for part in stored.values()]],
    "merged with new ids": [listed_again],
    "two spellings": [
        lambda stored: stored["categories"].append({"id": 5, "name": "Traffic-Light"}),
        lambda stored: stored["annotations"].append({**stored["annotations"][0], "category_id": 5}),
    ],
    "reordered": [lambda stored: [part.reverse() for part in stored.values()]],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_tools_save_them(evaluate, variant):
    stored = labels()
    for edit in VARIANTS[variant]:
        edit(stored)
    assert figures(evaluate(stored, "--json", encoding="utf-8-sig")) == EXPECTED


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s["images"][2].update(file_name="gone.png"), "listed: 'gone.png'."),
        (lambda s: s["images"][2].update(file_name="old/a.png"), "Both a.png and old/a.png"),
        (lambda s: s["images"][2].update(id=0), "images[2], the id 0 is used twice"),
        (lambda s: s["images"][0].update(height=32), "was labelled at 32x96"),
        (lambda s: s["annotations"][1].update(image_id=9), "its image_id 9 is not listed"),
        (lambda s: s["annotations"][1].pop("bbox"), "annotations[1] has no 'bbox'"),
        (lambda s: s["annotations"][1].update(bbox=[1, 2]), "is not x, y, width and height"),
        (lambda s: listed_again(s, 3), "a.png is listed twice, with a traffic light at"),
        (each("annotations", bbox=lambda b: [v / 96 for v in b]), "are normalised"),
        (each("annotations", bbox=lambda b: [*b[:2], b[0] + b[2], b[1] + b[3]]), "be corners (x1"),
        (each("annotations", bbox=lambda b: [b[1], b[0], b[1] + b[3], b[0] + b[2]]), "rows first"),
        (
            each("annotations", bbox=lambda b: [b[0] + b[2] / 2, b[1] + b[3] / 2, *b[2:]]),
            "to be centres and sizes",
        ),
        (each("annotations", bbox=lambda b: np.divide(b, [0.96, 0.64] * 2).tolist()), "in percent"),
        (each("annotations", bbox=lambda _: [80, 50, 90, 60]), "2 of 2 reach out of their images"),
        (lambda s: s["annotations"].clear(), "have no box"),
        (each("categories", name=lambda name: name[:2]), "The boxes are of ca, tr"),
    ],
)
def test_faults_are_named(evaluate, edit, message):
    stored = labels()
    edit(stored)
    assert message in evaluate(stored, status=1).err


def test_an_unmatched_class_is_named_and_can_be_matched(evaluate, caplog):
    stored = labels()
    stored["categories"][0]["name"] = "kitten"
    report = evaluate(stored, "--json")
    assert (report["unmatched_classes"], report["map"]) == (["kitten"], 1)
    assert "no class named kitten" in caplog.text
    assert figures(evaluate(stored, "--json", "--classes", "kitten,traffic light")) == EXPECTED
    Path("names.txt").write_text("1. kitten\n2. traffic light\n", "utf-16")
    assert figures(evaluate(stored, "--json", "--classes", "names.txt")) == EXPECTED
    assert "has 3 names" in evaluate(stored, "--classes", "a,b,c", status=1).err


def test_eval_gives_what_it_gives_for_coco(evaluate):
    write({**rows("labels"), "data.yaml": f"val: images\n{NAMES}", **xml("voc")})
    expected = evaluate(labels(), "--json")
    for source in ("labels", "data.yaml", "voc"):
        report = evaluate(source, "--json")
        assert "no label file: c.png" in report.pop("notes")[-1]
        assert json.dumps(report, sort_keys=True) == json.dumps(expected, sort_keys=True)
    assert figures(evaluate(None, "--json", folder="data.yaml")) == EXPECTED
    assert "from 1, as in the challenge" in evaluate("voc").out


def test_numbers_that_the_model_contradicts_are_refused(evaluate):
    write(rows("labels", MODEL))
    assert figures(evaluate("labels", "--json")) == EXPECTED
    write(rows("labels"))
    assert "finds traffic light for cat" in evaluate("labels", status=1).err
    write(rows("labels", MODEL, form=lambda *bbox: bbox))
    assert "seem to have left, top and size" in evaluate("labels", status=1).err


def test_boxes_may_cross_the_border(evaluate):
    stored = labels()
    stored["annotations"][1]["bbox"] = [48, 32, 36, 40]
    assert evaluate(stored, "--json")["map50"] == EXPECTED["map50"]


def test_names_that_the_model_tells_apart_are_not_joined():
    joined = pairing.spellings(["a", "A", "B", "11"], ["A", "a", "b", "B-", "1-1"])
    assert joined == {"a": "a", "A": "A", "b": "b", "B": "b", "B-": "B-", "1-1": "1-1"}


def test_the_threshold_of_saved_detections(evaluate, capsys):
    first, second = Image.new("RGB", (96, 64), "red"), Image.new("RGB", (96, 64), (170, 0, 0))
    first.save("images/stack.tif", save_all=True, append_images=[second])
    assert main(["run", "detector.engine", "images", "-o", "found.json", "--threshold=0.55"]) == 0
    capsys.readouterr()
    stored = json.loads(Path("found.json").read_text())
    for version, least in [(2, 0.55), (1, 0.6)]:
        report = evaluate(stored, "--json")
        agreed = [report["agreement"][key] for key in ("threshold", "matched", "extra")]
        assert (agreed, report["images"]) == ([least, 4, 0], 5), version
        stored["info"] = {"description": "trt-deform detections", "version": 1}
    assert "below 0.55" in evaluate("found.json", "--threshold", "0.3", status=1).err
    assert evaluate("small_detector.engine", "--json")["images"] == 5
    stored["info"]["version"] = 3
    assert "reads versions 1 to 2" in evaluate(stored, status=1).err
    listed = labels()
    listed["images"][2]["file_name"] = "stack.tif"
    assert "has 2 pages" in evaluate(listed, status=1).err


def test_a_photograph_is_turned_as_it_was_labelled(evaluate):
    exif = Image.Exif()
    exif[0x0112] = 6
    for size in ((96, 64), (64, 96)):
        Image.new("RGB", size, "red").save("images/a.png", exif=exif)
        assert figures(evaluate(labels(), "--json")) == EXPECTED


def test_agreement(evaluate, capsys):
    pytest.importorskip("onnxruntime")
    for reference in ("small_detector.engine", None):
        report = evaluate(reference, "--json")
        assert (report["map"], report["agreement"]["matched"]) == (1, 4)
    assert main(["run", "detector.onnx", "images", "-o", "found.json"]) == 0
    capsys.readouterr()
    stored = json.loads(Path("found.json").read_text())
    first, second, third, _ = stored["annotations"]
    first["bbox"][2] *= 0.8
    second["score"] += 0.25
    third["bbox"][0] += 30
    report = evaluate(stored, "--json")
    assert report["map"] < 0.8
    assert report["agreement"] == pytest.approx(
        {
            "threshold": 0.3,
            "boxes": 4,
            "matched": 3,
            "extra": 1,
            "mean_iou": 2.8 / 3,
            "mean_score_change": 0.25 / 3,
            "max_score_change": 0.25,
        },
        abs=1e-5,
    )
    assert "finds 3 of them, and 1 others" in evaluate(stored).out
    assert "finds nothing" in evaluate("found.json", "--threshold", "0.95", status=1).err
    assert "nothing to measure" in evaluate(None, model="detector.onnx", status=1).err


def test_figures_are_those_of_cocos_own_summary():
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    random = np.random.default_rng(0)

    def box(bbox, name, **rest):
        return Box(name, tuple(bbox), bbox[2] * bbox[3], **rest)

    true = [
        [box(random.uniform(5, 130, 4), "ab"[n % 2], crowd=n == 5) for n in range(6)]
        for _ in range(8)
    ]
    found = [
        [
            box(b.bbox * random.uniform(0.9, 1.1, 4), b.name, score=random.random())
            for b in 2 * boxes
        ]
        for boxes in true
    ]

    def listed(side):
        rows = [(image, b) for image, boxes in enumerate(side) for b in boxes]
        return [
            dict(
                b._asdict(),
                id=n,
                image_id=i,
                category_id=ord(b.name),
                iscrowd=b.crowd,
                bbox=list(b.bbox),
            )
            for n, (i, b) in enumerate(rows, 1)
        ]

    truth = COCO()
    truth.dataset = {"info": {}, "annotations": listed(true)}
    truth.dataset.update(images=[{"id": n} for n in range(8)], categories=[{"id": 97}, {"id": 98}])
    truth.createIndex()
    theirs = COCOeval(truth, truth.loadRes(listed(found)), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    ours = list(metric.Scores(true, found, "ab").figures().values())
    assert ours == pytest.approx(theirs.stats[[0, 1, 2, 3, 4, 5, 8]], abs=1e-6)
    assert metric.Scores(true, [[]] * 8, "ab").figures()["map"] == 0
