"""What `enable` returns."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from .._batch.metadata import checked_metadata
from .._data.selection import Selection
from .._data.text import escaped
from .component import Component, declared_metadata
from .parts import Installation


class Handle:
    """What `enable` did to one model. As a context manager, it undoes that on exit. It prints as a table."""

    def __init__(
        self, components: Sequence[Component], installations: Sequence[Installation], unreached: Sequence[str]
    ) -> None:
        self._components, self._installations, self._unreached = components, installations, list(unreached)
        self._restores = [each.apply() for each in installations]

    @property
    def selections(self) -> list[Selection]:
        """One for each kind of layer that has been bound so far, for the device and dtype that it last ran in.

        A component is left out while none of its layers reaches the registry.
        """
        status = self._status()
        lapsed = {each for each, cause in status if cause} - {each for each, cause in status if not cause}
        layers = (layer for each in self._components if each not in lapsed for layer in each.bound_layers())
        return list(dict.fromkeys(each.selection for each in layers))

    @property
    def unreached(self) -> list[str]:
        """The attention in the model that does not go through the registry now, and why."""
        return [*self._unreached, *dict.fromkeys(cause for _, cause in self._status() if cause)]

    def _status(self) -> list[tuple[Component, str | None]]:
        return [layer for each in self._installations[: len(self._restores)] for layer in each.status()]

    def set_metadata(self, metadata: Mapping[str, Any] | None = None, /, **entries: Any) -> None:
        """Set per-step facts, until the next such call. Each backend gets those that it declares.

        Args:
            metadata: The facts, by name.
            **entries: The same, as keywords.

        Raises:
            AttentionError: No bound backend declares one of the names, or one that a backend requires is missing.
        """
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
        """Give the model back the attention that it had. Calling it again does nothing.

        Raises:
            AttentionError: The model was enabled again later, and that handle is still in force.
        """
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
