"""One enabled model's request, and the kinds of layer that it has shown so far."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._data.selection import Selection
from .._data.spec import Spec
from .._registry.registry import Registry
from .._run.binder import Binder, binder_for
from .._run.call import attend
from .._run.plan import Plan
from .._run.sequences import Sequences
from .._run.step import checked_metadata
from .._select.request import Request
from ..toolkit import Call

_serials = itertools.count()
_live: weakref.WeakValueDictionary[str, Site] = weakref.WeakValueDictionary()


class Kind(NamedTuple):
    """The fields of a dense `Spec`, cheap to build and look up at each call."""

    dtype: torch.dtype
    num_heads: int
    num_kv_heads: int
    head_size: int
    head_size_v: int
    causal: bool
    scale: float | None
    softcap: float | None
    dropout: float
    needs: tuple[str, ...]


class Site:
    def __init__(self, registry: Registry, request: Request) -> None:
        self._registry, self._request = registry, request
        self._binders: dict[Kind, Binder] = {}
        self._metadata: Mapping[str, Any] = {}
        self._plans: dict[Binder, Plan] = {}
        self._serial = str(next(_serials))
        _live[self._serial] = self

    def binder(self, kind: Kind) -> Binder:
        if kind not in self._binders:
            # Models compute the default scale themselves, which should not make their layers look special.
            usual = kind.scale is not None and abs(kind.scale * kind.head_size**0.5 - 1) < 1e-12
            spec = Spec(**kind._replace(scale=None if usual else kind.scale)._asdict())
            self._binders[kind] = binder_for(self._registry, spec, self._request)
        return self._binders[kind]

    def attend(self, kind: Kind, call: Call) -> Tensor:
        if torch.compiler.is_compiling():
            fixed = [guard_scalar(each) if isinstance(each, int | float) else each for each in kind]
            binder = _binder_at_trace_time(self._serial, *fixed)
        else:
            binder = self.binder(kind)
        if self._metadata and binder not in self._plans:
            self._plans[binder] = Plan(binder, Sequences(), self._metadata, None)
        out = attend(binder, call, self._plans[binder] if self._metadata else None)
        assert isinstance(out, Tensor)
        return out

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        for binder in self._binders.values():
            for binding in binder.bindings():
                checked_metadata(binding.routes[0], metadata)
        self._metadata, self._plans = metadata, {}

    def selections(self) -> list[Selection]:
        found = (binding.selection for binder in self._binders.values() for binding in binder.bindings())
        return list(dict.fromkeys(found))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._registry, self._request)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _binder_at_trace_time(site: str, *kind: Any) -> Binder:
    """Run by the compiler, not traced. The graph is guarded on the arguments, which fix the result."""
    return _live[site].binder(Kind(*kind))
