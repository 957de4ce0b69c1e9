"""Describe this machine, in a file that --platform reads anywhere."""

import argparse
import sys
from pathlib import Path

from .._data.files import write_atomically
from .._machine.detect import detect_platforms
from .._machine.snapshot import dump_snapshot
from .._select.machine import with_imports_tried
from .._select.scope import registry_in_force
from .output import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="(default: standard output)")


def run(arguments: argparse.Namespace) -> int:
    catalog = registry_in_force(None)._catalog()
    platforms = with_imports_tried(catalog, detect_platforms())
    text = dump_snapshot([each.replace(backends=tuple(catalog.backends)) for each in platforms])
    if arguments.output is not None:
        write_atomically(arguments.output, text)
        print(printable(f"Wrote {arguments.output}. Pass it to --platform on any machine."), file=sys.stderr)
    if arguments.output is None or arguments.json:
        print(text, end="")
    return 0
