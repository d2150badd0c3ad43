"""`load_weights`: finds the set of tensors in a checkpoint that fits a model, and loads it.

A key of a dict and a prefix of a name are one thing here: `{"ema": {"module": {"w": …}}}` and
`{"ema.module.w": …}` both have a set at `ema.module`.
"""

from __future__ import annotations

import re
import shlex
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from trt_deform.errors import InputError, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform_export import models

from . import checkpoint
from .checkpoint import Contents

#: Where a set is expected, in this order. An error names what is wrong with the one there.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)", re.IGNORECASE)
#: What torch.compile, activation checkpointing and FSDP put anywhere in a name.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PARALLEL = re.compile(r"(?<![^.])module\.")
_COUNTERS = ("total_ops", "total_params")  # thop leaves them in every layer
_SHOWN = 6
#: The key of the set that is under no key.
TOP = "."


def load_weights(model: nn.Module, path: PathLike, *, key: str | None = None) -> str:
    """Load a checkpoint's weights into `model`.

    No code in the file is run. Unless they are all that it holds, it prints which it took.

    Args:
        model: the module to fill, or one that only wraps it.
        path: a file from torch.save, pickle or safetensors, or a folder with one.
        key: which of several sets to take, such as "ema" or "state_dict.teacher". It is needed
            where they differ, unless the file is of a trainer whose choice is known.

    Returns:
        The key that the weights were under; "." for none.

    Example:
        >>> load_weights(model, "checkpoint.pth", key="ema")
    """
    return load_contents(model, checkpoint.read(Path(path)), path, key)


def load_contents(model: nn.Module, contents: Contents, path: PathLike, key: str | None) -> str:
    """`load_weights`, from a checkpoint that has been read."""
    _check_contents(contents, path, key)
    sets = [each for module in _wrapped(model) for each in _sets(module, contents)]
    chosen = sets if key is None else _under(key, sets, contents, path)
    usual = _usual_path(contents)
    ranked = sorted(chosen, key=lambda s: s.rank(model, usual))
    if complete := [s for s in ranked if s.is_complete]:
        taken = _for_inference(complete, contents, path) if key is None else complete[0]
    else:  # modules may rename or supply entries as they load, so a set that lacks some may fit
        taken = max(ranked, key=lambda s: len(s.names), default=_Set(model, usual, {}, False))
    others = [s for s in sets if s.names.keys() >= taken.names.keys() and s.path != taken.path]
    others = [s for s in others if s.module is taken.module]
    ignored = _load(taken, others, contents, path)

    notes = []
    if others:
        keys = [each.key for each in others]
        notes.append(
            f"It also has {listed(keys)}; choose with --weights-key {shlex.quote(keys[0])}."
        )
    if pickled := next((k for p, k in contents.modules.items() if taken.path.startswith(p)), ""):
        notes.append(f"They are in a whole pickled module, {pickled}, of which no code was run.")
    if ignored:
        notes.append(f"Left out: {listed(ignored)}.")
    if taken.module is not model:
        notes.append(f"They went into the wrapped {type(taken.module).__name__}.")
    if notes or taken.path:
        print(f"Took the weights {_place(taken.path)} of {path}.", *notes)
    return taken.key


@dataclass
class _Set:
    """The tensors of `module` that a checkpoint has under one path."""

    module: nn.Module
    path: str
    #: The file's name for each of the module's that it has.
    names: dict[str, str]
    #: Whether it has each parameter, in its shape.
    is_complete: bool

    @property
    def key(self) -> str:
        return self.path[:-1] or TOP

    def rank(self, model: nn.Module, usual: str) -> tuple[bool | int, ...]:
        return (
            self.module is not model,
            not self.path.startswith(usual),
            "optim" in self.path.lower(),
            bool(_AVERAGED.search(self.path)),
            _PARALLEL.sub("", _WRAPPERS.sub("", self.path)).count("."),
        )


def _for_inference(complete: Sequence[_Set], contents: Contents, path: PathLike) -> _Set:
    """The only set that fits, or the one that the trainer's own inference takes. Best first."""
    first = complete[0]
    rivals = [s for s in complete[1:] if s.module is first.module and "optim" not in s.path.lower()]
    rivals = [first, *(each for each in rivals if not _are_equal(first, each, contents))]
    keys = [each.key for each in rivals]
    if taken := models.weights_key(lambda key: checkpoint.member(contents.root, key) is not None):
        rivals = [each for each in rivals if each.path.startswith(f"{taken}.")] or rivals
    if len(rivals) > 1:
        usual = next((key for key in keys if _AVERAGED.search(key)), None)
        raise InputError(
            f"{path} has several sets of weights that fit the model: {listed(keys)}.",
            f"Name the one that the project's own inference takes: --weights-key "
            f"{shlex.quote(usual or keys[0])}, or key= in Python."
            + " Averaged weights are mostly the better ones."
            * bool(usual),
        )
    return rivals[0]


def _are_equal(one: _Set, other: _Set, contents: Contents) -> bool:
    pairs = (
        [contents.entries[each.names[name]].value for each in (one, other)]
        for name in one.names.keys() & other.names.keys()
    )
    return all(
        torch.equal(*map(torch.as_tensor, pair))
        for pair in pairs
        if all(isinstance(value, (Tensor, np.ndarray)) for value in pair)
    )


def _check_contents(contents: Contents, path: PathLike, key: str | None) -> None:
    if "" in contents.modules and key is None:
        raise InputError(
            f"{path} is a whole pickled module, {contents.modules['']}, as torch.save(model) "
            "writes. Loading it as such would run code.",
            f"{checkpoint.SAVE_TENSORS} Or, if the model that you named has the same settings, "
            f"take only this one's tensors with `--weights-key {TOP}`.",
        )
    if not contents.entries.keys() - {""}:
        cause = f"{path} holds no state dict."
        if contents.skipped:
            objects = listed(sorted(contents.skipped))
            cause += f" Its pickled objects ({objects}) were skipped: loading them would run code."
        raise InputError(cause, checkpoint.SAVE_TENSORS)


def _usual_path(contents: Contents) -> str:
    holders, path = {entry.holder for entry in contents.entries.values()}, ""
    for key in _USUAL_KEYS:
        if any(holder.startswith(f"{path}{key}.") for holder in holders):
            path += f"{key}."
    return path


def _wrapped(model: nn.Module) -> Iterator[nn.Module]:
    """The model, and the networks that it merely wraps: each has all of its parameters."""
    yield model
    count = len(list(model.parameters()))
    for child in model.children():
        is_layer = type(child).__module__.startswith("torch.") and not list(child.children())
        if count and len(list(child.parameters())) == count and not is_layer:
            yield from _wrapped(child)


def _sets(module: nn.Module, contents: Contents) -> list[_Set]:
    """Every path under which the file has any of the module's names."""
    own = module.state_dict(keep_vars=True)
    plain = {_WRAPPERS.sub("", name): name for name in own}
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name in contents.entries:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            # A wrapper at the very start counts as part of the path, so that a set is found once.
            if _WRAPPERS.match(name, start):
                continue
            rest = _WRAPPERS.sub("", name[start:])
            if rest not in plain and not rest.startswith("module."):
                rest = _PARALLEL.sub("", rest)
            if rest in plain:
                found[name[:start]][plain[rest]] = name

    parameters = {id(value) for value in module.parameters()}
    sets = []
    for path, names in found.items():
        # safetensors keeps only one name of a tensor that has several.
        tied = {id(own[name]): there for name, there in names.items()}
        names = {n: names.get(n, tied[id(value)]) for n, value in own.items() if id(value) in tied}
        matching = {
            id(own[name])
            for name, there in names.items()
            if nn.parameter.is_lazy(own[name])
            or getattr(own[name], "shape", ())
            == getattr(contents.entries[there].value, "shape", ())
        }
        sets.append(_Set(module, path, names, matching >= parameters))
    return sets


def _under(key: str, sets: Sequence[_Set], contents: Contents, path: PathLike) -> list[_Set]:
    """The sets whose path begins with `key`, or failing that has it further on."""
    start = "" if key == TOP else f"{key.strip('.')}."
    if found := [each for each in sets if each.path.startswith(start)]:
        return found if start else [each for each in found if not each.path] or found
    if found := [each for each in sets if f".{start}" in each.path]:
        return found
    keys = list(dict.fromkeys(each.key for each in sets if each.is_complete))
    holders = list(dict.fromkeys(e.holder[:-1] or TOP for e in contents.entries.values()))
    raise InputError(
        f"{path} has no weights of this model under {key!r}.",
        f"Give --weights-key one of {listed(keys)}."
        if keys
        else f"No other key fits the model either. It has tensors under {listed(holders)}.",
    )


def _load(taken: _Set, others: Sequence[_Set], contents: Contents, path: PathLike) -> list[str]:
    """Returns the names of the counters that were among the weights."""
    entries, start = contents.entries, len(taken.path)
    used = {name for each in (taken, *others) for name in each.names.values()}
    holders = {entries[name].holder for name in taken.names.values()} or {taken.path}
    as_arrays = any(isinstance(entries[name].value, np.ndarray) for name in taken.names.values())
    # mmcv 1.x keeps averaged copies beside the weights, as ema_backbone_conv1_weight.
    copies = {f"ema_{name.replace('.', '_')}" for name in taken.names}
    state = OrderedDict((name, entries[there].value) for name, there in taken.names.items())
    for name, entry in entries.items():
        among = name.startswith(taken.path) and entry.holder in holders and name not in used
        if among and (as_arrays or not isinstance(entry.value, np.ndarray)):
            state[name[start:]] = entry.value
    for name, value in state.items():
        state[name] = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    vars(state)["_metadata"] = {
        _WRAPPERS.sub("", name[start:])[:-1]: version
        for name, version in contents.versions.items()
        if name.startswith(taken.path)
    }
    try:
        missing, extra = taken.module.load_state_dict(state, strict=False)
    except Exception as error:  # a shape, or a module's own way of loading
        raise_if_exhausted(error, f"Cannot load {path}")
        raise _mismatch(taken, path, str(error)[:800]) from error
    ignored = [name for name in extra if name in copies or _is_counter(name, state)]
    # Layers that only the file has mean that the model is a smaller one than was trained.
    extra = sorted(set(extra) - set(ignored))
    if missing or extra:
        faults = [f"The file lacks {listed(missing)}."] if missing else []
        faults += [f"The model lacks {listed(extra)}."] if extra else []
        if not taken.names and not extra:
            faults.append(f"The file has {listed(list(entries))}.")
        raise _mismatch(taken, path, " ".join(faults))
    return ignored


def _is_counter(name: str, state: Mapping[str, object]) -> bool:
    value = state.get(name)
    if not isinstance(value, Tensor) or value.numel() != 1:
        return False
    is_score = value.ndim == 0 and "." not in name
    return is_score or not value.is_floating_point() or name.endswith(_COUNTERS)


def _mismatch(taken: _Set, path: PathLike, faults: str) -> InputError:
    return InputError(
        f"The weights {_place(taken.path)} of {path} do not fit the model. {faults}",
        "Construct the model with the options that it was trained with.",
    )


def _place(path: str) -> str:
    return f"under the key {path[:-1]}" if path else "at the top"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
