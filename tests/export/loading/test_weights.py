import argparse
import collections
import copy
import datetime
import enum
import io
import os
import pathlib
import pickle
import sys
import types

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from trt_deform import cli
from trt_deform.errors import InputError, ResourceError
from trt_deform.formats import examples
from trt_deform_export import load_weights


class Net(nn.Module):
    def __init__(self, layers=2, width=3):
        super().__init__()
        self.body = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.norm = nn.BatchNorm1d(width)
        self.norm.running_mean.normal_()
        self.register_buffer("grid", torch.ones(2), persistent=False)

    def forward(self, x):
        return self.norm(self.body(x))


class Config(dict):
    """As Lightning's AttributeDict, EasyDict and mmengine's ConfigDict."""


class Stage(enum.Enum):
    FIT = 1


Pair = collections.namedtuple("Pair", "epoch weights")


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def adam(net):
    optimizer = torch.optim.Adam(copy.deepcopy(net).parameters())
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


def clutter():
    loop = Config(lr=0.1, stage=Stage.FIT, folder=pathlib.Path("runs"))
    loop["parent"] = loop
    return {
        "args": argparse.Namespace(lr=1e-4, device=torch.device("cpu"), size=torch.Size([2])),
        "hyper_parameters": loop,
        "best": np.mean([0.5]),
        "arrays": [np.eye(2), np.array(["a"]), np.array([{}]), np.empty(0), np.ones(2, ">f4")],
        "rng": (np.random.RandomState(0).get_state(), torch.get_rng_state()),
        "logs": collections.defaultdict(list, loss=collections.deque([1.0, 0.5])),
        "by_stage": {Stage.FIT: {1, 2}, (1, 2): frozenset("a"), None: b"\xff", 3: range(4)},
        "date": datetime.datetime(2024, 1, 1),
        "sparse": torch.eye(2).to_sparse(),
    }


#: Each form's checkpoint, from the weights to find and another network's, and its key.
FORMS = {
    "plain": (lambda w, _: w, "."),
    "lightning": (
        lambda w, _: {"state_dict": {**under("net.", w), "loss.weight": torch.ones(3)}},
        "state_dict.net",
    ),
    "detr": (lambda w, other: {"optimizer": adam(other).state_dict(), "model": w}, "model"),
    "an optimizer object": (lambda w, other: {"optimizer": adam(other), "net": w}, "net"),
    "mmengine": (
        lambda w, o: {
            "meta": {},
            "ema_state_dict": under("module.", o.state_dict()),
            "state_dict": w,
        },
        "state_dict",
    ),
    "ultralytics": (lambda w, o: {"model": o.state_dict(), "ema": w, "train_args": {}}, "ema"),
    "the same twice": (lambda w, _: {"params_ema": copy.deepcopy(w), "params": w}, "params"),
    "rt-detr": (lambda w, _: {"ema": {"module": w, "updates": 9}}, "ema.module"),
    "averaged": (lambda w, _: {"n_averaged": torch.tensor(3), **under("module.", w)}, "module"),
    "compiled and parallel": (lambda w, _: under("_orig_mod.module.", w), "_orig_mod.module"),
    "a compiled part": (
        lambda w, _: {n.replace("body.", "body._orig_mod."): v for n, v in w.items()},
        ".",
    ),
    "a parallel part": (
        lambda w, _: {n.replace("body.", "body.module."): v for n, v in w.items()},
        ".",
    ),
    "deep": (lambda w, _: {"run": [{"nets": Config(g=w)}]}, "run.0.nets.g"),
    "in objects": (lambda w, _: {"s": argparse.Namespace(last=Pair(3, w))}, "s.last.1"),
    "a dict for each part": (
        lambda w, _: {
            part: {n[5:]: v for n, v in w.items() if n.startswith(part)}
            for part in ("body", "norm")
        },
        ".",
    ),
    "counters among them": (
        lambda w, _: {**w, "step": torch.tensor(7), "body.total_ops": torch.zeros(1), "epoch": 2},
        ".",
    ),
    "mmcv's averages": (
        lambda w, _: {"state_dict": {**w, "ema_body_0_bias": torch.zeros(3)}},
        "state_dict",
    ),
    "before num_batches_tracked": (
        lambda w, _: {"model": {n: v for n, v in w.items() if "tracked" not in n}},
        "model",
    ),
    "parameters": (
        lambda w, _: {"model": {n: nn.Parameter(v, False) for n, v in w.items()}},
        "model",
    ),
    "arrays": (
        lambda w, _: {"model": {n: np.array(v.numpy(), order="F") for n, v in w.items()}},
        "model",
    ),
}
SAVERS = {
    "zip": torch.save,
    "protocol 5": lambda value, path: torch.save(value, path, pickle_protocol=5),
    "old": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "pickle": lambda value, path: path.write_bytes(pickle.dumps(value)),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "w.pth"


def assert_loads(file, trained, expected_key, model=None, **options):
    model = model or Net()
    assert not torch.equal(next(model.parameters()), next(trained.parameters()))
    assert load_weights(model, file, **options) == expected_key
    for ours, theirs in zip(model.state_dict().values(), trained.state_dict().values()):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("form", FORMS)
def test_weights_are_found(file, form, saver):
    trained, (make, key) = Net(), FORMS[form]
    checkpoint = make(trained.state_dict(), Net())
    for beside in ({}, {"extra": clutter()}):
        SAVERS[saver]({**beside, **checkpoint}, file)
        assert_loads(file, trained, key)


def test_arrays_of_numpy_1(file):
    trained = Net()
    data = pickle.dumps({"model": {n: v.numpy() for n, v in trained.state_dict().items()}}, 2)
    file.write_bytes(data.replace(b"numpy._core", b"numpy.core"))
    assert_loads(file, trained, "model")


def test_a_class_that_is_not_installed(file, monkeypatch):
    module, trained = types.ModuleType("their_trainer"), Net()
    module.Log = type("Log", (list,), {"__module__": module.__name__})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        log = module.Log([1, torch.ones(2, dtype=torch.uint16)])
        torch.save({"log": log, "model": trained.state_dict()}, file)
    assert_loads(file, trained, "model")


def test_safetensors_by_any_name_and_in_a_folder_with_tied_weights(file):
    trained, model = Net(), Net()
    save_file(under("model.", trained.state_dict()), file)
    assert_loads(file, trained, "model")
    for net in (trained, model):
        net.body[1].weight = net.body[0].weight
    save_model(trained, file.with_name("model.safetensors"))
    assert_loads(file.parent, trained, ".", model)


def test_several_sets(file, capsys):
    raw, averaged, teacher = Net(), Net(), Net()
    state = {**under("teacher.", teacher.state_dict()), **raw.state_dict()}
    torch.save({"ema": {"module": averaged.state_dict()}, "model": state}, file)
    with pytest.raises(InputError, match=r"(?s)model, model.teacher, ema.module.*-key ema.module"):
        load_weights(Net(), file)
    assert_loads(file, raw, "model", key="model")
    said = capsys.readouterr().out
    assert "under the key model of" in said
    assert "ema.module, model.teacher; choose with --weights-key ema.module" in said
    for key in ("ema", "ema.module"):
        assert_loads(file, averaged, "ema.module", key=key)
    assert_loads(file, teacher, "model.teacher", key="teacher")
    with pytest.raises(InputError, match=r"(?s)under 'emma'.*one of ema.module, model"):
        load_weights(Net(), file, key="emma")


def test_the_key_reaches_the_export(file, path):
    averaged = Net().eval()
    torch.save({"model": Net().state_dict(), "ema": averaged.state_dict()}, file)
    command = ["export", f"{__name__}:Net", "--shapes", "2x3", "-o", str(path)]
    assert cli.main([*command, "--weights-key", "ema"]) == 1
    assert cli.main([*command, "--weights-key", "ema", "--weights", str(file)]) == 0
    case = examples.load(path).cases[0]
    expected = averaged(torch.from_numpy(case.inputs["x"])).detach()
    np.testing.assert_array_equal(case.outputs["output"], expected)


def test_a_wrapper_takes_the_weights_of_what_it_wraps(file):
    trained = Net()
    torch.save({"model": trained.state_dict()}, file)
    assert_loads(file, trained, "model", nn.ModuleDict({"net": Net(), "after": nn.Sigmoid()}))


def test_modules_are_told_their_version_and_extra_state(file):
    class Versioned(nn.Linear):
        _version = 7

        def get_extra_state(self):
            return {"scale": 2}

        def set_extra_state(self, state):
            seen.append(state)

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            seen.append(metadata["version"])
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    seen = []
    torch.save({"a": nn.ModuleDict({"b": Versioned(1, 1)}).state_dict(), "c": Config()}, file)
    load_weights(Versioned(1, 1), file)
    assert seen == [7, {"scale": 2}]


@pytest.mark.parametrize("saver", SAVERS)
def test_pickled_modules(file, saver, capsys):
    trained = Net()
    SAVERS[saver](trained, file)
    with pytest.raises(InputError, match=r"(?s)whole pickled module, .*Net.*state_dict\(\)"):
        load_weights(Net(), file)
    assert_loads(file, trained, ".", key=".")
    SAVERS[saver]({"model": None, "ema": trained, "train_args": {}}, file)  # as ultralytics does
    assert_loads(file, trained, "ema")
    assert "whole pickled module" in capsys.readouterr().out


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("payload", ["a method", "a system call", "exec", "a nested file"])
def test_pickled_code_is_not_run(file, saver, payload):
    mark, trained = file.with_name("ran"), Net()

    class Calls:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    nested = io.BytesIO()
    SAVERS["old"](Calls(os.mkdir, (str(mark),)), nested)
    code = {
        "a method": Calls(pathlib.Path.touch, (mark,)),
        "a system call": Calls(os.mkdir, (str(mark),)),
        "exec": Calls(exec, (f"open({str(mark)!r}, 'w').close()",)),
        "a nested file": Calls(torch.storage._load_from_bytes, (nested.getvalue(),)),
    }[payload]
    SAVERS[saver]({"model": code}, file)
    with pytest.raises(InputError, match=r"would run code|is no checkpoint"):
        load_weights(Net(), file)
    if payload != "a nested file":
        SAVERS[saver]({"hook": code, "model": trained.state_dict()}, file)
        assert_loads(file, trained, "model")
    assert not mark.exists()
    pickle.loads(pickle.dumps(code))
    assert mark.exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"other": torch.ones(1)}, r"file lacks body\.0\.weight.*model lacks other"),
        (lambda: {"net": Net(layers=3).state_dict()}, r"key net .* model lacks body\.2\.bias"),
        (lambda: {"net": Net(layers=1).state_dict()}, r"file lacks body\.1\.weight"),
        (lambda: {"net": Net(width=4).state_dict()}, "size mismatch"),
        (lambda: {"net": {"other": torch.ones(1)}}, r"file has net\.other"),
        (lambda: torch.ones(3), "no state dict"),
    ],
)
def test_weights_of_another_model_are_refused(file, make, message):
    torch.save(make(), file)
    with pytest.raises(InputError, match=message):
        load_weights(Net(), file)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_files_that_are_no_checkpoints(file):
    with pytest.raises(InputError, match="no weights file"):
        load_weights(Net(), file)
    torch.save(Net().state_dict(), file)
    for data in (file.read_bytes()[:-99], b"", b"damaged", b"<!DOCTYPE html>"):
        file.write_bytes(data)
        with pytest.raises(InputError, match="damaged"):
            load_weights(Net(), file)
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(InputError, match=r"(?s)git-lfs pointer.*lfs pull"):
        load_weights(Net(), file)
    torch.jit.script(nn.Linear(1, 1)).save(file)
    with pytest.raises(InputError, match="TorchScript"):
        load_weights(Net(), file)


def test_weights_that_do_not_fit_in_memory_are_not_called_damaged(file, monkeypatch):
    def load(*_, **__):
        """Fails in torch's own words, for a size that the file does hold."""
        try:
            torch.empty(1 << 60, dtype=torch.uint8)
        except RuntimeError as error:
            raise RuntimeError(str(error).replace(str(1 << 60), "4000")) from None

    torch.save({"w": torch.zeros(1000)}, file)
    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(ResourceError, match="out of memory"):
        load_weights(Net(), file)
