"""transformers' models for instance segmentation, against their processors' own masks."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from torchvision.ops import masks_to_boxes

from tests.export import detectors
from tests.graph.build import ops
from trt_deform import Detector, InputError
from trt_deform.formats import detector
from trt_deform_export import export, models, rewrite
from trt_deform_export.graph.detector import settings

from .test_huggingface import EDGES, EXAMPLE, FIXED, command, saved
from .whole import FRAMES, assert_refused


@torch.no_grad()
def assert_same_instances(path, model, processor, frame, bounded):
    """The model reads the detector's own input, which is not rounded to bytes."""
    config = detector.read(path)
    image = torch.tensor(frame).permute(2, 0, 1)[None] / 255
    image = torch.nn.functional.interpolate(
        image, config.size, mode="bilinear", antialias=config.antialias
    )
    pixels = processor(image, do_rescale=False, return_tensors="pt")["pixel_values"]
    (theirs,) = processor.post_process_instance_segmentation(
        model(pixel_values=pixels), 0.002, target_sizes=[frame.shape[:2]], return_binary_maps=True
    )
    found, masks = Detector(path)(frame), theirs["segmentation"].bool()
    assert len(masks) >= 10 and masks.float().mean((1, 2)).min() < 0.9
    for info, mask, box in zip(theirs["segments_info"], masks.numpy(), masks_to_boxes(masks)):
        row = np.argmin(abs(found.scores - info["score"]) + (found.labels != info["label_id"]))
        assert abs(found.scores[row] - info["score"]) < 1e-4
        assert (found.masks[row] & mask).sum() >= 0.99 * (found.masks[row] | mask).sum()
        if bounded:
            np.testing.assert_allclose(
                found.boxes[row], box.numpy() + np.array([0, 0, 1, 1]), atol=2
            )
    return len(found), len(masks)


@pytest.mark.slow
def test_mask2former_from_its_folder_and_from_a_file(path, capsys, monkeypatch):
    model, processor = detectors.mask2former(), transformers.Mask2FormerImageProcessor(size=FIXED)
    folder = saved(path.with_name("hf"), model, processor)
    assert command("export", folder, "--detector", "--dynamic", 0, "-o", path) == 0
    assert "matches transformers's own prediction, with its masks" in capsys.readouterr().out
    assert detector.read(path).classes == tuple("abcdefgh")
    for frame in FRAMES:
        ours, theirs = assert_same_instances(path, model, processor, frame, True)
        assert ours == theirs

    export(model, EXAMPLE, bare := folder / "bare.onnx")
    rewrite(bare, path, detector=True, fp16=True)
    path.unlink()
    for masks in ({"grid": (64, 64), "nearest": True}, {"grid": (384, 384), "bias": 0.5}):
        assert_refused(
            monkeypatch,
            lambda: rewrite(bare, path, detector=True),
            path,
            masks={**masks, "bounds": True},
        )


def test_a_mask2former_is_stretched_only_if_its_processor_or_the_user_says_so():
    config = transformers.Mask2FormerConfig(backbone_config=detectors.resnet())
    model = transformers.Mask2FormerPreTrainedModel(config)
    given = {"preprocessor": transformers.Mask2FormerImageProcessor(size=EDGES)}
    with pytest.raises(InputError, match="size of its own"):
        settings.gather(given, models.of_model(model, given)).config((96, 128))
    given["resize"] = "stretch"
    chosen = settings.gather(given, models.of_model(model, given))
    assert not chosen.overridden(chosen.config((96, 128)))


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["tracing", "dynamo"])
def test_rf_detrs_masks_leave_as_factors(path, capsys, exporter):
    model = detectors.rf_detr("RfDetrForInstanceSegmentation")
    processor = transformers.RfDetrImageProcessor(size=FIXED)
    options = {"detector": {"preprocessor": processor}, "exporter": exporter, "target": "jetpack6"}
    export(model, EXAMPLE, path, **options)
    assert "own prediction, with its masks" in capsys.readouterr().out
    graph = onnx.load(path)
    assert (
        not ops(graph)["Einsum"]
        and graph.graph.output[-1].type.tensor_type.shape.dim[1].dim_value > 20
    )
    assert_same_instances(path, model, processor, FRAMES[0], False)


@pytest.mark.slow
def test_a_semantic_model_is_refused_by_name_and_gives_its_raw_outputs(path):
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4}
    model = detectors.build("SegformerForSemanticSegmentation", **sizes, decoder_hidden_size=8)
    processor = transformers.SegformerImageProcessor(size=FIXED)
    with pytest.raises(InputError, match=r"(?s)a semantic map.*without --detector"):
        export(model, EXAMPLE, path, detector={"preprocessor": processor})
    export(model, EXAMPLE, path)
    assert [output.name for output in onnx.load(path).graph.output] == ["logits"]
