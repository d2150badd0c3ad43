"""`find_package(trt_deform)` from a project outside the repository, with each JetPack's CMake."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.data import REPOSITORY
from tests.marks import slow
from tools import installers, toolchains
from trt_deform.cli import main
from trt_deform.library import native

from .shell import JETSON
from .test_cpp_example import images

FAKES = Path(__file__).with_name("fake_tensorrt")
#: As the plugins do, it acts when it is loaded, and the example names none of its symbols.
LIBRARY = 'int puts(const char*); __attribute__((constructor)) void f() { puts("registered"); }'
#: Ubuntu's compiler passes this, and Debian's does not.
AS_NEEDED = "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed"
VERSION = re.search(r'(?m)^version = "(.*)"', (REPOSITORY / "pyproject.toml").read_text())[1]


def run(*command, cwd, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(cmake, project, prefix, *options):
    (folder := project / "build").mkdir()
    run(cmake, "..", f"-DCMAKE_PREFIX_PATH={prefix}", AS_NEEDED, *options, cwd=folder)
    run(cmake, "--build", ".", cwd=folder, env={**os.environ, "MAKEFLAGS": ""})
    return folder


def assert_c_abi_is_linked(cmake, prefix, project):
    """Through a static library, and found twice, as in a project of several parts."""
    project.mkdir()
    (project / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.10)
project(user LANGUAGES C)
find_package(trt_deform 0.1 REQUIRED)
find_package(trt_deform {VERSION} EXACT REQUIRED)
add_library(part STATIC part.c)
target_link_libraries(part PRIVATE trt_deform::trt_deform)
add_executable(user user.c)
target_link_libraries(user part)
""")
    (project / "part.c").write_text(
        "#include <trt_deform.h>\nconst char* info(void) { return td_build_info(); }"
    )
    (project / "user.c").write_text(
        "#include <stdio.h>\nconst char* info(void);\nint main(void) { puts(info()); }"
    )
    assert '"archs"' in run("./user", cwd=build(cmake, project, prefix))


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    """What `plugins --install` writes, with a library that compiles at once; and then moved."""
    if not all(map(shutil.which, ("cmake", "g++", "make"))):
        pytest.skip("needs CMake, g++ and make")

    def compile_library(archs, output, device):
        if output is None:
            return
        output.parent.mkdir(parents=True)
        command = "gcc", "-xc", "-", "-shared", "-fPIC", "-Wl,-soname,libtrt_deform.so"
        run(*command, "-o", output, cwd=tmp_path, input=LIBRARY)

    monkeypatch.setattr(native, "compile_library", compile_library)
    assert main(["plugins", "--install", str(tmp_path / "first")]) == 0
    (tmp_path / "first").rename(tmp_path / "a folder")
    return tmp_path / "a folder"


@pytest.mark.parametrize("version", ["3.10.3", slow("3.16.3.post1"), slow(None)])
def test_the_example_builds_outside_and_loads_the_plugins(prefix, tmp_path, version):
    try:
        cmake = toolchains.cmake(version) if version else "cmake"
    except installers.MissingToolError as error:
        pytest.skip(str(error))
    project = shutil.copytree(JETSON / "cpp", tmp_path / "project")
    fakes = [
        *(
            f"-D{name}_{kind}"
            for name in ("TENSORRT", "CUDA")
            for kind in (f"INCLUDE_DIR={FAKES}", "LIBRARY:STRING=m")
        ),
        "-DCMAKE_CXX_FLAGS=-DNV_TENSORRT_MINOR=5",
        "-DCMAKE_CXX_STANDARD=17",
        "-DCMAKE_BUILD_TYPE=None",
    ]
    folder = build(cmake, project, prefix, *fakes)
    (folder / "m.engine").write_text("int32 2 1 4 2 9999")
    printed = run("./detect", "m.engine", *images(folder, (5, 7))[1], "0.8", cwd=folder)
    assert printed == "registered\n0 0.900 0.0 0.0 0.0 9.0\n"


@pytest.mark.parametrize(
    ("wanted", "lacking", "message"),
    [
        (f"{VERSION} EXACT", None, None),
        ("99", None, "compatible"),
        ("", "lib/libtrt_deform.so", "plugins --install"),
    ],
)
def test_only_a_whole_package_of_a_fitting_version_is_found(prefix, wanted, lacking, message):
    if lacking:
        (prefix / lacking).unlink()
    (prefix / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.10)\nproject(user NONE)\n"
        f"find_package(trt_deform {wanted} REQUIRED)"
    )
    command = ["cmake", ".", f"-DCMAKE_PREFIX_PATH={prefix}"]
    done = subprocess.run(command, cwd=prefix, capture_output=True, text=True)
    assert bool(done.returncode) == bool(message), done.stderr
    assert not message or message in " ".join(done.stderr.split())
