"""Damaged files get one of our errors, or are converted; they never crash or half-write."""

import contextlib
import errno
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.graph import attention, foreign, zoo
from tests.graph.build import Net
from tests.graph.passes.test_lowering import FORMS, single_node
from tests.marks import slow
from trt_deform import Error, InternalError
from trt_deform.errors import InputError
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export import lower, rewrite
from trt_deform_export.graph.ir import storage
from trt_deform_export.graph.ir.storage import load_model
from trt_deform_export.graph.pipeline import lower_model

WILD = [0, -1, 1 << 40, 2.5, float("nan"), "text", [0, 0], [-3, 1], [1] * 7, [1.5, 2.0], [1 << 31]]


def sound_models():
    net = Net(opset=11)
    return [
        net.model(zoo.conv(net)[0]),
        attention.layer(Net(), attention.grid_samples()),
        attention.layer(Net(), attention.plugin, boxes=0.5),
        *(foreign.foreign_model(name)[0] for name in foreign.CASES),
        *(single_node(*form)[0] for form in FORMS[::3]),
    ]


def convert_both_ways(data, folder):
    source, output = folder / "in.onnx", folder / "out.onnx"
    source.write_bytes(data)
    for command in (rewrite, lower):
        output.write_bytes(b"old")
        try:
            command(source, output)
        except InternalError:
            raise
        except Error:
            assert output.read_bytes() == b"old"
        else:
            assert load_model(output).graph.output


def damage(model, rng):
    node = rng.choice(model.graph.node)
    kind = rng.randrange(7)
    if kind == 0 and node.attribute:
        attribute = rng.choice(node.attribute)
        attribute.CopyFrom(helper.make_attribute(attribute.name, rng.choice(WILD)))
    elif kind == 1 and node.attribute:
        del node.attribute[rng.randrange(len(node.attribute))]
    elif kind == 2 and node.input:
        del node.input[rng.randrange(len(node.input))]
    elif kind == 3 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(model.graph.node).output[0]
    elif kind == 4:
        node.op_type = rng.choice([*nodes.DEFAULTS, *(n.op_type for n in model.graph.node), "If"])
    elif kind == 5:
        dims = rng.choice(model.graph.input).type.tensor_type.shape.dim
        rng.choice(dims).dim_value = rng.choice([0, -1, 1, 7, 1 << 40])
    elif model.graph.initializer:
        tensor = rng.choice(model.graph.initializer)
        tensor.raw_data = bytes(rng.choice([0, 255, byte]) for byte in tensor.raw_data)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 4))])
def test_damaged_graphs(tmp_path, seed):
    rng = random.Random(seed)
    models = sound_models()
    for model in models + rng.choices(models[:3], k=15):
        copy = onnx.load_from_string(model.SerializeToString())
        for _ in range(rng.randint(1, 2)):
            damage(copy, rng)
        convert_both_ways(copy.SerializeToString(), tmp_path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(4))
def test_damaged_bytes(tmp_path, seed):
    rng = random.Random(seed)
    for model in sound_models():
        data = bytearray(model.SerializeToString())
        convert_both_ways(data[: rng.randrange(len(data))], tmp_path)
        for _ in range(rng.randint(1, 3)):
            # The nodes come first, and the rest is mostly weights.
            data[rng.randrange(min(len(data), 2000))] = rng.randrange(256)
        convert_both_ways(data, tmp_path)


@pytest.mark.parametrize("op", nodes.DEFAULTS)
def test_a_wild_plugin_attribute_is_named(op):
    for name in nodes.DEFAULTS[op]:
        for value in ("text", float("nan"), -(1 << 30), [-3, 1], 1 << 40):
            net, (attributes, arrays) = Net(), nodes.spec_of(op).self_test("float32")
            inputs = [net.input(f"i{index}", array) for index, array in enumerate(arrays)]
            model = net.model(net.plugin(op, *inputs, **attributes))
            node = model.graph.node[0]
            with contextlib.suppress(StopIteration):
                node.attribute.remove(next(a for a in node.attribute if a.name == name))
            node.attribute.append(helper.make_attribute(name, value))
            with pytest.raises(InputError, match=f"{name} must be"):
                lower_model(model)


def test_a_foreign_node_that_contradicts_its_inputs_is_named(tmp_path):
    model = foreign.foreign_model("ModulatedDeformConv2d")[0]
    (groups,) = [a for a in model.graph.node[0].attribute if a.name == "deformable_group"]
    groups.i = 2
    onnx.save(model, tmp_path / "a.onnx")
    with pytest.raises(InputError, match=r"ModulatedDeformConv2d.*offset must be \[\?, 60, 5, 8\]"):
        rewrite(tmp_path / "a.onnx", tmp_path / "b.onnx")


@pytest.mark.parametrize(
    ("node", "defect"),
    [
        (helper.make_node("Add", ["x"], ["y"]), "cannot have 1 inputs"),
        (helper.make_node("Add", ["x", ""], ["y"]), "lacks its input B"),
        (helper.make_node("Relu", ["x"], ["y", "z"]), "cannot have 2 outputs"),
        (helper.make_node("Cast", ["x"], ["y"]), "lacks its attribute to"),
        (helper.make_node("Softmax", ["x"], ["y"], axis="last"), "axis .* must be of type INT"),
        (helper.make_node("Relu", ["x"], ["y"], "????"), "not UTF-8"),
    ],
)
def test_a_node_that_breaks_its_schema_is_named_on_reading(tmp_path, node, defect):
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2])] for name in "xy")
    model = helper.make_model(helper.make_graph([node], "g", x, y))
    (tmp_path / "a.onnx").write_bytes(model.SerializeToString().replace(b"????", b"\xff" * 4))
    with pytest.raises(InputError, match=f"not a sound ONNX file: .*{defect}"):
        load_model(tmp_path / "a.onnx")


def test_files_that_are_no_model(tmp_path):
    path = tmp_path / "a.onnx"
    for wrong, message in ((path, "No such file"), (tmp_path, "directory")):
        with pytest.raises(InputError, match=message):
            load_model(wrong)
    path.touch()
    with pytest.raises(InputError, match="is empty"):
        load_model(path)
    with open(path, "wb") as file:
        file.truncate(1 << 31)
    with pytest.raises(InputError, match="limit"):
        load_model(path)


def test_a_linked_model_keeps_its_weights_and_examples_together(tmp_path, monkeypatch):
    def model(value):
        net = Net()
        result = net.model(zoo.conv(net)[0])
        result.graph.initializer.append(numpy_helper.from_array(np.full(999, value), "large"))
        return result

    def fail(*_):
        raise OSError(errno.ENOSPC, "")

    link, folder = tmp_path / "current.onnx", tmp_path / "v1"
    link.symlink_to("v1/m.onnx")
    record = examples.Examples([examples.Case({"x": np.ones(1)}, {})])
    for value in (1, 2):
        storage.save_with_examples(model(value), link, record, external_data=True)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert len(before) == 3
    monkeypatch.setattr(storage, "write_archive", fail)
    with pytest.raises(Error, match="no space"):
        storage.save_with_examples(model(3), link, record, external_data=True)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    assert numpy_helper.to_array(load_model(link).graph.initializer[-1])[0] == 2
    assert examples.load(link)
