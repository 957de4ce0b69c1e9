"""Check each backend's claims against a float64 reference, on this machine."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .._select.scope import registry_in_force
from .output import Outcome, print_table, printable

if TYPE_CHECKING:
    from ..testing import Report

_SECONDS_BETWEEN_LINES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", action="append", metavar="NAME", help="a backend or variant; may be repeated (default: all)")
    add(
        "--device",
        "--platform",
        help="one that is here, as in cpu or cuda:1 (default: the first that each backend supports)",
    )
    add("--deep", action="store_true", help="also long sequences, more sizes, and options in every dtype")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="the limit for each case (default: 300)")
    add("--backend-options", type=json.loads, metavar="JSON", help='as in \'{"NAME": {"OPTION": 1}}\'')


def run(arguments: argparse.Namespace) -> Outcome:
    from ..testing import verify

    names = arguments.backend and [name for given in arguments.backend for name in given.split(",")]
    with _progress() as progress:
        options = {name: getattr(arguments, name) for name in ("device", "deep", "timeout", "backend_options")}
        report = verify(names, **options, progress=progress)
    # A plugin that does not load has not been verified.
    failures = () if names else registry_in_force(None).plugin_errors
    ok = report.ok and not failures
    content = report.to_dict() | {"ok": ok, "plugin_errors": [failure.to_dict() for failure in failures]}
    return Outcome(content, lambda: _show(report, [str(failure) for failure in failures]), ok)


def _show(report: "Report", failures: list[str]) -> None:
    rows = [
        (each.name, each.device, each.verdict, *map(str, (each.passed, each.failed, each.skipped)))
        for each in report.backends
    ]
    print_table(rows, ("Backend", "Device", "Verdict", "Passed", "Failed", "Skipped"))
    nothing = [] if any(each.passed or each.failed for each in report.backends) else ["Nothing was verified."]
    # Not wrapped, so that the code can be pasted.
    for text in filter(None, [*(each.details() for each in report.backends), *failures, *nothing]):
        print(f"\n{printable(text)}")


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, last = Console(stderr=True), 0.0
    bar = Progress(*Progress.get_default_columns()[:2], MofNCompleteColumn(), console=console, transient=True)
    task = bar.add_task("starting", total=None)

    def draw(name: str, done: int, total: int) -> None:
        bar.update(task, description=name, completed=done, total=total)

    def write(name: str, done: int, total: int) -> None:
        nonlocal last
        if done == 0 or time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            print(f"{name}: {done} of {total} cases", file=sys.stderr, flush=True)
            last = time.monotonic()

    if not console.is_terminal:
        yield write
        return
    with bar:
        yield draw
