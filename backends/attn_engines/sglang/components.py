"""A language model's parts outside its two phases, such as a vision tower."""

from collections.abc import Iterator, Mapping

from attn_registry import AttentionError, Hardware, Selection
from attn_registry._data.selection import Verdict
from attn_registry._deploy.kernels import Kernel, choose, sm
from attn_registry._deploy.state import Launch
from attn_registry._models.layers import ASSUMED, Layer
from attn_registry._select.parsing import ANY, Chain, chain_text, parse_components
from attn_registry._select.request import capture_request
from attn_registry._select.select import cached_decision

_KEY, _FLAG = "component_attention_backends", "--component-attention-backends"
_VISION: dict[str, tuple[Hardware | str, ...]] = {
    "fa3": (sm(8, 9),),
    "fa4": (sm(8, 9, 10, 11, 12),),
    "flashinfer_cudnn": ("cuda",),
    "triton_attn": ("cuda", "rocm"),
    "aiter_attn": ("rocm",),
    "amx_attn": ("cpu",),
}


def check_vision_backend(launch: Launch) -> None:
    name = launch.settings["mm_attention_backend"]
    if name in _VISION and launch.model.multimodal:
        choice = choose(launch, [Kernel(name, _VISION[name])], ASSUMED.layers[0])
        if choice.name is None:
            launch.findings.error("hardware", "--mm-attention-backend", choice.why_not()[1], "Drop that flag")


def check_components(launch: Launch, *, runner: bool) -> None:
    """A runner's map of registered backends. Each entry, and each such part of the model, must find one."""
    sources = launch.settings[_KEY], launch.user_flags.parts.get(_KEY)
    chains: dict[str, Chain] = {}
    if any(sources) and launch.engine_named:
        message = "Only SGLang's server for diffusion models has it"
        launch.findings.error("components", _FLAG, message, "For a vision tower, use --mm-attention-backend")
    if launch.engine_named or not (runner or any(sources)):
        return
    for source in sources:
        try:
            chains |= parse_components(launch.catalog, source)
        except AttentionError as error:
            launch.findings.error("components", _FLAG, str(error))
    for layer, key in _component_layers(launch, chains):
        request = capture_request(launch.catalog, chain_text(chains[key]) if key else None, layer.component, layer.role)
        spec = layer.spec.replace(dtype=launch.settings["dtype"])
        verdict = cached_decision(launch.catalog, spec, (launch.platform,), request).verdict
        if not isinstance(verdict, Selection):
            hint = f"Use {_FLAG} {key or layer.component}=auto"
            launch.findings.error("components", _FLAG, _failure(verdict, chains.get(key or "", ())), hint)
    launch.resolved[_KEY] = {key: chain_text(chain) for key, chain in chains.items()}


def _component_layers(launch: Launch, chains: Mapping[str, Chain]) -> Iterator[tuple[Layer, str | None]]:
    used = set()
    for layer in (each for each in launch.model.layers if not each.served):
        key = next((each for each in (f"{layer.component}.{layer.role}", layer.component) if each in chains), None)
        used.add(key)
        yield layer, key
    plain = ASSUMED.layers[0].spec.replace(causal=False, num_kv_heads=32)
    for key in (each for each in chains if each not in used):
        component, _, role = key.partition(".")
        launch.findings.assumed.append(
            f"the component '{component}' exists, and has plain dense layers of head size 128"
        )
        yield Layer(plain, 1, component, "cross" if role.endswith("cross") else "self"), key


def _failure(verdict: Verdict, chain: Chain) -> str:
    names = {link.backend for link in chain} - {ANY.backend} or verdict.rejected.keys()
    causes = [f"{name}: {each.message}" for name in sorted(names) for each in verdict.rejected.get(name, ())]
    return f"No backend can serve the component '{verdict.component}' ({verdict.spec}): {'; '.join(causes)}"
