"""Class names as people type and save them."""

import pytest

from trt_deform import InputError
from trt_deform.formats import class_names

NAMES = ["car", "fire truck", "vélo"]


def saved(folder, text, name="classes.txt", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return str(folder / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "car\r\nfire truck \r\n\r\nvélo\r\n"),
        ("a.txt", "# of the second run\ncar\nfire truck\nvélo"),
        ("a.txt", "car, fire truck, vélo\n"),
        ("a.txt", '"car",\n"fire truck",\n"vélo"\n'),
        ("a.txt", "0 car\n1  fire truck\n2 vélo"),
        ("a.txt", "2: vélo\n0: car\n1: 'fire truck'"),
        ("a.txt", "0\tcar\n1\tfire truck\n2\tvélo"),
        ("a.txt", "car 0\nfire truck 1\nvélo 2"),
        ("a.txt", "{0: 'car', 1: 'fire truck', 2: 'vélo'}"),
        ("a.csv", 'id,name\n0,car\n1,"fire truck"\n2,vélo\n,\n'),
        ("a.csv", "Our set\nId,Red,Name\n0.0,9,car\n1.0,9,fire\xa0truck\n2.0,9,vélo"),
        ("a.csv", "class_name;class_id\nvélo;2\ncar;0\nfire truck;1"),
        ("data.yaml", "train: ../train\nnc: 3\nnames: ['car', 'fire truck', vélo]"),
        ("data.yaml", "names:\r\n  1: fire truck\r\n  0: car  # most\r\n  2: vélo\r\n"),
        ("data.yaml.txt", "path: .\nnames:\n- car\n- fire truck\n- vélo"),
        ("a.json", '[\n\t"car", "fire truck", "v\\u00e9lo"]'),
        ("config.json", '{"id2label": {"2": "vélo", "0": "car", "1": "fire truck"}}'),
        ("a.json", '{"vélo": 2, "car": 0, "fire truck": 1}'),
    ],
)
def test_files(tmp_path, name, text, encoding):
    assert class_names.read(saved(tmp_path, text, name, encoding)) == NAMES


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("car, fire truck,vélo,", NAMES),
        ("['car', 'fire truck', 'vélo']", NAMES),
        ("1:fire truck,0:car,2:vélo", NAMES),
        ('"nut, small",bolt/screw', ["nut, small", "bolt/screw"]),
        ("2,1,0", ["2", "1", "0"]),
        ("car", ["car"]),
    ],
)
def test_typed(text, names):
    assert class_names.read(text) == names


@pytest.mark.parametrize(
    "names",
    [
        ["2 wheeler", "car", "bus"],
        ["30 zone", "50 limit"],
        ["1 euro", "2 euro", "50 cent"],
        ["0 fingers", "1 finger", "2 fingers"],
        ["grade 0", "grade 1"],
        ["1.5 litre", "0.5 litre", "3-way"],
        ["1", "0", "10"],
    ],
)
def test_numbers_that_belong_to_the_names(tmp_path, names):
    assert class_names.read(saved(tmp_path, "\n".join(names))) == names
    numbered = "\n".join(f"{label} {name}" for label, name in enumerate(names))
    assert class_names.read(saved(tmp_path, numbered)) == names


def test_yaml_values_stay_text(tmp_path):
    path = saved(tmp_path, "names: [no, on, 01, 1.10, null, 12:30]", "data.yaml")
    assert class_names.read(path) == ["no", "on", "01", "1.10", "null", "12:30"]


@pytest.mark.parametrize("text", ["1. car\n2. bus", "2 bus\n1 car", "{1: car, 2: bus}"])
def test_the_model_settles_numbers_from_1(tmp_path, text):
    path = saved(tmp_path, text)
    assert class_names.read(path, 2) == ["car", "bus"]
    assert class_names.read(path, 3) == ["0", "car", "bus"]
    for count in (None, 4):
        with pytest.raises(InputError, match="not numbered from 0"):
            class_names.read(path, count)


def test_a_gap_moves_no_name(tmp_path):
    assert class_names.read(saved(tmp_path, "0 car\n2 bus")) == ["car", "1", "bus"]
    assert class_names.by_number({"2": "bus", 0: "car"}) == ["car", "1", "bus"]
    with pytest.raises(InputError, match="-1"):
        class_names.by_number({-1: "car"})


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "\n", "no name"),
        ("a.txt", "0 car\n1 bus\n1 van", "1 is both 'bus' and 'van'"),
        ("a.txt", "0 car\n1 bus\nvan", "'van' has no number"),
        ("a.txt", "1 cent\n20 euro", "may be a label, or part of the name"),
        ("a.txt", "Classes:\ncar\nbus", "heading"),
        ("a.txt", "0: car\n99999999999: bus", "not from 0 to"),
        ("a.csv", "0,car,red\n1,bus,blue", "other columns"),
        ("a.pbtxt", "item {\n id: 1\n name: 'car'\n}", "setting"),
        ("data.yaml", "nc: 3\nnames: [car, bus]", "nc: 3, and 2 names"),
        ("data.yaml", "nc: 3", "no list of `names`"),
        ("data.yaml", "names:\n  0: car\n  0: bus", "0 is both"),
        ("data.yaml", "names:\n  0: car\n  1:", "'' is not a name"),
        ("data.yaml", "names: [car", "not YAML"),
        ("a.json", '["car", null]', "where a name is expected"),
    ],
)
def test_refusals(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        class_names.read(saved(tmp_path, text, name))


def test_files_that_cannot_be_read(tmp_path):
    for given in ("data.yaml", "sets/classes", tmp_path / "names"):
        with pytest.raises(InputError, match="There is no file"):
            class_names.read(given)
    with pytest.raises(InputError, match="UTF-8"):
        class_names.read(saved(tmp_path, "vélo\ncar", encoding="cp1252"))
    with pytest.raises(InputError, match="'' is not a name"):
        class_names.read("car,,bus")
