"""Takes what identifies a person or a machine out of a report."""

import contextlib
import getpass
import os
import platform
import re
from typing import Any

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|CREDENTIAL|AUTH|KEY|COOKIE|DSN", re.IGNORECASE)
_SHORTEST_SECRET = 6
_URL = re.compile(r"\b[a-z][a-z0-9+]{1,20}://[^\s'\"<>]+", re.IGNORECASE)
_TOKEN = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|AKIA|Bearer )[\w.=-]{16,}")
# A version may have four parts too, so an address needs a port or a private prefix.
_ADDRESS = re.compile(r"\b(?:\d{1,3}(?:\.\d{1,3}){3}:\d+|(?:10\.\d{1,3}|172\.\d\d|192\.168)(?:\.\d{1,3}){2})\b")
_FOLDERS = re.compile(r"(?:(?<![\w.>/])(?:[A-Za-z]:\\|/)|(?<=<home>)[/\\])(?:[^\s/\\'\":,()]+[/\\])+")
_IN_A_PACKAGE = re.compile(r"(?:site|dist)-packages[/\\](.*)")

# The report's own words and the names of backends and devices. A host may well be called after one.
_OURS = {"format", "state", "verdict", "status", "kind", "source", "code", "unit", "traits", "done", "fingerprint"}
_OURS |= {"name", "backend", "backends", "beside", "device", "device_name", "platform", "problem"}
_PROGRAMS = {"program", "under_way", "stalled"}
_VERSIONS = {"packages", "torch", "cudnn"}


class Scrubber:
    def __init__(self) -> None:
        values = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
        self._secrets = sorted((each for each in values if len(each) >= _SHORTEST_SECRET), key=len, reverse=True)
        # It may have spaces, which end any other path.
        self._home = re.compile((re.escape(os.path.expanduser("~").rstrip("/\\")) or "(?!)") + r"(?![\w-])")
        names = {platform.node(), *map(os.environ.get, ("HOSTNAME", "USER", "LOGNAME", "USERNAME", "SUDO_USER"))}
        # A container's user may have no name.
        with contextlib.suppress(KeyError, OSError):
            names.add(getpass.getuser())
        words = {word for name in names if name for word in (name, name.partition(".")[0])}
        either = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
        self._names = re.compile(rf"(?<![a-z0-9])(?:{either})(?:\.[a-z][\w-]*)*(?![a-z0-9])", re.IGNORECASE)

    def scrubbed(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self.scrubbed(each, key if key in _VERSIONS else name) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.scrubbed(each, key) for each in value]
        if not isinstance(value, str) or key in _OURS:
            return value
        for secret in self._secrets:
            value = value.replace(secret, "<secret>")
        value = _TOKEN.sub("<secret>", _URL.sub("<url>", value))
        value = value if key in _VERSIONS else _ADDRESS.sub("<address>", value)
        value = _FOLDERS.sub(_shortened, self._home.sub("<home>", value))
        # A program is ours but for the backend's options, and has to run as it stands.
        return value if key in _PROGRAMS else self._names.sub("<name>", value)


def _shortened(folders: re.Match[str]) -> str:
    inside = _IN_A_PACKAGE.search(folders[0])
    return f".../{inside[1] if inside else ''}"
