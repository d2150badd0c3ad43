"""Reading and writing the examples file beside an ONNX file; docs/formats.md gives its format."""

from .formats.examples import Case, Examples, load, path_for, save

__all__ = ["Case", "Examples", "load", "path_for", "save"]
