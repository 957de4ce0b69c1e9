"""How work is cut up for each card: tiles, warps, pipeline stages, and decode's splits."""

from typing import NamedTuple

from attn_registry import Platform, Setup, Spec
from attn_registry.toolkit import Batch

from .kernels.problem import Static


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    def smaller(self) -> "Tile | None":
        """The next one to try where this needs more shared memory than the card has."""
        if self.stages > 1:
            return self._replace(stages=self.stages - 1)
        if max(self.rows, self.keys) == 16:
            return None
        return self.halved("keys" if self.keys >= self.rows else "rows")

    def halved(self, side: str) -> "Tile":
        """Along `side`, or along the other once that is as short as tl.dot allows."""
        if (side == "keys" and self.keys > 16) or self.rows == 16:
            return self._replace(keys=max(16, self.keys // 2))
        return self._replace(rows=self.rows // 2)


KERNELS = ("attend", "decode", "query_gradients", "key_gradients")

# By family and head size, a tile for each of KERNELS. Each is the largest usual shape that fits its family's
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


def padded(size: int) -> int:
    """tl.dot takes powers of two from 16."""
    return max(16, 1 << (size - 1).bit_length())


def tile_for(kernel: str, setup: Setup, static: Static) -> Tile:
    family = _family(setup.platform, setup.spec.dtype)
    tile = Tile(*TABLE[family][max(64, static.padded, static.padded_v)][KERNELS.index(kernel)])
    if kernel == "decode":
        # A larger group still reads its keys once, up to where the result would no longer fit in registers.
        most = 16 if family == "no_tensor_cores" else 32
        return tile._replace(rows=min(most, padded(static.group)))
    # Each of these keeps more values alive for every score, so the tile gives up half of its scores.
    busy = not static.folded or static.has_left or static.has_chunk or static.e4m3_bytes or static.group.bit_count() > 1
    for _ in range(0 if family == "interpreter" else 2 if static.mask else int(busy)):
        tile = tile.halved("rows" if kernel == "key_gradients" else "keys")
    return tile


def _family(platform: Platform, dtype: str) -> str:
    if platform.kind == "cpu":
        return "interpreter"
    if dtype == "float32" or platform.sm == 75:
        return "no_tensor_cores"
    if platform.sm is None:
        return "instinct"
    return {8: "ampere", 9: "hopper", 12: "geforce_blackwell"}.get(platform.sm // 10, "blackwell")


class Splits(NamedTuple):
    #: The programs for each request and KV head.
    programs: int
    #: A request too short to give each of them this many keys leaves the rest idle.
    least_keys: int


# Below this, a program spends longer on starting and on its partial result than on reading keys.
_LEAST_KEYS = 128
_MOST_SPLITS = 128
# Several programs share a processor, and with several rounds of them an uneven last one costs little.
_PROGRAMS_FOR_EACH_PROCESSOR = 4


def splits_for(batch: Batch, spec: Spec, processors: int) -> Splits:
    """Enough programs to fill the card, each with about as many keys as the others."""
    longest = spec.pattern.most_keys(batch.max_kv_len)
    wanted = _PROGRAMS_FOR_EACH_PROCESSOR * processors
    if batch.fixed or not batch.has_host_lengths:
        # The lengths are not known, and one long request among short ones must not be left to a single program.
        filling = -(-wanted // (max(1, batch.size) * spec.num_kv_heads))
        count, least = max(filling, min(8, longest // 2048)), _LEAST_KEYS if filling > 1 else 2048
    else:
        total = sum(min(length, longest) for length in batch.kv_lens) * spec.num_kv_heads
        count, least = _MOST_SPLITS, max(_LEAST_KEYS, total // wanted)
    return Splits(max(1, min(count, _MOST_SPLITS, -(-longest // least))), least)
