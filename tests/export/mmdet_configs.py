"""mmdet's own configs, made shallow and narrow, with checkpoints as its runner saves them."""

import copy
import re
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from skimage import data
from torch.nn.modules.utils import _pair
from torchvision.ops import deform_conv2d, nms, roi_align

from trt_deform_export import load_mmdet

FRAME = data.coffee()[::4, 44:556:4][:96]
STAGES = [8, 16, 32, 64]
BACKBONE = {"depth": 18, "base_channels": 8, "stem_channels": 8}
DCN_BACKBONE = {"base_channels": 2, "stem_channels": 8, "stage_with_dcn": (False,) * 3 + (True,)}
BOX_HEAD = {"type": "Shared2FCBBoxHead", "in_channels": 32, "fc_out_channels": 16, "num_classes": 3}
FPN = {"in_channels": STAGES, "out_channels": 32}
HEAD = {"num_classes": 3, "in_channels": 32, "feat_channels": 32}
WIDE = {"embed_dims": 32}
LAYER = {"self_attn_cfg": WIDE, "ffn_cfg": {**WIDE, "feedforward_channels": 32}}
ENCODER = {"num_layers": 1, "layer_cfg": LAYER}
DECODER = {"num_layers": 2, "layer_cfg": {**LAYER, "cross_attn_cfg": WIDE}}
THIN = {"ffn_cfg": {"feedforward_channels": 32}}
POSITIONS = {"num_feats": 16}
PYRAMID = {"backbone": BACKBONE, "neck": {**FPN, "num_outs": 3}}
STRIDES = {"strides": [8, 16, 32]}
ANCHORED = {**HEAD, "stacked_convs": 1, "anchor_generator": STRIDES}
FREE = {**HEAD, "stacked_convs": 1, **STRIDES}
STAR = {"type": "AnchorGenerator", "ratios": [1], "scales": [8], "center_offset": 0, **STRIDES}
RPN = {"in_channels": 32, "feat_channels": 32}
PROPOSALS = {"rpn": {"nms_pre": 60, "max_per_img": 40}}
CSP = {"deepen_factor": 0.1, "widen_factor": 0.125}
PAFPN = {"in_channels": [32, 64, 128], "out_channels": 32}
QUERIES = {
    "num_queries": 20,
    "backbone": BACKBONE,
    "neck": {"in_channels": STAGES[3:]},
    "encoder": {"num_layers": 1, "layer_cfg": THIN},
    "decoder": {"num_layers": 2, "layer_cfg": THIN},
    "bbox_head": {"num_classes": 3},
    "test_cfg": {"max_per_img": 15},
}

#: Each detector's config in mmdet, and what is changed in its model.
CONFIGS = {
    "fcos": (
        "fcos/fcos_r50-dcn-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py",
        {
            "backbone": {**BACKBONE, "dcn": None, "norm_cfg": {"type": "SyncBN"}},
            "neck": {**FPN, "num_outs": 3},
            "bbox_head": {**HEAD, "stacked_convs": 1, "strides": [8, 16, 32]},
        },
    ),
    "atss": (
        "dyhead/atss_r50_fpn_dyhead_1x_coco.py",
        {
            "backbone": BACKBONE,
            "neck": [
                {"type": "FPN", **FPN, "start_level": 2, "num_outs": 2},
                {"type": "DyHead", "in_channels": 32, "out_channels": 32, "num_blocks": 1},
            ],
            "bbox_head": {**HEAD, "anchor_generator": {"strides": [16, 32]}},
        },
    ),
    "deformable": (
        "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
        {
            "num_queries": 20,
            "backbone": BACKBONE,
            "neck": {"in_channels": STAGES[1:]},
            "encoder": {"num_layers": 1, "layer_cfg": THIN},
            "decoder": {"num_layers": 1, "layer_cfg": THIN},
            "bbox_head": {"num_classes": 3},
            "test_cfg": {"max_per_img": 30},
        },
    ),
    "dino": (
        "dino/dino-4scale_r50_8xb2-12e_coco.py",
        {
            "num_queries": 10,
            "backbone": BACKBONE,
            "neck": {"in_channels": STAGES[1:]},  # DINO's code fixes the width at 256
            "encoder": {"num_layers": 1, "layer_cfg": THIN},
            "decoder": {"num_layers": 2, "layer_cfg": THIN},
            "bbox_head": {"num_classes": 3},
            "test_cfg": {"max_per_img": 20},
        },
    ),
    "cascade": (
        "dcn/cascade-mask-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
        {
            "backbone": DCN_BACKBONE,
            "neck": FPN,
            "rpn_head": RPN,
            "roi_head": {
                "bbox_roi_extractor": {"out_channels": 32, "finest_scale": 14},
                "bbox_head": [{**BOX_HEAD, "reg_class_agnostic": i == 1} for i in range(3)],
                "mask_roi_extractor": {"out_channels": 32},
                "mask_head": {"in_channels": 32, "conv_out_channels": 8, "num_convs": 1},
            },
            "test_cfg": PROPOSALS,
        },
    ),
    "faster": (
        "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
        {
            "backbone": BACKBONE,
            "neck": FPN,
            "rpn_head": RPN,
            "roi_head": {
                "bbox_roi_extractor": {"out_channels": 32, "finest_scale": 14},
                "bbox_head": BOX_HEAD,
            },
            "test_cfg": PROPOSALS,
        },
    ),
    "single": (  # one level, with more anchors than TensorRT's TopK can keep
        "faster_rcnn/faster-rcnn_r50-caffe-dc5_1x_coco.py",
        {
            "backbone": {"base_channels": 1, "stem_channels": 8},
            "rpn_head": {**RPN, "anchor_generator": {"scales": [1 + n / 5 for n in range(30)]}},
            "roi_head": {"bbox_roi_extractor": {"out_channels": 32}, "bbox_head": BOX_HEAD},
            "test_cfg": {"rpn": {"nms_pre": 3900, "max_per_img": 40}},
        },
    ),
    "vfnet": (
        "vfnet/vfnet_r50_fpn_1x_coco.py",
        {**PYRAMID, "bbox_head": {**FREE, "anchor_generator": STAR}},
    ),
    "gfl": ("gfl/gfl_r50_fpn_1x_coco.py", {**PYRAMID, "bbox_head": ANCHORED}),
    "retina": ("retinanet/retinanet_r50_fpn_1x_coco.py", {**PYRAMID, "bbox_head": ANCHORED}),
    "fsaf": ("fsaf/fsaf_r50_fpn_1x_coco.py", {**PYRAMID, "bbox_head": ANCHORED}),
    "paa": ("paa/paa_r50_fpn_1x_coco.py", {**PYRAMID, "bbox_head": ANCHORED}),
    "tood": (
        "tood/tood_r50_fpn_1x_coco.py",
        {**PYRAMID, "bbox_head": {**ANCHORED, "stacked_convs": 2}},
    ),
    "fovea": ("foveabox/fovea_r50_fpn_4xb4-1x_coco.py", {**PYRAMID, "bbox_head": FREE}),
    "reppoints": (
        "reppoints/reppoints-moment_r50_fpn_1x_coco.py",
        {
            **PYRAMID,
            "bbox_head": {**HEAD, "point_feat_channels": 32, "point_strides": [8, 16, 32]},
        },
    ),
    "yolof": (
        "yolof/yolof_r50-c5_8xb8-1x_coco.py",
        {
            "backbone": BACKBONE,
            "neck": {"in_channels": 64, "out_channels": 32, "block_mid_channels": 8},
            "bbox_head": {"num_classes": 3, "in_channels": 32, "bbox_coder": {"ctr_clamp": 4}},
        },
    ),
    "rtmdet": (
        "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
        {"backbone": CSP, "neck": PAFPN, "bbox_head": HEAD},
    ),
    "yolox": (
        "yolox/yolox_tiny_8xb8-300e_coco.py",
        {"backbone": CSP, "neck": PAFPN, "bbox_head": HEAD},
    ),
    "detr": ("detr/detr_r50_8xb2-150e_coco.py", QUERIES),
    "conditional": ("conditional_detr/conditional-detr_r50_8xb2-50e_coco.py", QUERIES),
    "dab": ("dab_detr/dab-detr_r50_8xb2-50e_coco.py", QUERIES),
    "ddq": (
        "ddq/ddq-detr-4scale_r50_8xb2-12e_coco.py",
        {**QUERIES, "neck": {"in_channels": STAGES[1:]}},
    ),
    "mask2former": (
        "mask2former/mask2former_r50_8xb2-lsj-50e_coco.py",
        {
            "backbone": BACKBONE,
            "panoptic_head": {
                **FPN,
                "feat_channels": 32,
                "num_queries": 10,
                "pixel_decoder": {"encoder": ENCODER, "positional_encoding": POSITIONS},
                "positional_encoding": POSITIONS,
                "transformer_decoder": DECODER,
            },
        },
    ),
}


def write(name, folder, test_cfg=None, adjust=None):
    """The paths of a config and its checkpoint, and mmdet's model with those weights."""
    base, changes = CONFIGS[name]
    if test_cfg:
        changes = {**changes, "test_cfg": {**changes.get("test_cfg", {}), **test_cfg}}
    base = Path(find_spec("mmdet").origin).parent / ".mim/configs" / base
    config, checkpoint = folder / f"{name}.py", folder / f"{name}.pth"
    config.write_text(f"_base_ = {str(base)!r}\nmodel = {changes!r}\n")
    detector = load_mmdet(config).detector
    with torch.no_grad():
        for parameter in detector.parameters():  # offsets and many other layers start at zero
            parameter += 0.05 * torch.randn_like(parameter)
        if adjust:
            adjust(detector)

    from mmengine import MessageHub

    hub = MessageHub("training")
    hub.update_scalar("train/loss", 0.5)
    meta = {"epoch": 12, "dataset_meta": {"classes": ("a", "b", "c")}}
    state = copy.deepcopy(detector.state_dict())
    torch.save({"meta": meta, "state_dict": state, "message_hub": hub.state_dict()}, checkpoint)
    return config, checkpoint, detector


IN_PROPORTION = {"type": "Resize", "scale": (128, 96), "keep_ratio": True}


def resized(config, *steps):
    """Give the config a test pipeline of these steps."""
    pipeline = [{"type": "LoadImageFromFile"}, *steps, {"type": "PackDetInputs"}]
    with config.open("a") as file:
        file.write(f"test_dataloader = dict(dataset=dict(pipeline={pipeline!r}))\n")


def use_torchvision(monkeypatch):
    """torchvision's operators in the place of mmcv's compiled ones, to run mmdet as it is."""

    def conv(x, offset, mask, weight, bias, stride, padding, dilation, *_):
        size = [(side - 1) // step + 1 for side, step in zip(x.shape[2:], _pair(stride))]
        offset, mask = (  # mmcv reads the start of DyHead's larger ones
            t.flatten(1)[:, : t.shape[1] * size[0] * size[1]].reshape(len(x), -1, *size)
            for t in (offset, mask)
        )
        return deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask)

    def plain_conv(x, offset, weight, stride, padding, dilation, *_):
        return deform_conv2d(x, offset, weight, None, stride, padding, dilation)

    def suppress(boxes, scores, iou_threshold, offset):
        return nms(boxes, scores, iou_threshold)

    def pool(x, rois, size, scale, ratio, _, aligned):
        return roi_align(x, rois, size, scale, ratio, aligned)

    names = "modulated_deform_conv", "deform_conv", "nms", "roi_align"
    ops = {name: sys.modules[f"mmcv.ops.{name}"] for name in names}
    monkeypatch.setattr(ops["modulated_deform_conv"], "modulated_deform_conv2d", conv)
    monkeypatch.setattr(ops["deform_conv"], "deform_conv2d", plain_conv)
    monkeypatch.setattr("mmdet.models.dense_heads.tood_head.deform_conv2d", plain_conv)
    monkeypatch.setattr(ops["nms"], "ext_module", SimpleNamespace(nms=suppress))
    monkeypatch.setattr(ops["roi_align"], "roi_align", pool)


def _spread(detector):
    """Give the head's last layers outputs that differ from place to place, as training does."""

    def scale(name, layer, _, output):
        if layer not in done:
            done.add(layer)
            spread, mean = next(each for part, each in _OUTPUTS.items() if re.search(part, name))
            rows = output.transpose(0, 1).flatten(1)
            gain = spread / rows.std(1)
            layer.weight *= gain.reshape(-1, *[1] * (layer.weight.dim() - 1))
            layer.bias.copy_((layer.bias - rows.mean(1)) * gain + mean)

    done = set()
    hooks = [
        layer.register_forward_hook(partial(scale, name))
        for name, layer in detector.named_modules()
        if isinstance(layer, (torch.nn.Conv2d, torch.nn.Linear))
        and any(re.search(part, name) for part in _OUTPUTS)
    ]
    with pytest.MonkeyPatch.context() as patch:
        use_torchvision(patch)
        predict(detector, FRAME, [IN_PROPORTION])
    for hook in hooks:
        hook.remove()


#: The spread and the mean of the outputs of the layers with such names.
_OUTPUTS = {
    r"tood_cls$": (2, -4),
    r"(_cls|cls_out|cls_score)(\.\d)?$": (1.5, -3),
    r"(centerness|_obj\.\d)$": (1, 0),
    r"(fcos|conv|rtm|tood)_reg(\.\d)?$": (0.7, 1),
    r"(fc_reg|pts_(init|refine)_out)$": (2, 0),
    r"atss_reg$": (2, -3),
    r"gfl_reg$": (2, -torch.arange(17.0).repeat(4)),
    r"(rpn_reg|retina_reg|vfnet_reg(_refine)?|bbox_pred)$": (0.3, 0.1),
}
#: With few enough boxes on a level, and in all, that each limit decides something.
_FEW = {"nms_pre": 40, "max_per_img": 60}


def write_whole(name, folder, *steps, **test_cfg):
    """As `write`, for a detector that finds dozens of boxes in FRAME at a size of 96 x 128."""
    torch.manual_seed(0)
    limits = {"rcnn": {"max_per_img": 30}} if name in ("faster", "cascade", "single") else _FEW
    if name in ("detr", "conditional", "dab", "ddq", "deformable", "dino", "mask2former"):
        config, checkpoint, _ = write(name, folder)
    else:
        config, checkpoint, _ = write(name, folder, {**limits, **test_cfg}, _spread)
    resized(config, *(steps or [IN_PROPORTION]))
    return config, checkpoint


def predict(detector, frame, steps=None):
    """The boxes, scores and labels of mmdet's inference_detector, for an RGB frame."""
    from mmcv.transforms import Compose
    from mmdet.apis import inference_detector
    from mmengine import DefaultScope

    with DefaultScope.overwrite_default_scope("mmdet"):
        ends = {"type": "LoadImageFromNDArray"}, {"type": "PackDetInputs"}
        pipeline = steps and Compose([ends[0], *steps, ends[1]])
        found = inference_detector(detector, frame[..., ::-1].copy(), pipeline).pred_instances
    return found.bboxes, found.scores, found.labels
