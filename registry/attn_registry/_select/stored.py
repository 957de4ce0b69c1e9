"""The file of measurements: where it is, reading it, and adding to it without losing anything."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import platformdirs

from .._data.errors import AttentionError, AttentionWarning
from .._data.files import identity, read_text, write_atomically
from .._data.measurements import Measurement, device_key, work_of
from .._data.options import NEEDS, SPEC_OPTIONS
from .._data.platform import Platform
from .._data.spec import FIRST_RELEASE, Spec
from .._data.text import describe_error, fold, shown

FORMAT = "attn-registry-measurements"
VERSION = 1
MAX_MIB = 16

#: A path, True for the user's cache folder, or False for none.
MeasurementsLike: TypeAlias = str | os.PathLike[str] | bool | None
#: By device and kind of work, oldest first.
Index: TypeAlias = dict[tuple[str, Spec], list[Measurement]]

_LOCK_SECONDS = 60
_SWITCHES = dict.fromkeys(("off", "false", "no", "none", "0"), False) | dict.fromkeys(("on", "true", "yes", "1"), True)


class Source(NamedTuple):
    """A file as it was when a layer was built."""

    path: Path
    identity: tuple[int, ...]
    #: Only a file that the user named is missed.
    named: bool


def parse_location(value: object, folder: Path | None = None) -> Path | bool | None:
    """A relative path starts at `folder`, or else at the working directory."""
    if value is None or isinstance(value, bool):
        return value
    if not isinstance(value, str | int | os.PathLike) or not (text := str(value).strip()) or "\0" in text:
        raise AttentionError(f"measurements must be a file's path, or 'off', not {shown(value)}.")
    if not isinstance(value, os.PathLike) and fold(text) in _SWITCHES:
        return _SWITCHES[fold(text)]
    return ((folder or Path()) / os.path.expanduser(text)).absolute()


def path_of(location: Path | bool) -> Path | None:
    if isinstance(location, Path):
        return location
    if not location:
        return None
    path = platformdirs.user_cache_path("attn-registry", appauthor=False) / "measurements.json"
    # The first release used this place on every system.
    first = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "attn-registry", path.name)
    return first if first != path and os.path.exists(first) else path


def source_of(location: Path | bool) -> Source | None:
    path = path_of(location)
    return None if path is None else Source(path, identity(path), named=location is not True)


def runs_for(source: Source | None, spec: Spec, platforms: Sequence[Platform]) -> list[Measurement]:
    """A named platform is no real machine, and one device's times say nothing about a mix of devices."""
    if source is None or any(each.source == "named" for each in platforms):
        return []
    device, *others = {device_key(each) for each in platforms}
    return [] if others else _load(source).get((device, work_of(spec)), [])


@lru_cache(maxsize=8)
def _load(source: Source) -> Index:
    """A file that cannot be used gives one warning, and no measurements."""
    index: Index = {}
    try:
        # Looked for again: an unpickled source remembers a file that this machine may lack.
        for _, each in _read(source.path) if source.named or identity(source.path) else ():
            index.setdefault((each.device, work_of(each.spec)), []).append(each)
    except AttentionError as error:
        warnings.warn(f"{error} Until then, backends keep their declared ranks.", AttentionWarning, stacklevel=2)
    return index


def add(path: Path, new: Sequence[Measurement], overwrite: bool = False) -> None:
    """Replaces the runs that the new ones repeat. With `overwrite`, also a file that cannot be read."""
    # Imported here, so that readers do not pay for it.
    from filelock import FileLock, Timeout

    target = path.resolve()
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise AttentionError(f"Cannot write {path}: it is read-only, or no file. Choose another path.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Everyone who may write the file must be able to open its lock.
        with FileLock(target.with_name(f".{target.name}.lock"), timeout=_LOCK_SECONDS, mode=0o666):
            try:
                old = _read(path) if target.exists() else []
            except AttentionError:
                if not overwrite:
                    raise
                old = []
            kept = [raw for raw, each in old if not any(_repeats(run, each) for run in new)]
            write_atomically(path, _text(path, [*kept, *map(_as_stored, new)]), locked=True)
    except Timeout:
        raise AttentionError(f"Another process has held {path} for {_LOCK_SECONDS} s. Stop it.") from None
    except OSError as error:
        raise AttentionError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def _repeats(new: Measurement, old: Measurement) -> bool:
    def candidates(run: Measurement) -> set[tuple[object, ...]]:
        return {(each.name, each.software, each.page_size) for each in run.timings}

    same = (new.device, new.sizes) == (old.device, old.sizes) and work_of(new.spec) == work_of(old.spec)
    # A candidate that failed early has no page size.
    return same and all(
        any(each[:2] == other[:2] and (each[2] == other[2] or None in (each[2], other[2])) for other in candidates(new))
        for each in candidates(old)
    )


def _as_stored(run: Measurement) -> dict[str, Any]:
    """The first release calls a whole file damaged for one field or need that it does not know.

    So such a run is written as one for a device that no machine has, with its real device and spec beside that.
    """
    entry = run.to_dict()
    spec = run.spec.replace(
        **{each.name: each.off for each in SPEC_OPTIONS if each.since > FIRST_RELEASE},
        needs=[need for need in run.spec.needs if NEEDS[need].since <= FIRST_RELEASE],
    )
    if spec == run.spec:
        return entry
    later = {key: entry[key] for key in ("device", "spec")}
    return entry | {"device": f"{run.device}; see 'later'", "spec": spec.to_dict(), "later": later}


def _from_stored(entry: Any) -> Measurement:
    """A run with a field from a release after this one stays in the file, and applies to nothing."""
    with contextlib.suppress(AttentionError, LookupError, TypeError):
        return Measurement.from_dict(entry | entry["later"])
    return Measurement.from_dict(entry)


def _text(path: Path, entries: Sequence[Any]) -> str:
    """A line for each run, so that the file diffs well."""
    lines = ",\n".join(map(json.dumps, entries))
    text = f'{{"format": "{FORMAT}", "version": {VERSION}, "measurements": [\n{lines}\n]}}\n'
    if len(text) > MAX_MIB << 20:
        raise AttentionError(f"The measurements file {path} would pass the limit of {MAX_MIB} MiB. Name another.")
    return text


def _read(path: Path) -> list[tuple[Any, Measurement]]:
    """Each run as it is written, and as it is understood."""
    remedy = "Name another file, or replace it with 'attn-registry tune --overwrite'."
    text = read_text(path, "measurements file", MAX_MIB << 20)
    if not text.strip():
        return []
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        where = f" (line {error.lineno}: {error.msg})" if isinstance(error, json.JSONDecodeError) else ""
        raise AttentionError(f"The measurements file {path} is not JSON{where}. {remedy}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise AttentionError(f'{path} is no measurements file: it lacks "format": "{FORMAT}". {remedy}')
    if str(content.get("version")) != str(VERSION):
        raise AttentionError(
            f"The measurements file {path} has format version {shown(content.get('version'))}, and this release "
            f"reads version {VERSION}. Upgrade attn-registry, or name another file."
        )
    runs: list[tuple[Any, Measurement]] = []
    try:
        runs.extend((each, _from_stored(each)) for each in content["measurements"])
    except (AttentionError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        cause = str(error) if isinstance(error, AttentionError) else describe_error(error)
        raise AttentionError(
            f"The measurements file {path} is damaged at run {len(runs) + 1} ({cause.rstrip('.'):.200}). {remedy}"
        ) from None
    return runs
