"""vLLM's CPU platform, made to honour `--attention-backend CUSTOM`."""

from pkgutil import resolve_name
from typing import Any

from vllm.platforms import cpu_platform_plugin
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from . import BACKEND


class Platform(resolve_name(cpu_platform_plugin())):  # type: ignore[misc]
    """The same as vLLM's own in all else."""

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> Any:
        if selected_backend is not AttentionBackendEnum.CUSTOM or selected_backend.get_path() != BACKEND:
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise ValueError(f"attn-registry cannot serve this configuration: {'; '.join(reasons)}.")
        return BACKEND
