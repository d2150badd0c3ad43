"""Edits a timing cache of TensorRT 8.5, so that engines built with it load on a few SMs.

On a whole Hopper card, TensorRT picks some kernels whose clusters have more blocks than a few SMs
can hold. Each becomes the same kernel with no cluster. Orin has no clusters at all.
"""

from __future__ import annotations

import argparse
import lzma
import math
import re
from pathlib import Path
from typing import Sequence

from trt_deform.files import write_bytes

_NAME = re.compile(rb"(sm90_\w+_cgasize)(\d+x\d+x\d+)(\w*)")


def tactic(name: bytes) -> bytes:
    """A kernel's id in a cache: the CRC-64 of its name, which xz stores before its index."""
    stream = lzma.compress(name, check=lzma.CHECK_CRC64, preset=0)
    index = 4 * (int.from_bytes(stream[-8:-4], "little") + 1)
    return stream[: -12 - index][-8:]


def without_clusters(cache: bytes, library: bytes, blocks: int) -> tuple[bytes, list[str]]:
    """The cache with no cluster of over `blocks`, and the names of the kernels that it lost."""
    kernels = {b"".join(parts): parts for parts in _NAME.findall(library)}
    lost = []
    for name, (head, cluster, tail) in kernels.items():
        twin = head + b"1x1x1" + tail
        too_wide = math.prod(map(int, cluster.split(b"x"))) > blocks
        if too_wide and twin in kernels and tactic(name) in cache:
            cache = cache.replace(tactic(name), tactic(twin))
            lost.append(name.decode())
    return cache, lost


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clusters", description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("library", type=Path, help="the libnvinfer.so.8 that wrote the cache")
    parser.add_argument("output", type=Path, help="the edited cache")
    parser.add_argument("--blocks", type=int, default=8, help="the largest cluster to keep")
    options = parser.parse_args(arguments)
    try:
        cache, library = options.cache.read_bytes(), options.library.read_bytes()
    except OSError as error:
        parser.error(str(error))
    if not _NAME.search(library):
        parser.error(f"{options.library} names no kernel with clusters. Give TensorRT's library.")
    cache, lost = without_clusters(cache, library, options.blocks)
    write_bytes(options.output, cache)
    print(f"Kernels replaced: {len(lost)}", *lost, sep="\n  ")


if __name__ == "__main__":
    main()
