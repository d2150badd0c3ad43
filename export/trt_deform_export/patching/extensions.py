"""Lets research code be imported where its compiled extension was never built."""

from __future__ import annotations

import importlib.util
import sys
from contextlib import ExitStack, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType, SimpleNamespace
from typing import Iterator, Sequence

import torch

from trt_deform.errors import ExportError

from . import swap

_MMDET = """deform_conv deform_pool nms roi_align roi_pool sigmoid_focal_loss masked_conv2d carafe
    carafe_naive affine_grid grid_sampler corner_pool"""
# The last parts of module names.
_EXTENSIONS = (
    *("_ext", "_ext.dcn_v2"),  # mmcv, DCNv2
    *("MultiScaleDeformableAttention", "DCNv3", "DCNv4.ext", "DCN", "D3D", "MDCONV_CUDA"),
    *("deformable_aggregation_ext", "e2e_deformable_aggregation_ext"),  # Sparse4D
    *(f"{package}._C" for package in ("detectron2", "maskrcnn_benchmark", "fcos_core", "adet")),
    # mmdetection before mmcv took its operators over, and the projects that copied them.
    *("nms_cpu", "soft_nms_cpu", "compiling_info"),
    *(f"{operator}_{ending}" for operator in _MMDET.split() for ending in ("cuda", "ext")),
)


@contextmanager
def without_extensions(*names: str) -> Iterator[None]:
    """Within this block, a known compiled extension that is missing imports as an empty stub.

    Import and construct the model here, then export it. Calling a stub's function is an error.

    Args:
        names: the module names of other extensions.

    Example:
        >>> with without_extensions("my_ops._C"):
        ...     from my_project import make_model
    """
    finder = _Finder((*_EXTENSIONS, *names))
    with ExitStack() as stack:
        sys.meta_path.append(finder)  # last, so that it is asked only for what nobody has
        stack.callback(sys.meta_path.remove, finder)
        stack.callback(finder.forget)
        if not torch.cuda.is_available():
            stack.enter_context(swap.member(torch.cuda, "get_device_properties", _properties))
        if "pkg_resources" in sys.modules or importlib.util.find_spec("pkg_resources"):
            resources = importlib.import_module("pkg_resources")
            stack.enter_context(swap.member(resources, "get_distribution", _distribution))
        else:
            finder.names += ("pkg_resources",)
        yield


def in_python_alone(function: swap.Call, *args: object, **kwargs: object) -> object:
    """Call `function`, but raise ExportError where it would enter a PyTorch extension.

    Some extensions check no device, and would launch a kernel on the CPU's memory.
    """

    def watch(_: FrameType, event: str, called: object) -> None:
        module = getattr(called, "__module__", None) if event == "c_call" else None
        if module and not _is_known(module):
            raise ExportError(f"{module} is a compiled extension.")

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setprofile(before)


def _is_known(module: str) -> bool:
    package, *rest = module.split(".")
    if package == "torch" and len(rest) > 1 and rest[0] == "_ops":  # torch.ops.NAMESPACE
        return rest[1] in ("aten", "torchvision")
    return package in ("numpy", "torch") or package in sys.stdlib_module_names


def _asked_by(*file_names: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(file_names):
        frame = frame.f_back
    return frame is not None


def _properties(original: swap.Call, *args: object, **kwargs: object) -> object:
    """DCNv4 looks the GPU up in a table of shared-memory sizes while it is imported."""
    if _asked_by("flash_deform_attn_func.py"):
        return SimpleNamespace(major=8, minor=0)
    return original(*args, **kwargs)


def _distribution(original: swap.Call | None, name: str) -> object:
    """InternImage reads its extension's version while it is imported."""
    return SimpleNamespace(version="1.1") if name == "DCNv3" or original is None else original(name)


class _Finder(MetaPathFinder, Loader):
    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self._made: list[str] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "pkg_resources" and not _asked_by("dcnv3_func.py"):
            return None
        if any(f".{name}".endswith(f".{known}") for known in self.names):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._made.append(spec.name)
        return _Stub(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "pkg_resources":
            vars(module)["get_distribution"] = lambda name: _distribution(None, name)

    def forget(self) -> None:
        for name in self._made:
            sys.modules.pop(name, None)


class _Stub(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Stub(f"{self.__name__}.{name}")

    def __call__(self, *args: object, **kwargs: object) -> object:
        raise ExportError(
            f"{self.__name__} belongs to a compiled extension that is not installed.",
            "Export replaces the calls that docs/models.md lists. Give a replacement for any "
            "other to trt_deform_export.register.",
        )
