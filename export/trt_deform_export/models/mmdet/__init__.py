"""MMDetection: a detector from its config and checkpoint, and the settings of its test pipeline."""

from __future__ import annotations

import logging
import os
import re
import warnings
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping
from unittest import mock

import numpy as np

from trt_deform.errors import Error, InputError, SetupError, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform_export.graph.detector import probing, reference
from trt_deform_export.graph.detector.source import CheckFrame, Fields, Prediction, Source
from trt_deform_export.patching.introspection import is_a, within

if TYPE_CHECKING:
    from mmdet.models import BaseDetector
    from mmengine import Config
    from torch import nn

    from .raw_detector import RawDetector

_PACKAGE = "mmdet"
_SUFFIXES = (".py", ".json", ".yaml", ".yml")
_NO_CONFIG = "If the file defines a model in PyTorch, name what makes it, as in file.py:callable."
#: A config mostly inherits its dataset's size from COCO's, which is not meant for thumbnails.
_MOST_ENLARGEMENT = 4


def load_mmdet(
    config: PathLike | Config, weights: PathLike | None = None, *, weights_key: str | None = None
) -> RawDetector:
    """Build an mmdet detector for `export`, and print how its images must be normalised.

    Args:
        config: a config of mmdet 3, or its file.
        weights: its checkpoint. Without one, the weights are seeded.
        weights_key: which of the checkpoint's sets of weights to take, as for `load_weights`.

    Returns:
        A module from images to the heads' raw outputs. Its `detector` is mmdet's model.

    Example:
        >>> export(load_mmdet("dino.py", "epoch_12.pth"), torch.rand(1, 3, 800, 800), "dino.onnx")
    """
    model = _made(config, weights, weights_key)
    print(_describe(model.detector))
    return model


def load(spec: str, weights: PathLike | None, key: str | None) -> RawDetector | None:
    """A config file. A config.json of transformers is none."""
    if not spec.endswith(_SUFFIXES) or os.path.isdir(spec):
        return None
    with suppress(OSError):
        if spec.endswith(".json") and b'"model_type"' in Path(spec).read_bytes():
            return None
    model = _made(spec, weights, key)
    if weights is None:
        raise InputError(
            f"The config {spec} describes a model, but has no weights.",
            "Name its checkpoint with --weights, such as `--weights work_dirs/run/epoch_12.pth`.",
        )
    return model


def weights_key(has: Callable[[str], bool]) -> str | None:
    """mmengine saves the averaged weights as the state dict, and the others under their key."""
    return "state_dict" if has("meta") and has("ema_state_dict") else None


def network(model: Any, whole: bool) -> nn.Module | None:
    """The outputs get the names by which a whole detector finds them."""
    if not whole or (detector := _unwrapped(model)) is None:
        return None
    if _has_known_head(detector):
        return _raw(model) if model is detector else None
    from . import candidate_network

    if objection := candidate_network.objection(detector):
        raise InputError(
            f"A whole detector cannot give the boxes of this {type(detector).__name__}: "
            f"{objection}.",
            "Change that in the config; or export it without --detector, and decode its outputs.",
        )
    return candidate_network.CandidateNetwork(detector, _clipping_step(detector))


def _unwrapped(model: Any) -> BaseDetector | None:
    """The detector that `model` is, or that `load_mmdet` put in it."""
    model = model.detector if is_a(model, "trt_deform_export", "RawDetector") else model
    return model if is_a(model, _PACKAGE, "BaseDetector") else None


def _has_known_head(detector: BaseDetector) -> bool:
    """Whether the decoding node reads its raw outputs."""
    head = getattr(detector, "bbox_head", None)
    return is_a(detector, _PACKAGE, "DetectionTransformer") or is_a(head, _PACKAGE, "CenterNetHead")


def _clipping_step(detector: BaseDetector) -> int:
    """To what multiple the pipeline pads what mmdet takes for the image; 0 if to a fixed size."""
    with suppress(AttributeError, LookupError, RuntimeError):  # `of_model` says what it lacks
        for step in _steps(detector):
            if re.search(r"\bPad\b", str(step["type"])):
                return int(step.get("size_divisor") or 0)
    return 1


def wrapped(model: Any, example_inputs: object) -> RawDetector | None:
    """For a detector that needs data samples, and gets images alone."""
    several = isinstance(example_inputs, (tuple, list)) and len(example_inputs) != 1
    if several or isinstance(example_inputs, Mapping) or hasattr(model, "language_model"):
        return None
    kinds = "DetectionTransformer", "TwoStageDetector"
    return _raw(model) if any(is_a(model, _PACKAGE, kind) for kind in kinds) else None


def _raw(detector: BaseDetector) -> RawDetector:
    from .raw_detector import RawDetector

    return RawDetector(detector)


def of_model(model: object, given: Fields) -> Source | None:
    """It needs the `cfg` and `dataset_meta` that `load_mmdet` and mmdet's init_detector add."""
    detector = next(within(model, _PACKAGE, "BaseDetector"), None)
    if detector is None:
        return None
    source = Source(_PACKAGE, {"antialias": False}, most_enlargement=_MOST_ENLARGEMENT)
    if classes := getattr(detector, "dataset_meta", {}).get("classes"):
        source.fields["classes"] = [classes] if isinstance(classes, str) else list(classes)
    head = getattr(detector, "bbox_head", None)
    options = getattr(head, "test_cfg", None) or {}
    if is_a(detector, _PACKAGE, "DetectionTransformer"):
        source.heads = ["detr" if head.loss_cls.use_sigmoid else "detr-softmax"]  # type: ignore[union-attr]
        source.outputs, source.reads_mask = ("cls_scores", "bbox_preds"), True
        source.fields["max_detections"] = options.get("max_per_img", detector.num_queries)
    elif is_a(head, _PACKAGE, "CenterNetHead"):
        source.heads = ["centernet"]
        source.outputs = [f"{name}_preds_0" for name in ("center_heatmap", "wh", "offset")]
        source.fields.update(max_detections=options.get("topk", 100), clip=False)
    elif _unwrapped(model):
        from . import candidate_network

        if not candidate_network.objection(detector):
            candidate_network.describe(detector, _clipping_step(detector), source)
    try:
        pipeline = _test_pipeline(detector)
        probing.probe(lambda frame: _prepared(detector, pipeline, frame)[0], source)
    except Exception as error:  # the pipeline is the user's code
        raise_if_exhausted(error)
        source.objection = f"The model's test pipeline cannot be used: {error}."
        source.fields.update(_normalisation(detector))
        return source
    if source.candidates and source.turns:
        divisor = getattr(detector.data_preprocessor, "pad_size_divisor", 1)
        source.pads_to = int(np.lcm(_clipping_step(detector) or 1, divisor))
    source.predict = partial(_predict, pipeline)
    return source


def _steps(detector: BaseDetector) -> list[Fields]:
    from mmdet.utils import get_test_pipeline_cfg

    if not hasattr(detector, "cfg"):
        raise LookupError("it has no config, as it would from load_mmdet or init_detector")
    return list(get_test_pipeline_cfg(detector.cfg))


def _test_pipeline(detector: BaseDetector) -> Callable[[Fields], Any]:
    """From an array, as mmdet's inference_detector makes it."""
    from mmcv.transforms import Compose
    from mmengine import DefaultScope

    first, *others = _steps(detector)
    steps = [step for step in others if "Annotations" not in str(step["type"])]
    with DefaultScope.overwrite_default_scope(detector.cfg.get("default_scope") or _PACKAGE):
        pipeline: Callable[[Fields], Any] = Compose(
            [{**first, "type": "mmdet.LoadImageFromNDArray"}, *steps]
        )
    return pipeline


def _prepared(
    detector: BaseDetector, pipeline: Callable[[Fields], Any], frame: np.ndarray
) -> tuple[np.ndarray, Any]:
    """The network's input for an RGB frame, and the data sample that goes with it."""
    packed = pipeline({"img": np.ascontiguousarray(frame[..., ::-1]), "img_id": 0})
    batch = detector.data_preprocessor({key: [value] for key, value in packed.items()}, False)
    return batch["inputs"][0].float().cpu().numpy(), batch["data_samples"][0]


def _predict(pipeline: Callable[[Fields], Any], check: CheckFrame) -> Prediction:
    import torch

    detector = next(within(check.model, _PACKAGE, "BaseDetector"))
    if check.resized:
        pipeline = partial(_to_another_size, check, _clipping_step(detector))
    image, sample = _prepared(detector, pipeline, check.frame)
    sample.set_metainfo({"batch_input_shape": check.config.size})
    head = getattr(detector, "roi_head", None)
    with mock.patch.dict(head._modules if head else {}, mask_head=None):
        found = detector.predict(torch.from_numpy(check.image), [sample])[0].pred_instances
    return Prediction(image, (found.bboxes, found.scores, found.labels))


def _to_another_size(check: CheckFrame, step: int, results: Fields) -> Fields:
    """In place of the config's pipeline, whose size the user has replaced."""
    import mmcv
    import torch
    from mmdet.structures import DetDataSample

    config, own = check.config, check.frame.shape[:2]
    top, left, height, width, *_ = reference.placement(check.frame, config)
    pixels = mmcv.imresize(results["img"], (width, height))
    if config.fill is not None:
        bars = left, top, config.size[1] - width - left, config.size[0] - height - top
        pixels = mmcv.impad(pixels, padding=bars, pad_val=(config.fill,) * 3)
    shape = tuple(-(side // -step) * step for side in (height, width)) if step else config.size
    meta = {"ori_shape": own, "img_shape": shape, "border": [top, 0, left, 0]}
    sample = DetDataSample(metainfo={**meta, "scale_factor": (width / own[1], height / own[0])})
    return {"inputs": torch.from_numpy(pixels).permute(2, 0, 1), "data_samples": sample}


def _made(config: PathLike | Config, weights: PathLike | None, key: str | None) -> RawDetector:
    from trt_deform_export.loading import checkpoint
    from trt_deform_export.loading.weights import load_contents
    from trt_deform_export.patching.extensions import without_extensions

    with without_extensions(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _import_mmdet(config)
        try:
            detector = _build(config, seeded=weights is None)
        except Error:
            raise
        except Exception as error:  # the config is the user's code, and so may be what it names
            raise_if_exhausted(error, "Cannot make the model")
            raise InputError(
                f"Cannot make the model of {_name(config)}: {type(error).__name__}: "
                f"{str(error) or 'mmengine cannot read it as a config'}",
                "Give a config of mmdet 3, with the files in its _base_, and run from the folder "
                f"that its custom_imports are in. {_NO_CONFIG}",
            ) from error
    if weights is not None:
        contents = checkpoint.read(Path(weights))
        load_contents(detector, contents, weights, key)
        meta = checkpoint.member(contents.root, "meta")
        own = checkpoint.member(meta, "dataset_meta")
        found = [checkpoint.member(own, "classes"), checkpoint.member(own, "CLASSES")]
        found += [checkpoint.member(meta, "CLASSES"), detector.dataset_meta["classes"]]
        detector.dataset_meta["classes"] = next(filter(None, found), None)
    return _raw(detector).eval()


def _name(config: PathLike | Config) -> str:
    return str(getattr(config, "filename", config) or "the config")


def _import_mmdet(config: PathLike | Config) -> None:
    try:
        mmcv = import_module("mmcv")
        # mmdet's last release refuses mmcv's last, 2.2.0, which came after it and works with it.
        version = "2.1.0" if mmcv.__version__.startswith("2.2.") else mmcv.__version__
        with mock.patch.object(mmcv, "__version__", version):
            import_module("mmdet.models")
        import_module("mmengine")
    except (ImportError, AssertionError) as error:
        raise SetupError(
            f"{_name(config)} is read as a config of mmdet, which cannot be imported: {error}",
            f"Run `pip install mmdet mmcv-lite`. {_NO_CONFIG}",
        ) from error


def _build(config: PathLike | Config, seeded: bool) -> BaseDetector:
    import torch
    from mmengine import MODELS, Config, DefaultScope

    if not isinstance(config, Config):
        if not Path(config).is_file():
            raise InputError(f"There is no config file {config}.")
        config = Config.fromfile(Path(config))
    if not isinstance(config.get("model"), Mapping):
        raise InputError(
            f"{_name(config)} is no config of a detector: it has no `model = dict(...)`.",
            _NO_CONFIG,
        )
    if "language_model" in config.model:  # whose constructor would download it
        raise InputError(
            f"The model of {_name(config)} takes its prompt as text, which no engine can.",
            "Export transformers' Grounding DINO or MM Grounding DINO, which take tokens.",
        )
    scope = config.get("default_scope") or "mmdet"
    with DefaultScope.overwrite_default_scope(scope), torch.random.fork_rng(()), _quiet():
        torch.manual_seed(0)
        detector = MODELS.build(_self_contained(config.model))
        if seeded:  # some constructors leave their parameters unset
            detector.init_weights()
    dataset = (config.get("test_dataloader") or {}).get("dataset", {})
    detector.cfg = config
    detector.dataset_meta = {"classes": (dataset.get("metainfo") or {}).get("classes")}
    return detector


def _self_contained(value: object) -> object:
    """A part of a config, without what it would download or needs several processes for."""
    if isinstance(value, (list, tuple)):
        return type(value)(_self_contained(each) for each in value if not _is_download(each))
    if not isinstance(value, dict):
        return value
    kept = {key: _self_contained(each) for key, each in value.items() if not _is_download(each)}
    if kept.get("pretrained"):
        kept["pretrained"] = False if kept["pretrained"] is True else None
    kept.pop("teacher_ckpt", None)  # a distillation's teacher serves only training
    if kept.get("type") in ("SyncBN", "MMSyncBN"):
        kept["type"] = "BN"
        kept.pop("stats_mode", None)
    return type(value)(kept)


def _is_download(value: object) -> bool:
    return isinstance(value, dict) and "Pretrained" in str(value.get("type"))


@contextmanager
def _quiet() -> Iterator[None]:
    """mmengine logs how it initialised each parameter."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _normalisation(detector: BaseDetector) -> Fields:
    """That of the data preprocessor, which gets BGR. Empty if the pipeline normalises instead."""
    step = detector.data_preprocessor
    if not hasattr(step, "pad_size_divisor"):
        return {}
    mean, std = (
        np.broadcast_to(getattr(step, name).flatten().tolist() if hasattr(step, name) else n, 3)
        for name, n in (("mean", 0), ("std", 1))
    )
    order = "rgb" if getattr(step, "_channel_conversion", False) else "bgr"
    return {"mean": (mean / 255).tolist(), "std": (std / 255).tolist(), "network_order": order}


def _describe(detector: BaseDetector) -> str:
    if not (fields := _normalisation(detector)):
        return "The config has no data_preprocessor: normalise images as its test pipeline does."
    mean, std = (", ".join(f"{255 * v:g}" for v in fields[name]) for name in ("mean", "std"))
    divisor = detector.data_preprocessor.pad_size_divisor
    return (
        f"The network takes {fields['network_order'].upper()} in 0 to 255, less the mean "
        f"[{mean}], divided by the std [{std}]."
        + f" mmdet pads each side to a multiple of {divisor}."
        * (divisor > 1)
    )
