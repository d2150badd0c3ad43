"""A model that needs a wrapper is told why and where, and the docs' wrapper exports it."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.data import REPOSITORY
from trt_deform import ExportError, cli
from trt_deform.formats import examples
from trt_deform_export import export

SOURCE = """
import torch

class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 2, 1)

    def forward(self, x):
        return self.conv(x)

class Metas(Plain):
    def forward(self, img, img_metas):
        assert img_metas[0]["img_shape"][2] == 3
        return self.conv(img)

class OptionalMetas(Plain):
    def forward(self, img, img_metas=None):
        assert img_metas[0]["img_shape"][2] == 3
        return self.conv(img)

class Dicts(Plain):
    def forward(self, records):
        return self.conv(torch.stack([each["image"] for each in records]))

class OneDict(Plain):
    def forward(self, sample):
        return self.conv(sample["img"])

class Setting(Plain):
    def forward(self, x, *, gain):
        return self.conv(x) * gain

class Instances:
    def __init__(self, **fields):
        self._fields = fields

    def __getattr__(self, name):
        return self._fields[name] if name in self._fields else super().__getattribute__(name)

class Detectron(Plain):
    def forward(self, x):
        return [{"instances": Instances(scores=self.conv(x))}]

class Samples(Plain):
    def forward(self, x):
        from mmengine.structures import BaseDataElement

        sample = BaseDataElement(metainfo={"id": 3})
        sample.set_field(BaseDataElement(scores=self.conv(x)), "pred")
        return [sample]

class Sized(Plain):
    def __init__(self, gain, depth=2):
        super().__init__()

def build():
    return Plain(), None

Net = Dicts
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("net.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("net", "wrapper"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield __import__("net")
    for name in ("net", "wrapper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Metas", "Metas.forward also needs img_metas"),
        ("Setting", "Setting.forward also needs gain"),
        ("OptionalMetas", r"(?s)NoneType.*net.py:\d+: assert img_metas"),
        ("Dicts", r"net.py:\d+: .*for each in records"),
        ("OneDict", r'net.py:\d+: .*sample\["img"\]'),
        ("Detectron", r"no tensor, but list.*result\[0\]\['instances'\].scores"),
        ("Samples", r"no tensor, but list.*result\[0\].pred.scores"),
    ],
)
def test_the_error_names_the_cause_and_the_docs(net, name, cause):
    with pytest.raises(ExportError, match=cause) as caught:
        export(getattr(net, name)(), torch.rand(1, 3, 4, 4), "m.onnx")
    assert re.search("needs a wrapper.*docs/export.md#wrappers", caught.value.remedy)


@pytest.mark.parametrize("name", ["Metas", "Sized", "build"])
def test_the_command_says_that_a_wrapper_is_needed(net, name, capsys):
    assert cli.main(["export", f"net.py:{name}", "--shapes", "1x3x4x4", "-o", "m.onnx"]) == 1
    assert "needs a wrapper" in capsys.readouterr().err


def test_the_wrapper_in_the_docs_works(net):
    section = (REPOSITORY / "docs/export.md").read_text().partition("# Wrappers\n")[2]
    Path("wrapper.py").write_text(re.search("(?s)```python\n(.*?)```", section)[1])
    trained = net.Plain()
    torch.save({"model": trained.state_dict()}, "net.pth")
    options = ["--weights", "net.pth", "--shapes", "1x3x4x4", "-o", "m.onnx"]
    assert cli.main(["export", "wrapper.py:make", *options]) == 0
    case = examples.load("m.onnx").cases[0]
    (x,), (y,) = case.inputs.values(), case.outputs.values()
    np.testing.assert_array_equal(y, trained(torch.from_numpy(x)).detach())


def test_a_wrong_shape_is_not_blamed_on_a_wrapper(net):
    with pytest.raises(ExportError, match="does not run") as caught:
        export(net.Plain(), torch.rand(1, 5, 4, 4), "model.onnx")
    assert "wrapper" not in str(caught.value)
