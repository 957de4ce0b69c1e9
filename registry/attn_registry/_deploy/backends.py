"""Which backend each phase gets, and each other part of the model."""

from collections.abc import Iterator, Mapping, Sequence

from .._data.errors import AttentionError
from .._data.findings import Rejection
from .._data.rules import Claims, GiveWay, Refuse
from .._data.selection import Selection, Verdict
from .._models.layers import ASSUMED, Layer, Model
from .._registry.catalog import Target
from .._select.parsing import ANY, Chain, chain_text, parse_chain, parse_components
from .._select.request import capture_request
from .._select.select import cached_decision
from .candidates import PhaseCandidate, candidates_for, measured_best
from .flags import PHASES, SKIP_SOFTMAX, flag_of
from .state import State
from .user_flags import respelt

_BASE = "attention_backend"
# The notes that an operator would want to hear before start-up.
_CAVEATS = ("rounds_query", "approximate", "half_sums", "prebuilt_only", "downloads", "sm75")


def choose_backends(state: State, model: Model) -> dict[str, PhaseCandidate]:
    """By phase. One that has no backend is left out, and has an error."""
    chains = dict(_read_requests(state))
    chosen = {}
    for phase in PHASES:
        key = (
            f"{phase}_{_BASE}"
            if f"{phase}_{_BASE}" in {*state.user_flags.values, *state.user_flags.unreadable}
            else _BASE
        )
        if key in chains or (key not in state.user_flags.values and state.known(key)):
            ambient = capture_request(state.catalog).demand
            chain = chains.get(key) or (ambient.chain if ambient else (ANY,))
            if key not in chains and ambient:
                state.findings.assumed.append(f"the request '{chain_text(chain)}' from {ambient.source} holds")
            if winner := _choose(state, phase, key, chain, candidates_for(state, model, phase)):
                chosen[phase] = winner
                _report_caveats(state, phase, key, winner)
    return chosen


def _read_requests(state: State) -> Iterator[tuple[str, Chain]]:
    for key in (_BASE, *(f"{phase}_{_BASE}" for phase in PHASES)):
        if key in state.user_flags.values:
            try:
                yield key, parse_chain(state.catalog, state.user_flags.values[key])
            except AttentionError as error:
                state.findings.error(
                    "unknown_backend", flag_of(key), str(error), "Leave it out for the automatic choice"
                )


def _in_order(chain: Chain, ranked: Sequence[PhaseCandidate]) -> list[PhaseCandidate]:
    def answers(each: PhaseCandidate, link: Target) -> bool:
        return each.candidate.answers_to(link) or (link == ANY and not any(one.opt_in for one in each.assessments))

    return [each for link in chain for each in ranked if answers(each, link)]


def _first_able(state: State, phase: str, chain: Chain, ranked: Sequence[PhaseCandidate]) -> PhaseCandidate | None:
    """Measurements choose within one link of the chain, and never in favour of a backend that the server lacks."""
    for link in chain:
        if able := [each for each in _in_order((link,), ranked) if each.can_serve]:
            best, lead = measured_best(state, [each for each in able if each.server_name] or able)
            old, new = (each.server_name or each.candidate.name for each in (able[0], best))
            state.findings.adjust(f"--{phase}-attention-backend", old, new, f"of a measurement: {lead}", explicit=False)
            return best
    return None


def _choose(
    state: State, phase: str, key: str, chain: Chain, ranked: Sequence[PhaseCandidate]
) -> PhaseCandidate | None:
    flag = flag_of(key)
    if (winner := _first_able(state, phase, chain, ranked)) is not None:
        typed = state.user_flags.values.get(key)
        if typed is not None and winner.server_name and typed != winner.server_name:
            respelt(state.findings, flag, repr(str(typed)), repr(winner.server_name))
        if chain == (ANY,):
            _report_passed_default(state, phase, ranked, winner)
        return winner

    asked = _in_order(chain, ranked)
    other = next((each for each in _in_order((ANY,), ranked) if each.can_serve), None)
    if other is not None and (reasons := [effect.why for each in asked for effect in each.says(GiveWay)]):
        state.findings.adjust(
            flag, chain_text(chain), other.server_name or other.candidate.name, reasons[0], explicit=True
        )
        return other
    _explain_failure(state, phase, flag, chain, asked or ranked, other)
    return None


def _report_passed_default(state: State, phase: str, ranked: Sequence[PhaseCandidate], winner: PhaseCandidate) -> None:
    """Says so where the flags or the model rule out the backend that this card usually gets."""
    plain = ASSUMED.layers[0].spec.replace(form=phase, dtype=state.settings["dtype"])
    verdict = cached_decision(state.catalog, plain, (state.platform,), capture_request(state.catalog)).verdict
    usual = next(
        (each for each in ranked if isinstance(verdict, Selection) and each.candidate.name == verdict.pin), None
    )
    if usual is None or usual.can_serve or usual.server_name is None:
        return
    flag, new = flag_of(_BASE), winner.server_name or winner.candidate.name
    causes = [each.message for each in usual.says(Refuse)] or [f"{usual.candidate.name} {usual.rejections[0].message}"]
    state.findings.adjust(f"--{phase}-attention-backend", usual.server_name, new, causes[0], explicit=False)
    if not usual.says(GiveWay):
        message = f"The server may still take its default, {usual.server_name}, and fail, so launch_args names {new}"
        state.findings.warn("default_fails", flag, message)


def _explain_failure(
    state: State, phase: str, flag: str, chain: Chain, asked: Sequence[PhaseCandidate], other: PhaseCandidate | None
) -> None:
    instead = f"{flag} {other.server_name or other.candidate.name}" if other else ""
    refusals = {(name, effect) for each in asked for name, effect in each.effects if isinstance(effect, Refuse)}
    for name, refusal in sorted(refusals, key=str) if ANY not in chain else ():
        hints = [refusal.hint.rstrip("."), instead and f"use {instead}"]
        hint = ", or ".join(filter(None, hints))
        state.findings.error(name, refusal.flag or flag, refusal.message, hint[:1].upper() + hint[1:])

    # Of several, those for other hardware or forms say little.
    nearest = [each for each in asked if not {"hardware", "form"} & {one.code for one in each.rejections}]
    reasons = [(each, one) for each in nearest or asked for one in _objections(each, ANY in chain)]
    if refusals and ANY not in chain:
        said = {
            "hardware",
            "form",
            "multi_item",
            *("kv_dtype" for _, each in refusals if each.flag == "--kv-cache-dtype"),
        }
        reasons = [(each, one) for each, one in reasons if one.code not in {*said, "skip_softmax"}]
    if reasons or not asked:
        causes = "; ".join(f"{each.candidate.name} {one.message}" for each, one in reasons) or "none is registered"
        subject = "No backend can" if ANY in chain else f"{chain_text(chain)} cannot"
        remedies = [one.hint for _, one in reasons if one.code.startswith(("missing", "broken"))][:1]
        if any(one.code == "kv_dtype" for _, one in reasons):
            remedies.append("Use --kv-cache-dtype auto.")
        hint = (
            " ".join([*([f"Use {instead}."] if other else []), *remedies]) or "Use another platform, or other settings"
        )
        state.findings.error(
            reasons[0][1].code if reasons else "no_backend",
            flag,
            f"{subject} serve {phase} on {state.platform.name}: {causes}",
            hint,
        )


def _objections(candidate: PhaseCandidate, with_refusals: bool) -> list[Rejection]:
    refusals = [Rejection("rule", f"is refused: {each.message}") for each in candidate.says(Refuse) if with_refusals]
    return candidate.rejections + refusals


def _report_caveats(state: State, phase: str, key: str, winner: PhaseCandidate) -> None:
    name, warn = winner.candidate.name, state.findings.warn
    if winner.server_name is None:
        warn(
            "not_in_server",
            flag_of(key),
            f"The server has no {name} of its own, so these flags suit only a runner that does",
        )
    for note in (note for each in winner.assessments for note in each.notes if note.code in _CAVEATS):
        warn(note.code, flag_of(key), f"{name}: {note.message}")
    variable = SKIP_SOFTMAX[phase]
    if variable in state.user_flags.variables and variable not in [each.variable for each in winner.says(Claims)]:
        warn("no_effect", variable, f"It has no effect, because {phase} runs on {name}", "Unset it")


def choose_components(state: State, model: Model) -> dict[str, str]:
    """The map as given. Each entry, and each part of the model outside the two phases, must find a backend."""
    flag = "--component-attention-backends"
    chains: dict[str, Chain] = {}
    for source in (state.settings["component_attention_backends"], state.user_flags.components):
        try:
            chains |= parse_components(state.catalog, source)
        except AttentionError as error:
            state.findings.error("components", flag, str(error))
    for layer, key in _component_layers(state, model, chains):
        request = capture_request(state.catalog, chain_text(chains[key]) if key else None, layer.component, layer.role)
        verdict = cached_decision(state.catalog, layer.spec, (state.platform,), request).verdict
        if not isinstance(verdict, Selection):
            state.findings.error(
                "components",
                flag,
                _failure(verdict, chains.get(key or "", ())),
                f"Use {flag} {key or layer.component}=auto",
            )
    return {key: chain_text(chain) for key, chain in chains.items()}


def _component_layers(state: State, model: Model, chains: Mapping[str, Chain]) -> Iterator[tuple[Layer, str | None]]:
    used = set()
    for layer in (each for each in model.layers if not each.served):
        key = next((each for each in (f"{layer.component}.{layer.role}", layer.component) if each in chains), None)
        used.add(key)
        yield layer, key
    plain = ASSUMED.layers[0].spec.replace(causal=False, num_kv_heads=32, dtype=state.settings["dtype"])
    for key in (each for each in chains if each not in used):
        component, _, role = key.partition(".")
        state.findings.assumed.append(
            f"the component '{component}' exists, and has plain dense layers of head size 128"
        )
        yield Layer(plain, 1, component, "cross" if role.endswith("cross") else "self"), key


def _failure(verdict: Verdict, chain: Chain) -> str:
    names = {link.backend for link in chain} - {ANY.backend} or verdict.rejected.keys()
    causes = [f"{name}: {each.message}" for name in sorted(names) for each in verdict.rejected.get(name, ())]
    return f"No backend can serve the component '{verdict.component}' ({verdict.spec}): {'; '.join(causes)}"
