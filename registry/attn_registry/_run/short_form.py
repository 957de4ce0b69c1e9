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
    """What `get_attn_backend` returns.

    Attributes:
        name: The backend's.
        selection: The whole choice, with its reasons.
    """

    name: str
    selection: Selection
    _member: StrEnum

    def get_enum(self) -> StrEnum:
        """The backend's member of `AttentionBackendEnum`."""
        return self._member


def get_attn_backend(
    head_size: int,
    dtype: torch.dtype | str,
    supported_attention_backends: Iterable[str] | None = None,
    selected_attention_backend: RequestLike = None,
    *,
    registry: Registry | None = None,
) -> ChosenBackend:
    """Choose and construct the backend for a plain dense layer on this machine, with SGLang's arguments.

    Args:
        head_size: The size of a head.
        dtype: The layer's.
        supported_attention_backends: The only backends that the layer can use. Empty allows all.
        selected_attention_backend: The user's request.
        registry: A private registry to use in place of the one in force.

    Returns:
        The backend, whose constructor has been seen to work.

    Raises:
        NoBackendError: No backend that the request accepts can serve such a layer.
    """
    registry = registry_in_force(registry)
    catalog = registry._catalog()
    # As in SGLang, an empty set allows everything.
    request = capture_request(catalog, selected_attention_backend, allowed=supported_attention_backends or None)
    spec = Spec(num_heads=1, head_size=head_size, dtype=dtype)
    _, selection, _ = construct(catalog, spec, resolve_platforms(None), request)
    return ChosenBackend(selection.backend, selection, registry.enum(selection.backend))
