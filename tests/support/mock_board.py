"""A laptop and a board on one machine, for the manual's commands. It is used under emulation.

The laptop's programs are the native Python's. `ssh` opens no connection, but runs its command in
the board's home. A virtual environment there has the emulated Python, which sees only what was
installed. That Python has no pip, so the native one installs the wheel, and each package that is
named beside it is linked from the emulated Python's own.
"""

import importlib.metadata
import os
import subprocess
import sys

import cross_compiler

_PIP = """
shift 2  # These are "install --no-deps".
{native} -m pip install --quiet --no-deps --no-index --no-compile --target {site} "$1"
shift
for name; do ln -s {packages}/"$name"/* {site}; done
"""


def _script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh -e\n{text}\n")
    path.chmod(0o755)


class MockBoard:
    """`packages` are those that the board's pip can find."""

    def __init__(self, place, packages):
        native = os.environ[cross_compiler.VARIABLE]
        self.home, self._programs, venv = place / "home", place / "bin", place / "venv"
        self.home.mkdir()
        for name in packages:
            found = importlib.metadata.distribution(name)
            (place / "packages" / name).mkdir(parents=True)
            for top in {file.parts[0] for file in found.files} - {"..", "bin"}:
                (place / "packages" / name / top).symlink_to(found.locate_file(top))
        site = self.home / "venv/site"
        _script(
            venv / "bin/pip", _PIP.format(native=native, site=site, packages=place / "packages")
        )
        # With -S, Python ignores the packages that it came with.
        _script(venv / "bin/python", f'PYTHONPATH={site}:$PYTHONPATH exec {sys.executable} -S "$@"')
        _script(venv / "bin/tflite-accel", f'exec {venv}/bin/python {site}/bin/tflite-accel "$@"')
        _script(place / "board/python3", f'[ "$1 $2" = "-m venv" ]; cp -R {venv} "$3"')
        unset = "TFLITE_ACCEL_CACHE_DIR XDG_CACHE_HOME XDG_DATA_HOME PYTHONPATH"
        login = f"unset {unset}; export HOME={self.home} PATH={place}/board:$PATH; cd"
        _script(self._programs / "ssh", f'shift; {login}; exec sh -c "$*"')
        _script(self._programs / "pip", f'exec {native} -m pip --quiet "$@"')
        _script(self._programs / "tflite-accel", f'exec {native} -m tflite_accel "$@"')

    def on_laptop(self, commands, folder):
        """Run a shell's commands in a folder, assert that all succeed, and return the process."""
        environment = os.environ | {
            "PATH": f"{self._programs}:{os.environ['PATH']}",
            "RSYNC_RSH": str(self._programs / "ssh"),
            "TFLITE_ACCEL_ISA": "",
        }
        words = ["sh", "-ec", commands]
        result = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result
