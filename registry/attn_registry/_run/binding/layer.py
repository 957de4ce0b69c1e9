"""What all layers with one spec and one request share."""

from __future__ import annotations

import itertools
import json
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from ..._data.errors import AttentionError
from ..._data.spec import Spec
from ..._machine.resolve import device_platform
from ..._registry.registry import Registry, default_registry
from ..._select.parsing import chain_text
from ..._select.request import Request, capture_request
from ...toolkit import Call
from .backends import BoundLayer, CachedKernels
from .construct import construct
from .shapes import check_query_dtype, check_ranks


class LayerSource:
    """Says which layer a call belongs to."""

    def __init__(self, registry: Registry, request: Request) -> None:
        self.registry, self.request = registry, request
        #: Those of earlier calls without a plan.
        self.kernels: CachedKernels = {}

    def layer_for(self, call: Call, options: Mapping[str, Any]) -> SharedLayer:
        """Also checks that q, k and v are tensors of the right ranks. `options` are keywords of `Spec`."""
        raise NotImplementedError


class SharedLayer(LayerSource):
    """A spec and a captured request, with their `BoundLayer` for each device and dtype."""

    _serials = itertools.count()
    #: By token, which is how a compiled graph names its layer.
    live: ClassVar[weakref.WeakValueDictionary[str, SharedLayer]] = weakref.WeakValueDictionary()

    def __init__(self, registry: Registry, spec: Spec, request: Request) -> None:
        super().__init__(registry, request)
        self.spec = spec
        self.token = json.dumps([next(self._serials), spec.to_dict(), self._request_as_arguments()], default=repr)
        self.bound: dict[tuple[torch.device, torch.dtype], BoundLayer] = {}
        self.live[self.token] = self

    def _request_as_arguments(self) -> dict[str, Any] | None:
        request = self.request
        if self.registry is not default_registry or len(request.allowed) > 1:
            return None
        return {
            "backend": request.demand and chain_text(request.demand.chain),
            "component": request.component,
            "role": request.role,
            "allowed": sorted(map(str, request.allowed[0])) if request.allowed else None,
            "default": chain_text(request.default) or None,
            "backend_options": {name: dict(values) for name, values in request.options.items()},
            "typical": request.typical and request.typical.to_dict(),
        }

    @classmethod
    def from_token(cls, token: str) -> SharedLayer:
        """The layer that a graph names. An exported program may outlive it, so the token says how to build it again."""
        if (layer := cls.live.get(token)) is None:
            _, spec, arguments = json.loads(token)
            if arguments is None:
                raise AttentionError("This graph calls a layer of a private registry, which is gone. Keep the model.")
            request = capture_request(default_registry._catalog(), **arguments)
            layer = cls.live[token] = shared_layer(default_registry, Spec(**spec), request)
        return layer

    def layer_for(self, call: Call, options: Mapping[str, Any]) -> SharedLayer:
        check_ranks(self.spec.form, call.q, call.k, call.v)
        return self

    def bind(self, device: torch.device, dtype: torch.dtype) -> BoundLayer:
        bound = self.bound.get((device, dtype))
        if bound is None:
            check_query_dtype(dtype)
            spec, platform = self.spec.replace(dtype=dtype), device_platform(str(device))
            decision, selection, backends = construct(self.registry._catalog(), spec, (platform,), self.request)
            bound = self.bound.setdefault((device, dtype), BoundLayer(decision, selection, device, backends))
        return bound

    def __deepcopy__(self, memo: object) -> SharedLayer:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_layer, (self.registry, self.spec, self.request)


def shared_layer(registry: Registry, spec: Spec, request: Request) -> SharedLayer:
    memo = registry._catalog().memo
    layer: SharedLayer = memo.fetch(("layer", spec, request), lambda: SharedLayer(registry, spec, request))
    return layer
