"""The doctor on a file tree of each JetPack.

The trees were written from documented layouts and published listings, not copied from boards.
"""

import json
import sys
from dataclasses import dataclass

import pytest

from trt_deform.cli import doctor, selftest
from trt_deform.library import native
from trt_deform.operators import nodes


@dataclass
class Stock:
    model: str
    chip: int
    release: str
    python: str
    cuda: str
    tensorrt: str
    arch: int
    target: str


JETPACKS = {
    "4.6": Stock("Nano", 210, "32.7.1", "3.6", "10.2.300", "8.2.1", 53, "jetpack4"),
    "5.1": Stock("Xavier NX", 194, "35.4.1", "3.8", "11.4.315", "8.5.2", 72, "jetpack5"),
    "6.0": Stock("Orin NX", 234, "36.3.0", "3.10", "12.2.140", "8.6.2", 87, "jetpack5"),
    "6.1": Stock("AGX Orin", 234, "36.4.0", "3.10", "12.6.68", "10.3.0", 87, "jetpack6"),
    "6.2": Stock("Orin Nano", 234, "36.4.3", "3.10", "12.6.68", "10.3.0", 87, "jetpack6"),
    "7": Stock("AGX Thor", 264, "38.2.0", "3.12", "13.0.48", "10.13.2", 110, "jetpack7"),
}


def write_release(machine, release):
    major, revision = release.split(".", 1)
    machine.write(
        "etc/nv_tegra_release",
        f"# R{major} (release), REVISION: {revision}, GCID: 1, BOARD: generic, EABI: aarch64\n",
    )


def flash(machine, jetpack):
    stock = JETPACKS[jetpack]
    write_release(machine, stock.release)
    machine.write("proc/device-tree/model", f"NVIDIA Jetson {stock.model} Developer Kit\0")
    machine.write("proc/device-tree/compatible", f"nvidia,p3768\0nvidia,tegra{stock.chip}\0")
    machine.write("proc/meminfo", "MemTotal:  7802752 kB\nMemAvailable:  6100000 kB\n")
    machine.write("usr/lib/aarch64-linux-gnu/tegra/libcuda.so.1")
    machine.write(f"usr/lib/python{stock.python}/dist-packages/tensorrt/__init__.py")
    machine.install_cuda(stock.cuda)
    machine.install_tensorrt(stock.tensorrt)
    machine.set_gpus(stock.arch, cuda=stock.cuda[:4])
    machine.set_module("pycuda", VERSION_TEXT="2024.1")
    machine.patch.setattr(selftest, "measure", lambda *_: 1e-7)  # test_selftest.py covers it
    return stock


@pytest.fixture
def examine(capsys):
    def examine():
        native._load.cache_clear()
        code = doctor.main(as_json=True)
        report = json.loads(capsys.readouterr().out)
        assert (report["version"], report["ok"]) == (1, code == 0)
        faults = {n: c["fix"] for n, c in report["checks"].items() if c["status"] == "fault"}
        assert bool(faults) == bool(code)
        assert all(faults.values())
        return report["checks"], faults

    return examine


@pytest.mark.parametrize("jetpack", JETPACKS)
def test_each_jetpack_is_described(machine, examine, jetpack):
    stock = flash(machine, jetpack)
    checks, faults = examine()
    facts = {name: check["facts"] for name, check in checks.items()}
    assert facts["board"] == {
        "model": f"NVIDIA Jetson {stock.model} Developer Kit",
        "arch": stock.arch,
    }
    assert facts["jetpack"] == {
        "version": jetpack,
        "release": stock.release,
        "target": stock.target,
    }
    assert facts["nvcc"]["version"] == stock.cuda
    assert facts["memory"]["total"] == 7802752 * 1024
    for part in ("bindings", "library", "headers"):
        assert facts[f"tensorrt {part}"]["version"] == stock.tensorrt
    library = facts["plugin library"]
    assert (library["archs"], library["tensorrt"]) == ([stock.arch], stock.tensorrt)
    if jetpack == "4.6":
        assert list(faults) == ["jetpack", "tensorrt bindings"]
        assert all("jetson/jetpack4" in fix for fix in faults.values())
    else:
        assert {check["status"] for check in checks.values()} == {"ok"}


def hide_bindings(machine):
    machine.set_module("tensorrt", None)
    machine.patch.setattr(sys, "path", [p for p in sys.path if "dist-packages" not in p])


def remove_bindings(machine):
    machine.set_module("tensorrt", None)
    machine.remove("usr/lib/python3*")


def remove_driver(machine):
    machine.set_gpus()
    machine.remove("usr/lib/*/tegra")


@pytest.mark.parametrize(
    ("damage", "check", "fix"),
    [
        (lambda m: m.set_gpus(), "driver", "usermod -aG video"),
        (remove_driver, "driver", "nvidia-l4t-cuda"),
        (lambda m: m.remove("usr/local"), "nvcc", "apt install nvidia-jetpack"),
        (lambda m: m.set_gpus(72, cuda="10.2"), "nvcc", "CUDACXX"),
        (lambda m: m.remove("usr/local/cuda/targets"), "cuda runtime", "cuda-cudart-dev-11-4"),
        (lambda m: m.remove("usr/bin/cmake"), "cmake", "apt install cmake"),
        (lambda m: m.remove("usr/bin/g++"), "cmake", "build-essential"),
        (hide_bindings, "tensorrt bindings", "python3.8 -m venv --system-site-packages"),
        (remove_bindings, "tensorrt bindings", "apt install python3-libnvinfer"),
        (lambda m: m.remove("usr/include"), "tensorrt headers", "libnvinfer-dev"),
        (lambda m: m.install_headers("8.4.1"), "tensorrt headers", "libnvinfer-dev"),
        (lambda m: m.set_module("pycuda", None), "pycuda", "jetson/setup.sh"),
        (lambda m: m.set_module("pycuda"), "pycuda", "Reinstall"),
        (lambda m: write_release(m, "35.1.0"), "jetpack", "Flash JetPack 5.1"),
        (lambda m: m.write("plugins/tiny.c", "?"), "plugin library", "build.log"),
    ],
)
def test_one_fault_gets_one_fix(machine, examine, damage, check, fix):
    flash(machine, "5.1")
    damage(machine)
    _, faults = examine()
    assert list(faults) == [check]
    assert fix in faults[check]


def test_a_machine_with_nothing_gets_a_whole_report(machine, capsys):
    machine.remove("usr")
    assert doctor.main() == 1
    text = capsys.readouterr().out
    faults = "driver, nvcc, cmake, tensorrt bindings, tensorrt library, pycuda."
    assert text.endswith(f"Not ready. Fix, from the top: {faults}\n")
    assert text.count("Fix: ") == 6


def test_a_shipped_library_makes_the_compiler_optional(machine, examine):
    flash(machine, "5.1")
    machine.patch.setenv("TRT_DEFORM_LIBRARY", str(native.compile_library()))
    for pattern in ("usr/local", "usr/include", "usr/bin/cmake"):
        machine.remove(pattern)
    machine.write("plugins/new.h")
    checks, faults = examine()
    assert not faults
    assert checks["plugin library"]["status"] == "warning"
    machine.set_gpus(87, cuda="11.4")
    assert "--arch 87" in examine()[1]["plugin library"]


def test_low_memory_and_a_second_tensorrt_are_warnings(machine, examine):
    flash(machine, "6.2")
    machine.write("proc/meminfo", "MemTotal:  3500000 kB\nMemAvailable:  900000 kB\n")
    machine.set_module("tensorrt", __version__="10.7.0", Builder=object)
    checks, faults = examine()
    warned = [name for name, check in checks.items() if check["status"] == "warning"]
    assert (faults, warned) == ({}, ["memory", "tensorrt library", "tensorrt headers"])


@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_a_wrong_kernel_is_a_fault(machine, examine, error):
    flash(machine, "6.2")
    machine.patch.setattr(selftest, "measure", lambda _, op, *__: error if op == nodes.ATTN else 0)
    assert list(examine()[1]) == [nodes.ATTN]
