"""The flags as typed, with the changes that they need."""

from collections.abc import Mapping

from .engine import Server
from .masking import masked_words
from .report import Findings
from .user_flags import Entry, UserFlags, spelt


def launch_args(server: Server, user_flags: UserFlags, edits: Mapping[str, object], findings: Findings) -> list[str]:
    """An edit of None drops its flag."""
    entries = user_flags.entries
    in_file = {entry.key for entry in user_flags.file_entries}
    # The command line can override a file's flag, but not drop it.
    if user_flags.file_unusable or any(key in in_file and value is None for key, value in edits.items()):
        hidden = [Entry(tuple(masked_words(entry.words)), entry.key) for entry in user_flags.file_entries]
        if hidden != user_flags.file_entries:
            findings.warn("masked", "--config", "The file's secrets are masked in launch_args", "Fill them in")
        entries = [new for entry in entries for new in (hidden if entry.key == "config" else [entry])]
    edited = {flag.key: spelt(flag, edits[flag.key]) for flag in server.flags if flag.key in edits}
    words: list[str] = []
    for entry in entries:
        words += edited.pop(str(entry.key), ()) if entry.key in edits else entry.words
    return words + [word for added in edited.values() for word in added]
