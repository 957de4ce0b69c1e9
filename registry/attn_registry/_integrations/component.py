"""One component of an enabled model: its request, and the kinds of layer that it has shown so far."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._batch.sequences import HostSequences
from .._data.errors import AttentionError
from .._data.frozen import Memo
from .._data.selection import Selection
from .._data.spec import Spec
from .._machine.resolve import device_platform
from .._registry.registry import Registry
from .._run.binding.backends import BoundLayer
from .._run.binding.inferred import InferredLayers, SpecKey
from .._run.binding.layer import SharedLayer, shared_layer
from .._run.calling.attend import attend, attend_uncached
from .._run.calling.autocast import autocast_dtype
from .._run.planning.plan import Plan
from .._select.request import Request
from .._select.select import cached_decision
from .._select.stored import source_of
from ..toolkit import Call
from .recording import RecordedLayer

_serials = itertools.count()
_live: weakref.WeakValueDictionary[str, Component] = weakref.WeakValueDictionary()


class Component(InferredLayers):
    """The attention modules of one component and role. `options` are keywords of `Spec`, such as "causal"."""

    def __init__(self, registry: Registry, request: Request) -> None:
        super().__init__(registry, request)
        self._used: dict[SharedLayer, None] = {}
        self._choices: dict[tuple[SpecKey, torch.device], Selection | None] = {}
        self.metadata: Mapping[str, Any] = {}
        self._metadata_plans: dict[SharedLayer, Plan | None] = {}
        #: Where it last ran, or was bound.
        self._place: tuple[torch.device, torch.dtype] | None = None
        #: Why some of its layers' calls have gone to torch.
        self.missed: dict[str, None] = {}
        #: The twins that take its layers' calls while it records.
        self.recorded: dict[SharedLayer, RecordedLayer] = {}
        self.recording, self._serial = False, next(_serials)
        self._forget_calls()

    def _forget_calls(self) -> None:
        """For when its calls go to other layers than before."""
        #: Stands for it in a compiled graph, which is guarded on it.
        self.token = f"{self._serial}{', recording' * self.recording}"
        _live[self.token] = self
        self.kernels.clear()
        self.set_metadata(self.metadata)

    def record(self, on: bool) -> None:
        for twin in self.recorded.values() if on else ():
            twin.clear()
        self.recording = on
        self._forget_calls()

    def follow_measurements(self, path: Path) -> None:
        """Chooses again, by that file as it is now."""
        places = [(layer.spec, *place) for layer in self._used for place in layer.bound if self._is_at(place)]
        self.request = dataclasses.replace(self.request, measurements=source_of(path))
        self._layers, self._used, self._choices, self.recorded, self._serial = Memo(), {}, {}, {}, next(_serials)
        for spec, device, dtype in places:
            self._used[layer := shared_layer(self.registry, spec, self.request)] = None
            layer.bind(device, dtype)
        self._forget_calls()

    def miss(self, layer: str, cause: str) -> None:
        if cause:
            _note_miss(self.token, f"{layer}: {cause}")

    @staticmethod
    def from_token(token: str) -> Component:
        return _live[token]

    def spec(self, key: SpecKey) -> Spec:
        return _without_usual_scale(key.spec())

    def layer(self, key: SpecKey) -> SharedLayer:
        self._used[layer := super().layer(key)] = None
        return self._twin(layer) if self.recording else layer

    def _twin(self, layer: SharedLayer) -> RecordedLayer:
        return self.recorded.get(layer) or self.recorded.setdefault(layer, RecordedLayer(layer))

    def bind(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> None:
        layer = shared_layer(self.registry, _without_usual_scale(spec.replace(dtype=dtype)), self.request)
        layer.bind(device, dtype)
        self._used[layer], self._place = None, (device, dtype)

    def require(self, spec: Spec, device: torch.device, *dtypes: torch.dtype) -> None:
        """Raises if no backend can serve a spec in any of the dtypes. It is too rough to be shown as a layer."""
        if not any(self.choice_for(spec.replace(dtype=each), device) for each in dtypes):
            self.bind(spec, device, dtypes[0])

    def choice_for(self, spec: Spec, device: torch.device) -> Selection | None:
        """What would be chosen, without binding it or raising."""
        verdict = cached_decision(self.registry._catalog(), spec, (device_platform(str(device)),), self.request).verdict
        return verdict if isinstance(verdict, Selection) else None

    def choice(self, key: SpecKey, device: torch.device) -> Selection | None:
        if (key, device) not in self._choices:
            self._choices[key, device] = self.choice_for(self.spec(key), device)
        return self._choices[key, device]

    def can(self, call: Call, options: Mapping[str, Any]) -> bool:
        """Whether some backend that the request accepts can serve this call."""
        # Under autocast, the rotary embedding may have widened q.
        key = SpecKey.of(call, options)._replace(dtype=autocast_dtype(call.q) or call.v.dtype)
        if is_compiling():
            answer: bool = _can_at_trace_time(self.token, call.q.device, *_constants(key))
            return answer
        return self.choice(key, call.q.device) is not None

    def attend(self, call: Call, options: Mapping[str, Any], plan: Plan | None = None) -> Tensor:
        if is_compiling():
            layer = _layer_at_trace_time(self.token, *_constants(SpecKey.of(call, options)))
            # The compiler cannot call a method of such a constant, as `attend` would.
            return attend_uncached(layer, call, self._metadata_plans.get(layer) if self.metadata else None)[0][0]
        if plan is None and self.metadata:
            if (layer := self.layer_for(call, options)) not in self._metadata_plans:
                self._metadata_plans[layer] = self._metadata_plan(layer, layer.bind(call.q.device, call.v.dtype))
            plan = self._metadata_plans[layer]
        out: Tensor = attend(self, call, plan, options)
        self._place = call.q.device, call.q.dtype
        return out

    def plan(self, call: Call, options: Mapping[str, Any], sequences: HostSequences) -> Plan:
        layer = self.layer_for(call, options)
        metadata = self._metadata_of(layer.bind(call.q.device, call.v.dtype)) if self.metadata else None
        return Plan(layer, sequences, metadata)

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        self.metadata, self._metadata_plans = metadata, {}
        # A compiled graph cannot make plans.
        for layer in self._used if metadata else ():
            called = self._twin(layer) if self.recording else layer
            for bound in layer.bound.values() if layer.spec.form == "dense" else ():
                self._metadata_plans[called] = self._metadata_plan(called, bound)

    def bound_layers(self) -> list[BoundLayer]:
        """Those for its present device and dtype."""
        return [each for layer in self._used for place, each in layer.bound.items() if self._is_at(place)]

    def _is_at(self, place: tuple[torch.device, torch.dtype]) -> bool:
        return self._place in (None, place)

    def _metadata_of(self, bound: BoundLayer) -> dict[str, Any]:
        """What this layer's backend declares. The rest is for other components."""
        return {name: value for name, value in self.metadata.items() if name in declared_metadata(bound)}

    def _metadata_plan(self, layer: SharedLayer, bound: BoundLayer) -> Plan | None:
        metadata = self._metadata_of(bound)
        return Plan(layer, HostSequences(), metadata) if metadata else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.registry, self.request)


def declared_metadata(bound: BoundLayer) -> list[str]:
    return [entry.name for entry in bound.chosen.declaration.metadata]


def refuse_jit_tracing() -> None:
    if not is_compiling() and torch._C._get_tracing_state():
        raise AttentionError(
            "torch.jit.trace cannot record attn-registry: a trace would keep the backend and the padding of its "
            "example inputs for all others. Use torch.compile or torch.export, or disable the handle while tracing."
        )


def _without_usual_scale(spec: Spec) -> Spec:
    """Models compute the default scale themselves, which should not make their layers look special."""
    usual = spec.scale is not None and abs(spec.scale * spec.head_size**0.5 - 1) < 1e-12
    return spec.replace(scale=None) if usual else spec


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_miss(component: str, message: str) -> None:
    """The compiler runs this while it traces."""
    _live[component].missed[message] = None


def _constants(key: SpecKey) -> list[Any]:
    *fields, pairs = key
    return [*[_constant(each) for each in fields], tuple((name, _constant(value)) for name, value in pairs)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _can_at_trace_time(component: str, device: torch.device, *key: Any) -> bool:
    return _live[component].choice(SpecKey(*key), device) is not None


def _constant(value: Any) -> Any:
    return guard_scalar(value) if isinstance(value, int | float) else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _layer_at_trace_time(component: str, *key: Any) -> SharedLayer:
    """Run by the compiler, not traced. The graph is guarded on the arguments, which fix the result."""
    # Where a graph runs is not known here, so the handle shows every bound layer from now on.
    _live[component]._place = None
    return _live[component].layer(SpecKey(*key))
