"""The rules of SGLang's server for language models, in the order in which it applies them."""

from pathlib import Path

from attn_registry._deploy.engine import PHASES, Server, flag_of
from attn_registry._deploy.state import Launch

from . import caches, components, defaults, hybrid, pages, sparse
from .families import apply_family
from .flags import BEARS_ON_ATTENTION, RETIRED, RUNNER_FLAGS, SERVER_FLAGS
from .graphs import resolve_graphs
from .layout import check_layout, layers_on_one_rank
from .names import BASE, KEYS, in_use, read_names
from .phases import REMEDIES, serve_phases
from .speculation import check_speculation


def _server_rules(launch: Launch) -> None:
    settings = launch.settings
    settings["speculative_algorithm"] = settings["speculative_algorithm"] and settings["speculative_algorithm"].upper()
    _environment(launch)
    _common(launch, runner=False)
    read_names(launch)
    if launch.platform.kind == "cpu" and settings[BASE] is None:
        launch.findings.assumed.append("the CPU has no AMX; with it, the server takes intel_amx")
        settings[BASE] = "intel_amx"
    apply_family(launch)
    hybrid.resolve_state_cache(launch)
    defaults.deterministic(launch)
    caches.choose_for_nvfp4(launch)
    _base_backend(launch)
    pages.server_pages(launch)
    _fallbacks(launch)
    hybrid.check_linear_attention(launch)
    caches.check_cache(launch)
    _serve(launch, runner=False)
    sparse.check_kernels(launch)
    check_speculation(launch)
    components.check_vision_backend(launch)


def _runner_rules(launch: Launch) -> None:
    """SGLang's flags, with the registered backends in place of its own."""
    if launch.platform.source == "named":
        launch.findings.assumed.append(
            "each backend's packages are installed, at the versions that it was checked with"
        )
    for key in (each for each in KEYS if isinstance(launch.settings[each], list | tuple)):
        launch.settings[key] = "/".join(map(str, launch.settings[key]))
    _common(launch, runner=True)
    _serve(launch, runner=True)


def _common(launch: Launch, *, runner: bool) -> None:
    pages.default_chunk(launch)
    check_layout(launch)
    caches.resolve_dtype(launch, runner=runner)


def _serve(launch: Launch, *, runner: bool) -> None:
    if launch.settings["enable_mis"]:
        launch.change("disable_radix_cache", True, "--enable-mis scores each request whole")
        launch.change("chunked_prefill_size", -1, "--enable-mis scores each request whole")
    served = serve_phases(launch, layers_on_one_rank(launch), runner=runner)
    pages.agree_on_pages(launch, served.values())
    pages.check_chunks(launch)
    resolve_graphs(launch, served)
    components.check_components(launch, runner=runner)


def _environment(launch: Launch) -> None:
    device, kind = launch.settings["device"], launch.platform.kind
    if device and device.partition(":")[0] != kind.replace("rocm", "cuda"):
        message = f"The platform is {launch.platform.hardware}, and the server would run on another device"
        launch.findings.unknown("device", "--device", message, "Name that device in --platform")
    if old := sorted(name for name in launch.env if name.startswith("SGL_")):
        message = "SGLang 1.0 does not start if one of its variables is set under the old prefix SGL_"
        launch.findings.warn("version", old[0], message, f"Rename it to SGLANG_{old[0][4:]}")


def _base_backend(launch: Launch) -> None:
    settings = launch.settings
    prefill, decode = (settings[f"{phase}_{BASE}"] for phase in PHASES)
    settings[BASE] = prefill if prefill and prefill == decode else settings[BASE] or defaults.default_backend(launch)
    if prefill == "cutedsl_mla":
        launch.refuse("form", flag_of(f"prefill_{BASE}"), "cutedsl_mla has only a decode kernel")
    elif prefill is None and "cutedsl_mla" in (settings[BASE], decode):
        settings[f"prefill_{BASE}"] = "trtllm_mla"
    # The server checks these two even where both phases have another backend.
    families = {"trtllm_mla": (10, 11, 12), "cutedsl_mla": (10,)}.get(name := settings[BASE])
    readable = settings["kv_cache_dtype"] in ("auto", "bfloat16", "fp8_e4m3")
    if families and name not in in_use(launch) and not (launch.family in families and readable):
        launch.refuse(
            "unused", flag_of(BASE), f"{name} takes Blackwell and a bfloat16 or fp8_e4m3 cache, even if unused"
        )


def _fallbacks(launch: Launch) -> None:
    settings = launch.settings
    if settings[BASE] == "fa3" and settings["kv_cache_dtype"] == "fp8_e5m2":
        launch.change(BASE, "triton", "fa3 cannot read an fp8_e5m2 cache")
    elif settings[BASE] == "intel_amx" and not launch.typed(BASE):
        settings[BASE] = "torch_native"


SERVER = Server(
    title="SGLang 1.0.1",
    flags=SERVER_FLAGS,
    rules=_server_rules,
    model_key="model_path",
    overrides_key="json_model_override_args",
    remedies=REMEDIES,
    flag_list=Path(__file__).with_name("all_flags.txt"),
    unlisted=("--dry-run",),
    bears_on_attention=BEARS_ON_ATTENTION,
    retired=RETIRED,
)
RUNNER = Server(title="SGLang 1.0.1", flags=RUNNER_FLAGS, rules=_runner_rules, model_key="model_path")
