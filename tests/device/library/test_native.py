"""The library's life cycle, with the field cases "invalid device function" and "stale build"."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.data import REPOSITORY
from trt_deform.errors import InputError, SetupError
from trt_deform.library import native

LOADER_PATH = os.environ.get("LD_LIBRARY_PATH", "")


@pytest.fixture
def orin(machine):
    machine.install_cuda("11.4.315")
    machine.install_tensorrt("8.5.2")
    machine.set_gpus(87, cuda="11.4")
    return machine


def load(**options):
    """The library's description, as a new process would find it."""
    native._load.cache_clear()
    return native.load_library(**options).info


def ship(machine, *archs, **options):
    path = native.compile_library(archs, machine.root / "shipped.so", **options)
    machine.patch.setenv("TRT_DEFORM_LIBRARY", str(path))


def test_the_first_use_compiles_and_says_so(orin, capsys):
    library = native.load_library()
    assert "sm_87 (CUDA 11.4.315, TensorRT 8.5.2)" in capsys.readouterr().err
    assert native.load_library() is library
    assert load() == library.info
    assert str(native.compile_library()) == library.path
    assert len(orin.compiles) == 1
    assert capsys.readouterr() == ("", "")


def test_a_cache_shared_by_two_kinds_of_gpu_serves_each_its_own(orin):
    for arch in (87, 72, 87):
        orin.set_gpus(arch, cuda="11.4")
        assert load()["archs"] == [arch]
    assert len(orin.compiles) == 2


def test_one_library_serves_every_gpu_of_a_machine(orin):
    orin.set_gpus(87, 72, cuda="11.4")
    assert native.load_library(0) is native.load_library(1)
    assert load()["archs"] == [72, 87]


@pytest.mark.parametrize("damage", ["foreign", "truncated"])
def test_a_changed_cache_entry_is_compiled_again(orin, damage):
    path = native.compile_library()
    if damage == "foreign":
        shutil.copytree(native.compile_library([72]).parent, path.parent, dirs_exist_ok=True)
    else:
        os.truncate(path, 1000)
    assert load()["archs"] == [87]


def test_a_new_toolkit_tensorrt_or_source_is_compiled_again(orin):
    first = load()
    orin.install_cuda("11.8.89")
    assert load() == {**first, "cuda": "11.8"}
    orin.install_tensorrt("8.6.2")
    assert load()["tensorrt"] == "8.6.2"
    orin.write("plugins/kernels/new.cuh", "// new")
    assert load()["sources"] != first["sources"]
    assert len(orin.compiles) == 4


def test_a_build_folder_among_the_sources_changes_nothing(orin):
    path = native.compile_library()
    orin.write("plugins/build/CMakeCache.txt")
    assert native.compile_library() == path


def test_headers_of_another_version_are_not_used(orin):
    orin.install_headers("10.3.0")
    with pytest.raises(SetupError, match=r"TensorRT 8\.5\.2 were not found.* for 10\.3\.0"):
        load()
    orin.install_tensorrt("10.13.3")
    orin.install_headers("10.3.0")
    assert load()["adapter"] is None


def test_neither_a_gpu_nor_tensorrt_is_needed(machine):
    machine.install_cuda("13.0.88")
    info = load(tensorrt=False)
    assert (info["archs"], info["adapter"]) == ([87], None)
    with pytest.raises(SetupError, match="bindings were not found"):
        load()


def test_a_library_for_trtexec_needs_no_python_bindings(orin):
    orin.set_module("tensorrt", None)
    ship(orin)
    assert load(tensorrt=False)["tensorrt"] == "8.5.2"


def test_architectures_may_be_spelled_in_the_usual_ways(orin):
    assert native.compile_library(["sm_87", "7.2", 87]) == native.compile_library([72, 87])
    with pytest.raises(InputError, match="'orin' is not"):
        native.compile_library(["orin"])


def test_a_shipped_library_needs_no_compiler(orin):
    ship(orin, 72, 87)
    orin.remove("usr/local")
    assert load()["archs"] == [72, 87]
    orin.remove("shipped.so")
    with pytest.raises(SetupError, match="not a file"):
        load()


@pytest.mark.parametrize("size", [0, 30, 1000, 9000])
def test_a_truncated_shipped_library_is_refused(orin, size):
    ship(orin)
    os.truncate(orin.root / "shipped.so", size)
    with pytest.raises(SetupError, match="cut short"):
        load()


def test_a_shipped_library_for_another_gpu_is_refused(orin):
    ship(orin, 72)
    with pytest.raises(SetupError, match=r"(?s)for sm_72, but Test GPU is sm_87.*--arch 87"):
        load()


def test_only_desktop_gpus_run_the_code_of_earlier_ones(orin):
    ship(orin, 87)
    orin.set_gpus(89, integrated=False)
    assert load()["archs"] == [87]
    orin.set_gpus(89, integrated=True)
    with pytest.raises(SetupError, match="sm_89"):
        load()


def test_a_shipped_library_for_a_newer_cuda_is_refused(orin):
    orin.install_cuda("12.6.68")
    ship(orin, 87)
    with pytest.raises(SetupError, match=r"CUDA 12\.6, but the driver supports CUDA 11\.4"):
        load()


def test_a_shipped_library_for_another_tensorrt_is_refused(orin):
    ship(orin)
    orin.install_tensorrt("10.3.0")
    with pytest.raises(SetupError, match=r"TensorRT 8\.5\.2, but this is 10\.3\.0"):
        load()


def test_tensorrt_8_refuses_a_shipped_library_without_an_adapter(orin):
    ship(orin, tensorrt=False)
    with pytest.raises(SetupError, match=r"no C\+\+ adapter"):
        load()


def test_a_shipped_library_of_other_sources_is_reported(orin):
    ship(orin)
    old = load()["sources"]
    orin.write("plugins/new.h")
    with pytest.warns(native.StaleLibraryWarning, match=f"{old}, but this package has"):
        load()


def test_a_shipped_library_that_would_ignore_an_attribute_is_refused(orin):
    source = (orin.root / "plugins/tiny.c").read_text()
    orin.write("plugins/tiny.c", source.replace('"{}"', 'TEXT({"TrtDeformAttn": {"points": 0}})'))
    ship(orin)
    with pytest.raises(SetupError, match=r"does not know .*TrtDeformAttn's softmax"):
        load()


@pytest.mark.parametrize("lacking", ["headers", "TensorRT"])
def test_no_copy_is_made_of_a_library_that_would_register_nothing(orin, lacking, caplog):
    orin.install_tensorrt("10.13.3")
    orin.remove("usr/include")
    if lacking == "TensorRT":
        orin.set_module("tensorrt", None)
        orin.remove("usr/lib")
    with pytest.raises(SetupError, match=rf"(?s){lacking}.*register no plugin.*libnvinfer-dev"):
        native.compile_library(output=orin.root / "out.so")
    assert not orin.compiles and not (orin.root / "out.so").exists()
    assert native.compile_library().is_file() and "Only trt-deform itself" in caplog.text


def test_a_failed_compile_shows_its_error_and_keeps_the_old_output(orin):
    output = native.compile_library(output=orin.root / "out.so")
    before = output.read_bytes()
    orin.write("plugins/tiny.c", "this is not C")
    with pytest.raises(SetupError, match=r"(?s)configured\.c:1.*error.*build\.log"):
        native.compile_library(output=output)
    assert output.read_bytes() == before
    assert len(list(orin.cache.rglob("*.so"))) == 1


def test_an_unusable_cache_is_named(orin):
    orin.write("the cache", "a file where the folder should be")
    with pytest.raises(SetupError, match="TRT_DEFORM_CACHE"):
        load()


@pytest.fixture
def start(orin):
    """Starts compiles in other processes. They stall halfway until the file `hold` is removed."""
    script = f"""
import pathlib, signal
from trt_deform.library import compiler, native
signal.signal(signal.SIGINT, signal.default_int_handler)
compiler.sources_folder = lambda: pathlib.Path({str(orin.root / "plugins")!r})
print(native.compile_library([87], tensorrt=False))
"""
    nvcc = str(orin.root / "usr/local/cuda/bin/nvcc")
    environment = {**os.environ, "CUDACXX": nvcc, "LD_LIBRARY_PATH": LOADER_PATH}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = []

    def start():
        command = [sys.executable, "-c", script]
        processes.append(subprocess.Popen(command, cwd=REPOSITORY, env=environment, **pipes))
        wait_until(lambda: orin.compiles)
        return processes[-1]

    hold = orin.write("hold")
    yield start
    hold.unlink(missing_ok=True)
    for process in processes:
        process.kill()
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_concurrent_first_uses_compile_once(orin, start):
    first, second = start(), start()
    assert "Waiting for another process" in second.stderr.readline()
    orin.remove("hold")
    assert first.communicate(timeout=60)[0] == second.communicate(timeout=60)[0]
    assert (first.returncode, second.returncode, len(orin.compiles)) == (0, 0, 1)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_compile_leaves_nothing_to_load(orin, start, how):
    process = start()
    process.send_signal(how)
    assert process.wait(60) != 0
    assert not list(orin.cache.glob("*/*.so"))
    if how == signal.SIGINT:
        wait_until(lambda: not is_running(orin.compiles[0]))
        assert not list(orin.cache.glob("*/work-*"))
    orin.remove("hold")
    wait_until(lambda: not is_running(orin.compiles[0]))
    assert load(tensorrt=False)["archs"] == [87]
    assert not list(orin.cache.glob("*/work-*"))
