"""What the rules for one platform share."""

from dataclasses import dataclass
from typing import Any

from .._data.platform import Platform
from .._registry.catalog import Catalog
from .flags import flag_of
from .given import Given
from .report import Notebook


@dataclass
class State:
    catalog: Catalog
    platform: Platform
    given: Given
    notebook: Notebook
    #: Every flag by key: as given, or its default, or as a rule has changed it.
    settings: dict[str, Any]

    def change(self, key: str, new: object, reason: str) -> None:
        typed = self.given.values.get(key) not in (None, "auto")
        self.notebook.adjust(flag_of(key), self.settings[key], new, reason, explicit=typed)
        self.settings[key] = new

    def known(self, *keys: str) -> bool:
        """False if one of them is already an error, which a rule about it would only echo."""
        return self.given.unreadable.isdisjoint(keys)
