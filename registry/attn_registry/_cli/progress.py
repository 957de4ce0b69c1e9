"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def shown_progress(unit: str) -> Iterator[Callable[[str, int, int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, last, latest = Console(stderr=True), 0.0, ""
    bar = Progress(*Progress.get_default_columns()[:2], MofNCompleteColumn(), console=console, transient=True)
    task = bar.add_task("starting", total=None)

    def draw(name: str, done: int, total: int) -> None:
        bar.update(task, description=name, completed=done, total=total)

    def write(name: str, done: int, total: int) -> None:
        nonlocal last, latest
        if name != latest or time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            print(f"{name}: {done} of {total} {unit}", file=sys.stderr, flush=True)
            last, latest = time.monotonic(), name

    if not console.is_terminal:
        yield write
        return
    with bar:
        yield draw
