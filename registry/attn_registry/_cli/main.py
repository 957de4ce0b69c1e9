"""Parses the command line and runs one command."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._data.errors import AttentionError
from . import explain, listing, snapshot
from .output import printable

WRONG_USE = 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="attn-registry",
        description="See which attention backends can run, which one will, and why.",
        epilog="Exit status: 0 is fine, 1 is a negative verdict, 2 is wrong use.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"attn-registry {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in {"list": listing, "explain": explain, "snapshot": snapshot}.items():
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        own.add_argument("--json", action="store_true", help="print JSON alone on standard output")
        own.set_defaults(run=command.run)
        command.add_arguments(own)
    arguments = parser.parse_args(argv)

    # The output already says all that the selector would log.
    quiet = logging.NullHandler()
    logging.getLogger("attn_registry").addHandler(quiet)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except AttentionError as error:
        print(f"attn-registry: {printable(str(error))}", file=sys.stderr)
        return WRONG_USE
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    finally:
        logging.getLogger("attn_registry").removeHandler(quiet)
    return status
