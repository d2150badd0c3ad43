"""`trt-deform export best.pt` gives the model that ultralytics itself would load."""

import copy
import os
import sys
import zipfile
from functools import partial
from types import ModuleType

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.export.detectors import seeded
from tests.export.parity import operators
from tests.marks import slow
from trt_deform import InputError, cli
from trt_deform.formats import detector, examples
from trt_deform.operators import nodes
from trt_deform_export import models, without_extensions
from trt_deform_export.loading import checkpoint
from trt_deform_export.loading.command_line import export_named

from . import packages
from .packages import CONVOLUTIONS, NAMES

IMAGE = torch.rand(1, 3, 64, 96)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "best.pt"


@pytest.fixture
def network():
    return seeded(packages.built("detect", CONVOLUTIONS).model, 1.5)


def save(network, file, imgsz=64, **more):
    """As the trainer does after an epoch."""
    ema = copy.deepcopy(network).half()
    torch.save({"model": None, "ema": ema, "train_args": {"imgsz": imgsz}, **more}, file)


def restored(file, key=None):
    return models.restore(checkpoint.read(file), file, key)


def assert_same(ours, file, image=IMAGE):
    from ultralytics.nn.tasks import load_checkpoint

    theirs = load_checkpoint(file)[0]
    with torch.no_grad():
        expected, found = theirs(image), ours(image)
    expected = expected[0] if isinstance(expected, tuple) else expected
    assert not any(value.dtype == torch.half for value in ours.state_dict().values())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_command(file, path):
    save(packages.yolo("detect").model, file, imgsz=[60, 96])
    packages.ultralytics().utils.torch_utils.strip_optimizer(file)
    assert cli.main(["export", str(file), "--detector", "-o", str(path)]) == 0
    description = detector.read(path)
    assert (description.size, description.classes) == ((64, 96), NAMES)
    assert operators(path).count(nodes.CONV) == 1
    assert_same(restored(file), file)


@pytest.mark.parametrize(
    ("task", "head", "count"),
    [
        ("segment", None, 2),
        slow("detect", None, 1),
        slow("pose", None, 1),
        slow("obb", None, 1),
        slow("rtdetr", None, 1),
        slow("classify", [-1, 1, "Classify", ["nc"]], 1),
        slow("semantic", [[0, 1], 1, "SemanticSegment", ["nc"]], 1),
        slow("depth", [[0, 1, 2], 1, "Depth", [16]], 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_raw_outputs_are_those_of_its_own_files(file, path, task, head, count):
    network = seeded(packages.built(task, CONVOLUTIONS, head).model, 1.5)
    save(network, file)
    export_named(str(file), path)
    case = examples.load(path).cases[0]
    theirs = network.half().float().eval()
    vars(theirs.model[-1]).update(export=True, format=None)
    with torch.no_grad():
        expected = theirs(torch.from_numpy(case.inputs["x"]))
    expected = expected if isinstance(expected, tuple) else [expected]
    assert case.inputs["x"].shape == (1, 3, 64, 64) and len(case.outputs) == count
    for found, right in zip(case.outputs.values(), expected):
        np.testing.assert_allclose(found, right, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_sizes_can_be_dynamic_and_images_grey(file, path):
    coloured = packages.built("detect", CONVOLUTIONS).model
    save(seeded(type(coloured)(coloured.yaml, ch=1)), file)
    export_named(str(file), path, dynamic={"": [0, 2, 3]})
    sides = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    assert [side.dim_value for side in sides] == [0, 1, 0, 0]
    with pytest.raises(InputError, match="images of 1 channels"):
        export_named(str(file), path, detector=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "yolov5n",
        "yolov6n",
        "yolov8n-ghost",
        "yolov9t",
        "yolov10n",
        "yolo11n",
        "yolo12n",
        "yolo26n",
        "yolov8n-worldv2",
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_each_family(file, name, fused):
    model = packages.ultralytics().YOLO(f"{name}.yaml")
    seeded(model.model)
    if fused:
        model.fuse()
    model.save(file)
    assert_same(restored(file), file)


def test_a_fused_network(file, network):
    save(network.eval().fuse(), file)
    assert_same(restored(file), file)


def test_other_classes_than_the_pretrained_ones(file, network):
    """Its head keeps their widths, which its YAML no longer gives."""
    kind = type(network)
    tuned = kind(copy.deepcopy(network.yaml), nc=2)
    tuned.load(seeded(kind(network.yaml, nc=80)))
    assert tuned.model[-1].cv3[0][-1].in_channels == 80
    save(tuned, file)
    assert_same(restored(file), file)


def test_settings_that_no_weight_shows(file, network):
    first, second, third = network.model[:3]
    first.act, first.bn.eps, first.conv.padding_mode = nn.LeakyReLU(np.float64(0.3)), 0.5, "reflect"
    del second.act
    third.detect = type(network.model[-1]).forward  # as heads had until 8.2
    second.act, third.shape = functional.gelu, (torch.Size([2]), torch.float32, np.arange(3))
    save(network, file)
    assert_same(restored(file), file)


def test_the_averaged_weights_come_first(file, network):
    other = copy.deepcopy(network)
    other.names = dict(enumerate("abc"))
    save(network, file, model=other)
    assert restored(file).names[0] == "cat" and restored(file, "model").names[0] == "a"
    with pytest.raises(InputError, match="one of ema, model"):
        restored(file, "teacher")


def test_the_head_is_the_one_that_predict_takes(file):
    network = packages.built("detect", CONVOLUTIONS, end2end=True).model
    network.end2end = True
    save(network, file)
    assert not restored(file).end2end
    save(network.eval().fuse(), file)
    assert restored(file).end2end


@pytest.mark.parametrize("holder", [lambda x: x, nn.DataParallel], ids=["alone", "parallel"])
def test_other_ways_to_save(file, network, holder):
    save(network, file)
    other = file.with_name("other.pt")
    held = holder(copy.deepcopy(network).half())
    torch.save(
        held if held.__class__ is type(network) else {"model": held, "train_args": {}}, other
    )
    assert_same(restored(other), file)


def test_the_student_of_a_distillation(file, network):
    both = nn.ModuleDict({"teacher_model": nn.Linear(1, 1), "student_model": network})
    both.yaml, other = network.yaml, file.with_name("other.pt")
    save(network, file)
    save(both, other)
    assert_same(restored(other), file)


def test_layers_that_extend_torchs(file, network):
    layers = packages.ultralytics().nn.modules
    network.model[1].act = layers.DWConvTranspose2d(16, 16)
    save(network, file)
    assert_same(restored(file), file)


@pytest.mark.slow
def test_a_fork_with_mmcvs_layer(file, path, network):
    with without_extensions():
        layer = pytest.importorskip("mmcv.ops").ModulatedDeformConv2dPack(16, 16, 3, padding=1)
    network.model[1].act = seeded(layer)
    save(network, file)
    report = export_named(str(file), path, detector=True)
    assert report.nodes == {nodes.CONV: 1} and "ultralytics's own prediction" in str(report)


def test_a_file_of_yolov5s_repository(file, monkeypatch):
    module = ModuleType("models.yolo")
    module.Model = type("Model", (nn.Module,), {"__module__": module.__name__})
    for name in ("models", "models.yolo"):
        monkeypatch.setitem(sys.modules, name, module)
    torch.save({"model": module.Model()}, file)
    with pytest.raises(InputError, match=r"its export\.py"):
        restored(file)


def test_a_file_that_dill_wrote(file, network):
    """As the trainer's were in 8.0 and 8.1, where dill was installed."""
    save(network, file)
    other = file.with_name("other.pt")
    with zipfile.ZipFile(file) as plain, zipfile.ZipFile(other, "w") as copied:
        by_dill = b"cdill._dill\n_load_type\nX\3\0\0\0set\x85R"
        for name in plain.namelist():
            copied.writestr(name, plain.read(name).replace(b"c__builtin__\nset\n", by_dill))
    assert by_dill in other.read_bytes()
    assert_same(restored(other), file)


class Command:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def test_no_code_in_the_file_is_run(file, network, tmp_path):
    mark = tmp_path / "ran"
    code = f"__import__('os').mkdir({str(mark)!r})"
    network.yaml.update(activation=code, backbone=[[-1, 1, code, [code]]])
    save(network, file)
    network.criterion = Command(mark)
    other = file.with_name("other.pt")
    torch.save({"model": network.half(), "train_args": {}, "git": Command(mark)}, other)
    assert_same(restored(other), file)
    assert not mark.exists()


def loader(name):
    package = packages.ultralytics()
    kind = package.YOLO if name == "YOLO" else package.nn.autobackend.AutoBackend
    made = object.__new__(kind)
    nn.Module.__init__(made)
    return made


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (Command, "mkdir"),
        (lambda _: eval, "the code builtins.eval"),
        (lambda _: torch.load, "the code torch.serialization.load"),
        (lambda _: partial(functional.relu), "functools.partial"),
        (lambda _: packages.ultralytics().nn.tasks.DetectionModel, "the code ultralytics"),
        (lambda _: nn.ReLU().register_forward_hook, "builtins.getattr"),
        (lambda _: loader("YOLO"), "YOLO"),
        (lambda _: loader("AutoBackend"), "AutoBackend"),
        (lambda _: torch.zeros(1).expand(2**20, 2**20), "far more values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layer_that_holds_code_is_refused(file, network, tmp_path, make, named):
    vars(network.model[1])["part"] = make(tmp_path / "ran")
    torch.save({"model": network}, file)
    with pytest.raises(InputError, match=rf"model\.1\.part .*{named}"):
        restored(file)
    assert not (tmp_path / "ran").exists()


def test_a_forks_block_needs_the_fork(file, path, network, monkeypatch):
    network.model[1].act = packages.Deformed(16)
    save(network, file)
    monkeypatch.delattr("ultralytics.nn.tasks.Deformed")
    with pytest.raises(InputError, match=r"model\.1\.act is a .*Deformed.* not installed") as error:
        export_named(str(file), path)
    assert "Install the fork" in str(error.value) and not path.exists()


def test_a_module_that_the_file_names_is_not_imported(file, network, tmp_path, monkeypatch):
    (tmp_path / "blocks.py").write_text("import torch\nclass Block(torch.nn.ReLU): pass")
    monkeypatch.syspath_prepend(tmp_path)
    network.model[1].act = __import__("blocks").Block()
    save(network, file)
    del sys.modules["blocks"]
    with pytest.raises(InputError, match=r"blocks\.Block"):
        restored(file)
    assert "blocks" not in sys.modules


def test_weights_that_a_fork_added_to_a_stock_class_are_not_left_out(file, network):
    network.model[1].offsets = nn.Conv2d(16, 18, 3)
    save(network, file)
    with pytest.raises(InputError, match=r"would not use: model\.1\.offsets in Conv"):
        restored(file)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"modelopt": {"amax": 1}}, "trained with quantization"),
        ({"imgsz": "large"}, "imgsz='large'"),
        ({"imgsz": [1, 2, 3]}, "no height and width"),
        ({"ema": nn.ReLU()}, "no whole model"),
        ({"ema": nn.Linear(1, 1).state_dict()}, "file.py:function --weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_refusals(file, path, network, more, message):
    save(network, file, **more)
    with pytest.raises(InputError, match=message):
        export_named(str(file), path, detector=True)


def test_a_file_that_is_missing_cut_short_or_given_twice(file, path, network):
    with pytest.raises(InputError, match="no weights file"):
        export_named(str(file), path)
    save(network, file)
    for name in ("best.PT", "best.pt (1)", "best.zip", "best.pth.tar"):
        with pytest.raises(InputError, match="leave out --weights"):
            export_named(name, path, weights=file)
    file.write_bytes(file.read_bytes()[:-99])
    with pytest.raises(InputError, match="damaged"):
        export_named(str(file), path)
