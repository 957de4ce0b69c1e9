"""The file that describes one machine to another."""

import json
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any

from .._data.errors import AttentionError
from .._data.files import read_text
from .._data.platform import Platform
from .._data.text import shown

FORMAT = "attn-registry-snapshot"
VERSION = 1
#: A report holds a snapshot, and serves as one.
REPORT_FORMAT = "attn-registry-report"

_REMEDY = "Write it again with 'attn-registry snapshot' on the machine that it describes."


def snapshot_of(platforms: Sequence[Platform]) -> dict[str, Any]:
    devices = [{key: value for key, value in each.to_dict().items() if key != "source"} for each in platforms]
    return {"format": FORMAT, "version": VERSION, "devices": devices}


def load_snapshot(path: Path) -> tuple[Platform, ...]:
    """Every device in the file."""
    try:
        data = json.loads(text := read_text(path, "snapshot"))
    except json.JSONDecodeError as error:
        cause = f"is not JSON (line {error.lineno}: {error.msg.removesuffix(' at')})" if text.strip() else "is empty"
        raise AttentionError(f"The snapshot {path} {cause}. {_REMEDY}") from None
    except AttentionError:
        raise
    except (RecursionError, ValueError):
        data = None
    if isinstance(data, dict) and data.get("format") == REPORT_FORMAT:
        data = data.get("snapshot")
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise AttentionError(f'{path} is not a snapshot: it lacks "format": "{FORMAT}". {_REMEDY}')
    if str(data.get("version")) != str(VERSION):
        raise AttentionError(
            f"The snapshot {path} has format version {shown(data.get('version'))}, and this release reads "
            f"version {VERSION}. Upgrade attn-registry to read a newer file."
        )
    devices = data.get("devices")
    try:
        if not devices or not isinstance(devices, list):
            raise AttentionError("it lists no devices.")
        return tuple(_platform(device) for device in devices)
    except AttentionError as error:
        raise AttentionError(f"The snapshot {path} is damaged: {error} {_REMEDY}") from None


def _platform(device: object) -> Platform:
    if not isinstance(device, dict) or not {"name", "kind"} <= device.keys():
        raise AttentionError('each device must be an object with a "name" and a "kind".')
    types = typing.get_type_hints(Platform)
    # Unknown keys are skipped, so that a later release can add some without a new format version.
    values = {key: value for key, value in device.items() if key in types}
    for key, value in values.items():
        if not _has_type(value, types[key]):
            raise AttentionError(f'"{key}" cannot be {json.dumps(value)[:60]}.')
    values["source"] = "snapshot"
    return Platform(**values)


def _has_type(value: object, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is UnionType:
        return any(_has_type(value, option) for option in arguments)
    if origin is Mapping:
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    if origin is tuple:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    return type(value) is annotation
