"""What `enable` returns."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from .._batch.metadata import checked_metadata
from .._data.errors import AttentionError
from .._data.measurements import duration
from .._data.selection import Selection
from .._data.text import escaped
from .component import Component, declared_metadata
from .parts import Installation
from .recording import Usage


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
        """The attention in the model that does not go through the registry now, and why.

        What only a call can show, such as that it asks for the attention weights, is here once there has been one.
        """
        missed = [cause for each in self._components for cause in each.missed] if self._restores else []
        return [*self._unreached, *dict.fromkeys([*(cause for _, cause in self._status() if cause), *missed])]

    @contextmanager
    def record(self) -> Iterator[Self]:
        """Count and time the model's attention calls, from any thread, in place of an earlier recording.

        On a GPU each call is waited for, which slows the model. A compiled model compiles once more for this.

        Returns:
            A context manager. Afterwards `usage` and the handle's table have the figures, and `tune` takes the handle.

        Raises:
            AttentionError: On entry, if the handle is recording already.
        """
        if any(each.recording for each in self._components):
            raise AttentionError("This handle is recording already. Leave that block first.")
        for component in self._components:
            component.record(True)
        try:
            yield self
        finally:
            for component in self._components:
                component.record(False)

    @property
    def usage(self) -> list[Usage]:
        """What `record` saw: an entry for each kind of layer and each backend that ran it, the longest first."""
        found: dict[tuple[Selection, str], Usage] = {}
        for twin in (twin for each in self._components for twin in list(each.recorded.values())):
            for own in twin.usage():
                # Layers that are shown as one kind may be two, as one that is built in float32 and one in autocast's.
                if (other := found.get(key := (own.selection, own.backend))) is not None:
                    calls, seconds = own.calls + other.calls, own.seconds + other.seconds
                    sizes = tuple(dict.fromkeys(other.sizes + own.sizes))
                    own = dataclasses.replace(own, calls=calls, seconds=seconds, sizes=sizes)
                found[key] = own
        return sorted(found.values(), key=lambda each: -each.seconds)

    def _follow_measurements(self, path: Path) -> None:
        for component in self._components:
            component.follow_measurements(path)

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
        rows = self._usage_rows() if self.usage else self._selection_rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = [">" if each in ("Calls", "Time", "Share") else "<" for each in rows[0]]
        line = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
        lines = [line.format(*row).rstrip() for row in rows]
        missed = (f"Not reached: {escaped(each)}" for each in self.unreached)
        return "\n".join([*(lines if rows[1:] else ["No layer is bound yet."]), *missed])

    def _selection_rows(self) -> list[tuple[str, ...]]:
        rows = [(*_layer_cells(each), each.pin, escaped(each.reason)) for each in self.selections]
        return [("Component", "Layer", "Backend", "Reason"), *rows]

    def _usage_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("Component", "Layer", "Backend", "Calls", "Time", "Share", "Reason")]
        usage, selections = self.usage, self.selections
        total = sum(each.seconds for each in usage) or 1.0
        for each in usage:
            chosen = each.selection.variant or each.selection.backend
            reason = each.selection.reason if each.backend == chosen else f"the calls were beyond {chosen}'s limits"
            figures = f"{each.calls:,}", duration(each.seconds), f"{each.seconds / total:.0%}"
            rows.append((*_layer_cells(each.selection), each.backend, *figures, escaped(reason)))
        idle = [each for each in selections if all(each != one.selection for one in usage)]
        return rows + [(*_layer_cells(each), each.pin, "0", "-", "-", escaped(each.reason)) for each in idle]


def _layer_cells(selection: Selection) -> tuple[str, str]:
    return escaped(selection.component or "-") + ".cross" * (selection.role == "cross"), str(selection.spec)
