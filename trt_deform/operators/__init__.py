"""What each plugin node takes and computes, in NumPy alone: one module for each operator."""

from .nodes import SPECS, spec_of

__all__ = ["SPECS", "spec_of"]
