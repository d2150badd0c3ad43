"""YOLO's and VOC's labels, laid out as tools export them, against the same labels as COCO's."""

from pathlib import Path

import numpy as np
import pytest

from trt_deform import InputError
from trt_deform.detection import labels

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("yaml")

MODEL = ("cat", "traffic light")
BOXES = {"a": [("traffic light", 12, 8, 36, 16)], "b é": [("cat", 48, 32, 36, 23)], "c": []}
#: The labels number their classes the other way round.
NAMES = "nc: 2\nnames: ['traffic light', 'cat']\n"
LIST = "traffic light\ncat\n"


def rows(
    folder, order=MODEL[::-1], prefix="", form=lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]
):
    def row(name, *bbox):
        numbers = np.reshape(form(*bbox), (-1, 2)) / (96, 64)
        return " ".join(map(str, [order.index(name), *numbers.ravel()])) + "\n"

    return {
        f"{folder}/{prefix}{stem}.txt": "".join(row(*box) for box in boxes)
        for stem, boxes in BOXES.items()
        if boxes
    }


def xml(folder, added=(1, 1, 0, 0), head="", name="{}.png", tail=""):
    def entry(kind, x, y, w, h):
        corners = zip(("xmin", "ymin", "xmax", "ymax"), np.add((x, y, x + w, y + h), added))
        box = "".join(f"<{tag}> {value} </{tag}>" for tag, value in corners)
        part = "<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part>"
        return f"<object>{part}<name>{kind}</name>{tail}<bndbox>{box}</bndbox></object>"

    return {
        f"{folder}/{stem}.xml": f'<?xml version="1.0"?>\n<annotation>{head}'
        f"<filename>{name.format(stem)}</filename>"
        "<size><width>96</width><height>64</height></size>"
        f"{''.join(entry(*box) for box in boxes)}</annotation>"
        for stem, boxes in BOXES.items()
        if boxes
    }


def photos(folder):
    return {f"{folder}/{stem}.png": None for stem in BOXES}


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (96, 64)).save(name)
        else:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(files, words):
        write(files)
        *folder, source = map(Path, words.split())
        return labels.read(source, folder[0] if folder else None, MODEL)

    return call


def boxes(labelled):
    return {
        path.stem: [(box.name, *np.round(box.bbox, 6)) for box in picture.boxes]
        for path, picture in zip(labelled.paths, labelled.dataset.pictures)
    }


def changed(files, change):
    return {name: text and change(text) for name, text in files.items()}


def other(split_images, split_labels):
    """Another split, whose images have the same names."""
    return {**photos(split_images), f"{split_labels}/a.txt": "0 0.5 0.5 0.1 0.1"}


ROBOFLOW = {
    "s/data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}",
    "s/README.roboflow.txt": "3 images were exported",
    **photos("s/valid/images"),
    **rows("s/valid/labels"),
    **other("s/train/images", "s/train/labels"),
}
ULTRALYTICS = {
    "s/own.yaml": f"path: D:\\sets\\pets\ntrain: images/train\nval: images/val\n{NAMES}",
    "s/labels/val.cache": "",
    **photos("s/images/val"),
    **rows("s/labels/val"),
    **other("s/images/train", "s/labels/train"),
}
CVAT = {
    "s/data.yaml": "names:\n  0: traffic light\n  1: cat\npath: .\ntrain: train.txt\n",
    "s/train.txt": "".join(f"data/images/train/{stem}.png\n" for stem in BOXES),
    **rows("s/labels/train"),
}
PLAIN = {**photos("i"), **rows("l"), "l/classes.txt": LIST}
VOC = {**photos("v/JPEGImages"), **xml("v/Annotations"), "v/SegmentationClass/a.png": None}
SETS = {
    "Roboflow": (ROBOFLOW, "s/data.yaml"),
    "Roboflow, by its folder": (ROBOFLOW, "s s/data.yaml"),
    "Roboflow, by both folders": (ROBOFLOW, "s/valid/images s/valid/labels"),
    "Roboflow, by its split": (ROBOFLOW, "s/valid s/valid"),
    "another split": (
        {
            **ROBOFLOW,
            "s/valid/labels/a.txt": "",
            **photos("s/test/images"),
            **rows("s/test/labels"),
        },
        "s/test/images s/data.yaml",
    ),
    "moved": (ULTRALYTICS, "s/own.yaml"),
    "one split of the images": (ULTRALYTICS, "s/images s/labels/val"),
    "copied images": ({**ULTRALYTICS, **photos("i")}, "i s/own.yaml"),
    "CVAT": ({**CVAT, **photos("s/images/train")}, "s/data.yaml"),
    "CVAT without images": ({**CVAT, **photos("val")}, "val s"),
    "CVAT's YOLO 1.1": (
        {
            "s/obj.names": LIST,
            "s/train.txt": "data/a.png",
            **rows("s/obj_train_data"),
            **photos("i"),
        },
        "i s",
    ),
    "Label Studio": (
        {"s/classes.txt": LIST, **rows("s/labels", prefix="cb0618f6-"), **photos("i")},
        "i s",
    ),
    "beside the images": ({**photos("i"), **rows("i"), "i/_darknet.labels": LIST}, "i i"),
    "no names": ({**photos("i"), **rows("l", MODEL)}, "i l"),
    "from macOS": ({**PLAIN, "l/._a.txt": b"\0\5\x16", "i/._a.png": b"\0\5\x16"}, "i l"),
    "a deleted image": ({**PLAIN, "l/c.txt": "", "l/gone.txt": "0 0.5 0.5 0.1 0.1"}, "i l"),
    "Windows": (
        changed(ROBOFLOW, lambda t: "\ufeff" + t.replace("\n", " \r\n\r\n")),
        "s/data.yaml",
    ),
    "pasted": (
        {**ROBOFLOW, "s/data.yaml": f"```yaml\nval:\xa0valid/images\n{NAMES}```"},
        "s/data.yaml",
    ),
    "UTF-16": (changed(PLAIN, lambda text: text.encode("utf-16")), "i l"),
    "decimal commas": (changed(PLAIN, lambda text: text.replace(".", ",")), "i l"),
    "tracks": ({**PLAIN, **changed(rows("l"), lambda text: text[:-1] + "\t7")}, "i l"),
    "polygons": ({**PLAIN, **rows("l", form=lambda x, y, w, h: [x, y, x + w, y, x, y + h])}, "i l"),
    "keypoints": ({**PLAIN, **changed(rows("l"), lambda t: t[:-1] + " .3 .3 2 0 0 0")}, "i l"),
    "VOC": (VOC, "v/JPEGImages v/Annotations"),
    "VOC, by its folder": (VOC, "v/JPEGImages v"),
    "VOC, renamed": ({**photos("i"), **xml("i", name="C:\\old\\c.png")}, "i i"),
    "VOC, edited": (changed(VOC, lambda text: "\ufeff\r\n" + text), "v/JPEGImages v"),
    "Roboflow's VOC": (
        {**photos("i"), **xml("i", 1, "<source><database>roboflow.com</database></source>")},
        "i i",
    ),
    "CVAT's VOC": (
        {**photos("i"), **xml("l", 0.0, "<source><annotation>Unknown</annotation></source>")},
        "i l",
    ),
    "Label Studio's VOC": (
        {**photos("i"), **xml("l", 0, "<owner><name>Label Studio</name></owner>")},
        "i l",
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_each_layout_gives_the_same_boxes(read, name):
    assert boxes(read(*SETS[name])) == BOXES


def test_a_list_chooses_among_vocs_images(read):
    found = read(
        {**VOC, "v/ImageSets/Main/cat_val.txt": "b é -1\n"},
        "v/JPEGImages v/ImageSets/Main/cat_val.txt",
    )
    assert boxes(found) == {"b é": BOXES["b é"]}


def test_an_edge_at_zero_shows_that_voc_corners_count_from_zero(read):
    found = read({**photos("i"), **xml("i", (-12, 0, -12, 0))}, "i i")
    assert boxes(found)["b é"] == [("cat", 36, 32, 36, 23)] and "from 0" in found.notes[0]


@pytest.mark.parametrize("added", [(1, 1, 0, 0), (1, 1, 1, 1)], ids=["later", "earlier"])
def test_a_box_at_the_border_shows_which_release_of_supervision_wrote_it(read, added):
    head = "<folder>VOC</folder><source><database>roboflow.ai</database></source>"
    found = read({**photos("i"), **xml("i", np.add(added, (12, 0, 12, 0)), head)}, "i i")
    assert boxes(found)["b é"] == [("cat", 60, 32, 36, 23)]
    assert boxes(found)["a"] == [("traffic light", 24, 8, 36, 16)]


@pytest.mark.parametrize(("flag", "crowd"), [("1", True), ("0", False), ("Unspecified", False)])
def test_a_difficult_object_is_neither_missed_nor_false(read, flag, crowd):
    found = read({**photos("i"), **xml("i", tail=f"<difficult>{flag}</difficult>")}, "i i")
    assert found.dataset.pictures[0].boxes[0].crowd is crowd


@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
def test_yolos_units_are_of_the_upright_image(read, ending):
    exif = Image.Exif()
    exif[0x0112] = 6
    write(PLAIN)
    Path("i/a.png").unlink()
    Image.new("RGB", (64, 96)).save(f"i/a.{ending}", exif=exif)
    assert boxes(read({}, "i l")) == BOXES


@pytest.mark.parametrize(
    ("config", "row", "mask", "keypoints"),
    [
        ("", ".25 .25 .5 .25 .5 .5", [[24, 16, 48, 16, 48, 32]], None),
        ("kpt_shape: [2, 3]", ".5 .5 .2 .2 .5 .5 1 0 0 0", None, [48, 32, 1, 0, 0, 0]),
        ("kpt_shape: [2, 2]", ".5 .5 .2 .2 .5 .5 -1 -1", None, [48, 32, 1, -96, -64, 0]),
        (None, ".5 .5 .2 .2 .5 .5 0 0", None, [48, 32, 1, 0, 0, 0]),
    ],
)
def test_what_follows_the_class(read, config, row, mask, keypoints):
    described = {} if config is None else {"data.yaml": NAMES + config}
    found = read({**photos("i"), "l/a.txt": f"0 {row}", **described}, "i l")
    (box,) = found.dataset.pictures[0].boxes
    assert (box.mask, box.keypoints) == (mask, keypoints)
    assert box.area == pytest.approx(192 if mask else 0.04 * 96 * 64)


@pytest.mark.parametrize(
    ("files", "words", "cause"),
    [
        ({**PLAIN, "l/a.txt": "\n0 30 16 36 16"}, "i l", "line 2 of l/a.txt are not from 0 to 1"),
        ({**PLAIN, "l/a.txt": "cat .5 .5 .1 .1"}, "i l", "Cannot read 'cat"),
        ({**PLAIN, "l/a.txt": "0 .5 nan .1 .1"}, "i l", "Cannot read '0"),
        ({**PLAIN, "l/a.txt": "2 .5 .5 .1 .1"}, "i l", r"is 2, and \S+classes.txt has 2 classes"),
        ({**PLAIN, "l/a.txt": "0 .5 .5 .1 .1 .5 .5 .5"}, "i l", "a polygon has pairs"),
        ({**PLAIN, "l/a.txt": "0 .5 .5 .6 .5 .6 .6"}, "i l", "may be polygons, or boxes with"),
        ({**PLAIN, "l/obj.names": "cat\ntraffic light"}, "i l", "may be those of any of"),
        ({**PLAIN, "i/a.jpg": None}, "i l", "could be any of i/a.jpg, i/a.png"),
        ({**PLAIN, "l/see.txt": "0 .5 .5 .1 .1"}, "i l", "no image: see.txt. .* file: c.png"),
        ({**PLAIN, **{f"i/{n}.png": "" for n in range(30)}}, "i l", "31 of the images"),
        ({**PLAIN, **xml("l")}, "i l", "both YOLO's and VOC's"),
        (PLAIN, "i i", "has no .txt file"),
        (PLAIN, "i l/a.txt", "not a set of labels"),
        (ULTRALYTICS, "s/images/train s/labels/val", "different splits"),
        (ULTRALYTICS, "s/images s/labels", "several splits"),
        (CVAT, "s/data.yaml", "not all there: train.txt"),
        ({**ROBOFLOW, "s/data.yaml": "val: x"}, "s/data.yaml", "no `names`"),
        ({**VOC, "v/Annotations/a.xml": "<annotation>"}, "v/JPEGImages v", "a.xml is not XML"),
        ({**VOC, "v/Annotations/a.xml": "<annotations/>"}, "v/JPEGImages v", "<annotations>"),
        (changed(VOC, lambda t: t.replace("ymax", "y")), "v/JPEGImages v", "no bndbox/ymax"),
    ],
)
def test_faults_are_named(read, files, words, cause):
    with pytest.raises(InputError, match=cause):
        read(files, words)
