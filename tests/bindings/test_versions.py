"""NVIDIA's Python bindings of each TensorRT from 10.3 on, each in a process of its own."""

import platform
import subprocess
import sys

import pytest

from tests.data import REPOSITORY
from tools import bindings, installers

#: JetPack 6.2's, and JetPack 7's first and last.
USUAL = ("10.3.0", "10.13.3.9", "11.4.0.106")
OTHERS = """10.4.0 10.5.0 10.6.0 10.7.0 10.8.0.43 10.9.0.34 10.10.0.31 10.11.0.33 10.12.0.36
    10.14.1.48.post1 10.15.1.29 10.16.1.11 11.0.0.114 11.1.0.106 11.2.1.2 11.3.0.99"""
CHECKS = ("tests/bindings/checks.py", "tests/device/library/test_plugin_v3_gpu.py")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the wheels are for x86-64")
@pytest.mark.parametrize(
    "version", [*USUAL, *(pytest.param(v, marks=pytest.mark.slow) for v in OTHERS.split())]
)
def test_the_adapter_and_the_builder(version):
    try:
        environment = bindings.environment(version)
    except installers.MissingToolError as error:
        pytest.skip(str(error))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", "not gpu", *CHECKS],
        cwd=REPOSITORY,
        env={**environment, "EXPECTED_TENSORRT": version},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
