"""Measure the candidates for a layer or a model on this machine, and keep the result for the selector."""

import argparse
from pathlib import Path

from .._data.errors import AttentionError
from .._data.selection import NoBackendError
from .._data.text import listed
from .._machine.detect import detect_platforms
from .._machine.resolve import device_platform
from .output import Outcome, printable
from .progress import shown_progress
from .workload import add_backend_options, add_workload_arguments, names, read_workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", "--platform", help="one that is here, as in cpu or cuda:1 (default: the first)")
    add_workload_arguments(parser)
    add = parser.add_argument_group("what to measure").add_argument
    add("--batch-sizes", type=_batch_sizes, metavar="N,N", help="(default: by form and device)")
    add("--lengths", type=_lengths, metavar="N,N", help="keys, with as many queries (one in decode); or QUERIES:KEYS")
    add("--backend", type=names, action="extend", metavar="NAMES", help="(default: all that could be chosen unasked)")
    add_backend_options(add)
    add("--search", action="store_true", help="first search the options that backends offer, such as tiles")
    add("--rounds", type=int, default=9, metavar="N", help="turns for each candidate (default: 9)")
    add(
        "--timeout", type=float, default=600, metavar="SECONDS", help="for one candidate's start or turn (default: 600)"
    )
    add = parser.add_argument_group("the results").add_argument
    add("--measurements", metavar="FILE", help="where to store them, or off (default: the user's cache folder)")
    add("--overwrite", action="store_true", help="replace that file if it is damaged, or from a newer release")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> Outcome:
    workload = read_workload(arguments, assume=False)
    if unmodelled := workload.model.unmodelled:
        raise AttentionError(
            f"The model has {listed(unmodelled, 'and')}, which attn-registry does not model. "
            "Describe each of its other layers with flags."
        )
    platform = detect_platforms()[0] if arguments.device is None else device_platform(arguments.device)

    from .._tuning.plot import new_figure
    from .._tuning.tune import tune

    if arguments.plot:
        new_figure(arguments.plot.expanduser())
    passed_on = (
        "batch_sizes",
        "lengths",
        "backend",
        "backend_options",
        "search",
        "rounds",
        "timeout",
        "measurements",
        "overwrite",
    )
    options = {name: getattr(arguments, name) for name in passed_on}
    specs = [layer.spec for layer in workload.layers_on(platform)]
    try:
        with shown_progress("runs") as progress:
            tuning = tune(specs, **options, device=platform.device, progress=progress)
    except NoBackendError as error:
        why = str(error)
        content = {"platform": platform.name, "ok": False, "path": None, "measurements": [], "error": why}
        return Outcome(content, lambda: print(printable(why)), ok=False)
    if arguments.plot:
        tuning.plot(arguments.plot)
    text = "\n".join([str(tuning), *(f"Note: {each}." for each in workload.caveats)])
    return Outcome(tuning.to_dict(), lambda: print(printable(text)), tuning.ok)


def _batch_sizes(text: str) -> list[int]:
    try:
        return [int(each) for each in names(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be whole numbers, as in 1,8, not {text!r}") from None


def _lengths(text: str) -> list[int | list[int]]:
    try:
        return [[*map(int, each.split(":"))] if ":" in each else int(each) for each in names(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be as in 512,2048 or 1:2048, not {text!r}") from None
