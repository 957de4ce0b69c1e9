"""Plans whose buffers keep their addresses, so that a CUDA graph can be replayed on new lengths."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._data.errors import AttentionError
from .._data.spec import whole
from .._data.text import listed
from ..toolkit import Indices
from .binder import Binder
from .binding import Binding, Route
from .plan import Plan, capturing, exportable
from .sequences import Ints, Sequences, Table, check_page_ids, reached_pages, read_sequences
from .step import Step, extent_of, lay_out


@dataclass(frozen=True)
class Bounds:
    batch_size: int
    max_kv_len: int
    max_tokens: int


class GraphPlan(Plan):
    """A plan with fixed buffers. `Attention.graph_plan` makes it, with every request empty.

    Calls always pass `max_tokens` rows of q (`batch_size` in decode). The rows past a smaller batch are
    padding, and their output is 0.
    """

    def __init__(
        self, binder: Binder, bounds: Bounds, metadata: Mapping[str, Any] | None, num_pages: int | None
    ) -> None:
        self._bounds = bounds
        self._pad_q_len = int(binder.spec.form == "decode")
        table = torch.empty((0, 0), dtype=torch.int64, device="cpu") if binder.spec.paged else None
        super().__init__(binder, Sequences(table=table).padded(bounds.batch_size, self._pad_q_len), metadata, num_pages)
        # Its lengths change, so a compiled backward pass cannot rebuild it from the token.
        self._token[1] = True

    @property
    def indices(self) -> Indices:
        """The fixed index tensors on the device, which the runner's own captured code may read."""
        for step in self._steps.values():
            return step.batch.device
        raise AttentionError(
            "The buffers do not exist until the layer's device and page size are known. "
            "Give the layer a device and the spec a page_size, or call the layer once."
        )

    def update(
        self,
        *,
        page_table: Table | None = None,
        kv_lens: Ints | None = None,
        cu_seqlens_q: Ints | None = None,
        cu_seqlens_k: Ints | None = None,
        num_pages: int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the next step into the buffers. If it is refused, they keep the last one."""
        sequences = read_sequences(
            self._binder.spec,
            page_table=page_table,
            kv_lens=kv_lens,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
        )
        self._check_bounds(sequences)
        sequences = sequences.padded(self._bounds.batch_size, self._pad_q_len)
        new_metadata = self._metadata if metadata is None else metadata
        # A replay runs no Python, so this is the last chance to check against the caches seen so far.
        stated = None if num_pages is None else whole("num_pages", num_pages, least=0)
        sizes = [stated, self._num_pages, *(cache_pages for _, _, cache_pages in self._routes)]
        pages = min((size for size in sizes if size is not None), default=None)
        if not self._steps:
            check_page_ids(reached_pages(self._binder.spec, sequences, self._binder.spec.page_size), pages)
        fresh = [self._next(step, sequences, new_metadata, pages) for step in self._steps.values()]

        self._sequences, self._metadata = sequences, new_metadata
        for step, following in zip(self._steps.values(), fresh, strict=True):
            _overwrite(step, following)

    def _next(self, step: Step, sequences: Sequences, metadata: object, num_pages: int | None) -> Step:
        if capturing(step.route.device):
            raise AttentionError("update() cannot be captured in a CUDA graph. Call it before each replay.")
        if limits := step.route.exceeded(extent_of(sequences, step.batch.page_size, num_pages)):
            raise AttentionError(
                f"{step.route.name} {listed(limits, 'and')}, and a graph plan cannot change its backend. "
                "Run this step with an ordinary plan."
            )
        return self._lay_out(step.chosen, step.route, sequences, metadata, step.batch.page_size, num_pages)

    def _check_bounds(self, sequences: Sequences) -> None:
        found = Bounds(len(sequences.kv_lens), max(sequences.kv_lens, default=0), sum(sequences.q_lens))
        for name, bound in vars(self._bounds).items():
            if getattr(found, name) > bound:
                raise AttentionError(
                    f"This step needs {name}={getattr(found, name)}, but the graph plan was made with {bound}. "
                    "Use a larger graph plan, or an ordinary plan."
                )

    def _check_rows(self, q: Tensor, k: Tensor) -> None:
        if len(q) != self._bounds.max_tokens:
            raise AttentionError(
                f"q has {len(q)} rows, but this graph plan always takes {self._bounds.max_tokens}. "
                "Pad q; the padding's output is 0."
            )
        if not self._binder.spec.paged and len(k) < sum(self._sequences.kv_lens):
            raise AttentionError(f"k has {len(k)} rows, but cu_seqlens_k ends at {sum(self._sequences.kv_lens)}.")

    def _check_capture(self, step: Step | None) -> None:
        if step is None:
            raise AttentionError("The graph plan has no buffers yet. Call the layer with it once before capture.")
        step.route.require("cuda_graph", "A CUDA graph is being captured")

    def _route(self, binding: Binding, page_size: int | None, num_pages: int | None) -> Route:
        size, longest, tokens = dataclasses.astuple(self._bounds)
        fullest = Sequences((max(1, tokens // size),) * size, (longest,) * size)
        route = binding.route(extent_of(fullest, page_size, num_pages))
        if binding.device.type == "cuda":
            route.require("cuda_graph", "A graph plan is for CUDA graphs")
        return route

    def _prepare(self, binding: Binding, route: Route, page_size: int | None, num_pages: int | None) -> Step:
        # Buffers made under inference_mode could not be updated outside it.
        with torch.inference_mode(False), torch.no_grad():
            step = self._lay_out(binding.routes[0], route, self._sequences, self._metadata, page_size, num_pages)
            step.state = route.plan(step.batch)
        return step

    def _lay_out(
        self,
        chosen: Route,
        route: Route,
        sequences: Sequences,
        metadata: object,
        page_size: int | None,
        num_pages: int | None,
    ) -> Step:
        bounds = self._bounds
        width = -(-bounds.max_kv_len // page_size) if page_size else 0
        step = lay_out(chosen, route, sequences, metadata, page_size, num_pages, width)
        # Where nothing can be captured, any backend can follow a graph plan by planning each step anew.
        if not route.lacks("cuda_graph"):
            max_q_len = self._pad_q_len or bounds.max_tokens
            step.batch = dataclasses.replace(step.batch, fixed=True, max_q_len=max_q_len, max_kv_len=bounds.max_kv_len)
        return step


exportable(GraphPlan)


def _overwrite(step: Step, fresh: Step) -> None:
    step.storage.copy_(fresh.storage)
    step.batch = dataclasses.replace(fresh.batch, device=step.batch.device)
    step.pages, step.highest_page = fresh.pages, fresh.highest_page
    if step.batch.fixed:
        with step.route.on_device():
            step.route.kernel.update(step.state, step.batch)
    else:
        step.state = step.route.plan(step.batch)
