"""The flags for a runner's own parser."""

import argparse
import contextlib
from typing import Any

from .engine import DEFAULT_ENGINE, find_engine
from .values import sizes, switch


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `check_deployment` reads. Those that the parser already has stay as they are.

    The parser checks no value and fills in no default, so that the check can report every error at once, and
    can tell what the user wrote.

    Args:
        parser: A runner's own.
    """
    group = parser.add_argument_group("attention")
    for flag in find_engine(DEFAULT_ENGINE).server("runner").flags:
        options: dict[str, Any] = {"nargs": "+"} if flag.read is sizes else {}
        if flag.read is switch:
            options["action"] = argparse.BooleanOptionalAction if flag.negatable else "store_true"
        else:
            options["metavar"] = "VALUE"
        for name in dict.fromkeys((flag.name, *flag.aliases, *flag.removed)):
            with contextlib.suppress(argparse.ArgumentError):
                words = flag.help if name == flag.name else argparse.SUPPRESS
                group.add_argument(name, dest=flag.key, default=None, help=words, **options)
