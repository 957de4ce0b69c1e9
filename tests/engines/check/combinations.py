"""Seeded combinations of model, GPU and flags, all in the spelling of the engine's present release."""

import json
import random
from pathlib import Path

MODELS = Path(__file__).parents[2] / "deploying" / "models"
NVIDIA = ("t4", "a100", "l40s", "h100", "h200", "h20", "b200", "b200", "gb300", "rtx5090")
AMD = ("mi300x", "mi355x")
# Only the published model's own code reads glm-4-9b's config.
LEFT_OUT = ("glm-4-9b-chat",)
OTHER_FAMILIES = Path(__file__).with_name("models.json")


def each(flag, values):
    return [f"{flag} {value}" for value in values.split()]


_EAGLE = "--speculative-algorithm EAGLE"
_DRAFTS = "--speculative-num-steps 3 --speculative-num-draft-tokens 4 --speculative-eagle-topk"
_SGLANG_NAMES = (
    "triton triton fa3 fa3 fa4 flashinfer flashinfer trtllm_mha trtllm_mla flashmla cutedsl_mla dsa aiter torch_native"
)
_SPARSE_NAMES = "flashmla_sparse flashmla_kv fa3 tilelang trtllm triton"
#: Each is the share of the cases that get one of its choices.
SGLANG = (
    (0.40, each("--attention-backend", _SGLANG_NAMES)),
    (0.10, each("--prefill-attention-backend", _SGLANG_NAMES)),
    (0.10, each("--decode-attention-backend", _SGLANG_NAMES)),
    (0.25, [f"--page-size {size}" for size in (1, 16, 32, 48, 64, 128, 256)]),
    (0.30, each("--kv-cache-dtype", "fp8_e4m3 " * 5 + "fp8_e5m2 bf16 nvfp4 fp4_mx_block16")),
    (0.08, ["--dtype float16", "--dtype bfloat16"]),
    (0.70, [*each("--tp", "2 4 8 8"), *each("--tp 8", "--attn-dp-size=8 --dcp-size=2 --attn-cp-size=2")]),
    (0.03, [*each("--enable-prefill-cp --cp-strategy", "zigzag interleave"), "--pp-size 2"]),
    (0.12, ["--enable-deterministic-inference"]),
    (0.25, [_EAGLE, "--speculative-algorithm NGRAM", *each(f"{_EAGLE} {_DRAFTS}", "1 1 1 4")]),
    (0.15, ["--disable-radix-cache", "--disable-overlap-schedule", "--mamba-radix-cache-strategy extra_buffer"]),
    (0.08, ["--chunked-prefill-size 4096", "--chunked-prefill-size 1000", "--chunked-prefill-size -1"]),
    (0.06, ["--disaggregation-mode prefill", "--disaggregation-mode decode", "--enable-mis"]),
    (0.15, [f"--dsa-{phase}-backend {name}" for name in _SPARSE_NAMES.split() for phase in ("prefill", "decode")]),
    (0.20, ["SGLANG_USE_AITER=1", "SGLANG_USE_AITER_UNIFIED_ATTN=1"]),
)
_VLLM_NAMES = """FLASH_ATTN FLASH_ATTN FLASHINFER FLASHINFER TRITON_ATTN FLEX_ATTENTION ROCM_ATTN ROCM_AITER_FA
    TRITON_MLA ROCM_AITER_UNIFIED_ATTN FLASHMLA FLASH_ATTN_MLA FLASHINFER_MLA CUTLASS_MLA
    FLASHMLA_SPARSE FLASHINFER_MLA_SPARSE"""
VLLM = (
    (0.30, each("--attention-backend", _VLLM_NAMES)),
    (0.25, [f"--block-size {size}" for size in (1, 8, 16, 16, 32, 64, 64, 128, 256)]),
    (0.35, each("--kv-cache-dtype", "fp8 " * 4 + "fp8_e4m3 fp8_e5m2 bfloat16 nvfp4 fp8_ds_mla")),
    (0.12, ["--dtype float16", "--dtype bfloat16", "--dtype float32"]),
    (0.70, [*each("-tp", "2 4 8 8 " * 4 + "3"), *each("-tp 8 -dcp", "2 2 8")]),
    (0.10, ["-ac.flash_attn_version=2", "-ac.flash_attn_version=4", "-ac.use_trtllm_attention=false"]),
    (0.10, ['--speculative-config {"method":"ngram","num_speculative_tokens":3}']),
    (0.15, ["--language-model-only", "--no-enable-prefix-caching"]),
    (0.08, ['--kv-transfer-config {"kv_connector":"ExampleConnector","kv_role":"kv_both"}']),
    (0.08, ["VLLM_BATCH_INVARIANT=1"]),
    (0.50, ["VLLM_ROCM_USE_AITER=1", "VLLM_ROCM_USE_AITER=1", "VLLM_ROCM_USE_AITER=1 VLLM_ROCM_USE_AITER_MLA=0"]),
)


def model_folders(scratch):
    """The published configs, and those of `models.json` for the families that they lack."""
    configs = {path.parent.name: json.loads(path.read_text()) for path in MODELS.glob("*/config.json")}
    for name, config in (configs := configs | json.loads(OTHER_FAMILIES.read_text())).items():
        # The published configs are cut down to what bears on attention, and vLLM needs this too.
        if config.get("quantization_config", {}).get("quant_method") == "fp8":
            config["quantization_config"] |= {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        (scratch / name).mkdir(exist_ok=True)
        (scratch / name / "config.json").write_text(json.dumps(config))
    return [scratch / name for name in sorted(configs) if name not in LEFT_OUT]


def combinations(engine, models, count, seed):
    rng = random.Random(seed)
    gpus = NVIDIA + AMD + (("v100", "gfx1151") if engine == "vllm" else ())
    for _ in range(count):
        platform, model = rng.choice(gpus), str(rng.choice(models))
        groups = SGLANG if engine == "sglang" else VLLM
        words = [word for share, choices in groups if rng.random() < share for word in rng.choice(choices).split()]
        env = dict(word.split("=") for word in words if word.startswith(("SGLANG_", "VLLM_")))
        flags = [word for word in words if word.partition("=")[0] not in env]
        yield {"platform": platform, "argv": ["--model-path"] * (engine == "sglang") + [model, *flags], "env": env}
