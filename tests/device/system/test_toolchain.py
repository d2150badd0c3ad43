import ctypes
import shlex
import sys

import pytest

from trt_deform.errors import SetupError
from trt_deform.system import toolchain


def test_nvcc_is_found_off_the_path(machine):
    nvcc = machine.install_cuda("11.4.315")
    assert toolchain.find_nvcc() == toolchain.Nvcc(nvcc, "11.4.315", (53, 62, 72, 87))


def test_nvcc_from_pip_is_found(machine):
    nvcc = machine.install_cuda("13.0.88", "site-packages/nvidia/cu13")
    assert toolchain.find_nvcc().path == nvcc


def test_nvcc_must_suit_the_gpu_and_the_driver(machine):
    machine.install_cuda("12.6.68")
    machine.install_cuda("13.0.88")
    assert toolchain.find_nvcc([87]).version == "13.0.88"
    assert toolchain.find_nvcc([72]).version == "12.6.68"
    assert toolchain.find_nvcc([87], driver="12.2").version == "12.6.68"
    with pytest.raises(SetupError, match=r"CUDA 12\.6\.68\) is newer than .* CUDA 11\.4"):
        toolchain.find_nvcc([87], driver="11.4")
    with pytest.raises(SetupError, match="cannot compile for sm_35"):
        toolchain.find_nvcc([35])


def test_a_named_nvcc_is_never_replaced_by_another(machine, monkeypatch):
    machine.install_cuda("12.6.68")
    monkeypatch.setenv("CUDACXX", str(machine.root / "nowhere"))
    with pytest.raises(SetupError, match=r"CUDACXX=.*nowhere"):
        toolchain.find_nvcc()


@pytest.mark.parametrize("version", ["8.2.1", "10.3.0", "10.13.3", "11.1.0"])
def test_header_versions_are_read(machine, version):
    assert toolchain.read_headers(machine.install_headers(version)).version == version


def test_headers_must_match_in_major_and_minor(machine, monkeypatch):
    machine.install_tensorrt("8.5.2")
    library = toolchain.bound_tensorrt()
    monkeypatch.setenv("TENSORRT_INCLUDE_DIR", str(machine.install_headers("8.5.3", "named")))
    assert toolchain.find_headers(library).version == "8.5.3"
    machine.install_headers("8.6.1", "named")
    assert toolchain.find_headers(library).version == "8.5.2"
    machine.remove("named/*")
    with pytest.raises(SetupError, match="TENSORRT_INCLUDE_DIR"):
        toolchain.find_headers(library)


def test_broken_bindings_are_told_from_missing_ones(machine, monkeypatch):
    with pytest.raises(SetupError, match="were not found"):
        toolchain.import_tensorrt()
    module = machine.write("site/tensorrt.py", "raise ImportError('libnvdla_compiler.so: absent')")
    monkeypatch.syspath_prepend(module.parent)
    monkeypatch.delitem(sys.modules, "tensorrt")
    with pytest.raises(SetupError, match=r"(?s)libnvdla_compiler.*nvidia-l4t-dla-compiler"):
        toolchain.import_tensorrt()


def test_the_rtx_parser_can_open_its_library():
    pytest.importorskip("tensorrt_rtx")
    if toolchain.import_tensorrt().__name__ != "tensorrt_rtx":
        pytest.skip("full TensorRT is installed")
    real = ctypes.CDLL(str(toolchain.bound_tensorrt().path))
    functions = (dll.getPluginRegistry for dll in (real, ctypes.CDLL("libtensorrt_rtx.so")))
    assert len({ctypes.cast(function, ctypes.c_void_p).value for function in functions}) == 1


def test_the_suggested_link_survives_a_shell(monkeypatch, tmp_path):
    real = tmp_path / "Ann's $HOME; libs" / "libtensorrt_rtx.so.1"

    def cannot_load(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", cannot_load)
    monkeypatch.setattr(toolchain, "_mapped", lambda stem: real)
    monkeypatch.setattr(toolchain, "_output", lambda *command: "")
    with pytest.raises(SetupError) as caught:
        toolchain._alias_rtx_library()
    command = shlex.split(caught.value.remedy.split("`")[1])
    assert command == ["ln", "-s", str(real), str(real.with_suffix(""))]
