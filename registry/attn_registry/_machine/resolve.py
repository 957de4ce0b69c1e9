"""From what a user passes as `platform` to platforms."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from .._data.errors import AttentionError
from .._data.platform import Platform
from .._data.text import did_you_mean, fold, listed, shown
from .detect import detect_platforms
from .named import NAMED_PLATFORMS, named_platform
from .snapshot import load_snapshot

if TYPE_CHECKING:
    import torch

PlatformLike: TypeAlias = "Platform | str | torch.device | os.PathLike[str] | Sequence[PlatformLike] | None"

_FIRST_NAMES = {"cpu", "t4", "a100", "a10", "l4", "l40s", "rtx4090", "h100", "h200", "b200", "b300", "rtx5090", "gb10"}
_FIRST_NAMES |= {"mi300x", "mi355x", "mps"}


def load_platform(platform: PlatformLike = None) -> Platform:
    """Get one platform.

    Args:
        platform: A name such as "h100", "sm90" or "NVIDIA A100-SXM4-40GB", a device such as "cuda:1", a snapshot's
            path, or a `Platform`. By default, this machine.

    Returns:
        The platform. A whole machine stands for its accelerator, or else for its CPU.

    Raises:
        AttentionError: It is unknown or cannot be read, or the machine has different accelerators.
    """
    found = resolve_platforms(platform)
    if len(found) > 1:
        raise AttentionError(
            f"The devices differ, so name one: {listed(each.name for each in found)}. For a snapshot, write "
            "its path, a colon and the device's number."
        )
    return found[0]


def resolve_platforms(platform: PlatformLike) -> tuple[Platform, ...]:
    """A whole machine gives one platform for each different accelerator, or else its CPU."""
    if platform is None:
        return _distinct(detect_platforms())
    if isinstance(platform, Platform):
        return (platform,)
    if isinstance(platform, str) and (named := named_platform(platform)) and not _is_snapshot(platform):
        return (named,)
    if isinstance(platform, str) and re.fullmatch(r"cuda(:\d+)?", fold(platform)):
        return (device_platform(fold(platform)),)
    if isinstance(platform, getattr(sys.modules.get("torch"), "device", ())):
        return (device_platform(str(platform)),)
    if isinstance(platform, str | os.PathLike):
        return _from_snapshot(os.fspath(platform))
    if isinstance(platform, list | tuple) and platform:
        return tuple(dict.fromkeys(each for item in platform for each in resolve_platforms(item)))
    raise AttentionError(
        f"platform must be a name, a snapshot's path, a Platform or a list of them, not {shown(platform)}."
    )


def device_platform(device: str) -> Platform:
    """The platform of one of this machine's torch devices."""
    return _pick(detect_platforms(), "cuda:0" if device == "cuda" else device.replace("mps:0", "mps"), "here")


def _is_snapshot(name: str) -> bool:
    """A snapshot keeps its meaning when its file's name becomes a platform's."""
    return re.sub(r"[ _]", "", fold(name)) not in _FIRST_NAMES and os.path.isfile(name)


def _from_snapshot(text: str) -> tuple[Platform, ...]:
    path, device = os.path.expanduser(text), None
    if not os.path.exists(path) and (match := re.fullmatch(r"(.+?):(?:cuda:)?(\d+|cpu|mps)", path)):
        path, device = match[1], f"cuda:{match[2]}" if match[2].isdigit() else match[2]
    if not os.path.exists(path):
        raise AttentionError(
            f"Unknown platform '{text}': no platform has that name, and no snapshot file has that path. "
            f"The names are: {', '.join(NAMED_PLATFORMS)}. For any other card, give its architecture, as in sm90 or "
            f"gfx1151.{did_you_mean(text, NAMED_PLATFORMS)}"
        )
    devices = load_snapshot(Path(path))
    chosen = _distinct(devices) if device is None else (_pick(devices, device, f"in {path}"),)
    return tuple(each.replace(name=f"{path}:{each.device}") for each in chosen)


def _pick(platforms: Sequence[Platform], device: str, where: str) -> Platform:
    for platform in platforms:
        if platform.device == device:
            return platform
    present = listed((platform.device for platform in platforms), "and")
    raise AttentionError(" ".join([f"There is no device '{device}' {where}, only {present}.", *platforms[0].remarks]))


def _distinct(platforms: Sequence[Platform]) -> tuple[Platform, ...]:
    first_of_kind: dict[tuple[str, str], Platform] = {}
    for platform in [each for each in platforms if each.kind != "cpu"] or platforms:
        first_of_kind.setdefault((platform.hardware, platform.device_name), platform)
    return tuple(first_of_kind.values())
