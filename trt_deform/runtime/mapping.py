"""Which of an engine's inputs and outputs the GPU should use in the host's memory.

A Jetson's GPU does not cache mapped memory, so it pays only for what is read at most once.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable

from . import inspector


def worth_mapping(layers: str, inputs: Iterable[str], outputs: Iterable[str]) -> set[str]:
    """The inputs that only one Reformat layer reads, and the outputs that no layer reads."""
    readers = defaultdict(list)
    try:
        for layer in inspector.layers(layers):
            for tensor in layer["Inputs"]:
                readers[tensor["Name"]].append(layer["LayerType"])
    except (ValueError, KeyError, TypeError):  # an engine from trtexec has only its layers' names
        return set(outputs)
    once = {name for name in inputs if readers[name] == ["Reformat"]}
    return once | {name for name in outputs if not readers[name]}
