"""A model's class names, typed on a command line or in a list, a data.yaml or a JSON file."""

from __future__ import annotations

import csv
import json
import os
import re
from pathlib import Path
from typing import Any, Iterable, List, Mapping, Sequence, Tuple

from trt_deform.errors import InputError, SetupError
from trt_deform.files import PathLike

MAX_BYTES = 16 << 20
MAX_LABEL = 1 << 20

#: Each list is one way to read the names: the name of label 0, of label 1, and so on.
Readings = List[List[str]]
_Numbered = Sequence[Tuple[int, str]]

_FORMS = "Give the names in the labels' order: as a,b,c, one on each line, or in a data.yaml."
_FILE_NAME = r"[^,]*[/\\][^,]*|.*\.(txt|names|labels|ya?ml|json|csv|tsv|pbtxt)"
_YAML = r"""(?m)\A\s*[\[{]|^\s*["']?names["']?\s*:\s*[\[{]|^(names\s*:\s*\n\s+\S|nc\s*:|- |---)"""
_KEYS = ("names", "id2label", "classes", "class_names", "labels", "categories", "label2id")
_HEADING = r"(?i)(\b|_)(class(es)?|names?|labels?|categor(y|ies)|id|index)(\b|_)"
#: A spreadsheet's titles for the label's column, and for the name's.
_COLUMNS = (
    ("classid", "labelid", "id", "index"),
    ("classname", "labelname", "name", "class", "label", "category"),
)
_MARK = r"\s*[:=,;\t]\s*|\s+[-–]\s+"
_NUMBER_FIRST = rf'"?(?P<number>\d+)"?(?:(?P<mark>{_MARK}|[.)](?!\d)\s*)|\s+)(?P<name>.+)'
_NUMBER_LAST = rf'(?P<name>.+?)(?:(?P<mark>{_MARK})|\s+)"?(?P<number>\d+)"?'


def read(given: PathLike, count: int | None = None) -> list[str]:
    """The name of each label, from `a,b,c` or from the file of that name.

    `count` is the model's number of labels, if it is known. It only settles what numbers that
    start at 1 mean: the caller checks the length of the result.
    """
    found = readings(given)
    if len(found) == 1:
        return found[0]
    if fitting := [names for names in found if len(names) == count]:
        return fitting[0]
    as_places, as_labels = found
    cause = f"The classes in {os.fspath(given)} are not numbered from 0"
    if count:
        cause += f", and fit a model of {len(as_places)} or {len(as_labels)} labels, not of {count}"
    raise InputError(
        f"{cause}: {as_places[0]!r} may be label 0, or the label of its number.",
        "Number them as the model does, from 0. If label 0 is not used, add `0: background`.",
    )


def readings(given: PathLike) -> Readings:
    """One reading; or two of different lengths, where numbers may be places in a list or labels."""
    text = os.fspath(given)
    is_file = (
        not isinstance(given, str)
        or os.path.isfile(text)
        or re.fullmatch(_FILE_NAME, text, re.IGNORECASE)
    )
    try:
        found = _of_file(Path(text)) if is_file else _of_typed(text)
        found = [[re.sub(r"[\xa0\u202f]", " ", name) for name in names] for names in found]
        if not found[0]:
            raise ValueError("there is no name")
        for name in found[0]:
            if not name or re.search(r"[\0-\x1f]", name):
                raise ValueError(f"{name!r} is not a name")
    except FileNotFoundError as error:
        raise InputError(f"There is no file {text}.", _FORMS) from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{text} is not text in UTF-8 or UTF-16: {error}.", "Save it as UTF-8."
        ) from error
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        why = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot take class names from {text}: {why}.", _FORMS) from error
    return found


def by_number(names: Mapping[Any, object]) -> list[str]:
    """From a mapping of labels to names. A label that is left out is called by its number."""
    try:
        return _as_labels([(int(label), str(name)) for label, name in names.items()])
    except (ValueError, TypeError) as error:
        raise InputError(
            f"Cannot use the class names: {error}.", "Give one name for each label, from 0."
        ) from error


def _as_labels(numbered: _Numbered) -> list[str]:
    names = _unique(numbered)
    for label in names:
        if not 0 <= label <= MAX_LABEL:
            raise ValueError(f"the label {label} is not from 0 to {MAX_LABEL:,}")
    return [names.get(label, str(label)) for label in range(max(names, default=-1) + 1)]


def _of_numbered(numbered: _Numbered) -> Readings:
    as_labels = _as_labels(numbered)
    if not numbered or min(numbered)[0] == 0:
        return [as_labels]
    return [[name for _, name in sorted(numbered)], as_labels]


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"{key} is both {found[key]!r} and {value!r}")
    return found


def _of_typed(text: str) -> Readings:
    if text.lstrip().startswith(("[", "{")):
        return _of_document(parse_yaml(text))
    return _of_lines(_cells(text.strip(), ","))


def _of_file(path: Path) -> Readings:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is longer than the limit of {MAX_BYTES:,} bytes")
    lines = data.decode(json.detect_encoding(data)).splitlines()
    text = "\n".join(line for line in lines if not line.startswith("```"))
    if path.suffix.lower() == ".json":
        return _of_document(json.loads(text, object_pairs_hook=_unique))
    if path.suffix.lower() in (".yaml", ".yml") or re.search(_YAML, text):
        return _of_document(parse_yaml(text))
    lines = [line.strip().strip(",;\t ") for line in text.split("\n")]
    lines = [line for line in lines if line and not re.match(r"#(\s|#|\w+\s)", line)]
    if len(lines) == 1 and not re.fullmatch(r"[01]\s*[,;\t]\s*[^\d,;\t][^,;\t]*", lines[0]):
        return _of_lines(_cells(lines[0], max(",;\t", key=lines[0].count)))
    return _of_table(lines) or _of_lines(lines)


def _of_table(lines: Sequence[str]) -> Readings:
    """From the columns that a header calls the label and the name; none without such a header."""
    for at, line in enumerate(lines):
        delimiter = max(",;\t", key=line.count)
        titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in _cells(line, delimiter)]
        labels, names = ([titles.index(t) for t in known if t in titles] for known in _COLUMNS)
        if not labels or not names:
            continue
        numbered = []
        for row in lines[at + 1 :]:
            cells = _cells(row, delimiter) + [""] * len(titles)
            if not (label := re.fullmatch(r"(\d+)(\.0)?", cells[labels[0]])):
                raise ValueError(f"{row!r} has no number in the column {titles[labels[0]]!r}")
            numbered.append((int(label[1]), cells[names[0]]))
        return _of_numbered(numbered)
    return []


def _cells(line: str, delimiter: str) -> list[str]:
    rows = csv.reader([line.rstrip(delimiter)], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(rows)]


def _unquoted(text: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1""", text)
    return quoted[2].replace(quoted[1] * 2, quoted[1]).strip() if quoted else text


def _of_lines(lines: Sequence[str]) -> Readings:
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        rows = [re.fullmatch(pattern, line) for line in lines]
        headed = len(lines) > 1 and not rows[0] and bool(re.search(_HEADING, lines[0]))
        matched = [row for row in rows if row]
        if 2 * len(matched) <= len(rows) - headed or not _are_labels(matched):
            continue
        if stray := [line for line, row in zip(lines[headed:], rows[headed:]) if not row]:
            raise ValueError(f"{stray[0]!r} has no number, and the other names have one")
        return _of_numbered([(int(row["number"]), _name_in(row)) for row in matched])
    for line in lines:
        if re.search(r"[{}]$|:$|\s=\s", line):
            raise ValueError(f"{line!r} is a heading or a setting, not a name")
    return [list(map(_unquoted, lines))]


def _are_labels(rows: Sequence[re.Match[str]]) -> bool:
    """Whether the numbers are labels, and not part of names such as `30 zone` or `grade 1`."""
    if all(row["mark"] for row in rows):
        return True
    numbers = sorted(int(row["number"]) for row in rows)
    told_apart_by_number = 4 * len({row["name"] for row in rows}) <= 3 * len(rows)
    if told_apart_by_number or numbers[0] > 1:
        return False
    if rows[0].start("number"):
        return len(rows) > 1 and numbers == list(range(len(rows)))
    if numbers[-1] > 2 * len(rows):
        raise ValueError(
            f"the number in {rows[-1][0]!r} may be a label, or part of the name; "
            "write each line as `label: name`"
        )
    return True


def _name_in(row: re.Match[str]) -> str:
    mark = (row["mark"] or "").strip(" ")
    cells = _cells(row["name"], mark) if mark in (",", ";", "\t") else [_unquoted(row["name"])]
    if len(cells) != 1:
        raise ValueError(f"{row[0]!r} has other columns than a number and a name")
    return cells[0]


def parse_yaml(text: str) -> object:
    """Every value stays text: `no` and `01` are names here."""
    try:
        import yaml
    except ImportError as error:
        raise SetupError("Class names in YAML need PyYAML.", "Run `pip install pyyaml`.") from error

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            return _unique(self.construct_pairs(node, deep))

    try:
        # Copied from a web page, it may have a fence around it and spaces that do not break.
        return yaml.load(re.sub(r"(?m)^```.*|\xa0", " ", text), Loader)
    except (yaml.YAMLError, TypeError) as error:
        raise ValueError(f"it is not YAML: {' '.join(str(error).split())}") from error


def _of_document(document: object) -> Readings:
    if not isinstance(document, dict):
        return _of_value(document)
    key = next((key for key in _KEYS if isinstance(document.get(key), (list, dict))), None)
    if key is None and document.keys() & {"nc", "names", "train"} and not _is_labels(document):
        raise ValueError("it has no list of `names`")
    found = _of_value(document[key] if key else document)
    if key and (stated := document.get("nc")) not in (None, ""):
        lengths = [str(len(names)) for names in found]
        if str(stated) not in lengths:
            raise ValueError(f"it has nc: {stated}, and {lengths[0]} names")
        return [found[lengths.index(str(stated))]]
    return found


def _is_labels(mapping: Mapping[object, object]) -> bool:
    """Whether it gives each name its label."""
    return "nc" not in mapping and all(str(value).isdecimal() for value in mapping.values())


def _of_value(value: object) -> Readings:
    if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
        if not all({"id", "name"} <= entry.keys() for entry in value):
            raise ValueError("not every entry has an `id` and a `name`")
        pairs = [(entry["id"], entry["name"]) for entry in value]
    elif isinstance(value, list):
        return [list(map(_scalar, value))]
    elif isinstance(value, dict) and all(key.isdecimal() for key in value):
        pairs = list(value.items())
    elif isinstance(value, dict) and _is_labels(value):
        pairs = [(label, name) for name, label in value.items()]
    else:
        raise ValueError("it has no list of `names`, and no `id2label`")
    return _of_numbered([(int(_scalar(label)), _scalar(name)) for label, name in pairs])


def _scalar(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, float)):
        raise ValueError(f"a {type(value).__name__} stands where a name is expected")
    return str(value).strip()
