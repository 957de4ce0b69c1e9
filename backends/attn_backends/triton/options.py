"""The choices that only timing can decide, as backend options."""

from collections.abc import Iterator
from functools import partial

from attn_registry import Option, Setup

from .tiles import ROLES, Tile, default_tile, has_copy_engine

_ALLOWED = {"rows": (8, 16, 32, 64, 128, 256), "keys": (16, 32, 64, 128, 256), "warps": (1, 2, 4, 8, 16)}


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


def _tiles(role: str, setup: Setup) -> Iterator[Tile]:
    """The default's neighbours, and the tile that looks up a page and loads it in one stage."""
    # Only `tune` asks, and a declaration must not import Triton.
    from .arguments import static_of

    spec = setup.spec
    if (role == "long_tile" and spec.form == "decode") or (role in ROLES[2:] and "grad" not in spec.needs):
        return
    static = static_of(setup)._replace(mask="boolean" * ("mask" in spec.needs), selects="selected_keys" in spec.needs)
    tile = default_tile(role, setup, static)
    stage = 1 + spec.paged + static.selects
    others = [
        default_tile(role, setup, static, pipelined=False),
        tile.halved("keys"),
        tile._replace(keys=tile.keys * 2),
        tile._replace(rows=tile.rows // 2, warps=max(4, tile.warps // 2)) if tile.rows > 16 else tile,
        tile._replace(rows=tile.rows // 2) if tile.rows > 16 else tile,
        tile._replace(rows=tile.rows * 2, warps=8) if tile.rows < 128 else tile,
        tile._replace(warps=12 - tile.warps),
        tile._replace(stages=max(1, tile.stages - stage)),
        tile._replace(stages=tile.stages + stage),
    ]
    yield from (each for each in others if each != tile)


def _off(setup: Setup) -> list[bool]:
    return [False]


def _without_descriptors(setup: Setup) -> list[bool]:
    return [False] if has_copy_engine(setup) and setup.spec.form != "decode" else []


OPTIONS = (
    Option("descriptors", _switch, default=True, candidates=_without_descriptors),
    *(Option(role, _tile, candidates=partial(_tiles, role)) for role in ROLES),
    Option("interleave_heads", _switch, default=True, candidates=_off),
)
