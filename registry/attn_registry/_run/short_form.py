"""`get_attn_backend`, for code that was written against SGLang's selector."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

import torch

from .._data.selection import Selection
from .._data.spec import Spec
from .._machine.resolve import resolve_platforms
from .._registry.registry import Registry
from .._select.parsing import RequestLike
from .._select.request import capture_request
from .._select.scope import registry_in_force
from .binding.construct import construct


@dataclass(frozen=True)
class ChosenBackend:
    name: str
    selection: Selection
    _member: StrEnum

    def get_enum(self) -> StrEnum:
        return self._member


def get_attn_backend(
    head_size: int,
    dtype: torch.dtype | str,
    supported_attention_backends: Iterable[str] | None = None,
    selected_attention_backend: RequestLike = None,
    *,
    registry: Registry | None = None,
) -> ChosenBackend:
    """The backend for a plain dense layer on this machine. Its constructor has been seen to work."""
    registry = registry_in_force(registry)
    catalog = registry._catalog()
    # As in SGLang, an empty set allows everything.
    request = capture_request(catalog, selected_attention_backend, allowed=supported_attention_backends or None)
    spec = Spec(num_heads=1, head_size=head_size, dtype=dtype)
    _, selection, _ = construct(catalog, spec, resolve_platforms(None), request)
    return ChosenBackend(selection.backend, selection, registry.enum(selection.backend))
