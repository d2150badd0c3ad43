"""Patches for ordinary Python that torch's exporters reject, or bake the example's sizes into."""

from __future__ import annotations

import sys
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterator, Sized

import torch
from torch import Tensor, nn

from trt_deform_export.ops.emit import untraced
from trt_deform_export.ops.traced_sizes import Nested, holds_tensor, tensor_of_sizes

from . import box_ops, folding, swap
from .introspection import source_namespaces


@contextmanager
def exportable(model: nn.Module, tracer: bool) -> Iterator[None]:
    attention = _attention if tracer else _zero_if_all_masked
    patches = [
        # The fused inference paths of nn.MultiheadAttention and nn.Transformer have no ONNX form.
        swap.member(torch.backends.mha, "get_fastpath_enabled", lambda _: False),
        swap.function(nn.functional.interpolate, _interpolate),  # type: ignore[arg-type]
        swap.function(nn.functional.fold, _fold),  # type: ignore[arg-type]
        swap.member(nn.functional, "scaled_dot_product_attention", attention),
        swap.member(torch, "as_tensor", _tensor if tracer else _as_tensor),
    ]
    if torchvision := sys.modules.get("torchvision.ops"):  # it is optional
        patches.append(swap.function(torchvision.nms, _nms))
    shadows: dict[str, swap.Call] = {"len": _len}
    if tracer:
        patches += [swap.member(torch, "tensor", _tensor), swap.member(torch.Node, "t", _constant)]
        shadows["max"] = partial(_extreme, max, torch.maximum)
        shadows["min"] = partial(_extreme, min, torch.minimum)
    for space in source_namespaces(model):
        patches += [swap.item(space, name, shadows[name]) for name in shadows if name not in space]
    with swap.applied(patches):
        yield


def _tensor(original: swap.Call, data: Nested, *args: torch.dtype, **kwargs: Any) -> Tensor:
    if not holds_tensor(data):
        return original(data, *args, **kwargs)
    dtype = args[0] if args else kwargs.get("dtype")
    return tensor_of_sizes(data).to(dtype) if dtype else tensor_of_sizes(data)


def _constant(original: swap.Call, node: torch.Node, name: str) -> Tensor:
    """A copy of a number, since equal ones share a node and the tracer changes some in place.

    For `repeat_interleave(2, dim=-1)` it would add the rank to every -1 in the model.
    """
    value = original(node, name)
    return value if value.dim() else value.clone()


def _as_tensor(original: swap.Call, data: object, *args: object, **kwargs: Any) -> Tensor:
    """Dynamo follows sizes through torch.tensor, but not through torch.as_tensor."""
    if isinstance(data, (list, tuple)) and not args:
        return torch.tensor(data, **kwargs)
    return original(data, *args, **kwargs)


def size_of_first_axis(value: object) -> int | Tensor | None:
    """None for what is no tensor, or has no axis."""
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else None


def _len(value: Sized) -> int | Tensor:
    size = size_of_first_axis(value)
    return len(value) if size is None else size


def _extreme(builtin: swap.Call, traced: swap.Call, /, *args: object, **kwargs: object) -> object:
    """`max` or `min` that chooses between two traced sizes at run time."""
    if len(args) == 2 and not kwargs and all(holds_tensor([arg]) for arg in args):
        return traced(*args)
    return builtin(*args, **kwargs)


def _interpolate(original: swap.Call, *args: Any, **kwargs: Any) -> Tensor:
    """TensorRT has no antialiased resize. It is linear and separable: two matrix products."""
    if not kwargs.get("antialias"):
        return original(*args, **kwargs)
    options = dict(zip(("input", "size", "scale_factor", "mode", "align_corners"), args), **kwargs)
    image = options.pop("input")
    key = "size" if options.get("size") is not None else "scale_factor"
    wanted = options.pop(key)
    pair = wanted if isinstance(wanted, (list, tuple)) else (wanted, wanted)
    matrices = []
    with untraced():
        for old, new in zip(map(int, image.shape[2:]), pair):
            options[key] = (int(new), old) if key == "size" else (float(new), 1.0)
            identity = torch.eye(old, dtype=image.dtype)[None, None]
            matrices.append(original(identity, **options)[0, 0].clone())
    return matrices[0] @ image @ matrices[1].transpose(0, 1)


def _fold(_: swap.Call, *args: Any, **kwargs: Any) -> Tensor:
    return folding.fold(*args, **kwargs)


def _nms(original: swap.Call, boxes: Tensor, *args: object, **kwargs: object) -> Tensor:
    return original(box_ops.upright(boxes), *args, **kwargs)


def _zero_if_all_masked(
    attend: swap.Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """PyTorch's attention gives zeros for a query whose keys are all masked, and a softmax NaN."""
    if attn_mask is None:
        return attend(query, key, value, None, *args, **kwargs)
    boolean = attn_mask.dtype == torch.bool
    shown = attn_mask if boolean else attn_mask > -torch.inf
    sees = shown.to(query.dtype).amax(-1, keepdim=True)
    mask = attn_mask | (sees == 0) if boolean else attn_mask.masked_fill(sees == 0, 0)
    return attend(query, key, value, mask, *args, **kwargs) * sees


def _attention(original: swap.Call, *args: Any, **kwargs: Any) -> Tensor:
    """Attention as two products and a softmax: torch's version needs opset 14, and more nodes."""

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **options: bool,
    ) -> Tensor:
        if dropout_p or is_causal or any(options.values()):
            causal = bool(is_causal)
            return original(query, key, value, mask, dropout_p, causal, scale=scale, **options)
        scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
        scores = (query * scale) @ key.transpose(-2, -1)
        if mask is not None:
            boolean = mask.dtype == torch.bool
            scores = scores.masked_fill(~mask, -torch.inf) if boolean else scores + mask
        return scores.softmax(-1) @ value

    return _zero_if_all_masked(attend, *args, **kwargs)
