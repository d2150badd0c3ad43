"""Replacements for BEVFormer's projection and cross attention, with fixed shapes.

Its copies differ in ways that one example cannot show, such as whose visible queries a batch
uses. So a replacement is chosen by running it beside the original on a small made-up batch.
A method that matches none is traced as it is.
"""

from __future__ import annotations

import inspect
from functools import partial
from types import FunctionType
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_deform.errors import raise_if_exhausted
from trt_deform_export.ops.emit import is_captured
from trt_deform_export.patching import introspection, swap

from . import ego_motion

#: The least depth at which a point is before a camera.
_NEAR = 1e-5
_PROJECTS = ["self", "reference_points", "pc_range", "img_metas"]
_PACKS = {"self", "query", "key", "value", "reference_points_cam", "bev_mask"}
#: The second is the name in MapTR's GeometrySptialCrossAttention.
_INNER = ("deformable_attention", "attention")


def argument(value: object, name: object) -> object:
    return ego_motion.as_arrays(value, name)


def run_patches(model: nn.Module) -> Iterator[swap.Patch]:
    functions = introspection.methods(model)
    yield from ego_motion.patches(functions)
    for function, layers in functions.items():
        # Layers of one class may differ by their settings.
        by_layer = {layer: _replacement(function, layer) for layer in layers}
        if any(by_layer.values()):
            handler = partial(_when_captured, inspect.signature(function), by_layer)
            yield swap.function(function, handler)


def _when_captured(
    signature: inspect.Signature,
    replacements: Mapping[nn.Module, swap.Call | None],
    original: swap.Call,
    layer: nn.Module,
    *args: object,
    **kwargs: object,
) -> object:
    replacement = replacements.get(layer)
    if replacement is None or not is_captured():
        return original(layer, *args, **kwargs)
    return replacement(**signature.bind(layer, *args, **kwargs).arguments)


def _replacement(function: FunctionType, layer: nn.Module) -> swap.Call | None:
    if function.__name__ == "point_sampling":
        if list(inspect.signature(function).parameters) == _PROJECTS:
            return _matching(function, [_project], partial(_test_projection, layer))
    elif function.__name__ == "forward" and set(inspect.signature(function).parameters) >= _PACKS:
        variants = [partial(_cross_attention, first_decides=first) for first in (True, False)]
        return _matching(function, variants, partial(_test_cross_attention, layer, function))
    return None


def _matching(
    original: swap.Call, variants: Sequence[swap.Call], test: Callable[[swap.Call], object]
) -> swap.Call | None:
    def run(function: swap.Call) -> list[Tensor]:
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return pytree.tree_leaves(test(function))

    for variant in variants:
        try:
            torch.testing.assert_close(run(variant), run(original), rtol=1e-3, atol=1e-4)
        except Exception as error:  # from the user's code too, which may need other arguments
            raise_if_exhausted(error)
        else:
            return variant
    return None


def _project(
    self: nn.Module,
    reference_points: Tensor,
    pc_range: Sequence[float],
    img_metas: Sequence[Mapping[str, Any]],
) -> tuple[Tensor, Tensor]:
    """Pillars [N, D, Q, 3] in [0, 1] as image points [cams, N, Q, D, 2], and which are visible.

    One product for each camera, where the original copies a matrix for each point.
    """
    matrices = ego_motion.stacked([meta["lidar2img"] for meta in img_metas])
    extent = [pc_range[axis + 3] - pc_range[axis] for axis in range(3)]
    pillars = reference_points.transpose(1, 2)
    points = pillars * ego_motion.stacked(extent) + ego_motion.stacked(pc_range[:3])
    points = torch.cat([points, torch.ones_like(points[..., :1])], -1).flatten(1, 2)
    seen = points[None] @ matrices[:, :, :3].permute(1, 0, 3, 2)
    x, y, depth = (seen[..., axis].reshape(-1, *pillars.shape[:3]) for axis in range(3))
    size = img_metas[0]["img_shape"][0]
    x, y = x / depth.clamp(min=_NEAR) / size[1], y / depth.clamp(min=_NEAR) / size[0]
    return torch.stack([x, y], -1), (depth > _NEAR) & (x > 0) & (x < 1) & (y > 0) & (y < 1)


def _test_projection(layer: nn.Module, function: swap.Call) -> object:
    rigs = torch.randn(2, 3, 4, 4)
    rigs[:, 0, 2] = torch.tensor([0, 0, 0, 3 * _NEAR])  # shows a copy's other limit of depth
    rigs[:, 0, :2] *= _NEAR
    # The sizes of the first camera of the first image hold for all.
    metas = [
        {"lidar2img": rig.numpy(), "img_shape": [(2 + image + i, 3 + i, 3) for i in range(3)]}
        for image, rig in enumerate(rigs)
    ]
    # The original leaves cuDNN's setting changed.
    with torch.backends.cudnn.flags(allow_tf32=False):
        return function(layer, torch.rand(2, 4, 50, 3), [-1, -2, -0.5, 2, 1.5, 1], metas)


def _cross_attention(
    self: Any,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    reference_points_cam: Tensor,
    bev_mask: Tensor,
    first_decides: bool,
    residual: Tensor | None = None,
    query_pos: Tensor | None = None,
    **others: object,
) -> Tensor:
    """Every camera attends with every query, and a query takes the mean of those that see it.

    Args:
        first_decides: the cameras that are summed are those that see the query in the batch's
            first image, as upstream has it. The divisor is each image's own count.
    """
    key = query if key is None else key
    value = key if value is None else value
    residual = query if residual is None else residual
    query = query if query_pos is None else query + query_pos
    batch, queries, channels = query.shape
    cameras = reference_points_cam.shape[0]
    arguments: dict[str, object] = {
        "query": query[:, None].expand(batch, cameras, queries, channels).flatten(0, 1),
        "key": key.permute(2, 0, 1, 3).flatten(0, 1),
        "value": value.permute(2, 0, 1, 3).flatten(0, 1),
        "reference_points": reference_points_cam.transpose(0, 1).flatten(0, 1),
        **{
            name: others[name] for name in ("spatial_shapes", "level_start_index") if name in others
        },
    }
    inner = _inner(self)
    taken = inspect.signature(inner.forward).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        arguments = {name: each for name, each in arguments.items() if name in taken}
    attended = inner(**arguments).reshape(batch, cameras, queries, -1)

    visible = bev_mask.to(query.dtype).amax(-1).transpose(0, 1)
    shares = (visible[:1] if first_decides else visible) / visible.sum(1, True).clamp(min=1)
    return self.output_proj((attended * shares[..., None]).sum(1)) + residual


def _inner(layer: nn.Module) -> nn.Module:
    return next(getattr(layer, name) for name in _INNER if hasattr(layer, name))


def _test_cross_attention(layer: Any, original: FunctionType, function: swap.Call) -> object:
    """The inner attention is replaced by a formula that depends on each of its arguments."""
    inner = _inner(layer)
    signature = inspect.signature(inner.forward)

    def attend(*args: Tensor, **kwargs: Tensor) -> Tensor:
        given = signature.bind(*args, **kwargs).arguments
        places = given["reference_points"].flatten(2).cumsum(2).mean(2, True)
        return (given["query"] + places).sin() + given["value"].mean(1, True)

    cameras, channels = getattr(layer, "num_cams", 3), layer.output_proj.in_features
    features = torch.randn(cameras, 6, 2, channels)
    arguments = {
        "self": layer,
        "query": torch.randn(2, 24, channels),
        "query_pos": torch.randn(2, 24, channels),
        "key": features,
        "value": features,
        "reference_points_cam": torch.rand(cameras, 2, 24, 4, 2),
        "bev_mask": torch.rand(cameras, 2, 24, 4) < 0.1,
        "spatial_shapes": torch.tensor([[2, 3]]),
        "level_start_index": torch.tensor([0]),
    }
    taken = inspect.signature(original).parameters
    attend.__signature__ = signature  # type: ignore[attr-defined]
    with swap.attribute(inner, "forward", attend):
        return function(**{name: each for name, each in arguments.items() if name in taken})
