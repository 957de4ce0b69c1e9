"""Puts each phase's backend before the selector: one of the server's own, or a registered one."""

import math
from collections.abc import Iterator, Sequence

from attn_registry._data.text import listed, shown
from attn_registry._data.values import FP8_DTYPES
from attn_registry._deploy.engine import PHASES, flag_of
from attn_registry._deploy.kernels import choose
from attn_registry._deploy.registered import Effects, Served, apply_rules, choose_registered, has_preference, phase_of
from attn_registry._deploy.state import Launch
from attn_registry._models.layers import Layer
from attn_registry._registry.catalog import Target
from attn_registry.rules import Claims, GiveWay, Phase, Refuse, ServerName, Serves

from .backend_rules import RULES
from .caches import refuse_other_caches
from .flags import SKIP_SOFTMAX
from .kernels import ADAPTER, KERNELS, UNMODELLED
from .names import BASE, as_target, in_use, key_for

#: Best first.
REMEDIES = ("fa3", "flashinfer", "trtllm_mha", "trtllm_mla", "dsa", "aiter", "triton", "fa4", "torch_native")
_MIS = "--enable-mis"
# These rules say what a kernel's declaration would, in the server's own words.
_ECHOES = ("hardware", "sm120_prefill")


def serve_phases(launch: Launch, layers: Sequence[Layer], *, runner: bool) -> dict[str, Served]:
    """By phase. One that has no backend is left out, and has an error."""
    variables, served = _read_thresholds(launch), {}
    # Flags that name a backend which the server lacks are a runner's, in both phases.
    foreign = in_use(launch) - {*KERNELS, *UNMODELLED, ADAPTER, None}
    for name in PHASES:
        key = key_for(launch, name)
        backend = launch.settings[key]
        if not launch.known(key) or (backend in UNMODELLED and not runner):
            continue
        phase = phase_of(launch, name, [layer.spec for layer in _in_phase(launch, layers, name)], variables)
        if runner or backend not in KERNELS or (foreign and launch.catalog.find(backend)):
            found = _registered(launch, phase, key, backend, runner=runner)
        elif not launch.engine_named and not launch.typed(key) and has_preference(launch, phase):
            found = _registered(launch, phase, key, None, runner=False)
            if found and launch.backends[name] != backend:
                launch.edit(f"{name}_{BASE}", launch.backends[name])
        else:
            found = _own(launch, phase, key, layers)
        if found:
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
        plain = layer.spec.causal and not (layer.latent or layer.spec.chunk)
        needs |= {"multi_item"} if settings["enable_mis"] and phase == "prefill" and plain else set()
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
    for layer in layers if all(code not in _ECHOES for code, _ in found) else ():
        choice = choose(launch, [KERNELS[name]], layer.with_spec(form=phase.name, causal=layer.spec.causal))
        if choice.name is None:
            code, causes = choice.why_not()
            causes = f"For the model's sparse attention, {causes}" if layer.top_k else causes
            return [*found, (code, Refuse(causes, hint="Use --kv-cache-dtype auto" if code == "kv_dtype" else ""))]
    return found


def _own(launch: Launch, phase: Phase, key: str, layers: Sequence[Layer]) -> Served | None:
    name, typed = launch.settings[key], launch.typed(key)
    objections = _objections(launch, phase, name, layers)
    if objections and not (name := _replacement(launch, phase, key, layers)):
        whose = "" if typed else f". The server takes {launch.settings[key]} by default here"
        for code, each in objections:
            launch.refuse(code if typed else "default", each.flag or flag_of(key), each.message + whose, each.hint)
        return None
    launch.backends[phase.name] = name
    if name == "aiter" and launch.platform.arch not in ("gfx942", "gfx950"):
        message = f"AITER's attention kernels are built for gfx942 and gfx950, and may lack {launch.platform.arch}"
        launch.findings.doubt("untuned", flag_of(key), message, "If it does not start, use --attention-backend triton")
    if name == "trtllm_mha" and any(layer.spec.softcap for layer in layers):
        launch.findings.warn("softcap", flag_of(key), "trtllm_mha ignores the model's soft cap, so results differ")
    if name == "trtllm_mha" and phase.name == "decode" and launch.settings["dcp_size"] > 1:
        message = "The server accepts it, but trtllm_mha has no code that joins the ranks' partial results"
        launch.findings.warn("unsharded", "--dcp-size", message, "Use --attention-backend triton")
    target = as_target(launch, name, phase.name)
    return Served(target, _effects(launch, target, phase))


def _replacement(launch: Launch, phase: Phase, key: str, layers: Sequence[Layer]) -> str | None:
    """For a backend that gives way, or a default that a plugin or --enable-mis rules out. The flags must name it."""
    name, typed, scoring = launch.settings[key], launch.typed(key), launch.settings["enable_mis"]
    target = as_target(launch, name, phase.name)
    reasons = [each.why for each in _effects(launch, target, phase).of(GiveWay)]
    if not typed:
        reasons += [each.message for _, each in apply_rules(launch, launch.catalog.rules, target, phase).refusals]
        reasons += [f"{_MIS} requires it"] if scoring else []
    other = next((each for each in REMEDIES if reasons and not _objections(launch, phase, each, layers)), None)
    if other:
        key = key if scoring else f"{phase.name}_{BASE}"
        launch.findings.adjust(flag_of(key), name, other, reasons[0], explicit=typed)
        if not typed:
            message = f"Its default, {name}, is ruled out, so launch_args names {other}"
            launch.findings.warn("default_fails", flag_of(key), message)
        launch.edit(key, other)
    return other


def _registered(launch: Launch, phase: Phase, key: str, name: str | None, *, runner: bool) -> Served | None:
    flag, findings, adapted = flag_of(key), launch.findings, name == ADAPTER
    refuse_other_caches(launch)
    targets = [Target(each.backend.name, each.name if each.variant else None) for each in launch.catalog.candidates]
    if adapted:
        _check_adapter(launch, flag)
        effects = {target: apply_rules(launch, launch.catalog.rules, target, phase) for target in targets}
        name = launch.variable("ATTN_REGISTRY_BACKEND")
    else:
        effects = {target: _effects(launch, target, phase) for target in targets}
    yielding = [one.why for target, each in effects.items() if str(target) == name for one in each.of(GiveWay)]
    if (served := choose_registered(launch, phase, f"{name}/auto" if yielding else name, flag, effects)) is None:
        return None
    spelling = next((each.name for each in served.effects.of(ServerName)), served.target.backend)
    launch.backends[phase.name] = ADAPTER if adapted else spelling or str(served.target)
    if yielding:
        findings.adjust(flag, name, launch.backends[phase.name], yielding[0], explicit=True)
    if served.overtook:
        usual, reason = served.overtook[0], f"of a measurement: {served.overtook[1]}"
        findings.adjust(flag_of(f"{phase.name}_{BASE}"), usual, served.target.backend, reason, explicit=False)
    if spelling is None and not (runner or adapted):
        message = f"The server has no {served.target} of its own, so these flags suit only a runner that does"
        findings.warn("not_in_server", flag, message)
    return served


def _check_adapter(launch: Launch, flag: str) -> None:
    launch.findings.assumed.append("the server has the package attn-registry-sglang, and the backends that are here")
    gaps = {
        "context parallelism": launch.settings["dcp_size"] > 1 or launch.settings["attn_cp_size"] > 1,
        "sparse attention": launch.model.layers[0].top_k,
        "cross-attention": launch.model.encoder_decoder,
    }
    if asked := [gap for gap, holds in gaps.items() if holds]:
        launch.refuse("adapter", flag, f"The adapter behind {ADAPTER} does not implement {listed(asked)}")


def _record(launch: Launch, phase: Phase, served: Served) -> None:
    resolved, target, variable = launch.resolved, served.target, SKIP_SOFTMAX[phase.name]
    resolved |= {f"{phase.name}_backend": target.backend, f"{phase.name}_variant": target.variant}
    if options := served.effects.options(phase.variables):
        resolved.setdefault("backend_options", {}).setdefault(target.backend, {}).update(options)
        if not served.assessments:
            launch.findings.warn("approximate", variable, f"With it, {target.backend} skips keys, so results differ")
    if variable in phase.variables and variable not in [each.variable for each in served.effects.of(Claims)]:
        message = f"It has no effect, because {phase.name} runs on {target}"
        launch.findings.warn("no_effect", variable, message, "Unset it")
