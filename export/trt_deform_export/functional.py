"""The operators as plain PyTorch functions, each of which exports as one plugin node."""

from .ops.functional import *  # noqa: F403
from .ops.functional import __all__ as __all__
