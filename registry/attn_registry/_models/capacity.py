"""How many tokens a model's paged cache holds in some memory."""

import math
from typing import NamedTuple

from .._data.errors import AttentionError
from .._data.platform import Platform
from .._data.selection import NoBackendError
from .._select.cache_layout import cache_layout
from .model import Layer, Model


class Capacity(NamedTuple):
    memory_bytes: int
    #: None where no backend serves the model there.
    page_size: int | None
    #: With every layer keeping every token.
    tokens: int
    context: int | None
    #: Of `context` tokens each, with windowed and chunked layers keeping only the pages that they still read.
    requests: int | None
    notes: tuple[str, ...]


def capacity(model: Model, platform: Platform, memory_bytes: int, context: int | None) -> Capacity:
    """`model` is on one rank, with its decoding layers in the decode form."""
    cached = [layer for layer in model.layers if layer.kv_bytes_per_token]
    if not cached:
        raise AttentionError("The model keeps no KV cache, so memory does not limit its tokens. Leave out --memory.")
    notes, layouts = [], []
    for layer in cached:
        try:
            layouts.append(cache_layout([layer.spec.replace(form="prefill"), layer.spec], platform=platform))
        except NoBackendError:
            notes.append(f"no backend on {platform.name} serves its {layer.kind} layers; explain says why")
    page_size = math.lcm(*(each.page_size for each in layouts)) if not notes else None
    step = page_size or 1
    tokens = memory_bytes // (model.kv_bytes_per_token * step) * step
    reach = min((each.max_pages * each.page_size for each in layouts if each.max_pages), default=tokens)
    if reach < tokens:
        notes.append(f"the backend's offsets reach only {reach:,} tokens in one cache")
    if any(layer.top_k for layer in model.layers):
        notes.append("the indexer's own cache is not counted")
    if model.state_layers:
        notes.append("each request's recurrent state is not counted")
    requests = None
    if context is not None:
        requests = memory_bytes // sum(each.kv_bytes_per_token * _tokens_kept(each, context, step) for each in cached)
    return Capacity(memory_bytes, page_size, tokens, context, requests, tuple(notes))


def _tokens_kept(layer: Layer, context: int, page_size: int) -> int:
    """At the most, in whole pages. A window or a chunk may begin anywhere in a page."""
    left, _ = layer.spec.reach
    seen = min(context, layer.spec.chunk or context, context if left is None else left + 1)
    aligned = layer.spec.chunk is not None and layer.spec.chunk % page_size == 0 and left is None
    return math.ceil(min(context, seen + (0 if aligned else page_size - 1)) / page_size) * page_size
