"""Check each backend's claims against a float64 reference, on this machine."""

import argparse
from typing import TYPE_CHECKING

from .._select.scope import registry_in_force
from .output import Outcome, print_table, printable
from .progress import shown_progress
from .workload import add_backend_options

if TYPE_CHECKING:
    from ..testing import Report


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
    add_backend_options(add)


def run(arguments: argparse.Namespace) -> Outcome:
    from ..testing import verify

    names = arguments.backend and [name for given in arguments.backend for name in given.split(",")]
    with shown_progress("cases") as progress:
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
