import pytest


def pytest_ignore_collect():
    """The device side's tests also run where there is no torch."""
    from importlib.util import find_spec

    return None if find_spec("torch") else True


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture(autouse=True)
def seed():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def quiet(capfd):
    """torch also warns from C++, straight to the terminal. rfdetr logs as it builds a model."""
    yield
    lines = capfd.readouterr().err.splitlines()
    assert [line for line in lines if "rf-detr - " not in line] == []
