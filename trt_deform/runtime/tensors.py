"""An engine's inputs and outputs, and the checks on the arrays that are offered for them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Mapping, NamedTuple, Union, final

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats import size_rules
from trt_deform.formats.shapes import Range, Shape, spell, spell_range

from .memory import DeviceArray

if TYPE_CHECKING:
    from .interfaces import ArrayInterface, Destination, Input


@dataclass(frozen=True)
class TensorSpec:
    """`shape` has -1 on dynamic axes. An input's `range` is (smallest, usual, largest).

    Within that range, an axis that is in `rules` takes only the sizes that its rule allows.
    """

    name: str
    dtype: np.dtype
    shape: Shape
    range: Range = ()
    rules: Mapping[int, size_rules.Rule] = field(default_factory=dict, hash=False)
    # The last array interface that passed the checks, and its GpuArray: a loop repeats them.
    _last: list[tuple[object, GpuArray | None]] = field(
        default_factory=lambda: [(None, None)], repr=False, compare=False
    )

    def fits(self, shape: Shape) -> bool:
        smallest, _, largest = self.range
        inside = all(low <= size <= high for low, size, high in zip(smallest, shape, largest))
        return len(shape) == len(smallest) and inside and size_rules.allow(self.rules, shape)

    def check_shape(self, shape: Shape) -> None:
        if self.fits(shape):
            return
        expected = spell_range(self.range)
        if len(shape) != len(self.shape):
            raise InputError(
                f"The input {self.name!r} has rank {len(shape)} ({spell(shape)}); "
                f"expected rank {len(self.shape)} ({expected}).",
                "Add or remove axes; a single image needs a batch axis too.",
            )
        size_rules.check(self.name, self.rules, shape)
        raise InputError(
            f"The input {self.name!r} has shape {spell(shape)}; expected {expected}.",
            "Resize it, or build the engine for a range of shapes that includes it.",
        )

    def host_array(self, value: Input) -> np.ndarray:
        """`value` as an array that can be cast to this type: floats round, others must be exact."""
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"The input {self.name!r} is not an array: {error}") from error
        if array.dtype == self.dtype:
            return array
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"The input {self.name!r} holds {array.dtype}; expected {self.dtype}.",
                "Pass an array of numbers.",
            )
        if self.dtype.kind == "f":
            return array
        with np.errstate(invalid="ignore"):
            converted = array.astype(self.dtype)
        if not np.array_equal(converted, array):
            raise InputError(
                f"The input {self.name!r} holds {array.dtype} values from {array.min()} to "
                f"{array.max()}, not all of which fit the expected {self.dtype}.",
                f"Pass values that {self.dtype} can hold exactly.",
            )
        return converted

    def gpu_array(self, value: Input, writable: bool = False) -> GpuArray | None:
        """Where `value` is on the GPU, or None if it is not. Such arrays are never converted."""
        interface = gpu_interface(value, repr(self.name))
        if interface is None:
            return None
        known, array = self._last[0]
        if interface != known:
            array = self._check_interface(interface, writable)
            self._last[0] = dict(interface), array
        return array

    def _check_interface(self, interface: ArrayInterface, writable: bool) -> GpuArray:
        shape, strides = tuple(interface["shape"]), interface.get("strides")
        address, read_only = interface["data"]
        dtype = np.dtype(interface["typestr"])
        if dtype != self.dtype:
            raise InputError(
                f"The GPU array for {self.name!r} holds {dtype}; expected {self.dtype}.",
                "Convert it on the GPU first.",
            )
        if strides is not None and not contiguous(shape, strides, dtype.itemsize):
            raise InputError(
                f"The GPU array for {self.name!r} is not contiguous: its shape is {spell(shape)} "
                f"and its strides are {tuple(strides)}.",
                "Make it contiguous on the GPU first.",
            )
        if writable and read_only:
            raise InputError(f"The GPU array for {self.name!r} is read-only.")
        size = math.prod(shape) * dtype.itemsize
        return GpuArray(int(address), size, shape, interface.get("stream"))

    def destination(self, value: Destination) -> Checked:
        """An array given in `out=`."""
        array = self.gpu_array(value, writable=True)
        if array is not None:
            return array
        if isinstance(value, np.ndarray) and value.dtype == self.dtype and value.flags.writeable:
            return value
        raise InputError(
            f"out[{self.name!r}] is {type(value).__name__} {getattr(value, 'dtype', '')}; "
            f"expected a writable array of {self.dtype}."
        )


def gpu_interface(value: object, name: str) -> ArrayInterface | None:
    """None for what is not on the GPU."""
    if type(value) is DeviceArray:
        return value.layout
    try:
        return getattr(value, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError) as error:  # such as torch's, for a tensor with a gradient
        raise InputError(f"Cannot use the GPU array for {name}: {error}") from error


def with_rules(specs: Mapping[str, TensorSpec], rules: size_rules.Rules) -> dict[str, TensorSpec]:
    return {name: replace(spec, rules=rules.get(name, {})) for name, spec in specs.items()}


@final
class GpuArray(NamedTuple):
    """A caller's array on the GPU, and the stream that may still be using it."""

    address: int
    size: int  # bytes
    shape: Shape
    stream: int | None


#: A caller's array that has passed a TensorSpec's checks.
Checked = Union[GpuArray, np.ndarray]


def overlap(first: Checked, second: Checked) -> bool:
    if isinstance(first, GpuArray) and isinstance(second, GpuArray):
        end = min(first.address + first.size, second.address + second.size)
        return max(first.address, second.address) < end
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.shares_memory(first, second)
    return False


def contiguous(shape: Shape, strides: Shape, step: int) -> bool:
    for size, stride in zip(reversed(shape), reversed(strides)):
        if size > 1 and stride != step:
            return 0 in shape
        step *= size
    return True
