"""The choices that only timing can decide, as backend options."""

from attn_registry import Option

from .tiles import ROLES, Tile

_ALLOWED = {"rows": (16, 32, 64, 128, 256), "keys": (16, 32, 64, 128, 256), "warps": (1, 2, 4, 8, 16)}


def _tile(value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or len(value) != 4 or any(type(each) is not int for each in value):
        raise ValueError("write it as [rows, keys, warps, stages], such as [128, 64, 8, 3]")
    for name, each in zip(Tile._fields, value, strict=True):
        if each not in (allowed := _ALLOWED.get(name, range(1, 11))):
            raise ValueError(f"its {name} must be one of {', '.join(map(str, allowed))}")
    return tuple(value)


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError("write true or false")
    return value


OPTIONS = (
    *(Option(role, _tile) for role in ROLES),
    Option("descriptors", _switch, default=True),
    Option("interleave_heads", _switch, default=True),
)
