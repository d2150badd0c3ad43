"""Tiny models for the runner's tests, each with the NumPy function that it computes."""

from dataclasses import dataclass

import numpy as np

from tests.device import onnx_writer
from tests.device.onnx_writer import node
from trt_deform import reference
from trt_deform.formats import examples
from trt_deform.operators import nodes

ATTRIBUTES = {"padding": (1, 1, 1, 1)}
WEIGHT = np.random.default_rng(0).standard_normal((8, 3, 3, 8)).astype(np.float32) / 8
LARGEST_BATCH = 4


def relative_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def convolve(x, offset):
    return reference.compute(nodes.CONV, [x, offset, WEIGHT], ATTRIBUTES)


def conv_inputs(batch=1, seed=0):
    random = np.random.default_rng(seed)
    return {
        "x": random.standard_normal((batch, 8, 5, 6), np.float32),
        "offset": random.standard_normal((batch, 18, 5, 6), np.float32),
    }


def _conv_node(source, output):
    return node(nodes.CONV, [source, "offset", "weight"], [output], **ATTRIBUTES)


def _two_layers(x, offset):
    first = convolve(x, offset)
    second = convolve(first, offset)
    return {"first": first, "second": second, "y": np.maximum(second, 0)}


@dataclass
class Model:
    """`compute` gives the outputs, and the inner tensors too. The axis "n" is the batch."""

    nodes: list
    inputs: dict
    outputs: dict
    compute: object
    plugin_outputs: tuple = ()

    @property
    def shapes(self):
        return {
            name: [(batch, *shape[1:]) for batch in (1, 2, LARGEST_BATCH)]
            for name, (_, shape) in self.inputs.items()
            if "n" in shape
        }

    def write(self, path):
        outputs = {name: (dtype, None) for name, dtype in self.outputs.items()}
        constants = {"weight": WEIGHT} if self.plugin_outputs else {}
        path.write_bytes(onnx_writer.model(self.nodes, self.inputs, outputs, constants))
        return path

    def case(self, inputs):
        tensors = self.compute(**inputs)
        return examples.Case(
            inputs,
            {name: tensors[name] for name in self.outputs},
            {name: examples.sample(tensors[name]) for name in self.plugin_outputs},
        )


_CONV_INPUTS = {"x": ("float32", ("n", 8, 5, 6)), "offset": ("float32", ("n", 18, 5, 6))}
MODELS = {
    "conv": Model(
        [_conv_node("x", "y")],
        _CONV_INPUTS,
        {"y": "float32"},
        lambda x, offset: {"y": convolve(x, offset)},
        ("y",),
    ),
    "layers": Model(
        [_conv_node("x", "first"), _conv_node("first", "second"), node("Relu", ["second"], ["y"])],
        _CONV_INPUTS,
        {"y": "float32"},
        _two_layers,
        ("first", "second"),
    ),
    "image": Model(
        [node("Neg", ["x"], ["y"])],
        {"x": ("float32", ("n", 3, 4, 6))},
        {"y": "float32"},
        lambda x: {"y": -x},
    ),
    "integers": Model(
        [node("Add", ["a", "out"], ["sum"]), node("Sub", ["a", "out"], ["difference"])],
        {"a": ("int32", ("n", 3)), "out": ("int32", ("n", 3))},
        {"sum": "int32", "difference": "int32"},
        lambda a, out: {"sum": a + out, "difference": a - out},
    ),
    "nonzero": Model(
        [node("NonZero", ["x"], ["found"]), node("Cast", ["found"], ["y"], to=1)],
        {"x": ("float32", (2, 50))},
        {"y": "float32"},
        lambda x: {"y": np.array(np.nonzero(x))},
    ),
}


def _normal(*shape):
    return np.random.default_rng(len(shape) + shape[-1]).standard_normal(shape, np.float32)


def _conv(dtype):
    inputs = {name: array.astype(dtype) for name, array in conv_inputs(2).items()}
    return {**inputs, "weight": WEIGHT.astype(dtype)}, ATTRIBUTES


def _aggregate(dtype):
    shapes = {"x": (2, 5, 6, 32), "offset": (2, 5, 6, 36), "mask": (2, 5, 6, 18)}
    attributes = {"padding": (1, 1), "groups": 2, "offset_scale": 1.5}
    return {name: _normal(*shape).astype(dtype) for name, shape in shapes.items()}, attributes


def _attn(dtype):
    inputs = {
        "value": _normal(2, 36, 2, 16).astype(dtype),
        "shapes": np.int32([[5, 6], [2, 3]]),
        "locations": 0.5 + _normal(2, 7, 2, 5, 2) / 3,
        "weights": _normal(2, 7, 2, 5).astype(dtype),
    }
    return inputs, {"points": (3, 2)}


def _multiview(dtype):
    inputs = {
        "features": _normal(2, 72, 32).astype(dtype),
        "shapes": np.int32([[[5, 6], [2, 3]]] * 2),
        "starts": np.int32([[0, 30], [36, 66]]),
        "locations": 0.5 + _normal(2, 7, 3, 2, 2) / 2,
        "weights": _normal(2, 7, 3, 2, 2, 4).astype(dtype),
    }
    return inputs, {}


#: For each operator, a function from a float type to a node's inputs and attributes.
OPERATORS = {
    nodes.CONV: _conv,
    nodes.AGGREGATE: _aggregate,
    nodes.ATTN: _attn,
    nodes.MULTIVIEW: _multiview,
}
