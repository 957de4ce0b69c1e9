"""What a report has found so far, and its file."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import __version__
from .._data.errors import AttentionError
from .._data.files import read_text, write_atomically
from .._machine.snapshot import REPORT_FORMAT
from .privacy import Scrubber

VERSION = 1
_LARGEST_FILE = 16 << 20
#: The outcomes of a benchmark that count against a backend.
FAULTS = ("wrong", "error", "crash", "timeout")


@dataclass
class Fault:
    """As the kit's `Failure`. It stands for each failed case of its kind that has all its traits."""

    kind: str
    message: str
    program: str = ""
    traits: list[str] = field(default_factory=list)
    cases: int = 1
    #: It cost the process.
    fatal: bool = False


@dataclass
class Conformance:
    """One backend's or variant's cases."""

    name: str
    backend: str
    device: str
    #: It should run here.
    expected: bool
    #: False where it is missing, broken or for other hardware.
    runs: bool
    notes: list[str] = field(default_factory=list)
    cases: int = 0
    passed: int = 0
    failed: int = 0
    #: Those that are like a case which keeps costing the process.
    skipped: int = 0
    #: Those that its own limits rule out, which are not among `cases`.
    declined: int = 0
    graphs_passed: int = 0
    graphs_failed: int = 0
    failures: list[Fault] = field(default_factory=list)
    #: The programs of the cases that were under way when the file was written.
    under_way: list[str] = field(default_factory=list)
    #: Those of the cases that had run for long when the time was up. They may compile, or hang.
    stalled: list[str] = field(default_factory=list)
    #: A key for each case that needs no running again, with spaces between.
    done: str = ""

    @property
    def left(self) -> int:
        return self.cases - len(self.done.split())

    @property
    def verdict(self) -> str:
        return "failed" if self.failures else "passed" if self.passed else "not run"


@dataclass
class Measurement:
    """One backend or peer on one problem."""

    problem: str
    device: str
    name: str
    peer: bool
    #: "ok", "skipped", or one of `FAULTS`.
    status: str
    message: str = ""
    seconds: float | None = None
    rate: float | None = None
    unit: str | None = None
    #: Its speed over that of the peer `beside`, which took turns with it.
    ratio: float | None = None
    beside: str | None = None
    share_of_bandwidth: float | None = None

    @property
    def faulty(self) -> bool:
        return not self.peer and self.status in FAULTS


@dataclass
class Record:
    #: "running" stays in the file after a kill. Else "finished", "out of time" or "interrupted".
    state: str = "running"
    #: Over all runs.
    seconds: float = 0
    #: Of the machine and the code, so that a resumed report never mixes two.
    fingerprint: str | None = None
    system: dict[str, Any] = field(default_factory=dict)
    snapshot: dict[str, Any] | None = None
    listing: list[dict[str, Any]] = field(default_factory=list)
    plugin_errors: list[dict[str, Any]] = field(default_factory=list)
    conformance: list[Conformance] = field(default_factory=list)
    benchmarks: list[Measurement] = field(default_factory=list)

    def judged(self) -> tuple[str, list[str]]:
        """'passed', 'failed' or 'unknown', and why if it is not the first."""
        reasons = [f"the plugin {each['plugin']} did not load" for each in self.plugin_errors]
        reasons += [f"{each.name} failed its conformance cases" for each in self.conformance if each.failures]
        reasons += [f"{each.name} failed a benchmark" for each in self.benchmarks if each.faulty]
        # A backend is there if any of its variants is.
        running = {each.backend for each in self.conformance if each.runs}
        idle = [each for each in self.conformance if each.expected and not each.passed and not each.failures]
        reasons += [f"{each.name} cannot run" for each in idle if not each.runs and each.backend not in running]
        if self.state == "finished":
            reasons += [f"{each.name} took no case" for each in idle if each.runs and not each.cases]
        if self.fingerprint and not running:
            reasons.append("no backend runs here")
        if reasons:
            return "failed", list(dict.fromkeys(reasons))
        reasons = [f"{each.name} has not finished a case" for each in idle if each.runs]
        reasons += [
            f"{each.name} was long at one case when the time ran out" for each in self.conformance if each.stalled
        ]
        if self.state in ("running", "interrupted") or not self.fingerprint:
            reasons.append("the run did not come to its end")
        return "unknown" if reasons else "passed", reasons

    def to_dict(self) -> dict[str, Any]:
        verdict, reasons = self.judged()
        head = {"format": REPORT_FORMAT, "version": VERSION, "attn_registry": __version__}
        head |= {"ok": verdict == "passed", "verdict": verdict, "reasons": reasons}
        content: dict[str, Any] = head | dataclasses.asdict(self)
        for entry, each in zip(content["conformance"], self.conformance, strict=True):
            entry |= {"left": each.left, "verdict": each.verdict}
        graphs = [each for each in self.conformance if each.graphs_passed or each.graphs_failed]
        return content | {"graphs": [*map(_graphs, graphs)], "host_syncs": [*map(_host_syncs, graphs)]}


def _graphs(entry: Conformance) -> dict[str, Any]:
    counts = {"passed": entry.graphs_passed, "failed": entry.graphs_failed}
    return {"name": entry.name, "captured": entry.device.startswith("cuda"), **counts}


def _host_syncs(entry: Conformance) -> dict[str, Any]:
    found = [each.message for each in entry.failures if each.kind == "sync"]
    checked = entry.device.startswith("cuda") and bool(entry.graphs_passed or found)
    return {"name": entry.name, "checked": checked, "found": found}


class ReportFile:
    def __init__(self, path: Path) -> None:
        self.path, self._scrubber = path, Scrubber()

    def write(self, content: dict[str, Any]) -> dict[str, Any]:
        """Returns what was written, which names nobody."""
        public: dict[str, Any] = self._scrubber.scrubbed(content)
        write_atomically(self.path, json.dumps(public, indent=1) + "\n")
        return public

    def read(self) -> Record:
        try:
            content = json.loads(read_text(self.path, "report", _LARGEST_FILE))
            if (content["format"], content["version"]) != (REPORT_FORMAT, VERSION):
                raise ValueError
            record: Record = _restored(Record, content)
            record.conformance = [_restored(Conformance, each) for each in content["conformance"]]
            for entry in record.conformance:
                entry.failures = [_restored(Fault, each) for each in entry.failures]
            record.benchmarks = [_restored(Measurement, each) for each in content["benchmarks"]]
        except AttentionError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError):
            raise AttentionError(
                f"{self.path} is not a report that this release can resume. Name another file, or add --overwrite."
            ) from None
        return record


def _restored(kind: Any, values: Any) -> Any:
    fields = dataclasses.fields(kind)
    if any(each.type in (int, str, bool) and type(values[each.name]) is not each.type for each in fields):
        raise TypeError
    return kind(**{each.name: values[each.name] for each in fields})
