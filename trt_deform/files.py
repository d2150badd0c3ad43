"""Files that are written whole or not at all, alone or with their side files."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shlex
import stat
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence, Union

from .errors import InputError, shortage

PathLike = Union[str, "os.PathLike[str]"]

_SCRATCH = re.compile(r"\.[0-9a-f]{12}\.part(\.[^.]*)?")


def quoted(path: PathLike) -> str:
    """`path` as one word of a shell command, which is not taken for an option."""
    text = os.fspath(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)


def followed(path: PathLike) -> Path:
    """The file that a symbolic link leads to; any other path as it is spelled."""
    return Path(os.path.realpath(path) if os.path.islink(path) else path)


def side_path(path: PathLike, ending: str) -> Path:
    """A linked file's side file is beside the real file, unless only the link has one."""
    real, linked = Path(f"{followed(path)}{ending}"), Path(f"{os.fspath(path)}{ending}")
    return linked if os.path.exists(linked) and not os.path.exists(real) else real


def beside_weights(path: Path) -> Path:
    """The name of an ONNX file, a link's or the real one, from which its external data is found."""
    real = followed(path)
    with suppress(OSError):
        names = os.listdir(real.parent) if real != path else []
        if any(name.startswith(real.stem) and name.endswith("data") for name in names):
            return real
    return path


def digest(path: PathLike) -> str:
    """The SHA-256 by which a side file knows its model; empty if there is no such file."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ""
    result = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            result.update(block)
    return result.hexdigest()


@contextmanager
def locked(paths: Iterable[Path], mode: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Lock the files' folders, so that nobody sees a file and its side file half replaced."""
    with ExitStack() as stack:
        for folder in sorted({os.path.realpath(followed(path).parent) for path in paths}):
            with suppress(OSError):  # not every file system has locks
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, mode)
        yield


@contextmanager
def replacing_together(
    paths: Sequence[PathLike], remove: Sequence[Path] = (), tidy: bool = True
) -> Iterator[list[Path]]:
    """Yield a scratch file for each path; if the block succeeds, they take the paths' places.

    Args:
        paths: a file, then its side files. Those move first: they identify the file, so if the
            process is killed between two moves they are known to be stale.
        remove: side files that must go when the file changes.
        tidy: clear the folders of what killed writers left, which takes a listing of each.
    """
    targets = [followed(path) for path in paths]
    try:
        with ExitStack() as stack:
            for target in targets:
                if os.path.lexists(target) and not os.path.isfile(target):
                    raise OSError("it is not a regular file")
                target.parent.mkdir(parents=True, exist_ok=True)
            with locked(targets, fcntl.LOCK_EX):
                for folder in {target.parent for target in targets if tidy}:
                    _clear_leftovers(folder)
                models = [t if t.exists() else targets[0] for t in targets]
                scratches = [stack.enter_context(_scratch(*pair)) for pair in zip(targets, models)]
            yield scratches
            for scratch, model in zip(scratches, models):
                _finish(scratch, model)
            with locked([*targets, *remove], fcntl.LOCK_EX):
                gone = {path: None for path in remove if os.path.lexists(path)}
                _move_all({**gone, **dict(zip(targets[::-1], scratches[::-1]))})
    except OSError as error:
        cause, remedy = shortage(error) or (
            error.strerror or str(error),
            "Name a file in a writable folder that has free space.",
        )
        raise InputError(f"Cannot write {os.fspath(paths[0])}: {cause}.", remedy) from error


@contextmanager
def replacing(path: PathLike, tidy: bool = True) -> Iterator[Path]:
    """Yield a scratch file beside `path`, which takes its place only if the block succeeds."""
    with replacing_together([path], tidy=tidy) as (scratch,):
        yield scratch


def write_bytes(path: PathLike, data: bytes | memoryview) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def _scratch_name(target: Path) -> Path:
    return target.parent / f".{uuid.uuid4().hex[:12]}.part{target.suffix}"


@contextmanager
def _scratch(target: Path, model: Path) -> Iterator[Path]:
    """An empty file, locked for as long as its writer lives; private until it has a mode."""
    path = _scratch_name(target)
    descriptor = os.open(
        path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600 if model.exists() else 0o666
    )
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield path
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _clear_leftovers(folder: Path) -> None:
    with suppress(OSError):
        for name in filter(_SCRATCH.fullmatch, os.listdir(folder)):
            with suppress(OSError), open(folder / name, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.unlink(folder / name)


def _finish(scratch: Path, model: Path) -> None:
    """Put `scratch` on the disk, with the owner and the mode of `model` if there is one."""
    with open(scratch, "rb") as written:
        os.fsync(written.fileno())
    with suppress(OSError):  # FAT has neither, and only root can give a file away
        old = model.stat()
        os.chmod(scratch, stat.S_IMODE(old.st_mode))
        os.chown(scratch, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)


def _move_all(moves: Mapping[Path, Path | None]) -> None:
    """Replace each target, or remove it, in order. Unless the last moves, all are put back."""
    *sides, (last, last_scratch) = moves.items()
    assert last_scratch
    backups = {target: _scratch_name(target) for target, _ in sides}
    new = {target for target in backups if not os.path.lexists(target)}
    try:
        for target, scratch in sides:
            if target not in new:
                _keep(target, backups[target])
            if scratch:
                os.replace(scratch, target)
            else:
                target.unlink(missing_ok=True)
        os.replace(last_scratch, last)
    finally:
        for target, backup in backups.items():
            if last_scratch.exists() and target in new:
                target.unlink(missing_ok=True)
            elif last_scratch.exists() and os.path.lexists(backup):
                os.rename(backup, target)
            backup.unlink(missing_ok=True)


def _keep(path: Path, backup: Path) -> None:
    try:
        os.link(path, backup, follow_symlinks=False)
    except OSError:  # the FAT of a memory card has no links
        os.rename(path, backup)
