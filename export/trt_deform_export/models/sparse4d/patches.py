"""Sparse4D's aggregation, from its compiled Function and from its fallback in PyTorch.

The replacements keep their originals' parameter names, as the catalog's do.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from trt_deform.formats.float_types import names
from trt_deform_export.functional import deform_multiview
from trt_deform_export.ops.traced_sizes import tensor_of_sizes
from trt_deform_export.patching import introspection, swap


def replacements() -> Iterator[tuple[str, swap.Call]]:
    yield "DeformableAggregationFunction", _aggregation  # also SparseDrive's and TAO's
    yield "DeformableFeatureAggregation.multi_view_level_fusion", _fusion


def _aggregation(
    mc_ms_feat: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
) -> Tensor:
    if mc_ms_feat.dim() != 4:
        tables = spatial_shape, scale_start_index
        return deform_multiview(mc_ms_feat, *tables, sampling_location, weights)
    # Sparse4D v2: features [N, cams, S, C], one table for all cameras, and no sum over points.
    cameras, pixels = mc_ms_feat.shape[1:3]
    return deform_multiview(
        mc_ms_feat.flatten(1, 2),
        *_for_each_camera(spatial_shape, scale_start_index, cameras, pixels),
        sampling_location[:, :, None],
        weights[:, :, None],
    )


def _for_each_camera(
    shapes: Tensor, starts: Tensor, cameras: int, pixels: int
) -> tuple[Tensor, Tensor]:
    return shapes.repeat(cameras, 1, 1), torch.arange(cameras)[:, None] * pixels + starts


@dataclass
class _Sampling:
    """What `feature_sampling` gave to grid_sample."""

    #: [N·cams, S, C]
    features: Tensor
    shapes: Tensor
    #: [N·cams, A, P, 2], from −1 to 1.
    grid: Tensor
    #: The version counter of its result, which a change in place increases.
    version: int


_SAMPLINGS = WeakIdKeyDictionary()
_LAYOUT = names(
    """cat clone contiguous flatten float movedim permute reshape squeeze stack to transpose
    unflatten unsqueeze view"""
)


def run_patches(model: nn.Module) -> Iterator[swap.Patch]:
    """Have the fallback's sampling record its arguments for `_fusion`, which makes it dead code."""
    for function in introspection.methods(model):
        if function.__qualname__.endswith("DeformableFeatureAggregation.feature_sampling"):
            yield swap.function(function, _recorded)


def _recorded(original: swap.Call, *args: object, **kwargs: object) -> object:
    """The samples are followed for as long as they are only reshaped, permuted or copied.

    A copy that also masks them, say behind a camera, may equal the known one on the example.
    """
    maps: list[Tensor] = []
    grids: list[Tensor] = []
    followed: list[Tensor] = []
    plain = True

    def sample(sampler: swap.Call, level: Tensor, grid: Tensor, *options: int) -> Tensor:
        nonlocal plain
        maps.append(level)
        grids.append(grid)
        # Bilinear, zeros outside, corners not aligned, and the same points for each level.
        plain &= not any(options) and grid is grids[0]
        followed.append(result := sampler(level, grid, *options))
        return result

    def is_followed(tensor: object) -> bool:
        return any(tensor is each for each in followed)

    def follow(func: swap.Call, /, *args: object, **kwargs: object) -> object:
        nonlocal plain
        result = func(*args, **kwargs)
        name, parts = getattr(func, "__name__", ""), pytree.tree_leaves(args[:1])
        if parts and all(map(is_followed, parts)):
            if name in _LAYOUT:
                followed.append(result)
            elif name == "__setitem__" or (name[-1:] == "_" and result is parts[0]):  # in place
                plain = False
        return result

    with swap.member(torch, "grid_sampler", sample), swap.TorchCalls(follow):
        samples = original(*args, **kwargs)
    if plain and is_followed(samples):
        # Each layer flattens for itself, and folding merges the copies.
        features = torch.cat([each.flatten(2) for each in maps], 2).transpose(1, 2)
        shapes = tensor_of_sizes([each.shape[2:] for each in maps])
        _SAMPLINGS[samples] = _Sampling(features, shapes, grids[0], _version(samples))
    return samples


def _version(tensor: Tensor) -> int:
    return 0 if torch.is_inference_mode_enabled() else tensor._version


def _fusion(self: nn.Module, features: Tensor, weights: Tensor) -> Tensor:
    """Samples [N, A, cams, L, P, C] by weights [N, A, cams, L, P, G], as [N, A, P, C].

    Each point is an anchor of its own here, since Sparse4D v1 works on the points one by one.
    Where only their sum is used, a fusion moves that into the node.
    """
    batch, anchors, cameras, levels, points, groups = weights.shape
    source = _SAMPLINGS.get(features)
    if source is None or source.version != _version(features):  # not the samples as they were taken
        grouped = features.reshape(batch, anchors, cameras, levels, points, groups, -1)
        return (grouped * weights[..., None]).sum((2, 3)).flatten(3)
    _, pixels, channels = source.features.shape
    areas = source.shapes[:, 0] * source.shapes[:, 1]
    grid = source.grid.reshape(batch, cameras, -1, 1, 2).permute(0, 2, 3, 1, 4)
    each_point = deform_multiview(
        source.features.reshape(batch, -1, channels),
        *_for_each_camera(source.shapes, areas.cumsum(0) - areas, cameras, pixels),
        (grid + 1) / 2,
        weights.permute(0, 1, 4, 2, 3, 5).reshape(batch, -1, 1, cameras, levels, groups),
        gate=False,
    )
    return each_point.reshape(batch, anchors, points, channels)
