import json
import pathlib
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from trt_deform import cli, examples, nodes
from trt_deform.errors import InputError
from trt_deform_export.loading import export_named, load_weights

from . import detectors
from .parity import operators
from .test_export import Net

NET = "tests.export.test_export:Net"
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
    _, case = examples.load(path).cases
    expected = trained(torch.from_numpy(case.inputs["x"])).detach()
    np.testing.assert_array_equal(case.outputs["output"], expected)


def test_pickled_code_is_not_run(tmp_path):
    class WritesAFile:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    torch.save({"model": WritesAFile()}, tmp_path / "weights.pth")
    with pytest.raises(InputError, match="would run code"):
        load_weights(Net(), tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


def test_wrong_weights(tmp_path):
    weights = tmp_path / "weights.pth"
    with pytest.raises(InputError, match="no weights file"):
        load_weights(Net(), weights)
    weights.write_bytes(b"damaged")
    with pytest.raises(InputError, match="damaged"):
        load_weights(Net(), weights)
    torch.save({"other": torch.ones(1)}, weights)
    with pytest.raises(InputError, match=r"(?s)do not fit.*conv\.weight"):
        load_weights(Net(), weights)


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
    size = {"size": {"height": 96, "width": 128}}
    (folder / "preprocessor_config.json").write_text(json.dumps(size))
    export_named(str(folder), path)
    assert operators(path).count(nodes.ATTN) == 2
    assert examples.load(path).cases[0].inputs["pixel_values"].shape == (1, 3, 96, 128)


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
