"""List the backends that are there, and what is wrong with the rest."""

import argparse
from collections.abc import Iterator

from .._data.platform import Platform
from .._data.selection import platform_name
from .._data.text import fold
from .._machine.named import NAMED_PLATFORMS
from .._machine.resolve import resolve_platforms
from .._select.listing import BackendStatus, list_backends
from .._select.scope import registry_in_force
from .output import Outcome, briefly, platform_rows, print_table

PLATFORM_HELP = (
    "a snapshot file, a device such as cuda:1, an architecture such as sm90 or gfx1151, a card as nvidia-smi names it, "
    f"or one of: {', '.join(NAMED_PLATFORMS)}"
)

SEVERAL_HELP = f"{PLATFORM_HELP}; several with commas, or all (default: this machine)"

_ASSUMED = "On a named platform, each backend's packages count as installed, at the versions it was checked with."


def several_platforms(text: str | None) -> tuple[Platform, ...]:
    if text is None:
        return resolve_platforms(None)
    names = [name.strip() for name in text.split(",") if name.strip()] or [text]
    return resolve_platforms([each for name in names for each in (NAMED_PLATFORMS if fold(name) == "all" else [name])])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", help=f"{PLATFORM_HELP} (default: this machine)")


def run(arguments: argparse.Namespace) -> Outcome:
    platforms = resolve_platforms(arguments.platform)
    backends, catalog = list_backends(platforms), registry_in_force(None)._catalog()
    notes = [*([_ASSUMED] if platforms[0].source == "named" else []), *catalog.blocked]

    def show() -> None:
        print_table([*platform_rows(platforms), *(("Note", each) for each in notes)])
        print()
        print_table((row for backend in backends for row in _rows(backend)), ("Backend", "Status", "Details"))
        if catalog.failures:
            print()
            print_table(("Error", str(failure)) for failure in catalog.failures)

    content = {
        "platform": platform_name(platforms),
        "backends": [backend.to_dict() for backend in backends],
        "plugin_errors": [failure.to_dict() for failure in catalog.failures],
        "devices": [platform.to_dict() for platform in platforms],
        "notes": [*dict.fromkeys(each for platform in platforms for each in platform.remarks), *notes],
    }
    return Outcome(content, show)


def _rows(backend: BackendStatus, indent: str = "") -> Iterator[tuple[str, str, str]]:
    evaluated = all(reason.code != "not_evaluated" for reason in backend.reasons)
    details = backend.summary if backend.variants or not backend.reasons else "\n".join(map(briefly, backend.reasons))
    yield indent + backend.name, backend.status if evaluated else "not evaluated", details
    for variant in backend.variants:
        yield from _rows(variant, "  ")
