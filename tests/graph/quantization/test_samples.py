"""The forms in which calibration inputs come."""

import tracemalloc

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.graph.build import Net
from tests.graph.quantized import SHAPE, inputs, pairs
from trt_deform import ExportError, InputError
from trt_deform.formats import examples, preprocessing
from trt_deform.formats.images import Preprocessing
from trt_deform_export import lower, quantize, rewrite
from trt_deform_export.graph.ir.metadata import record_preprocessing
from trt_deform_export.graph.quantization import samples


def one_layer(folder, shape=SHAPE, dynamic=None):
    net = Net()
    model = net.model(net.conv(net.input("x", net.random(*shape), dynamic), 3, 8))
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def calibrated(path, calibration, **options):
    """The range of the first layer's input, and the report."""
    options = {"method": "max", "progress": False, **options}
    report = quantize(path, path.with_name("q.onnx"), calibration, **options)
    return 127 * float(next(iter(pairs(onnx.load(report.path)).values()))[0]), report


def pictures(folder, count, size=(20, 24)):
    """The first is black, and only the last has a white pixel."""
    folder.mkdir()
    for index in range(count):
        pixels = np.random.default_rng(index).integers(0, 100 * bool(index) + 1, (*size, 3), "u1")
        pixels[:8, :8] = 255 * (index == count - 1)
        Image.fromarray(pixels).save(folder / f"{index:03}.png")
    return folder


def saved(folder, x):
    (folder / "arrays").mkdir()
    np.savez(folder / "arrays/a.npz", x=x[:30])
    np.save(folder / "arrays/b.npy", x[30:])
    return folder / "arrays"


FORMS = {
    "a stack": lambda _, x: x,
    "a stack of batches": lambda _, x: x[:, None],
    "a stack by name": lambda _, x: {"x": x},
    "float64": lambda _, x: x.astype(np.float64),
    "a list without batches": lambda _, x: list(x),
    "a list by name, with labels": lambda _, x: [{"x": one[None], "y": "cat"} for one in x],
    "a generator of batches": lambda _, x: (x[at : at + 8] for at in range(0, 32, 8)),
    "a loader's lists": lambda _, x: iter([[x[:16]], [x[16:]]]),
    "a folder": saved,
    "a glob": lambda folder, x: saved(folder, x).glob("*"),
}


@pytest.mark.parametrize("dynamic", [None, {0: "n"}])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_every_input(tmp_path, form, dynamic):
    x = inputs(32)
    x[-1, 0, 0, 0] = 9
    largest, report = calibrated(one_layer(tmp_path, dynamic=dynamic), FORMS[form](tmp_path, x))
    assert largest == pytest.approx(9) and report.agreement.inputs == 32 and not report.warnings


def test_several_inputs_are_paired(tmp_path):
    net, x = Net(), inputs(32)
    total = net.Mul(net.input("x", x[:1]), net.input("gain", np.float32([1])))
    onnx.save(net.model(net.conv(total, 3, 8)), path := tmp_path / "m.onnx")
    gains = np.arange(32, dtype=np.float32)
    wanted = abs(x * gains[:, None, None, None]).max()
    assert calibrated(path, {"x": x, "gain": gains})[0] == pytest.approx(wanted)
    assert calibrated(path, {"x": x, "gain": [2]})[0] == pytest.approx(2 * abs(x).max())
    with pytest.raises(InputError, match="cannot be paired"):
        calibrated(path, {"x": x, "gain": gains[:5]})
    with pytest.raises(InputError, match="'gain' is missing"):
        calibrated(path, {"x": x})


def test_images_are_scaled_and_sized_as_the_example_is(tmp_path):
    path = one_layer(tmp_path, dynamic={2: "h", 3: "w"})
    rewrite(path, path, inputs={"x": np.tanh(inputs(1))})
    folder = pictures(tmp_path / "images", 32)
    (folder / "labels.txt").touch()
    largest, report = calibrated(path, folder, mean=0.5, std=[0.5] * 3)
    assert largest == pytest.approx(1) and not report.warnings and "labels.txt" in report.notes[0]
    assert examples.load(report.path).cases[0].inputs["x"].shape == SHAPE
    assert preprocessing.read(report.path) == Preprocessing((0.5,), (0.5,) * 3)


def test_images_are_scaled_as_the_file_records_through_every_conversion(tmp_path):
    path, folder = one_layer(tmp_path), pictures(tmp_path / "images", 4)
    recorded = Preprocessing((0.25,), (0.125,), bgr=True)
    record_preprocessing(model := onnx.load(path), recorded)
    onnx.save(model, path)
    rewrite(path, path, fp16=True)
    lower(path, path)
    largest, report = calibrated(path, folder)
    assert largest == pytest.approx(6) and preprocessing.read(report.path) == recorded
    assert calibrated(path, folder, std=0.25)[0] == pytest.approx(3)
    assert preprocessing.read(calibrated(path, inputs(4))[1].path) == recorded


def test_without_a_record_only_the_example_can_say_how_images_are_scaled(tmp_path):
    path, folder = one_layer(tmp_path), pictures(tmp_path / "images", 4)
    picture = np.linspace(0, 1, np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
    for example in (np.random.default_rng(0).random(SHAPE), 4 * picture - 2):
        rewrite(path, path, inputs={"x": example})
        with pytest.raises(InputError, match=r"(?s)does not say how.*--imagenet"):
            calibrated(path, folder)
    with pytest.raises(InputError, match=r"from 0 to 1, but the picture .* from -2 to 2"):
        calibrated(path, folder, mean=0, std=1)
    assert not (tmp_path / "q.onnx").exists()
    rewrite(path, path, inputs={"x": picture})
    assert calibrated(path, folder)[0] == pytest.approx(1)


def test_every_page_of_a_file_is_an_input(tmp_path):
    first, *others = map(Image.open, sorted(pictures(tmp_path / "images", 3).iterdir()))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=others)
    largest, report = calibrated(one_layer(tmp_path), tmp_path / "stack.tif", mean=0)
    assert largest == pytest.approx(1) and report.agreement.inputs == 3


def test_memory_does_not_grow_with_the_images_even_after_a_black_one(tmp_path):
    path, peaks = one_layer(tmp_path, (1, 3, 96, 96)), []
    for count in (4, 6, 120):
        folder = pictures(tmp_path / str(count), count)
        tracemalloc.start()
        calibrated(path, folder, method="percentile", mean=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 10 * 3 * 96 * 96 * 4


def test_an_endless_source_is_cut_off(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MOST", 40)
    path, x = one_layer(tmp_path), inputs(1)
    assert "first 40" in calibrated(path, (x for _ in iter(int, 1)))[1].notes[0]
    assert "40 of the 90" in calibrated(path, inputs(90))[1].notes[0]


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ([], "nothing to calibrate on"),
        (iter(()), "nothing to calibrate on"),
        (inputs(0), "nothing to calibrate on"),
        (None, "Cannot calibrate on NoneType"),
        ("no such folder", "There is no file"),
        (inputs(4).transpose(0, 2, 3, 1), "must be 1x3x16x16, got 1x16x16x3"),
        (np.zeros(5), "must be 1x3x16x16, or a stack"),
        (inputs(4) * np.nan, "input 1 has NaN"),
        ([(inputs(1), 7)], "leave labels out"),
        ([object()], "not numbers"),
    ],
)
def test_bad_inputs_are_named(tmp_path, given, text):
    with pytest.raises(InputError, match=text):
        calibrated(one_layer(tmp_path), given)
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


def test_bad_folders_are_named(tmp_path):
    path, folder = one_layer(tmp_path), pictures(tmp_path / "images", 0)
    with pytest.raises(InputError, match="has no image"):
        calibrated(path, folder)
    (folder / "cut.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(InputError, match=r"cut\.jpg"):
        calibrated(path, folder, mean=0)


def test_blank_inputs_and_overflow_are_named(tmp_path):
    path = one_layer(tmp_path)
    assert "all the same" in calibrated(path, inputs(1).repeat(32, 0))[1].warnings[0]
    with pytest.raises(InputError, match="are blank"):
        calibrated(path, 0 * inputs(32) + np.arange(3)[:, None, None])
    net = Net()
    onnx.save(net.model(net.conv(net.Log(net.input("x", inputs(1))), 3, 8)), path)
    with pytest.raises(ExportError, match=r"input 1, the tensor .* NaN"):
        calibrated(path, inputs(4))
