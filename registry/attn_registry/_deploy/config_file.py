"""The file of flags that `--config` names. The command line wins over it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from .._data.errors import AttentionError
from .command import Command
from .engine import Server, key_of
from .report import Findings
from .user_flags import Entry, Reader, UserFlags, respelt


def merge_config_file(user_flags: UserFlags, server: Server, command: Command, findings: Findings) -> None:
    if not (name := user_flags.values.pop("config", None)):
        return
    for at, entry in enumerate(user_flags.entries):
        if entry.key == "config" and len(entry.words) == 1:
            respelt(findings, "--config", "--config=FILE, which it ignores", "two words")
            user_flags.entries[at] = Entry(("--config", entry.words[0].partition("=")[2]), "config")
    path = Path(os.path.expanduser(command.outside(name)))
    if command.inherits is not None and not os.path.isfile(path):
        hint = "Name a copy on this machine"
        findings.unknown("config", "--config", f"The config file {name} is inside the container", hint)
        return
    below = _read(path, server, findings)
    typed = {_name(entry) for entry in user_flags.entries}
    user_flags.file_entries = [entry for entry in below.entries if _name(entry) not in typed]
    user_flags.file_unusable = below.file_unusable
    user_flags.values = {k: v for k, v in below.values.items() if k not in user_flags.unreadable} | user_flags.values
    user_flags.unreadable |= below.unreadable - user_flags.values.keys()
    user_flags.not_checked[:0] = below.not_checked
    for key, parts in below.parts.items():
        user_flags.parts[key] = parts | user_flags.parts.get(key, {})


def _name(entry: Entry) -> str:
    return entry.key or key_of("".join(entry.words[:1]).partition("=")[0])


def _read(path: Path, server: Server, findings: Findings) -> UserFlags:
    # Imported here, so that a check without a file does not pay for YAML.
    from .._data.documents import read_document

    reader = Reader(server, findings, {}, f"In {path}: ")
    try:
        content = read_document(path, "config file")
        if not isinstance(content, Mapping | None):
            raise AttentionError(f"The config file {path} must map flags to values, as in 'port: 8000'.")
    except (AttentionError, ValueError) as error:
        # The parser's own words may quote the file, secrets included.
        findings.error("config", "--config", re.sub(r"""(?<=[ (])(['"]).{2,}\1""", "...", str(error)))
        return reader.user_flags
    if content is None:
        findings.warn("empty", "--config", f"The config file {path} holds no flags", "If that is meant, leave it out")
    reader.read_mapping(content := content or {})
    if reader.user_flags.values.pop("config", None):
        findings.error("config", "--config", f"The config file {path} names another", "Merge the two")
    plain = r"[a-z0-9][a-z0-9._-]*" if server.underscores else r"[a-z0-9][a-z0-9.-]*"
    odd = any(not re.fullmatch(plain, str(key)) or value is None for key, value in content.items())
    misspelt = any(
        each.code == "spelling" and key_of(each.flag) in map(key_of, map(str, content)) for each in findings.warnings
    )
    if odd or misspelt or path.suffix not in (".yaml", ".yml"):
        message = "The server reads only .yaml files, in its own spelling of the flags and without a null"
        findings.warn("spelling", "--config", f"{message}, so launch_args has the file's flags instead")
        reader.user_flags.file_unusable = True
    return reader.user_flags
