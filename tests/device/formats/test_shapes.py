import numpy as np
import pytest

from trt_deform import InputError
from trt_deform.formats import examples, shapes

DECLARED = {"x": (-1, 3, -1, -1), "scale": (2,)}


@pytest.mark.parametrize("text", ["1x3x8x8", "1X3X8X8", "1,3,8,8", " 1, 3, 8, 8 "])
def test_spellings(text):
    assert shapes.parse(text) == {"": (1, 3, 8, 8)}
    expected = {"x": (1, 3, 8, 8), "onnx::Add_0": (1, 3, 8, 8), "7": (2,)}
    assert shapes.parse(f"x:{text},'onnx::Add_0':{text},7:2") == expected


@pytest.mark.parametrize("text", ["", "x", "x:", "x:1x", "x:-1x3", "x:1.5", "x:1,x:2", "x:1,,2"])
def test_nonsense_is_refused(text):
    with pytest.raises(InputError, match="Cannot read the shapes"):
        shapes.parse(text)


def test_the_default_range_spans_the_examples_with_a_notice(tmp_path, caplog):
    onnx = tmp_path / "m.onnx"
    with pytest.raises(InputError, match=r"'x' is dynamic, and .*m\.onnx\.examples\.npz is not"):
        shapes.profile(onnx, DECLARED, {})
    sizes = (1, 3, 8, 8), (2, 3, 6, 12)
    examples.save(onnx, examples.Examples([examples.Case({"x": np.ones(s)}, {}) for s in sizes]))
    assert shapes.profile(onnx, DECLARED, {}) == {
        "x": ((1, 3, 6, 8), (1, 3, 8, 8), (2, 3, 8, 12)),
        "scale": ((2,),) * 3,
    }
    assert "x 1x3x6x8 to 2x3x8x12" in caplog.text


@pytest.mark.parametrize("given", [(1, 3, 8, 8), "1x3x8x8", np.array([[1, 3, 8, 8]] * 3)])
def test_one_shape_is_a_range(given):
    assert shapes.profile("m.onnx", DECLARED, {"x": given})["x"] == ((1, 3, 8, 8),) * 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y": (1,)}, "no input 'y': the inputs are x, scale"),
        ({"": (1,)}, "name is missing"),
        ({"x": (1, 3, 8)}, r"is \?x3x\?x\?, which \(1, 3, 8\) does not fit"),
        ({"x": (1, 4, 8, 8)}, "does not fit"),
        ({"x": [(2, 3, 8, 8), (1, 3, 8, 8), (4, 3, 8, 8)]}, "out of order"),
        ({"x": [(1, 3, 8, 8)] * 2}, "Cannot use"),
        ({"x": (1, 3, 8.5, 8)}, "Cannot use"),
        ({"x": (1, 3, 2**15, 2**15)}, "limit for a tensor"),
    ],
)
def test_wrong_shapes_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        shapes.profile("m.onnx", DECLARED, given)


def test_types():
    text = "1x3:uint8, ids:1,16:int64,int32:4"
    assert shapes.parse_typed(text) == (
        {"": (1, 3), "ids": (1, 16), "int32": (4,)},
        {"": "uint8", "ids": "int64"},
    )
    with pytest.raises(InputError, match="Unknown type"):
        shapes.parse_typed("x:1x3:complex")
    with pytest.raises(InputError, match="only export"):
        shapes.parse("x:1x3:int64")


@pytest.mark.parametrize("names", [("", "x", ""), ("x", "", "x"), ("", "", "x")])
@pytest.mark.parametrize("declared", [DECLARED, {"x": DECLARED["x"]}])
def test_named_and_unnamed_shapes_combine(names, declared):
    sizes = tuple((batch, 3, 8, 8) for batch in (1, 2, 8))
    bounds = shapes.Bounds(*({name: size} for name, size in zip(names, sizes)))
    assert shapes.profile("m.onnx", declared, bounds)["x"] == sizes


def test_an_unnamed_shape_is_for_the_input_that_is_left():
    assert shapes.by_name({"": 1, "a": 2}, ["a", "b"]) == {"b": 1, "a": 2}
    with pytest.raises(InputError, match="every input has one"):
        shapes.by_name({"": 1, "a": 2}, ["a"])


def test_stale_examples_give_no_range(tmp_path):
    onnx = tmp_path / "m.onnx"
    onnx.write_bytes(b"one model")
    examples.save(onnx, examples.Examples([examples.Case({"x": np.ones((1, 3, 8, 8))}, {})]))
    onnx.write_bytes(b"another")
    with pytest.raises(InputError, match="is stale"):
        shapes.profile(onnx, DECLARED, {})
