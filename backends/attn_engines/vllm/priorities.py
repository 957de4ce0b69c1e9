"""The order in which vLLM tries its backends. The first that can serve a layer gets it."""

from attn_registry._deploy.state import Launch
from attn_registry._models.layers import Layer

from .needs import mm_prefix, needs_of


def priorities(launch: Launch, layer: Layer) -> list[str]:
    if launch.platform.kind == "rocm":
        return _on_rocm(launch, layer)
    if layer.latent:
        return _sparse(launch, layer) if layer.top_k else _latent(launch)
    rest = ["TRITON_ATTN", "FLEX_ATTENTION"]
    if launch.family == 10 and "non_causal" not in needs_of(launch, layer):
        return [*["TRITON_FLASHINFER"] * mm_prefix(launch), "FLASHINFER", "FLASH_ATTN", *rest]
    return [*["TRITON_FLASH_ATTN"] * (launch.family == 9 and mm_prefix(launch)), "FLASH_ATTN", "FLASHINFER", *rest]


def _latent(launch: Launch) -> list[str]:
    by_family = {9: ["FLASH_ATTN_MLA", "FLASHMLA"], 10: ["FLASHINFER_MLA", "TOKENSPEED_MLA", "CUTLASS_MLA"]}
    return [*by_family.get(launch.family, []), "TRITON_MLA"]


def _sparse(launch: Launch, layer: Layer) -> list[str]:
    if launch.family == 12:
        return ["FLASHINFER_MLA_SPARSE_SM120"]
    if launch.family != 10:
        first = ["FLASHINFER_MLA_SPARSE_SM90"] if layer.latent and not layer.latent.rope else []
        return list(dict.fromkeys([*first, "FLASH_ATTN_MLA_SPARSE", "FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM90"]))
    if launch.settings["kv_cache_dtype"] not in ("auto", "float16", "bfloat16"):
        return ["FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE"]
    if layer.spec.num_heads <= 16:
        return ["FLASH_ATTN_MLA_SPARSE_FA4", "FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE"]
    return ["FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE"]


def _on_rocm(launch: Launch, layer: Layer) -> list[str]:
    arch, asked = launch.platform.arch or "", launch.enabled("VLLM_ROCM_USE_AITER")
    cdna3 = arch in ("gfx942", "gfx950", "gfx1250")
    if layer.top_k:
        return ["ROCM_AITER_MLA_SPARSE"]
    if layer.latent:
        aiter = asked and cdna3 and launch.enabled("VLLM_ROCM_USE_AITER_MLA", default=True)
        return ["ROCM_AITER_MLA", "TRITON_MLA", "ROCM_AITER_TRITON_MLA"] if aiter else ["TRITON_MLA"]
    flash = asked and cdna3 and launch.enabled("VLLM_ROCM_USE_AITER_MHA", default=True)
    unified = cdna3 or (asked and arch.startswith(("gfx11", "gfx12")))
    order = ["ROCM_ATTN", *["ROCM_AITER_FA"] * flash, *["ROCM_AITER_UNIFIED_ATTN"] * unified, "TRITON_ATTN"]
    if arch in ("gfx1100", "gfx1201") and launch.settings["kv_cache_dtype"] != "fp8_e5m2":
        order[0], order[-1] = order[-1], order[0]
    if unified and arch in ("gfx1200", "gfx1201"):
        order.insert(0, order.pop(1))
    return [name for name in order if name != "ROCM_ATTN" or not launch.model.encoder_decoder]
