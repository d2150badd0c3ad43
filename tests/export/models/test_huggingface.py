"""transformers' models and folders become the detectors that its own processors make of them."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from tests.export import detectors
from tests.marks import slow
from trt_deform import InputError, cli
from trt_deform.formats import detector, examples, frames, preprocessing
from trt_deform_export import export, models, rewrite
from trt_deform_export.graph.detector import reference, settings
from trt_deform_export.graph.ir.storage import save_model

from .whole import FRAMES, assert_batches, assert_refused, assert_same_boxes

FIXED, BOX = {"height": 96, "width": 128}, {"max_height": 96, "max_width": 128}
PADDED = {"size": BOX, "do_pad": True, "pad_size": FIXED}
EDGES = {"shortest_edge": 96, "longest_edge": 128}
EXAMPLE = torch.rand(1, 3, 96, 128)


def command(*words):
    return cli.main(list(map(str, words)))


def rt_detr():
    """With all the blocks that its config describes."""
    backbone = detectors.resnet(transformers.RTDetrResNetConfig)
    options = {"backbone_config": backbone, **detectors.HYBRID}
    return detectors.build("RTDetrForObjectDetection", 1.1, **options)


def saved(folder, model, processor):
    model.config.id2label = dict(enumerate("abcdefgh"))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def predicted(model, processor, frame, target=None, **options):
    outputs = model(**processor(Image.fromarray(frame), return_tensors="pt", **options))
    (found,) = processor.post_process_object_detection(outputs, 0.001, [target or frame.shape[:2]])
    return found["boxes"], found["scores"], found["labels"]


@pytest.mark.parametrize(
    ("kind", "options", "size"),
    [
        ("RTDetr", {"size": FIXED}, (96, 128)),
        ("RTDetr", PADDED, (96, 128)),
        ("RTDetr", {**PADDED, "pad_size": {"height": 128, "width": 160}}, (128, 160)),
        ("RTDetr", {"size": FIXED, "do_rescale": False, "do_normalize": True}, (96, 128)),
        ("RTDetrImageProcessorPil", {"size": BOX}, (96, 128)),
        ("DeformableDetr", {"size": EDGES, "image_mean": [0.2, 0.3, 0.4]}, (96, 128)),
        ("RfDetr", {"size": FIXED}, (96, 128)),
    ],
)
def test_the_steps_give_the_processors_input(kind, options, size):
    processor = getattr(transformers, kind + "ImageProcessor" * ("Pil" not in kind))(**options)
    source = models.of_model(nn.Identity(), {"preprocessor": processor})
    chosen = settings.gather({}, source)
    steps = chosen.config(chosen.size())
    assert steps.size == size
    for frame in FRAMES:
        theirs = np.asarray(processor(Image.fromarray(frame))["pixel_values"][0])
        ours, (_, height, width) = reference.preprocess(frame, steps)[0], theirs.shape
        levels = (
            (ours[:, :height, :width] - theirs) * np.reshape(steps.std, (3, 1, 1)) / steps.scale
        )
        assert abs(levels).max() < 1.1
        assert not ours[:, height:].any() and not ours[:, :, width:].any()


def test_a_padded_folder_by_the_readmes_command(path):
    model, processor = rt_detr(), transformers.RTDetrImageProcessor(**PADDED)
    folder = saved(path.with_name("hf"), model, processor)
    Image.fromarray(FRAMES[0][::-1]).save(photo := path.with_name("photo.png"))
    assert command("export", folder, "-o", path, "--detector", "--inputs", photo, "--strict") == 0
    steps = detector.read(path)
    assert (steps.size, steps.classes, steps.pixel_mask) == ((96, 128), tuple("abcdefgh"), False)
    assert np.array_equal(frames.frames_in(examples.load(path).cases[0].inputs)[0], FRAMES[0][::-1])
    # The model's boxes span the padded input: 67 of its 96 rows, and 99 of its 128 columns.
    for frame, target in zip(FRAMES, [(301 * 96 / 67, 570), (400, 413 * 128 / 99)]):
        assert_same_boxes(path, frame, *predicted(model, processor, frame, target))


@pytest.mark.parametrize("make", [slow(detectors.d_fine)])
def test_a_processors_result_as_the_example(path, make):
    model, processor = make(), transformers.RTDetrImageProcessor(size=FIXED, do_normalize=True)
    example = dict(processor(FRAMES[1], return_tensors="pt"), pixel_mask=torch.ones(1, 96, 128))
    export(model, example, path, detector={"preprocessor": processor})
    assert_same_boxes(path, FRAMES[0], *predicted(model, processor, FRAMES[0]))


def test_a_letterboxed_detr_gets_its_mask_from_a_model_and_from_a_file(path):
    model = detectors.deformable_detr()
    processor = transformers.DeformableDetrImageProcessor(size=EDGES)
    folder = saved(path.with_name("hf"), model, processor)
    export(model, EXAMPLE, path, detector={"preprocessor": folder})
    mask = torch.ones(1, 96, 128, dtype=torch.long)
    export(model, {"pixel_values": EXAMPLE, "pixel_mask": mask}, folder / "bare.onnx")
    rewrite(folder / "bare.onnx", folder / "whole.onnx", detector=True)
    for file in (path, folder / "whole.onnx"):
        assert detector.read(file).pixel_mask
        for frame in FRAMES:
            assert_same_boxes(file, frame, *predicted(model, processor, frame, pad_size=FIXED))

    bare = onnx.load(folder / "bare.onnx")
    bare.graph.initializer.append(onnx.numpy_helper.from_array(mask.numpy(), "pixel_mask"))
    del bare.graph.input[1]
    save_model(bare, folder / "unmasked.onnx")
    with pytest.raises(InputError, match="needs a pixel mask"):
        rewrite(folder / "unmasked.onnx", folder / "other.onnx", detector=True)


@pytest.mark.parametrize(
    ("option", "batch"), [slow("--dynamic=0", None), ("--shapes=2x3x96x128", 2)]
)
def test_each_frame_of_a_batch_gets_its_own_mask(path, option, batch):
    model = detectors.deformable_detr()
    processor = transformers.DeformableDetrImageProcessor(size=EDGES)
    folder = saved(path.with_name("hf"), model, processor)
    assert command("export", folder, "-o", path, "--detector", option) == 0
    assert detector.read(path).pixel_mask
    assert_batches(path, batch, lambda frame: predicted(model, processor, frame, pad_size=FIXED))


@pytest.mark.parametrize(
    "spoilt",
    [
        {"mean": [0.5] * 3},
        {"network_order": "bgr"},
        {"antialias": False},
        {"resize": "stretch"},
        {"fill": 114},
        {"clip": True},
        {"max_detections": 200},
        {"reads_mask": False},
    ],
    ids=lambda spoilt: next(iter(spoilt)),
)
def test_a_spoilt_setting_is_refused(path, monkeypatch, spoilt):
    model = detectors.deformable_detr()
    request = {"preprocessor": transformers.DeformableDetrImageProcessor(size=EDGES)}
    assert_refused(
        monkeypatch, lambda: export(model, EXAMPLE, path, detector=request), path, **spoilt
    )


def test_a_wrapper_that_normalises_is_noticed(path, monkeypatch):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = rt_detr()

        def forward(self, x):
            return self.model(2 * x - 1)

    request = {"preprocessor": transformers.RTDetrImageProcessor(size=FIXED)}
    assert_refused(monkeypatch, lambda: export(Wrapper(), EXAMPLE, path, detector=request), path)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({}, "(?s)no preprocessor_config.json.*mean, std, resize.*--imagenet.*--resize stretch"),
        ({"preprocessor": transformers.RTDetrImageProcessor(size=FIXED, resample=3)}, "bilinear"),
        ({"mean": 0, "std": 1, "resize": "stretch", "classes": list("abcdefg")}, "7 class names"),
    ],
)
def test_what_the_source_does_not_say_is_not_guessed(path, request_, message):
    with pytest.raises(InputError, match=message):
        export(rt_detr(), EXAMPLE, path, detector=request_ or True)


def test_upright_photographs_turn_a_size_that_is_given_by_edges():
    processor = transformers.DetrImageProcessor(size=EDGES)
    source = models.of_model(nn.Identity(), {"preprocessor": processor})
    for given, size in (([], (96, 128)), ([FRAMES[0].swapaxes(0, 1)], (128, 96))):
        assert settings.gather({"frames": given}, source).size() == size


def test_a_bare_network_records_the_processors_normalisation(path):
    processor = transformers.RTDetrImageProcessor(size=FIXED, do_normalize=True)
    assert command("export", saved(path.with_name("hf"), rt_detr(), processor), "-o", path) == 0
    assert preprocessing.read(path).mean == pytest.approx(processor.image_mean)
    assert examples.load(path).cases[0].inputs["pixel_values"].shape == (1, 3, 96, 128)


@pytest.mark.parametrize("fault", ["lacks", "has other shapes", "has more layers"])
def test_a_folder_whose_weights_do_not_fit_is_refused(path, capsys, fault):
    folder = saved(path.with_name("hf"), rt_detr(), transformers.RTDetrImageProcessor())
    state = load_file(folder / "model.safetensors")
    layer = {name: value for name, value in state.items() if "decoder.layers.0." in name}
    if fault == "lacks":
        state = {name: value for name, value in state.items() if name not in layer}
    elif fault == "has more layers":
        state.update({n.replace("layers.0.", "layers.1."): v.clone() for n, v in layer.items()})
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "decoder_ffn_dim": 32}))
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    assert command("export", folder, "-o", path) == 1
    assert f"It {fault}" in capsys.readouterr().err and not path.exists()


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        ((torch.ones(1, 3, 8, 8), torch.ones(1, 8, 8)), {}, "2 tensors"),
        (torch.ones(1, 1, 8, 8), {}, "float32 1x1x8x8"),
        (torch.ones(1, 3, 8, 8), {"dynamic_axes": {"input": [0, 2]}}, "only the batch"),
        (torch.ones(2, 3, 8, 8), {}, "a semantic map"),
    ],
)
def test_what_is_no_detector_is_refused(path, example, options, message):
    stated = {"mean": 0, "std": 1, "resize": "stretch"}
    with pytest.raises(InputError, match=message):
        export(nn.Conv2d(3, 4, 1), example, path, detector=stated, **options)
    assert not path.exists()
