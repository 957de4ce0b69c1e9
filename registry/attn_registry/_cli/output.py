"""JSON for programs, and tables for people. Whatever comes from users or plugins stays plain text."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .._data.findings import Rejection
from .._data.platform import Platform
from .._data.text import escaped

_STYLES = {
    "available": "green",
    "broken": "red",
    "missing": "yellow",
    "unsupported": "dim",
    "passed": "green",
    "failed": "red",
}


class Outcome(NamedTuple):
    """What a command found, apart from how it is printed."""

    json: object
    show: Callable[[], None]
    ok: bool = True
    #: Why it is not `ok` is that there is no verdict, rather than a negative one.
    unknown: bool = False


def briefly(rejection: Rejection) -> str:
    """In a table of all backends, the advice to choose another says nothing."""
    return rejection.message if rejection.hint == "Choose another backend." else str(rejection)


def printable(text: str) -> str:
    """Escapes what a terminal would obey, or could not encode."""
    shown = "\n".join(map(escaped, text.split("\n")))
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def print_table(rows: Iterable[Sequence[str]], headers: Sequence[str] = ()) -> None:
    """The last column wraps. Without headers, the first column holds labels."""
    # Imported here, so that --json does not pay for it.
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[Text(printable(cell), _STYLES.get(cell, "")) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD if headers else None, show_header=bool(headers), show_edge=False, pad_edge=False)
    for index, header in enumerate(headers or ("", "")):
        table.add_column(header, overflow="fold", style="" if index else "bold")
    for row in cells:
        table.add_row(*row)
    console = Console()
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def platform_rows(platforms: Sequence[Platform]) -> list[tuple[str, str]]:
    remarks = dict.fromkeys(remark for platform in platforms for remark in platform.remarks)
    return [*(("Platform", str(platform)) for platform in platforms), *(("Note", each) for each in remarks)]
