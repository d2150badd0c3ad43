import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.graph import attention, foreign, zoo
from tests.graph.build import Net, attributes, error, input_types, ops, run
from trt_deform import Error
from trt_deform.building import parsing
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export import graph, lower
from trt_deform_export.graph.importers.foreign import DEFORMABLE, SPARSE4D_OPS
from trt_deform_export.graph.pipeline import lower_model, run_model


@pytest.fixture
def rewrite(tmp_path):
    """Rewrites a model; checks that doing it again, to either file, gives the same bytes."""

    def rewrite(model, **options):
        source, first, again = (tmp_path / f"{name}.onnx" for name in ("theirs", "m", "again"))
        onnx.save(model, source)
        report = graph.rewrite(source, first, **options)
        for path in (source, first):
            graph.rewrite(path, again, **options)
            assert again.read_bytes() == first.read_bytes()
        return onnx.load(first), report

    return rewrite


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", foreign.CASES)
def test_each_foreign_node(rewrite, name, dtype):
    model, feeds, expected = foreign.foreign_model(name, dtype=dtype)
    result, report = rewrite(model)
    onnx.checker.check_model(result, full_check=True)
    assert len(report.changed) == 1 and name in report.changed[0] and not report.left
    assert [node.domain for node in result.graph.node if node.domain] == [nodes.DOMAIN]
    actual = run_model(result, feeds)["y"]
    assert error(actual, expected) < (1e-5 if dtype == np.float32 else 2e-3)
    if nodes.ATTN in ops(result):
        types = input_types(result, nodes.ATTN)
        assert types[1] == "int32" and types[4 if len(types) == 5 else 2] == "float32"


def test_every_node_that_build_sends_here_is_handled_and_tested():
    tested = {name.split(":")[-1] for name in foreign.CASES} | set(SPARSE4D_OPS)
    assert set(parsing.FOREIGN_OPS) == set(DEFORMABLE) == tested


@pytest.mark.parametrize("source", ["input", "shape"])
def test_int64_level_sizes_are_cast(rewrite, source):
    net = Net(opset=13)
    if source == "input":
        shapes = net.input("shapes", foreign.LEVELS)
    else:
        ruler = net.input("ruler", np.zeros((6, 9, 3, 4), np.float32), dict(enumerate("abcd")))
        shapes = net.Reshape(net.Shape(ruler), [2, 2])
    output, expected = foreign.attention_case(net, "MultiscaleDeformableAttnPlugin_TRT", "", shapes)
    result, _ = rewrite(net.model(output), inputs=net.feeds if source == "shape" else None)
    assert input_types(result, nodes.ATTN)[1] == "int32"
    assert error(run_model(result, net.feeds)["y"], expected) < 1e-5


def test_what_is_left_is_reported_with_its_reason(rewrite, tmp_path):
    net = Net()
    op = "MMCVMultiScaleDeformableAttention"
    output, _ = foreign.attention_case(net, op, "mmdeploy", starts=np.array([12, 0]))
    stale = examples.path_for(tmp_path / "m.onnx")
    stale.write_text("from an earlier model")
    result, report = rewrite(net.model(net.TRTBatchedNMS(output, domain="mmdeploy")))
    assert set(ops(result)) == {op, "TRTBatchedNMS"} and report.target == "jetpack5"
    assert "do not follow one another" in report.left[0] and "TRTBatchedNMS" in report.left[1]
    assert "No examples file" in str(report) and not stale.exists()


@pytest.mark.parametrize(
    ("core", "options", "dtype"),
    [
        ({}, {}, np.float32),
        ({}, {"dynamic": True}, np.float32),
        ({}, {"dynamic": True, "boxes": 0.5, "points": (3, 5)}, np.float16),
        ({"per_level": True}, {"boxes": 0.5, "points": (1, 3)}, np.float32),
    ],
)
def test_grid_sample_attention(rewrite, tmp_path, core, options, dtype):
    net = Net(dtype=dtype)
    model = attention.layer(net, attention.grid_samples(**core), **options)
    cases = [net.feeds, *[attention.other_feeds(net)] * options.get("dynamic", 0)]
    result, report = rewrite(model, inputs=cases)
    found = attributes(result, nodes.ATTN)
    assert found["softmax"] and found["reference_mode"] and not report.left
    # The one transpose is the model's own, from maps to pixels.
    assert ops(result)["Transpose"] == 1 and not {"GridSample", "Split"} & set(ops(result))
    saved = examples.load(tmp_path / "m.onnx")
    assert saved.target == "jetpack5" and len(saved.cases) == len(cases)
    for feeds, case in zip(cases, saved.cases):
        limit = 1e-5 if dtype == np.float32 else 1e-2
        assert error(run_model(result, feeds)["y"], case.outputs["y"]) < limit
        assert len(case.layers) == 1
        if dtype == np.float32:
            assert np.array_equal(case.outputs["y"], run(model, feeds)[0])


@pytest.mark.parametrize(
    ("core", "reason"),
    [
        ({"align_corners": 1}, "align_corners=1"),
        ({"padding_mode": "border"}, "padding_mode=border"),
        ({"mode": "nearest"}, "mode=nearest"),
        ({"reduce": "ReduceMax"}, "weighted sum"),
        ({"reverse": True}, "same numbers"),
    ],
)
def test_look_alikes_are_left(rewrite, core, reason):
    net = Net()
    model = attention.layer(net, attention.grid_samples(**core))
    result, report = rewrite(model)
    assert ops(result)["GridSample"] == 2 and not report.changed and reason in report.left[0]
    assert error(run(result, net.feeds)[0], run(model, net.feeds)[0]) < 1e-6


def test_lowered_attention_is_found_again(rewrite):
    net = Net()
    model = attention.layer(net, attention.plugin, dynamic=True)
    result, _ = rewrite(lower_model(model), inputs=[net.feeds, attention.other_feeds(net)])
    assert ops(result)[nodes.ATTN] == 1 and not ops(result)["GridSample"]


def test_fp16_and_an_older_target(rewrite):
    net = Net()
    model = attention.layer(net, attention.grid_samples())
    result, report = rewrite(model, target="jetpack4", fp16=True)
    assert report.target == "jetpack4" and result.opset_import[0].version == 13
    # The value, its levels, the packed offsets and weights, and the reference points.
    assert input_types(result, nodes.ATTN) == ["float16", "int32", "float16", "float32"]


def test_wrong_example_inputs_are_refused(rewrite):
    model, feeds, _ = foreign.foreign_model("DeformConv")
    with pytest.raises(Error, match=r"'x' must be \?x6x9x12, got 2x6x9"):
        rewrite(model, inputs={**feeds, "x": np.zeros((2, 6, 9))})


@pytest.mark.parametrize("make", zoo.MODELS)
def test_the_zoo_is_fused_and_has_examples(tmp_path, make):
    path, report = zoo.write(make, tmp_path)
    counts = {zoo.mmdeploy_old: (4, 1), zoo.bevformer_nodes: (3, 0)}.get(make, (1, 1))
    assert (len(report.changed), len(report.fused)) == counts and not report.warnings
    for case in examples.load(path).cases:
        assert error(run_model(onnx.load(path), case.inputs)["y"], case.outputs["y"]) < 1e-5


def test_lower_keeps_the_examples_and_refuses_foreign_nodes(tmp_path):
    path, _ = zoo.write(zoo.conv, tmp_path)
    lower(path, tmp_path / "plain.onnx")
    for case in examples.load(tmp_path / "plain.onnx").cases:
        (actual,) = run(onnx.load(tmp_path / "plain.onnx"), case.inputs)
        assert error(actual, case.outputs["y"]) < 1e-5 and not case.layers
    onnx.save(foreign.foreign_model("mmdeploy::TRTDCNv3")[0], path)
    with pytest.raises(Error, match="rewrite"):
        lower(path, tmp_path / "plain.onnx")


def test_external_data(tmp_path):
    source, output = tmp_path / "in" / "theirs.onnx", tmp_path / "out" / "m.onnx"
    source.parent.mkdir()
    for seed in (0, 1):  # the second file's weights replace the first's
        model, feeds, expected = foreign.foreign_model("mmcv::MMCVDeformConv2d", seed=seed)
        model.graph.node[-1].CopyFrom(
            onnx.helper.make_node("Add", [model.graph.node[-1].input[0], "shift"], ["y"])
        )
        shift = np.full(expected.shape, seed + 1, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(shift, "shift"))
        onnx.save(model, source, save_as_external_data=True, location=f"weights{seed}")
        graph.rewrite(source, output)
        assert error(run_model(onnx.load(output), feeds)["y"], expected + shift) < 1e-5
        assert sorted(p.suffix for p in output.parent.iterdir()) == [".data", ".npz", ".onnx"]
    (source.parent / "weights1").unlink()
    with pytest.raises(Error, match="weights1"):
        graph.rewrite(source, output)


def test_the_command_line_needs_no_torch(tmp_path):
    onnx.save(foreign.foreign_model("mmdeploy::TRTDCNv3")[0], tmp_path / "a.onnx")
    script = (
        f"import sys; sys.path[:0] = {sys.path!r}; sys.modules['torch'] = None\n"
        "from trt_deform.cli import main\n"
        "sys.exit(main(['rewrite', 'a.onnx', '-o', 'b.onnx']) or main(['lower', 'b.onnx']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "mmdeploy::TRTDCNv3" in done.stdout
    assert ops(onnx.load(tmp_path / "b.lowered.onnx"))["GridSample"] == 1
