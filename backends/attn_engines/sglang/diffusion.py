"""SGLang's server for diffusion models, which has its own flags, backends and selector."""

import json
from collections.abc import Iterator, Mapping

from attn_registry import Hardware, Rejection
from attn_registry._data.text import did_you_mean, fold, listed, shown
from attn_registry._deploy.engine import PHASES, Flag, Server
from attn_registry._deploy.kernels import HALF, Kernel, choose, sm
from attn_registry._deploy.state import Launch
from attn_registry._deploy.values import as_given, integer, switch, text
from attn_registry._models.diffusion import DENOISERS
from attn_registry._models.layers import ASSUMED, Layer

_MAP, _BACKEND = "--component-attention-backends", "--attention-backend"
_ALIASES = {"fa3": "fa", "fa4": "fa", "cudnn_sdpa": "torch_cudnn_sdpa"}
_RING = ("fa", "sage_attn", "aiter")
_FLOATS = (*HALF, "float32")
# Each needs a package of its own, and a model that takes it.
_SPARSE: dict[str, Hardware | str] = {
    **dict.fromkeys(("sliding_tile_attn", "video_sparse_attn", "sparse_video_gen_2_attn", "vmoba_attn"), "cuda"),
    **dict.fromkeys(("sla_attn", "sage_sla_attn", "sol_attn", "cube_sparse_attn", "video_sparse_attn_h3"), "cuda"),
    "hybrid_window_attn_h3": Hardware("cuda", sm=(80, 86, 89, 90, 100, 103, 120)),
    "sparge_attn": sm(8, 9),
    "subblock_sparse_attn": Hardware("cuda", sm=(90, 100, 120)),
}
_OTHER_DEVICES = (
    "laser_attn",
    "ascend_sparse_attn",
    "block_sparse_attn",
    "rain_fusion_attn",
    "amx_attn",
    "no_attention",
)
_OWN_PACKAGE = (*_SPARSE, "sage_attn", "sage_attn_3", "fa2")


def _flash_attention(launch: Launch, layer: Layer) -> Iterator[Rejection]:
    size = layer.spec.head_size
    if size not in range(32, 257, 32) and not (launch.family == 10 and size <= 128 and size % 8 == 0):
        yield Rejection("head_size", f"does not implement head size {size}")


KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("fa", (sm(8, 9, 10, 11, 12),), limits=_flash_attention),
        Kernel("torch_sdpa", ("cpu", "cuda", "rocm", "mps"), dtypes=_FLOATS),
        *(Kernel(name, ("cuda",)) for name in ("torch_cudnn_sdpa", "dynamic_cudnn_sdpa", "fa2", "flashinfer_fa2")),
        Kernel("sage_attn", ("cuda",), head_sizes=range(1, 129)),
        Kernel("sage_attn_3", ("cuda",)),
        Kernel("fp8_fa_sm120", (sm(12),)),
        *(Kernel(name, ("rocm",)) for name in ("aiter", "aiter_sage")),
        Kernel("aiter_quant", (Hardware("rocm", archs=("gfx942", "gfx950")),)),
        *(Kernel(name, (hardware,)) for name, hardware in _SPARSE.items()),
    )
}


def _name(launch: Launch, flag: str, typed: object) -> str | None:
    word = str(typed).strip().lower()
    if (name := _ALIASES.get(word, word)) in KERNELS:
        return name
    if name in _OTHER_DEVICES:
        launch.findings.unknown("unmodelled", flag, f"There are no rules here for the backend {name}")
    else:
        message = f"Invalid attention backend {shown(typed)} for a diffusion model.{did_you_mean(word, KERNELS)}"
        launch.findings.error("unknown_backend", flag, message, "Use fa or torch_sdpa, or leave it out")
    return None


def _entries(launch: Launch) -> dict[str, object]:
    given = launch.settings["component_attention_backends"] or {}
    if isinstance(typed := given, str):
        try:
            given = dict(json.loads(typed))
        except (ValueError, TypeError, RecursionError):
            given = {key: value for key, _, value in (each.partition("=") for each in typed.split(",") if each.strip())}
    if not isinstance(given, Mapping) or not all(given.values()):
        launch.findings.error("value", _MAP, "It must use component=backend entries", "Write as in vae=torch_sdpa")
        given = {}
    merged = {**given, **launch.user_flags.parts.get("component_attention_backends", {})}
    return {str(key).strip().replace("-", "_"): value for key, value in merged.items()}


def _component_map(launch: Launch) -> dict[str, str]:
    found, parts = {}, launch.model.config
    for key, typed in _entries(launch).items():
        component, dot, role = key.partition(".")
        if dot and fold(role) not in ("self", "cross"):
            launch.findings.error("value", _MAP, f"Invalid attention role {shown(role)}", "Use self or cross")
        elif name := _name(launch, _MAP, typed):
            found[component + dot + fold(role)] = name
        if any(each.startswith(DENOISERS) for each in parts) and component not in parts:
            launch.findings.warn("no_effect", _MAP, f"The model has no component {shown(component)}")
    return found


def _default(launch: Launch) -> str:
    platform = launch.platform
    if platform.kind == "rocm" and platform.arch != "gfx1151":
        return "aiter"
    if launch.family == 12:
        return "dynamic_cudnn_sdpa" if "RTX PRO 6000" in platform.device_name.upper() else "torch_sdpa"
    return "dynamic_cudnn_sdpa" if launch.family == 10 else "fa" if launch.family >= 8 else "torch_sdpa"


def _serve(launch: Launch, layer: Layer, name: str | None, flag: str, *, strict: bool) -> str | None:
    """`fa` becomes torch_sdpa wherever it cannot serve, even if it was asked for."""
    if name in _SPARSE and layer.role == "cross":
        name = None
    first, usual = name or _default(launch), not name or not strict
    fallbacks = {"fa": ["torch_sdpa"], "fp8_fa_sm120": ["torch_cudnn_sdpa"]}.get(first, [])
    order = dict.fromkeys([first, *fallbacks, *([_default(launch), "torch_sdpa"] if usual else [])])
    choice = choose(launch, [KERNELS[each] for each in order], layer.with_spec(dtype="bfloat16"))
    if choice.name is None:
        code, causes = choice.why_not()
        launch.findings.error(code, flag, f"For the {layer.component}, {causes}", "Use torch_sdpa, or leave it out")
    elif name and strict and choice.name != name:
        cause = f"{name} {choice.rejected[name][0].message}"
        launch.findings.adjust(flag, name, choice.name, f"for the {layer.component}, {cause}", explicit=True)
    elif choice.name in _OWN_PACKAGE:
        launch.findings.assumed.append(f"the package of {choice.name} is installed, and the model's layers take it")
    return choice.name


def _check_parallelism(launch: Launch, name: str | None, denoiser: Layer) -> None:
    settings, error = launch.settings, launch.findings.error
    ulysses, ring, gpus = settings["ulysses_degree"], settings["ring_degree"], settings["num_gpus"]
    if (ring or 1) > 1 and name not in (None, *_RING):
        error("conflict", _BACKEND, f"Ring attention takes {listed(_RING)}, not {name}", f"Use {_BACKEND} fa")
    ranks = (ulysses or 1) * (ring or 1)
    if ulysses and ring and settings["sp_degree"] not in (None, ranks):
        message = f"It must be --ulysses-degree x --ring-degree, which is {ranks}"
        error("divisible", "--sp-degree", message, f"Use --sp-degree {ranks}")
    if gpus and gpus % ranks:
        message = f"{gpus} must be divisible by --ulysses-degree x --ring-degree, which is {ranks}"
        error("divisible", "--num-gpus", message, f"Use --num-gpus {ranks}")
    if launch.model is not ASSUMED and denoiser.spec.num_heads % (ulysses or 1):
        message = f"The model's {denoiser.spec.num_heads} heads are not divisible among {ulysses} ranks"
        launch.findings.warn("divisible", "--ulysses-degree", message, "Unless the model pads them, use --ring-degree")


def _rules(launch: Launch) -> None:
    settings = launch.settings
    if settings["backend"] == "diffusers":
        launch.findings.unknown("unmodelled", "--backend", "With diffusers, that library chooses the attention backend")
        return
    name = settings["attention_backend"] and _name(launch, _BACKEND, settings["attention_backend"])
    entries, plain = _component_map(launch), ASSUMED.layers[0].spec.replace(causal=False, num_kv_heads=32)
    layers = list(launch.model.layers) if launch.model.diffusion else []
    layers = layers or [Layer(plain, 1, "transformer")]
    described = {layer.component or "transformer" for layer in layers}
    layers += [Layer(plain, 1, each) for each in sorted({key.partition(".")[0] for key in entries} - described)]
    _check_parallelism(launch, name, layers[0])
    name = name or ("fa" if (settings["ring_degree"] or 1) > 1 else None)
    chosen: dict[str, str | None] = {}
    for layer in layers:
        component = layer.component or "transformer"
        keys = [
            f"{each}{role}" for role in (f".{layer.role}", "") for each in (component, component.removesuffix("_2"))
        ]
        own = next((entries[key] for key in keys if key in entries), None)
        strict = bool(own) or component.startswith(DENOISERS)
        found = _serve(launch, layer, own or name, _MAP if own else _BACKEND, strict=strict)
        chosen.setdefault(component + ".cross" * (layer.role == "cross"), found)
    if first := next(iter(chosen.values())):
        launch.backends |= dict.fromkeys(PHASES, first)
        launch.resolved |= {f"{phase}_backend": first for phase in PHASES}
    launch.resolved |= {"component_attention_backends": entries, "component_backends": chosen}


SERVER = Server(
    title="SGLang 1.0.1",
    flags=(
        Flag("--model-path", text, "a folder, a model_index.json or a hub name", aliases=("--model",)),
        Flag("--revision", text, "the model's revision on the hub", "main"),
        Flag("--model-type", text, "auto, llm or diffusion"),
        Flag("--backend", text, "auto, sglang or diffusers"),
        Flag(_BACKEND, as_given, "the backend for the denoiser, and for other components where it can serve"),
        Flag(_MAP, as_given, "as in text_encoder=NAME,transformer.cross=NAME", dotted=True),
        Flag("--num-gpus", integer(1), "all ranks"),
        Flag("--sp-degree", integer(1), "ranks of sequence parallelism"),
        Flag("--ulysses-degree", integer(1), "those that share out the heads"),
        Flag("--ring-degree", integer(1), "those that pass keys around"),
        Flag("--enable-cfg-parallel", switch, "run both guidance branches at once", False),
    ),
    rules=_rules,
    model_key="model_path",
    bears_on_attention=r"^--config$|^--(prefill|decode)-attention|kv-gather",
)
