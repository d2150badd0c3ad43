"""The C ABI of libtrt_deform.so, as plugins/ops/trt_deform.h declares it."""

from __future__ import annotations

import ctypes
import json
import os
import weakref
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_void_p
from typing import Iterator, Mapping, Sequence, TypedDict, Union

import numpy as np

from trt_deform.errors import InputError, PluginError, SetupError
from trt_deform.files import PathLike
from trt_deform.operators.attributes import AttributeValue
from trt_deform.operators.limits import BLOCK_MODES, BLOCK_SIZES, MAX_RANK

ABI_VERSION = 1
FLOAT, HALF, INT32, OTHER_TYPE, INT8 = range(5)
LINEAR, HWC8, OTHER_FORMAT, CHW32, CHW4, CHW2 = range(6)
TYPES: dict[np.dtype, int] = {
    np.dtype("float32"): FLOAT,
    np.dtype("float16"): HALF,
    np.dtype("int32"): INT32,
    np.dtype("int8"): INT8,
}
DTYPES = {code: dtype for dtype, code in TYPES.items()}
_MAX_PLANS = 128
_Attributes = Mapping[str, Union[AttributeValue, np.ndarray]]


class Tensor(ctypes.Structure):
    """A tensor's type, format and logical shape."""

    _fields_ = (
        ("type", c_int32),
        ("format", c_int32),
        ("rank", c_int32),
        ("dims", c_int64 * MAX_RANK),
    )

    @classmethod
    def of(cls, shape: Sequence[int], type: int = FLOAT, format: int = LINEAR) -> Tensor:
        return cls(type, format, len(shape), tuple(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dims[: self.rank])


class DeviceLimits(ctypes.Structure):
    """The limits that launch plans must fit."""

    _fields_ = (
        ("arch", c_int32),
        ("sm_count", c_int32),
        ("threads_per_block", c_int32),
        ("registers_per_block", c_int32),
        ("shared_per_block", c_int32),
    )


class Plan(ctypes.Structure):
    """One way to launch an operator."""

    _fields_ = (
        ("_kernel", ctypes.c_char * 48),
        ("variant", c_int32),
        ("block_size", c_int32),
        ("registers", c_int32),
        ("shared_bytes", c_int32),
        ("blocks", c_int64),
        ("workspace_bytes", c_int64),
    )

    @property
    def kernel(self) -> str:
        return str(self._kernel.decode())


class DimRule(ctypes.Structure):
    """An output dimension: the product of `count` dimensions of an input, from `axis`.

    If `input` is -1, it is `count` itself.
    """

    _fields_ = (("input", c_int32), ("axis", c_int32), ("count", c_int32))


class _Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("type", c_int32), ("count", c_int32), ("data", c_void_p))


class BuildInfo(TypedDict):
    """What a library was compiled from and for. The last two are None without a C++ adapter."""

    abi: int
    sources: str
    archs: list[int]
    cuda: str
    tensorrt: str | None
    adapter: str | None


def block_size_code(block_size: int | str | None) -> int:
    """The ABI's number for a block size as a user gives it."""
    if isinstance(block_size, str) and block_size.isdecimal():
        block_size = int(block_size)
    if block_size in BLOCK_SIZES:
        return int(block_size)  # type: ignore[arg-type]
    if block_size in tuple(BLOCK_MODES):
        return BLOCK_MODES[block_size]  # type: ignore[index]
    raise InputError(
        f"{block_size!r} is not a block size.",
        f"Use auto, default or one of {', '.join(map(str, BLOCK_SIZES))}.",
    )


def fields_of(attributes: _Attributes) -> tuple[ctypes.Array[_Field], dict[str, np.ndarray]]:
    """An array of TdField, and the values that it points to, which the caller must keep."""
    arrays = {}
    for name, value in attributes.items():
        array = np.atleast_1d(value)
        arrays[name] = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
    fields = [_Field(n.encode(), TYPES[a.dtype], a.size, a.ctypes.data) for n, a in arrays.items()]
    return (_Field * len(fields))(*fields), arrays


def _array(tensors: Sequence[Tensor]) -> ctypes.Array[Tensor]:
    return (Tensor * len(tensors))(*tensors)


class Library:
    """A loaded libtrt_deform.so. Loading one that has C++ adapters registers its plugins."""

    def __init__(self, path: PathLike) -> None:
        self.path = os.path.abspath(path)
        try:
            self.dll = ctypes.CDLL(self.path)
            for name in ("td_last_error", "td_build_info", "td_schemas", "td_take_loaded"):
                getattr(self.dll, name).restype = c_char_p
            self.dll.td_run.restype = c_int32  # which a library of an earlier release lacks
        except (OSError, AttributeError) as error:
            raise SetupError(
                f"Cannot load the plugin library {self.path}: {error}",
                "Compile one for this machine with `trt-deform plugins`.",
            ) from error
        self.dll.td_tuning_count.restype = c_int64
        self.info: BuildInfo = json.loads(self.dll.td_build_info())
        self.schemas: dict[str, dict[str, str]] = json.loads(self.dll.td_schemas())

    def check(self, status: int) -> None:
        if status:
            cause, _, remedy = self.dll.td_last_error().decode(errors="replace").partition("\n")
            raise PluginError(cause, remedy)

    def current_device(self) -> DeviceLimits:
        device = DeviceLimits()
        self.check(self.dll.td_current_device(byref(device)))
        return device

    def check_device(self) -> None:
        """Raise unless the library has code for the current device."""
        self.check(self.dll.td_check_device())

    @contextmanager
    def block_size(self, block_size: int | str | None) -> Iterator[None]:
        """Give this block size to the nodes that this thread parses or loads inside the block."""
        self.check(self.dll.td_set_block_size(block_size_code(block_size)))
        try:
            yield
        finally:
            self.dll.td_set_block_size(0)

    def take_loaded(self) -> list[dict[str, str | int]]:
        """The stored plan of each plugin layer that this thread has loaded since the last call."""
        return list(json.loads(self.dll.td_take_loaded().decode(errors="replace")))

    def tuning_count(self) -> int:
        return int(self.dll.td_tuning_count())

    def launch_count(self, dtype: str) -> int:
        """How many times this process has enqueued a deformable plugin on data of this type."""
        self.dll.td_launch_count.restype = c_int64
        return int(self.dll.td_launch_count(TYPES[np.dtype(dtype)]))

    def create(
        self, op: str, attributes: _Attributes, layer: str = "", building: bool = True
    ) -> Op:
        fields, _alive = fields_of(attributes)
        handle = c_void_p()
        self.check(
            self.dll.td_create(
                op.encode(), layer.encode(), fields, len(fields), int(building), byref(handle)
            )
        )
        return Op(self, op, handle)


class Op:
    """One operator with its attributes. Addresses and streams are integers."""

    def __init__(self, library: Library, name: str, handle: c_void_p) -> None:
        self.library = library
        self.name = name
        self._handle = handle
        weakref.finalize(self, library.dll.td_destroy, handle).atexit = False

    def _call(self, function: str, *arguments: object) -> None:
        self.library.check(getattr(self.library.dll, function)(self._handle, *arguments))

    def clone(self) -> Op:
        handle = c_void_p()
        self._call("td_clone", byref(handle))
        return Op(self.library, self.name, handle)

    def stored_fields(self) -> dict[str, np.ndarray]:
        fields, count = POINTER(_Field)(), c_int32()
        self._call("td_stored_fields", byref(fields), byref(count))
        return {
            f.name.decode(): np.frombuffer(ctypes.string_at(f.data, 4 * f.count), DTYPES[f.type])
            for f in fields[: count.value]
        }

    @property
    def output_count(self) -> int:
        return int(self.library.dll.td_output_count(self._handle))

    def output_rule(self, output: int) -> tuple[int, list[DimRule]]:
        """An output's type, or OTHER_TYPE for that of the first input; and its dimensions."""
        rules, rank, kind = (DimRule * MAX_RANK)(), c_int32(), c_int32()
        self._call("td_output_rule", output, rules, byref(rank), byref(kind))
        return kind.value, list(rules[: rank.value])

    def supports(self, tensors: Sequence[Tensor], input_count: int, position: int) -> bool:
        dll = self.library.dll
        return bool(dll.td_supports(self._handle, _array(tensors), input_count, position))

    def outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """In their usual types and formats."""
        outputs = (Tensor * self.output_count)()
        self._call("td_outputs", _array(inputs), len(inputs), outputs)
        return list(outputs)

    def output(self, inputs: Sequence[Tensor]) -> Tensor:
        """For an operator that has one."""
        output = Tensor()
        self._call("td_output", _array(inputs), len(inputs), byref(output))
        return output

    def workspace(self, largest: Sequence[Tensor]) -> int:
        size = c_int64()
        self._call("td_workspace", _array(largest), len(largest), byref(size))
        return size.value

    def plans(self, inputs: Sequence[Tensor], device: DeviceLimits) -> list[Plan]:
        """The plans that fit `device`, the default first."""
        plans, count = (Plan * _MAX_PLANS)(), c_int32()
        self._call(
            "td_plans", _array(inputs), len(inputs), byref(device), plans, _MAX_PLANS, byref(count)
        )
        return list(plans[: count.value])

    def configure(
        self, smallest: Sequence[Tensor], usual: Sequence[Tensor], largest: Sequence[Tensor]
    ) -> None:
        self._call("td_configure", _array(smallest), _array(usual), _array(largest), len(usual))

    def run(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        addresses: Sequence[int],
        workspace: int = 0,
        stream: int = 0,
        plan: Plan | None = None,
    ) -> None:
        """Launch with `plan`, or with the operator's own. The outputs' addresses come last."""
        tensors = _array(inputs), len(inputs), _array(outputs)
        parts = addresses[: len(inputs)], addresses[len(inputs) :]
        data = [(c_void_p * len(part))(*part) for part in parts]
        variant = plan.variant if plan else 0
        self._call("td_run", variant, *tensors, *data, c_void_p(workspace), c_void_p(stream))

    def enqueue(
        self,
        inputs: Sequence[Tensor],
        data: Sequence[int],
        output: int,
        workspace: int = 0,
        stream: int = 0,
        plan: Plan | None = None,
    ) -> None:
        """`run` for an operator with one output."""
        arguments = (_array(inputs), len(inputs), (c_void_p * len(data))(*data))
        pointers = (c_void_p(output), c_void_p(workspace), c_void_p(stream))
        if plan is None:
            self._call("td_enqueue", *arguments, *pointers)
        else:
            self._call("td_launch", plan.variant, *arguments, *pointers)
