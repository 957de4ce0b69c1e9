"""The three flags that name a backend: which one holds for a phase, and how the server spells their values."""

from collections.abc import Iterator

from attn_registry import AttentionError
from attn_registry._data.text import did_you_mean, fold, shown
from attn_registry._deploy.engine import PHASES, flag_of
from attn_registry._deploy.kernels import choose
from attn_registry._deploy.state import Launch
from attn_registry._deploy.user_flags import respelt
from attn_registry._registry.catalog import Target
from attn_registry._select.parsing import ANY, Chain, chain_text, parse_chain

from .kernels import ADAPTER, KERNELS, OURS, RENAMED, UNMODELLED

BASE = "attention_backend"
KEYS = (BASE, *(f"{phase}_{BASE}" for phase in PHASES))


def key_for(launch: Launch, phase: str) -> str:
    key = f"{phase}_{BASE}"
    return key if launch.settings[key] or not launch.known(key) else BASE


def backend_of(launch: Launch, phase: str) -> str | None:
    name: str | None = launch.settings[key_for(launch, phase)]
    return name


def in_use(launch: Launch) -> set[str | None]:
    return {backend_of(launch, phase) for phase in PHASES}


def none_set(launch: Launch) -> bool:
    return not any(launch.settings[key] for key in KEYS)


def as_target(launch: Launch, name: str, phase: str) -> Target:
    """One of the server's backends, under the names of the registered one for the same kernels."""
    if name == "trtllm_mha":
        return Target(name, "trtllm_gen" if launch.family == 10 else "xqa" if phase == "decode" else "fmha_v2")
    return Target(*OURS.get(name, (name, None)))


def read_names(launch: Launch) -> None:
    """Afterwards each flag holds the server's name, a request for registered backends, or None."""
    for key in (each for each in KEYS if launch.settings[each] is not None):
        typed = launch.settings[key]
        try:
            name = _server_name(launch, typed)
        except AttentionError as error:
            launch.findings.error("unknown_backend", flag_of(key), str(error), "Leave it out for the server's default")
            name = None
            launch.user_flags.unreadable = launch.user_flags.unreadable | {key}
        if name in UNMODELLED:
            launch.findings.unknown("unmodelled", flag_of(key), f"There are no rules here for the backend {name}")
        if name != typed and launch.known(key):
            respelt(launch.findings, flag_of(key), shown(typed), shown(name) if name else "no such flag")
            launch.edits[key] = name
        launch.settings[key] = name


def _server_name(launch: Launch, typed: object) -> str | None:
    own = (*KERNELS, *UNMODELLED, ADAPTER)
    if isinstance(typed, str) and (name := RENAMED.get(fold(typed), fold(typed))) in own:
        return name
    try:
        chain = parse_chain(launch.catalog, typed)
    except AttentionError:
        options = f"SGLang has: {', '.join(KERNELS)}.{did_you_mean(str(typed), own)}"
        raise AttentionError(f"Invalid attention backend {shown(typed)}. {options}") from None
    if all(link == ANY or any(_same_kernels((link,))) for link in chain):
        kernels = [KERNELS[name] for name in dict.fromkeys(_same_kernels(chain))]
        able = choose(launch, kernels, launch.layers[0]).name
        return able or (None if ANY in chain else kernels[0].name)
    if launch.engine_named:
        raise AttentionError(
            f"SGLang has no backend {shown(typed)}. To run a registered one, use --attention-backend {ADAPTER} "
            f"with ATTN_REGISTRY_BACKEND={chain_text(chain)}."
        )
    return chain_text(chain)


def _same_kernels(chain: Chain) -> Iterator[str]:
    for link in chain:
        for name in KERNELS:
            backend, variant = OURS.get(name, (name, None))
            if link.backend == backend and (None in (variant, link.variant) or variant == link.variant):
                yield name
