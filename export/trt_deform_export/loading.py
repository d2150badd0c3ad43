"""Models named on the command line: `module:callable`, or a Hugging Face name or folder."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from trt_deform.errors import Error, InputError, SetupError
from trt_deform.files import PathLike

from .exporter import Report, export
from .extensions import without_extensions


def export_named(
    model_spec: str,
    output: PathLike,
    *,
    weights: PathLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dynamic: Mapping[str, Sequence[int]] | None = None,
    target: str = "jetpack5",
    fp16: bool = False,
) -> Report:
    """Export on seeded inputs of `shapes`. `dynamic` gives the dynamic axes of each input."""
    is_callable = ":" in model_spec and not os.path.isdir(model_spec)
    with without_extensions(), _importable(Path.cwd()):
        model = _call(model_spec) if is_callable else _from_hub(model_spec)
        if weights is not None:
            load_weights(model, weights)
        shapes = shapes or _usual_shapes(model, model_spec, is_callable)
        inputs = {name: _example(name, shape) for name, shape in shapes.items()}
        # Names that are forward's own pick its parameters; any others just name its first ones.
        by_name = inputs.keys() <= inspect.signature(model.forward).parameters.keys()
        example = inputs if by_name else tuple(inputs.values())
        return export(model, example, output, target, fp16, list(inputs), dynamic_axes=dynamic)


def load_weights(model: nn.Module, path: PathLike) -> None:
    """Load a safetensors file or a checkpoint, without running any code that it holds."""
    if not os.path.isfile(path):
        raise InputError(f"There is no weights file {path}.")
    try:
        if Path(path).suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            state: Any = load_file(os.fspath(path))
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # pickle, zip and safetensors each have their own
        raise InputError(
            f"Cannot load {path} ({type(error).__name__}): it is damaged, or holds pickled "
            "objects, whose loading would run code.",
            "Save the tensors alone, with torch.save(model.state_dict(), path).",
        ) from error

    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise InputError(f"{path} holds no state dict, but {type(state).__name__}.")
    prefix = "module."  # from DataParallel
    if not state.keys() & model.state_dict().keys():
        state = {n[len(prefix) :] if n.startswith(prefix) else n: v for n, v in state.items()}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"The weights in {path} do not fit the model. {str(error)[:800]}",
            "Construct the model with the options that it was trained with.",
        ) from error


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _call(spec: str) -> nn.Module:
    module, _, name = spec.rpartition(":")
    file = Path(module)
    is_file = file.suffix == ".py"
    try:
        with _importable(file.resolve().parent if is_file else Path.cwd()):
            found: Any = importlib.import_module(file.stem if is_file else module)
            for part in name.split("."):
                found = getattr(found, part)
            model = found if isinstance(found, nn.Module) else found()
    except Error:
        raise
    except Exception as error:  # the user's own code
        raise InputError(
            f"Cannot make the model {spec}: {type(error).__name__}: {error}",
            "Name, as module:callable, something that returns the model when given no arguments.",
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{spec} returned {type(model).__name__}, not a torch.nn.Module.")
    return model


def _from_hub(name: str) -> nn.Module:
    try:
        import transformers
    except ImportError as error:
        raise SetupError(
            f"{name} is not module:callable, and a Hugging Face model needs transformers.",
            "pip install transformers",
        ) from error
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0])
        return kind.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's, the network's or the file system's
        raise InputError(
            f"Cannot load {name} with transformers: {str(error).strip().splitlines()[0]}",
            "Give a Hugging Face name, a folder from save_pretrained, or module:callable.",
        ) from error


def _usual_shapes(model: nn.Module, spec: str, is_callable: bool) -> dict[str, Sequence[int]]:
    """The image size that a Hugging Face model's preprocessor makes, if it makes only one."""
    if not is_callable and getattr(model, "main_input_name", "") == "pixel_values":
        from transformers import ImageProcessingMixin

        with suppress(OSError, KeyError, TypeError):
            size = ImageProcessingMixin.get_image_processor_dict(spec)[0]["size"]
            return {"pixel_values": (1, 3, size["height"], size["width"])}
    name = next(iter(inspect.signature(model.forward).parameters), "x")
    raise InputError(
        f"The input shapes of {spec} are not known.", f"Give them: --shapes {name}:1x3x640x640"
    )


def _example(name: str, shape: Sequence[int]) -> Tensor:
    """Seeded noise; for the inputs that transformers wants as integers, valid ones."""
    generator = torch.Generator().manual_seed(0)
    if name in ("pixel_mask", "attention_mask"):
        return torch.ones(*shape, dtype=torch.long)
    if name == "token_type_ids":
        return torch.zeros(*shape, dtype=torch.long)
    if name == "input_ids":
        tokens = torch.randint(2000, 3000, tuple(shape), generator=generator)
        tokens[..., 2::3], tokens[..., 0], tokens[..., -1] = 1012, 101, 102  # BERT's . [CLS] [SEP]
        return tokens
    return torch.randn(*shape, generator=generator)
