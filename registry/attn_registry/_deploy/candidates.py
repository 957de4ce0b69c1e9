"""How each backend stands in one phase: the selector's word on every kind of layer, and that of its rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TypeVar, get_args

from .._data.errors import AttentionError
from .._data.findings import Rejection
from .._data.rules import Claims, Effect, Phase, Refuse, ServerName, Serves
from .._data.spec import Spec
from .._data.values import FP8_DTYPES
from .._models.layers import Model
from .._registry.catalog import Candidate
from .._select.assess import Assessment, assess
from .._select.machine import with_software
from .._select.measured import Evidence, fastest
from .._select.request import capture_request
from .._select.requirements import ask
from .._select.stored import runs_for
from .state import State

E = TypeVar("E")


@dataclass(frozen=True)
class PhaseCandidate:
    candidate: Candidate
    #: One for each kind of layer.
    assessments: tuple[Assessment, ...]
    #: Each with its rule's name.
    effects: tuple[tuple[str, Effect], ...]
    options: Mapping[str, float]

    def says(self, kind: type[E]) -> list[E]:
        return [effect for _, effect in self.effects if isinstance(effect, kind)]

    @property
    def rejections(self) -> list[Rejection]:
        return list(dict.fromkeys(each for found in self.assessments for each in found.rejections))

    @property
    def can_serve(self) -> bool:
        return not self.rejections and not self.says(Refuse)

    @property
    def server_name(self) -> str | None:
        names = self.says(ServerName)
        return names[0].name if names else self.candidate.backend.name


def phase_specs(state: State, model: Model, phase: str) -> tuple[Spec, ...]:
    settings = state.settings
    cache = settings["kv_cache_dtype"] if settings["kv_cache_dtype"] in FP8_DTYPES else None
    specs = []
    for spec in (layer.spec for layer in model.layers if layer.served):
        needs = {*spec.needs}
        needs |= {"multi_item"} if settings["enable_mis"] and phase == "prefill" and spec.causal else set()
        # The ranks' partial results are joined through it.
        needs |= {"lse"} if settings["dcp_size"] > 1 and phase == "decode" else set()
        specs.append(spec.replace(form=phase, causal=spec.causal, kv_dtype=cache, needs=needs))
    return tuple(specs)


def candidates_for(state: State, model: Model, phase: str) -> list[PhaseCandidate]:
    """Best first, by the lowest rank that each has for any kind of layer."""
    catalog, specs = state.catalog, phase_specs(state, model, phase)
    found = []
    for candidate in catalog.candidates:
        effects = tuple(_effects(state, candidate, model, phase, specs))
        claims = (effect for _, effect in effects if isinstance(effect, Claims))
        options = {
            each.option: state.user_flags.variables[each.variable]
            for each in claims
            if each.variable in state.user_flags.variables
        }
        try:
            request = capture_request(catalog, backend_options={candidate.name: options} if options else None)
        except AttentionError as error:
            if not options:
                raise
            request, effects = capture_request(catalog), (*effects, ("claims", Refuse(str(error))))
        platforms = with_software(catalog, [state.platform], request.deny)
        found.append(
            PhaseCandidate(
                candidate, tuple(assess(candidate, spec, platforms, request) for spec in specs), effects, options
            )
        )
    if state.settings["enable_mis"]:
        found = _only_those_serving("--enable-mis", found)
    # One that the server lacks comes last, whatever its rank.
    return sorted(found, key=lambda each: (each.server_name is None, -min(one.rank.value for one in each.assessments)))


def measured_best(state: State, rivals: Sequence[PhaseCandidate]) -> tuple[PhaseCandidate, str]:
    """Of those that can serve, in declared order. With it, its lead over the first, unless it is the first."""
    request = capture_request(state.catalog)
    layers = [
        Evidence(
            state.catalog, runs_for(request.measurements, own[0].setup.spec, [state.platform]), own, request.typical
        )
        for own in zip(*(each.assessments for each in rivals), strict=True)
    ]

    def leads(own: PhaseCandidate, other: PhaseCandidate) -> list[str]:
        pairs = zip(layers, own.assessments, other.assessments, strict=True)
        return [evidence.lead(a, b) for evidence, a, b in pairs if evidence.beats(a, b)]

    best = fastest(rivals, lambda own, other: bool(leads(own, other)) and not leads(other, own))
    return best, "" if best is rivals[0] else leads(best, rivals[0])[0]


def _effects(
    state: State, candidate: Candidate, model: Model, name: str, specs: tuple[Spec, ...]
) -> Iterator[tuple[str, Effect]]:
    phase = Phase(
        name=name,
        platform=state.platform,
        variant=candidate.name if candidate.variant else None,
        specs=specs,
        encoder_decoder=model.encoder_decoder,
        settings=MappingProxyType(state.settings),
        variables=MappingProxyType(state.user_flags.variables),
    )
    for rule in state.catalog.rules:
        if (target := state.catalog.find(rule.backend)) and candidate.answers_to(target):
            for effect in ask(rule.apply, phase, *get_args(Effect)):
                if isinstance(effect, Rejection):
                    effect = Refuse(
                        f"The rule '{rule.name}' for {rule.backend} is broken: {effect.message}", None, effect.hint
                    )
                yield rule.name, effect


def _only_those_serving(flag: str, found: Sequence[PhaseCandidate]) -> list[PhaseCandidate]:
    serving = [each for each in found if Serves(flag) in each.says(Serves)]
    names = " or ".join(sorted({each.candidate.backend.name for each in serving})) or "a backend that is not installed"
    refusal = ("serves", Refuse(f"{flag} requires {names} in both phases", flag, f"Drop {flag}"))
    return [
        each
        if each in serving
        else PhaseCandidate(each.candidate, each.assessments, (*each.effects, refusal), each.options)
        for each in found
    ]
