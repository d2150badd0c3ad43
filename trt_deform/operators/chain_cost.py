"""Whether a chain is faster than TensorRT's own layers: a model of FP16 on an Orin NX.

Times are cycles of one SM. No constant was measured on an Orin.
"""

from __future__ import annotations

from collections import Counter

from .chain import Chain
from .chain_steps import Kind, padded

_SMS, _SHARED_BYTES, _FMAS, _MEMORY_BYTES = 8, 163 * 1024, 1024, 12
#: From one kernel's end to the next one's first results.
_LAUNCH = 5000
#: Empirical: of the tensor cores' rate, what a library's large product reaches.
_LIBRARY_SHARE = 0.75
#: Empirical: what each weight's way from L2 adds to a block's time, and each row-wise value.
_WEIGHT, _VALUE = 0.03, 0.06
#: The rows of the kernel's blocks; and the columns that it keeps of a hidden layer.
_BLOCK_ROWS, _CHUNK = (16, 24, 40, 64, 80, 96), 256
#: Both TensorRT and the kernel compute these within the product before them.
_EPILOGUES = (Kind.RELU, Kind.GELU, Kind.SILU, Kind.SIGMOID)


def speedup(chain: Chain, rows: int) -> float:
    """TensorRT's estimated time over the chain's, for `rows` rows in all. Above 1, it pays."""
    program, share = chain.program, -(-max(rows, 1) // _SMS)
    sizes = [padded(step.width) * (4 if step.fp32 else 2) for step in program]
    readers = Counter([i for step in program for i in step.operands] + [*chain.results[::2]])
    theirs, weights, values, kept = 0.0, 0, 0, list(sizes)
    for index, step in enumerate(program):
        moved = sizes[index] + sum(sizes[i] for i in step.operands)
        if step.kind == Kind.LINEAR:
            count = padded(step.width) * padded(program[step.first].width)
            weights += count * (6 if program[step.first].fp32 else 1)
            theirs += _LAUNCH + share * max(count / _FMAS / _LIBRARY_SHARE, moved / _MEMORY_BYTES)
        elif step.kind in _EPILOGUES and program[step.first].kind == Kind.LINEAR:
            if readers[step.first] == readers[index] == 1 and step.width > _CHUNK:
                kept[step.first], kept[index] = 0, 6 * _CHUNK  # with the next layer's sums
        elif step.kind != Kind.INPUT:
            values += step.width
            # A run of element-wise layers is one kernel, which ends at a norm or a product.
            starts = program[step.first].kind in (Kind.INPUT, Kind.LINEAR, Kind.NORM)
            theirs += starts * (_LAUNCH + share * moved / _MEMORY_BYTES)

    row_bytes = max(sum(kept[i] for i in held[:-1] or held) for held in chain.live())
    ends = [i for i, step in enumerate(program) if step.kind == Kind.INPUT] + [*chain.results[::2]]
    traffic = share * sum(sizes[i] for i in ends) / _MEMORY_BYTES
    times = [
        -(-share // block) * (weights * (block / _FMAS + _WEIGHT) + block * values * _VALUE)
        for block in _BLOCK_ROWS
        if block * row_bytes <= _SHARED_BYTES
    ]
    return theirs / (_LAUNCH + float((min(times) ** 2 + traffic**2) ** 0.5)) if times else 0.0
