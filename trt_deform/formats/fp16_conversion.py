"""Converting an FP32 model to FP16 without onnx, for a strongly typed TensorRT network.

As in a file exported with `fp16=True`, inputs and outputs keep their types, and the pinned nodes
and those around Q/DQ nodes stay FP32. So does every op that is not listed here.
Field numbers are onnx.proto's.
"""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from trt_deform.operators import nodes
from trt_deform.operators.frame import OUTPUT_TYPES
from trt_deform.operators.limits import NodeError
from trt_deform.operators.spec import REAL

from . import onnx_file
from .float_types import DEQUANTIZE, FLOAT16, FLOAT32, LAYERS, Node, in_int8, names
from .protobuf import Bytes, Fields, edited, field, integers, message, text, texts

_COMPARISONS = names("ArgMax ArgMin Equal Greater GreaterOrEqual IsNaN Less LessOrEqual")
#: These have no FP16 form, or would round coordinates in it.
_ONLY_FP32 = names("Celu GridSample Range RoiAlign Upsample")
_ALL, _FIRST = range(1 << 31), (0,)
#: For each op, the places of the inputs that share one type, which is also its float results'.
_OPERANDS: dict[str, Sequence[int]] = {
    **dict.fromkeys(_COMPARISONS, _ALL),
    **dict.fromkeys(_ONLY_FP32, _FIRST),
    **dict.fromkeys(
        names(
            """Abs Acos Acosh Add Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Clip
            Concat Conv ConvTranspose Cos Cosh DepthToSpace Div Einsum Elu Erf Exp Flatten Floor
            Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization HardSigmoid
            HardSwish Hardmax Identity InstanceNormalization LRN LayerNormalization LeakyRelu Log
            LogSoftmax LpNormalization LpPool MatMul Max MaxPool Min Mish Mod Mul Neg PRelu
            Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign
            SpaceToDepth Sqrt Sub Sum Tan Tanh ThresholdedRelu Transpose"""
        ),
        _ALL,
    ),
    **dict.fromkeys(
        names(
            """CumSum Dropout Expand Gather GatherElements GatherND Pow ReduceL1 ReduceL2
            ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
            ReduceSumSquare Reshape Resize ReverseSequence Slice Split Squeeze Tile TopK Trilu
            Unsqueeze"""
        ),
        _FIRST,
    ),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), (0, 2)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (0, 1, 2, 3, 5, 6, 7)),
    "Where": (1, 2),
}
_SEVERAL_RESULTS = names("GRU LSTM RNN Split")
#: These give ordinary numbers, however large those that they read.
_BOUNDED = names("Sigmoid Softmax Tanh")
_MEASURES = names("Shape Size")
_INDEX_TYPES = 6, 7  # INT32 and INT64
_CODES = {"float32": FLOAT32, "float16": FLOAT16}
_LIMITS = np.finfo(np.float16)


def converted(path: Path) -> bytes:
    """The model in `path`, which `onnx_file.read` has found sound, as an FP16 graph."""
    model = memoryview(onnx_file.read_bytes(path))
    return bytes(edited({7: lambda graph: _Converter(graph, path).graph()}, model))


class _Converter:
    """Goes through a graph's nodes once, and knows tensors by the names that the file gives."""

    def __init__(self, data: memoryview, path: Path) -> None:
        self._data, self._path, self._fields = data, path, message(data)
        self._nodes = [onnx_file.read_node(message(node), path) for node in self._fields[1]]
        self._in_int8 = in_int8(self._nodes)
        declared = onnx_file.declared_types(self._fields[11])
        tensors = {text(tensor[8]): tensor for tensor in map(message, self._fields[5])}
        self._constants = {n: tensor for n, tensor in tensors.items() if tensor[2][-1] == FLOAT32}
        #: For each tensor that is FP32 in the file, the type that it has now.
        self._types = {name: FLOAT32 for name, code in declared.items() if code == FLOAT32}
        self._types.update(dict.fromkeys(self._constants, FLOAT32))
        #: Constants, sizes, and arithmetic on those alone. TensorRT has no FP16 shape tensors.
        self._exact = {"", *tensors, *(n for n, code in declared.items() if code in _INDEX_TYPES)}
        #: What was computed from a constant beyond FP16's range, such as a mask.
        self._large: set[str] = set()
        #: The tensors that are read where no cast can be put: they keep their names in FP32.
        self._kept = {*declared, *_read_by_name(self._fields)}
        self._taken = {*self._kept, *tensors, *(n for node in self._nodes for n in node.outputs)}
        self._taken.update(node.name for node in self._nodes)
        #: A tensor's name in each type, where that is not its own name.
        self._forms: dict[tuple[str, int], str] = {}
        self._read: set[str] = set()
        self._new_nodes: list[Bytes] = []
        self._new_constants: list[bytes] = []

    def graph(self) -> bytes:
        for node, data in zip(self._nodes, self._fields[1]):
            self._convert(node, data)

        def if_read(tensor: memoryview) -> memoryview | None:
            name = text(message(tensor)[8])
            return tensor if name in self._read or name in self._kept else None

        # What the file says of the inner tensors' types no longer holds.
        rest = edited({1: _removed, 5: if_read, 13: _removed}, self._data)
        return b"".join([field(1, *self._new_nodes), rest, field(5, *self._new_constants)])

    def _convert(self, node: Node, data: memoryview) -> None:
        fields = message(data)
        domain = text(fields[7])
        standard = domain in ("", "ai.onnx")
        exact = node.op not in LAYERS and domain != nodes.DOMAIN and not onnx_file.subgraphs(fields)
        exact &= node.op in _MEASURES or self._exact.issuperset(node.inputs)
        self._exact.update(node.outputs if exact else ())

        # The type of each input that need not be as in the file, and that of the float results.
        wanted: dict[int, int] = {}
        result = 0
        if domain == nodes.DOMAIN and node.op == nodes.FRAME:
            result = self._image_type(node)
            self._types.update(dict.fromkeys(node.outputs[1:], FLOAT32))
            data = _writing_fp16(data) if result == FLOAT16 else data
        elif domain == nodes.DOMAIN and node.op in nodes.SPECS:
            wanted, result = self._plugin_types(node)
        elif standard and node.op in _OPERANDS:
            wanted, result = self._standard_types(node, exact)
        elif standard:
            result = self._source_type(node, fields)
            if node.op == "Cast" or node.op in _MEASURES:
                wanted = {i: self._types.get(name, 0) for i, name in enumerate(node.inputs)}

        inputs = [self._form(name, wanted.get(i, FLOAT32)) for i, name in enumerate(node.inputs)]
        results = node.outputs if node.op in _SEVERAL_RESULTS else node.outputs[:1]
        if domain == nodes.DOMAIN and node.op == nodes.CHAIN and result:
            specs = nodes.SPECS[node.op].of(node.attributes).outputs()
            self._types.update(dict.fromkeys(node.outputs, FLOAT32))
            results = tuple(name for name, spec in zip(node.outputs, specs) if not spec.dtype)
        self._types.update((name, result) for name in results if name and result)
        renamed = [name for name in results if name in self._kept and name and result == FLOAT16]
        self._forms.update(((name, FLOAT16), self._new_name(name, FLOAT16)) for name in renamed)
        outputs = [self._forms[name, FLOAT16] if name in renamed else name for name in node.outputs]
        rest = bytes(edited({1: _removed, 2: _removed}, data))
        self._new_nodes.append(field(1, *inputs) + field(2, *outputs) + rest)
        for name in renamed:
            self._forms[name, FLOAT32] = name
            self._cast(self._forms[name, FLOAT16], name, FLOAT32)

    def _standard_types(self, node: Node, exact: bool) -> tuple[dict[int, int], int]:
        places = [i for i, name in enumerate(node.inputs) if name and i in _OPERANDS[node.op]]
        if not any(node.inputs[i] in self._types for i in places):
            return {}, 0
        if node.op == "Pow":  # ONNX lets a float exponent's type differ, but TensorRT does not
            places = [i for i, name in enumerate(node.inputs) if name in self._types]
        operands = [node.inputs[i] for i in places]
        for name in operands:  # this tells the type of what an unknown op made
            self._types.setdefault(name, FLOAT32)
        if node.op == "Identity" and operands[0] in self._constants:
            self._constants.update(dict.fromkeys(node.outputs, self._constants[operands[0]]))
        fp32 = self._needs_fp32(node, operands) or exact or node.op in _ONLY_FP32
        if node.op == "Gemm":  # the parser makes FP32 constants of these factors
            fp32 |= any(node.attributes.get(name, 1) != 1 for name in ("alpha", "beta"))
        if node.op in _COMPARISONS:  # which has no pin, so it follows what it reads
            computed = [name for name in operands if name not in self._constants]
            fp32 |= any(self._types[name] == FLOAT32 for name in computed)
        code = FLOAT32 if fp32 else FLOAT16
        return dict.fromkeys(places, code), 0 if node.op in _COMPARISONS else code

    def _image_type(self, frame: Node) -> int:
        """FP16, unless a reader needs FP32; or 0 if the file has another type than FP32."""
        if frame.attributes.get("output_type"):
            return 0
        readers = [node for node in self._nodes if set(frame.outputs[:1]) & set(node.inputs)]
        fp32 = any(node.pinned or node in self._in_int8 for node in [frame, *readers])
        return FLOAT32 if fp32 else FLOAT16

    def _plugin_types(self, node: Node) -> tuple[dict[int, int], int]:
        try:
            operator = nodes.SPECS[node.op].of(node.attributes)
            inputs = operator.by_role(node.inputs)
        except NodeError:  # the plugin will say what is wrong
            return {}, 0
        if node.op == nodes.DECODE:  # which takes its inputs as they are, where it can
            free = [i for i, each in enumerate(operator.inputs()[:-1]) if each.types == REAL]
            return {i: self._types.get(node.inputs[i], FLOAT32) for i in free}, FLOAT32
        first, *_ = operator.inputs()
        operands = [inputs[each.role] for each in operator.inputs() if each.like == first.role]
        if self._needs_fp32(node, [node.inputs[0], *operands]):
            return {}, FLOAT32 if node.inputs[0] in self._types else 0
        spelled = {code: name for name, code in _CODES.items()}
        types = {role: spelled.get(self._types.get(name, 0), "") for role, name in inputs.items()}
        if types[first.role]:
            types[first.role] = "float16"
        elif node.op not in nodes.INT8:
            return {}, 0
        types.update(operator.required_types(types))
        wanted = {i: _CODES[name] for i, name in enumerate(types.values()) if name in _CODES}
        return wanted, wanted.get(0, 0)

    def _source_type(self, node: Node, fields: Fields) -> int:
        """FLOAT32 if that is the result of this node, whose type does not follow its data's."""
        if node.op in (DEQUANTIZE, "CastLike"):
            own = node.attributes.get("output_dtype", FLOAT32)
            return FLOAT32 if own == FLOAT32 and self._types.keys() & node.inputs[1:2] else 0
        if node.op == "Constant" and node.result_type == FLOAT32:
            tensors = [message(part) for each in map(message, fields[5]) for part in each[5]]
            self._constants.update(zip(node.outputs, tensors))
        usual = FLOAT32 if node.op in ("ConstantOfShape", "RandomNormal", "RandomUniform") else 0
        return FLOAT32 if (node.result_type or usual) == FLOAT32 else 0

    def _needs_fp32(self, node: Node, operands: Sequence[str]) -> bool:
        """A file from elsewhere has no pins, so what FP16 cannot hold is also looked for here."""
        if node.pinned or node in self._in_int8:
            return True
        sizes = {name: self._magnitude(name) for name in operands if name in self._constants}
        large = [n for n in operands if n in self._large or sizes.get(n, 0) > float(_LIMITS.max)]
        if node.op in LAYERS:  # whose bias may be next to nothing
            return bool(large)
        if large and node.op not in _BOUNDED and not (node.op == "Div" and operands[-1] in large):
            self._large.update(node.outputs)
        return bool(large) or any(0 < size < float(_LIMITS.tiny) for size in sizes.values())

    def _magnitude(self, constant: str) -> float:
        values = onnx_file.floats(self._constants[constant], self._path)
        return float(np.abs(values[np.isfinite(values)]).max(initial=0))

    def _form(self, name: str, code: int) -> str:
        """The name of a tensor in the type `code`, with whatever that takes added to the graph."""
        if (name, code) not in self._forms and self._types.get(name, code) != code:
            new = self._forms[name, code] = self._new_name(name, code)
            if name in self._constants:
                tensor = self._constants[name]
                values = onnx_file.floats(tensor, self._path).astype("<f2").tobytes()
                header = field(1, *integers(tensor[1])) + field(2, FLOAT16) + field(8, new)
                self._new_constants.append(header + field(9, values))
            else:
                self._cast(name, new, code)
        self._read.add(self._forms.get((name, code), name))
        return self._forms.get((name, code), name)

    def _cast(self, source: str, result: str, code: int) -> None:
        to = _integer_attribute("to", code)
        name = field(3, self._unique(f"cast/{result}"))
        self._new_nodes.append(field(1, source) + field(2, result) + name + field(4, "Cast") + to)

    def _new_name(self, name: str, code: int) -> str:
        return self._unique(f"{name}/fp{16 if code == FLOAT16 else 32}")

    def _unique(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _writing_fp16(frame: memoryview) -> memoryview:
    def if_other(attribute: memoryview) -> memoryview | None:
        return None if text(message(attribute)[1]) == "output_type" else attribute

    new = _integer_attribute("output_type", OUTPUT_TYPES.index("float16"))
    return memoryview(bytes(edited({5: if_other}, frame)) + new)


def _integer_attribute(name: str, value: int) -> bytes:
    return field(5, field(1, name) + field(3, value) + field(20, 2))


def _removed(_: memoryview) -> None:
    return None


def _read_by_name(graph: Fields, nested: bool = False) -> Iterator[str]:
    """A graph's outputs, all that its subgraphs read, and what is read before it is written."""
    yield from (text(message(value)[1]) for value in graph[12])
    later = {name for node in map(message, graph[1]) for name in texts(node[2])}
    for node in map(message, graph[1]):
        yield from (name for name in texts(node[1]) if nested or name in later)
        later.difference_update(texts(node[2]))
        for subgraph in onnx_file.subgraphs(node):
            yield from _read_by_name(message(subgraph), nested=True)
