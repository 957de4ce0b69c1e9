"""Parses the command line and runs one command."""

import argparse
import contextlib
import gc
import json
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from .._data.errors import AttentionError
from .._deploy.masking import masked_words
from . import check, explain, listing, model, report, snapshot, tune, verify
from .output import Outcome, printable

NEGATIVE_VERDICT, WRONG_USE, UNKNOWN = 1, 2, 3
COMMANDS = {
    "list": listing,
    "explain": explain,
    "model": model,
    "check": check,
    "snapshot": snapshot,
    "verify": verify,
    "tune": tune,
    "report": report,
}


def command() -> int:
    """For a process of its own, where collecting garbage on the way out would be a tenth of a quick command's time."""
    status = main()
    gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="attn-registry",
        description="See which attention backends can run, which one will, and why.",
        epilog="Exit status: 0 is fine, 1 is a negative verdict, 2 is wrong use, 3 is no verdict.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"attn-registry {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        own = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        own.add_argument("--json", action="store_true", help="print JSON alone on standard output")
        own.set_defaults(run=module.run)
        module.add_arguments(own)
    # A server's flags follow "--", and are not this parser's to judge.
    words = list(sys.argv[1:] if argv is None else argv)
    at = words.index("--") if words[:1] == ["check"] and "--" in words else len(words)
    arguments, unknown = parser.parse_known_args(words[:at])
    if unknown:
        advice = ". Put the server's flags after --" if arguments.run is check.run else ""
        parser.error(f"unrecognized arguments: {printable(' '.join(masked_words(unknown)))}{advice}")
    arguments.server_flags = words[at + 1 :]

    # The output already says all that the selector would log.
    quiet = logging.NullHandler()
    logging.getLogger("attn_registry").addHandler(quiet)
    try:
        # Plugins may print, and standard output is for the answer alone.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            outcome: Outcome = arguments.run(arguments)
        print(json.dumps(outcome.json, indent=2)) if arguments.json else outcome.show()
        sys.stdout.flush()
    except AttentionError as error:
        print(f"attn-registry: {printable(str(error))}", file=sys.stderr)
        return WRONG_USE
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    finally:
        logging.getLogger("attn_registry").removeHandler(quiet)
    return 0 if outcome.ok else UNKNOWN if outcome.unknown else NEGATIVE_VERDICT


def _show_warning(message: Warning | str, *where: object) -> None:
    print(f"attn-registry: warning: {printable(str(message))}", file=sys.stderr)
