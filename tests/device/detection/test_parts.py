"""`eval` on masks and keypoints, against pycocotools used as its own demo uses it."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.device.models import MODELS
from trt_deform.cli import main

from .test_labels import Image, write

pytest.importorskip("tqdm")
rle = pytest.importorskip("pycocotools.mask")

SIZE = 64, 96
KEYS = ("map", "map50", "map75", "map_small", "map_medium", "map_large", "recall")


def encoded(polygon):
    made = rle.merge(rle.frPyObjects([polygon], *SIZE))
    return {**made, "counts": made["counts"].decode()}


def documents():
    """Labels, and detections near them, whose masks are run lengths as `run` saves them."""
    random = np.random.default_rng(0)
    true, found = [], []
    for number in range(1, 25):
        corner, sides = random.uniform(2, 12, 2), random.uniform(20, 50, 2)
        outline = corner + sides * [[0, 0], [1, 0.2], [0.8, 1], [0.1, 0.7]]
        points = np.column_stack([corner + sides * random.random((17, 2)), random.choice(3, 17)])
        points[:, 2] *= number != 5
        entry = {"id": number, "image_id": number % 4, "category_id": number % 3, "iscrowd": 0}
        (x, y), bbox = outline.T, [*corner, *sides]
        area = abs(np.sum((x - np.roll(x, 1)) * (y + np.roll(y, 1)))) / 2
        true.append(dict(entry, bbox=bbox, area=area, segmentation=[outline.ravel().tolist()]))
        true[-1].update(keypoints=points.ravel().tolist(), num_keypoints=int(sum(points[:, 2] > 0)))
        moved = [(x + random.normal(0, 2, x.shape)).ravel().tolist() for x in (outline, points)]
        found.append(dict(entry, bbox=bbox, score=random.random(), keypoints=moved[1]))
        found[-1]["segmentation"] = encoded(moved[0])
    shared = {
        "images": [{"id": n, "file_name": f"{n}.png", "height": 64, "width": 96} for n in range(4)],
        "categories": [{"id": n, "name": name} for n, name in enumerate("abc")],
    }
    info = {"description": "trt-deform detections", "version": 2, "threshold": 0}
    return {**shared, "info": {}, "annotations": true}, {
        **shared,
        "info": info,
        "annotations": found,
    }


@pytest.fixture
def measure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write({f"images/{n}.png": None for n in range(4)})

    def call(true, found, status=0):
        write({"found.json": json.dumps(found)})
        if isinstance(true, dict):
            write({"true.json": json.dumps(true)})
            true = "true.json"
        capsys.readouterr()
        assert main(["eval", "found.json", "images", true, "--json"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return call


def summary(found, kind, part):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO("true.json")
    keys = ("image_id", "category_id", "score", part)
    results = truth.loadRes([{key: entry[key] for key in keys} for entry in found["annotations"]])
    theirs = COCOeval(truth, results, kind)
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    return [None if value < 0 else pytest.approx(value, abs=1e-6) for value in theirs.stats]


def test_figures_are_those_of_cocos_own_summary(measure, capsys):
    true, found = documents()
    crowd = np.zeros(SIZE, bool)
    crowd[:40, :30] = True
    edges = np.flatnonzero(np.diff(crowd.T.ravel(), prepend=False, append=True))
    runs = {"size": SIZE, "counts": np.diff(edges, prepend=0).tolist()}
    true["annotations"][0].update(iscrowd=1, segmentation=runs)
    report = measure(true, found)
    masks, poses = summary(found, "segm", "segmentation"), summary(found, "keypoints", "keypoints")
    assert [report["masks"][key] for key in KEYS] == [*masks[:6], masks[8]]
    assert [report["keypoints"][key] for key in KEYS if key != "map_small"] == poses[:6]
    assert report["map"] == 1 and all(
        0.2 < report[part]["map"] < 0.9 for part in ("masks", "keypoints")
    )
    capsys.readouterr()
    main(["eval", "found.json", "images", "true.json"])
    totals = [
        line.split()[1] for line in capsys.readouterr().out.splitlines() if line[:4] == "all "
    ]
    assert totals == ["23", "23", "22"]


@pytest.mark.parametrize("part", ["masks", "keypoints"])
def test_yolos_rows_give_the_same(measure, part):
    true, found = documents()
    files = {"data.yaml": "names: [a, b, c]\n" + "kpt_shape: [17, 3]" * (part == "keypoints")}
    for entry in true["annotations"]:
        x, y, width, height = np.divide(entry["bbox"], (96, 64) * 2)
        if part == "masks":
            numbers = np.divide(entry["segmentation"][0], (96, 64) * 4)
        else:
            points = np.divide(entry["keypoints"], (96, 64, 1) * 17)
            numbers = [x + width / 2, y + height / 2, width, height, *points]
            del entry["area"]
        name = f"labels/{entry['image_id']}.txt"
        files[name] = files.get(name, "") + " ".join(
            map(str, [entry["category_id"], *numbers, "\n"])
        )
    write(files)
    report = measure("data.yaml", found)
    assert report[part] == measure(true, found)[part] and "are not measured" in report["notes"][-1]


def test_other_keypoints_have_the_sigmas_of_the_data_yaml(measure):
    found = documents()[1]
    entry = {"image_id": 0, "category_id": 0, "bbox": [24, 16, 48, 32], "score": 1}
    found["annotations"] = [{**entry, "keypoints": [48, 38, 1, 48, 38, 1]}]
    config = "names: [a]\nkpt_shape: [2, 2]\n"
    write({"labels/0.txt": "0 .5 .5 .5 .5 .5 .5 .5 .5", "data.yaml": config})
    report = measure("data.yaml", found)
    assert report["keypoints"]["map"] == 1 and "taken to be 1/2" in report["notes"][-1]
    # The OKS is exp(-36 / (2 × 1536 × 0.2²)) = 0.746, which passes 5 of the 10 limits.
    write({"data.yaml": config + "kpt_oks_sigmas: [0.1, 0.1]"})
    assert measure("data.yaml", found)["keypoints"]["map"] == 0.5
    report = measure(documents()[0], found)
    assert "keypoints" not in report and "has 2 to a box, and the truth 17" in report["notes"][-1]


def test_saved_detections_agree_with_themselves_alone(measure):
    found, wrong = documents()[1], documents()[1]
    for entry in found["annotations"]:
        entry["keypoints"][2::3] = [0.5] * 17
    found["annotations"][0].update(score=1, segmentation=encoded([-9, -9, -5, -9, -5, -5]))
    for entry in wrong["annotations"]:
        entry.update(segmentation=encoded([0, 0, 9, 0, 9, 9]), keypoints=entry["keypoints"][::-1])
    for own, expected in ((found, 1), (wrong, 0)):
        report = measure(found, own)
        assert (report["masks"]["map"], report["keypoints"]["map"]) == (expected, expected)


def test_a_box_with_no_mask_is_neither_missed_nor_makes_one_false(measure):
    true, found = documents()
    for theirs, ours in zip(true["annotations"], found["annotations"]):
        ours["segmentation"] = encoded(theirs["segmentation"][0])
    true["annotations"][0]["segmentation"] = []
    true["annotations"][1]["segmentation"] = [[5, 5, 9, 9]]
    assert measure(true, found)["masks"]["map"] == 1


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("segmentation", {"size": [64, 96], "counts": [5, 9]}, "do not add up"),
        ("segmentation", {"size": [64, 96], "counts": "59"}, "do not add up"),
        ("segmentation", {"size": [64, 96], "counts": "5~é"}, "are not COCO's"),
        ("segmentation", {"size": [96, 64], "counts": [6144]}, "is for 96x64 pixels"),
        ("segmentation", {"counts": [6144]}, "there is no 'size'"),
        ("segmentation", [[0, 0, 1e12, 0, 5, 5]], "within the image"),
        ("segmentation", [[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]], "units of the image"),
        ("segmentation", "mask.png", "neither polygons"),
        ("keypoints", [1, 2], "for each point"),
    ],
)
def test_faults_are_named(measure, part, value, cause):
    true, found = documents()
    true["annotations"][0][part] = value
    assert cause in measure(true, found, 1)


def test_saved_detections_must_cover_the_labelled_images(measure):
    true, found = documents()
    assert "holds annotations" in measure(true, true, 1)
    found["images"] = [
        {**image, "file_name": "x" + image["file_name"]} for image in found["images"]
    ]
    assert f"no entry for {Path('images/0.png')}" in measure(true, found, 1)


@pytest.fixture(params=["onnx", pytest.param("engine", marks=pytest.mark.gpu)])
def engine(request, tmp_path):
    if request.param == "engine":
        return str(request.getfixturevalue("real_engine")("with_masks"))
    pytest.importorskip("onnxruntime")
    return str(MODELS["with_masks"].write(tmp_path / "m.onnx"))


def test_a_model_gives_what_its_saved_detections_give(engine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for seed in range(3):
        quarters = np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype=np.uint8)
        Image.fromarray(quarters.repeat(32, 0).repeat(48, 1)).save(f"images/{seed}.png")
    assert main(["run", engine, "images", "-o", "found.json", "--threshold", "0"]) == 0

    def report(model, truth):
        capsys.readouterr()
        assert main(["eval", model, "images", truth, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    agreed = report(engine, "found.json")
    assert [part["map"] for part in (agreed, agreed["masks"], agreed["keypoints"])] == [1, 1, 1]
    true = {**json.loads(Path("found.json").read_text()), "info": {}}
    for entry in true["annotations"][::2]:
        entry["segmentation"] = encoded([0, 0, 9, 0, 9, 9])
        entry["keypoints"] = [900, 900, 1] * 2
    write({"true.json": json.dumps(true)})
    live, saved = (report(model, "true.json") for model in (engine, "found.json"))
    assert live == saved and live["map"] == 1
    assert all(0.1 < live[part]["map"] < 0.7 for part in ("masks", "keypoints"))
    for entry in true["annotations"]:
        del entry["segmentation"], entry["keypoints"]
    write({"true.json": json.dumps(true)})
    plain = report(engine, "true.json")
    assert plain["classes"] == live["classes"] and "masks" not in plain and len(plain["notes"]) == 2
