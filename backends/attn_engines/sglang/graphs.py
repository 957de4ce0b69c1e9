"""Each phase's CUDA graph: the flags by their precedence, and then whatever turns a graph off."""

from collections.abc import Iterator, Mapping
from typing import Any

from attn_registry import ALLOWED_BACKENDS_PER_PHASE, AttentionError
from attn_registry._data.text import did_you_mean, fold, listed, shown
from attn_registry._deploy.engine import PHASES, flag_of
from attn_registry._deploy.registered import Served
from attn_registry._deploy.state import Launch
from attn_registry._deploy.user_flags import respelt
from attn_registry._deploy.values import Reader, integer, sizes, text
from attn_registry.rules import GraphOff

_CAPTURED_MULTIMODAL = ("Gemma4", "Qwen3_5", "Qwen3VL", "KimiK25", "Cohere2Vision", "PaddleOCRVL")
_CONFIG = "--cuda-graph-config"
_SHARED: dict[str, Reader] = {"max_bs": integer(1), "bs": sizes, "tc_compiler": text}
_PREFILL = ("max_context_size", "max_seq_len", "full_prefill_max_req", "full_prefill_prefix_chunk_tokens")
_KEYS = {"decode": _SHARED, "prefill": _SHARED | dict.fromkeys(_PREFILL, integer(1))}


def _shorthands(phase: str) -> dict[str, str]:
    keys = {key: f"cuda_graph_{key}_{phase}" for key in ("backend", "max_bs", "bs")}
    extra = {"max_seq_len": "cuda_graph_max_seq_len_prefill", "max_context_size": "cuda_graph_prefill_max_context"}
    return keys | extra if phase == "prefill" else keys


def resolve_graphs(launch: Launch, served: Mapping[str, Served]) -> None:
    """Resolves, by phase, the backend and every other key that was given."""
    from_json, graphs = _read_json(launch), {}
    if from_json and from_json != launch.settings["cuda_graph_config"]:
        launch.edits["cuda_graph_config"] = from_json
    if launch.settings["disable_cuda_graph"]:
        successors = {f"disable_{phase}_cuda_graph": True for phase in PHASES}
        launch.edits |= {"disable_cuda_graph": None} | successors
        message = f"SGLang 1.0 no longer has it, so launch_args has {listed(map(flag_of, successors), 'and')}"
        launch.findings.warn("spelling", "--disable-cuda-graph", message)
    for phase in PHASES:
        # Each with the flag that set it, lowest precedence first.
        given: dict[str, tuple[str, Any]] = {}
        for key in ("disable_cuda_graph", f"disable_{phase}_cuda_graph"):
            given |= {"backend": (flag_of(key), "disabled")} if launch.settings[key] else {}
        for name, key in _shorthands(phase).items():
            if (value := launch.settings[key]) is not None and (
                name != "backend" or (value := _backend(launch, flag_of(key), phase, value))
            ):
                given[name] = flag_of(key), value
        for name, value in from_json.get(phase, {}).items():
            if name in given and given[name][1] != value:
                launch.findings.adjust(*given[name], value, f"{_CONFIG} comes first", explicit=False)
            given[name] = _CONFIG, value

        graph = graphs[phase] = {name: value for name, (_, value) in given.items()}
        flag = given["backend"][0] if "backend" in given else f"--cuda-graph-backend-{phase}"
        graph["backend"] = _final_backend(launch, phase, served.get(phase), flag, graph.get("backend"))
        if phase == "decode" and "bs" in graph:
            if "max_bs" in graph:
                launch.findings.adjust(*given["max_bs"], max(graph["bs"]), "the list of sizes sets it", explicit=False)
            graph["max_bs"] = max(graph["bs"])
        launch.resolved[f"cuda_graph_{phase}"] = graph["backend"]
    launch.resolved["cuda_graph_config"] = graphs


def _read_json(launch: Launch) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    error = launch.findings.error
    for typed, values in (launch.settings["cuda_graph_config"] or {}).items():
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
                    own |= {key: backend} if (backend := _backend(launch, _CONFIG, phase, value)) else {}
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
            launch.findings.warn("version", _CONFIG, "Only SGLang 0.5 takes tc_compiler; it was removed in 1.0")
    return found


def _backend(launch: Launch, flag: str, phase: str, typed: object) -> str | None:
    backend, allowed = fold(str(typed)), ALLOWED_BACKENDS_PER_PHASE[phase]
    if backend not in allowed:
        message = f"The graph backend {shown(typed)} for {phase} is not allowed; allowed: {', '.join(allowed)}"
        launch.findings.error("graph", flag, message, f"Use --cuda-graph-backend-{phase} {_default(launch, phase)}")
        return None
    if typed != backend:
        respelt(launch.findings, flag, repr(typed), repr(backend))
        launch.edits |= {} if flag == _CONFIG else {f"cuda_graph_backend_{phase}": backend}
    return backend


def _default(launch: Launch, phase: str) -> str:
    return "full" if phase == "decode" else "breakable" if launch.platform.kind == "cuda" else "disabled"


def _final_backend(launch: Launch, phase: str, served: Served | None, flag: str, typed: str | None) -> str:
    backend, findings, key = typed or _default(launch, phase), launch.findings, f"cuda_graph_backend_{phase}"
    automatic = list(_server_disables(launch, phase))
    needed = (
        [
            GraphOff(f"{phase} runs on {served.target}, and {each.why}", each.forced)
            for each in served.effects.of(GraphOff)
        ]
        if served
        else []
    )
    if backend == "full" and served and launch.platform.kind in ("cuda", "rocm") and not served.capturable:
        needed.append(GraphOff(f"{served.target} cannot be captured"))
        if typed and not any(each.forced for each in automatic + needed):
            findings.error("graph", flag, needed[-1].why, f"Use {flag_of(key)} breakable")
    if reasons := [each for each in automatic + needed if each.forced or typed is None]:
        findings.adjust(
            flag_of(key) if flag == _CONFIG else flag, backend, "disabled", reasons[0].why, explicit=typed is not None
        )
        if backend != "disabled" and (typed or reasons[0] in needed):
            _write(launch, phase, "disabled")
        return "disabled"
    if backend == "tc_piecewise":
        message = "Only SGLang 0.5 takes this backend: in 1.0, tc_piecewise was removed"
        findings.warn("version", flag, message, "For 1.0, use breakable")
    elif backend == "full" and phase == "prefill":
        findings.warn("experimental", flag, "The server calls full graphs in prefill experimental")
    return backend


def _write(launch: Launch, phase: str, backend: str) -> None:
    """Into the flag that has the last word."""
    config = launch.edits.get("cuda_graph_config") or launch.settings["cuda_graph_config"] or {}
    if isinstance(config.get(phase), Mapping) and config[phase].get("backend"):
        launch.edits["cuda_graph_config"] = {**config, phase: {**config[phase], "backend": backend}}
    else:
        launch.edits[f"cuda_graph_backend_{phase}"] = backend


def _server_disables(launch: Launch, phase: str) -> Iterator[GraphOff]:
    settings, architecture = launch.settings, launch.architecture
    if (base := settings["attention_backend"]) in ("torch_native", "flex_attention"):
        yield GraphOff(f"the server captures nothing where --attention-backend is {base}", forced=True)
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
        if launch.model.multimodal and not architecture.startswith(_CAPTURED_MULTIMODAL):
            yield GraphOff("the model is multimodal")
        if architecture == "DeepseekV3ForCausalLM" and launch.backends.get(phase) == "trtllm_mla":
            yield GraphOff("this model's prefill runs on trtllm_mla")
