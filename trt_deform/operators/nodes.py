"""The names and attributes of the plugin nodes; docs/plugins.md gives their meaning."""

from __future__ import annotations

from typing import Any, Mapping

DOMAIN = "trt_deform"
DOMAIN_VERSION = 1
PLUGIN_VERSION = "1"
PLUGIN_NAMESPACE = ""

CONV = "TrtDeformConv"
AGGREGATE = "TrtDeformAggregate"
ATTN = "TrtDeformAttn"

#: A node whose name starts with this computes coordinates or normalisation, and must stay FP32.
FP32_PREFIX = "fp32/"

DEFAULTS: dict[str, dict[str, Any]] = {
    CONV: {
        "stride": (1, 1),
        "padding": (0, 0, 0, 0),
        "dilation": (1, 1),
        "groups": 1,
        "offset_groups": 1,
        "mask_mode": 0,
        "mask_sigmoid": 0,
        "relu": 0,
        "block_size": 0,
    },
    AGGREGATE: {
        "kernel": (3, 3),
        "stride": (1, 1),
        "padding": (0, 0),
        "dilation": (1, 1),
        "groups": 1,
        "offset_scale": 1.0,
        "remove_center": 0,
        "packed": 0,
        "softmax": 0,
        "block_size": 0,
    },
    ATTN: {
        "points": (),
        "reference_mode": 0,
        "box_scale": 0.5,
        "softmax": 0,
        "packed": 0,
        "discrete": 0,
        "block_size": 0,
    },
}


def with_defaults(op: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {**DEFAULTS[op], **attributes}
