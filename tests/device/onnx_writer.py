"""Just enough protobuf to write small ONNX models where the onnx package is not installed.

Field numbers are those of onnx.proto. A dimension may be a name, which makes it dynamic.
"""

import struct

import numpy as np

from trt_deform.operators import nodes

TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "bool": 9, "float16": 10}


def _varint(number):
    number = int(number) % (1 << 64)
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def _field(number, *values):
    data = b""
    for value in values:
        if isinstance(value, (str, bytes)):
            payload = value.encode() if isinstance(value, str) else value
            data += _varint(number << 3 | 2) + _varint(len(payload)) + payload
        elif isinstance(value, (float, np.floating)):
            data += _varint(number << 3 | 5) + struct.pack("<f", value)
        else:
            data += _varint(number << 3) + _varint(value)
    return data


def _attribute(name, value):
    if isinstance(value, str):
        number, kind = 4, 3
    elif np.ndim(value):
        number, kind = (7, 6) if np.asarray(value).dtype.kind == "f" else (8, 7)
    else:
        number, kind = (2, 1) if isinstance(value, (float, np.floating)) else (3, 2)
    values = value if np.ndim(value) else [value]
    return _field(1, name) + _field(number, *values) + _field(20, kind)


def _initializer(name, array):
    array = np.asarray(array)
    header = _field(1, *array.shape) + _field(2, TYPES[array.dtype.name])
    return header + _field(8, name) + _field(9, array.tobytes())


def _value_info(name, spec):
    dtype, shape = (spec.dtype, spec.shape) if isinstance(spec, np.ndarray) else spec
    tensor = _field(1, TYPES[np.dtype(dtype).name])
    if shape is not None:
        tensor += _field(2, _field(1, *(_field(2 if isinstance(d, str) else 1, d) for d in shape)))
    return _field(1, name) + _field(2, _field(1, tensor))


def node(op, inputs, outputs, name=None, domain="", **attributes):
    """A node, named after its first output. Plugin nodes get their domain and version."""
    if op in nodes.DEFAULTS:
        domain = nodes.DOMAIN
        attributes.update(
            plugin_version=nodes.PLUGIN_VERSION, plugin_namespace=nodes.PLUGIN_NAMESPACE
        )
    return (
        _field(1, *inputs)
        + _field(2, *outputs)
        + _field(3, name or f"{outputs[0]}_node")
        + _field(4, op)
        + _field(5, *(_attribute(*item) for item in attributes.items()))
        + _field(7, domain)
    )


def model(graph_nodes, inputs, outputs, constants=None, opset=16):
    """A model's bytes. `inputs` and `outputs` map names to arrays or to (dtype, shape or None)."""
    graph = (
        _field(1, *graph_nodes)
        + _field(2, "test")
        + _field(5, *(_initializer(*item) for item in (constants or {}).items()))
        + _field(11, *(_value_info(*item) for item in inputs.items()))
        + _field(12, *(_value_info(*item) for item in outputs.items()))
    )
    opsets = ("", opset), (nodes.DOMAIN, nodes.DOMAIN_VERSION)
    imports = _field(8, *(_field(1, domain) + _field(2, version) for domain, version in opsets))
    return _field(1, 8) + _field(7, graph) + imports


def metadata(key, value):
    """Bytes to add to a model's."""
    return _field(14, _field(1, key) + _field(2, value))


def plugin_model(op, inputs, constants=(), attributes=None, dynamic=None):
    """A model of one plugin node named "layer", whose output is "y".

    `inputs` maps names to arrays, in the node's order. Those named in `constants` become
    initializers and the others graph inputs. `dynamic` maps an input's name to {axis: label}.
    """

    def spec(name, array):
        labels = (dynamic or {}).get(name, {})
        return array.dtype, [labels.get(axis, size) for axis, size in enumerate(array.shape)]

    return model(
        [node(op, list(inputs), ["y"], name="layer", **(attributes or {}))],
        {name: spec(name, array) for name, array in inputs.items() if name not in constants},
        {"y": (next(iter(inputs.values())).dtype, None)},
        {name: inputs[name] for name in constants},
    )
