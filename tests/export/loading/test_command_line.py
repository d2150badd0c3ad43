import pathlib
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from tests.export import detectors
from tests.export.parity import operators
from tests.export.tracing.test_export import Net
from trt_deform import cli
from trt_deform.errors import InputError
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export.loading import command_line
from trt_deform_export.loading.command_line import export_named

NET = "tests.export.tracing.test_export:Net"
SHAPES = {"x": (1, 4, 6, 8)}


@pytest.mark.parametrize("form", ["safetensors", "plain", "checkpoint"])
def test_weights_reach_the_export(path, form):
    trained = Net().eval()
    state, weights = trained.state_dict(), path.with_name(f"weights.{form}")
    if form == "checkpoint":
        state = {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}
    (save_file if form == "safetensors" else torch.save)(state, weights)
    arguments = ["--weights", str(weights), "--shapes", "x:1x4x6x8", "--dynamic", "x:0"]
    assert cli.main(["export", NET, "-o", str(path), *arguments]) == 0
    case = examples.load(path).cases[-1]
    expected = trained(torch.from_numpy(case.inputs["x"])).detach()
    np.testing.assert_array_equal(case.outputs["output"], expected)


def test_a_file_whose_extension_is_missing(path):
    source = path.with_name("my_network.py")
    source.write_text(
        "import MultiScaleDeformableAttention\n"
        "from tests.export.research import MSDeformAttn as make\n"
    )
    export_named(f"{source}:make", path, shapes={"picture": (1, 3, 8, 8)})
    del sys.modules["my_network"]
    assert operators(path).count(nodes.ATTN) == 1
    assert list(examples.load(path).cases[0].inputs) == ["picture"]


def test_a_hugging_face_folder(path):
    folder = path.with_name("saved")
    detectors.deformable_detr().save_pretrained(folder)
    with pytest.raises(InputError, match="--shapes pixel_values:"):
        export_named(str(folder), path)
    size = {"height": 96, "width": 128}
    transformers.DeformableDetrImageProcessor(size=size).save_pretrained(folder)
    export_named(str(folder), path)
    assert operators(path).count(nodes.ATTN) == 2
    assert examples.load(path).cases[0].inputs["pixel_values"].shape == (1, 3, 96, 128)


@pytest.mark.parametrize(
    "arguments",
    [
        "saved/config.json --weights trained.ckpt",
        "transformers:Mask2FormerForUniversalSegmentation --weights saved",
    ],
)
def test_a_hugging_face_config_or_class_with_weights(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    trained, exported = detectors.mask2former(), []
    trained.save_pretrained("saved")
    torch.save({"state_dict": trained.state_dict(prefix="net.")}, "trained.ckpt")
    monkeypatch.setattr(command_line, "export", lambda model, *_, **__: exported.append(model))
    assert command(f"export {arguments} --shapes 1x3x64x64") == 0
    torch.testing.assert_close(exported[0].state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("no_such_module:make", "No module named"),
        ("torch.nn:Nothing", "has no attribute"),
        ("torch.nn:Linear", "missing 2 required"),
        ("builtins:dict", "returned dict"),
        (str(pathlib.Path(__file__).parent), "with transformers"),
    ],
)
def test_bad_names(path, spec, message):
    with pytest.raises(InputError, match=message):
        export_named(spec, path, shapes=SHAPES)


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.table = torch.nn.Conv2d(3, 4, 1), torch.nn.Embedding(9, 4)

    def forward(self, picture, ids):
        return self.conv(picture) + self.table(ids).sum(1)[..., None, None]


LOOKUP = f"{__name__}:Lookup"


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (10, 6), (255, 0, 51)).save("photos/a.png")
    Image.new("RGB", (7, 9), (0, 255, 0)).save("photos/b.png")
    np.save("ids.npy", np.array([[8, 3]], np.int32))


def command(text):
    return cli.main(text.split())


def test_real_examples_reach_export_and_rewrite(photos):
    assert command(f"export {LOOKUP} --inputs photos ids=ids.npy --mean 0.5 --bgr -o m.onnx") == 0
    first, *others = examples.load("m.onnx").cases
    assert first.inputs["picture"].shape == (1, 3, 6, 10)
    np.testing.assert_allclose(first.inputs["picture"][0, :, 2, 3], (-0.3, -0.5, 0.5), atol=1e-6)
    assert any((case.inputs["picture"][0, 1] == 0.5).all() for case in others)
    assert (first.inputs["ids"].dtype, first.inputs["ids"].tolist()) == (np.int32, [[8, 3]])

    for inputs in ("photos/b.png ids=ids.npy", "r.onnx.examples.npz"):
        assert command(f"rewrite m.onnx -o r.onnx --inputs {inputs}") == 0
        picture = examples.load("r.onnx").cases[0].inputs["picture"]
        assert (picture.shape, picture[0, :, 2, 3].tolist()) == ((1, 3, 6, 10), [-0.5, 0.5, -0.5])
    np.save("ids.npy", [[0.5, 1]])
    assert command("rewrite m.onnx -o r.onnx --inputs photos ids=ids.npy") == 1


def test_shapes_alone_give_integers_and_need_not_all_be_named(photos, capsys):
    arguments = f"export {LOOKUP} --shapes 1x3x4x4,ids:1x5:int64 -o m.onnx"
    assert command(f"{arguments} --strict") == 1  # it has no deformable layer
    assert "strict" in capsys.readouterr().err
    assert command(arguments) == 0
    inputs = examples.load("m.onnx").cases[0].inputs
    assert (inputs["picture"].shape, inputs["ids"].dtype.kind) == ((1, 3, 4, 4), "i")


@pytest.mark.parametrize("name", ["best.pth", "best.onnx"])
def test_a_checkpoint_is_not_overwritten(tmp_path, name):
    torch.save(Net().state_dict(), tmp_path / name)
    with pytest.raises(InputError, match="would overwrite a checkpoint"):
        export_named("not_even_imported:make", tmp_path / name, weights=tmp_path / name)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("Sized", "Sized(gain=...)"), ("Hub", "Hub.from_pretrained(...)"), ("build", "build()[1]")],
)
def test_a_callable_that_gives_no_model_is_shown_how_to(tmp_path, path, name, advice):
    source = tmp_path / f"needs_{name}.py"
    source.write_text(
        "from torch import nn\n"
        "class Sized(nn.ReLU):\n    def __init__(self, gain, depth=2): ...\n"
        "class Hub(nn.ReLU):\n    from_pretrained = None\n    def __init__(self, config): ...\n"
        "def build(): return None, nn.ReLU()\n"
    )
    with pytest.raises(InputError) as caught:
        export_named(f"{source}:{name}", path, shapes=SHAPES)
    assert f"a function that returns `{advice}`" in caught.value.remedy
