"""Layers whose spec is read off each call: for the one-off calls, and for enabled models."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..._data.errors import AttentionError
from ..._data.frozen import Memo, freeze
from ..._data.options import CALL_OPTIONS
from ..._data.spec import Spec
from ..._data.values import FP8_DTYPES, PAGED_FORMS
from ..._registry.registry import Registry
from ..._select.config import environment
from ..._select.parsing import RequestLike
from ..._select.request import Request, capture_request
from ..._select.scope import current_scope
from ...toolkit import Call
from ...toolkit._dtypes import TORCH_DTYPES
from .layer import LayerSource, SharedLayer, shared_layer
from .shapes import check_query_dtype, check_ranks

_FP8 = {TORCH_DTYPES[name]: name for name in FP8_DTYPES}


class SpecKey(NamedTuple):
    """A spec's fields as a call shows them: unchecked, and much cheaper to build than a `Spec`."""

    dtype: torch.dtype
    kv_dtype: str | None
    num_heads: int
    num_kv_heads: int
    head_size: int
    head_size_v: int
    page_size: int | None
    dropout: float
    needs: tuple[str, ...]
    #: The other keywords of `Spec`, as (name, value).
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, call: Call, options: Mapping[str, Any]) -> "SpecKey":
        """`options` may have further `needs`."""
        q, k, v, form = call.q, call.k, call.v, options.get("form", "dense")
        check_ranks(form, q, k, v)
        paged, (*_, heads, size) = form in PAGED_FORMS, q.shape
        kv_dtype, page_size = (_FP8.get(k.dtype), k.shape[1]) if paged else (None, None)
        needs = (*needs_of(call), *options.get("needs", ()))
        others = tuple(pair for pair in options.items() if pair[0] != "needs")
        return cls(q.dtype, kv_dtype, heads, k.shape[-2], size, v.shape[-1], page_size, call.dropout, needs, others)

    def spec(self) -> Spec:
        check_query_dtype(self.dtype)
        sizes = (self.num_heads, self.num_kv_heads, self.head_size, self.head_size_v, self.page_size)
        if 0 in sizes or self.num_heads % self.num_kv_heads:
            raise AttentionError(
                f"q has {self.num_heads} heads of {self.head_size}, and k has {self.num_kv_heads}. The last two axes "
                "are (heads, head size): neither they nor a page size may be 0, and q's heads must be a multiple of "
                "k's. If heads come before length, transpose them."
            )
        fields = self._asdict()
        return Spec(**dict(fields.pop("options")), **fields)


class InferredLayers(LayerSource):
    """The layers of one request, one for each spec that its calls have shown."""

    def __init__(self, registry: Registry, request: Request) -> None:
        super().__init__(registry, request)
        self._layers: Memo[SpecKey, SharedLayer] = Memo()

    def layer_for(self, call: Call, options: Mapping[str, Any]) -> SharedLayer:
        return self.layer(SpecKey.of(call, options))

    def layer(self, key: SpecKey) -> SharedLayer:
        try:
            layer = self._layers.get(key)
        except TypeError:
            # A window may be a list. For anything else that is not hashable, the spec says what is wrong.
            self.spec(key)
            layer = self._layers.get(key := key._replace(options=freeze(key.options)))
        return layer or self._layers.setdefault(key, shared_layer(self.registry, self.spec(key), self.request))

    def spec(self, key: SpecKey) -> Spec:
        return key.spec()


def layers_in_force(backend: RequestLike) -> InferredLayers:
    """Those for this request, under the settings of this thread or task."""
    scope = current_scope()
    catalog = scope.registry._catalog()
    try:
        layers: InferredLayers | None = scope.memo.get((catalog, environment(), backend))
    except TypeError:
        layers = scope.memo.get((catalog, environment(), tuple(map(str, backend)))) if type(backend) is list else None
    if layers is None:
        layers = InferredLayers(scope.registry, capture_request(catalog, backend))
        scope.memo.setdefault((catalog, environment(), freeze(backend)), layers)
    return layers


def needs_of(call: Call) -> tuple[str, ...]:
    """What a backend must be able to do for these tensors."""
    tracking = torch.is_grad_enabled()
    needs = ["grad"] if tracking and (call.q.requires_grad or call.k.requires_grad or call.v.requires_grad) else []
    for option in CALL_OPTIONS:
        value = getattr(call, option.name)
        if option.feature and value is not option.off and (option.off is None or value):
            needs.append(option.feature)
            if option.gradient and tracking and getattr(value, "requires_grad", False):
                needs.append(option.gradient)
    return tuple(needs)
