import pytest
import torch

from tests.export.parity import Calls
from trt_deform import ExportError
from trt_deform_export import export


def ranked(error, after=lambda rows: rows):
    """Each rank has a weight of its own, and the graph's scores are off by `error`."""

    def forward(scores, rows):
        if not torch.onnx.is_in_onnx_export():
            return rows.gather(1, scores.topk(4)[1]) * torch.arange(1.0, 5)
        scores = scores + error * torch.arange(6.0)
        return after(rows.gather(1, scores.topk(4)[1]) * torch.arange(1.0, 5))

    return Calls(forward)


def test_a_swap_of_nearly_equal_scores_is_a_warning(path):
    scores = torch.tensor([[1.0000002, 1, 0.8, 0.6, 0.4, 0.2]])
    report = export(ranked(1e-6), (scores, torch.randn(1, 6)), path, exporter="tracing")
    assert any("tied scores" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("fault", "fp16"),
    [(lambda y: 1.2 * y, False), (lambda y: 1.2 * y, True), (lambda y: y[:, [1, 0, 2, 3]], False)],
)
def test_a_tie_does_not_excuse_a_fault_after_it(path, fault, fp16):
    inputs = torch.tensor([[1.0000002, 1, 0.8, 0.6, 0.4, 0.2]]), torch.arange(3.0, 9)[None]
    with pytest.raises(ExportError, match="differs from PyTorch"):
        export(ranked(1e-6, fault), inputs, path, "jetpack7", fp16, exporter="tracing")


def test_a_swap_of_other_scores_is_an_error(path):
    scores = torch.tensor([[1.1, 1, 0.5, 0.1, -1, -2]])
    with pytest.raises(ExportError, match="differs from PyTorch"):
        export(ranked(0.2), (scores, torch.randn(1, 6)), path, "jetpack7", exporter="tracing")
