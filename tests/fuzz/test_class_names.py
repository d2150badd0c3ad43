"""Class names, typed or in a file of any of their forms."""

import csv
import io
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from trt_deform.formats import class_names

from .damage import damaged, misedited, mistyped
from .harness import examples, read_or_refused, written

NAMES = ["cat", "dog", "sea lion"]
TYPED = ["cat,dog,sea lion", "0:cat, 1:dog, 2:sea lion", "[cat, dog, 'sea lion']"]
FILES = [
    (".txt", "cat\ndog\nsea lion\n"),
    (".txt", "0 cat\n1 dog\n2 sea lion\n"),
    (".txt", "cat = 0\ndog = 1\nsea lion = 2\n"),
    (".csv", 'id,name,colour\n0,cat,red\n1,dog,blue\n2,"sea lion",green\n'),
    (".yaml", "nc: 3\nnames:\n  0: cat\n  1: dog\n  2: sea lion\n"),
    (".json", json.dumps({"names": NAMES})),
]
DOCUMENTS = [
    {"nc": 3, "names": NAMES},
    {"id2label": dict(zip("012", NAMES))},
    {"label2id": dict(zip(NAMES, range(3)))},
    {"categories": [{"id": label, "name": name} for label, name in enumerate(NAMES)]},
]
SLIPS = [*",;:\t\n\r\"'[]{}#-=*&!?0²٣\0", "9" * 30, "9" * 5000, "- ", "names:", ": "]


def read(source):
    names = read_or_refused(class_names.read, source)
    assert names is None or (names and all(name and isinstance(name, str) for name in names))
    return names


def test_the_undamaged_forms_are_read(tmp_path):
    files = [*FILES, *((".json", json.dumps(document)) for document in DOCUMENTS)]
    for suffix, text in files:
        assert read(written(tmp_path / f"names{suffix}", text.encode())) == NAMES
    assert all(read(text) == NAMES for text in TYPED)


@examples(80)
@given(mistyped(st.sampled_from(TYPED), SLIPS) | st.text())
def test_mistyped_names_are_read_or_refused(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    read(text.replace("/", " "))  # with a slash it would name a file anywhere


def spoiled(suffix, text):
    typed = mistyped(st.just(text), SLIPS).map(str.encode)
    saved = st.sampled_from([text.encode(), text.encode("utf-16")])
    return st.tuples(st.just(suffix), typed | damaged(saved))


@examples(150)
@given(
    st.one_of([spoiled(*file) for file in FILES])
    | st.sampled_from(DOCUMENTS).flatmap(misedited).map(lambda d: (".json", json.dumps(d).encode()))
)
def test_a_spoiled_file_is_read_or_refused(tmp_path, file):
    read(written(tmp_path / f"names{file[0]}", file[1]))


def as_csv(names):
    text = io.StringIO()
    csv.writer(text).writerows([("id", "name"), *enumerate(names)])
    return text.getvalue()


WRITERS = {
    ".json": lambda names: json.dumps({"id2label": dict(enumerate(names))}),
    ".yaml": lambda names: yaml.safe_dump({"names": names}, allow_unicode=True),
    ".csv": as_csv,
}
labels = st.text("ab 01-_,:#'\"é猫", min_size=1, max_size=6).map(str.strip).filter(bool)


@pytest.mark.parametrize("suffix", WRITERS)
@examples(20)
@given(st.lists(labels, min_size=1, max_size=4))
def test_what_a_library_wrote_is_read_back(tmp_path, suffix, names):
    path = written(tmp_path / f"names{suffix}", WRITERS[suffix](names).encode())
    assert class_names.read(path) == names
