"""Decode over a paged cache whose tokens are dealt out to the ranks in turn."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._batch.integers import Ints, Table, sent_to
from .._batch.sequences import read_on_host
from .._data.errors import AttentionError
from .._data.spec import Spec
from .._data.text import one_of
from .._run.binding.inferred import layers_in_force
from .._run.binding.shapes import check_ranks, require_tensor
from .._run.calling.autocast import autocast_dtype, autocast_inputs, cast
from .._run.calling.checks import check_call
from .._run.merge import merge_attention
from .._run.one_off import WindowLike, inferred_layer, untraced
from .._select.parsing import RequestLike
from ..toolkit import Call, with_sinks
from ._agreement import Agreement, Proposal, meet
from ._mesh import Axis, Mesh, communicating


@untraced
def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Table,
    kv_lens: Ints,
    *,
    group: dist.ProcessGroup | None = None,
    comm: str = "ag_rs",
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    causal: bool | None = None,
    scale: float | None = None,
    window: WindowLike = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: RequestLike = None,
) -> Any:
    """Paged decode over a cache whose tokens are dealt out to the ranks in turn.

    Args:
        q: (B, H / ranks, D): this rank's slice of the query heads. Sinks and slopes may be that slice, or whole.
        k_cache: (pages, page_size, Hkv, D): all KV heads, for tokens rank, rank + size, ... of every request.
        v_cache: The values, likewise.
        page_table: (B, max_pages) page ids in this rank's cache.
        kv_lens: (B,) tokens of each request that this rank holds.
        group: The process group; by default, the world.
        comm: How results are joined: "ag_rs" (all-gather, then reduce-scatter) or "a2a" (one all-to-all).
        k_scale: For an fp8 cache: a stored key times this is the real one.
        v_scale: The same for the values.
        causal: As in `attn_registry.attention`, with positions in the whole sequence; so are all that follow.
        scale: The factor for `q . k`.
        window: How many keys a query sees to its (left, right).
        softcap: The bound on the scores.
        sinks: (H,) sink logits.
        alibi_slopes: (H,) ALiBi slopes.
        return_lse: Also return the log-sum-exp.
        backend: The request. The ranks agree on a backend that suits them all.

    Returns:
        The output for this rank's q; or `(out, lse)`.

    Raises:
        AttentionError: On every rank, if one's call is malformed or differs from the others', or no backend suits all.
    """
    comm = one_of("comm", comm, ("ag_rs", "a2a"))
    scales: tuple[Any, Any] = (k_scale, v_scale)
    call = Call(q, k_cache, v_cache, None, sinks, alibi_slopes, return_lse, 0.0, *scales)
    decode = _Decode(Axis.of(group), call)
    options = {"form": "decode", "causal": causal, "scale": scale, "window": window, "softcap": softcap}
    agreement, _ = meet(Mesh(ring=decode.axis), lambda: decode.propose(page_table, kv_lens, comm, options, backend))

    autocast = autocast_dtype(q)
    with torch.autocast(q.device.type, enabled=False):
        merge = _gather_and_scatter if comm == "ag_rs" else _all_to_all
        out, lse = merge(decode.axis, *decode.partial(agreement))
        out, lse = (out, lse) if sinks is None else with_sinks(out, lse, decode.own_heads("sinks", sinks))
    out = out.to(call.q.dtype) if autocast is None else cast(out.to(call.q.dtype), autocast)
    return (out, lse) if return_lse else out


class _Decode:
    def __init__(self, axis: Axis, call: Call) -> None:
        self.axis, self._call = axis, call

    def own_heads(self, name: str, values: Tensor) -> Tensor:
        """Values for all ranks' heads are taken too."""
        heads = self._call.q.shape[1]
        whole = require_tensor(name, values).shape == (heads * self.axis.size,)
        values = values[self.axis.rank * heads :][:heads] if whole else values
        if values.shape != (heads,):
            raise AttentionError(
                f"{name} must hold one float for each of q's {heads} heads, not {tuple(values.shape)}."
            )
        return values

    def propose(
        self, page_table: Table, kv_lens: Ints, comm: str, options: dict[str, Any], backend: RequestLike
    ) -> Proposal:
        """Runs all of the local call's checks, on a stand-in with every rank's heads."""
        call, size = self._call, self.axis.size
        check_ranks("decode", call.q, call.k, call.v)
        if (dtype := autocast_dtype(call.q)) is not None:
            call.q, _, _ = autocast_inputs(call.q, call.k, call.v, dtype, paged=True)
        per_head = {name: value for name in ("sinks", "alibi_slopes") if (value := getattr(call, name)) is not None}
        widened: dict[str, Any] = {name: self.own_heads(name, value).repeat(size) for name, value in per_head.items()}
        stand_in = dataclasses.replace(call, q=call.q.repeat(1, size, 1), return_lse=True, **widened)
        layer = inferred_layer(layers_in_force(backend), stand_in, options)
        call.v_scale, call.v_scales = stand_in.v_scale, stand_in.v_scales
        if "grad" in layer.spec.needs:
            raise AttentionError("A sharded decode does not implement gradients. Call it under torch.no_grad().")
        check_call(layer.spec, stand_in)

        self._left = layer.spec.reach[0]
        self._spec = layer.spec.replace(causal=True, window=None, needs=set(layer.spec.needs) - {"sinks"})
        self._sequences = read_on_host(self._spec, page_table=page_table, kv_lens=kv_lens)
        if len(self._sequences.kv_lens) != len(call.q):
            raise AttentionError(f"q has {len(call.q)} rows, but kv_lens has {len(self._sequences.kv_lens)}.")
        specs = tuple(self._windowed(keys) for keys in self._window_shares() if keys != 0)
        self._sequences.check_pages(specs[0], call.k.shape[1], len(call.k))
        signature = f"{layer.spec.replace(page_size=None)}, a batch of {len(call.q)}, merged by {comm}"
        return Proposal(layer.registry, layer.request, call.q.device, specs, signature)

    def partial(self, agreement: Agreement) -> tuple[Tensor, Tensor]:
        """The result for all query heads over this rank's keys."""
        call, axis = self._call, self.axis
        q = axis.gather(call.q).transpose(0, 1).flatten(1, 2)
        slopes = None
        if call.alibi_slopes is not None:
            slopes = axis.gather(self.own_heads("alibi_slopes", call.alibi_slopes).float()).flatten()
        behind = self._behind() if slopes is not None or len(self._window_shares()) > 1 else [0] * len(q)

        parts = []
        for keys, lengths in self._by_share(behind):
            # Neighbouring keys here are a whole round apart in the sequence.
            local = dataclasses.replace(call, q=q, sinks=None, return_lse=True)
            local.alibi_slopes = None if slopes is None else slopes * axis.size
            parts.append(
                agreement.attend(self._windowed(keys), local, dataclasses.replace(self._sequences, kv_lens=lengths))
            )
        out, lse = merge_attention([out for out, _ in parts], [lse for _, lse in parts if lse is not None])
        if slopes is not None:
            lse = lse - sent_to(lse.device, torch.tensor(behind, device="cpu"))[:, None] * slopes
        return out.to(torch.promote_types(out.dtype, torch.float32)), lse

    def _window_shares(self) -> list[int | None]:
        """How many of a window's keys a rank can hold, the most first. None without a window."""
        if self._left is None:
            return [None]
        return list(dict.fromkeys([-(-(self._left + 1) // self.axis.size), (self._left + 1) // self.axis.size]))

    def _windowed(self, keys: int | None) -> Spec:
        return self._spec if keys is None else self._spec.replace(window=(keys - 1, 0))

    def _by_share(self, behind: list[int]) -> Iterator[tuple[int | None, tuple[int, ...]]]:
        """A call for each share of the window, in which the requests with the other share are empty."""
        shares, left = self._window_shares(), self._left
        own = [shares[0] if left is None or len(shares) == 1 else (left - gap) // self.axis.size + 1 for gap in behind]
        for keys in shares:
            if keys != 0:
                yield (
                    keys,
                    tuple(n if share == keys else 0 for n, share in zip(self._sequences.kv_lens, own, strict=True)),
                )

    def _behind(self) -> list[int]:
        """For each request, how far this rank's last key is from the query."""
        size, gaps = self.axis.size, []
        for request, counts in enumerate(zip(*self.axis.gather_numbers(self._sequences.kv_lens), strict=True)):
            total = sum(counts)
            if counts != (dealt := tuple(len(range(rank, total, size)) for rank in range(size))):
                raise AttentionError(
                    f"kv_lens[{request}] is {list(counts)} on the ranks, but {total} tokens dealt out in turn give "
                    f"{list(dealt)}. Rank r must hold tokens r, r + {size}, and so on."
                )
            gaps.append((total - 1 - self.axis.rank) % size)
        return gaps


def _by_owner(axis: Axis, tensor: Tensor) -> Tensor:
    """(batch, all heads, ...) as (ranks, batch, one rank's heads, ...)."""
    return torch.unflatten(tensor, 1, (axis.size, tensor.shape[1] // axis.size)).transpose(0, 1)


def _gather_and_scatter(axis: Axis, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    total = axis.gather(lse).logsumexp(0)
    weighted = out * (lse - total.masked_fill(total == -torch.inf, 0)).exp()[..., None]
    parts = _by_owner(axis, weighted).contiguous()
    own = torch.empty_like(parts[0])
    with communicating():
        dist.reduce_scatter(own, list(parts), group=axis.group)
    return own, _by_owner(axis, total)[axis.rank]


def _all_to_all(axis: Axis, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    parts = _by_owner(axis, torch.cat([out, lse[..., None].to(out.dtype)], -1))
    arrived = axis.all_to_all(list(parts[:, None]), [1] * axis.size)
    return merge_attention(arrived[..., :-1], arrived[..., -1])
