"""Each phase's CUDA graph: the flags by their precedence, and then whatever turns a graph off."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from .._data.errors import AttentionError
from .._data.rules import GraphOff
from .._data.text import did_you_mean, fold, listed, shown
from .._models.layers import Model
from .._select.assess import reassess
from .candidates import PhaseCandidate
from .flags import PHASES, flag_of
from .state import State
from .user_flags import respelt
from .values import Reader, integer, sizes, text

#: "tc_piecewise" is SGLang 0.5.19's, and gone in 1.0.
ALLOWED_BACKENDS_PER_PHASE = MappingProxyType(dict.fromkeys(PHASES, ("full", "breakable", "tc_piecewise", "disabled")))

_CONFIG = "--cuda-graph-config"
_SHARED: dict[str, Reader] = {"max_bs": integer(1), "bs": sizes, "tc_compiler": text}
_PREFILL = ("max_context_size", "max_seq_len", "full_prefill_max_req", "full_prefill_prefix_chunk_tokens")
_KEYS = {"decode": _SHARED, "prefill": _SHARED | dict.fromkeys(_PREFILL, integer(1))}


def _shorthands(phase: str) -> dict[str, str]:
    keys = {key: f"cuda_graph_{key}_{phase}" for key in ("backend", "max_bs", "bs")}
    extra = {"max_seq_len": "cuda_graph_max_seq_len_prefill", "max_context_size": "cuda_graph_prefill_max_context"}
    return keys | extra if phase == "prefill" else keys


def resolve_graphs(state: State, model: Model, chosen: Mapping[str, PhaseCandidate]) -> dict[str, dict[str, Any]]:
    """By phase, the backend and every other key that was given."""
    from_json, graphs = _read_json(state), {}
    for phase in PHASES:
        # Each with the flag that set it, lowest precedence first.
        given: dict[str, tuple[str, Any]] = {}
        for key in ("disable_cuda_graph", f"disable_{phase}_cuda_graph"):
            given |= {"backend": (flag_of(key), "disabled")} if state.settings[key] else {}
        for name, key in _shorthands(phase).items():
            if (value := state.settings[key]) is not None and (
                name != "backend" or (value := _backend(state, flag_of(key), phase, value))
            ):
                given[name] = flag_of(key), value
        for name, value in from_json.get(phase, {}).items():
            if name in given and given[name][1] != value:
                state.findings.adjust(*given[name], value, f"{_CONFIG} comes first", explicit=False)
            given[name] = _CONFIG, value

        graph = graphs[phase] = {name: value for name, (_, value) in given.items()}
        flag = given["backend"][0] if "backend" in given else f"--cuda-graph-backend-{phase}"
        graph["backend"] = _final_backend(state, model, phase, chosen.get(phase), flag, graph.get("backend"))
        if phase == "decode" and "bs" in graph:
            if "max_bs" in graph:
                state.findings.adjust(*given["max_bs"], max(graph["bs"]), "the list of sizes sets it", explicit=False)
            graph["max_bs"] = max(graph["bs"])
    return graphs


def _read_json(state: State) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    error = state.findings.error
    for typed, values in (state.settings["cuda_graph_config"] or {}).items():
        if (phase := fold(str(typed))) not in PHASES:
            error("graph", _CONFIG, f"It has the unknown phase {shown(typed)}", f"Use {listed(PHASES)}")
            continue
        if not isinstance(values, Mapping | None):
            hint = f"""Write '{{"{phase}": {{"backend": "disabled"}}}}'"""
            error("graph", _CONFIG, f"Its {phase} must be a JSON object, not {shown(values)}", hint)
            continue
        own = found.setdefault(phase, {})
        for key, value in ((fold(str(key)), value) for key, value in (values or {}).items() if value is not None):
            try:
                if key == "backend":
                    own |= {key: backend} if (backend := _backend(state, _CONFIG, phase, value)) else {}
                elif key in _KEYS[phase]:
                    own[key] = _KEYS[phase][key](f"{phase}.{key}", value)
                else:
                    keys = ["backend", *_KEYS[phase]]
                    error(
                        "graph",
                        _CONFIG,
                        f"Its {phase} has the unknown key {shown(key)}",
                        f"Use {listed(keys)}.{did_you_mean(key, keys)}",
                    )
            except AttentionError as failure:
                error("value", _CONFIG, str(failure))
        if "tc_compiler" in own:
            state.findings.warn("version", _CONFIG, "Only SGLang 0.5 takes tc_compiler; it was removed in 1.0")
    return found


def _backend(state: State, flag: str, phase: str, typed: object) -> str | None:
    backend, allowed = fold(str(typed)), ALLOWED_BACKENDS_PER_PHASE[phase]
    if backend not in allowed:
        message = f"The graph backend {shown(typed)} for {phase} is not allowed; allowed: {', '.join(allowed)}"
        state.findings.error("graph", flag, message, f"Use --cuda-graph-backend-{phase} {_default(state, phase)}")
        return None
    if typed != backend:
        respelt(state.findings, flag, repr(typed), repr(backend))
    return backend


def _default(state: State, phase: str) -> str:
    return "full" if phase == "decode" else "breakable" if state.platform.kind == "cuda" else "disabled"


def _final_backend(
    state: State, model: Model, phase: str, winner: PhaseCandidate | None, flag: str, typed: str | None
) -> str:
    backend, findings = typed or _default(state, phase), state.findings
    reasons = sorted(_reasons_to_disable(state, model, phase, winner), key=lambda each: not each.forced)
    if backend == "full" and winner and state.platform.kind in ("cuda", "rocm") and not _capturable(winner):
        reasons.append(GraphOff(f"{winner.candidate.name} cannot be captured"))
        if typed and not reasons[0].forced:
            findings.error("graph", flag, reasons[-1].why, f"Use --cuda-graph-backend-{phase} breakable")
    if reasons and (typed is None or reasons[0].forced):
        findings.adjust(
            flag if flag != _CONFIG else f"--cuda-graph-backend-{phase}",
            backend,
            "disabled",
            reasons[0].why,
            explicit=typed is not None,
        )
        return "disabled"
    if backend == "tc_piecewise":
        findings.warn(
            "version",
            flag,
            "Only SGLang 0.5 takes this backend: in 1.0, tc_piecewise was removed",
            "For 1.0, use breakable",
        )
    elif backend == "full" and phase == "prefill":
        findings.warn("experimental", flag, "The server calls full graphs in prefill experimental")
    return backend


def _capturable(winner: PhaseCandidate) -> bool:
    specs = ((each, each.setup.spec) for each in winner.assessments)
    return not any(reassess(each, spec.replace(needs=(*spec.needs, "cuda_graph"))).rejections for each, spec in specs)


def _reasons_to_disable(state: State, model: Model, phase: str, winner: PhaseCandidate | None) -> Iterator[GraphOff]:
    settings = state.settings
    for each in winner.says(GraphOff) if winner else ():
        yield GraphOff(f"{phase} runs on {winner and winner.candidate.name}, and {each.why}", each.forced)
    if settings["enable_mis"]:
        yield GraphOff("--enable-mis runs without graphs", forced=True)
    if settings["disaggregation_mode"] not in ("null", phase):
        yield GraphOff(f"a {settings['disaggregation_mode']} server runs no {phase}")
    if phase == "prefill":
        for key in ("attn_cp_size", "dcp_size", "pp_size"):
            if settings[key] > 1:
                yield GraphOff(f"{flag_of(key)} is above 1")
        if settings["enable_two_batch_overlap"]:
            yield GraphOff("--enable-two-batch-overlap is on")
        if model.multimodal:
            yield GraphOff("the model is multimodal")
