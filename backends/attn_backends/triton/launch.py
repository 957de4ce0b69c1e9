"""From a call to the kernels' arguments, and the launch itself."""

import logging
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from attn_registry import AttentionError, Setup
from attn_registry.toolkit import Call, aligned

from .kernels.problem import Problem, Static, View, opaque
from .tiles import Tile, padded, tile_for

log = logging.getLogger("attn_registry")

#: Positions are 32-bit, and a kernel adds a window's side to them.
MOST_ROWS = (1 << 29) - 1

_FAR = opaque(1 << 31)
_NOTHING = View(None, *[opaque(0)] * 3)


class Job(NamedTuple):
    problem: Problem
    #: The tile is still to be filled in.
    static: Static
    sequences: int
    #: For each KV head, the rows and the keys that the grid must cover: one sequence's if dense, else all.
    rows: int
    keys: int

    def programs(self, count: int, block: int) -> int:
        if self.static.form == "dense":
            return self.sequences * -(-count // block)
        return count // block + self.sequences


class Launcher:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        spec, platform = setup.spec, setup.platform
        left, right = spec.pattern.left, spec.pattern.right
        self._reach = opaque(min(left or 0, 2 * MOST_ROWS)), opaque(min(right or 0, 2 * MOST_ROWS))
        self._chunk = opaque(min(spec.pattern.chunk or 0, MOST_ROWS + 1))
        self._tiles: dict[tuple[Any, Static], tuple[Tile, Static]] = {}
        # Left to itself, ptxas gives small float32 tiles 64 registers and spills the rest.
        self._options = {"maxnreg": 255} if platform.sm and spec.dtype == "float32" else {}
        has_e4m3 = platform.sm >= 89 if platform.sm else platform.arch == "gfx950"
        self._static = Static(
            form=spec.form,
            heads=spec.num_heads,
            group=spec.group_size,
            size=spec.head_size,
            size_v=spec.head_size_v,
            padded=padded(spec.head_size),
            padded_v=padded(spec.head_size_v),
            page_size=0,
            q_alignment=math.gcd(spec.head_size, 8),
            kv_alignment=math.gcd(spec.head_size, spec.head_size_v, 8),
            k_step=1,
            v_step=1,
            table_step=1,
            far=False,
            has_left=left is not None,
            has_right=right is not None,
            has_chunk=spec.pattern.chunk is not None,
            has_softcap=spec.softcap is not None,
            mask="",
            folded=spec.softcap is None and spec.softmax_scale > 0,
            e4m3_bytes=spec.kv_dtype == "fp8_e4m3" and not has_e4m3,
            rows=0,
            keys=0,
        )

    def job(self, call: Call) -> Job:
        spec, static, batch = self._setup.spec, self._static, call.batch
        q, k, v = aligned(call.q, static.q_alignment), call.k, call.v
        if spec.paged:
            assert batch is not None
            table = batch.device.page_table
            table_step = table.stride(1) if table.shape[1] > 1 else 1
            static = static._replace(page_size=k.shape[1], table_step=table_step, **_cache_strides(k, v))
            k, v = (k.view(torch.uint8), v.view(torch.uint8)) if static.e4m3_bytes else (k, v)
        else:
            k, v = aligned(k, static.kv_alignment), aligned(v, static.kv_alignment)
        if call.mask is not None or call.alibi_slopes is not None:
            kind = "" if call.mask is None else "boolean" if call.mask.dtype == torch.bool else "additive"
            static = static._replace(
                mask=kind, folded=static.folded and kind == "boolean" and call.alibi_slopes is None
            )

        if batch is None or spec.form == "dense":
            sequences, q_len, kv_len = len(q), q.shape[1], k.shape[1]
            indices, rows, keys = None, q_len, kv_len
        else:
            sequences, q_len, kv_len = batch.size, batch.max_q_len, batch.max_kv_len
            indices, rows, keys = batch.device, len(q), len(k)
        if max(q_len * static.group, kv_len) > MOST_ROWS:
            raise AttentionError(
                f"A sequence has {q_len:,} queries in groups of {static.group} over {kv_len:,} keys, and triton takes "
                f"{MOST_ROWS:,} of each. Split it, and join the parts with merge_attention."
            )
        views = _view(q, static.q_alignment), _view(k, static.kv_alignment), _view(v, static.kv_alignment)
        if any(max(view[1 if spec.paged else 2 :]) >= _FAR for view in views):
            static = static._replace(far=True)
        problem = Problem(
            *views,
            mask=_NOTHING if call.mask is None else _mask_view(call.mask, kv_len),
            sinks=None if call.sinks is None else call.sinks.contiguous(),
            slopes=None if call.alibi_slopes is None else call.alibi_slopes.contiguous(),
            cu_seqlens_q=indices and indices.cu_seqlens_q,
            cu_seqlens_k=indices and indices.cu_seqlens_k,
            page_table=indices.page_table if indices and spec.paged else None,
            table_stride=opaque(indices.page_table.stride(0) if indices else 0),
            sequences=opaque(sequences),
            q_len=opaque(q_len),
            kv_len=opaque(kv_len),
            left=self._reach[0],
            right=self._reach[1],
            chunk=self._chunk,
            scale=spec.softmax_scale * call.k_scale,
            softcap=spec.softcap or 1.0,
            v_scale=call.v_scale,
        )
        return Job(problem, static, sequences, rows * static.group, keys)

    def run(self, kernel: Any, job: Job, grid: Any, *arguments: Any) -> None:
        """`grid` is a function of the `Static`. A tile that the card cannot hold gives way to a smaller one."""
        key = (kernel, job.static)
        while True:
            tile, static = self._tiles.get(key) or self._use(key, tile_for(kernel.__name__, self._setup, job.static))
            try:
                return self.launch(
                    kernel, grid(static), job.problem, *arguments, static, **tile.options, **self._options
                )
            except OutOfResources as error:
                if (smaller := tile.smaller()) is None:
                    raise
                log.info("triton's %s tile %s does not fit (%s); trying %s", kernel.__name__, tile, error, smaller)
                self._use(key, smaller)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options, enable_fp_fusion=True)

    def _use(self, key: tuple[Any, Static], tile: Tile) -> tuple[Tile, Static]:
        self._tiles[key] = found = tile, key[1]._replace(rows=tile.rows, keys=tile.keys)
        return found


def _view(tensor: Tensor, alignment: int) -> View:
    strides = tensor.stride()
    return View(tensor, *(opaque(strides[axis] // alignment) for axis in (0, -3, -2)))


def _cache_strides(k: Tensor, v: Tensor) -> dict[str, Any]:
    alignment = math.gcd(16 // k.element_size(), *k.stride()[:3], *v.stride()[:3])
    return {"kv_alignment": alignment, "k_step": k.stride(3), "v_step": v.stride(3)}


def _mask_view(mask: Tensor, kv_len: int) -> View:
    if mask.shape[3] != kv_len or (kv_len > 1 and mask.stride(3) != 1):
        once = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
        mask = once.expand(*once.shape[:3], kv_len).contiguous()
    batch, head, token = (opaque(mask.stride(axis) if mask.shape[axis] > 1 else 0) for axis in range(3))
    return View(mask.view(torch.uint8) if mask.dtype == torch.bool else mask, batch, token, head)
