"""Which backends to verify, and where."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._data.contract import Backend
from .._data.findings import Rejection
from .._data.frozen import freeze
from .._data.platform import Platform
from .._data.spec import Spec
from .._data.text import listed
from .._machine.detect import detect_platforms
from .._machine.resolve import device_platform
from .._registry.catalog import Candidate, Catalog
from .._select.assess import Assessment, assess, labelled
from .._select.config import deny_rules
from .._select.denials import Rules
from .._select.listing import unusable_because
from .._select.machine import with_imports_tried
from .._select.parsing import OptionsLike, examples, parse_options
from .._select.request import Request, given_options

_ANY_SPEC = Spec(num_heads=1, head_size=64, dtype="float32")


class Placement(NamedTuple):
    candidate: Candidate
    device: str
    options: dict[str, Any]
    #: Any assessment of it there, or None if it cannot run.
    seed: Assessment | None
    notes: list[str]
    #: It should run here: it was named, or it is installed for this hardware.
    expected: bool


def placements(
    catalog: Catalog, names: Iterable[str] | None, device: str | None, backend_options: OptionsLike
) -> tuple[Sequence[Platform], list[Placement]]:
    """The devices that were considered, and a place for each candidate that answers to the names."""
    targets = [catalog.target(name) for name in (catalog.backends if names is None else names)]
    given, deny = given_options(catalog, backend_options), deny_rules(catalog)
    devices = detect_platforms() if device is None else [device_platform(str(device))]
    platforms, found = with_imports_tried(catalog, devices, deny), []
    for candidate in (each for each in catalog.candidates if any(map(each.answers_to, targets))):
        platform, reasons = _place(candidate, platforms, deny)
        expected = names is not None or not reasons or any(each.code.startswith("broken") for each in reasons)
        options, seed = _options_for(candidate, given), None
        reasons = reasons or list(_lacking_values(candidate.backend, options))
        notes = [str(labelled(candidate.name, each) if candidate.variant else each) for each in reasons]
        if not reasons:
            request = Request(options=freeze(parse_options(catalog, {candidate.name: options})), deny=deny)
            seed = assess(candidate, _ANY_SPEC, [platform], request)
            if candidate.backend.approximate and candidate.backend.tolerance is None:
                notes = ["is approximate and states no tolerance, so its numbers were only checked to be finite"]
        found.append(Placement(candidate, platform.device, options, seed, notes, expected))
    return platforms, found


def _place(candidate: Candidate, platforms: Sequence[Platform], deny: Rules) -> tuple[Platform, list[Rejection]]:
    """The first platform that it can run on; or else the first of all, and why not."""
    found = [(platform, unusable_because(candidate, platform, deny)) for platform in platforms]
    return next((pair for pair in found if not pair[1]), found[0])


def _options_for(candidate: Candidate, given: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    own = {name: value for part in candidate.parts for name, value in given.get(part.name, {}).items()}
    return examples(candidate.backend.options) | own


def _lacking_values(backend: Backend, options: Mapping[str, Any]) -> Iterable[Rejection]:
    lacking = [each.name for each in backend.options if each.required and each.name not in options]
    lacking += [each.name for each in backend.metadata if each.required and each.example is None]
    if lacking:
        yield Rejection("option", f"needs a value for {listed(lacking, 'and')}", "Give each Option an example.")
