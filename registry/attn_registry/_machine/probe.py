"""Tries imports in a child process, where a crash or a hang can do no harm."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

TIME_LIMIT_SECONDS = 180

# Results go to a file, because imports print whatever they like.
_CHILD = """
import importlib, json, os, sys
report, sys.path[:], modules = json.load(sys.stdin)
for module in modules:
    try:
        importlib.import_module(module)
        cause = None
    except BaseException as error:
        cause = f"{type(error).__name__}: {error}"
    with open(report, "a") as file:
        print(json.dumps(cause), file=file)
os._exit(0)
"""


def broken_modules(modules: Iterable[str]) -> dict[str, str]:
    """The modules that cannot be imported, each with the cause."""
    waiting = list(dict.fromkeys(modules))
    broken: dict[str, str] = {}
    while waiting:
        causes = _import_until_death(waiting)
        broken |= {module: cause for module, cause in zip(waiting, causes, strict=False) if cause}
        waiting = waiting[len(causes) :]
    return broken


def _import_until_death(modules: list[str]) -> list[str | None]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        report.touch()
        job = json.dumps([str(report), [str(entry) for entry in sys.path], modules])
        try:
            status = subprocess.run(
                [sys.executable, "-P", "-c", _CHILD],
                input=job.encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=TIME_LIMIT_SECONDS,
                check=False,
            ).returncode
            death = f"the import ended the process with {f'signal {-status}' if status < 0 else f'status {status}'}"
        except subprocess.TimeoutExpired:
            death = f"the import did not finish within {TIME_LIMIT_SECONDS} s"
        causes = [json.loads(line) for line in report.read_text().splitlines()]
    return causes if len(causes) == len(modules) else [*causes, death]
