"""The registered backends in a server: for a runner, or behind an engine's adapter. And the plugins' rules."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TypeVar, get_args

from .._data.errors import AttentionError
from .._data.findings import Rejection
from .._data.rules import Claims, Effect, Phase, Refuse, Rule, ServerName
from .._data.spec import Spec
from .._data.text import listed
from .._registry.catalog import Target
from .._select.assess import Assessment, assess, reassess
from .._select.cache_layout import agree_on_cache
from .._select.machine import with_software
from .._select.request import Request, capture_request
from .._select.requirements import ask
from .._select.select import cached_decision
from .._select.stored import runs_for
from .state import Launch

E = TypeVar("E")

# The notes that an operator would want to hear before start-up.
_CAVEATS = ("rounds_query", "approximate", "half_sums", "prebuilt_only", "downloads", "sm75")


@dataclass(frozen=True)
class Effects:
    """What the rules say about one backend in one phase, each with its rule's name."""

    named: tuple[tuple[str, Effect], ...] = ()

    def of(self, kind: type[E]) -> list[E]:
        return [effect for _, effect in self.named if isinstance(effect, kind)]

    @property
    def refusals(self) -> list[tuple[str, Refuse]]:
        return [(name, effect) for name, effect in self.named if isinstance(effect, Refuse)]

    def options(self, variables: Mapping[str, float]) -> dict[str, float]:
        return {each.option: variables[each.variable] for each in self.of(Claims) if each.variable in variables}


@dataclass(frozen=True)
class Served:
    """The backend of one phase."""

    target: Target
    effects: Effects
    #: One for each kind of layer, if the backend is a registered one.
    assessments: tuple[Assessment, ...] = ()
    #: The backend that a measurement put it ahead of, and why.
    overtook: tuple[str, str] | None = None

    @property
    def capturable(self) -> bool:
        specs = ((each, each.setup.spec) for each in self.assessments)
        return not any(reassess(one, spec.replace(needs=(*spec.needs, "cuda_graph"))).rejections for one, spec in specs)


def phase_of(launch: Launch, name: str, specs: Sequence[Spec], variables: Mapping[str, float]) -> Phase:
    return Phase(
        name=name,
        platform=launch.platform,
        variant=None,
        specs=tuple(specs),
        encoder_decoder=launch.model.encoder_decoder,
        settings=MappingProxyType(launch.settings),
        variables=MappingProxyType(variables),
    )


def apply_rules(launch: Launch, rules: Iterable[Rule], target: Target, phase: Phase) -> Effects:
    provided = [each.parts[-1].provides for each in launch.catalog.candidates if each.name == target.variant]
    covered = [target, Target(target.backend), *(Target(target.backend, name) for name in provided)]

    def effects() -> Iterator[tuple[str, Effect]]:
        for rule in rules:
            about = launch.catalog.find(rule.backend)
            if rule.backend in target or about in covered:
                for effect in ask(rule.apply, replace(phase, variant=target.variant), *get_args(Effect)):
                    if isinstance(effect, Rejection):
                        message = f"The rule '{rule.name}' for {rule.backend} is broken: {effect.message}"
                        effect = Refuse(message, None, effect.hint)
                    yield rule.name, effect

    return Effects(tuple(dict.fromkeys(effects())))


def has_preference(launch: Launch, phase: Phase) -> bool:
    """Whether the settings in force hold a request, or a measurement of this layer on this device."""
    asked = capture_request(launch.catalog)
    return bool(asked.demand or runs_for(asked.measurements, phase.specs[0], [launch.platform]))


def choose_registered(
    launch: Launch, phase: Phase, request: str | None, flag: str, effects: Mapping[Target, Effects]
) -> Served | None:
    """The one backend for all of a phase's layers. Without one, it reports the error."""
    catalog = launch.catalog
    options = {str(target): own for target, each in effects.items() if (own := each.options(phase.variables))}
    try:
        asked = capture_request(catalog, request, backend_options=options)
    except AttentionError as error:
        launch.findings.error("unknown_backend", flag, str(error), "Leave it out for the automatic choice")
        return None
    platforms = with_software(catalog, [launch.platform], asked.deny)
    assessed, failures = {}, {}
    for candidate in catalog.candidates:
        target = Target(candidate.backend.name, candidate.name if candidate.variant else None)
        own_layers = tuple(assess(candidate, spec, platforms, asked) for spec in phase.specs)
        assessed[candidate.name] = served = Served(target, effects.get(target, Effects()), own_layers)
        others = [one for each in own_layers[1:] for one in each.rejections if one not in own_layers[0].rejections]
        refused = [Rejection(name, f"is refused: {each.message}") for name, each in served.effects.refusals]
        if objections := refused + others:
            failures[candidate.name] = objections[0]
    decision = cached_decision(catalog, phase.specs[0], (launch.platform,), asked, failures)
    if not decision.acceptable:
        _explain(launch, phase.name, flag, asked, decision.verdict.rejected)
        return None
    winner = _first(asked, [assessed[name] for name in decision.acceptable])
    for note in (note for each in winner.assessments for note in each.notes if note.code in _CAVEATS):
        launch.findings.warn(note.code, flag, f"{winner.target}: {note.message}")
    unmeasured = cached_decision(
        catalog, phase.specs[0], (launch.platform,), replace(asked, measurements=None), failures
    )
    if (usual := _first(asked, [assessed[name] for name in unmeasured.acceptable])) is not winner:
        return replace(winner, overtook=(usual.target.backend, decision.verdict.reason.rpartition("measured: ")[2]))
    return winner


def _first(asked: Request, able: Sequence[Served]) -> Served:
    """Within one link of the request, a backend that the server lacks comes last."""
    for link in asked.demand.chain if asked.demand else ():
        if named := [each for each in able if link in (each.target, Target(each.target.backend))]:
            able = named
            break
    return min(able, key=lambda each: ServerName(None) in each.effects.of(ServerName))


def _explain(
    launch: Launch, phase: str, flag: str, asked: Request, rejected: Mapping[str, Sequence[Rejection]]
) -> None:
    chain = asked.demand.chain if asked.demand else ()
    names = [name for name in rejected if any(name in link for link in chain)] or list(rejected)
    # Of several, those for other hardware or forms say little.
    nearest = [name for name in names if not {"hardware", "form"} & {one.code for one in rejected[name]}]
    reasons = [(name, one) for name in nearest or names for one in rejected[name] if one.code != "not_requested"]
    causes = "; ".join(f"{name} {one.message}" for name, one in reasons) or "none is registered"
    subject = f"{listed(names)} cannot" if len(names) < len(rejected) else "No registered backend can"
    install = next((one.hint for _, one in reasons if one.code.startswith(("missing", "broken"))), "")
    code = reasons[0][1].code if reasons else "no_backend"
    launch.refuse(code, flag, f"{subject} serve {phase} on {launch.platform.name}: {causes}", install)


def page_objections(phases: Collection[Served], size: int) -> list[str]:
    """Why the registered backends among them cannot share a cache with pages of this size."""
    found: list[str] = []
    # Each kind of layer has a cache of its own, which both phases read.
    for readers in zip(*(each.assessments for each in phases if each.assessments), strict=True):
        sized = [reassess(each, each.setup.spec.replace(page_size=size)) for each in readers]
        refusals = [f"{each.candidate.name} {one.message}" for each in sized for one in each.rejections]
        found += refusals
        try:
            if not refusals:
                agree_on_cache([[each] for each in sized])
        except AttentionError as error:
            found.append(str(error).partition(". Request")[0])
    return list(dict.fromkeys(found))
