"""`offload` under its earlier names, for the modules that still use them."""

from .offload import SMALLEST, fill
from .offload import enabled as set_aside
from .offload import move_out as lightened

__all__ = ["SMALLEST", "fill", "lightened", "set_aside"]
