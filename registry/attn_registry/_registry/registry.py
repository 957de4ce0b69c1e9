"""The changing set of backends, and the default one that installed plugins join."""

from __future__ import annotations

import threading
from enum import StrEnum
from typing import Any

from .._data.contract import Backend
from .._data.errors import AttentionError, PluginError
from .._data.locks import fork_safe_lock
from .catalog import Catalog
from .plugins import Installed, Plugin, PluginFailure, clash_message, load_installed, read_plugin


class Registry:
    """A set of backends, with caches that it shares with no other.

    Args:
        installed: Start with the installed plugins, which load on first use. With False it starts empty.
    """

    def __init__(self, *, installed: bool = True) -> None:
        self._lock = fork_safe_lock()
        self._installed: Installed | None = None if installed else Installed()
        self._loading = threading.local()
        self._plugins: list[Plugin] = []
        self._current: Catalog | None = None
        self._enum: type[StrEnum] | None = None

    def register(self, plugin: object) -> None:
        """Add a backend, or a plugin's backends and rules.

        Args:
            plugin: A `Backend`, or a module or object that implements the hooks.

        Raises:
            PluginError: It is malformed, or claims a name that is taken. Nothing is added then.
        """
        name = getattr(plugin, "name" if isinstance(plugin, Backend) else "__name__", type(plugin).__name__)
        try:
            new = read_plugin(plugin, name)
        except Exception as error:
            raise PluginError(f"Plugin '{name}' cannot be registered. {error}") from error
        self._load()
        with self._lock:
            for other in self._plugins:
                for taken in sorted(set(new.names).intersection(other.names)):
                    raise PluginError(clash_message(taken, [other, new]))
            self._plugins.append(new)
            self._current = self._enum = None

    def unregister(self, name: str) -> None:
        """Remove a backend. Layers that are bound to it keep it.

        Args:
            name: Any of its names.

        Raises:
            UnknownBackendError: No backend has that name.
        """
        gone = self._catalog().target(name).backend
        with self._lock:
            self._plugins = [
                kept for plugin in self._plugins if (kept := plugin.without([gone])).backends or kept.rules
            ]
            self._current = self._enum = None

    @property
    def backends(self) -> tuple[Backend, ...]:
        """The declarations, by name."""
        return tuple(self._catalog().backends.values())

    @property
    def plugin_errors(self) -> tuple[PluginFailure, ...]:
        """The installed plugins that were left out."""
        return self._catalog().failures

    @property
    def enum(self) -> type[StrEnum]:
        """A StrEnum of the registered names. It stays the same class until a backend is added or removed."""
        while (built := self._enum) is None:
            catalog = self._catalog()
            with self._lock:
                if self._enum is None and self._current is catalog:
                    self._enum = _build_enum(catalog)
        return built

    def _catalog(self) -> Catalog:
        if (current := self._current) is not None:
            return current
        installed = self._load()
        with self._lock:
            if self._current is None:
                self._current = Catalog(self._plugins, installed.failures, installed.blocked)
            return self._current

    def _forget_choices(self) -> None:
        with self._lock:
            self._current = None

    def _load(self) -> Installed:
        if self._installed is None:
            if getattr(self._loading, "active", False):
                raise PluginError(
                    "A plugin used the registry while it was being loaded. Return its backends from the "
                    "attention_backends() hook, and ask the registry nothing at import time."
                )
            # Outside the lock: a thread that is importing a plugin's module may be waiting for it.
            self._loading.active = True
            try:
                installed = load_installed()
            finally:
                self._loading.active = False
            with self._lock:
                if self._installed is None:
                    self._plugins, self._installed = list(installed.plugins), installed
        return self._installed

    def __deepcopy__(self, memo: object) -> Registry:
        return self

    def __reduce__(self) -> str:
        if self is not default_registry:
            raise AttentionError("A private Registry cannot be pickled. Register its backends in the default one.")
        return "default_registry"


default_registry = Registry()


def register_backend(plugin: object) -> None:
    """Add a backend, or a plugin's backends and rules, to the default registry of this process.

    Args:
        plugin: A `Backend`, or a module or object that implements the hooks.

    Raises:
        PluginError: It is malformed, or claims a name that is taken. Nothing is added then.
    """
    default_registry.register(plugin)


def unregister_backend(name: str) -> None:
    """Remove a backend from the default registry of this process. Layers that are bound to it keep it.

    Args:
        name: Any of its names.

    Raises:
        UnknownBackendError: No backend has that name.
    """
    default_registry.unregister(name)


def _build_enum(catalog: Catalog) -> type[StrEnum]:
    class Base(StrEnum):
        @classmethod
        def _missing_(cls, value: object) -> Base:
            return cls(catalog.target(value).backend)

        def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
            return _enum_member, (self.value,)

    members = {name.upper(): name for name in catalog.backends}
    factory: Any = Base
    built: type[StrEnum] = factory("AttentionBackendEnum", members, module="attn_registry")
    return built


def _enum_member(value: str) -> str:
    """What a pickled member becomes: today's member, or the plain name if that backend is absent here."""
    return default_registry.enum.__members__.get(value.upper(), value)
