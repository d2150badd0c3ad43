"""The operators as plain PyTorch functions, each of which exports as one plugin node."""

from .ops.functional import deform_aggregate, deform_attn, deform_conv

__all__ = ["deform_aggregate", "deform_attn", "deform_conv"]
