"""A GPU as its driver describes it, and the vendors' shared rules for hiding and reordering GPUs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str
    uuid: str = ""
    sm: int | None = None
    arch: str | None = None
    memory_bytes: int | None = None
    shared_memory_bytes: int | None = None


def visible(gpus: Sequence[Gpu], setting: str | None) -> list[Gpu]:
    """Applies a *_VISIBLE_DEVICES value: the first invalid entry ends the list, and a repeat empties it."""
    if setting is None:
        return list(gpus)
    chosen: list[int] = []
    for entry in (entry.strip() for entry in setting.split(",")):
        if entry.startswith("GPU-"):
            matches = [index for index, gpu in enumerate(gpus) if gpu.uuid.lower().startswith(entry.lower())]
        else:
            number = re.match(r"\+?\d+", entry)
            matches = [int(number[0])] if number and int(number[0]) < len(gpus) else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return [gpus[index] for index in chosen]
