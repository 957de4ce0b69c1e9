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

# For latent rows of more than 256 columns: a tile for a few heads, and one for many.
LATENT = {
    "ampere": [(16, 32, 4, 3), (32, 16, 8, 3)],
    "hopper": [(16, 32, 4, 3), (64, 64, 8, 2)],
    "blackwell": [(16, 32, 4, 3), (64, 16, 8, 3)],
    "geforce_blackwell": [(16, 32, 4, 3), (32, 16, 8, 3)],
    "instinct": [(16, 32, 4, 1), (32, 32, 4, 1)],
    "no_tensor_cores": [(8, 16, 8, 1), (8, 16, 8, 1)],
    "interpreter": [(16, 64, 4, 1), (64, 64, 4, 1)],
}


def padded(size: int) -> int:
    """tl.dot takes powers of two from 16."""
    return max(16, 1 << (size - 1).bit_length())


def tile_for(role: str, setup: Setup, static: Static) -> Tile:
    given = setup.options[role]
    return Tile(*given) if given else default_tile(role, setup, static)


def default_tile(role: str, setup: Setup, static: Static, pipelined: bool = True) -> Tile:
    """`pipelined`: with stages enough to load K and V ahead, even behind a page table or a list of keys."""
    wide = static.padded_v > 256 or (static.latent and static.padded_v + static.padded > 256)
    tile = _latent(role, setup) if wide else _listed(role, setup, max(static.padded, static.padded_v))
    if pipelined and tile.stages > 1 and (lookups := setup.spec.paged + static.selects):
        # Triton deals the stages out among a chain of loads. Halved, a short tile takes the same memory as before.
        tile = tile._replace(stages=(tile.stages - 1) * (lookups + 1) + 1)
        tile = tile.halved("keys") if role == "short_tile" and not wide else tile
    if wide or role == "short_tile" or _family(setup) == "interpreter":
        return tile
    # Each of these keeps more values alive for every score, so the tile gives up half of its scores.
    rules = static.has_left, static.has_chunk, static.has_spans, static.has_tree, static.dropout
    busy = any(rules) or not static.folded or static.e4m3_bytes or static.group.bit_count() > 1
    for _ in range(2 if static.mask else int(busy)):
        tile = tile.halved("rows" if role == "dkv_tile" else "keys")
    return tile


def _listed(role: str, setup: Setup, size: int) -> Tile:
    family = _family(setup)
    tile = Tile(*TABLE[family][max(64, size)][ROLES.index(role)])
    if role != "short_tile":
        return tile
    # A larger group still reads its keys once, up to where the result would no longer fit in registers.
    return tile._replace(rows=min(16 if family == "no_tensor_cores" else 32, padded(setup.spec.group_size)))


def _latent(role: str, setup: Setup) -> Tile:
    few, many = (Tile(*each) for each in LATENT[_family(setup)])
    return few if role == "short_tile" and setup.spec.group_size <= few.rows else many


def has_copy_engine(setup: Setup) -> bool:
    """Tensor descriptors drive it, from SM90 on. It cannot convert, and the interpreter imitates it."""
    spec, platform = setup.spec, setup.platform
    capable = platform.kind == "cpu" or (platform.sm or 0) >= 90
    return capable and spec.dtype != "float32" and spec.kv_dtype is None and not spec.latent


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
