"""A packed batch whose documents are given by offsets, as Transformers' `cu_seq_lens_q` and `cu_seq_lens_k` are."""

from typing import Any

import torch
from torch import Tensor

from .structure import Structure, documents


def with_offsets(whole: Structure, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, batch: int) -> Structure | None:
    """The same rules within each document. None where only a mask can say it."""
    compiling, square = torch.compiler.is_compiling(), whole.q_len == whole.kv_len
    if whole.written is not None or whole.blocks is not None or (not square and (compiling or whole.chunk is not None)):
        return None
    rules = (whole.causal, whole.window, whole.q_len, whole.kv_len)
    if compiling:
        sequences, positions = documents(cu_seqlens_q, batch, whole.q_len)
        return Structure(*rules, whole.keep, sequences, chunk=whole.chunk, positions=positions)
    if whole.key_mask is not None:
        return None
    # Every layer is given the same offsets, so they carry what was worked out from them.
    known: dict[tuple[Any, ...], Structure] = vars(cu_seqlens_q).setdefault("_attn_registry_structures", {})
    versions = (each.is_inference() or each._version for each in (cu_seqlens_q, cu_seqlens_k))
    key = (*rules, whole.chunk, id(cu_seqlens_k), *versions)
    if key not in known or cu_seqlens_q.is_inference():
        known[key] = Structure(*rules, sequences=(cu_seqlens_q.clone(), cu_seqlens_k.clone()), chunk=whole.chunk)
    return known[key]


def same_document(q: Tensor, k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Tensor:
    """(batch, 1, queries, keys)."""
    of_query, of_key = documents(cu_seqlens_q, *q.shape[:2])[0], documents(cu_seqlens_k, *k.shape[:2])[0]
    return of_query[:, None, :, None] == of_key[:, None, None]
