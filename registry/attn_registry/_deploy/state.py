"""What an engine's rules read and change, for one platform."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._data.platform import Platform
from .._models.layers import Layer, Model
from .._registry.catalog import Catalog
from .engine import flag_of
from .report import Findings
from .shell import unexpanded
from .user_flags import UserFlags


@dataclass
class Launch:
    #: The registered backends, and the plugins' rules.
    catalog: Catalog
    platform: Platform
    model: Model
    user_flags: UserFlags
    #: The server's environment.
    env: Mapping[str, str]
    #: The command or the caller names the engine. Otherwise the flags may be meant for a runner.
    engine_named: bool
    findings: Findings
    #: Every flag by key: as given, or its default, or as a rule has changed it.
    settings: dict[str, Any]
    #: The changes without which the server would not run. None drops a flag.
    edits: dict[str, Any] = field(default_factory=dict)
    #: The keys whose typed value the server replaces by itself.
    overridden: set[str] = field(default_factory=set)
    #: By phase, in the engine's spelling.
    backends: dict[str, str] = field(default_factory=dict)
    resolved: dict[str, Any] = field(default_factory=dict)

    @property
    def family(self) -> int:
        """NVIDIA's major compute capability, or 0."""
        return (self.platform.sm or 0) // 10

    @property
    def architecture(self) -> str:
        return next(iter(self.model.architectures), "")

    @property
    def layers(self) -> list[Layer]:
        """Those that the attention backend serves, with the server's dtype."""
        return [layer.with_spec(dtype=self.settings["dtype"]) for layer in self.model.layers if layer.served]

    def typed(self, key: str) -> bool:
        return self.user_flags.values.get(key) not in (None, "auto")

    def known(self, *keys: str) -> bool:
        """False if one of them is wrong or unknown, which a rule about it would only echo."""
        return self.user_flags.unreadable.isdisjoint(keys)

    def change(self, key: str, new: object, reason: str) -> None:
        """The server replaces a value."""
        if self.typed(key) and self.settings[key] != new:
            self.overridden.add(key)
        self.findings.adjust(flag_of(key), self.settings[key], new, reason, explicit=self.typed(key))
        self.settings[key] = new

    def edit(self, key: str, new: object) -> None:
        """The user must replace a value."""
        self.settings[key] = self.edits[key] = new

    def variable(self, name: str) -> str | None:
        """Its value, unless that is empty or unknown."""
        if unexpanded(value := self.env.get(name)):
            hint = "Write the value itself"
            self.findings.unknown("unexpanded", name, "Its value is known only when the command runs", hint)
            return None
        return str(value or "").strip() or None

    def enabled(self, name: str, default: bool = False) -> bool:
        value = self.variable(name)
        return default if value is None else value.lower() in ("1", "true")

    def refuse(self, code: str, flag: str, message: str, hint: str = "") -> None:
        """An error that another backend may cure. The check tries them, and adds one that does to the hint."""
        self.findings.error(code, flag, message, hint, curable=True)
