"""IPluginV3 in Python, over the C ABI: for TensorRT from pip, which has no headers."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import TYPE_CHECKING, Callable, Iterator, Sequence

import numpy as np

from trt_deform.errors import PluginError, SetupError
from trt_deform.operators import nodes

from . import abi, plugin_fields
from .plugin_fields import Fields

if TYPE_CHECKING:
    import tensorrt

    _Descriptions = Sequence[tensorrt.PluginTensorDesc]
    _Ranges = Sequence[tensorrt.DynamicPluginTensorDesc]

OnError = Callable[[str], None]

_TYPES = {"FLOAT": abi.FLOAT, "HALF": abi.HALF, "INT32": abi.INT32, "INT8": abi.INT8}
_FORMATS = {name: getattr(abi, name) for name in ("LINEAR", "HWC8", "CHW32", "CHW4", "CHW2")}
_PARSER_FIELDS = ("plugin_version", "plugin_namespace")

# TensorRT's registry does not own its creators.
_registered: list[_Creator] = []


def register(trt: ModuleType, library: abi.Library, report: OnError) -> None:
    """Register a creator for each operator that has none yet."""
    if not hasattr(trt, "IPluginV3"):
        raise SetupError(
            f"The plugin library has no TensorRT adapter, and TensorRT {trt.__version__} "
            "cannot use the one in Python, which needs version 10.",
            "Set TENSORRT_INCLUDE_DIR to a folder of this TensorRT's headers (on a Jetson: "
            "`sudo apt install libnvinfer-dev`), then run `trt-deform plugins`.",
        )
    registry = trt.get_plugin_registry()
    known = {creator.name for creator in _registered}
    for name in library.schemas.keys() - known:
        _registered.append(creator(trt, library, name, report))
        registry.register_creator(_registered[-1], nodes.PLUGIN_NAMESPACE)


def creator(trt: ModuleType, library: abi.Library, op: str, report: OnError) -> _Creator:
    """An IPluginCreatorV3One. `report` gets the cause and remedy of a failure, on two lines."""
    return _classes(trt)[0](trt, library, op, report)


@functools.lru_cache(maxsize=None)
def _classes(trt: ModuleType) -> tuple[type[_Creator], type[_Plugin]]:
    """The creator's and the plugin's class, which can only be derived once TensorRT is imported."""
    capabilities = trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime
    return (
        type("Creator", (_Creator, trt.IPluginCreatorV3One), {}),
        type("Plugin", (_Plugin, trt.IPluginV3, *capabilities), {}),
    )


def _tensor(desc: tensorrt.PluginTensorDesc, dims: tensorrt.Dims | None = None) -> abi.Tensor:
    return abi.Tensor.of(
        tuple(desc.dims if dims is None else dims),
        _TYPES.get(desc.type.name, abi.OTHER_TYPE),
        _FORMATS.get(desc.format.name, abi.OTHER_FORMAT),
    )


def _bound(descs: _Ranges, which: str) -> list[abi.Tensor]:
    return [_tensor(dynamic.desc, getattr(dynamic, which)) for dynamic in descs]


class _Creator:
    def __init__(self, trt: ModuleType, library: abi.Library, op: str, report: OnError) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.trt, self.library, self.report = trt, library, report
        self._read = plugin_fields.reader(trt)
        self.name = op
        self.plugin_version = nodes.PLUGIN_VERSION
        self.plugin_namespace = nodes.PLUGIN_NAMESPACE
        schema = library.schemas[op]
        self._fields = Fields(trt, {name: np.empty(0, kind) for name, kind in schema.items()})
        self.field_names = self._fields.collection

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """The bindings turn an exception into a status and drop its text, so pass that on."""
        try:
            yield
        except PluginError as error:
            self.report(f"{error.cause}\n{error.remedy}")
            raise

    def create_plugin(
        self,
        name: str,
        field_collection: tensorrt.PluginFieldCollection,
        phase: tensorrt.TensorRTPhase,
    ) -> _Plugin | None:
        building = phase == self.trt.TensorRTPhase.BUILD
        try:
            with self.reporting():
                values = self._values(name, field_collection)
                op = self.library.create(self.name, values, name, building)
        except PluginError:
            return None
        return _classes(self.trt)[1](self, op, _timing_cache_id(op))

    def _values(self, layer: str, fields: tensorrt.PluginFieldCollection) -> dict[str, np.ndarray]:
        values = {}
        for field in fields:
            if field.name in _PARSER_FIELDS or not field.size:
                continue
            if field.type.name not in ("INT32", "INT64", "FLOAT32"):
                raise PluginError(
                    f"{layer}: the attribute {field.name} holds {field.type.name}, not numbers.",
                    "Export the model again.",
                )
            values[field.name] = self._read(field)
        return values


def _timing_cache_id(op: abi.Op) -> str:
    """What decides a new layer's speed, but for the shapes and formats, which TensorRT adds.

    The stored fields are every attribute and the block size asked for, from wherever it came.
    The library's build is part of it because a cache file outlives an upgrade.
    """
    fields = {name: values.tobytes().hex() for name, values in op.stored_fields().items()}
    device = [os.environ.get(name) for name in ("TRT_DEFORM_FORCE_PATH", "TRT_DEFORM_SM_COUNT")]
    key = json.dumps([op.name, fields, op.library.info, device], sort_keys=True)
    return hashlib.sha256(key.encode()).hexdigest()


class _Plugin:
    def __init__(self, creator: _Creator, op: abi.Op, timing_cache_id: str) -> None:
        for interface in type(self).__bases__[1:]:
            interface.__init__(self)  # type: ignore[misc]
        self.creator, self.op = creator, op
        self._configured = True
        self.num_outputs = op.output_count
        self.timing_cache_id = timing_cache_id
        self.plugin_name = op.name
        self.plugin_version = nodes.PLUGIN_VERSION
        self.plugin_namespace = nodes.PLUGIN_NAMESPACE

    def get_capability_interface(self, _: tensorrt.PluginCapabilityType) -> _Plugin:
        return self

    def clone(self) -> _Plugin:
        return type(self)(self.creator, self.op.clone(), self.timing_cache_id)

    def attach_to_context(self, _: tensorrt.IPluginResourceContext) -> _Plugin:
        return self.clone()

    def get_output_data_types(
        self, input_types: Sequence[tensorrt.DataType]
    ) -> list[tensorrt.DataType]:
        types = {code: getattr(self.creator.trt.DataType, name) for name, code in _TYPES.items()}
        rules = map(self.op.output_rule, range(self.op.output_count))
        return [types.get(code, input_types[0]) for code, _ in rules]

    def get_output_shapes(
        self,
        inputs: Sequence[tensorrt.DimsExprs],
        _: Sequence[tensorrt.DimsExprs],
        builder: tensorrt.IExprBuilder,
    ) -> list[tensorrt.DimsExprs] | None:
        trt, outputs = self.creator.trt, []
        for _type, rules in map(self.op.output_rule, range(self.op.output_count)):
            read = [rule for rule in rules if rule.input >= 0]
            if any(r.input >= len(inputs) or r.axis + r.count > len(inputs[r.input]) for r in read):
                self.creator.report(
                    f"A {self.op.name} node lacks an input, or one has too few dimensions.\n"
                    "Check it against docs/plugins.md."
                )
                return None
            outputs.append(trt.DimsExprs(len(rules)))
            for position, rule in enumerate(rules):
                if rule.input < 0:
                    outputs[-1][position] = builder.constant(rule.count)
                    continue
                sizes = [inputs[rule.input][rule.axis + step] for step in range(rule.count)]
                times = functools.partial(builder.operation, trt.DimensionOperation.PROD)
                outputs[-1][position] = functools.reduce(times, sizes)
        return outputs

    def supports_format_combination(self, pos: int, in_out: _Ranges, num_inputs: int) -> bool:
        # The descriptions after `pos` are not initialised yet.
        tensors = [_tensor(dynamic.desc) for dynamic in in_out[: pos + 1]]
        tensors += [abi.Tensor() for _ in in_out[pos + 1 :]]
        return self.op.supports(tensors, num_inputs, pos)

    def configure_plugin(self, inputs: _Ranges, _: _Ranges) -> None:
        # The bindings print a traceback for an exception, so fail in the next call instead.
        self._configured = False
        with suppress(PluginError), self.creator.reporting():
            self.op.configure(*(_bound(inputs, which) for which in ("min", "opt", "max")))
            self._configured = True

    def get_valid_tactics(self) -> list[int] | None:
        return [] if self._configured else None

    def get_workspace_size(self, inputs: _Ranges, _: _Ranges) -> int:
        with suppress(PluginError), self.creator.reporting():
            return self.op.workspace(_bound(inputs, "max"))
        return 0

    def get_fields_to_serialize(self) -> tensorrt.PluginFieldCollection:
        self._stored = Fields(self.creator.trt, self.op.stored_fields())
        return self._stored.collection

    def set_tactic(self, _: int) -> None:
        """There is one tactic: the library tunes the block size itself."""

    def on_shape_change(self, inputs: _Descriptions, _: _Descriptions) -> None:
        with self.creator.reporting():
            self.op.outputs([_tensor(desc) for desc in inputs])

    def enqueue(
        self,
        input_desc: _Descriptions,
        output_desc: _Descriptions,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        given, results = ([_tensor(desc) for desc in each] for each in (input_desc, output_desc))
        with self.creator.reporting():
            self.op.run(given, results, [*inputs, *outputs], workspace, stream)
