"""Puts each phase's backend before the selector: one of the server's own, or a registered one."""

import math
from collections.abc import Iterator, Mapping, Sequence

from attn_registry._data.text import shown
from attn_registry._data.values import FP8_DTYPES
from attn_registry._deploy.engine import PHASES, flag_of
from attn_registry._deploy.kernels import choose
from attn_registry._deploy.registered import Effects, Served, apply_rules, choose_registered, phase_of
from attn_registry._deploy.state import Launch
from attn_registry._models.layers import Layer
from attn_registry._registry.catalog import Target
from attn_registry.rules import Claims, GiveWay, Phase, Refuse, ServerName, Serves

from .backend_rules import RULES
from .caches import refuse_other_caches
from .flags import SKIP_SOFTMAX
from .kernels import ADAPTER, KERNELS, UNMODELLED
from .names import BASE, as_target, key_for

#: Best first.
REMEDIES = ("fa3", "trtllm_mha", "trtllm_mla", "dsa", "aiter", "flashinfer", "triton", "fa4", "torch_native")
_MIS = "--enable-mis"
# A rule that says the same as a kernel's declaration says it better.
_ECHOES = ("hardware", "sm120_prefill")


def serve_phases(launch: Launch, layers: Sequence[Layer], *, runner: bool) -> dict[str, Served]:
    """By phase. One that has no backend is left out, and has an error."""
    variables, served = _read_thresholds(launch), {}
    for name in PHASES:
        key = key_for(launch, name)
        if not launch.known(key) or (launch.settings[key] in UNMODELLED and not runner):
            continue
        own = launch.settings[key] in KERNELS and not runner
        phase = phase_of(launch, name, [layer.spec for layer in _in_phase(launch, layers, name)], variables)
        if found := _own(launch, phase, key, layers) if own else _registered(launch, phase, key, runner):
            served[name] = found
            _record(launch, phase, found)
    return served


def _read_thresholds(launch: Launch) -> dict[str, float]:
    found = {}
    for name in SKIP_SOFTMAX.values():
        try:
            value = float(launch.variable(name) or 0)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            message = f"{shown(launch.env[name])} is not a valid float of at least 0"
            launch.findings.error("value", name, message, "Write a number, or unset it")
        elif value:
            found[name] = value
    return found


def _in_phase(launch: Launch, layers: Sequence[Layer], phase: str) -> Iterator[Layer]:
    settings = launch.settings
    cache = settings["kv_cache_dtype"] if settings["kv_cache_dtype"] in FP8_DTYPES else None
    for layer in layers:
        needs = {*layer.spec.needs}
        needs |= {"multi_item"} if settings["enable_mis"] and phase == "prefill" and layer.spec.causal else set()
        # The ranks' partial results are joined through it.
        needs |= {"lse"} if settings["dcp_size"] > 1 and phase == "decode" else set()
        yield layer.in_form(phase, causal=layer.spec.causal, kv_dtype=cache, needs=needs)


def _effects(launch: Launch, target: Target, phase: Phase) -> Effects:
    effects = apply_rules(launch, (*RULES, *launch.catalog.rules), target, phase)
    if launch.settings["enable_mis"] and Serves(_MIS) not in effects.of(Serves):
        refusal = Refuse(f"{_MIS} requires flashinfer in both phases", _MIS, f"Drop {_MIS}")
        return Effects((*effects.named, ("serves", refusal)))
    return effects


def _objections(launch: Launch, phase: Phase, name: str, layers: Sequence[Layer]) -> list[tuple[str, Refuse]]:
    found = _effects(launch, as_target(launch, name, phase.name), phase).refusals
    if any(code in _ECHOES for code, _ in found):
        return found
    for layer in layers:
        choice = choose(launch, [KERNELS[name]], layer.with_spec(form=phase.name, causal=layer.spec.causal))
        if choice.name is None:
            code, causes = choice.why_not()
            subject = f"The model has {'sparse' if layer.top_k else 'latent'} attention, and " if layer.latent else ""
            subject = subject if code == "hardware" else ""
            return [*found, (code, Refuse(subject + causes, hint="Use --kv-cache-dtype auto" * (code == "kv_dtype")))]
    return found


def _own(launch: Launch, phase: Phase, key: str, layers: Sequence[Layer]) -> Served | None:
    name, flag = launch.settings[key], flag_of(key)
    if objections := _objections(launch, phase, name, layers):
        target, own_key = as_target(launch, name, phase.name), f"{phase.name}_{BASE}"
        # Where a rule lets it, the user's flags get another backend, since the server would not find one itself.
        yielding = [each.why for each in _effects(launch, target, phase).of(GiveWay)]
        vetoes = apply_rules(launch, launch.catalog.rules, target, phase).refusals + [
            each for each in objections if each[0] == "serves"
        ]
        reasons = yielding or [each.message for _, each in vetoes if not launch.typed(key)]
        able = (each for each in REMEDIES if not _objections(launch, phase, each, layers))
        if not reasons or (other := next(able, None)) is None:
            whose = "" if launch.typed(key) else f". The server takes {name} by default here"
            for code, each in objections:
                launch.refuse(code if launch.typed(key) else "default", each.flag or flag, each.message + whose, each.hint)
            return None
        key = BASE if launch.settings["enable_mis"] and key == BASE else own_key
        launch.findings.adjust(flag_of(key), name, other, reasons[0], explicit=launch.typed(key))
        if not launch.typed(key):
            message = f"The server would take {name} and fail, so launch_args names {other}"
            launch.findings.warn("default_fails", flag_of(key), message)
        launch.edit(key, name := other)
    launch.backends[phase.name] = name
    target = as_target(launch, name, phase.name)
    if name == "trtllm_mha" and any(layer.spec.softcap for layer in layers):
        launch.findings.warn("softcap", flag, "trtllm_mha ignores the model's soft cap, so results differ")
    return Served(target, _effects(launch, target, phase))


def _registered(launch: Launch, phase: Phase, key: str, runner: bool) -> Served | None:
    name, flag = launch.settings[key], flag_of(key)
    refuse_other_caches(launch)
    targets = (Target(each.backend.name, each.variant and each.name) for each in launch.catalog.candidates)
    effects: Mapping[Target, Effects] = {target: _effects(launch, target, phase) for target in targets}
    if name == ADAPTER:
        effects = {target: apply_rules(launch, launch.catalog.rules, target, phase) for target in effects}
        name = launch.variable("ATTN_REGISTRY_BACKEND")
        launch.findings.assumed.append("the server has the package attn-registry-sglang, and the backends that are here")
    yielding = [one.why for target, each in effects.items() if str(target) == name for one in each.of(GiveWay)]
    served = choose_registered(launch, phase, f"{name}/auto" if yielding else name, flag, effects)
    if served is None:
        return None
    spelling = next((each.name for each in served.effects.of(ServerName)), served.target.backend)
    launch.backends[phase.name] = ADAPTER if launch.settings[key] == ADAPTER else spelling or str(served.target)
    if yielding:
        launch.findings.adjust(flag, name, launch.backends[phase.name], yielding[0], explicit=True)
    if served.overtook:
        usual, lead = served.overtook
        launch.findings.adjust(f"--{phase.name}-attention-backend", usual, served.target.backend, f"of a measurement: {lead}", explicit=False)
    if spelling is None and not runner and launch.settings[key] != ADAPTER:
        message = f"The server has no {served.target} of its own, so these flags suit only a runner that does"
        launch.findings.warn("not_in_server", flag, message)
    return served


def _record(launch: Launch, phase: Phase, served: Served) -> None:
    resolved, target, variable = launch.resolved, served.target, SKIP_SOFTMAX[phase.name]
    resolved |= {f"{phase.name}_backend": target.backend, f"{phase.name}_variant": target.variant}
    if options := served.effects.options(phase.variables):
        resolved.setdefault("backend_options", {}).setdefault(target.backend, {}).update(options)
        if not served.assessments:
            launch.findings.warn("approximate", variable, f"With it, {target.backend} skips keys, so results differ")
    if variable in phase.variables and variable not in [each.variable for each in served.effects.of(Claims)]:
        launch.findings.warn("no_effect", variable, f"It has no effect, because {phase.name} runs on {target}", "Unset it")
