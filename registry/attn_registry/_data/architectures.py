"""The names that people give to GPU architectures."""

import re

from .platform import Platform
from .text import fold

_NVIDIA = {
    "volta": (70, 72),
    "turing": (75,),
    "ampere": (80, 86, 87),
    "ada": (89,),
    "hopper": (90,),
    "blackwell": (100, 101, 103, 110, 120, 121),
}
_AMD = {"cdna1": "gfx908", "cdna2": "gfx90a", "cdna3": "gfx942", "cdna4": "gfx950"}
_SM = re.compile(r"(?<![\w.])(?:sm_?)?(\d{1,3})(?:\.(\d))?[af]?(?![\w.])", re.IGNORECASE)


def with_plain_sms(text: str) -> str:
    """Each of 9, 9.0, 90.0, sm90 and sm_90a in the text becomes 90."""

    def plain(match: re.Match[str]) -> str:
        major, minor = int(match[1]), int(match[2] or 0)
        return str(major * 10 + minor) if major < 20 else match[0] if minor else str(major)

    return _SM.sub(plain, text)


def architecture_name(value: object) -> str:
    """'gfx942', 'sm90' or 'hopper'. ROCm's tools add a target's features after a colon."""
    name = fold(str(value).partition(":")[0])
    return f"sm{with_plain_sms(name)}" if _SM.fullmatch(name) else _AMD.get(name, name)


def architecture_names(platform: Platform) -> list[str]:
    """All that the platform answers to, the most exact first."""
    if platform.sm is None:
        return [architecture_name(platform.arch)] if platform.arch else []
    return [f"sm{platform.sm}", *(name for name, members in _NVIDIA.items() if platform.sm in members)]


def is_known_sm(sm: int) -> bool:
    return sm in (50, 52, 53, 60, 61, 62) or any(sm in members for members in _NVIDIA.values())


def kind_of(name: str) -> str | None:
    """The kind of platform that has this architecture, or None for an unknown name."""
    if name in _NVIDIA or re.fullmatch(r"sm\d+", name):
        return "cuda"
    return "rocm" if re.fullmatch(r"gfx[0-9a-f]{3,4}", name) else None
