"""The adapter: one compiled function for each kind of problem, with lengths left dynamic."""

import types
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from attn_registry import Pattern, Setup
from attn_registry.toolkit import Batch, Call, Kernel, Result, with_sinks

from .layout import BLOCK, Layout, lay_out


def _attend(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, numbers: Tensor, slopes: Tensor | None, capped: bool, lse: bool
) -> Result:
    """`numbers` holds the scale and the cap. As Python floats, each new value would compile again."""
    first, last, position, _ = layout
    scale, cap = numbers[0], numbers[1]

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= last[query])

    def rescore(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = cap * torch.tanh(score * scale / cap) if capped else score * scale
        return score if slopes is None else score - slopes[head] * (position[query] - key).abs()

    tables: Any = layout.tables
    blocks = BlockMask((q.shape[2], k.shape[2]), *tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=visible)  # type: ignore[misc]
    options: dict[str, Any] = {"scale": 1.0, "enable_gqa": q.shape[1] != k.shape[1]}
    if not lse:
        return flex_attention(q, k, v, rescore, blocks, **options), None
    out, extras = flex_attention(q, k, v, rescore, blocks, return_aux=AuxRequest(lse=True), **options)
    return out, extras.lse


@cache
def _compiled(*kind: object) -> Callable[..., Result]:
    """A copy of `_attend` for each kind, because the compiler allows one function only eight graphs."""
    copy = types.FunctionType(_attend.__code__.replace(co_name=f"attend_{_compiled.cache_info().currsize}"), globals())
    return torch.compile(copy, fullgraph=True)


@lru_cache(maxsize=16)
def _layout(q_lens: tuple[int, ...], kv_lens: tuple[int, ...], pattern: Pattern, device: torch.device) -> Layout:
    # Training may reuse a layout that was first made under inference_mode.
    with torch.inference_mode(False):
        layout = lay_out(q_lens, kv_lens, pattern, device)
    for spans in (layout.first, layout.last, layout.position):
        torch._dynamo.mark_static(spans)
    for table in layout.tables:
        torch._dynamo.maybe_mark_dynamic(table, list(range(2, table.ndim)))
    return layout


class Flex(Kernel):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._numbers: Tensor | None = None
        # A CPU takes a dense batch as one packed row, which shares varlen's graphs: each costs it seconds.
        self.packs = self.spec.form == "varlen" or self.device.type == "cpu"

    def plan(self, batch: Batch) -> Layout | None:
        if not sum(batch.q_lens) or not sum(batch.kv_lens):
            return None
        return _layout(batch.q_lens, batch.kv_lens, self.spec.pattern, self.device)

    def run(self, call: Call) -> Result:
        q, k, v, layout = call.q, call.k, call.v, call.state
        if self.spec.form == "dense":
            count = len(q) if self.packs else 1
            layout = _layout((q.shape[1],) * count, (k.shape[1],) * count, self.spec.pattern, self.device)
        if self.packs:
            q, k, v = (each.reshape(1, -1, *each.shape[-2:]) for each in (q, k, v))

        out, lse = self._launch(q, k, v, layout, call)
        out = out.transpose(1, 2).reshape(call.q.shape)
        if lse is None:
            return out, None
        lse = lse.transpose(1, 2).reshape(call.q.shape[:-1])
        return (out, lse) if call.sinks is None else with_sinks(out, lse, call.sinks)

    def _launch(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, call: Call) -> Result:
        spec = self.spec
        if self._numbers is None:
            with torch.inference_mode(False):
                self._numbers = torch.tensor([spec.softmax_scale, spec.softcap or 1.0], device=self.device).float()
        tracking = torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v))
        # New strides would compile again.
        tensors = [(each if tracking else each.detach()).contiguous().transpose(1, 2) for each in (q, k, v)]
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, [0, 2])
        slopes = None if call.alibi_slopes is None else call.alibi_slopes.detach().float().contiguous()
        flags = (spec.softcap is not None, call.return_lse or call.sinks is not None)
        kind = (q.dtype, q.device, q.shape[2:], k.shape[2], slopes is None, flags, tracking)
        with torch.set_grad_enabled(tracking), torch._dynamo.config.patch(recompile_limit=64):
            return _compiled(*kind)(*tensors, layout, self._numbers, slopes, *flags)
