"""The backend options that `tune` has searched, as stored in its measurements."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._data.errors import AttentionError
from .._data.frozen import freeze
from .._data.measurements import Measurement, Timing
from .._data.platform import Platform
from .._data.spec import Spec
from .._registry.catalog import Candidate, Catalog
from .assess import assess
from .measured import software_of
from .parsing import check_options
from .request import Request


def with_options(request: Request, candidate: Candidate, found: Mapping[str, Any]) -> Request:
    """The request, with `found` for those of the candidate's options that the user has not set."""
    given = {name: value for part in candidate.parts for name, value in request.options.get(part.name, {}).items()}
    checked = check_options(candidate.backend.options, found, "option", candidate.backend.name)
    return dataclasses.replace(request, options=freeze({**request.options, candidate.name: checked | given}))


def stored_options(
    catalog: Catalog,
    candidate: Candidate,
    spec: Spec,
    platforms: Sequence[Platform],
    request: Request,
    runs: Sequence[Measurement],
) -> dict[str, Any]:
    """The winners of the newest search that was made with today's packages, and the user's other options."""
    for timing in (each for run in reversed(runs) for each in run.timings if _is_search(each, candidate, spec)):
        try:
            found = {name: json.loads(timing.software[f"option {name}"]) for name in timing.searched}
            assessment = assess(candidate, spec, platforms, with_options(request, candidate, found))
        except (AttentionError, KeyError, ValueError):
            continue  # Another version of the backend wrote them.
        if software_of(catalog, assessment) == timing.software:
            return found
    return {}


def with_stored_options(
    catalog: Catalog, spec: Spec, platforms: Sequence[Platform], request: Request, runs: Sequence[Measurement]
) -> Request:
    for candidate in catalog.candidates if runs else ():
        if found := stored_options(catalog, candidate, spec, platforms, request, runs):
            request = with_options(request, candidate, found)
    return request


def _is_search(timing: Timing, candidate: Candidate, spec: Spec) -> bool:
    searched = timing.name == candidate.name and timing.status == "ok" and bool(timing.searched)
    return searched and spec.page_size in (None, timing.page_size)
