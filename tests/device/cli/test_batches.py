"""`run`, `eval`, `verify` and `bench` on a whole detector that takes several frames."""

import json

import numpy as np
import pytest

from tests.device import clips
from tests.device.models import MODELS
from tests.device.quarters import colours, picture
from trt_deform import VerificationError, build_engine, verify
from trt_deform.cli import main
from trt_deform.formats import engine_file, examples

Image = pytest.importorskip("PIL.Image")
SIZES = [(32, 48), (20, 30), (64, 40), (32, 48), (18, 90)]


@pytest.fixture
def calls(monkeypatch):
    """The inputs of each call of the fake engine `packed`."""
    seen, compute = [], MODELS["packed"].compute

    def spy(**inputs):
        seen.append({name: array.copy() for name, array in inputs.items()})
        return compute(**inputs)

    monkeypatch.setattr(MODELS["packed"], "compute", spy)
    return seen


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for seed, size in enumerate(SIZES):
        Image.fromarray(picture(*size, seed)).save(f"in/{seed}.png")
    return tmp_path / "in"


def _cut_short(path):
    """Its header can be read, so it fails only in its turn."""
    Image.fromarray(clips.moving(1)[0]).save(path)
    path.write_bytes(path.read_bytes()[:2000])


def test_run_fills_batches_across_files_and_says_the_same(fake_engine, folder, calls, capsys):
    _cut_short(folder / "1x.png")
    clips.write(folder / "2x.mp4", clips.moving(6))
    said = []
    for name in ("packed_single", "packed"):
        words = ["run", str(fake_engine(name)), "in", "-o", "out", "--threshold", "0.1"]
        assert main(words) == 0
        drawn = {path.name: path.read_bytes() for path in (folder.parent / "out").iterdir()}
        said.append((capsys.readouterr(), drawn))
    assert said[0] == said[1] and "Skipped in/1x.png" in said[1][0].err
    assert [len(call["frame"]) for call in calls] == [4, 4, 3]
    found = json.loads(drawn["detections.json"])
    ids = {image["file_name"]: image["id"] for image in found["images"]}
    for seed in range(len(SIZES)):
        best = next(box for box in found["annotations"] if box["image_id"] == ids[f"in/{seed}.png"])
        assert best["category_id"] == colours(seed).argmax() % 3
        assert best["bbox"][2:] == [side / 2 for side in SIZES[seed][::-1]]


def test_a_refused_frame_is_named_after_the_results_before_it(fake_engine, folder, capsys):
    Image.new("RGB", (20000, 1)).save("in/1x.png")
    assert main(["run", str(fake_engine("packed")), "in"]) == 1
    out, err = capsys.readouterr()
    assert "in/1.png: " in out and "in/2.png" not in out
    assert "Error: in/1x.png: The frame is 1x20000" in err


def test_eval_fills_batches(fake_engine, folder, calls, capsys):
    pytest.importorskip("pycocotools")
    words = ["eval", str(fake_engine("packed")), "in", str(fake_engine("packed_single")), "--json"]
    assert main(words) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["map"], report["agreement"]["max_score_change"]) == (1, 0)
    layouts = [call["frame_layout"][:, :2].tolist() for call in calls]
    assert layouts == [list(map(list, part)) for part in (SIZES[:4], SIZES[4:])]


def _with_examples(folder, name, **options):
    model = MODELS[name]
    onnx, count = model.write(folder / f"{name}.onnx"), 3 if name == "packed_fixed" else 1
    cases = [model.frame_case([picture(*SIZES[n], n)] * count) for n in (0, 1, 3)]
    examples.save(onnx, examples.Examples(cases))
    return onnx, build_engine(onnx, block_size="default", progress=False, **options)


@pytest.mark.parametrize(
    ("name", "options", "titles"),
    [
        ("packed", {}, ["1", "2", "3"]),
        ("packed", {"batch": 2}, ["1", "2", "3", "1, 2", "3, 1"]),
        ("packed", {"shapes": {"frame": "4x720x1280x3"}}, ["1, 2, 3, 1"]),
        ("packed_fixed", {}, ["1", "2", "3"]),
        ("float_batch", {"batch": 2}, ["1", "2", "3", "1, 3", "2, 2"]),
    ],
)
def test_verify_composes_batches(engine_of, tmp_path, name, options, titles):
    report = verify(*_with_examples(tmp_path, name, **options))
    found = [title.split(", frame")[0].split(" ", 1)[1] for title, _ in report.cases]
    assert [title.replace(" in one batch", "") for title in found] == titles
    assert report.passed and not report.skipped


def test_verify_finds_a_fault_in_a_later_slot(fake_gpu, tmp_path, monkeypatch):
    files, compute = _with_examples(tmp_path, "packed", batch=2), MODELS["packed"].compute
    monkeypatch.setattr(  # every slot reads the first frame's bytes
        MODELS["packed"], "compute", lambda frame, **rest: compute(frame[[0] * len(frame)], **rest)
    )
    with pytest.raises(VerificationError, match=r"in one batch.*\n  FAILED .*frame 1 of the batch"):
        verify(*files, layers=True)


def _bench(path, capsys, *words):
    assert main(["bench", str(path), "--runs", "1", "--json", *words]) == 0
    return json.loads(capsys.readouterr().out)


def test_bench_times_real_frames(fake_gpu, tmp_path, calls, capsys):
    shapes = {"frame": ["1x16x16x3", "2x40x64x3", "4x64x96x3"]}
    _, path = _with_examples(tmp_path, "packed", shapes=shapes)
    for words, size in (([], [2, 40, 64, 3]), (["--shapes", "3x8x8x3"], [3, 8, 8, 3])):
        calls.clear()
        report = _bench(path, capsys, *words)
        assert (report["frames"], report["input_values"]) == (size, "example")
        assert report["latency_us"]["frames_to_boxes"]["median"] > 0
        expected = np.stack([picture(*size[1:3], seed) for seed in (0, 1, 3)[: size[0]]])
        for call in calls:
            assert call["frame_layout"].tolist() == [[*size[1:3], 0, 3 * size[2], 0]] * size[0]
            data = call["frame"].view("u1")[:, : expected[0].size]
            assert np.array_equal(data.reshape(size), expected)
    for shape in ("5x8x8x3", "1x1080x1920x3", "1x4096"):
        assert main(["bench", str(path), "--shapes", shape]) == 1
        assert "takes a batch of 1 to 4, with up to 24,576 bytes" in capsys.readouterr().err
    side = engine_file.record_path(path)
    side.write_text(json.dumps({**json.loads(side.read_text()), "frames": [1]}))
    assert main(["bench", str(path)]) == 1 and "is damaged" in capsys.readouterr().err
    side.unlink()
    report = _bench(path, capsys)
    assert (report["frames"], report["input_values"]) == ([2, 67, 120, 3], "random")


@pytest.mark.parametrize("name", ["small_detector", "float_batch", "packed_fixed"])
def test_bench_on_every_kind_of_detector(engine_of, capsys, name):
    frames = [getattr(MODELS[name], "batch", 1), 32, 48, 3]
    assert _bench(engine_of(name), capsys)["frames"] == frames


@pytest.mark.gpu
def test_bench_takes_1080p_at_the_usual_batch(real_engine, capsys):
    assert _bench(real_engine("packed"), capsys)["frames"] == [4, 1080, 1920, 3]
