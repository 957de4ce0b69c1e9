"""What an enabled model's recording gives to `tune`."""

from pathlib import Path

from .._data.errors import AttentionError
from .._data.measurements import Sizes, work_of
from .._data.spec import Spec
from .._integrations.handle import Handle

# For each kind of layer. A generation runs at many sizes, and most of its time lies in a few.
_MOST_SIZES = 3


class Recorded:
    def __init__(self, handle: Handle) -> None:
        if not (usage := handle.usage):
            raise AttentionError(
                "This handle has recorded no call, so there is nothing to measure. Run the model inside "
                "`with handle.record():` first."
            )
        request, self.registry = handle._components[0].request, handle._components[0].registry
        self.options = {name: dict(values) for name, values in request.options.items()}
        #: None where the model names no file.
        self.measurements: Path | None = request.measurements.path if request.measurements else None
        #: Where most of the time went.
        self.device = usage[0].device
        self.sizes: dict[Spec, list[Sizes]] = {}
        first: dict[Spec, Spec] = {}
        for each in usage:
            # Layers that take the same time share a measurement.
            spec = first.setdefault(work_of(each.selection.spec), each.selection.spec)
            self.sizes[spec] = list(dict.fromkeys([*self.sizes.get(spec, ()), *each.sizes]))[:_MOST_SIZES]
