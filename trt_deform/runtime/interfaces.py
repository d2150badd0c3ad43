"""The types of what callers give an engine, and of what it says about itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping, Protocol, TypedDict, Union

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

    Input = Union[ArrayLike, "CudaArray"]
    Destination = Union[np.ndarray, "CudaArray"]
    Stream = Union[int, "TorchStream", "CupyStream", "PycudaStream"]


class ArrayInterface(TypedDict):
    """Version 3 of the CUDA array interface."""

    version: int
    shape: tuple[int, ...]
    typestr: str
    data: tuple[int, bool]  # the address, and whether it is read-only
    strides: tuple[int, ...] | None
    stream: int | None


class CudaArray(Protocol):
    """A DeviceArray, or an array of torch, CuPy or pycuda, which declare a plain dict."""

    @property
    def __cuda_array_interface__(self) -> Mapping[str, object]: ...


class TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class CupyStream(Protocol):
    @property
    def ptr(self) -> int: ...


class PycudaStream(Protocol):
    @property
    def handle(self) -> int: ...


class LayerPlan(TypedDict):
    """The launch plan that an engine stores for one plugin layer."""

    layer: str
    op: str
    block_size: int
    kernel: str
    tuned: bool
