"""Whether a chain is faster than TensorRT's own layers, in FP16, with 8 SMs for each image.

Times are cycles of one SM. The empirical constants are an H200's. Beside an Orin's, they favour
TensorRT, which has more bandwidth and faster products there.
"""

from __future__ import annotations

from collections import Counter

from .chain import Chain
from .chain_steps import Kind, padded

_SMS, _SHARED_BYTES, _MEMORY_BYTES = 8, 163 * 1024, 16
#: Empirical: a launch, and the FMAs of a cycle in mma.sync and in a library's product.
_LAUNCH, _FMAS, _LIBRARY_FMAS = 5000, 1189, 1223
#: Empirical: what each of TensorRT's layers takes however few its rows, with the copies around it.
_LAYER = 2 * _LAUNCH
#: Empirical: what each weight's way from L2 adds to a block's time, and each barrier.
_WEIGHT, _BARRIER = 0.03, 600
#: Empirical: what a row's element adds in a step of its own or a curve, and a byte of a tensor.
_VALUE, _BYTE = 0.18, 0.04
#: The rows of the kernel's blocks; and the columns that it keeps of a hidden layer.
_BLOCK_ROWS, _CHUNK = (16, 24, 32, 40, 64, 80), 256
#: Both TensorRT and the kernel compute these within the product before them.
_EPILOGUES = (Kind.RELU, Kind.GELU, Kind.SILU, Kind.SIGMOID)


def speedup(chain: Chain, rows: int) -> float:
    """TensorRT's estimated time over the chain's, for the rows of one image. Above 1, it pays."""
    program, share = chain.program, -(-max(rows, 1) // _SMS)
    sizes = [padded(step.width) * (4 if step.fp32 else 2) for step in program]
    readers = Counter([i for step in program for i in step.operands] + [*chain.results[::2]])
    theirs, weights, values, kept = 0.0, 0, 0, list(sizes)
    for index, step in enumerate(program):
        moved = (sizes[index] + sum(sizes[i] for i in step.operands)) / _MEMORY_BYTES
        products = [i for i in step.operands if program[i].kind == Kind.LINEAR]
        if step.kind == Kind.LINEAR:
            count = padded(step.width) * padded(program[step.first].width)
            weights += count * (3 if program[step.first].fp32 else 1)
            theirs += _LAYER + share * max(count / _LIBRARY_FMAS, moved)
        elif step.kind in _EPILOGUES and products:
            values += step.width * (step.kind != Kind.RELU)
            if readers[step.first] == readers[index] == 1 and step.width > _CHUNK:
                kept[step.first], kept[index] = 0, 6 * _CHUNK  # with the next layer's sums
        elif step.kind != Kind.INPUT:
            values += 0 if step.kind == Kind.ADD and products else padded(step.width)
            # A run of element-wise layers is one kernel, which ends at a norm or a product.
            starts = program[step.first].kind in (Kind.INPUT, Kind.LINEAR, Kind.NORM)
            theirs += starts * (_LAYER + share * moved)

    row_bytes = max(sum(kept[i] for i in held[:-1] or held) for held in chain.live())
    ends = [i for i, step in enumerate(program) if step.kind == Kind.INPUT] + [*chain.results[::2]]
    traffic = sum(sizes[i] for i in ends)
    each_row = weights / _FMAS + values * _VALUE + traffic * _BYTE
    each_block = weights * _WEIGHT + len(chain.matrices()) * _BARRIER
    times = [
        max(-(-share // block) * (each_block + block * each_row), share * traffic / _MEMORY_BYTES)
        for block in _BLOCK_ROWS
        if block * row_bytes <= _SHARED_BYTES
    ]
    return theirs / (_LAUNCH + min(times)) if times else 0.0
