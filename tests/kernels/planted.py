"""Planting a fault in a copy of the plugins' source, to see whether a check finds it."""

import shutil
import subprocess
import sys

from tests.data import REPOSITORY


def passes(check, folder, file, old, new):
    """`check` is a script that is given the folder, and prints "compiled" before it tests."""
    source = shutil.copytree(REPOSITORY / "plugins", folder / "plugins") / file
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))
    command = [sys.executable, "-c", check, folder]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert "compiled" in done.stdout, done.stderr
    return done.returncode == 0
