"""Packages from conda-forge, PyPI and Debian, each through its usual client."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator, Sequence

from trt_deform.errors import SetupError
from trt_deform.library import compiler

BUILD = Path(__file__).resolve().parent.parent / "build"
FOLDER = BUILD / "toolchains"


class MissingToolError(SetupError):
    """A toolchain is absent, and so is the means to install it."""


def run(*command: str | Path, cwd: Path | None = None) -> str:
    print("Running", *command, file=sys.stderr, flush=True)
    done = subprocess.run(command, cwd=cwd, capture_output=True, errors="replace")
    if done.returncode:
        raise SetupError(f"{command[0]} failed:\n{(done.stderr or done.stdout)[-2000:]}")
    return done.stdout


def once(name: str, install: Callable[[Path], object]) -> Path:
    """The folder that `install` has filled, now or earlier. One left half done is begun again."""
    folder = FOLDER / name
    with compiler.locked(FOLDER / "locks" / name):
        if not (folder / "installed").exists():
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            (folder / "installed").touch()
    return folder


def conda(name: str, *packages: str) -> Path:
    """The folder of an environment that holds `packages` from conda-forge."""

    def install(prefix: Path) -> None:
        if not shutil.which("micromamba"):
            raise MissingToolError(
                f"{name} was not found, nor micromamba to install it with.",
                "Install micromamba and run this again.",
            )
        run("micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", *packages)

    return once(name, install)


def wheels(folder: Path, python: str, platform: str, *packages: str) -> None:
    """Unpack PyPI's wheels for another Python or another CPU."""
    foreign = ("--only-binary=:all:", f"--python-version={python}", f"--platform={platform}")
    run(sys.executable, "-m", "pip", "install", *foreign, "-t", folder, *packages)


def apt_install(name: str, *packages: str) -> None:
    """Install the Debian packages of something that the machine lacks. It takes root."""
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        remedy = f"Run `sudo apt install {' '.join(packages)}`."
        raise MissingToolError(f"{name} was not found.", remedy)
    with compiler.locked(FOLDER / "locks/apt"):  # a second apt would fail, and not wait
        run("apt-get", "update")
        run("apt-get", "install", "-y", "--no-install-recommends", *packages)


def program(name: str, package: str) -> str:
    """A program of the machine's. Run as root, this installs its Debian package if need be."""
    if not shutil.which(name):
        apt_install(name, package)
    return str(shutil.which(name))


def debian_source() -> tuple[str, str]:
    """The mirror that this machine's apt uses, and the machine's release."""
    os_release = Path("/etc/os-release").read_text().splitlines()
    if "ID=debian" not in os_release:
        raise MissingToolError(
            "Debian's packages are needed, and this is not Debian.", "Use a Debian container."
        )
    release = next(line for line in os_release if line.startswith("VERSION_CODENAME="))
    release = release.partition("=")[2]
    query = ("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    return run(*query, f"Release: {release}", "Component: main").split()[0], release


@contextmanager
def debs(
    packages: Sequence[str], arch: str, release: str | None = None, dependencies: bool = False
) -> Iterator[list[Path]]:
    """Download Debian packages. apt is given a state of its own: the machine's stays as it is."""
    mirror, own_release = debian_source()
    if release:
        mirror = os.environ.get("TRT_DEFORM_OLD_DEBIAN_MIRROR") or mirror
    with tempfile.TemporaryDirectory(dir=FOLDER) as name:
        state = Path(name)
        for folder in ("lists/partial", "archives/partial", "parts"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        components = "main non-free"
        (state / "sources.list").write_text(f"deb {mirror} {release or own_release} {components}\n")
        settings = {
            "APT::Architecture": arch,
            "APT::Architectures": arch,
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": state / "parts",
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
        }
        apt = ("apt-get", *(f"-o{key}={value}" for key, value in settings.items()))
        run(*apt, "update", "--error-on=any")
        closure = ("install", "-y", "--download-only", "--no-install-recommends")
        run(*apt, *(closure if dependencies else ["download"]), *packages, cwd=state / "archives")
        yield sorted(state.glob("archives/*.deb"))


def unpack(deb: Path, folder: Path, *members: str) -> None:
    """Extract a package, or only its `members`, without running its scripts."""
    reader = ["dpkg-deb", "--fsys-tarfile", str(deb)]
    # With --occurrence, tar stops reading once it has the members.
    chosen = ["--occurrence", *members] if members else []
    with subprocess.Popen(reader, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as archive:
        writer = ["tar", "-x", "--keep-directory-symlink", "-C", str(folder), *chosen]
        if subprocess.call(writer, stdin=archive.stdout):
            raise SetupError(
                f"Cannot unpack {deb.name} in {folder}.", "Check that the disk has room."
            )
