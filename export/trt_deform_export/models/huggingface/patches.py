"""What the models of the transformers package need beyond a swapped sampling call."""

from __future__ import annotations

import inspect
from functools import partial
from types import FunctionType
from typing import Callable, Iterator

import torch
from torch import Tensor, nn

from trt_deform_export.models import ExtraInputs
from trt_deform_export.patching import swap
from trt_deform_export.tracing.dynamic_axes import Axes

_PREDICTIONS = ("logits", "pred_boxes", "pred_masks", "out_masks", "warp_params")
_MAKE_MASKS = "generate_masks_with_special_tokens_and_transfer_map"
#: Branches on the length of a text that cannot make a graph wrong.
_HARMLESS = (
    "is_causal = q_length > 1",  # one token sees only itself either way
    "shape[1] > max_text_len",  # Grounding DINO's class head takes no longer text
)


def is_harmless(module: str, code: str) -> bool:
    return module.startswith("transformers.") and any(part in code for part in _HARMLESS)


def _is_theirs(value: object) -> bool:
    return type(value).__module__.startswith("transformers.")


def predictions(result: object, outputs: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Drop the hidden states and training aids that a task model returns with its predictions."""
    if not (_is_theirs(result) and isinstance(result, dict)):
        return None
    aids = ("enc", "init_", "intermediate", "denoising")
    return {
        name: tensor
        for name, tensor in outputs.items()
        if name in result  # not nested, as the predictions of earlier layers are
        and (name.endswith(_PREDICTIONS) or name.startswith("pred_"))
        and not name.startswith(aids)
    }


def extra_inputs(model: nn.Module) -> ExtraInputs | None:
    layers = filter(_is_theirs, model.modules())
    namespaces = (inspect.unwrap(type(layer).forward).__globals__ for layer in layers)
    makers = {space[_MAKE_MASKS] for space in namespaces if _MAKE_MASKS in space}
    return _TextMasks(makers) if makers else None


class _TextMasks(ExtraInputs):
    """The masks that Grounding DINO derives from its tokens with cummax, which ONNX lacks."""

    def __init__(self, makers: set[FunctionType]) -> None:
        self._makers = makers

    def axes(self, axes: Axes) -> Axes:
        tokens = axes.get("input_ids")
        if not (self.made and tokens):
            return {}
        square = {**tokens, 2: tokens[1]} if 1 in tokens else tokens
        return dict(zip(self.made, (square, tokens)))

    def given(self, tensors: list[Tensor]) -> swap.Patch:
        def make(original: swap.Call, *args: object, **kwargs: object) -> object:
            if tensors:
                return tuple(tensors)
            attention, positions = original(*args, **kwargs)
            self.made = {"text_self_attention_masks": attention, "position_ids": positions}
            return attention, positions

        return swap.applied(swap.function(maker, make) for maker in self._makers)


def trace_patches(model: nn.Module, resizable: bool) -> Iterator[swap.Patch]:
    """The same results without the loops and scatters that TensorRT builds and runs slowly.

    If images are `resizable`, also without Swin's branches on their sizes.
    """
    for module in filter(_is_theirs, model.modules()):
        if hasattr(module, "get_valid_ratio"):
            yield swap.member(module, "forward", partial(_unpadded, module))
        elif type(module).__name__ == "DeformableDetrForObjectDetection":
            yield swap.member(module, "forward", _without_scatter)
        elif resizable and (padding := _swin_padding(module)):
            yield swap.member(module, "maybe_pad", padding)


def _swin_padding(module: nn.Module) -> swap.Handler | None:
    """Swin pads and crops only where a size needs it. Doing so always, if by 0, suits any size."""

    def image(_: object, pixels: Tensor, height: int, width: int) -> Tensor:
        rows, columns = vars(module)["patch_size"]
        right, below = (columns - width % columns) % columns, (rows - height % rows) % rows
        return nn.functional.pad(pixels, (0, right, 0, below))

    def merged(_: object, features: Tensor, height: int, width: int) -> Tensor:
        return nn.functional.pad(features, (0, 0, 0, width % 2, 0, height % 2))

    def windows(original: swap.Call, *args: object, **kwargs: object) -> object:
        """The layer uses the amounts only to decide whether to crop."""
        return original(*args, **kwargs)[0], (0, 0, 0, 1, 0, 1)

    if not hasattr(module, "maybe_pad"):
        return None
    handlers: dict[str, swap.Handler] = {
        "PatchEmbeddings": image,
        "PatchMerging": merged,
        "Layer": windows,
    }
    return handlers.get(type(module).__name__.partition("Swin")[2])


def _without_scatter(original: swap.Call, *args: object, **kwargs: object) -> object:
    """Its box head computes `boxes[..., :2] += centres`, which exports as two ScatterND nodes."""

    def add(add_in_place: swap.Call, tensor: Tensor, other: Tensor | float) -> Tensor:
        is_centres = tensor.dim() == 3 and tensor.shape[-1] == 2
        return tensor + other if is_centres else add_in_place(tensor, other)

    def assign(set_item: swap.Call, tensor: Tensor, index: object, value: Tensor) -> None:
        if isinstance(index, tuple) and index[0] is ... and index[1:] == (slice(2),):
            tensor.copy_(torch.cat([value, tensor[..., 2:]], -1))
        else:
            set_item(tensor, index, value)

    if not torch.jit.is_tracing():
        return original(*args, **kwargs)
    with swap.member(Tensor, "__iadd__", add), swap.member(Tensor, "__setitem__", assign):
        return original(*args, **kwargs)


def _unpadded(root: nn.Module, original: swap.Call, /, *args: object, **kwargs: object) -> object:
    """Skip the arithmetic on padding masks where there is no padding.

    Given no pixel mask, these models make one of ones and derive position embeddings from it with
    cumulative sums, which cannot be folded under a dynamic axis.
    """

    def patches() -> Iterator[swap.Patch]:
        yield swap.member(root, "get_valid_ratio", lambda *_, **__: torch.ones(1, 2))
        for module in root.modules():
            kind = type(module).__name__
            if kind in ("DeformableDetrSinePositionEmbedding", "Mask2FormerSinePositionEmbedding"):
                yield swap.member(module, "forward", _one_embedding)
            elif kind.endswith("MultiscaleDeformableAttention"):
                yield swap.member(module, "forward", _unmasked)

    mask = inspect.signature(original).bind(*args, **kwargs).arguments.get("pixel_mask")
    with swap.applied(patches() if mask is None else ()):
        return original(*args, **kwargs)


def _one_embedding(original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    """One position embedding for the whole batch, from the map's size alone."""
    call = inspect.signature(original).bind(*args, **kwargs)
    if "shape" in call.arguments:
        call.arguments["shape"] = (1, *call.arguments["shape"][1:])
        call.arguments.pop("mask", None)
    return original(*call.args, **call.kwargs)


def _unmasked(original: swap.Call, *args: object, **kwargs: object) -> object:
    call = inspect.signature(original).bind(*args, **kwargs)
    if "attention_mask" in call.arguments:
        call.arguments["attention_mask"] = None
    return original(*call.args, **call.kwargs)
