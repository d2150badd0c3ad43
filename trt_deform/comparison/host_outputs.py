"""Outputs that another host computed, such as trtexec or a C++ program."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Mapping

import numpy as np

from trt_deform.errors import InputError, VerificationError, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform.formats.arrays import load_arrays
from trt_deform.formats.examples import Case

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_JSON_BYTES = 1 << 30


def read(given: Mapping[str, ArrayLike] | PathLike, case: Case) -> dict[str, np.ndarray]:
    """The case's outputs as the host has them. A flat buffer gets the reference's shape."""
    if isinstance(given, (str, os.PathLike)):
        path = Path(given)
        given = _from_trtexec(path) if path.suffix.lower() == ".json" else load_arrays(path)
    if not isinstance(given, Mapping):
        raise InputError(
            f"The outputs are a {type(given).__name__}.",
            f"Give arrays by name ({', '.join(case.outputs)}), or a file.",
        )
    if len(case.outputs) == 1 and list(given) in ([""], ["arr_0"]):  # as NumPy saves one array
        given = dict(zip(case.outputs, given.values()))
    if missing := [name for name in case.outputs if name not in given]:
        raise VerificationError(
            f"The output {', '.join(missing)} is missing; those given are {list(given)}.",
            "Save every output under its name, as `numpy.savez(file, **outputs)` does.",
        )
    outputs = {}
    for name, want in case.outputs.items():
        try:
            array = np.asarray(given[name], np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The output {name} is not an array of numbers on the host: {error}",
                "Copy it to a NumPy array first.",
            ) from error
        flat = array.ndim == 1 and array.size == want.size
        outputs[name] = array.reshape(want.shape) if flat else array
    return outputs


def _from_trtexec(path: Path) -> dict[str, np.ndarray]:
    """The file of `--exportOutput`: a list of names, each with dimensions and flat values."""
    try:
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise ValueError(f"it has {size:,} bytes; the limit is {MAX_JSON_BYTES:,}")
        outputs = {}
        for entry in json.loads(path.read_bytes()):
            shape = [int(size) for size in entry["dimensions"].split("x") if size.isdigit()]
            outputs[entry["name"]] = np.array(entry["values"], np.float64).reshape(shape)
        return outputs
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise_if_exhausted(error, f"Cannot read {path}")
        raise InputError(
            f"Cannot read the outputs in {path} ({type(error).__name__}: {error}).",
            "Give the file of trtexec's --exportOutput, or a .npz file. trtexec writes an infinite "
            "or NaN output as a word that JSON lacks.",
        ) from error
