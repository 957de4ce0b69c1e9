"""Launches: their grids, the compiled kernels that they keep, and tiles that give way where they do not fit."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from attn_registry import AttentionError, Setup

from .arguments import Layout, block_map, kinds
from .kernels import forward
from .kernels.problem import Inputs, Static, opaque
from .kernels.tasks import Schedule
from .sharing import Work
from .tiles import Tile, tile_for, uses_descriptors

log = logging.getLogger("attn_registry")

T = TypeVar("T")

#: HIP takes 2^32 threads along X, and CUDA 65,535 programs along Y. Rows of this many programs suit both.
GRID_WIDTH = 1 << 21
#: A program's number is 32-bit.
MOST_PROGRAMS = (1 << 31) - GRID_WIDTH


@dataclass(slots=True)
class Compiled:
    """Holds the compiled kernel, once Triton has given it, for all launches that Triton would compile alike."""

    kernel: Any = None


class Launch:
    """A kernel on one grid."""

    def __init__(self, kernel: Any, programs: int, options: dict[str, int], compiled: Compiled | None) -> None:
        if programs > MOST_PROGRAMS:
            raise AttentionError(
                f"This call needs {programs:,} programs, and triton launches {MOST_PROGRAMS:,}. Split the batch."
            )
        rows = max(1, -(-programs // GRID_WIDTH))
        self.grid = -(-programs // rows), rows, 1
        self._kernel, self._options, self._compiled = kernel, options, compiled
        self._direct: Callable[..., None] | None = None

    def __call__(self, *arguments: Any) -> None:
        """Only the first call goes through Triton's own look-up, which takes longer than all else on the host."""
        if self._direct is None:
            if not self.grid[0]:
                return
            if self._compiled is None or self._compiled.kernel is None:
                kernel = self.through_triton(arguments, only_compile=False)
                if self._compiled is not None:
                    self._compiled.kernel = kernel
                return
            self._direct = self._compiled.kernel[self.grid]
        self._direct(*arguments)

    def through_triton(self, arguments: tuple[Any, ...], only_compile: bool) -> Any:
        """The compiled kernel, or None in the interpreter."""
        return self._kernel.run(*arguments, grid=self.grid, warmup=only_compile, **self._options, enable_fp_fusion=True)


class Card:
    """What one layer's launches know about their device."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._tiles: dict[tuple[str, Static], Tile] = {}
        self._compiled: defaultdict[Hashable, Compiled] = defaultdict(Compiled)
        # Left to itself, ptxas gives small tiles without tensor cores too few registers, and spills the rest.
        spills = setup.spec.dtype == "float32" or (setup.platform.sm == 75 and setup.spec.head_size > 256)
        self._options = {"maxnreg": 255} if setup.platform.sm and spills else {}

    @cached_property
    def processors(self) -> int:
        return int(self._properties.multi_processor_count) if self._properties else 4

    @cached_property
    def l2_bytes(self) -> int:
        return int(self._properties.L2_cache_size) if self._properties else 1 << 16

    @cached_property
    def _properties(self) -> Any:
        platform = self.setup.platform
        return None if platform.kind == "cpu" else torch.cuda.get_device_properties(platform.device)

    def tile(self, role: str, static: Static) -> Tile:
        if (role, static) not in self._tiles:
            self._tiles[role, static] = tile_for(role, self.setup, static)
        return self._tiles[role, static]

    def with_fitting_tile(self, role: str, static: Static, run: Callable[[Tile], T]) -> T:
        """A tile that the card cannot hold gives way to a smaller one, for later calls too."""
        while True:
            tile = self.tile(role, static)
            try:
                return run(tile)
            except OutOfResources as error:
                if (smaller := tile.smaller()) is None:
                    raise
                log.info("triton's %s %s does not fit (%s); trying %s", role, tile, error, smaller)
                self._tiles[role, static] = smaller

    def launch(self, kernel: Any, programs: int, tile: Tile | None, variant: Hashable) -> Launch:
        """`variant` tells apart all arguments that Triton would compile another kernel for."""
        options = {} if tile is None else {"num_warps": tile.warps, "num_stages": tile.stages} | self._options
        # On ROCm, Triton also compiles for the size of each tensor's storage, so it must look at every call.
        compiled = None if self.setup.platform.kind == "rocm" else self._compiled[kernel.fn, tile, variant]
        return Launch(kernel, programs, options, compiled)

    def schedule(self, layout: Layout, work: Work, items: int, rereads: bool = True) -> Schedule:
        """`rereads`: several tiles read the same keys, so it matters how many lanes' keys the L2 cache holds."""
        spec, lanes = self.setup.spec, layout.lanes
        lane_bytes = max(1, layout.sizes.max_kv_len) * (spec.head_size + spec.head_size_v) * 2
        together = max(1, min(lanes, self.l2_bytes // 2 // lane_bytes)) if rereads else lanes
        numbers = work.tiles, work.splits, items, lanes, together if self.setup.options["interleave_heads"] else 1
        return Schedule(work.shares, *map(opaque, numbers))


class Forward:
    """The launches of a forward pass, for all calls of one layout."""

    def __init__(self, card: Card, layout: Layout, inputs: Inputs, tile: Tile, work: Work, short: bool) -> None:
        static, lanes = layout.static._replace(rows=tile.rows, keys=tile.keys), layout.lanes
        self._layout, self._static = layout, static
        wanted = not short and uses_descriptors(card.setup, static)
        k_map, v_map = (block_map(each, tile.keys) if wanted else None for each in (inputs.k, inputs.v))
        self._maps = (k_map, v_map) if k_map and v_map else None

        variant = static, kinds(*inputs, *layout.step, work.shares), self._maps is None
        self._attend = card.launch(forward.attend, work.tasks * lanes, tile, variant)
        self._tasks = card.schedule(layout, work, work.tasks, rereads=not short and work.splits == 1)

        self._scratch = work.parts * lanes * tile.rows * (static.size_v + 1)
        self._no_parts = inputs.q.new_empty(0, dtype=torch.float32)
        rows_at_once, tokens = max(1, tile.rows // 16), 1 if static.selects else max(1, layout.sizes.max_q_len)
        pieces = -(-min(tile.rows, tokens * static.group) // rows_at_once)
        self._merge = card.launch(forward.merge, work.split_tiles * lanes * pieces, None, variant)
        self._split_tiles = card.schedule(layout, work, work.split_tiles, rereads=False)
        self._merge_sizes = opaque(pieces), rows_at_once, static

    def __call__(self, inputs: Inputs, out: Tensor, lse: Tensor | None) -> None:
        problem = self._layout.problem(inputs)
        parts = self._no_parts.new_empty(self._scratch) if self._scratch else self._no_parts
        self._attend(problem, self._tasks, out, lse, parts, *self._descriptors(inputs), self._static)
        if self._scratch:
            self._merge(problem, self._split_tiles, out, lse, parts, *self._merge_sizes)

    def compile(self, inputs: Inputs, out: Tensor, lse: Tensor | None) -> None:
        problem, results = self._layout.problem(inputs), (out, lse, self._no_parts)
        self._attend.through_triton((problem, self._tasks, *results, *self._descriptors(inputs), self._static), True)
        self._merge.through_triton((problem, self._split_tiles, *results, *self._merge_sizes), True)

    def _descriptors(self, inputs: Inputs) -> tuple[Any, Any]:
        return (self._maps[0].of(inputs.k), self._maps[1].of(inputs.v)) if self._maps else (None, None)
