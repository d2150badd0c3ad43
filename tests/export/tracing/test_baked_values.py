"""A value that a trace bakes in is followed, or named with its line, unless it cannot vary."""

import copy
import inspect
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.nn import functional

from tests.export.parity import Calls, assert_computes
from trt_deform.errors import ExportError, InputError, ResourceError
from trt_deform.formats import examples
from trt_deform_export import export
from trt_deform_export.functional import deform_attn, deform_conv
from trt_deform_export.graph.analysis.inputs import InputGenerator
from trt_deform_export.graph.ir.storage import load_model
from trt_deform_export.graph.pipeline import run_model
from trt_deform_export.graph.precision import overflow

pytestmark = pytest.mark.usefixtures("quiet")

SIZES = {"x": [0, 2, 3]}


def warnings_of(path, function, example=None, axes=SIZES, **options):
    """Apart from the one that every model without a deformable layer gets."""
    example = randn(1, 3, 12, 16) if example is None else example
    names = list("xyz")[: len(example) if isinstance(example, tuple) else 1]
    model = function if isinstance(function, nn.Module) else Calls(function)
    options.setdefault("exporter", "tracing")
    report = export(model, example, path, input_names=names, dynamic_axes=axes, **options)
    assert "No deformable layer" in report.warnings[-1]
    return report.warnings[:-1]


def place(function, offset=0):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}:"


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.grids = {}

    def forward(self, x):
        key = int(x.shape[3])
        if key not in self.grids:
            self.grids[key] = torch.arange(key) / key
        return x + self.grids[key]


FOLLOWED = {
    "item": lambda x: x / x.abs().max().item(),
    "float of a value": lambda x: x - float(x.mean()),
    "int of a value": lambda x: x * int(x.abs().sum().item() / 50),
    "int of a size": lambda x: x * int(x.shape[0]),
    "tolist": lambda x: x * x.amax((0, 2, 3)).tolist()[1],
    "isinstance beside int": lambda x: x * int(x.shape[2]) * isinstance(2, int),
    "ceil": lambda x: x * math.ceil(x.shape[2] / 5),
    "round": lambda x: x * round(x.shape[2] / 2),
    "sqrt": lambda x: x / math.sqrt(x.shape[3]),
    "max with a number": lambda x: x / max(x.shape[2], 40),
    "min of a shape": lambda x: x / min(x.shape[2:]),
    "max of a generator": lambda x: x / max(size + 1 for size in x.shape[2:]),
    "sorted": lambda x: x * sorted([x.shape[2], 20, x.shape[3]])[1],
    "new_tensor": lambda x: x.mean((1, 3))[:, :2] * x.new_tensor([x.shape[2], x.shape[3]]),
    "data": lambda x: x + x.data.sin(),
    "a ceiling by floor division": lambda x: x * -(-x.shape[2] // 5),
    "floor division of floats": lambda x: (x * 3).round() // 2,
    "a deep copy": lambda x: x + (copy.deepcopy(x).max() > 7),
    "a cache by size": Cached(),
}


@pytest.mark.parametrize("kind", FOLLOWED)
def test_followed(path, kind):
    assert warnings_of(path, FOLLOWED[kind]) == []
    assert_computes(path, FOLLOWED[kind], 3 * randn(2, 3, 53, 7))
    assert not {"int", "max", "len"} & globals().keys()
    assert inspect.isbuiltin(math.ceil)


@pytest.mark.parametrize("target", ["jetpack4", "jetpack5"])
def test_integers_divide_as_in_python(path, target):
    def divide(i):
        return i // 7, i // -7, i % 7, 100 // (2 * i + 1), torch.div(i, 7, rounding_mode="floor")

    assert warnings_of(path, divide, torch.arange(30), None, target=target) == []
    fresh = np.arange(-15, 15)
    got = run_model(load_model(path), {"x": fresh})
    wanted = [fresh // 7, fresh // -7, fresh % 7, 100 // (2 * fresh + 1), fresh // 7]
    np.testing.assert_array_equal(list(got.values()), wanted)


GAINS = {224: 2}
NAMED = {
    "a branch on values": lambda x: x / 255 if x.max() > 100 else x + 1,
    "bool": lambda x: x + bool(x.isnan().any()),
    "numpy": lambda x: x * float(np.sign(x.abs().numpy().max())),
    "a written view": lambda x: x * bool(torch.zeros(2)[:1].copy_(x.sum()).sum() < 1e6),
    "a count of rows": lambda x: x if x[x > 0].numel() else -x,
    "a loop over a size": lambda x: sum(x[:, :, row] for row in range(x.shape[2])),
    "a loop over the batch": lambda x: torch.stack([image * 2 for image in x]),
    "a remainder": lambda x: x * 2 if x.shape[3] % 4 else x + 1,
    "a rare remainder": lambda x: x * 2 if x.shape[3] % 23 else x + 1,
    "a far quotient": lambda x: x * 2 if x.shape[3] // 2000 else x + 1,
    "a far threshold": lambda x: x * 2 if x.shape[2] > 2000 else x + 1,
    "one size": lambda x: x * 2 if x.shape[2] == 224 else x + 1,
    "the orientation": lambda x: x * 2 if x.shape[2] > x.shape[3] else x + 1,
    "a far aspect ratio": lambda x: x * 2 if x.shape[2] > 9 * x.shape[3] else x + 1,
    "a large batch": lambda x: x * 2 if len(x) > 64 else x + 1,
    "an inexact product": lambda x: x * int(x.shape[2] * 0.7),
    "a far loop": lambda x: sum(x + n for n in range(x.shape[2] // 2000 + 1)),
    "sizes that cancel": lambda x: x * (2, 3)[x.shape[2] // (50 * x.shape[3])],
    "tiles": lambda x: torch.cat([t - t.mean() for t in x.split(6, 2)], 2),
    "a threshold with equal sides": lambda x: x * (x.shape[2] / 64 if x.shape[2] >= 64 else 1),
    "second of two": lambda x: x * 2 if x.shape[0] > 1 and x.shape[2] > 2000 else x + 1,
    "a single pixel": lambda x: x * 2 if x[:, :, ::4].shape[2] == 1 else x + 1,
    "a set of sizes": lambda x: x * 2 if x.shape[2] in {224, 256} else x + 1,
    "a table of sizes": lambda x: x * GAINS.get(x.shape[2], 3),
    "no rows": lambda x: x + 1 if x[x[..., 0] > 0].numel() else -x,
    "joined rows": lambda x: x + 1 if len(torch.cat([x[x > 0], x[x < -1]])) else -x,
    "a slice by a value": lambda x: x + 1 if x[..., : (x[0, 0, 0] > 0).sum()].shape[3] else -x,
    "a NumPy round trip": lambda x: x + 0 * torch.from_numpy(np.sort(x.numpy())),
    "an argument": lambda x: x.roll(x.shape[2] // 100 + 1, 2),
    "dlpack": lambda x: x * float(np.sign(abs(np.from_dlpack(x)).max())),
    "a key of text": lambda x: x * {"12": 2}.get(f"{x.shape[2]}", 3),
}


def refusal(path, function, *arguments, **options):
    with pytest.raises(ExportError, match="would be wrong for some inputs") as caught:
        warnings_of(path, function, *arguments, **options)
    assert list(path.parent.iterdir()) == []
    return caught.value


@pytest.mark.parametrize("kind", NAMED)
def test_named(path, kind):
    if kind == "an argument" and torch.__version__ < "2.9":
        pytest.skip("this torch's tracer fails on such a shift, so no graph is written")
    _, line, code = refusal(path, NAMED[kind]).cause.splitlines()
    assert line.strip().startswith(place(NAMED[kind])) and kind in code


@pytest.mark.parametrize(
    ("kind", "shape"), [("a remainder", (1, 3, 15, 19)), ("a far threshold", (1, 3, 2001, 16))]
)
def test_the_error_gives_inputs_at_which_the_accepted_graph_is_wrong(path, kind, shape, capfd):
    function = NAMED[kind]
    error = refusal(path, function)
    assert f"x:{'x'.join(map(str, shape))}" in error.cause
    (line,) = re.findall(r"\(--accept (\S+)\)", error.remedy)
    assert warnings_of(path, function, accept=[line]) == []
    assert f"Accepted {place(function)}" in capfd.readouterr().out
    for case in examples.load(path).cases:
        assert_computes(path, function, torch.from_numpy(case.inputs["x"]))
    with pytest.raises(AssertionError):
        assert_computes(path, function, randn(shape))


@pytest.mark.parametrize("kind", ["a far threshold", "a far loop"])
def test_sizes_are_named_under_dynamo_too(path, kind):
    error = refusal(path, NAMED[kind], target="jetpack6", exporter="dynamo")
    assert place(NAMED[kind]) in error.cause


def test_an_accepted_line_excuses_no_other(path):
    def function(x):
        x = x / 255 if x.max() > 100 else x
        return x * 2 if x.shape[2] > 2000 else x + 1

    error = refusal(path, function, accept=place(function, 1))
    assert place(function, 2) in error.cause and place(function, 1) not in error.cause
    assert error.remedy.count("--accept") == 2


@pytest.mark.parametrize("kind", ["item", "a branch on values"])
@pytest.mark.parametrize(
    "entry", ["test_baked_values.py:1", "baked_values.py:{}", "test_baked_values.py", "{}"]
)
def test_accepting_what_is_not_baked_in(path, kind, entry):
    function = {**FOLLOWED, **NAMED}[kind]
    with pytest.raises(InputError, match="no value is baked in there"):
        warnings_of(path, function, None, None, accept=entry.format(place(function).split(":")[1]))
    assert list(path.parent.iterdir()) == []


def test_a_graph_that_is_wrong_for_no_known_line_is_not_written(path):
    def function(x):
        return x + (x.shape[3] % 2 if torch.jit.is_tracing() else 0)

    error = refusal(path, function)
    assert "x:1x3x15x19" in error.cause and "--multiple-of x:3=4" in error.remedy


def test_an_axis_that_cannot_be_checked(path):
    with pytest.raises(ExportError, match="axis 2 of x cannot be checked"):
        warnings_of(path, lambda x: x + (-((12.0 - x.new_ones(x.shape[2]).sum()) ** 2)).sqrt())


def test_a_tensor_inside_an_object_is_refused_if_it_is_read(path):
    example = randn(2, 3), SimpleNamespace(mask=randn(2, 3), gain=2)
    options = {"input_names": ["x"], "exporter": "tracing"}
    with pytest.raises(InputError, match=r"reads input_1\.mask"):
        export(Calls(lambda x, extra: x * extra.mask), example, path, **options)
    export(Calls(lambda x, extra: x * extra.gain), example, path, **options)
    assert_computes(path, lambda x: 2 * x, randn(2, 3))


class Smoothed(nn.Module):
    last = None

    def forward(self, x):
        self.last = x if self.last is None else (self.last + x) / 2
        return self.last + 1


def test_state_between_calls_is_refused(path):
    with pytest.raises(ExportError, match="keeps state between calls, in last"):
        export(Smoothed(), randn(1, 3, 12, 16), path)


def test_fp16_that_overflows_at_a_made_up_size_is_refused(path, monkeypatch):
    monkeypatch.setattr(overflow, "_growth", lambda _: {})  # which would keep the sums in FP32
    gram = Calls(lambda x: (rows := x.flatten(2)) @ rows.transpose(1, 2) / 1000 @ rows)
    with pytest.raises(ExportError, match="do not fit FP16"):
        warnings_of(path, gram, 8 + torch.rand(1, 3, 4, 6), fp16=True)


def caught(x):
    try:
        assert x.shape[2] < 100
    except AssertionError:
        return x * 2
    return x + 1


def check_range(x):
    if x.max() > 50:
        x /= 255


def corrected(x):
    check_range(y := x + 1)
    return y


@pytest.mark.parametrize(
    ("function", "line"), [(caught, (caught, 2)), (corrected, (check_range, 1))]
)
def test_what_only_looks_like_a_check(path, function, line):
    assert place(*line) in refusal(path, function).cause


def checks(x):
    assert x.shape[2] < 4000 and x.isfinite().all()
    tall = int(x.shape[2]) > 3000
    if tall or x.shape[0] > 100:
        raise ValueError(f"too large: {x.shape}")
    if x.max() > 50:
        print("Is it normalised?", x.max().item())
    torch._assert(x.shape[3] > 2, "too narrow")
    if x.shape[3] < 4000:
        return x + 1
    else:
        raise ValueError("too wide")


def static_axes(x):
    y = functional.avg_pool2d(x, 2).flatten(2)
    if y.shape[1] == 3 and x.numel() > 0 and x.shape[0] == y.shape[0]:
        return sum(y[:, channel] for channel in range(y.shape[1])) * int(x.size(1))
    return y


def needless_crop(x):
    extra = (x.shape[3] + 1) % 4
    y = functional.pad(x, (0, extra)).cos()
    return y[..., : x.shape[3]] if extra > 0 else y


def needless_padding(x):
    right = -x.shape[3] % 4
    return (functional.pad(x, (0, right)) if right > 0 else x).cos()


def sizes_as_a_tensor(x):
    """As mmdet's DINO has its levels' sizes."""
    _, channels, _, _ = torch._shape_as_tensor(x)
    y = x[:, : channels - 1]
    return y if y.shape[1] == 2 else -y


def never(x):
    return x * 2 if (8 - x.shape[3] % 8) % 8 > 7 else x + 1


@pytest.mark.parametrize(
    "function", [checks, static_axes, needless_crop, needless_padding, sizes_as_a_tensor, never]
)
def test_no_false_alarm(path, function):
    assert warnings_of(path, function) == []
    assert_computes(path, function, randn(2, 3, 21, 9))


def test_a_branch_on_an_axis_that_is_not_dynamic(path):
    assert warnings_of(path, NAMED["the orientation"], axes={"x": [0]}) == []


def test_an_input_that_only_python_reads_is_refused(path):
    def function(x, y):
        return x + 1 if y.any() else x - 1

    with pytest.raises(ExportError, match=rf"(?s)reads the input y.*{place(function, 1)}"):
        warnings_of(path, function, (randn(2), torch.tensor([True])), None)


def test_strict_writes_nothing(path):
    with pytest.raises(ExportError, match="No deformable layer"):
        export(Calls(torch.sin), randn(1, 3, 4, 4), path, strict=True)
    assert list(path.parent.iterdir()) == []
    plain = Calls(lambda x: deform_conv(x, x[:, :2], torch.ones(2, 3, 1, 1)))
    assert export(plain, randn(1, 3, 4, 4), path, strict=True).warnings == []


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: x * (x > 9), "is 0.0 throughout"),
        (lambda x: x[:, :0], "is empty"),
        (lambda x: x * 0 + torch.arange(16), "other input values"),
    ],
)
def test_a_reference_that_proves_nothing(path, function, text):
    (warning,) = warnings_of(path, function, randn(1, 3, 12, 16).abs(), None)
    assert text in warning


def test_ties_and_nan_at_made_up_inputs_are_no_fault(path):
    def best(x):
        """Every added row repeats a score, and tells which of the two was taken."""
        return x.flatten(1).topk(9)[1].float()

    assert warnings_of(path, best) == []
    assert warnings_of(path, lambda x: x + (13.0 - x.new_ones(x.shape[2]).sum()).sqrt()) == []


def test_fresh_values_stay_valid():
    camera = torch.eye(4) + functional.pad(500 * torch.rand(2, 3, 4), (0, 0, 0, 1))
    kept = {"ids": torch.arange(40)[None], "mask": randn(2, 9, 9).sign().relu(), "camera": camera}
    points = functional.pad(torch.rand(2, 50, 3), (0, 1), value=1)
    example = {name: x.numpy() for name, x in {**kept, "points": points}.items()}
    *same, moved = map(torch.from_numpy, InputGenerator(example, {}).fresh({}).values())
    assert all(map(torch.equal, same, kept.values()))
    assert (moved[..., :3] != points[..., :3]).all()
    assert moved.min() >= 0 and (moved[..., 3] == 1).all()


@pytest.mark.parametrize(
    ("function", "rows", "tied"),
    [
        (lambda x, y: x + y.sum(0) / y.shape[0], 5, False),
        (lambda x, y: (x + y) / y.shape[0], 1, False),
        (lambda x, y: torch.cat([x, y], 1), 3, True),
    ],
)
def test_unnamed_first_axes_are_one_only_if_they_must_be(path, function, rows, tied):
    assert warnings_of(path, function, (randn(2, 8), randn(2, 8)), {"x": [0], "y": [0]}) == []
    inputs = load_model(path).graph.input
    assert (len({value.type.tensor_type.shape.dim[0].dim_param for value in inputs}) == 1) == tied
    assert_computes(path, function, randn(3, 8), randn(rows, 8))


def test_examples_are_checked_and_saved_in_order(path):
    first, *more = randn(4, 1, 3, 12, 16)
    assert warnings_of(path, torch.sin, first, examples=more) == []
    saved = [case.inputs["x"] for case in examples.load(path).cases]
    np.testing.assert_array_equal(saved[:4], [first, *more])
    assert [array.shape for array in saved[4:]] == [(2, 3, 14, 20)]

    function = NAMED["a branch on values"]
    with pytest.raises(ExportError, match=rf"(?s)At example 3 .*{place(function)}"):
        warnings_of(path, function, first, examples=[more[0], 255 * more[1]])


@pytest.mark.parametrize(
    ("further", "message"),
    [
        ([(randn(1, 5), 2)], r"In example 2, x has the shape \[1, 5\]"),
        ([(randn(1, 4), 2), (randn(1, 4), 3)], r"example 3 has the arguments \[3\]"),
        ([(torch.ones(1, 4, dtype=torch.long), 2)], "example 2 holds torch.int64"),
        (randn(3, 1, 4), "must be a list"),
    ],
)
def test_examples_of_another_form(path, further, message):
    with pytest.raises(InputError, match=message):
        export(Calls(torch.mul), (randn(1, 4), 2), path, input_names=["x"], examples=further)


@pytest.mark.parametrize("exporting", [False, True])
def test_out_of_memory_is_named(path, exporting):
    def function(x):
        if torch.onnx.is_in_onnx_export() == exporting:
            torch.empty(1 << 60, dtype=torch.uint8)
        return x + 1

    with pytest.raises(ResourceError, match="out of memory"):
        export(Calls(function), randn(2), path)


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("as_input", [False, True])
def test_a_fusion_is_not_misled_by_square_examples(path, as_input, swapped):
    """The plugin divides offsets by (w, h). A model that divides by (h, w) must stay unfused."""

    def attend(value, shapes, offsets, centres):
        places = centres + offsets / (shapes if swapped else shapes[:, [1, 0]])[0]
        return deform_attn(value, shapes, places, torch.ones_like(places[..., 0]))

    def from_map(x, *rest):
        value = x.flatten(2).transpose(1, 2)[:, :, None]
        return attend(value, torch.tensor([list(x.shape[2:])]), *rest)

    def inputs(height, width):
        x, rest = randn(1, 4, height, width), (randn(1, 5, 1, 3, 2), torch.rand(1, 5, 1, 1, 2))
        value = x.flatten(2).transpose(1, 2)[:, :, None].contiguous()
        return (value, torch.tensor([[height, width]]), *rest) if as_input else (x, *rest)

    model = Calls(attend if as_input else from_map)
    axes = {"input_0": [1] if as_input else [2, 3]}
    report = export(model, inputs(6, 6), path, dynamic_axes=axes, second_inputs=inputs(8, 8))
    assert report.warnings == []
    assert_computes(path, model, *inputs(4, 9))
    (node,) = [n for n in load_model(path).graph.node if n.op_type == "TrtDeformAttn"]
    assert len(node.input) == (4 if swapped else 5)
