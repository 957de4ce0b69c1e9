"""What vLLM may ask of the adapter. Whether a kernel can do it is for the registry to say, once the layers exist."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionType

from .builder import Builder
from .impl import FP8, Impl, LatentImpl


class _EitherImpl(Impl):
    """vLLM has separate backends for latent layers, but there is only one CUSTOM slot."""

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        return LatentImpl(*arguments, **options) if "kv_lora_rank" in options else super().__new__(cls)


class Backend(AttentionBackend):
    """vLLM refuses at start-up whatever is not declared here, such as sparse attention and context parallelism."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return _EitherImpl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def validate_configuration(cls, **configuration: Any) -> Any:
        return super().validate_configuration(**configuration | {"use_mla": False})

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True
