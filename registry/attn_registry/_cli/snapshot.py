"""Describe this machine, in a file that --platform reads anywhere."""

import argparse
import json
import sys
from pathlib import Path

from .._data.files import write_atomically
from .._machine.detect import detect_platforms
from .._machine.snapshot import snapshot_of
from .._select.config import deny_rules
from .._select.machine import with_imports_tried
from .._select.scope import registry_in_force
from .output import Outcome, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="(default: standard output)")


def run(arguments: argparse.Namespace) -> Outcome:
    catalog = registry_in_force(None)._catalog()
    platforms = with_imports_tried(catalog, detect_platforms(), deny_rules(catalog))
    content = snapshot_of([each.replace(backends=tuple(catalog.backends)) for each in platforms])
    text = json.dumps(content, indent=2)
    if arguments.output is None:
        return Outcome(content, lambda: print(text))
    write_atomically(arguments.output, f"{text}\n")
    done = printable(f"Wrote {arguments.output}. Pass it to --platform on any machine.")
    return Outcome(content, lambda: print(done, file=sys.stderr))
