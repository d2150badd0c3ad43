"""Peers that run in PyTorch."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Callable, Iterator

import torch
from torch import Tensor

from trt_deform.operators import nodes

from .gpu import time_graph, time_loop
from .peer import Candidate
from .workloads import POINTS, Workload

torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True
_IM2COL_STEP = 64


def candidate(
    call: Callable[[], Tensor], graph: bool = True, layout: Callable[[Tensor], Tensor] = lambda y: y
) -> Candidate:
    """`layout` brings the output into the contract's order, outside the timing."""
    stream = torch.cuda.Stream()
    last: list[Tensor] = []

    def launch() -> None:
        last.clear()  # so that the allocator reuses the block, and a capture allocates nothing
        last.append(call())

    def poison() -> None:
        last[0].fill_(torch.nan)

    def time() -> float:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), torch.no_grad():
            launch()
            if graph:
                return time_graph(launch, stream.cuda_stream, poison)
            return time_loop(launch, stream.cuda_stream)

    return Candidate(time, lambda: layout(last[0]).float().cpu().numpy())


def on_gpu(case: Workload) -> list[Tensor]:
    return [torch.from_numpy(array).cuda() for array in case.inputs]


def torchvision_call(case: Workload, exact: bool = False) -> Callable[[], Tensor]:
    from torchvision.ops import deform_conv2d

    x, offset, mask, weight = (tensor.double() if exact else tensor for tensor in on_gpu(case))
    weight = weight.permute(0, 3, 1, 2).contiguous()
    return partial(
        deform_conv2d, x, offset, weight, padding=case.attributes["padding"][0], mask=mask
    )


def torchvision(case: Workload, _: Path) -> Iterator[Candidate]:
    if case.op == nodes.CONV:
        # Its sampling kernel ignores the current stream, so a graph would leave it out.
        call = torchvision_call(case)
        yield Candidate(partial(time_loop, call, 0), lambda: call().float().cpu().numpy())


def dense(case: Workload, _: Path) -> Iterator[Candidate]:
    """An ordinary convolution of the same shape."""
    if case.op == nodes.CONV:
        x, *_rest, weight = on_gpu(case)
        x = x.contiguous(memory_format=torch.channels_last)
        call = partial(
            torch.conv2d,
            x,
            weight.permute(0, 3, 1, 2),
            padding=case.attributes["padding"][0],
            groups=case.attributes["groups"],
        )
        yield Candidate(candidate(call).time, None)


def _levels(shapes: Tensor) -> tuple[Tensor, Tensor]:
    sizes = shapes.long().prod(1)
    return shapes.long(), sizes.cumsum(0) - sizes


def deformops(case: Workload, _: Path) -> Iterator[Candidate]:
    from deformops.registry import attn, msda

    if case.op == nodes.ATTN:
        value, shapes, locations, weights = on_gpu(case)
        locations = locations.unflatten(3, (-1, POINTS)).to(value.dtype)
        yield candidate(partial(msda, value, *_levels(shapes), locations, weights))
    if case.op == nodes.AGGREGATE:
        (x, packed), groups = on_gpu(case), case.attributes["groups"]
        blocks = packed[..., : 27 * groups].unflatten(3, (groups, 27))
        triples = torch.cat([blocks[..., :18].unflatten(4, (9, 2)), blocks[..., 18:, None]], -1)
        options = {"groups": groups, "group_dims": x.shape[3] // groups}
        yield candidate(partial(attn, x, triples.flatten(3), **options))


def deformops_conv(case: Workload, _: Path) -> Iterator[Candidate]:
    from deformops.registry import conv

    if case.op == nodes.CONV:
        x, offset, mask, weight = on_gpu(case)
        x, offset, mask = (t.permute(0, 2, 3, 1).contiguous() for t in (x, offset, mask))
        groups = case.attributes["offset_groups"]
        offset, mask = offset.unflatten(3, (groups, -1, 2)), mask.unflatten(3, (groups, -1))
        weight = weight.permute(0, 3, 1, 2).contiguous()
        call = partial(conv, x, offset, weight, mask=mask, padding=case.attributes["padding"][0])
        yield candidate(call, layout=lambda y: y.permute(0, 3, 1, 2))


def _settings(places: int, channels: int) -> Iterator[tuple[int, int]]:
    """DCNv4's channels for a thread and threads for a block, which must not span two images."""
    for each in (8, 4):
        for count in range(1, 65):
            if places % count == 0 and 32 <= count * channels // each <= 512:
                yield each, count * channels // each


def dcnv4(case: Workload, _: Path) -> Iterator[Candidate]:
    """The DCNv4 package: its own operator, and FlashDeformAttn."""
    from DCNv4 import ext

    if case.op == nodes.AGGREGATE:
        (x, packed), groups = on_gpu(case), case.attributes["groups"]
        geometry = (3, 3, 1, 1, 1, 1, 1, 1, groups, x.shape[3] // groups, 1.0, _IM2COL_STEP, 0)
        for setting in _settings(x.shape[1:3].numel(), x.shape[3]):
            yield candidate(partial(ext.dcnv4_forward, x, packed, *geometry, *setting, False))
    if case.op == nodes.ATTN:
        value, shapes, locations, weights = on_gpu(case)
        packed = torch.cat([locations.flatten(3).to(value.dtype), weights.log()], -1)
        arguments = (value, *_levels(shapes), packed, _IM2COL_STEP, POINTS)
        for setting in _settings(packed.shape[1], value.shape[2:].numel()):
            yield candidate(partial(ext.flash_deform_attn_forward, *arguments, *setting))


# deformops' convolution is last, since its autotuning may outlast the time limit.
PEERS = {
    "torchvision": torchvision,
    "floor": dense,
    "DCNv4": dcnv4,
    "deformops": deformops,
    "deformops conv": deformops_conv,
}
