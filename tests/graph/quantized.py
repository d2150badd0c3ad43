"""A small network to quantize, and ways to look at Q/DQ graphs without the code under test."""

import numpy as np
import onnx
import onnxruntime

from trt_deform.operators import nodes
from trt_deform_export.graph.pipeline import lower_model

from .build import Net

SHAPE = (1, 3, 16, 16)


def network(opset=17, dynamic=None):
    """Each kind of neighbour that a convolution has in a detector."""
    net = Net(opset)

    def named(name, tensor):
        net.nodes[-1].name = name
        return tensor

    def conv(name, x, inputs, outputs):
        return named(f"/{name}/Conv", net.conv(x, inputs, outputs))

    stem = net.Relu(conv("stem", net.input("x", net.random(*SHAPE), dynamic), 3, 32))
    pooled = net.MaxPool(stem, kernel_shape=[2, 2], strides=[2, 2])
    branch = conv("block/conv10", net.Relu(conv("block/conv1", pooled, 32, 32)), 32, 32)
    block = net.Relu(named("residual", net.Add(branch, pooled)))
    joined = net.Concat(net.Resize(block, "", np.float32([1, 1, 2, 2])), stem, axis=1)
    neck = conv("neck", joined, 64, 32)
    filters = net.random(32, 3, 3, 32, scale=1 / 17)
    moved = net.plugin(nodes.CONV, neck, conv("offset", neck, 32, 18), filters, padding=[1] * 4)
    features = net.Relu(conv("head", moved, 32, 32))
    rows = net.Transpose(net.Reshape(features, [0, 32, -1]), perm=[0, 2, 1])
    product = named("/fc/MatMul", net.MatMul(rows, net.random(32, 16, scale=0.2)))
    return net.model(product, conv("heat", features, 32, 2))


def neck(size=64):
    """Two DCNv2 layers between two convolutions, as in CenterNet."""
    net = Net()
    x = net.Relu(net.conv(net.input("x", net.random(1, 32, size, size)), 32, 64))
    for _ in range(2):
        filters, options = net.random(64, 3, 3, 64, scale=0.1), {"mask_mode": 2, "mask_sigmoid": 1}
        x = net.plugin(
            nodes.CONV,
            x,
            net.conv(x, 64, 27),
            filters,
            net.random(64, scale=0.1),
            padding=[1] * 4,
            relu=1,
            **options,
        )
    return net.model(net.conv(x, 64, 32))


def encoder():
    """Attention among the pixels of a map, between its two projections."""
    net, side = Net(), 16
    rows = net.input("x", net.random(1, side * side, 64))
    value = net.Reshape(net.linear(rows, 64, 64), [1, -1, 2, 32])
    places = net.Reshape(net.linear(rows, 64, 24), [1, -1, 2, 12])
    centres = np.float32(np.indices((side, side)).T.reshape(1, -1, 1, 2) + 0.5) / side
    options = {"points": [4], "reference_mode": 1, "packed": 1, "softmax": 1}
    y = net.plugin(nodes.ATTN, value, np.int32([[side, side]]), places, centres, **options)
    return net.model(net.linear(y, 64, 64))


def inputs(count, seed=1, shape=SHAPE):
    return np.random.default_rng(seed).standard_normal((count, *shape[1:])).astype(np.float32)


def pairs(model):
    """For each node, the scale of each input that comes straight from Q and DQ, by position."""
    made = {name: node for node in model.graph.node for name in node.output}
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    found = {}
    for node in model.graph.node:
        for index, name in enumerate(node.input):
            if name in made and made[name].op_type == "DequantizeLinear":
                second, first = made[name], made[made[name].input[0]]
                scale, zero = (constants[each] for each in second.input[1:])
                if first.op_type in (*nodes.INT8, nodes.FRAME):
                    assert {a.name: a.f for a in first.attribute}["output_scale"] == scale
                else:
                    assert first.op_type == "QuantizeLinear"
                    assert np.array_equal(constants[first.input[1]], scale)
                assert (scale.dtype, zero.dtype, zero.any()) == ("float32", "int8", False)
                key = node.name if node.op_type in ("Conv", "MatMul", "Add") else node.op_type
                found.setdefault(key, {})[index] = scale
    return found


def on_integers(model, feeds):
    """The outputs by name from onnxruntime's own INT8 kernels, which its optimiser puts in."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    lowered = lower_model(model)
    lowered.ir_version = 9
    session = onnxruntime.InferenceSession(lowered.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))
