"""Reading text files as people save them, and replacing files atomically."""

import contextlib
import glob
import json
import os
import stat
import time
from pathlib import Path

from .errors import AttentionError

MAX_FILE_BYTES = 1 << 20
_ABANDONED_SECONDS = 600


def identity(path: str | Path) -> tuple[int, ...]:
    """Changes whenever the file does. Empty if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_text(path: Path, what: str, limit: int = MAX_FILE_BYTES) -> str:
    """The file's text, from UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise AttentionError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit:
        raise AttentionError(
            f"The {what} {path} is over the limit of {limit >> 20} MiB. Check that it is the right file."
        )
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise AttentionError(
            f"The {what} {path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8."
        ) from error


def write_atomically(path: Path, text: str, locked: bool = False) -> None:
    """A reader sees the old file or the new one, never a part. The file keeps its mode, and its owners where allowed.

    With `locked`, the caller knows that no other process is writing it.
    """
    try:
        if path.exists() and not path.is_file():
            # Renaming over /dev/stdout or a pipe would replace it.
            path.write_text(text, encoding="utf-8")
            return
        target = path.resolve()
        _remove_drafts(target, 0 if locked else _ABANDONED_SECONDS)
        old = target.stat() if target.exists() else None
        draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
        try:
            draft.touch(0o600 if old else 0o666, exist_ok=False)
            with draft.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if old:
                _copy_access(old, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise AttentionError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def _copy_access(old: os.stat_result, draft: Path) -> None:
    # A member of the group may set the group, and only root the user.
    for owners in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(draft, *owners)
    draft.chmod(stat.S_IMODE(old.st_mode))


def _remove_drafts(target: Path, seconds: float) -> None:
    """Those that a killed writer left."""
    for draft in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.tmp"):
        with contextlib.suppress(OSError):
            if not seconds or time.time() - draft.stat().st_mtime > seconds:
                draft.unlink()
