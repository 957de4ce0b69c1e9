"""The four forms, each reduced to dense problems."""

import dataclasses
import itertools
from typing import Any

import torch

from attn_registry import Setup
from attn_registry.toolkit import Batch, Call, Kernel, Result, Shortcut, without_keys

from . import selected
from .dense import attend, joined
from .direct import direct_way, suits_direct
from .irregular import Visibility, attend_irregular
from .paged import PagedPlan, attend_group, attend_request, in_group
from .problem import Rules

Spans = tuple[tuple[int, int], ...]


class _Base(Kernel):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec = setup.spec
        self._plain = Rules(
            spec.softmax_scale,
            spec.pattern,
            spec.softcap,
            "deterministic" in spec.needs,
            ragged=spec.form != "dense",
        )

    def rules(self, call: Call) -> Rules:
        plain = self._plain
        if not call.dropout and not call.return_lse and call.k_scale == 1:
            return plain
        return plain._replace(scale=plain.scale * call.k_scale, dropout=call.dropout, want_lse=call.return_lse)


def _attend_batch(call: Call, spans: Spans, rules: Rules) -> Result:
    """A dense call whose sequences all have these spans."""
    if not (spans or call.key_indices is not None) or not (call.q.numel() and call.k.numel()):
        return attend(call.q, call.k, call.v, rules, call.mask, call.sinks, call.alibi_slopes)
    visibility = Visibility(rules.pattern._replace(spans=spans), call.q.shape[1], call.k.shape[1])
    if call.key_indices is not None and selected.is_sparse(call.key_indices, visibility):
        return selected.attend_dense(call, visibility, rules)
    return attend_irregular(call, visibility, rules)


def _sequences(call: Call, rows: slice) -> Call:
    tensors = {name: getattr(call, name) for name in ("q", "k", "v", "mask", "key_indices")}
    cut: dict[str, Any] = {name: each[rows] for name, each in tensors.items() if each is not None and len(each) > 1}
    return dataclasses.replace(call, **cut)


class Dense(_Base):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._may_be_direct = self.device.type == "cpu" and suits_direct(setup.spec)

    def shortcut(self, call: Call) -> Shortcut | None:
        return direct_way(self.spec, call) if self._may_be_direct else None

    def run(self, call: Call) -> Result:
        if (direct := self.shortcut(call)) is not None:
            return direct(call.q, call.k, call.v), None
        rules, parts, start = self.rules(call), [], 0
        if call.batch is None or not call.batch.spans:
            parts.append(_attend_batch(call, (), rules))
        for spans, run in itertools.groupby(call.batch.spans or () if call.batch else ()):
            rows = slice(start, start := start + len(list(run)))
            parts.append(_attend_batch(_sequences(call, rows), spans, rules))
        out, lse = joined(parts, 0, call.return_lse)
        return out, None if lse is None else lse.float()


class Varlen(_Base):
    """No padding. Neighbours of equal lengths share a call, as a view."""

    def plan(self, batch: Batch) -> list[tuple[int, int, int, Spans]]:
        runs = itertools.groupby(zip(batch.q_lens, batch.kv_lens, batch.spans or [()] * batch.size, strict=True))
        return [(len(list(run)), q_len, kv_len, spans) for (q_len, kv_len, spans), run in runs]

    def run(self, call: Call) -> Result:
        rules, runs = self.rules(call), call.state
        # split, unlike slicing, has a backward pass that does not fill a whole gradient for each part.
        qs = call.q.split([count * q_len for count, q_len, *_ in runs])
        ks, vs = (keys.split([count * kv_len for count, _, kv_len, _ in runs]) for keys in (call.k, call.v))
        parts: list[Result] = []
        for (count, q_len, kv_len, spans), q, k, v in zip(runs, qs, ks, vs, strict=True):
            q, k, v = (
                q.unflatten(0, (count, q_len)),
                k.unflatten(0, (count, kv_len)),
                v.unflatten(0, (count, kv_len)),
            )
            out, lse = _attend_batch(Call(q, k, v, None, call.sinks, call.alibi_slopes), spans, rules)
            parts.append((out.flatten(0, 1), None if lse is None else lse.flatten(0, 1).float()))
        return joined(parts, 0, call.return_lse)


class Paged(_Base):
    """Prefill and decode alike, since a prefill batch may hold decoding requests."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        #: On a CPU nothing is captured, so a graph plan need not pay for its bound.
        self.captures = self.device.type != "cpu"

    def plan(self, batch: Batch) -> PagedPlan:
        by_bound = (batch.fixed and self.captures) or not batch.has_host_lengths
        plan = PagedPlan(batch, self.spec.pattern, getattr(torch, self.spec.dtype), by_bound)
        if "selected_keys" in self.spec.needs:
            plan.single_queries()
        else:
            plan.groups()
        return plan

    def update(self, state: PagedPlan, batch: Batch) -> None:
        state.update(batch)

    def run(self, call: Call) -> Result:
        batch, rules = call.batch, self.rules(call)
        assert batch is not None
        out, lse = without_keys(call.q, call.k, call.v, call.sinks)
        if call.k_scales is not None:
            call = dataclasses.replace(call, q=(call.q * self._for_each_head(call.k_scales)).to(call.q.dtype))
        parts: list[tuple[torch.Tensor | slice, Result]] = []
        if call.key_indices is None:
            parts += [(group.rows, attend_group(call, group, rules)) for group in call.state.groups()]
        elif len(requests := call.state.single_queries()):
            single = batch.device.cu_seqlens_q[requests].long()
            parts.append((single, selected.attend_single_queries(call, batch, requests, single, rules)))
        for request, end in enumerate(() if call.state.by_bound else itertools.accumulate(batch.q_lens)):
            if batch.q_lens[request] and batch.kv_lens[request] and not in_group(batch, request):
                rows = slice(end - batch.q_lens[request], end)
                parts.append((rows, attend_request(call, batch, request, rows, rules)))
        for where, (part, part_lse) in parts:
            out[where] = part
            if call.return_lse and part_lse is not None:
                lse[where] = part_lse.float()
        if call.v_scales is not None:
            out.mul_(self._for_each_head(call.v_scales))
        return out if call.v_scale == 1 else out.mul_(call.v_scale), lse

    def _for_each_head(self, scales: torch.Tensor) -> torch.Tensor:
        return scales[:, None].expand(-1, self.spec.group_size).reshape(-1, 1)


def build(setup: Setup) -> Kernel:
    if setup.spec.paged:
        return Paged(setup)
    return Dense(setup) if setup.spec.form == "dense" else Varlen(setup)
