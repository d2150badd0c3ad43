"""Small ONNX graphs for the tests, and ways to check them without the code under test."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from trt_deform.operators import nodes


class Net:
    """Builds a graph from `net.Op(inputs, attribute=...)` calls, and keeps an example input."""

    def __init__(self, opset=17, seed=0, dtype=np.float32):
        self.opset, self.dtype, self.rng = opset, dtype, np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.feeds = [], [], [], {}

    def random(self, *shape, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(self.dtype)

    def input(self, name, array, dynamic=None):
        """`dynamic` maps axes to their names."""
        shape = [(dynamic or {}).get(axis, size) for axis, size in enumerate(array.shape)]
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        self.feeds[name] = array
        return name

    def op(self, op, *inputs, outputs=1, domain="", **attributes):
        names = [self._name(value) for value in inputs]
        name = f"{op}{len(self.nodes)}"
        results = [f"{name}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def plugin(self, op, *inputs, **attributes):
        fields = {"plugin_version": "1", "plugin_namespace": "", **attributes}
        return self.op(op, *inputs, domain=nodes.DOMAIN, **fields)

    def __getattr__(self, op):
        return lambda *inputs, **attributes: self.op(op, *inputs, **attributes)

    def size(self, tensor, axis):
        return self.Gather(self.Shape(tensor), [axis])

    def view(self, tensor, *dims):
        parts = [dim if isinstance(dim, str) else [dim] for dim in dims]
        return self.Reshape(tensor, self.Concat(*parts, axis=0))

    def linear(self, x, inputs, outputs, scale=1.0):
        weight = self.random(inputs, outputs, scale=scale / inputs**0.5)
        return self.Add(self.MatMul(x, weight), self.random(outputs, scale=0.1))

    def conv(self, x, inputs, outputs, scale=1.0):
        weight = self.random(outputs, inputs, 3, 3, scale=scale / (9 * inputs) ** 0.5)
        return self.Conv(x, weight, self.random(outputs, scale=0.1), pads=[1] * 4)

    def model(self, *outputs, dtype=None):
        """The outputs are named y, y1, y2, …"""
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        names = [f"y{index or ''}" for index in range(len(outputs))]
        last = [helper.make_node("Identity", [a], [b], b) for a, b in zip(outputs, names)]
        infos = [helper.make_tensor_value_info(name, code, None) for name in names]
        graph = helper.make_graph(self.nodes + last, "net", self.inputs, infos, self.constants)
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid(domain, 1) for domain in domains]
        opsets.insert(0, helper.make_opsetid("", self.opset))
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        if array.dtype.kind == "f" and not isinstance(value, (np.ndarray, np.generic)):
            array = array.astype(self.dtype)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name


def run(model, feeds):
    """The outputs of a standard model, straight from onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def error(actual, expected):
    assert actual.shape == expected.shape
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def ops(model):
    return Counter(node.op_type for node in model.graph.node)


def pinned_ops(model):
    return Counter(n.op_type for n in model.graph.node if n.name.startswith(nodes.FP32_PREFIX))


def attributes(model, op):
    (node,) = [node for node in model.graph.node if node.op_type == op]
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def image_readers(model):
    """The ops that read the frame node's image."""
    (image,) = [node.output[0] for node in model.graph.node if node.op_type == nodes.FRAME]
    return [node.op_type for node in model.graph.node if image in node.input]


def input_types(model, op):
    """The numpy names of the input types of the one `op` node, by onnx's own inference."""
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    infos = [*graph.input, *graph.value_info, *graph.output]
    codes = {info.name: info.type.tensor_type.elem_type for info in infos}
    codes.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
    (node,) = [node for node in graph.node if node.op_type == op]
    return [helper.tensor_dtype_to_np_dtype(codes[name]).name for name in node.input]
