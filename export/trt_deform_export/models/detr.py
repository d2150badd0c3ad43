"""The code that DETR's descendants copy from its repository."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Iterator

from trt_deform_export.patching.introspection import source_namespaces

if TYPE_CHECKING:
    from trt_deform_export.patching.swap import Call, Patch

_BATCHER = "nested_tensor_from_tensor_list"


def trace_patches(model: object, resizable: bool) -> Iterator[Patch]:
    from trt_deform_export.patching import swap

    for namespace in source_namespaces(model):
        if inspect.isfunction(namespace.get(_BATCHER)):
            yield swap.item(namespace, _BATCHER, swap.bound(_batched, namespace[_BATCHER]))


def _batched(original: Call, images: Any, *args: object, **kwargs: object) -> object:
    """The original pads its images in a loop over the batch. One tensor needs no padding."""
    import torch

    nested = original.__globals__.get("NestedTensor")
    if nested is None or not torch.is_tensor(images) or images.dim() != 4 or args or kwargs:
        return original(images, *args, **kwargs)
    return nested(images, torch.zeros((images.shape[0], *images.shape[2:]), dtype=torch.bool))
