"""Check and time every backend on this machine, and write one file to attach to a bug report."""

import argparse
import re
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._data.errors import AttentionError
from .._data.values import finite, whole
from .output import Outcome, print_table, printable
from .progress import shown_progress
from .workload import names

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, Path("attn-registry-report.json")
    add("-o", "--output", type=Path, default=default, metavar="FILE", help=f"(default: {default})")
    add("--budget", type=_seconds, default=480, metavar="TIME", help="seconds, or as in 20m or 1h (default: 8m)")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="go on with what the file lacks, for another budget")
    existing("--overwrite", action="store_true", help="replace the file")
    add("--backend", type=names, action="extend", metavar="NAMES", help="backends or variants (default: all)")
    add("--device", help="one that is here, as in cpu or cuda:1 (default: the first that each backend supports)")
    add("--jobs", type=int, metavar="N", help="the cases at a time (default: one for each core, as memory allows)")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="the limit for each case (default: 300)")


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|h|)(?:(?<=m)in)?", text.strip().lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"must be a time above 0, as in 90, 20m or 1h, not {text!r}")
    return float(found[1]) * _SECONDS[found[2]]


def run(arguments: argparse.Namespace) -> Outcome:
    started, path = time.monotonic(), arguments.output.expanduser()
    if path.exists() and not path.is_file():
        raise AttentionError(
            f"{path} is not a plain file, and a report is written many times. Name another, or --json."
        )
    if path.exists() and path.stat().st_size and not (arguments.resume or arguments.overwrite):
        raise AttentionError(f"{path} exists. Add --resume to go on with it, or --overwrite to start again.")
    if finite("--timeout", arguments.timeout) <= 0:
        raise AttentionError(f"--timeout must be above 0 seconds, not {arguments.timeout}.")
    jobs = None if arguments.jobs is None else whole("--jobs", arguments.jobs)

    from .._report.run import Reporter, Settings

    chosen = (arguments.backend, arguments.device, jobs)
    settings = Settings(path, arguments.budget, arguments.timeout, arguments.resume, *chosen)
    with shown_progress("done") as progress:
        content = Reporter(settings, started, progress).run()
    return Outcome(content, lambda: _show(content, path), content["ok"], content["verdict"] == "unknown")


def _show(content: dict[str, Any], path: Path) -> None:
    devices = content["snapshot"]["devices"]
    remarks = dict.fromkeys(remark for each in devices for remark in each["remarks"])
    print_table([*((each["name"], each["device_name"]) for each in devices), *(("Note", each) for each in remarks)])
    if rows := [_counts(each) for each in content["conformance"] if each["expected"]]:
        print()
        print_table(rows, ("Backend", "Device", "Verdict", "Passed", "Failed", "Skipped", "Left"))
    for problem in dict.fromkeys(each["problem"] for each in content["benchmarks"]):
        print(f"\n{problem}")
        print_table((f"  {each['name']}", speed(each)) for each in content["benchmarks"] if each["problem"] == problem)
    # Not wrapped, so that the code can be pasted.
    for text in _details(content):
        print(f"\n{printable(text)}")
    print()
    print_table([*_graph_rows(content), *_closing_rows(content, path)])


def _counts(entry: dict[str, Any]) -> list[str]:
    return [str(entry[key]) for key in ("name", "device", "verdict", "passed", "failed", "skipped", "left")]


def speed(measurement: dict[str, Any]) -> str:
    if measurement["status"] != "ok":
        return f"{measurement['status']}: {measurement['message']}"
    ratio, share = measurement["ratio"], measurement["share_of_bandwidth"]
    parts = [f"{measurement['rate']:.4g} {measurement['unit']}"]
    parts += [f"{ratio:.2f}x {measurement['beside']}"] if ratio and measurement["beside"] != measurement["name"] else []
    return "  ".join([*parts, *([f"{share:.0%} of the card's bandwidth"] if share else [])])


def _details(content: dict[str, Any]) -> Iterator[str]:
    yield from (f"The plugin {each['plugin']} was not loaded: {each['message']}" for each in content["plugin_errors"])
    for entry in (each for each in content["conformance"] if each["expected"]):
        yield from (f"{entry['name']}: {note}" for note in entry["notes"])
        for fault in entry["failures"]:
            like = f" [{fault['cases']} cases]" * (fault["cases"] > 1)
            program = textwrap.indent(fault["program"], "    ")
            yield f"{entry['name']}: {fault['message']}{like}\n\n{program}".rstrip()


def _graph_rows(content: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for graphs, syncs in zip(content["graphs"], content["host_syncs"], strict=True):
        text = f"{graphs['name']}: {graphs['passed']} passed, {graphs['failed']} failed"
        if not graphs["captured"]:
            yield "Graphs", f"{text}. Only the updates were checked: capture and host syncs need CUDA."
        else:
            found = "a host sync" if syncs["found"] else "no host sync" if syncs["checked"] else "syncs not checked"
            yield "Graphs", f"{text}, captured and replayed; {found}"


def _closing_rows(content: dict[str, Any], path: Path) -> Iterator[tuple[str, str]]:
    yield "Verdict", ": ".join(filter(None, [content["verdict"], "; ".join(content["reasons"])]))
    more = ". The time ran out: add --resume to go on" * (content["state"] == "out of time")
    yield "Wrote", f"{path}, after {content['seconds']:.0f} s{more}"
