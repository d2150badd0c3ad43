"""`run` prepares a bare engine's images as its ONNX file recorded."""

import json

import numpy as np
import pytest

from tests.device import onnx_writer
from tests.device.models import MODELS
from trt_deform import build_engine
from trt_deform.cli import main
from trt_deform.formats import engine_file, preprocessing
from trt_deform.formats.images import Preprocessing

Image = pytest.importorskip("PIL.Image")
RECORDED = Preprocessing((0.1, 0.2, 0.3), (0.5,), bgr=True)


@pytest.fixture
def run(fake_engine, tmp_path, monkeypatch):
    """Gives the values that the network saw in one pixel, or None if the run is refused."""
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (6, 4), (255, 51, 0)).save("orange.png")

    def call(recorded, *words):
        side = engine_file.record_path(engine := fake_engine("image"))
        facts = {**json.loads(side.read_text()), "preprocessing": preprocessing.to_dict(recorded)}
        side.write_text(json.dumps(facts))
        if main(["run", str(engine), "orange.png", "-o", "y.npz", *words]):
            return None
        return -np.load("y.npz")["y"][0, :, 0, 0]  # the model negates its input

    return call


def test_build_copies_the_settings_to_the_side_file(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    path, text = tmp_path / "image.onnx", json.dumps(preprocessing.to_dict(RECORDED))
    plain = MODELS["image"].write(path).read_bytes()
    path.write_bytes(plain + onnx_writer.metadata(preprocessing.KEY, text))
    engine = build_engine(path, shapes=MODELS["image"].shapes, block_size="default", progress=False)
    assert preprocessing.of_engine(engine) == RECORDED


def test_run_takes_the_side_files_settings_and_an_option_overrides_one(run):
    assert run(RECORDED) == pytest.approx([-0.2, 0, 1.4], abs=1e-6)
    assert run(RECORDED, "--std", "1") == pytest.approx([-0.1, 0, 0.7], abs=1e-6)


def test_without_a_record_the_user_is_asked(run, capsys):
    assert run(None) is None and "--mean 0 --std 1" in capsys.readouterr().err
    assert run(None, "--mean", "0", "--std", "1") == pytest.approx([1, 0.2, 0])
