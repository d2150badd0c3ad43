import pytest
import torch

from tests.export.parity import Calls
from trt_deform import ExportError
from trt_deform_export import export


def ranked(error):
    """Each rank has a weight of its own, and the graph's scores are off by `error`."""

    def forward(scores, rows):
        if torch.onnx.is_in_onnx_export():
            scores = scores + error * torch.arange(6.0)
        return rows.gather(1, scores.topk(4)[1]) * torch.arange(1.0, 5)

    return Calls(forward)


def test_a_swap_of_nearly_equal_scores_is_a_warning(path):
    scores = torch.tensor([[1.0000002, 1, 0.8, 0.6, 0.4, 0.2]])
    report = export(ranked(1e-6), (scores, torch.randn(1, 6)), path, exporter="tracing")
    assert any("nearly equal scores" in warning for warning in report.warnings)


def test_a_swap_of_other_scores_is_an_error(path):
    scores = torch.tensor([[1.1, 1, 0.5, 0.1, -1, -2]])
    with pytest.raises(ExportError, match="differs from PyTorch"):
        export(ranked(0.2), (scores, torch.randn(1, 6)), path, "jetpack7", exporter="tracing")
