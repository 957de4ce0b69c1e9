"""What one source of settings asks for: a `use`, an `enable`, the environment or the config file."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._data.measurements import Sizes, parse_sizes
from .._data.text import did_you_mean, listed
from .._registry.catalog import Catalog
from .denials import Rules
from .parsing import chain_text, parse_chain, parse_components, parse_options
from .stored import parse_location


@dataclass(frozen=True, eq=False)
class Settings:
    """Requests stay text, so that any registry can read them."""

    source: str
    backend: str | None = None
    components: Mapping[str, str] = field(default_factory=dict)
    backend_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    verify: bool | None = None
    typical: Sizes | None = None
    #: A file, True for the user's cache folder, or False for none.
    measurements: Path | bool | None = None
    deny: Rules = ()
    #: The component keys that the layers built under these settings answer to.
    reached: set[str] = field(default_factory=set)

    @classmethod
    def parse(
        cls,
        catalog: Catalog,
        source: str,
        backend: object,
        components: object,
        backend_options: object,
        verify: bool | None,
        typical: object = None,
        measurements: object = None,
    ) -> Settings:
        chains = parse_components(catalog, components)
        parse_options(catalog, backend_options)
        options: Any = backend_options or {}
        return cls(
            source,
            chain_text(parse_chain(catalog, backend)) or None,
            {key: chain_text(chain) for key, chain in chains.items()},
            {name: dict(values) for name, values in options.items()},
            verify,
            parse_sizes(typical),
            parse_location(measurements),
        )

    def denying(self, rules: Rules) -> Settings:
        return dataclasses.replace(self, deny=rules)

    def unreached(self) -> list[str]:
        """A sentence for each component setting that no layer answered to."""
        seen = sorted({key.rpartition(".")[0] or key for key in self.reached})
        found = f"The components were {listed(seen, 'and')}." if seen else "No layer was part of a component."
        return [
            f"The setting '{request}' for component '{key}' reached no layer. {found}{did_you_mean(key, self.reached)}"
            for key, request in self.components.items()
            if key not in self.reached
        ]
