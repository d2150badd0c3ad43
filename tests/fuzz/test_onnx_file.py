"""The protobuf reader, and what reads and edits ONNX files with it, against onnx's own writer."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import example, given, reject
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tests import released
from trt_deform.formats import fp16_conversion, onnx_file, protobuf, repairs

from .damage import damaged
from .harness import examples, read_or_refused, written

WEIGHTS = np.arange(4, dtype="<f4")


def value(name, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, [2, 2])


def model_of(nodes, constants=(), metadata=None):
    graph = helper.make_graph(nodes, "g", [value("x")], [value(nodes[-1].output[0])], constants)
    model = helper.make_model(graph)
    helper.set_model_props(model, metadata or {})
    return model


def external(**where):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2, 2])
    tensor.data_location = TensorProto.EXTERNAL
    for key, text in {"location": "weights", "offset": "0", **where}.items():
        tensor.external_data.add(key=key, value=text)
    return tensor


def product_with(constant):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    return model_of(nodes, [constant]).SerializeToString()


def every_feature():
    """Small, so that most damage hits its structure and not its weights."""
    node, raw = helper.make_node, numpy_helper.from_array(WEIGHTS.reshape(2, 2), "raw")
    branch = helper.make_graph([node("Selu", ["c"], ["s"], alpha=1.5)], "b", [], [value("s")])
    nodes = [
        node("MatMul", ["x", "w"], ["a"], "first"),
        node("Einsum", ["a", "raw"], ["b"], equation="IJ,JK->IK"),
        node("Add", ["b", "listed"], ["c"]),
        node("Constant", [], ["k"], value=helper.make_tensor("", TensorProto.INT64, [], [-1])),
        node("Constant", [], ["half"], value=numpy_helper.from_array(np.float32(0.5))),
        node("Cast", ["k"], ["flag"], to=TensorProto.BOOL),
        node("If", ["flag"], ["d"], then_branch=branch, else_branch=branch),
        node("Mul", ["d", "half"], ["e"]),
        node("Transpose", ["e"], ["y"], perm=[1, 0]),
    ]
    constants = [external(), raw, helper.make_tensor("listed", TensorProto.FLOAT, [2], [1, 2])]
    return model_of(nodes, constants, {"key": "value"}).SerializeToString()


VALID = [every_feature(), (released.FOLDER / "f4288ae/aggregate.onnx").read_bytes()]


@pytest.fixture
def path(tmp_path):
    WEIGHTS.tofile(tmp_path / "weights")
    return tmp_path / "m.onnx"


def as_the_builder_does(path):
    data = path.read_bytes()
    read_or_refused(onnx_file.metadata, path)
    repaired = read_or_refused(repairs.repaired, data)
    outline = read_or_refused(onnx_file.read, path)
    if outline:
        assert onnx_file.read(path, repaired).outer_ops == outline.outer_ops
        read_or_refused(fp16_conversion.converted, path)
    return outline


@pytest.mark.parametrize("data", VALID, ids=["every feature", "released"])
def test_the_undamaged_files_are_read(path, data):
    assert as_the_builder_does(written(path, data)).nodes


@examples(200)
@given(damaged(st.sampled_from(VALID)) | st.binary(max_size=40))
def test_a_damaged_file_is_read_or_refused(path, data):
    as_the_builder_does(written(path, data))


def _messages(message):
    yield message
    for field, held in message.ListFields():
        for child in (
            ([held] if hasattr(held, "ListFields") else held) if field.message_type else ()
        ):
            yield from _messages(child)


@st.composite
def miswritten(draw):
    """Sound protobuf in which one field is missing, is another value or has another type."""
    model = onnx.load_model_from_string(draw(st.sampled_from(VALID)))
    random = draw(st.randoms(use_true_random=True))
    message = random.choice([each for each in _messages(model) if each.ListFields()])
    field, _ = random.choice(message.ListFields())
    if draw(st.integers(0, 3)):
        message.ClearField(field.name)
    odd = st.sampled_from(["", "x", "y", "-1", "1e3", "9" * 30, "a" * 300, "\0", "Cast", "Conv"])
    values = draw(st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 24) | odd, max_size=2))
    try:
        message.MergeFromString(protobuf.field(field.number, *values))
    except DecodeError:
        reject()
    return model.SerializeToString()


@examples(150)
@given(miswritten())
@example(product_with(external(offset="-1")))
@example(product_with(external(location="a" * 300)))
def test_a_miswritten_file_is_read_or_refused(path, data):
    as_the_builder_does(written(path, data))


integers, floats = st.integers(-(2**63), 2**63 - 1), st.floats(width=32, allow_nan=False)
words = st.text(max_size=6)
lists = st.lists(integers, min_size=1, max_size=4) | st.lists(floats, min_size=1, max_size=4)
attributes = st.dictionaries(words.map("a{}".format), integers | floats | words | lists, max_size=3)


@examples(30)
@given(
    st.lists(st.tuples(words, words, attributes), min_size=1, max_size=3),
    st.dictionaries(words, words),
)
def test_what_onnx_wrote_is_read_back(path, described, metadata):
    nodes = []
    for index, (name, op, given_attributes) in enumerate(described):
        nodes.append(helper.make_node(op, ["x"], [f"y{index}"], name, **given_attributes))
    onnx.save(model_of(nodes, metadata=metadata), path)
    assert [(n.name, n.op, n.attributes) for n in onnx_file.read(path).nodes] == described
    assert onnx_file.metadata(path) == metadata


@examples(30)
@given(words, st.lists(st.integers(0, 2**63 - 1), max_size=4), st.binary(max_size=200), words)
def test_onnx_reads_what_was_written_and_edited(name, dims, raw, renamed):
    data = protobuf.field(8, name) + protobuf.field(1, *dims) + protobuf.field(9, raw)
    assert TensorProto.FromString(data) == TensorProto(name=name, dims=dims, raw_data=raw)
    edited = protobuf.edited({8: lambda _: renamed.encode(), 9: lambda _: None}, memoryview(data))
    assert TensorProto.FromString(bytes(edited)) == TensorProto(name=renamed, dims=dims)
