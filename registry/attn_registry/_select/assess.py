"""Everything that one candidate's declaration says about one spec."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._data.contract import Capability, Rank, Setup
from .._data.findings import CallLimit, Extent, Note, Rejection
from .._data.platform import Platform
from .._data.spec import Spec
from .._data.text import listed, shown
from .._registry.catalog import Candidate
from .capabilities import (
    best_capability,
    caveats,
    host_lengths,
    needs_host_lengths,
    newer_than_contract,
    takes_device_plans,
)
from .denials import Rules, denials
from .parsing import with_defaults
from .request import Request
from .requirements import as_seen_by, ask, declaration_fault, unmet_requirements


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """Whether one candidate can serve one spec, at what rank, and with which caveats."""

    candidate: Candidate
    setup: Setup
    capability: Capability | None
    rejections: tuple[Rejection, ...]
    notes: tuple[Note, ...]
    call_limits: tuple[CallLimit, ...]
    rank: Rank
    #: Why it runs only when the user names it.
    opt_in: Rejection | None
    #: The operator's rules that it was assessed under.
    deny: Rules

    @property
    def takes_device_plans(self) -> bool:
        return takes_device_plans(self.candidate.backend.contract)

    @property
    def needs_host_lengths(self) -> bool:
        return needs_host_lengths(self.candidate.backend.contract, self.capability)

    def exceeded(self, extent: Extent) -> list[str]:
        """The messages of the call limits that these sizes are beyond."""
        return [limit.message for limit in self.call_limits if limit.exceeded(extent)]


def assess(candidate: Candidate, spec: Spec, platforms: Sequence[Platform], request: Request) -> Assessment:
    """With several platforms, the candidate must hold on each, and has its lowest rank."""
    each = [_assess_on(candidate, spec, platform, request) for platform in platforms]
    rejections = [
        *_against_request(candidate, request),
        *merge_rejections(platforms, [a.rejections for a in each]),
    ]
    return dataclasses.replace(
        each[0],
        rejections=tuple(rejections),
        notes=tuple(dict.fromkeys(note for one in each for note in one.notes)),
        call_limits=tuple({limit.message: limit for one in each for limit in one.call_limits}.values()),
        rank=min((one.rank for one in each), key=lambda rank: rank.value),
        opt_in=next((one.opt_in for one in each if one.opt_in), None),
    )


def reassess(earlier: Assessment, spec: Spec) -> Assessment:
    """The same candidate, platform and options, for another spec."""
    candidate, setup = earlier.candidate, earlier.setup
    return _assess_on(
        candidate, spec, setup.platform, Request(options={candidate.name: setup.options}, deny=earlier.deny)
    )


def merge_rejections(platforms: Sequence[Platform], found: Sequence[Sequence[Rejection]]) -> list[Rejection]:
    """One list for several platforms. What holds on some of them only says on which."""
    merged, sets = [], [set(each) for each in found]
    for rejection in dict.fromkeys(each for rejections in found for each in rejections):
        where = [platform.name for platform, own in zip(platforms, sets, strict=True) if rejection in own]
        merged.append(rejection if len(where) == len(platforms) else labelled(f"on {listed(where, 'and')}", rejection))
    return merged


def labelled(label: str, rejection: Rejection) -> Rejection:
    return dataclasses.replace(rejection, message=f"{label}: {rejection.message}")


def _assess_on(candidate: Candidate, spec: Spec, platform: Platform, request: Request) -> Assessment:
    backend = candidate.backend
    platform = as_seen_by(candidate, platform)
    given = {name: value for part in candidate.parts for name, value in request.options.get(part.name, {}).items()}
    setup = Setup(
        spec=spec,
        platform=platform,
        variant=candidate.name if candidate.variant else None,
        options=with_defaults(backend.options, given),
    )
    unmet = unmet_requirements(candidate, platform)
    unmet += [
        Rejection("option", f"needs the option '{option.name}', which is not set", "Set it in backend_options.")
        for option in backend.options
        if option.required and option.name not in given
    ]
    capability, gaps = best_capability(candidate.declared("capabilities"), spec, platform)
    gaps = gaps or list(newer_than_contract(backend.contract, spec))
    if any(each.code == "hardware" for each in unmet):
        gaps = [each for each in gaps if each.code != "hardware"]
    found: list[Rejection | Note | CallLimit] = [*unmet, *gaps, *denials(candidate, request.deny, platform, spec)]
    rank = None
    # A plugin's functions may rely on its declared hardware and packages being there.
    if capability and not unmet:
        found += [*caveats(capability, spec), *host_lengths(backend.contract, capability, spec, platform)]
        found += [each for part in candidate.parts for each in ask(part.limits, setup, Rejection, Note, CallLimit)]
        try:
            rank = None if gaps else _rank(candidate, setup)
        except (Exception, SystemExit) as error:
            found.append(declaration_fault(candidate.declared("rank"), error))
    return Assessment(
        candidate=candidate,
        setup=setup,
        capability=capability,
        rejections=tuple(each for each in found if isinstance(each, Rejection)),
        notes=tuple(each for each in found if isinstance(each, Note)),
        call_limits=tuple(each for each in found if isinstance(each, CallLimit)),
        rank=rank or Rank(0),
        opt_in=_opt_in(candidate, ranked=rank is not None),
        deny=request.deny,
    )


def _rank(candidate: Candidate, setup: Setup) -> Rank | None:
    declared = candidate.declared("rank")
    rank = declared(setup) if callable(declared) else declared
    if rank is None or isinstance(rank, Rank):
        return rank
    if not isinstance(rank, int):
        raise TypeError(f"it must return an int, a Rank or None, not {shown(rank)}")
    return Rank(rank)


def _opt_in(candidate: Candidate, ranked: bool) -> Rejection | None:
    hint = f"Request '{candidate.name}' to use it."
    if candidate.backend.approximate:
        return Rejection("approximate", "is approximate, so it is never chosen unasked", hint)
    if required := [entry.name for entry in candidate.backend.metadata if entry.required]:
        return Rejection("by_name_only", f"needs the runner to pass {listed(required, 'and')} at each step", hint)
    return None if ranked else Rejection("by_name_only", "has no rank here, so it is never chosen unasked", hint)


def _against_request(candidate: Candidate, request: Request) -> Iterator[Rejection]:
    for allowed in request.allowed:
        if not any(map(candidate.answers_to, allowed)):
            names = listed(sorted(map(str, allowed))) if allowed else "backends that are not installed"
            message = f"is not supported by this attention layer, which allows only {names}"
            yield Rejection("not_allowed", message, "Use one of those.")
    if candidate.backend.sparse and request.role == "cross":
        yield Rejection("sparse", "is sparse, so it cannot serve cross-attention", "Use a dense backend here.")
