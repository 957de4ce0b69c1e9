"""attn-registry as vLLM's CUSTOM attention backend. vLLM loads this module in every process, so it imports little."""

import logging
from functools import cache
from importlib import import_module, metadata

from packaging.specifiers import SpecifierSet

TESTED = SpecifierSet("==0.35.*", prereleases=True)
BACKEND = f"{__name__}.Backend"

# vLLM shows only the loggers below its own.
log = logging.getLogger("vllm.attn_registry")


def register() -> None:
    """Takes the CUSTOM slot, unless another package holds it."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    slot = AttentionBackendEnum.CUSTOM
    if not slot.is_overridden():
        register_backend(slot, BACKEND)
    elif slot.get_path() != BACKEND:
        log.info("CUSTOM is held by %s. To give it to attn-registry, set VLLM_PLUGINS=attn_registry.", slot.get_path())


def cpu_platform() -> str | None:
    """Our platform, where vLLM would otherwise run its own CPU platform, which ignores --attention-backend."""
    from vllm.platforms import cpu_platform_plugin

    # vLLM does not start if two platform plugins answer.
    alone = len(metadata.entry_points(group="vllm.platform_plugins")) == 1
    return f"{__name__}.cpu.Platform" if alone and cpu_platform_plugin() else None


@cache
def __getattr__(name: str) -> object:
    """Loads the backend once it is asked for. The warning comes first, since another vLLM may fail the import."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if (found := metadata.version("vllm")) not in TESTED:
        log.warning(
            "attn-registry-vllm is tested with vllm%s, and this is %s. Check the model's output.", TESTED, found
        )
    return import_module(".backend", __name__).Backend
