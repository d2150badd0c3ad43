"""transformers: folders from save_pretrained, names on the hub, and their processors."""

from __future__ import annotations

import inspect
import json
import os
import re
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Iterable, Mapping

import numpy as np

from trt_deform.errors import InputError, SetupError, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform.formats import class_names, images
from trt_deform_export.graph.detector import probing
from trt_deform_export.graph.detector.source import (
    MASK,
    MASKS,
    CheckFrame,
    Fields,
    Prediction,
    Source,
)
from trt_deform_export.patching.introspection import within

from . import instances

if TYPE_CHECKING:
    import onnx
    from torch import Generator, Tensor, nn

#: Any name may be one on the hub, and its files may lie beside any other framework's.
ASK_LAST = True
SETTINGS = ("preprocessor",)
_PACKAGE = "transformers"
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
#: The model types whose last class is "nothing".
_SOFTMAX = ("detr", "table-transformer", "yolos")
#: The model types that take a pixel mask and do nothing with it, or take none.
_UNMASKED = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2", "yolos")
_MASKED = ("conditional_detr", "dab-detr", "deformable_detr", "lw_detr", "rf_detr", *_SOFTMAX[:2])
#: More queries than any post-processor keeps unless it keeps all.
_MANY = 1000


def load(spec: str, weights: PathLike | None, key: str | None) -> nn.Module | None:
    """A name, a folder or a config.json; or `transformers:Class`, with a folder as `weights`."""
    kind = None
    if spec.startswith(f"{_PACKAGE}:") and weights is not None:
        folder = (
            Path(weights).parent if Path(weights).name == "model.safetensors" else Path(weights)
        )
        if (folder / "config.json").is_file():
            spec, kind, weights = str(folder), spec.rpartition(":")[2], None
    if ":" in spec and not os.path.exists(spec):
        return None
    transformers = _imported(f"{spec} is not module:callable, and a Hugging Face model")
    home, report = str(Path(spec).parent) if Path(spec).is_file() else spec, {}
    try:
        config = transformers.AutoConfig.from_pretrained(spec, trust_remote_code=False)
        maker = getattr(transformers, kind or (config.architectures or ["AutoModel"])[0])
        if weights is None:
            options = {"trust_remote_code": False, "ignore_mismatched_sizes": True}
            model, report = maker.from_pretrained(
                home, config=config, output_loading_info=True, **options
            )
        else:
            model = getattr(maker, "from_config", maker)(config)
    except Exception as error:  # the hub's, the network's or the file system's
        raise_if_exhausted(error, f"Cannot load {spec}")
        raise InputError(
            f"Cannot load {spec} with transformers: {_first_line(error)}",
            "Give a Hugging Face name or folder, and install what it needs; or module:callable.",
        ) from error
    _check_loaded(model, report, spec)
    if weights is not None:
        from trt_deform_export.loading.weights import load_weights

        load_weights(model, weights, key=key)
    model.config.name_or_path = home
    return model


def example_input(name: str, shape: tuple[int, ...], generator: Generator) -> Tensor | None:
    import torch

    if name in (MASK, "attention_mask", "token_type_ids"):
        return torch.full(shape, int(name != "token_type_ids"))
    if name != "input_ids":
        return None
    tokens = torch.randint(2000, 3000, shape, generator=generator)
    tokens[..., 2::3], tokens[..., 0], tokens[..., -1] = 1012, 101, 102  # BERT's . [CLS] [SEP]
    return tokens


def _check_loaded(model: nn.Module, report: Mapping[str, Iterable[Any]], spec: str) -> None:
    """transformers gives random values to the tensors that it does not find, and goes on."""
    from trt_deform_export.loading.weights import listed

    layers = {re.sub(r"\d+", "", name) for name, _ in model.named_parameters()}
    faults = {
        "It lacks": [n for n in report.get("missing_keys", ()) if "num_batches_tracked" not in n],
        "It has other shapes for": [each[0] for each in report.get("mismatched_keys", ())],
        # Other leftovers, such as the head of another task, change nothing.
        "It has more layers, with": [
            name for name in report.get("unexpected_keys", ()) if re.sub(r"\d+", "", name) in layers
        ],
    }
    if found := [f"{text} {listed(sorted(names))}." for text, names in faults.items() if names]:
        raise InputError(
            f"The weights of {spec} do not fit its {type(model).__name__}. {' '.join(found)}",
            "Save the trained model again with save_pretrained, so that its config.json and its "
            "weights belong together.",
        )


def of_model(model: object, given: Fields) -> Source | None:
    inner = _inner(model)
    if inner is None and given.get("preprocessor") is None:
        return None
    config, home = (inner.config.to_dict(), inner.config.name_or_path) if inner else ({}, "")
    is_detector = inner is not None and type(inner).__name__.endswith("ObjectDetection")
    return _source(config, home, given, is_detector)


def of_file(model: onnx.ModelProto, path: Path, given: Fields) -> Source | None:
    """The hub keeps a model's ONNX files in a subfolder."""
    folder = path.absolute().parent
    folder = folder.parent if folder.name == "onnx" else folder
    config = _config(folder / "config.json")
    if not (config or _has_processor(folder) or given.get("preprocessor") is not None):
        return None
    return _source(config, str(folder), given, False)


def _inner(model: object) -> Any:
    """The detector in `model`, or `model` itself. A backbone says nothing about images."""
    found = within(model, _PACKAGE, "PreTrainedModel")
    tasks = "ObjectDetection|(Instance|Universal)Segmentation"
    return next((m for m in found if m is model or re.search(tasks, type(m).__name__)), None)


def _source(config: Fields, home: str, given: Fields, is_detector: bool) -> Source:
    source, stated = Source(_PACKAGE), given.get("preprocessor")
    if isinstance(stated, (str, os.PathLike)):
        home, stated = os.fspath(stated), None
        config = config or _config(Path(home) / "config.json")
    kind = config.get("model_type")
    if is_detector or kind in _UNMASKED + _MASKED:
        source.heads = ["detr-softmax" if kind in _SOFTMAX else "detr"]
        source.reads_mask = kind not in _UNMASKED
    if (source.heads or kind == instances.BOXLESS) and config.get("id2label"):
        source.fields["classes"] = class_names.by_number(config["id2label"])
    source.fields["clip"] = False  # as in post_process_object_detection
    try:
        processor = _processor(home) if stated is None else stated
        probing.probe(partial(_prepare, processor), source)
    except Exception as error:  # the hub's, the file system's or the processor's own
        raise_if_exhausted(error)
        source.objection = f"The preprocessor cannot be used: {_first_line(error).rstrip('.')}."
        if given.get("preprocessor") is not None:
            raise InputError(
                source.objection,
                "Give its folder or its Hugging Face name, or state the mean, std and resizing.",
            ) from error
    else:
        decodes = find_spec("torch") and (source.heads or kind == instances.BOXLESS)
        decoder = _decoder(processor, source) if decodes else None
        source.predict = partial(_predict, processor, decoder, kind == instances.BOXLESS)
    if kind == instances.BOXLESS:
        instances.describe_boxless(source, config, given)
    return source


def _imported(user: str) -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise SetupError(f"{user} needs transformers.", "pip install transformers") from error
    return transformers


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _config(path: Path) -> Fields:
    """Empty unless it is a model's of transformers: other programs use the name too."""
    with suppress(OSError, ValueError, RecursionError):
        found = json.loads(path.read_bytes())
        return found if isinstance(found, dict) and "model_type" in found else {}
    return {}


def _has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _PROCESSORS)


def _processor(home: str) -> Any:
    if not home or (os.path.isdir(home) and not _has_processor(Path(home))):
        raise LookupError(f"no {_PROCESSORS[0]} was found for {home or 'the model'}")
    maker = _imported("reading it").AutoImageProcessor
    return maker.from_pretrained(home, trust_remote_code=False)


def _prepare(processor: Any, frame: np.ndarray) -> np.ndarray:
    return np.asarray(processor(images=[images.pillow().fromarray(frame)])["pixel_values"][0])


def _decoder(processor: Any, source: Source) -> Any:
    """The processor that reads this head, which also tells how many boxes are kept.

    That is the model's own, unless it was saved with that of the other head.
    """
    import torch
    import transformers

    if not source.heads:  # a Mask2Former is often saved with MaskFormer's, which scores otherwise
        return transformers.Mask2FormerImageProcessor()
    softmax = source.heads == ["detr-softmax"]
    ones = SimpleNamespace(logits=torch.ones(1, _MANY, 2), pred_boxes=torch.ones(1, _MANY, 4))
    with suppress(AttributeError, TypeError):  # it has none, or one that needs more outputs
        scores = processor.post_process_object_detection(ones, 0.0)[0]["scores"]
        if softmax == bool(scores[0] == 0.5):
            source.fields.update({"max_detections": len(scores)} if len(scores) < _MANY else {})
            return processor
    return (transformers.DetrImageProcessor if softmax else transformers.RTDetrImageProcessor)()


def _predict(processor: Any, decoder: Any, boxless: bool, check: CheckFrame) -> Prediction:
    config, options = check.config, {}
    if check.resized:
        keys = ("height", "width") if config.resize == "stretch" else ("max_height", "max_width")
        options["size"] = dict(zip(keys, config.size))
        if getattr(processor, "pad_size", None):
            options["pad_size"] = dict(zip(("height", "width"), config.size))
    inputs = processor(images=[images.pillow().fromarray(check.frame)], **options)
    image = np.asarray(inputs["pixel_values"][0])
    inside = np.asarray(inputs[MASK][0]) if MASK in inputs else np.ones(image.shape[1:], np.int64)
    # As it would be padded in a batch with an image of the network's size.
    bars = [(0, max(more, 0)) for more in np.subtract(config.size, inside.shape)]
    image, inside = np.pad(image, [(0, 0), *bars]), np.pad(inside, bars)
    if decoder is None or inside.shape != config.size:
        return Prediction(image, None)
    import torch

    if model := _inner(check.model):
        takes_mask = MASK in inspect.signature(model.forward).parameters
        masks = {MASK: torch.from_numpy(inside[None])} if takes_mask else {}
        outputs = model(pixel_values=torch.from_numpy(check.image), **masks)
    else:
        names = instances.OUTPUTS if boxless else ("logits", "pred_boxes", "pred_masks")
        arrays = *check.outputs, check.extras.get(MASKS, 0)
        outputs = SimpleNamespace(**dict(zip(names, map(torch.tensor, arrays))))
    if boxless:
        return instances.of_boxless(decoder, outputs, check.frame.shape[:2], image)
    # Without a mask, boxes are in units of the padded input, as the processor's labels are.
    padded = np.divide(config.size, [inside.any(1).sum(), inside.any(0).sum()])
    target = check.frame.shape[:2] * (np.ones(2) if config.pixel_mask else padded)
    (found,) = decoder.post_process_object_detection(
        outputs, config.threshold, torch.tensor(target)[None]
    )
    prediction = Prediction(image, (found["boxes"], found["scores"], found["labels"]))
    if config.masks and type(decoder).__name__.startswith("RfDetr") and not config.has_bars:
        own = instances.masks_of(decoder, outputs, check.frame.shape[:2], found)
        return prediction._replace(masks=own)
    return prediction
