import ctypes
import os
from dataclasses import replace

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail GPU tests instead of skipping them")


def gpu_count():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def optimization_level():
    """TRT_DEFORM_TEST_LEVEL=0 shortens the builds that name no level, from TensorRT 8.6 on."""
    level = os.environ.get("TRT_DEFORM_TEST_LEVEL")
    with pytest.MonkeyPatch.context() as patch:
        if level:
            from trt_deform.building import builder

            configure = builder._configure

            def at_that_level(trt, maker, gpu, options):
                if options.optimization_level is None:
                    options = replace(options, optimization_level=int(level))
                return configure(trt, maker, gpu, options)

            patch.setattr(builder, "_configure", at_that_level)
        yield


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    """A library whose frame and decoding kernels run on the CPU."""
    pytest.importorskip("tools.toolchains", reason="needs the repository, not only the wheel")
    from tests.kernels import emulation

    return emulation.compile_library(tmp_path_factory.mktemp("emulated"))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.skipped and item.get_closest_marker("gpu") and item.config.getoption("--gpu"):
        report.outcome = "failed"
        report.longrepr = f"--gpu was given, but this test cannot run. {report.longrepr[2]}"


def pytest_terminal_summary(terminalreporter):
    """Shows the figures that tests recorded: of several with one name, the largest."""
    figures = {}
    for report in terminalreporter.stats.get("passed", []):
        for name, value in report.user_properties:
            figures[name] = max(value, figures.get(name, value))
    for name, value in sorted(figures.items()):
        terminalreporter.line(f"{name}: {value}")
