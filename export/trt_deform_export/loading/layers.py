"""Rebuilds a pickled network from what the pickle says of it: each layer's class and attributes.

The file chooses nothing to import or to call, and no constructor runs. A layer is of a class that
the caller offers, and its attributes are plain data, tensors and other layers.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Callable, Container

import numpy as np
import torch
from torch import Tensor, nn

from trt_deform.errors import InputError, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform_export.patching import introspection

from . import unpickling
from .unpickling import Inert

#: The layer class that has this dotted name, if a file may use it.
Classes = Callable[[str], "type[nn.Module] | None"]

_VALUES: dict[str, Callable[..., object]] = {
    "builtins.frozenset": frozenset,
    "builtins.slice": slice,
    "torch.Size": torch.Size,
    "torch.device": lambda *_: torch.device("cpu"),
}
_ACTIVATIONS = {name.lower() for name in nn.modules.activation.__all__}
_NAMES_ITS_PARTS_FREELY = {"setattr", "add_module", "register_module", "register_parameter"}


def rebuild(
    record: Inert, classes: Classes, path: PathLike, remedy: str, unused: Container[str] = ()
) -> Any:
    """The network, without the attributes and parts of its outermost module that are `unused`."""
    try:
        return _Builder(classes).layer(record, "", unused)
    except _Refusal as refusal:
        raise InputError(f"Cannot rebuild the model in {path}: {refusal}.", remedy) from None
    except Exception as error:  # a record may hold anything in any place
        raise_if_exhausted(error, f"Cannot load {path}")
        raise InputError(
            f"The model in {path} is damaged ({type(error).__name__}: {str(error)[:200]}).",
            "Copy or download it again.",
        ) from error


def unknown_parts(network: nn.Module, package: str) -> list[str]:
    """Weights in the package's layers that their code never names, and so would leave out."""
    found, known = [], dict[int, set[str]]()
    for method, layers in introspection.methods(network).items():
        code = method.__code__
        words = {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}
        if "fuse" in method.__name__:  # which only takes parts away
            words -= _NAMES_ITS_PARTS_FREELY
        for layer in layers:
            known.setdefault(id(layer), set()).update(words)
    for place, layer in network.named_modules():
        words = known.get(id(layer), set())
        own, *bases = (kind.__module__.partition(".")[0] for kind in type(layer).__mro__)
        extends_torchs = bases.count("torch") > 1  # whose code is not among the methods
        if own == package and not extends_torchs and not words & _NAMES_ITS_PARTS_FREELY:
            parts = dict.fromkeys(name.partition(".")[0] for name, _ in layer.named_parameters())
            found += [
                f"{place}.{name} in {type(layer).__name__}" for name in parts if name not in words
            ]
    return found


class _Refusal(Exception):
    pass


class _Builder:
    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        # By the identity of what the file has, so that what it shares stays shared.
        self._made: dict[int, Any] = {}
        self._parameters: dict[int, nn.Parameter] = {}

    def layer(self, record: Inert, place: str, unused: Container[str] = ()) -> nn.Module:
        kind = self._classes(record.origin)
        if kind is None or record.arguments or record.items or not record.attributes:
            where = f"its {place[:-1]}" if place else "it"
            what = "a layer class that is not installed" if record.is_module else "no layer"
            raise _Refusal(f"{where} is a {record.origin}, which is {what}")
        layer = self._made[id(record)] = object.__new__(kind)
        nn.Module.__init__(layer)
        state: dict[str, Any] = {}
        for key, value in record.attributes.items():
            name = str(key)
            if name in unpickling.MODULE_PARTS and isinstance(value, dict):
                make = self._parameter if name == "_parameters" else self._value
                state[name] = {
                    n: make(x, f"{place}{n}.") for n, x in value.items() if n not in unused
                }
            elif name not in unused and (
                name.startswith("_forward") or not name.endswith("_hooks")
            ):
                state[name] = self._value(value, f"{place}{name}.")
        layer.__setstate__(state)
        return layer

    def _parameter(self, data: Any, place: str) -> nn.Parameter | None:
        if data is None:
            return None
        made = nn.Parameter(self._value(data, place), requires_grad=False)
        return self._parameters.setdefault(id(data), made)

    def _value(self, value: Any, place: str) -> Any:
        if value is None or isinstance(value, (bool, int, float, str, bytes)):
            return value
        if id(value) not in self._made:
            self._made[id(value)] = self._new(value, place)
        return self._made[id(value)]

    def _new(self, value: Any, place: str) -> object:
        if isinstance(value, Tensor):
            if value.numel() > max(value.untyped_storage().nbytes(), 2**24):
                raise _Refusal(f"its {place[:-1]} states far more values than the file holds")
            return value
        if type(value) in (dict, OrderedDict):
            items = value.items()
            return type(value)(
                (self._value(k, place), self._value(x, f"{place}{k}.")) for k, x in items
            )
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(self._value(each, place) for each in value)
        if not isinstance(value, Inert):
            return self._named(getattr(value, "origin", type(value).__name__), place)
        if value.origin in _VALUES:
            return _VALUES[value.origin](*self._value(value.arguments, place))
        if isinstance(array := unpickling.as_array(value), np.ndarray):
            return array
        if (number := unpickling.as_number(value)) is not None:
            return number
        if value.origin == "builtins.getattr" and (method := self._forward(value, place)):
            return method
        return self.layer(value, place)

    def _forward(self, value: Any, place: str) -> object:
        """As in `self.forward = self.forward_fuse`, or `self.base = Base.forward`."""
        held, name = value.arguments
        owner = (
            self._classes(vars(held)["origin"])
            if isinstance(held, type)
            else self._value(held, place)
        )
        kind = owner if isinstance(owner, type) else type(owner)
        if not (issubclass(kind, nn.Module) and name.lstrip("_").startswith("forward")):
            return None
        if not hasattr(kind, name):
            raise _Refusal(f"the installed {kind.__name__} has no method {name}")
        return getattr(owner, name)

    def _named(self, origin: str, place: str) -> object:
        """A class or function that an attribute holds, and that the layer's code may call."""
        module, _, name = origin.rpartition(".")
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (
            module in ("torch.nn.functional", "torch._C._nn")
            and name.replace("_", "") in _ACTIVATIONS
        ):
            return getattr(nn.functional, name)
        if module.startswith("torch.nn.") and (kind := self._classes(origin)):
            return kind
        raise _Refusal(f"its {place[:-1]} is the code {origin}, which a checkpoint may not call")
