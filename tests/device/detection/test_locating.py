"""Finding an annotation file's images. Each case is: the files, the folder, and what is listed."""

from pathlib import Path

import pytest

from trt_deform import InputError
from trt_deform.detection.locating import locate
from trt_deform.formats.coco import Picture

pytest.importorskip("PIL")


@pytest.fixture
def located(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(files, folder, listed):
        for path in map(Path, files.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(path))
        return " ".join(map(str, locate(list(map(Picture, listed.split())), Path(folder))))

    return call


@pytest.mark.parametrize(
    ("files", "folder", "listed", "expected"),
    [
        ("d/val/1.png d/train/1.png", "d", "val/1.png", "d/val/1.png"),
        ("d/val/1.png d/train/1.png", "d", "D:\\set\\Val\\1.png", "d/val/1.png"),
        ("d/val/1.png d/train/1.png", "d/val", "/home/set/val/1.png", "d/val/1.png"),
        ("d/val/x/1.png d/train/x/1.png", "d", "../val/x/1.png", "d/val/x/1.png"),
        ("d/1.png d/old/1.png", "d", "1.png", "d/1.png"),
        ("d/x/y/1.png d/x/y/2.png", "d", "1.png", "d/x/y/1.png"),
        ("d/cat/1.png d/dog/2.png", "d", "1.png 2.png", "d/cat/1.png d/dog/2.png"),
        ("d/1.png d/2.png", "d", "up/7/1.png up/8/2.png", "d/1.png d/2.png"),
        ("val2017/1.png", "val2017", "http://host/val/1.png", "val2017/1.png"),
        ("d/a.png", "d", "images\\cb0618f6-a.png", "d/a.png"),
        ("d/a.png d/cb0618f6-a.png", "d", "/data/upload/4/cb0618f6-a.png", "d/cb0618f6-a.png"),
        ("d/a(1).png", "d", "images/0b61c8f6__81726354-a1.png", "d/a(1).png"),
        ("d/x/a.png d/y/a.png", "d", "/data/local-files/?d=set%5Cy%5Ca.png", "d/y/a.png"),
        ("d/a.png", "d", "https://host/a.png?expires=1&key=b/c", "d/a.png"),
        ("d/a.png d/A.png", "d", "A.png a.png", "d/A.png d/a.png"),
    ],
)
def test_found(located, files, folder, listed, expected):
    assert located(files, folder, listed) == expected


@pytest.mark.parametrize(
    ("files", "folder", "listed", "cause"),
    [
        ("d/left/1.png d/right/2.png", "d", "left/1.png left/2.png", "listed: 'left/2.png'"),
        ("d/1.png", "d", "20240131-1.png", "lacks 1"),
        ("d/aaaaaaaa-1.png", "d", "bbbbbbbb-1.png", "lacks 1"),
        ("d/1.png", "d", "aaaaaaaa-1.png bbbbbbbb-1.png", "Both"),
        ("d/right/1.png", "d", "left/1.png", "lacks 1"),
        ("d/left/0.png d/1.png", "d", "left/1.png", "lacks 1"),
        ("d/1.png d/old/1.png d/old/2.png", "d", "1.png 2.png", "listed: '2.png'"),
        ("d/a/1.png d/b/1.png d/b/2.png", "d", "1.png 2.png", "could be any of"),
        ("d/a/1.png d/b/2.png d/b/3.png", "d", "1.png 2.png", "those of any of d/a, d/b"),
        ("d/val/1.png d/train/2.png", "d", "1.png 2.png", "those of any of"),
        ("train/images/1.png", "train/images", "valid/images/1.png", "lacks 1"),
        ("left/1.png left/2.png", "left", "left/1.png right/2.png", "listed: 'right/2.png'"),
        ("left/1.png right/1.png", "right", "left/1.png", "may be .*left/1.png"),
    ],
)
def test_no_namesake_is_taken(located, files, folder, listed, cause):
    with pytest.raises(InputError, match=cause):
        located(files, folder, listed)
