"""The selector: a pure function from backends, spec, platforms, request and measurements to a decision."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._data.findings import Note, Rejection
from .._data.frozen import FrozenMap
from .._data.measurements import Measurement
from .._data.platform import Platform
from .._data.selection import Selection, Verdict
from .._data.spec import Spec
from .._data.text import listed
from .._registry.catalog import Catalog, Target
from .assess import Assessment, assess, labelled
from .measured import Evidence
from .parsing import ANY, Chain, chain_text
from .request import Request
from .requirements import not_evaluated
from .searched import with_stored_options


@dataclass(frozen=True)
class Decision:
    #: A `Selection`, unless the walk ran out.
    verdict: Verdict
    #: The winner, and then those that take the calls beyond its limits.
    backends: tuple[Assessment, ...]
    #: What the user named ahead of the winner, and what failed to start, as keys of `verdict.rejected`.
    gave_way: frozenset[str] = frozenset()
    #: Every backend or variant that could serve and that the request accepts, best first.
    acceptable: tuple[str, ...] = ()


class _Stage(NamedTuple):
    source: str
    chain: Chain
    #: The user's own request, as opposed to the model's default or the ranking.
    demanded: bool = False


class _Match(NamedTuple):
    """A candidate that can serve, and the link of the request that accepts it."""

    assessment: Assessment
    stage: _Stage
    link: Target
    #: The candidate of higher rank that it was measured to beat.
    overtook: Assessment | None


def decide(
    catalog: Catalog,
    spec: Spec,
    platforms: tuple[Platform, ...],
    request: Request,
    failures: Mapping[str, Rejection],
    measurements: Sequence[Measurement] = (),
) -> Decision:
    """`failures` rules out candidates, by name, whose constructors have failed."""
    request = with_stored_options(catalog, spec, platforms, request, measurements)
    assessments = [assess(candidate, spec, platforms, request) for candidate in catalog.candidates]
    for index, each in enumerate(assessments):
        if failure := failures.get(each.candidate.name):
            assessments[index] = dataclasses.replace(each, rejections=(*each.rejections, failure))
    # The sort is stable and the catalog is ordered by name, so installation order never breaks a tie.
    assessments.sort(key=lambda each: -each.rank.value)

    fallback = _fallback_reason(catalog, request)
    stages = _stages(request, may_give_way=fallback is not None)
    eligible = [each for each in assessments if not each.rejections]
    evidence = Evidence(catalog, measurements, eligible, request.typical)
    matches = list(_walk(stages, eligible, evidence))
    winner = matches[0] if matches else None
    common: dict[str, Any] = {
        "spec": spec,
        "platforms": platforms,
        "component": request.component,
        "role": request.role,
        "rejected": FrozenMap(_rejected(assessments, matches, stages[0], evidence) | not_evaluated(catalog, platforms)),
    }
    if winner is None:
        return Decision(Verdict(**common, source=stages[0].source, reason=_ran_out(stages, catalog), notes=()), ())

    candidate = winner.assessment.candidate
    rivals = [each.assessment for each in matches[1:] if (each.stage, each.link) == (winner.stage, winner.link)]
    selection = Selection(
        **common,
        backend=candidate.backend.name,
        variant=winner.assessment.setup.variant,
        source=winner.stage.source,
        reason=_reason(winner, stages[0], request, fallback, _merit(winner, rivals, evidence)),
        notes=(*_notes(matches, platforms, request), *evidence.notes(winner.assessment, rivals)),
    )
    lost = [*map(catalog.target, failures), *(_skipped(winner, stages[0]) if stages[0].demanded else ())]
    gave_way = frozenset(name for target in lost for name in target if name)
    last = next((at for at, match in enumerate(matches) if not match.assessment.call_limits), len(matches))
    acceptable = tuple(match.assessment.candidate.name for match in matches)
    return Decision(selection, tuple(match.assessment for match in matches[: last + 1]), gave_way, acceptable)


def _fallback_reason(catalog: Catalog, request: Request) -> str | None:
    """Why the user's request may give way if it cannot serve; None if it may not."""
    if request.demand is None:
        return None
    named = [catalog.backends.get(link.backend) for link in request.demand.chain]
    if request.role == "cross" and any(backend and backend.sparse for backend in named):
        return "dense cross-attention fallback"
    if request.demand.level == "global" and (request.default or request.allowed):
        return "global backend fallback"
    return None


def _stages(request: Request, may_give_way: bool) -> list[_Stage]:
    stages = [_Stage(request.demand.source, request.demand.chain, demanded=True)] if request.demand else []
    if may_give_way or not stages:
        stages += [_Stage("default", request.default)] if request.default else []
        stages += [_Stage("automatic", (ANY,))]
    return stages


def _walk(stages: Sequence[_Stage], eligible: Sequence[Assessment], evidence: Evidence) -> Iterator[_Match]:
    def takes(stage: _Stage, link: Target, each: Assessment) -> bool:
        named = each.candidate.answers_to(link)
        return (named and stage.demanded) or ((named or link == ANY) and not each.opt_in)

    waiting = {each.candidate: each for each in eligible}
    for stage in stages:
        for link in stage.chain:
            # Measurements order the candidates of one link, and never the links.
            taken = [one for one in waiting.values() if takes(stage, link, one)]
            # A variant that is named comes before those that provide it, so that a pin gives it again.
            named = [one for one in taken if one.candidate.name == link.variant]
            others = [one for one in taken if one.candidate.name != link.variant]
            for each, overtook in (*evidence.ordered(named), *evidence.ordered(others)):
                yield _Match(waiting.pop(each.candidate), stage, link, overtook)


def _skipped(winner: _Match, first: _Stage) -> Chain:
    return first.chain[: first.chain.index(winner.link)] if winner.stage == first else first.chain


def _merit(winner: _Match, rivals: Sequence[Assessment], evidence: Evidence) -> str:
    """What was measured in its favour, if anything."""
    best = winner.assessment
    beaten = winner.overtook or next((each for each in rivals if evidence.beats(best, each)), None)
    return f"measured: {evidence.lead(best, beaten)}" if beaten else ""


def _reason(winner: _Match, first: _Stage, request: Request, fallback: str | None, merit: str) -> str:
    stage, link, rank = winner.stage, winner.link, winner.assessment.rank
    if link != ANY and stage.demanded:
        reason = "requested"
    elif any(len({target.backend for target in allowed}) == 1 for allowed in request.allowed):
        reason = "component constraint"
    elif link != ANY:
        reason = "the layer's default"
    else:
        reason = "" if winner.overtook else f"highest rank ({rank.value}{rank.why and ': '}{rank.why})"
    reason = "; ".join(filter(None, (reason, merit)))

    skipped = _skipped(winner, first)
    if not skipped:
        return reason
    prefix = f"{fallback}: " if first.demanded and stage != first else ""
    return f"{prefix}{chain_text(skipped)} cannot serve this layer; next: {reason}"


def _ran_out(stages: Sequence[_Stage], catalog: Catalog) -> str:
    first = stages[0]
    if not catalog.backends:
        return " ".join(["no backend is registered.", *catalog.absences])
    if not first.demanded:
        return "every backend is ruled out"
    asked = f"the request '{chain_text(first.chain)}' (from {first.source}) cannot serve this layer"
    return asked if len(stages) == 1 and ANY not in first.chain else f"{asked}, and nor can any other backend"


def _notes(matches: Sequence[_Match], platforms: Sequence[Platform], request: Request) -> Iterator[Note]:
    chosen = matches[0].assessment
    candidate = chosen.candidate
    yield from chosen.notes
    otherwise = "go to the next capable backend" if len(matches) > 1 else "raise an error"
    for limit in chosen.call_limits:
        yield Note(limit.code, f"{limit.message}; other calls {otherwise}")
    if candidate.backend.approximate:
        yield Note("approximate", "its results differ from exact attention by more than rounding")
    if unused := sorted(request.options.keys() - {part.name for part in candidate.parts}):
        yield Note("unused_options", f"the options for {listed(unused, 'and')} have no effect on {candidate.name}")
    seen = chosen.setup.platform
    packages = [package.distribution for part in candidate.parts for package in part.packages]
    if packages and any(platform.source == "named" for platform in platforms):
        versions = listed((f"{name} {seen.version(name)}" for name in packages), "and")
        yield Note("assumed", f"on a named platform, {versions} is assumed to be installed")


def _rejected(
    assessments: Sequence[Assessment], matches: Sequence[_Match], first: _Stage, evidence: Evidence
) -> dict[str, tuple[Rejection, ...]]:
    winner = matches[0] if matches else None
    runners_up = {match.assessment.candidate: match for match in matches[1:]}
    by_name: dict[str, dict[Rejection, list[str]]] = {}
    for each in assessments:
        candidate = each.candidate
        if winner and each is winner.assessment:
            continue
        found = each.rejections or (_passed_over(each, runners_up.get(candidate), winner, first, evidence),)
        alone = candidate.variant is None or (winner and candidate.backend is winner.assessment.candidate.backend)
        own = by_name.setdefault(candidate.name if alone else candidate.backend.name, {})
        for rejection in found:
            own.setdefault(rejection, []).extend([] if alone else [candidate.name])
    # What several variants have in common is said once.
    return {
        name: tuple(
            labelled(", ".join(variants), each) if variants else each for each, variants in by_name[name].items()
        )
        for name in sorted(by_name)
    }


def _passed_over(
    each: Assessment, own: _Match | None, winner: _Match | None, first: _Stage, evidence: Evidence
) -> Rejection:
    """Why a candidate that could serve was not chosen."""
    name = each.candidate.name
    if own is None or winner is None:
        asked = chain_text(first.chain)
        return each.opt_in or Rejection(
            "not_requested",
            f"could serve, but the request is '{asked}'",
            f"Request '{name}', or '{asked}/auto' to allow a fallback.",
        )
    best, hint = winner.assessment, f"Request '{name}' to use it."
    if (own.stage, own.link) != (winner.stage, winner.link):
        order = f"'{chain_text(winner.stage.chain)}' (from {winner.stage.source})"
        return Rejection("not_requested", f"could serve, but {order} puts {best.candidate.name} first", hint)
    if evidence.beats(best, each):
        return Rejection(
            "slower", f"could serve, but {best.candidate.name} did better: {evidence.lead(best, each)}", hint
        )
    if winner.overtook and each.rank.value >= best.rank.value:
        ahead = f"{best.candidate.name} was measured to beat {winner.overtook.candidate.name}, which ranks first"
        return Rejection("outranked", f"could serve, but {ahead}", hint)
    tie = ", and a tie goes by name" if each.rank.value == best.rank.value else ""
    ranks = f"{each.rank.value} against {best.rank.value} for {best.candidate.name}{tie}"
    return Rejection("outranked", f"could serve, but has rank {ranks}", hint)
