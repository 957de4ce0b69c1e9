"""Runs a batch that is longer than an axis of a launch grid as several launches."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from ._kernel import ON_DEVICE, Batch, Call, Indices, Result


def run_in_slices(run: Callable[[Call], Result], call: Call, form: str, most: int = 65_535) -> Result:
    """Call a kernel that puts the batch on the Y or Z axis of its grid, where CUDA allows 65,535 blocks.

    No length is read on the host, and gradients flow. Masks and plan options are not sliced, so the kernel must
    take none.

    Args:
        run: The kernel. In varlen and prefill it gets all of q, k and v, and offsets that need not start at 0.
        call: The whole call.
        form: The spec's.
        most: How many sequences one launch takes.

    Returns:
        `(out, lse)` for the whole call.
    """
    size = len(call.q) if form == "dense" or call.batch is None else call.batch.size
    if size <= most:
        return run(call)
    # So that each slice of an index tensor starts on 16 bytes.
    step = most // 4 * 4 or most
    slices = [slice(start, min(start + step, size)) for start in range(0, size, step)]
    if form in ("dense", "decode"):
        outs, lses = zip(*(run(_own_rows(call, each, form)) for each in slices), strict=True)
        return torch.cat(outs), None if lses[0] is None else torch.cat(lses)

    assert call.batch is not None
    out, lse = run(_shared_rows(call, slices[0]))
    for each in slices[1:]:
        later = _inside(call.q, call.batch.device.cu_seqlens_q, each)
        more, more_lse = run(_shared_rows(call, each))
        out = torch.where(later, more, out)
        lse = None if lse is None or more_lse is None else torch.where(later[..., 0], more_lse, lse)
    return out, lse


def _own_rows(call: Call, requests: slice, form: str) -> Call:
    if form == "dense" or call.batch is None:
        return dataclasses.replace(call, q=call.q[requests], k=call.k[requests], v=call.v[requests], out=None)
    return dataclasses.replace(call, q=call.q[requests], batch=_sliced(call.batch, requests, decode=True), out=None)


def _shared_rows(call: Call, requests: slice) -> Call:
    assert call.batch is not None
    indices = call.batch.device

    def guarded(tensor: Tensor, offsets: Tensor) -> Tensor:
        # The kernel leaves the gradients of other slices' rows unwritten.
        wanted = tensor.requires_grad and torch.is_grad_enabled()
        return torch.where(_inside(tensor, offsets, requests), tensor, 0) if wanted else tensor

    q = guarded(call.q, indices.cu_seqlens_q)
    k, v = (each if call.batch.page_size else guarded(each, indices.cu_seqlens_k) for each in (call.k, call.v))
    return dataclasses.replace(call, q=q, k=k, v=v, batch=_sliced(call.batch, requests, decode=False), out=None)


def _inside(tensor: Tensor, offsets: Tensor, requests: slice) -> Tensor:
    rows = torch.arange(len(tensor), device=tensor.device)[:, None, None]
    return (rows >= offsets[requests.start]) & (rows < offsets[requests.stop])


def _sliced(batch: Batch, requests: slice, decode: bool) -> Batch:
    ends = slice(requests.start, requests.stop + 1)

    def part(indices: Indices) -> Indices:
        return Indices(
            cu_seqlens_q=indices.cu_seqlens_q[slice(ends.stop - ends.start) if decode else ends],
            cu_seqlens_k=indices.cu_seqlens_k[ends],
            kv_lens=indices.kv_lens[requests],
            page_table=ON_DEVICE if indices.page_table is ON_DEVICE else indices.page_table[requests],
        )

    if not batch.has_host_lengths:
        return dataclasses.replace(batch, device=part(batch.device))
    q_lens, kv_lens = batch.q_lens[requests], batch.kv_lens[requests]
    return dataclasses.replace(batch, q_lens=q_lens, kv_lens=kv_lens, host=part(batch.host), device=part(batch.device))
