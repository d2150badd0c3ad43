"""Turns the model into an ONNX graph with plugin nodes, by either of torch's exporters."""

from __future__ import annotations

import io
import logging
import tempfile
import warnings
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Callable, Iterator, Sequence

import onnx
import torch
from torch import Tensor

from trt_deform.errors import Error, ExportError, raise_if_exhausted
from trt_deform.formats.examples import Case
from trt_deform.operators import nodes
from trt_deform_export import models
from trt_deform_export.graph.ir import offload
from trt_deform_export.patching import exporter_patches, fake_quantize, registry, swap, upcasting
from trt_deform_export.patching.registry import Site

from . import blame
from .baked_values.log import Log
from .baked_values.tensor_reads import Watch
from .dynamic_axes import Axes
from .masked_writes import MaskedWrites
from .references import References

EXPORTERS = ("tracing", "dynamo")
#: Dynamo's own way below this opset leaves invalid nodes, so legalization takes the graph there.
_DYNAMOS_OLDEST = 18


def capture(
    references: References,
    case: Case,
    opset: int,
    watch: Watch | None,
    wrappers: Sequence[swap.Handler] = (),
) -> onnx.ModelProto:
    """Export by tracing, with `watch` and the `wrappers` around forward; if None, by dynamo."""
    flat, axes = references.flat, references.axes
    opset = opset if watch else max(opset, _DYNAMOS_OLDEST)
    wrapped = (swap.member(flat, "forward", wrapper) for wrapper in wrappers)
    with _patched(references, watch), swap.applied(wrapped):
        export = partial(torch.onnx.export, flat, _inputs(case), opset_version=opset)
        export = partial(export, input_names=list(case.inputs), output_names=flat.output_names)
        try:
            graph = _trace(export, axes) if watch else _dynamo(export, axes, case)
        except Exception as error:
            raise_if_exhausted(error)
            raise _refusal(error) from error

    return offload.move_out(graph)


def dry_run(references: References, case: Case, watch: Watch) -> Log:
    """Trace the model for `watch` alone, as far as it gets. No ONNX is written."""
    exporting = swap.member(torch.onnx, "is_in_onnx_export", lambda _: True)
    with _patched(references, watch), exporting:
        try:
            torch.jit._get_trace_graph(references.flat, _inputs(case))
        except Exception as error:
            raise_if_exhausted(error)
    return watch.log


def _inputs(case: Case) -> tuple[Tensor, ...]:
    return tuple(torch.from_numpy(array).clone() for array in case.inputs.values())


@contextmanager
def _patched(references: References, watch: Watch | None) -> Iterator[None]:
    flat, sites = references.flat, references.observer.sites
    resizable = any(axis > 1 for labels in references.axes.values() for axis in labels)
    patches: list[swap.Patch] = [
        _quiet(),
        torch.no_grad(),
        upcasting.without_autocast(),
        swap.attributes_kept(flat.model),
        registry.swapped(flat.model, sites, _replace),
        swap.applied(models.trace_patches(flat.model, resizable)),
        exporter_patches.exportable(flat.model, watch is not None),
        swap.member(flat, "forward", MaskedWrites(watch.views if watch else None).run),
    ]
    with swap.applied(patches):
        fake_quantize.replace_forwards(flat.model)
        with swap.member(flat, "forward", watch.run) if watch else nullcontext():
            yield


def _replace(site: Site, _: swap.Call, *args: object, **kwargs: object) -> object:
    return site.variants[0](*args, **kwargs)


def _trace(export: swap.Call, axes: Axes) -> onnx.ModelProto:
    # Only with a file can it put the weights of a model above 2 GB beside it.
    with tempfile.TemporaryDirectory() as folder, _weights_withheld() as withheld:
        path = str(Path(folder, "traced.onnx"))
        export(path, dynamo=False, dynamic_axes=axes, autograd_inlining=False)
        graph = onnx.load(path)
    kept = [value for value in graph.graph.input if value.name not in withheld]
    graph.graph.ClearField("input")
    graph.graph.input.extend(kept)
    graph.graph.initializer.extend(withheld.values())
    # Told the version itself, it complains on the terminal of a model that has no plugin node.
    for entry in graph.opset_import:
        if entry.domain == nodes.DOMAIN:
            entry.version = nodes.DOMAIN_VERSION
    # It invents names for the outputs' unknown sizes, and may give one to sizes that differ.
    labels = {label for named in axes.values() for label in named.values()}
    for value in (*graph.graph.output, *graph.graph.value_info):
        for size in value.type.tensor_type.shape.dim:
            if size.dim_param and size.dim_param not in labels:
                size.ClearField("dim_param")
    return graph


@contextmanager
def _weights_withheld() -> Iterator[dict[str, onnx.TensorProto]]:
    """Gives the large weights, which the tracer then writes as inputs.

    Writing them itself, it would hold three more copies. They are taken from its last pass.
    """
    withheld: dict[str, onnx.TensorProto] = {}

    def withhold(
        original: Callable[..., dict[str, Tensor]], *args: torch.Graph | dict[str, Tensor] | bool
    ) -> dict[str, Tensor]:
        tensors = original(*args)
        for name, tensor in tensors.items():
            if tensor.dtype == torch.float32 and tensor.nbytes >= offload.SMALLEST:
                proto = withheld[name] = onnx.TensorProto(name=name, dims=tensor.shape)
                proto.data_type = proto.FLOAT
                offload.fill(proto, tensor.numpy(force=True))
        return {name: tensor for name, tensor in tensors.items() if name not in withheld}

    with swap.member(torch._C, "_jit_pass_onnx_deduplicate_initializers", withhold):
        yield withheld


def _dynamo(export: swap.Call, axes: Axes, case: Case) -> onnx.ModelProto:
    shapes = (tuple(axes.get(name, {}) for name in case.inputs),) if axes else None
    return export(dynamo=True, verbose=False, dynamic_shapes=shapes).model_proto


def _refusal(error: BaseException) -> ExportError:
    """The first lines of the innermost error: the exporters wrap it in pages of advice."""
    while error.__cause__ is not None and not isinstance(error, Error):
        error = error.__cause__
    cause = blame.described(error, lines=2).replace("\n", "\n  ")
    return ExportError(cause, error.remedy if isinstance(error, Error) else "")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of all that might be wrong; the watch and the self-check find what is."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            # On failure the tracer prints its whole graph, from C++.
            silent = swap.attribute(torch._C, "_jit_onnx_log", lambda *_: None)
            with redirect_stderr(io.StringIO()), silent:
                yield
    finally:
        logging.disable(before)
