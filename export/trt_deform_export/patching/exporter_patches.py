"""Patches for ordinary Python that torch's exporters reject, or bake the example's sizes into."""

from __future__ import annotations

import builtins
import sys
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, Sized

import torch
from torch import Tensor, nn

from trt_deform_export.ops.emit import untraced
from trt_deform_export.ops.traced_sizes import Nested, holds_tensor, tensor_of_sizes

from . import box_ops, swap
from .introspection import source_namespaces


@contextmanager
def exportable(model: nn.Module, tracer: bool) -> Iterator[None]:
    with ExitStack() as stack:
        use = stack.enter_context
        # The fused inference paths of nn.MultiheadAttention and nn.Transformer have no ONNX form.
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        use(swap.function(nn.functional.interpolate, _interpolate))  # type: ignore[arg-type]
        if torchvision := sys.modules.get("torchvision.ops"):  # it is optional
            use(swap.function(torchvision.nms, _nms))
        replacements: dict[str, swap.Call] = {"len": _len}
        if tracer:
            replacements["max"] = _extreme(builtins.max, torch.maximum)
            replacements["min"] = _extreme(builtins.min, torch.minimum)
            use(swap.member(torch, "tensor", _tensor))
            use(swap.member(torch, "as_tensor", _tensor))
        else:
            use(swap.member(torch, "as_tensor", _as_tensor))
        attention = _attention if tracer else _zero_if_all_masked
        use(swap.member(nn.functional, "scaled_dot_product_attention", attention))
        for namespace in source_namespaces(model):
            for name, replacement in replacements.items():
                if name not in namespace:
                    use(swap.item(namespace, name, replacement))
        yield


def _tensor(
    original: Callable[..., Tensor], data: Nested, *args: torch.dtype, **kwargs: Any
) -> Tensor:
    if not holds_tensor(data):
        return original(data, *args, **kwargs)
    dtype = args[0] if args else kwargs.get("dtype")
    return tensor_of_sizes(data).to(dtype) if dtype else tensor_of_sizes(data)


def _as_tensor(
    original: Callable[..., Tensor], data: object, *args: object, **kwargs: object
) -> Tensor:
    """Dynamo follows sizes through torch.tensor, but not through torch.as_tensor."""
    make: Callable[..., Tensor] = (
        torch.tensor if isinstance(data, (list, tuple)) and not args else original
    )
    return make(data, *args, **kwargs)


def size_of_first_axis(value: object) -> int | Tensor | None:
    """None for what is no tensor, or has no axis."""
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else None


def _len(value: Sized) -> int | Tensor:
    size = size_of_first_axis(value)
    return builtins.len(value) if size is None else size


def _extreme(builtin: swap.Call, traced: Callable[..., Tensor]) -> swap.Call:
    """`max` or `min` that chooses between two traced sizes at run time."""

    def choose(*args: object, **kwargs: object) -> object:
        if len(args) == 2 and not kwargs and all(holds_tensor([arg]) for arg in args):
            return traced(*args)
        return builtin(*args, **kwargs)

    return choose


def _interpolate(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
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


def _nms(original: Callable[..., Tensor], boxes: Tensor, *args: object, **kwargs: object) -> Tensor:
    return original(box_ops.upright(boxes), *args, **kwargs)


def _zero_if_all_masked(
    attend: Callable[..., Tensor],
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


def _attention(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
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
