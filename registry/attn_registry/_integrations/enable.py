"""One line that sends a model's attention through the registry."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import nn

from .._data.errors import AttentionError
from .._data.selection import Selection
from .._registry.registry import Registry
from .._select.parsing import ComponentsLike, OptionsLike, RequestLike
from .._select.request import capture_request
from .._select.scope import current_scope, entered, registry_in_force
from .._select.settings import Settings
from .site import Site


class Handle:
    """What `enable` did to one model. As a context manager, it undoes that on exit."""

    def __init__(self, site: Site, restore: Callable[[], None]) -> None:
        self._site = site
        self._restore: Callable[[], None] | None = restore

    @property
    def selections(self) -> list[Selection]:
        """One for each kind of layer that has been bound so far."""
        return self._site.selections()

    def set_metadata(self, metadata: Mapping[str, Any] | None = None, /, **entries: Any) -> None:
        """Set the per-step facts that the chosen backend declares. They hold until the next such call."""
        self._site.set_metadata({**(metadata or {}), **entries})

    def disable(self) -> None:
        """Give the model back the attention that it had."""
        if self._restore is not None:
            self._restore()
            self._restore = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def __str__(self) -> str:
        lines = [f"{each.pin} for {each.spec}: {each.reason}" for each in self.selections]
        return "\n".join(lines) or "No layer is bound yet."


def enable(
    model: nn.Module,
    backend: RequestLike = None,
    components: ComponentsLike = None,
    backend_options: OptionsLike = None,
    *,
    registry: Registry | None = None,
    verify: bool | None = None,
) -> Handle:
    """Run a Llama-style Transformers model through the registry. Other models are not touched."""
    if "transformers" not in sys.modules or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        raise AttentionError(
            f"enable takes a Transformers model, not {type(model).__name__}. "
            "In a model of your own, use attn_registry.Attention for each layer."
        )
    from .transformers import install

    registry = registry_in_force(registry)
    catalog = registry._catalog()
    settings = Settings.parse(catalog, "enable", backend, components, backend_options, verify)
    with entered(settings=(settings, *current_scope().settings)):
        site = Site(registry, capture_request(catalog))
    if unreached := settings.unreached():
        raise AttentionError(" ".join([*unreached, "To choose for the whole model, pass backend=."]))
    return Handle(site, install(model, site))
