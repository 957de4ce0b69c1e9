"""One small call through each kernel of a binding."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from .._select.cache_layout import agree_on_cache
from ..toolkit import Call
from .binding import Binding, Route
from .dtypes import TORCH_DTYPES
from .plan import extent_of, lay_out
from .sequences import Sequences

_LENGTH = 16


def warm_up(binding: Binding, metadata: Mapping[str, Any] | None) -> None:
    with torch.no_grad(), torch.autocast(binding.device.type, enabled=False):
        for route in binding.routes:
            route.kernel.warmup()
            if call := _small_call(binding, route, metadata or {}):
                route.kernel.run(call)


def _small_call(binding: Binding, route: Route, metadata: Mapping[str, Any]) -> Call | None:
    """None if the backend's limits rule such a call out."""
    spec, device = binding.selection.spec, binding.device

    def zeros(*shape: int, dtype: torch.dtype = TORCH_DTYPES[spec.dtype]) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    q_len = 1 if spec.form == "decode" else _LENGTH
    sequences, page_size, num_pages = Sequences((q_len,), (_LENGTH,)), None, None
    leading = (1,) if spec.form == "dense" else ()
    if spec.paged:
        layout = dataclasses.replace(agree_on_cache([[route.pick]]), needs_zeroed=True)
        page_size, num_pages = layout.page_size, -(-_LENGTH // layout.page_size)
        sequences = dataclasses.replace(sequences, table=torch.arange(num_pages, device="cpu")[None])
        k, v = layout.allocate(num_pages, device)
    else:
        k, v = (zeros(*leading, _LENGTH, spec.num_kv_heads, size) for size in (spec.head_size, spec.head_size_v))
    if route.exceeded(extent_of(sequences, page_size, num_pages)):
        return None

    call = Call(zeros(*leading, q_len, spec.num_heads, spec.head_size), k, v, return_lse="lse" in spec.needs)
    call.mask = ~zeros(1, 1, q_len, _LENGTH, dtype=torch.bool) if "mask" in spec.needs else None
    call.sinks = zeros(spec.num_heads, dtype=torch.float32) if "sinks" in spec.needs else None
    call.alibi_slopes = zeros(spec.num_heads, dtype=torch.float32) if "alibi" in spec.needs else None
    if spec.form != "dense" or route.pick.candidate.backend.metadata:
        planned = Sequences() if spec.form == "dense" else sequences
        call.batch = lay_out(binding, route, planned, metadata, page_size, num_pages).batch
        call.state = route.kernel.plan(call.batch)
    return call
