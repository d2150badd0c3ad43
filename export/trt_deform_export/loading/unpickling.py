"""Unpickles tensors and containers, and puts an inert record in place of every other object.

torch's weights-only unpickler cannot do this, even with stubs as its safe globals: it refuses
to fill subclasses of dict, which most configurations are, and every protocol after 2.
"""

from __future__ import annotations

import io
import os
import pickle
import pickletools
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import IO, Callable, Iterable

import numpy as np
import torch


class Inert:
    """What a pickle says of an object. Its class is never imported, and nothing is called."""

    origin = ""
    arguments: tuple[object, ...]
    items: dict[object, object]
    state: object

    def __new__(cls, /, *arguments: object, **_: object) -> Inert:
        self = super().__new__(cls)
        self.arguments, self.items, self.state = arguments, {}, None
        return self

    def __call__(self, /, *arguments: object) -> Inert:
        return type(self)(*arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[object]) -> None:
        self.items.update(enumerate(values, len(self.items)))

    @property
    def attributes(self) -> dict[object, object]:
        return self.state if isinstance(self.state, dict) else {}

    @property
    def is_module(self) -> bool:
        return all(isinstance(self.attributes.get(part), dict) for part in MODULE_PARTS)


MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class BoundedReader(io.BufferedReader):
    """A plain file's `read` first allocates all that it is asked for, even by a damaged length."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, os.fstat(self.fileno()).st_size))


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], *, encoding: str) -> None:
        """Reads the opcodes first: pickle would allocate by a damaged length or memo index."""
        start = file.tell()
        with suppress(UnicodeDecodeError):  # pickletools takes the oldest strings for ASCII
            for opcode, index, _ in pickletools.genops(file):
                if opcode.name in ("PUT", "LONG_BINPUT") and (index or 0) > file.tell():
                    raise pickle.UnpicklingError(f"the memo index {index} is out of range")
        file.seek(start)
        super().__init__(file, encoding=encoding)

    def find_class(self, module: str, name: str) -> object:
        origin = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if origin == "collections.OrderedDict":
            return OrderedDict
        if origin == "torch.storage.UntypedStorage":  # of rare types; torch reads only its dtype
            return SimpleNamespace(dtype=torch.uint8)
        if origin in _BUILDERS:
            return partial(_BUILDERS[origin])  # a pickle may set attributes on what it is given
        return _stub(origin.replace("numpy.core", "numpy._core"))


def _stub(origin: str) -> type[Inert]:
    return type("Stub", (Inert,), {"origin": origin})


def load_pickle(file: IO[bytes], **_: object) -> object:
    return Unpickler(file, encoding="latin1").load()  # as NumPy's arrays from Python 2 need


def load_torch(file: IO[bytes]) -> object:
    """Only for what torch's weights-only loader has opened: it lets TorchScript and tar through."""
    module = SimpleNamespace(__name__=__name__, Unpickler=Unpickler, load=load_pickle)
    return torch.load(file, "cpu", module, weights_only=False, encoding="latin1")


def _storage(data: bytes) -> object:
    """pickle.dump writes each tensor's data as a file of torch's old format."""
    return torch.load(io.BytesIO(data), "cpu", weights_only=True)


def _array(data: bytes | str, kind: Inert, shape: tuple[int, ...], order: str) -> np.ndarray | None:
    """None unless it holds real numbers: an array of objects would have pointers from the file."""
    code, state = kind.arguments[0], kind.state
    if not (isinstance(code, str) and code[:1] in "biuf" and isinstance(state, tuple)):
        return None
    dtype = np.dtype(code).newbyteorder(state[1])
    values = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype)
    values = values.reshape(shape[::-1]).T if order == "F" else values.reshape(shape)
    return values.astype(dtype.newbyteorder("="))


def as_array(value: Inert) -> np.ndarray | None:
    """The NumPy array that was pickled, if it is one."""
    if value.origin == "numpy._core.multiarray._reconstruct" and isinstance(value.state, tuple):
        _, shape, kind, fortran, data = value.state
        return _array(data, kind, shape, "F" if fortran else "C")
    if value.origin == "numpy._core.numeric._frombuffer" and len(value.arguments) == 4:
        return _array(*value.arguments)  # type: ignore[arg-type]
    return None


def as_number(value: Inert) -> np.generic | None:
    """The NumPy scalar that was pickled, if it is one."""
    if value.origin != "numpy._core.multiarray.scalar":
        return None
    kind, data = value.arguments
    array = _array(data, kind, (1,), "C")  # type: ignore[arg-type]
    return None if array is None else array[0]


_BUILDERS: dict[str, Callable[..., object]] = {
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    "builtins.set": set,
    "dill._dill._load_type": lambda name: set if name == "set" else _stub(f"types.{name}"),
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": lambda *parts: torch._utils._rebuild_tensor(*parts[:4]),
    "torch.storage._load_from_bytes": _storage,
}
