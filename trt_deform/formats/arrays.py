"""NumPy's .npy and .npz files, read without trusting them."""

from __future__ import annotations

import io
import math
import os
import zipfile
from pathlib import Path
from typing import IO, Mapping

import numpy as np

from trt_deform.errors import InputError, raise_if_exhausted
from trt_deform.files import PathLike

MAX_BYTES = 4 << 30
SUFFIXES = (".npy", ".npz")


def load_arrays(path: PathLike) -> dict[str, np.ndarray]:
    """The arrays of a .npz file, or that of a .npy file under the name ""."""
    try:
        with open(path, "rb") as file:
            zipped = file.read(2) == b"PK"
            if not zipped:
                return {"": _read(file, _within_limit(os.path.getsize(path)))}
            with zipfile.ZipFile(file) as archive:
                _within_limit(sum(entry.file_size for entry in archive.infolist()))
                names = [os.path.splitext(entry)[0] for entry in archive.namelist()]
                if not all(entry.endswith(".npy") for entry in archive.namelist()):
                    raise ValueError("it is another kind of archive, such as a PyTorch checkpoint")
                return {name: read_entry(archive, name) for name in names}
    except Exception as error:  # zipfile, zlib and numpy have a dozen types between them
        raise_if_exhausted(error, f"Cannot read {path}")
        raise InputError(
            f"Cannot read the arrays in {path}: {error}",
            "Save arrays of numbers with numpy.save or numpy.savez.",
        ) from error


def read_entry(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as file:
        array = _read(file, entry.file_size)
        # zipfile only checks an entry's CRC once it has been read to its end.
        if file.read(1):
            raise ValueError(f"{name} is longer than its header says")
        return array


def write_array(path: Path, array: np.ndarray) -> None:
    """Through memory, because NumPy's own writing to a file does not say why it failed."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    path.write_bytes(buffer.getbuffer())


def write_archive(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Not numpy.savez, which takes names as keywords and so cannot store one called "file"."""
    with open(path, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array)


def _within_limit(size: int) -> int:
    if size > MAX_BYTES:
        raise ValueError(f"it holds {size:,} bytes; the limit is {MAX_BYTES:,}")
    return size


def _read(file: IO[bytes], size: int) -> np.ndarray:
    """The header is checked first, so that a damaged shape does not pass for a lack of memory."""
    npy = np.lib.format
    file.seek(0)
    first = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds values of type {dtype}, not numbers")
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"it is too short for an array of shape {shape}")
    file.seek(0)
    array: np.ndarray = npy.read_array(file, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)
