"""Declared sizes: a baked-in decision must be constant over them, and later steps keep them."""

import ast
import re
import shlex

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.nn import functional

from tests.export.parity import assert_computes
from trt_deform.cli import main
from trt_deform.errors import InputError
from trt_deform.formats import examples, size_rules
from trt_deform.formats.size_rules import Rule
from trt_deform_export import export, lower, quantize, rewrite
from trt_deform_export.graph.ir.storage import load_model
from trt_deform_export.graph.pipeline import run_model

from .test_baked_values import NAMED, refusal, warnings_of


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 32, 1)
        self.last = nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, x):
        if x.shape[3] % 4:
            x = functional.pad(x, (0, 4 - x.shape[3] % 4))
        return self.last(self.conv(x).relu())


def windows(x):
    """Branches on a feature map, whose size follows the input's through a stride."""
    y = functional.max_pool2d(x, 3, 2, 1)
    return y * 2 if y.shape[3] % 8 else y + 1


def many_rows(x):
    y = functional.avg_pool2d(x, 4)
    return y * 2 if y.shape[2] > 100 else y + 1


#: A function, the rules that its error suggests, and the furthest shape that they allow.
SUGGESTED = {
    "remainder": (NAMED["a remainder"], {3: Rule(4)}, (2, 3, 7, 404)),
    "feature map": (windows, {3: Rule(16)}, (2, 3, 9, 48)),
    "threshold": (NAMED["a far threshold"], {2: Rule(most=2000)}, (1, 3, 2000, 3)),
    "strided threshold": (many_rows, {2: Rule(most=403)}, (1, 3, 403, 4)),
    "batch": (NAMED["a large batch"], {0: Rule(most=64)}, (64, 3, 2, 2)),
    "loop": (NAMED["a far loop"], {2: Rule(most=1999)}, (1, 3, 1999, 2)),
    "orientation": (
        NAMED["the orientation"],
        {2: Rule(most=16), 3: Rule(least=16)},
        (1, 3, 16, 16),
    ),
}


@pytest.mark.parametrize("kind", SUGGESTED)
def test_the_suggested_option_works(path, kind):
    function, rules, shape = SUGGESTED[kind]
    (text,) = re.findall(r"refuses the others: (.*) \(--", refusal(path, function).remedy)
    call = ast.parse(f"f({text})", mode="eval").body
    assert (
        warnings_of(path, function, **{k.arg: ast.literal_eval(k.value) for k in call.keywords})
        == []
    )
    found = size_rules.read(path)["x"]
    assert {axis: str(rule) for axis, rule in found.items()} == {
        a: str(r) for a, r in rules.items()
    }
    assert all(size_rules.allow(rules, c.inputs["x"].shape) for c in examples.load(path).cases)
    assert_computes(path, function, randn(shape))


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (NAMED["a remainder"], {"multiple_of": 2}),
        (NAMED["a remainder"], {"multiple_of": {"x": {2: 4}}}),
        (NAMED["a rare remainder"], {"multiple_of": 4}),
        (lambda x: x * 2 if x.shape[3] % 1000 == 0 else x + 1, {"multiple_of": 4}),
        (windows, {"multiple_of": {"x": {3: 8}}}),
        (NAMED["a far threshold"], {"size_range": (None, 2001)}),
        (many_rows, {"size_range": (4, 404)}),
        (NAMED["the orientation"], {"size_range": (8, 17)}),
        (NAMED["a branch on values"], {"multiple_of": 4}),
    ],
)
def test_a_narrowing_that_leaves_both_sides_is_still_refused(path, function, options):
    assert __file__.rpartition("/")[0] in refusal(path, function, **options).cause


def test_a_loop_over_an_axis_exports_once_the_axis_is_fixed(path):
    assert "leave axis 0 of x out of" in refusal(path, NAMED["a loop over the batch"]).remedy


def test_an_example_at_the_top_of_its_range_gets_a_smaller_second_shape(path):
    assert (
        warnings_of(path, torch.sin, randn(2, 3, 16, 16), multiple_of=8, size_range=(1, 16)) == []
    )
    assert examples.load(path).cases[1].inputs["x"].shape == (3, 3, 8, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"multiple_of": 8}, "In the example, axis 2 of x has the size 12.*multiple of 8"),
        ({"multiple_of": 4, "examples": [randn(1, 3, 4, 6)]}, "In example 2, axis 3"),
        ({"size_range": "x:0=2.."}, "axis 0 of x has the size 1.*at least 2"),
        ({"multiple_of": {"y": 4}}, "names 'y'"),
        ({"multiple_of": "x:1=3"}, "no axis 1 of x is dynamic"),
        ({"multiple_of": 4, "axes": {"x": [0]}}, "no axis after the first"),
        ({"multiple_of": 0}, "Cannot use 0"),
        ({"multiple_of": 2.5}, "Cannot use 2.5"),
        ({"size_range": 64}, "a least and a greatest"),
        ({"size_range": "64..8"}, "no size is at least 64 and at most 8"),
        ({"accept": [12]}, "must be a list of lines"),
    ],
)
def test_bad_options(path, options, message):
    with pytest.raises(InputError, match=message):
        warnings_of(path, torch.sin, **options)


def test_the_command_line_takes_what_its_error_suggests(path, capsys):
    command = ["export", f"{__name__}:Padded", "--shapes", "x:1x3x16x32", "--dynamic", "x:2,3"]
    command += ["-o", str(path)]
    assert main(command) == 1 and not path.exists()
    narrowed, accepted = re.findall(r"\((--.*)\)", capsys.readouterr().err)
    assert main([*command, *shlex.split(accepted)]) == 0 and size_rules.read(path) == {}
    assert main([*command, *shlex.split(narrowed)]) == 0
    assert size_rules.read(path) == {"x": {3: Rule(4)}}


def test_later_steps_keep_the_rules_and_obey_them(path):
    export(Padded(), randn(1, 3, 16, 32), path, dynamic_axes={"x": [2, 3]}, multiple_of=4)
    good, bad = (np.random.default_rng(0).normal(size=(8, 1, 3, 8, n)) for n in (12, 13))
    new = path.with_name("new.onnx")
    for step, *more in ([lower], [rewrite], [quantize, [{"x": each} for each in good]]):
        step(path, new, *more)
        assert size_rules.read(new) == {"x": {2: Rule(4), 3: Rule(4)}}
        assert all(case.inputs["x"].shape[3] % 4 == 0 for case in examples.load(new).cases)
    with pytest.raises(InputError, match="cannot be 1x3x8x13"):
        rewrite(path, new, shapes="x:1x3x8x13")
    with pytest.raises(InputError, match="cannot be 1x3x8x13"):
        quantize(path, new, [{"x": each} for each in bad])
    with pytest.raises(InputError, match="cannot be 1x3x8x13"):
        run_model(load_model(path), {"x": bad[0]})
