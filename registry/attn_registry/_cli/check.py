"""Check a server's launch flags, which follow --, before it starts."""

import argparse
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .listing import SEVERAL_HELP, several_platforms
from .output import Outcome, print_table, printable

if TYPE_CHECKING:
    from .._deploy.report import Deployment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--platform PLATFORM] [--strict] [--json] -- FLAGS"
    parser.epilog = "FLAGS may be a whole command, as in: -- python -m sglang.launch_server --model-path MODEL --tp 8"
    parser.add_argument("--platform", help=SEVERAL_HELP)
    parser.add_argument("--strict", action="store_true", help="fail where a value would be overridden, or is in doubt")


def run(arguments: argparse.Namespace) -> Outcome:
    from .._deploy.check import check_each

    results = check_each(arguments.server_flags, several_platforms(arguments.platform), arguments.strict)

    def show() -> None:
        for at, result in enumerate(results):
            print(end="\n" * bool(at))
            print_table(_rows(result))
            if result.ok:
                # Outside the table, which would wrap it.
                print(printable(f"\nLaunch with: {shlex.join(result.launch_args)}"))

    return Outcome([result.to_dict() for result in results], show, all(result.ok for result in results))


def _rows(result: "Deployment") -> Iterator[tuple[str, str]]:
    resolved, count = result.resolved, len(result.errors)
    yield result.platform, "passed" if result.ok else f"failed, with {count} error{'s' * (count > 1)}"
    for phase in ("prefill", "decode") if result.ok else ():
        backend, variant = resolved[f"{phase}_backend"], resolved[f"{phase}_variant"]
        yield (
            phase.title(),
            f"{backend}{f' ({variant})' if variant else ''}, CUDA graph {resolved[f'cuda_graph_{phase}']}",
        )
    if result.ok:
        cache = resolved["dtype"] if resolved["kv_cache_dtype"] == "auto" else resolved["kv_cache_dtype"]
        yield "Cache", f"{cache}, pages of {resolved['page_size']}"
    for label, items in (("Error", result.errors), ("Warning", result.warnings), ("Change", result.changes)):
        yield from ((label, str(item)) for item in items)
    if result.not_checked:
        yield "Not checked", " ".join(result.not_checked)
    yield from (("Assumed", each) for each in result.assumed)
