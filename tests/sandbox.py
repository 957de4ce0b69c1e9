"""Virtual environments for real installs. They borrow this one's dependencies, but not its editable install."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def sampled(cases, keep):
    """Parameters of a test. Those that `keep` turns down are marked `sweep`, which `make test` leaves out."""
    rows = [each if isinstance(each, tuple) else (each,) for each in cases]
    return [pytest.param(*row, marks=() if keep(*row) else pytest.mark.sweep) for row in rows]


def run(*command, status=0, **options):
    done = subprocess.run([str(each) for each in command], capture_output=True, text=True, **options)
    assert done.returncode == status, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stderr if status == 2 else done.stdout


def copy_of_checkout(folder):
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))


class Sandbox:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        own = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (own / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(self, program, *arguments, status=0, **variables):
        return run(
            self.folder / "bin" / program, *arguments, status=status, cwd=self.folder, env=os.environ | variables
        )

    def python(self, program, **variables):
        return self.run("python", "-c", program, **variables)

    def install(self, *requirements):
        self.run("python", "-m", "pip", "install", "--no-deps", "--ignore-installed", *requirements)
