"""One call over a sharded sequence: Ulysses on the outside, and ring or one local call within."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._data.errors import AttentionError
from .._data.options import FEATURES
from .._data.selection import Selection
from .._data.spec import Spec
from .._data.values import whole
from .._registry.registry import Registry
from .._run.binding.inferred import needs_of
from .._run.binding.shapes import check_ranks
from .._run.calling.autocast import autocast_dtype, autocast_inputs
from .._run.calling.checks import check_call
from .._select.request import Request
from ..toolkit import Call, with_sinks
from ._agreement import Agreement, Proposal, meet
from ._blocks import block_specs
from ._layout import runs_by_rank
from ._mesh import Axis, Mesh
from ._ring import Ring
from ._ulysses import HeadSplit, to_heads, to_sequence

# The features that each scheme keeps exact. Any other is refused.
_RING = {"causal", "window", "noncausal_window", "gqa", "head_size_v", "nonpositive_scale", "softcap", "mask", "sinks"}
_RING |= {"lse", "grad", "lse_grad", "deterministic"}
_ULYSSES = _RING | {"alibi", "dropout", "chunk"}


@dataclass(frozen=True)
class Scheme:
    mesh: Mesh
    layout: str

    def __str__(self) -> str:
        return f"Ulysses {self.mesh.ulysses.size} x ring {self.mesh.ring.size}, {self.layout}"

    def refuse(self, heads: int, features: Iterable[str]) -> None:
        """What it cannot do exactly. Every rank finds the same, so none has to be told."""
        if heads < self.mesh.ulysses.size:
            raise AttentionError(
                f"Ulysses needs a query head for each of its {self.mesh.ulysses.size} ranks, and there are {heads}. "
                "Use a smaller Ulysses group, and ring attention for the rest."
            )
        for feature in sorted(set(features) - _ULYSSES):
            raise AttentionError(
                f"A sharded layer does not implement {FEATURES[feature].words} ('{feature}'). Run it on one device."
            )
        for feature in sorted(set(features) - _RING) if self.mesh.ring.size > 1 else ():
            raise AttentionError(f"Ring attention does not implement {FEATURES[feature].words}. Use Ulysses.")

    def proposal(
        self, registry: Registry, request: Request, device: torch.device, spec: Spec, detail: str = ""
    ) -> Proposal:
        local = self.local_spec(spec)
        specs = block_specs(local) if self.mesh.ring.size > 1 else (local,)
        return Proposal(registry, request, device, specs, f"{spec}; {self}{detail}")

    def local_spec(self, spec: Spec) -> Spec:
        """What this rank's backend is asked for. A ring merges by LSE, and adds the sinks itself."""
        split, rank = HeadSplit.of(spec, self.mesh.ulysses.size), self.mesh.ulysses.rank
        needs = {*spec.needs, "lse"} - {"sinks"} if self.mesh.ring.size > 1 else spec.needs
        return spec.replace(num_heads=len(split.heads[rank]), num_kv_heads=len(split.kv_heads[rank]), needs=needs)


class ShardedCall:
    """`leading` and `trailing` tokens of q, k and v are the same on every rank."""

    def __init__(self, scheme: Scheme, call: Call, leading: int = 0, trailing: int = 0) -> None:
        self._scheme, self._call, self._leading, self._trailing = scheme, call, leading, trailing
        ring, ulysses = scheme.mesh.ring, scheme.mesh.ulysses
        # The ranks at the sequence's two ends attend for the shared tokens, and the others drop their copies.
        last = 0 if scheme.layout == "zigzag" else ring.size - 1
        self._owners = (0, 0), (last, ulysses.size - 1)
        self._owns = [owner == (ring.rank, ulysses.rank) for owner in self._owners]

    def run(self, describe: Callable[[Call], tuple[Registry, Request, Spec]]) -> tuple[Sequence[Tensor], Selection]:
        """The output and, if asked for, the LSE. `describe` is given the call once its ranks are checked."""
        agreement, lengths = meet(self._scheme.mesh, lambda: self._propose(describe))
        with torch.autocast(self._call.q.device.type, enabled=False):
            results = self._attend(agreement, lengths)
        return self._with_shared(results) if self._leading or self._trailing else results, agreement.selection

    def _propose(self, describe: Callable[[Call], tuple[Registry, Request, Spec]]) -> Proposal:
        call = self._call
        check_ranks("dense", call.q, call.k, call.v)
        if (dtype := autocast_dtype(call.q)) is not None:
            call.q, call.k, call.v = autocast_inputs(call.q, call.k, call.v, dtype, paged=False)
        registry, request, spec = describe(call)
        call.mask = _key_padding(call.mask, call.k)
        check_call(spec, call)
        self._spec = spec.replace(needs={*spec.needs, *needs_of(call)})

        shared = whole("leading", self._leading, 0) + whole("trailing", self._trailing, 0)
        q_len, kv_len = call.q.shape[1] - shared, call.k.shape[1] - shared
        if min(q_len, kv_len) < 0:
            raise AttentionError(f"leading and trailing are {shared} tokens, and q and k must each include them.")
        given = [name for name in ("sinks", "alibi_slopes") if getattr(call, name) is not None]
        given += ["LSE"] * call.return_lse + ([] if call.mask is None else [f"a {call.mask.dtype} mask"])
        given += [
            f"{name} with gradients" for name in "qkv" if torch.is_grad_enabled() and getattr(call, name).requires_grad
        ]
        given += [f"{self._leading} + {self._trailing} shared tokens"] * bool(shared)
        detail = ", ".join(["", f"a batch of {len(call.q)}", *given])
        return self._scheme.proposal(registry, request, call.q.device, self._spec, detail)._replace(
            lengths=(q_len, kv_len)
        )

    def _attend(self, agreement: Agreement, lengths: list[list[list[int]]]) -> Sequence[Tensor]:
        call, mesh = self._call, self._scheme.mesh
        ring, ulysses = mesh.ring, mesh.ulysses
        q_lens, kv_lens = (self._held(lengths, column) for column in (0, 1))
        split, local = HeadSplit.of(self._spec, ulysses.size), self._scheme.local_spec(self._spec)
        own = slice(split.heads[ulysses.rank].start, split.heads[ulysses.rank].stop)
        sinks, slopes = (None if each is None else each[own] for each in (call.sinks, call.alibi_slopes))

        q, k, v = (each[:, self._kept(each.shape[1])] for each in (call.q, call.k, call.v))
        mask = None if call.mask is None else call.mask[..., self._kept(call.mask.shape[3])]
        if ulysses.size > 1:
            q, k, v = to_heads(ulysses, split, q_lens[ring.rank], kv_lens[ring.rank], q, k, v)
            mask = None if mask is None else torch.cat(_gathered(ulysses, mask, kv_lens[ring.rank]), 3)

        if ring.size == 1:
            out, lse = agreement.attend(local, Call(q, k, v, mask, sinks, slopes, call.return_lse, call.dropout))
        else:
            q_runs, k_runs = (self._runs(lengths, column) for column in (0, 1))
            masks = None if mask is None else _gathered(ring, mask, [sum(row) for row in kv_lens])
            shift = sum(map(sum, kv_lens)) - sum(map(sum, q_lens))
            out, lse = Ring(ring, agreement, local, q_runs, k_runs, shift, masks).attend(q, k, v)
            out, lse = (out, lse) if sinks is None else with_sinks(out, lse, sinks)
        results = [out, lse.float()] if call.return_lse and lse is not None else [out]
        if ulysses.size == 1:
            return results
        # The gathered inputs are the largest tensors here, and should be gone before the way back.
        del q, k, v
        return [each.contiguous() for each in to_sequence(ulysses, split, q_lens[ring.rank], *results)]

    def _held(self, lengths: list[list[list[int]]], column: int) -> list[list[int]]:
        """How many tokens each rank attends for, by ring rank and Ulysses rank."""
        held = [[own[column] for own in row] for row in lengths]
        for (ring, ulysses), extra in zip(self._owners, (self._leading, self._trailing), strict=True):
            held[ring][ulysses] += extra
        return held

    def _runs(self, lengths: list[list[list[int]]], column: int) -> list[list[range]]:
        totals = [sum(own[column] for own in row) for row in lengths]
        return runs_by_rank(totals, self._scheme.layout, self._leading, self._trailing)

    def _kept(self, length: int) -> slice:
        return slice(0 if self._owns[0] else self._leading, length if self._owns[1] else length - self._trailing)

    def _with_shared(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Gives every rank the shared tokens' results: the others contribute zeros to a sum."""
        before, after = (0 if owns else n for owns, n in zip(self._owns, (self._leading, self._trailing), strict=True))
        padded = [pad(each, (0, 0) * (each.ndim - 2) + (before, after)) for each in results]
        end = padded[0].shape[1] - self._trailing
        ends = self._scheme.mesh.summed(*(torch.cat([each[:, : self._leading], each[:, end:]], 1) for each in padded))
        return [
            torch.cat([shared[:, : self._leading], each[:, self._leading : end], shared[:, self._leading :]], 1)
            for each, shared in zip(padded, ends, strict=True)
        ]


def _key_padding(mask: Tensor | None, k: Tensor) -> Tensor | None:
    if not isinstance(mask, Tensor):
        return mask
    batch, keys = k.shape[:2]
    if mask.shape not in [(rows, *middle, keys) for rows in (1, batch) for middle in ((), (1, 1))]:
        raise AttentionError(
            f"mask must be a key-padding mask for this rank's own k: ({batch}, {keys}) or ({batch}, 1, 1, {keys}), "
            f"not {tuple(mask.shape)}. Shard it as you shard k."
        )
    if mask.requires_grad and torch.is_grad_enabled():
        raise AttentionError("mask requires gradients, which a sharded call does not implement. Detach it.")
    return mask.reshape(len(mask), 1, 1, keys).expand(batch, -1, -1, -1)


def _gathered(axis: Axis, mask: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """Every rank's mask. A gather needs equal sizes, so they are padded on the way."""
    parts = axis.gather(pad(mask, (0, max([1, *lengths]) - mask.shape[3])))
    return [part[..., :length] for part, length in zip(parts, lengths, strict=True)]
