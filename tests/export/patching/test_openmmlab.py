"""The operators of mmcv, mmdetection 1.x and detectron2, and their copies."""

import numpy as np
import onnx
import pytest
import torch
from torch.autograd import Function
from torchvision.ops import deform_conv2d

from tests.export.parity import Calls, assert_computes, assert_exports, operators
from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export import export, without_extensions

pytestmark = pytest.mark.usefixtures("quiet")


@pytest.fixture(scope="module")
def mmcv():
    pytest.importorskip("mmcv")
    with without_extensions():
        from mmcv import ops
    return ops


def as_read(tensor, height, width):
    rows = [np.resize(image.numpy(), (len(image), height, width)) for image in tensor]
    return torch.from_numpy(np.stack(rows))


@pytest.mark.parametrize(
    ("modulated", "stride", "exporter"),
    [(True, 1, "tracing"), (False, (2, 1), "tracing"), (True, 2, "dynamo")],
)
def test_offsets_of_a_finer_level(path, mmcv, modulated, stride, exporter):
    def inputs(batch, height, width):
        fine = (2 * height - 1, 2 * width)
        shapes = (4, height, width), (36, *fine), (18, *fine)
        return tuple(torch.randn(batch, *shape) for shape in shapes[: 2 + modulated])

    def expected(x, *larger):
        size = torch.conv2d(x, layer.weight, None, stride, 1).shape[2:]
        offset, mask, *_ = *(as_read(each, *size) for each in larger), None
        bias = layer.bias if modulated else None
        return deform_conv2d(x, offset, layer.weight, bias, stride, 1, mask=mask)

    kind = mmcv.ModulatedDeformConv2d if modulated else mmcv.DeformConv2d
    layer = kind(4, 4, 3, stride, 1, deform_groups=2)
    # The first version's layer branches on sizes, so its function is called instead.
    bare = Calls(lambda x, offset: mmcv.deform_conv2d(x, offset, weight, stride, 1, 1, 1, 2))
    model, weight = layer if modulated else bare, layer.weight.detach()
    axes = {f"in{index}": [0, 2, 3] for index in range(2 + modulated)}
    assert_exports(model, inputs(1, 5, 6), path, nodes.CONV, 1, exporter, dynamic_axes=axes)
    assert_computes(path, expected, *inputs(3, 8, 5))


def test_offsets_smaller_than_the_output_are_refused(path, mmcv):
    inputs = torch.randn(1, 4, 6, 6), torch.randn(1, 18, 3, 3), torch.randn(1, 9, 6, 6)
    with pytest.raises(ExportError, match=r"offset is \[1, 18, 3, 3\].* 6x6"):
        export(mmcv.ModulatedDeformConv2d(4, 4, 3, padding=1), inputs, path)


def gpu_only(name, parameters, body="raise NotImplementedError"):
    """A Function's `apply`, which only a closure will hold."""
    scope = {"deform_conv2d": deform_conv2d}
    exec(f"def forward(ctx, {parameters}):\n    {body}", scope)
    return type(name, (Function,), {"forward": staticmethod(scope["forward"])}).apply


GEOMETRY = "stride=1, padding=0, dilation=1"
FIRST = f"input, offset, weight, {GEOMETRY}, groups=1, deformable_groups=1, im2col_step=64"
SECOND = f"input, offset, mask, weight, bias=None, {GEOMETRY}, groups=1, deformable_groups=1"
WITH_BIAS = f"input, offset, weight, bias, {GEOMETRY}, group=1, deformable_groups=1, im2col_step=64"


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("DeformConvFunction", FIRST),
        ("_DeformConv", FIRST),
        ("ModulatedDeformConvFunction", SECOND),
        ("_ModulatedDeformConv", SECOND),
        ("DeformConvFunction", WITH_BIAS),
    ],
)
def test_copies_of_the_function(path, name, parameters):
    def inputs(batch):
        return tuple(torch.randn(batch, *shape) for shape in ((4, 7, 6), (36, 4, 3), (18, 4, 3)))

    def given(x, offset, mask):
        tensors = {"input": x, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
        return {key: tensor for key, tensor in tensors.items() if key in parameters}

    apply, weight, bias = gpu_only(name, parameters), torch.randn(6, 2, 3, 3), torch.randn(6)
    model = Calls(
        lambda *tensors: apply(*given(*tensors).values(), 2, 1, 1, 2, 2) + tensors[2].mean()
    )
    assert_exports(model, inputs(1), path, nodes.CONV, 1)
    expected = lambda *t: deform_conv2d(**given(*t), stride=2, padding=1) + t[2].mean()  # noqa: E731
    assert_computes(path, expected, *inputs(3))


def test_a_namesake_that_runs_and_differs_is_refused(path):
    apply = gpu_only("DeformConvFunction", FIRST, "return deform_conv2d(input, -offset, weight)")
    inputs = torch.randn(1, 4, 5, 5), torch.randn(1, 2, 5, 5), torch.randn(4, 4, 1, 1)
    with pytest.raises(ExportError, match="DeformConvFunction does not compute"):
        export(Calls(apply), inputs, path)


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks_are_refused_by_name(path, rank):
    apply, sides = gpu_only("DeformConvFunction", WITH_BIAS), [3] * rank
    inputs = torch.randn(1, 2, *sides), torch.randn(1, rank, *sides), torch.randn(2, 2, *[1] * rank)
    with pytest.raises(ExportError, match=f"{rank}-D deformable convolution is not supported"):
        export(Calls(lambda *tensors: apply(*tensors, None)), inputs, path)
    layer = type(f"DeformConv{rank}d", (Calls,), {})(gpu_only("Unknown", "x"))
    with pytest.raises(ExportError, match=f"{rank}-D deformable convolution is not supported"):
        export(layer, inputs[0], path)


def test_a_copy_imports_without_its_extensions(tmp_path, monkeypatch):
    (tmp_path / "copied").mkdir()
    (tmp_path / "copied/__init__.py").write_text(
        "from . import deform_conv_cuda, deform_conv_ext, deform_pool_cuda"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with without_extensions():
        import copied
    with pytest.raises(ExportError, match=r"deform_pool_cuda\.forward belongs to a compiled"):
        copied.deform_pool_cuda.forward()


def pooled_by_hand(x, rois, size, scale, ratio, mode, aligned):
    def sample(image, y, x):
        height, width = image.shape[1:]
        if not (-1 <= y <= height and -1 <= x <= width):
            return torch.zeros(len(image))
        rows = (1 - (torch.arange(height) - np.clip(y, 0, height - 1)).abs()).relu()
        columns = (1 - (torch.arange(width) - np.clip(x, 0, width - 1)).abs()).relu()
        return image @ columns.float() @ rows.float()

    out = torch.zeros(len(rois), x.shape[1], *size)
    for index, (image, *box) in enumerate(rois.tolist()):
        corners = np.array(box)[[1, 0, 3, 2]] * scale - 0.5 * aligned
        bins = np.maximum(corners[2:] - corners[:2], -np.inf if aligned else 1) / size
        counts = np.array([ratio] * 2) if ratio else np.ceil(bins).astype(int)
        for cell in np.ndindex(*size) if counts.all() else ():
            places = [
                corners[:2] + bins * (cell + (np.array(k) + 0.5) / counts)
                for k in np.ndindex(*counts)
            ]
            samples = torch.stack([sample(x[int(image)], *place) for place in places])
            out[(index, slice(None), *cell)] = samples.amax(0) if mode == "max" else samples.mean(0)
    return out


@pytest.mark.parametrize(
    "options",
    [(2, "avg", True), (0, "avg", True), (0, "avg", False), (2, "max", True), (3, "max", False)],
)
def test_roi_align(path, mmcv, options):
    def inputs(count):
        corner = 12 * torch.rand(count, 2) - 2
        rois = torch.cat(
            [torch.arange(count)[:, None] % 2, corner, corner + 9 * torch.rand(count, 2)], 1
        )
        rois[0] = 0
        return torch.randn(2, 3, 6, 8), rois

    layer = mmcv.RoIAlign((2, 3), 0.5, *options)
    export(layer, inputs(4), path, dynamic_axes={"rois": [0]})
    assert_computes(path, lambda *t: pooled_by_hand(*t, (2, 3), 0.5, *options), *inputs(7))
    (node,) = [node for node in onnx.load(path).graph.node if node.op_type == "RoiAlign"]
    assert node.name.startswith(nodes.FP32_PREFIX)
    assert ("Where" in operators(path)) == (options == (0, "avg", True))


def kept_by_hand(boxes, scores, labels, iou_threshold, offset=0, score_threshold=0, max_num=-1):
    def overlap(a, b):
        area = lambda low, high: (high - low + offset).clamp(min=0).prod()  # noqa: E731
        common = area(a[:2].maximum(b[:2]), a[2:].minimum(b[2:]))
        return common / (area(a[:2], a[2:]) + area(b[:2], b[2:]) - common)

    kept = []
    for i in scores.argsort(descending=True).tolist():
        rivals = [j for j in kept if labels[j] == labels[i]]
        if (not score_threshold or scores[i] > score_threshold) and len(kept) != max_num:
            kept += [i] * all(overlap(boxes[i], boxes[j]) <= iou_threshold for j in rivals)
    return torch.cat([boxes, scores[:, None]], 1)[kept], torch.tensor(kept)


def candidates(count):
    corner = 8 * torch.rand(count, 2)
    boxes = torch.cat([corner, corner + 2 + 3 * torch.rand(count, 2)], 1)
    return boxes, torch.randn(count), torch.arange(count) % 3


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("options", [{}, {"offset": 1, "score_threshold": 0.2}, {"max_num": 5}])
def test_nms(path, mmcv, batched, options):
    def suppress(boxes, scores, labels):
        if batched:
            return mmcv.batched_nms(
                boxes, scores, labels, {"type": "nms", "split_thr": 25, **options}
            )
        return mmcv.nms(boxes, scores + 0 * labels, **options)

    options = {"iou_threshold": 0.3, **options}
    axes = {name: [0] for name in "bsl"}
    report = export(
        Calls(suppress), candidates(20), path, input_names=list("bsl"), dynamic_axes=axes
    )
    assert len(report.warnings) == 1  # that there is no deformable layer
    (node,) = [node for node in onnx.load(path).graph.node if node.op_type == "NonMaxSuppression"]
    assert len(node.input) == 5  # TensorRT's own score threshold is 0
    expected = lambda b, s, labels: kept_by_hand(b, s, labels * batched, **options)  # noqa: E731
    assert_computes(path, expected, *candidates(30))


def test_what_tensorrt_would_compute_otherwise_is_refused(path, mmcv):
    with pytest.raises(ExportError, match="pool_mode='max' and sampling_ratio=0"):
        export(mmcv.RoIAlign(2, pool_mode="max"), (torch.rand(1, 2, 4, 4), torch.rand(1, 5)), path)
    model = Calls(lambda boxes, scores: mmcv.nms(boxes, scores, 0.9))
    with pytest.raises(ExportError, match="beyond the best 5000"):
        export(model, candidates(5200)[:2], path)
    with pytest.raises(ExportError, match=r"(?s)pads the result.*target='jetpack5'"):
        export(model, candidates(9)[:2], path, target="jetpack4", exporter="tracing")
