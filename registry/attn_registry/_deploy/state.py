"""What the rules for one platform share."""

from dataclasses import dataclass
from typing import Any

from .._data.platform import Platform
from .._registry.catalog import Catalog
from .flags import flag_of
from .report import Findings
from .user_flags import UserFlags


@dataclass
class State:
    catalog: Catalog
    platform: Platform
    user_flags: UserFlags
    findings: Findings
    #: Every flag by key: as given, or its default, or as a rule has changed it.
    settings: dict[str, Any]

    def change(self, key: str, new: object, reason: str) -> None:
        typed = self.user_flags.values.get(key) not in (None, "auto")
        self.findings.adjust(flag_of(key), self.settings[key], new, reason, explicit=typed)
        self.settings[key] = new

    def known(self, *keys: str) -> bool:
        """False if one of them is already an error, which a rule about it would only echo."""
        return self.user_flags.unreadable.isdisjoint(keys)
