"""Tiles, warps and pipeline stages for each card, and the others that `tune` may try. It needs no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from attn_registry import Setup

if TYPE_CHECKING:
    from .kernels.problem import Static


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int

    def smaller(self) -> Tile | None:
        """The next one to try where this needs more shared memory than the card has."""
        if self.stages > 1:
            return self._replace(stages=self.stages - 1)
        if max(self.rows, self.keys) == 16:
            return None
        return self.halved("keys" if self.keys >= self.rows else "rows")

    def halved(self, side: str) -> Tile:
        """Along `side`, or along the other once that is as short as tl.dot allows."""
        if (side == "keys" and self.keys > 16) or self.rows == 16:
            return self._replace(keys=max(16, self.keys // 2))
        return self._replace(rows=self.rows // 2)


#: The forward kernel has a tile for long queries, and one for decode and other short ones. These are options too.
ROLES = ("long_tile", "short_tile", "dq_tile", "dkv_tile")

# By family and head size, a tile for each of ROLES. Each is the largest usual shape that fits its family's
# shared memory and, up to head size 128, spills no register. None has been timed on a card.
TABLE = {
    "ampere": {
        64: [(128, 32, 4, 3), (16, 64, 4, 3), (128, 64, 8, 3), (32, 128, 8, 3)],
        128: [(128, 64, 8, 3), (16, 64, 4, 3), (128, 32, 8, 2), (16, 128, 8, 2)],
        256: [(64, 32, 8, 2), (16, 32, 4, 3), (64, 16, 8, 2), (32, 32, 8, 2)],
    },
    "hopper": {
        64: [(128, 128, 8, 3), (16, 64, 4, 3), (128, 64, 8, 3), (64, 128, 8, 3)],
        128: [(128, 128, 8, 3), (16, 64, 4, 3), (128, 64, 8, 3), (32, 128, 8, 3)],
        256: [(128, 32, 8, 3), (16, 32, 4, 3), (128, 32, 8, 2), (32, 32, 8, 2)],
    },
    "blackwell": {
        64: [(128, 128, 8, 3), (16, 64, 4, 3), (128, 64, 8, 3), (64, 128, 8, 3)],
        128: [(128, 64, 8, 3), (16, 64, 4, 3), (128, 64, 8, 2), (64, 128, 8, 2)],
        256: [(64, 32, 8, 2), (16, 32, 4, 3), (128, 32, 8, 2), (32, 64, 8, 2)],
    },
    "geforce_blackwell": {
        64: [(128, 32, 4, 3), (16, 64, 4, 3), (128, 64, 8, 3), (32, 128, 8, 3)],
        128: [(128, 32, 8, 3), (16, 64, 4, 3), (128, 32, 8, 2), (16, 128, 8, 2)],
        256: [(64, 32, 8, 2), (16, 32, 4, 3), (64, 16, 8, 2), (32, 32, 8, 2)],
    },
    "instinct": {
        64: [(128, 64, 4, 2), (16, 64, 4, 1), (128, 32, 4, 1), (32, 128, 4, 1)],
        128: [(128, 32, 4, 2), (16, 64, 4, 1), (128, 32, 4, 1), (32, 64, 4, 1)],
        256: [(64, 32, 4, 1), (16, 32, 4, 1), (64, 16, 4, 1), (16, 64, 4, 1)],
    },
    # float32 on every card, and float16 on SM75. Operands then lie in registers, so tiles are small.
    "no_tensor_cores": {
        64: [(32, 32, 8, 1), (16, 32, 8, 1), (32, 32, 8, 1), (16, 32, 8, 1)],
        128: [(16, 16, 8, 1), (16, 32, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)],
        256: [(16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)],
    },
    # Its time goes by the number of tiles, whatever their size.
    "interpreter": {
        size: [(128, 64, 4, 1), (16, 64, 4, 1), (128, 64, 4, 1), (64, 64, 4, 1)] for size in (64, 128, 256)
    },
}

# For latent rows whose V is wider than 256: a tile for a few heads, and one for many.
LATENT = {
    "ampere": [(16, 32, 4, 3), (32, 32, 8, 2)],
    "hopper": [(16, 32, 4, 3), (64, 64, 8, 2)],
    "blackwell": [(16, 32, 4, 3), (64, 32, 8, 2)],
    "geforce_blackwell": [(16, 32, 4, 3), (32, 32, 8, 2)],
    "instinct": [(16, 32, 4, 1), (32, 32, 4, 1)],
    "no_tensor_cores": [(16, 16, 8, 1), (16, 16, 8, 1)],
    "interpreter": [(16, 64, 4, 1), (64, 64, 4, 1)],
}


def padded(size: int) -> int:
    """tl.dot takes powers of two from 16."""
    return max(16, 1 << (size - 1).bit_length())


def tile_for(role: str, setup: Setup, static: Static) -> Tile:
    if given := setup.options[role]:
        return Tile(*given)
    if static.padded_v > 256:
        return _latent_tile(role, setup, static)
    family, tile = _family(setup), _listed(role, setup, max(static.padded, static.padded_v))
    if setup.spec.paged or static.selects:
        tile = _pipelined(tile, role, lookups=setup.spec.paged + static.selects)
    if role == "short_tile" or family == "interpreter":
        return tile
    # Each of these keeps more values alive for every score, so the tile gives up half of its scores.
    busy = not static.folded or static.has_left or static.has_chunk or static.e4m3_bytes or static.group.bit_count() > 1
    for _ in range(2 if static.mask else int(busy or static.dropout)):
        tile = tile.halved("rows" if role == "dkv_tile" else "keys")
    return tile


def _listed(role: str, setup: Setup, size: int) -> Tile:
    family = _family(setup)
    tile = Tile(*TABLE[family][max(64, size)][ROLES.index(role)])
    if role != "short_tile":
        return tile
    # A larger group still reads its keys once, up to where the result would no longer fit in registers.
    return tile._replace(rows=min(16 if family == "no_tensor_cores" else 32, padded(setup.spec.group_size)))


def _pipelined(tile: Tile, role: str, lookups: int) -> Tile:
    """Triton deals the stages out among a chain of loads, so a page table or a list of keys would take K's and V's."""
    if tile.stages == 1:
        return tile
    tile = tile._replace(stages=(tile.stages - 1) * (lookups + 1) + 1)
    return tile.halved("keys") if role == "short_tile" else tile


def _latent_tile(role: str, setup: Setup, static: Static) -> Tile:
    few, many = LATENT[_family(setup)]
    tile = Tile(*(few if role == "short_tile" and static.group <= few[0] else many))
    return tile._replace(stages=(tile.stages - 1) * (2 + static.selects) + 1)


def has_copy_engine(setup: Setup) -> bool:
    """Tensor descriptors drive it, from SM90 on. It cannot convert, and the interpreter imitates it."""
    spec, platform = setup.spec, setup.platform
    capable = platform.kind == "cpu" or (platform.sm or 0) >= 90
    return capable and spec.dtype != "float32" and spec.kv_dtype is None and not getattr(spec, "latent", False)


def uses_descriptors(setup: Setup, static: Static) -> bool:
    """A block must lie within one page."""
    return bool(setup.options["descriptors"]) and has_copy_engine(setup) and static.page_size % static.keys == 0


def _family(setup: Setup) -> str:
    platform = setup.platform
    if platform.kind == "cpu":
        return "interpreter"
    if setup.spec.dtype == "float32" or platform.sm == 75:
        return "no_tensor_cores"
    if platform.sm is None:
        return "instinct"
    return {8: "ampere", 9: "hopper", 12: "geforce_blackwell"}.get(platform.sm // 10, "blackwell")
