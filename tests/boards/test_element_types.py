"""A type that the kernels lack is refused by them too, not only by the operators above them."""

import subprocess
from pathlib import Path

import pytest

from tools import cross_compile, installers, toolchains

HERE = Path(__file__).parent
REALS = {"FP32", "FP16"}


def test_only_real_types_have_plans_and_launch(tmp_path):
    try:
        job = cross_compile.compile_boards()["orin"]
    except installers.MissingToolError as error:
        pytest.skip(str(error))
    include = toolchains.cuda_file(job.nvcc, "include", "cuda_runtime_api.h").parent
    runtime = toolchains.cuda_file(job.nvcc, "lib", "libcudart_static.a")
    command = ["g++", f"-I{include}", f"-I{job.folder}/plugins", f"-I{job.folder}/plugins/ops"]
    command += [HERE / "element_types.cpp", HERE / "simulated_cuda.cpp", *job.objects(), runtime]
    command += ["-Wl,-z,muldefs", "-ldl", "-lrt", "-lpthread", "-o", tmp_path / "offer"]
    subprocess.run(command, check=True)

    lines = subprocess.check_output([tmp_path / "offer"], text=True).splitlines()
    assert len(lines) == 6 * 4 * 4
    for line in lines:
        _, *types, plans, status = line.split()
        expected = (
            (True, "cudaSuccess") if set(types) <= REALS else (False, "cudaErrorNotSupported")
        )
        assert (int(plans) > 0, status) == expected, line
