"""Nodes that a TensorRT would take and get wrong are refused before it sees them."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.device import onnx_writer
from trt_deform import BuildError, build_engine
from trt_deform.building import parsing
from trt_deform.formats import examples, onnx_file
from trt_deform.library import backend


@pytest.mark.parametrize(
    ("op", "attributes", "refused_by"),
    [
        ("ScatterElements", {"reduction": "add"}, ["8.6.0"]),
        ("ScatterND", {"reduction": "none"}, []),
        ("Shape", {"end": -1}, ["8.6.0"]),
        ("Shape", {"start": 0}, []),
        ("Resize", {"antialias": 1}, ["8.6.0"]),
        ("Resize", {"antialias": 0, "keep_aspect_ratio_policy": "stretch"}, []),
        ("Einsum", {"equation": "bi,bj,bk->ijk"}, ["8.6.0", "10.3.0"]),
        ("Einsum", {"equation": "ij,jk,kl->il"}, []),
        ("LSTM", {"layout": 1}, ["8.6.0", "10.3.0"]),
    ],
)
@pytest.mark.parametrize("version", ["8.6.0", "10.3.0"])
def test_by_version(tmp_path, monkeypatch, op, attributes, refused_by, version):
    trt, spec = SimpleNamespace(__name__="tensorrt", __version__=version), ("float32", (1,))
    monkeypatch.setattr(backend, "tensorrt", lambda: trt)
    graph, path = [onnx_writer.node(op, ["x"], ["y"], **attributes)], tmp_path / "m.onnx"
    path.write_bytes(onnx_writer.model(graph, {"x": spec}, {"y": spec}))
    if version in refused_by:
        with pytest.raises(BuildError, match=rf"(?s)misreads {op} with.*y_node.*rewrite"):
            build_engine(path)
    else:
        assert parsing.refuse_misread_nodes(path, onnx_file.read(path)) is None


@pytest.mark.parametrize(
    ("version", "own", "advised"),
    [
        ("8.5.2.2", "jetpack5", set()),
        ("8.6.0", "jetpack4", set()),
        ("8.6.0", "jetpack6", {"jetpack5"}),
        ("10.3.0", "jetpack5", set()),
        ("10.3.0", "jetpack6", set()),
        ("10.3.0", "jetpack7", {"jetpack6"}),
        ("11.1.0", "jetpack7", set()),
        ("8.6.0", None, set()),
    ],
)
@pytest.mark.parametrize("said", ["Assertion failed", "Plugin not found", None])
def test_no_target_is_advised_that_the_file_has(tmp_path, monkeypatch, version, own, advised, said):
    class Refusal(str):
        def node(self):
            return 0

    trt, spec = SimpleNamespace(__name__="tensorrt", __version__=version), ("float32", (1,))
    monkeypatch.setattr(backend, "tensorrt", lambda: trt)
    graph, path = [onnx_writer.node("LSTM", ["x"], ["y"], layout=1)], tmp_path / "m.onnx"
    path.write_bytes(onnx_writer.model(graph, {"x": spec}, {"y": spec}))
    if own:
        case = examples.Case(*({name: np.ones(1, "f4")} for name in "xy"))
        examples.save(path, examples.Examples([case], target=own))
    parser = SimpleNamespace(
        parse=lambda *_: False, num_errors=1, get_error=lambda _: Refusal(said)
    )
    with pytest.raises(BuildError) as caught:
        if said:
            parsing.parse(parser, path, onnx_file.read(path))
        parsing.refuse_misread_nodes(path, onnx_file.read(path))
    assert set(re.findall(r"--target (\w+)", caught.value.remedy)) == advised
    assert "trt-deform rewrite" in caught.value.remedy
