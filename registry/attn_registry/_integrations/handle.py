"""What `enable` returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from .._batch.metadata import checked_metadata
from .._data.selection import Selection
from .._data.text import escaped
from .component import Component, declared_metadata


class Handle:
    """What `enable` did to one model. As a context manager, it undoes that on exit."""

    def __init__(
        self, components: Sequence[Component], restores: list[Callable[[], None]], unreached: Sequence[str]
    ) -> None:
        self._components, self._restores = components, restores
        #: The attention in the model that still runs as it did, and why.
        self.unreached = list(unreached)

    @property
    def selections(self) -> list[Selection]:
        """One for each kind of layer that has been bound so far, for the device and dtype that it last ran in."""
        return list(
            dict.fromkeys(each.selection for component in self._components for each in component.bound_layers())
        )

    def set_metadata(self, metadata: Mapping[str, Any] | None = None, /, **entries: Any) -> None:
        """Set per-step facts, until the next such call. Each backend gets those that it declares."""
        given = {**(metadata or {}), **entries}
        layers = [each for component in self._components for each in component.bound_layers()]
        known = {name for each in layers for name in declared_metadata(each)}
        for bound in sorted(layers, key=lambda each: not declared_metadata(each)):
            # A name that no backend knows is an error, in the words of one that takes metadata.
            own = {
                name: value for name, value in given.items() if name in declared_metadata(bound) or name not in known
            }
            checked_metadata(bound.chosen.declaration, own)
        for component in self._components:
            component.set_metadata(given)

    def disable(self) -> None:
        """Give the model back the attention that it had."""
        while self._restores:
            self._restores[-1]()
            self._restores.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def __repr__(self) -> str:
        rows = [("Component", "Layer", "Backend", "Reason")]
        for each in self.selections:
            component = escaped(each.component or "-") + ".cross" * (each.role == "cross")
            rows.append((component, str(each.spec), each.pin, escaped(each.reason)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
            if rows[1:]
            else ["No layer is bound yet."]
        )
        return "\n".join([*lines, *(f"Not reached: {escaped(each)}" for each in self.unreached)])
