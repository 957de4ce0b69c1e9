"""Reading text files as people save them, and replacing files atomically."""

import json
import os
from pathlib import Path

from .errors import AttentionError

MAX_FILE_BYTES = 1 << 20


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


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    try:
        if path.exists() and not path.is_file():
            # Renaming over /dev/stdout or a pipe would replace it.
            path.write_text(text, encoding="utf-8")
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
        try:
            with draft.open("x", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise AttentionError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
