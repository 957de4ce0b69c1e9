"""A hashable mapping, and a bounded memo to key by such values."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from .locks import fork_safe_lock

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class FrozenMap(Mapping[str, V]):
    __slots__ = ("_items",)

    def __init__(self, items: Mapping[str, V] | Iterable[tuple[str, V]] = ()) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def freeze(value: Any) -> Any:
    """`value` with its lists, sets and mappings made hashable."""
    if isinstance(value, Mapping):
        return FrozenMap({key: freeze(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return tuple(freeze(item) for item in value)
    return frozenset(value) if isinstance(value, set) else value


def set_fields(instance: object, **values: object) -> None:
    """Store normalised values on a frozen dataclass, while it is being built."""
    vars(instance).update(values)


class Memo(Generic[K, V]):
    """A cache that forgets its oldest entry when full. Every thread gets the same value for a key."""

    def __init__(self, limit: int = 4096) -> None:
        self._values: dict[K, V] = {}
        self._limit = limit
        self._lock = fork_safe_lock()
        self.get: Callable[[K], V | None] = self._values.get

    def __len__(self) -> int:
        return len(self._values)

    def setdefault(self, key: K, value: V) -> V:
        with self._lock:
            if key not in self._values and len(self._values) >= self._limit:
                del self._values[next(iter(self._values))]
            return self._values.setdefault(key, value)

    def put(self, key: K, value: V) -> None:
        with self._lock:
            self._values.pop(key, None)
        self.setdefault(key, value)

    def fetch(self, key: K, compute: Callable[[], V]) -> V:
        # Computed outside the lock: plugins' code may import modules, or call back into us.
        value = self._values.get(key)
        return self.setdefault(key, compute()) if value is None else value
