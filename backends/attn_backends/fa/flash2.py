"""What every build of FlashAttention-2 needs around its varlen call."""

import dataclasses
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_registry.toolkit import Batch, Call, EmptyRowFilter, Result

from .flash import Flash, sequences_of


class Flash2(Flash):
    """For a tile of rows without keys, its paged kernel writes the LSE as if all sequences were of the largest length.

    That lands on other rows, or past the buffer, so no such row may reach it.
    """

    reads_padding = False

    @abstractmethod
    def varlen(self, call: Call, q: Tensor, k: Tensor, v: Tensor, kv_lens: Tensor | None, **options: Any) -> Result:
        """This build's varlen call. With a cache it gets `kv_lens`, and `block_table` among the options."""

    def plan(self, batch: Batch) -> EmptyRowFilter | None:
        return EmptyRowFilter(self.spec, batch) if self.spec.form == "prefill" else None

    def update(self, state: EmptyRowFilter | None, batch: Batch) -> None:
        if state is not None:
            state.update(batch)

    def run(self, call: Call) -> Result:
        filtered: EmptyRowFilter | None = call.state
        if filtered is None:
            return super().run(call)
        return filtered.restored(
            *super().run(dataclasses.replace(call, q=filtered.queries(call.q), batch=filtered.batch))
        )

    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Result:
        assert call.batch is not None
        options |= sequences_of(call) | slopes_of(call)
        indices, decode = call.batch.device, self.spec.form == "decode"
        if call.return_lse or not decode:
            # At 1 it takes every sequence to have exactly one query, and gives the LSE of grouped heads reordered.
            options["max_seqlen_q"] = max(2, options["max_seqlen_q"])
        if not self.spec.paged:
            return self.varlen(call, q, k, v, None, **options)
        options["block_table"] = indices.page_table
        if not (decode and call.return_lse):
            return self.varlen(call, q, k, v, indices.kv_lens, **options)

        # An empty request attends to one slot of page 0, and is overwritten afterwards.
        empty, kv_lens = indices.kv_lens == 0, indices.kv_lens.clamp(min=1)
        options["cu_seqlens_k"] = pad(kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
        out, lse = self.varlen(call, q, k, v, kv_lens, **options)
        return out.masked_fill_(empty[:, None, None], 0), None if lse is None else lse.masked_fill_(empty, -torch.inf)


def slopes_of(call: Call) -> dict[str, Tensor]:
    return {} if call.alibi_slopes is None else {"alibi_slopes": call.alibi_slopes.float().contiguous()}
