"""jetson/cpp/detect.cpp: against each TensorRT's headers, on a fake one, and on a GPU."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.device.conftest import real_engine  # noqa: F401
from trt_deform import Detector
from trt_deform.formats import frames
from trt_deform.formats.detector import Description
from trt_deform.library import backend
from trt_deform.operators.frame import PIXEL_FORMATS
from trt_deform.system import toolchain

from .shell import JETSON

SOURCE = JETSON / "cpp/detect.cpp"
PACKED = Description("detr", (8, 8), ("cat",), packed=True)


def images(folder, *sizes):
    """Random frames, and their files."""
    made = [
        np.random.default_rng(n).integers(256, size=(*size, 3), dtype=np.uint8)
        for n, size in enumerate(sizes)
    ]
    paths = [folder / f"{number}.ppm" for number in range(len(made))]
    for frame, path in zip(made, paths):
        path.write_bytes(
            b"P6\n# a comment\n%d %d\n255\n%s\n" % (*frame.shape[1::-1], frame.tobytes())
        )
    return made, paths


@pytest.fixture(scope="module", params=["8.2", "8.5"])
def program(request, tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    path = tmp_path_factory.mktemp("cpp") / "detect"
    fake = [f"-I{Path(__file__).parent}/fake_tensorrt", f"-DNV_TENSORRT_MINOR={request.param[2:]}"]
    command = ["g++", "-std=c++17", "-fsanitize=address", *fake, SOURCE, "-ldl", "-o", path]
    subprocess.run(command, check=True)
    return path


@pytest.fixture
def detect(program, tmp_path):
    """Runs the program on a fake plan. It gives the process, and each call's inputs."""

    def detect(plan, *arguments):
        (tmp_path / "m.engine").write_text(plan)
        command = [program, "libm.so.6", "m.engine", *arguments]
        environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}  # it needs ptrace
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        calls = {}
        for path in sorted(tmp_path.glob("?-frame*")):
            call, name, shape = path.name.split("-")
            array = np.fromfile(path, plan.split()[0]).reshape([*map(int, shape.split("x"))])
            calls.setdefault(call, {})[name] = array
        return done, list(calls.values())

    return detect


def printed(paths, places):
    """What the fake engine finds at each (call, slot)."""
    return [
        line
        for path, (call, slot) in zip(paths, places)
        for line in (
            str(path),
            f"0 0.900 {call}.0 {slot}.0 0.0 9.0",
            f"1 0.700 {call}.0 {slot}.0 1.0 9.0",
        )
    ]


def test_mixed_sizes_are_packed_as_the_runner_packs_them(detect, tmp_path):
    made, paths = images(tmp_path, (5, 7), (9, 3), (1, 1), (30, 21), (2, 2))
    done, calls = detect("int32 2 1 4 3 9999", *paths)
    assert done.stdout.splitlines() == printed(paths, [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)])
    np.testing.assert_equal(calls, [frames.inputs_for(x, PACKED) for x in (made[:3], made[3:])])


def test_a_fixed_batch_gets_empty_slots_and_the_least_words(detect, tmp_path):
    made, paths = images(tmp_path, (5, 7))
    done, (call,) = detect("int32 2 3 192 3 9999", *paths, "0.8")
    assert done.stdout == "0 0.900 0.0 0.0 0.0 9.0\n"
    assert call["frame"].shape == (3, 192) and not call["frame_layout"][1:].any()
    np.testing.assert_equal(frames.frames_in({name: call[name][:1] for name in call}), made)


@pytest.mark.parametrize(("dtype", "order"), [("float32", "rgb"), ("uint8", "bgr")])
def test_only_frames_of_one_size_share_a_batch_of_pixels(detect, tmp_path, dtype, order):
    made, paths = images(tmp_path, (5, 7), (5, 7), (7, 5))
    side = json.dumps({"detector": {"frame_order": order}}, indent=1)
    (tmp_path / "m.engine.json").write_text(side)
    done, calls = detect(f"{dtype} 4 3 2 2 3 3 9 9 3", *paths)
    assert done.stdout.splitlines() == printed(paths, [(0, 0), (0, 1), (1, 0)])
    sent = [*calls[0]["frame"][:2], calls[1]["frame"][0]]
    np.testing.assert_equal(sent, [frame[..., :: -1 if order == "bgr" else 1] for frame in made])


@pytest.mark.parametrize(
    ("plan", "last", "message"),
    [
        ("int32 2 1 4 2 74", "0.3", "1.ppm is too large for the engine"),
        ("int32 2 1 4 2 75", "0.3", "refuses the size of /"),
        ("uint8 4 1 1 1 3 1 9 9 3", "0.3", "does not take the size of /"),
        ("float32 0", "0.3", "is not a whole detector"),
        ("int32 2 1 4 2 75", "2", "from 0 to 1"),
        ("int32 2 1 4 2 75", "absent.ppm", "absent.ppm is not an 8-bit"),
    ],
)
def test_bad_input_gets_one_line(detect, tmp_path, plan, last, message):
    done, _ = detect(plan, *images(tmp_path, (2, 2), (1, 100))[1], last)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_its_pixel_formats_are_the_plugins():
    names = re.findall(r"\bk(\w+)", re.search(r"enum Format.*?}", SOURCE.read_text(), re.S)[0])
    assert [name.lower() for name in names] == [name.replace("-", "") for name in PIXEL_FORMATS]


def compile_detect(headers, *options):
    command = [toolchain.find_nvcc().path, "-std=c++17", "-isystem", headers, *options]
    subprocess.run([*command, "-Xcompiler=-Wall,-Werror", SOURCE], check=True)


def test_it_compiles_against_each_tensorrt(tmp_path):
    sets = os.environ.get("TRT_DEFORM_HEADER_SETS") or pytest.skip(
        "TRT_DEFORM_HEADER_SETS does not name a folder of TensorRT header sets"
    )
    folders = [path.parent for path in Path(sets).glob("**/NvInfer.h")]
    assert folders
    for folder in folders:
        compile_detect(folder, "-c", "-Xcompiler=-fsyntax-only", "-o", tmp_path / "detect.o")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["packed", "packed_fixed", "float_batch", "small_detector", "with_masks"]
)
def test_a_real_engine_gives_each_image_what_it_gives_alone(real_engine, tmp_path, name):  # noqa: F811
    tensorrt = toolchain.bound_tensorrt()
    headers = toolchain.find_headers(tensorrt) or pytest.skip("needs TensorRT's headers")
    program, engine = tmp_path / "detect", real_engine(name)
    link = f"-Xlinker={tensorrt.path},-rpath,{tensorrt.path.parent},--allow-shlib-undefined"
    compile_detect(headers.path, link, "-ldl", "-o", program)
    made, paths = images(tmp_path, (32, 48), (32, 48), (17, 31), (64, 96), (40, 19))
    command = [program, backend.load_plugins(0).path, engine, *paths, "0.01"]
    printed = subprocess.check_output(command, text=True, timeout=120)
    parts = re.split(r".*\.ppm\n", printed)[1:]
    assert len(parts) == len(made)
    with Detector(engine, threshold=0.01) as detector:
        detector.with_masks = False  # or it would drop the boxes whose masks are empty
        for frame, part in zip(made, parts):
            found, rows = detector(detector.ordered(frame)), np.loadtxt(part.splitlines(), ndmin=2)
            assert len(found) and rows[:, 0].tolist() == found.labels.tolist()
            # As they are rounded in print.
            np.testing.assert_allclose(rows[:, 1], found.scores, atol=6e-4)
            np.testing.assert_allclose(rows[:, 2:], found.boxes, atol=0.06)
