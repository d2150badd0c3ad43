"""Runs the scripts in jetson/. Programs that only a board has are stood in for."""

import os
import shlex
import subprocess

from tests.data import REPOSITORY

JETSON = REPOSITORY / "jetson"


class Shell:
    """Runs a script with stubs first on PATH, and records how they were called."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {**os.environ, "PATH": f"{folder}/bin:{os.environ['PATH']}"}
        (folder / "calls").touch()

    def stub(self, name, body="", folder="bin"):
        path = self.folder / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/bash\necho {name} "${{@@Q}}" >> "{self.folder}/calls"\n{body}\n')
        path.chmod(0o755)
        return str(path)

    def run(self, script, *arguments):
        command = [JETSON / script, *arguments]
        return subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=600
        )

    def calls(self, name):
        calls = map(shlex.split, (self.folder / "calls").read_text().splitlines())
        return [call[1:] for call in calls if call[0] == name]
