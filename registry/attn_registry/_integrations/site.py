"""One component of an enabled model: its request, and the kinds of layer that it has shown so far."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._data.selection import Selection
from .._data.spec import Spec, Window
from .._machine.resolve import device_platform
from .._registry.registry import Registry
from .._run.binder import Binder, binder_for
from .._run.binding import Binding
from .._run.call import attend
from .._run.one_off import needs_of
from .._run.plan import Plan
from .._run.sequences import Sequences
from .._run.shortcuts import signature
from .._select.request import Request
from .._select.select import cached_decision
from ..toolkit import Call

_serials = itertools.count()
_live: weakref.WeakValueDictionary[str, Site] = weakref.WeakValueDictionary()


class Kind(NamedTuple):
    """The fields of a `Spec`, cheap to build and look up at each call."""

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
    window: Window | None = None
    form: str = "dense"

    @classmethod
    def of(
        cls, call: Call, causal: bool, scale: float | None, softcap: float | None, window: Window | None = None
    ) -> Kind:
        (*_, heads, size), (*_, kv_heads, size_v) = call.q.shape, call.v.shape
        return cls(
            call.v.dtype, heads, kv_heads, size, size_v, causal, scale, softcap, call.dropout, needs_of(call), window
        )

    def spec(self) -> Spec:
        # Models compute the default scale themselves, which should not make their layers look special.
        usual = self.scale is not None and abs(self.scale * self.head_size**0.5 - 1) < 1e-12
        return Spec(**self._replace(scale=None if usual else self.scale)._asdict())


class Site:
    def __init__(self, registry: Registry, request: Request) -> None:
        self.registry, self.request = registry, request
        self._binders: dict[Kind, Binder] = {}
        self._choices: dict[tuple[Kind, torch.device], Selection | None] = {}
        self._repeats: dict[tuple[Any, ...], Binder] = {}
        self._metadata: Mapping[str, Any] = {}
        self._plans: dict[Binder, Plan | None] = {}
        #: Where it last ran, or was bound.
        self._place: tuple[torch.device, torch.dtype] | None = None
        self._serial = str(next(_serials))
        _live[self._serial] = self

    def binder(self, kind: Kind) -> Binder:
        if (binder := self._binders.get(kind)) is None:
            binder = self._binders[kind] = binder_for(self.registry, kind.spec(), self.request)
        return binder

    def bind(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> None:
        kind = Kind._make(getattr(spec, name) for name in Kind._fields)
        self.binder(kind._replace(dtype=dtype)).bind(device, dtype)
        self._place = device, dtype

    def choice(self, kind: Kind, device: torch.device) -> Selection | None:
        """What would be chosen, without binding it or raising."""
        if (kind, device) not in self._choices:
            platforms = (device_platform(str(device)),)
            verdict = cached_decision(self.registry._catalog(), kind.spec(), platforms, self.request).verdict
            self._choices[kind, device] = verdict if isinstance(verdict, Selection) else None
        return self._choices[kind, device]

    def repeat(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Tensor:
        """A call with nothing but these, which is most of them. While decoding, every microsecond here shows."""
        if (shapes := signature(q, k, v)) is None or self._metadata:
            call = Call(q, k, v)
            return self.attend(Kind.of(call, causal, scale, None), call)
        key = (q.shape[2:], v.shape[2:], v.dtype, causal, scale)
        if (binder := self._repeats.get(key)) is not None and (known := binder.shortcuts.get(shapes)) is not None:
            self._place = known[1:]
            return known.run(q, k, v)
        kind = Kind.of(call := Call(q, k, v), causal, scale, None)
        self._repeats[key] = self.binder(kind)
        return self.attend(kind, call)

    def attend(self, kind: Kind, call: Call, plan: Plan | None = None) -> Tensor:
        if torch.compiler.is_compiling():
            fixed = [guard_scalar(each) if isinstance(each, int | float) else each for each in kind]
            binder = _binder_at_trace_time(self._serial, *fixed)
            out = attend(binder, call, self._plans.get(binder) if self._metadata else None)
        else:
            binder = self.binder(kind)
            if plan is None and self._metadata:
                if binder not in self._plans:
                    self._plans[binder] = self.plan(kind, Sequences(), call.q.device, only_for_metadata=True)
                plan = self._plans[binder]
            out = attend(binder, call, plan)
            self._place = call.q.device, call.q.dtype
        assert isinstance(out, Tensor)
        return out

    def plan(
        self, kind: Kind, sequences: Sequences, device: torch.device, only_for_metadata: bool = False
    ) -> Plan | None:
        """With the metadata that this kind's backend declares. The rest is for other components."""
        binder = self.binder(kind)
        declared = declared_metadata(binder.bind(device, kind.dtype)) if self._metadata else ()
        metadata = {name: value for name, value in self._metadata.items() if name in declared}
        return None if only_for_metadata and not metadata else Plan(binder, sequences, metadata, None)

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        self._metadata, self._plans = metadata, {}
        # A compiled graph cannot make plans.
        for kind, binder in self._binders.items():
            for binding in binder.bindings() if kind.form == "dense" else ():
                self._plans[binder] = self.plan(kind, Sequences(), binding.device, only_for_metadata=True)

    def bindings(self) -> list[Binding]:
        """Those for its present device and dtype."""
        binders = dict.fromkeys(self._binders.values())
        found = [(binder, each) for binder in binders for each in binder.bindings()]
        return [each for binder, each in found if self._place is None or each is binder.bound(*self._place)]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.registry, self.request)


def declared_metadata(binding: Binding) -> list[str]:
    return [entry.name for entry in binding.routes[0].pick.candidate.backend.metadata]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _binder_at_trace_time(site: str, *kind: Any) -> Binder:
    """Run by the compiler, not traced. The graph is guarded on the arguments, which fix the result."""
    # Where a graph runs is not known here, so the handle shows every binding from now on.
    _live[site]._place = None
    return _live[site].binder(Kind(*kind))
