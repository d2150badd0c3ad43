"""Each wrapper that an error shows is pasted, and its command is run."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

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

class Dummy(Metas):
    def forward(self, img, img_metas, return_loss=True):
        raise NotImplementedError

    def forward_dummy(self, img):
        return self.conv(img)

class Dicts(Plain):
    def forward(self, records):
        return self.conv(torch.stack([each["photo"] for each in records]))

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

instance = Metas()
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("my src").mkdir()
    Path("my src/their_net.py").write_text(SOURCE)
    monkeypatch.syspath_prepend("my src")
    yield __import__("their_net")
    for name in ("their_net", "wrapper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "name",
    [
        "Metas",
        "OptionalMetas",
        "Dummy",
        "Dicts",
        "OneDict",
        "Setting",
        "Detectron",
        "Samples",
        "Sized",
        "build",
        "instance",
    ],
)
def test_the_wrapper_and_its_command_work(net, name, capsys):
    trained = net.Plain()
    torch.save({"model": trained.state_dict()}, "it's.pth")
    options = ["--weights", "it's.pth", "--shapes", "1x3x4x4", "-o", "m.onnx"]
    assert cli.main(["export", f"my src/their_net.py:{name}", *options]) == 1
    said = capsys.readouterr().err
    shown = re.search(r"(?s)needs a wrapper.* as (\S+):\n(.*)Then run: trt-deform (.*)", said)
    assert ("..." in shown[2]) == (name in ("Setting", "Sized"))
    Path(shown[1]).write_text(shown[2].replace("...", "1"))
    assert cli.main(shlex.split(shown[3])) == 0, capsys.readouterr().err
    case = examples.load("m.onnx").cases[0]
    (x,), (y,) = case.inputs.values(), case.outputs.values()
    np.testing.assert_array_equal(y, trained(torch.from_numpy(x)).detach())


def test_from_python(net):
    names = {"torch": torch, "export": export, "model": net.Metas(), "img": torch.rand(1, 3, 4, 4)}
    with pytest.raises(ExportError, match="also needs img_metas") as caught:
        export(names["model"], names["img"], "model.onnx")
    exec(caught.value.remedy.partition("\n")[2], names)
    assert list(examples.load("model.onnx").cases[0].inputs) == ["img"]


def test_a_wrong_shape_is_not_blamed_on_a_wrapper(net):
    with pytest.raises(ExportError, match="does not run") as caught:
        export(net.Plain(), torch.rand(1, 5, 4, 4), "model.onnx")
    assert "wrapper" not in str(caught.value)
