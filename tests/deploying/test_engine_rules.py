"""The engines' rules, one example each. `make test-engines` sets them beside the engines' own code."""

import json
import shlex
from pathlib import Path

import pytest

import attn_registry as ar

MODELS = Path(__file__).parent / "models"
LLAMA = {"model_type": "llama", "num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}
WAN = {"_class_name": "WanTransformer3DModel", "num_attention_heads": 40, "attention_head_dim": 128, "num_layers": 40}
TREE = (
    "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-num-draft-tokens 8 --speculative-eagle-topk"
)


def check(engine, model, flags="", platform="h100", **env):
    return ar.check_deployment([engine, "serve", str(MODELS / model), *shlex.split(flags)], platform, env=env)


def said(problems):
    return "\n".join(map(str, problems))


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return tmp_path

    return save


@pytest.mark.parametrize(
    ("engine", "model", "flags", "platform", "backend", "page_size"),
    [
        ("sglang", "llama-3.1-8b", "--enable-deterministic-inference", "b200", "flashinfer", 1),
        ("sglang", "llama-3.1-8b", f"{TREE} 4", "h100", "flashinfer", 1),
        ("sglang", "gpt-oss-20b", "--attention-backend fa3", "h100", "fa3", 1),
        ("sglang", "gpt-oss-20b", "", "a100", "triton", 1),
        ("sglang", "deepseek-r1", "--tp 8", "mi300x", "aiter", 1),
        ("sglang", "deepseek-r1", "--tp 4", "mi300x", "triton", 1),
        ("sglang", "deepseek-r1", "--attention-backend flashmla", "h200", "flashmla", 64),
        ("sglang", "deepseek-v3.2", "--attention-backend dsa", "h200", "dsa", 64),
        ("sglang", "qwen3.5-35b-a3b", "", "b200", "triton", 1),
        ("sglang", "qwen3.5-35b-a3b", "--disable-radix-cache", "b200", "trtllm_mha", 64),
        ("sglang", "qwen3-vl-235b-a22b", "", "h200", "flashinfer", 1),
        ("vllm", "llama-3.1-8b", "", "t4", "TRITON_ATTN", 16),
        ("vllm", "llama-3.1-8b", "--kv-cache-dtype fp8", "a100", "FLASHINFER", 16),
        ("vllm", "llama-3.1-8b", "-ac.backend=triton_attn", "h100", "TRITON_ATTN", 16),
        ("vllm", "gpt-oss-20b", "", "a100", "TRITON_ATTN", 16),
        ("vllm", "gpt-oss-20b", "", "mi300x", "ROCM_AITER_UNIFIED_ATTN", 64),
        ("vllm", "gemma-3-4b", "", "h100", "TRITON_FLASH_ATTN", 16),
        ("vllm", "gemma-3-4b", "--language-model-only", "h100", "FLASH_ATTN", 16),
        ("vllm", "deepseek-r1", "--kv-cache-dtype fp8", "h200", "FLASHMLA", 64),
        ("vllm", "deepseek-v3.2", "-tp 8", "b200", "FLASH_ATTN_MLA_SPARSE_FA4", 64),
    ],
)
def test_a_working_command_is_left_as_typed(engine, model, flags, platform, backend, page_size):
    result = check(engine, model, flags, platform)
    assert (result.engine_backends["decode"], result.resolved["page_size"]) == (backend, page_size)
    assert result.launch_args == [str(MODELS / model), *shlex.split(flags)]


@pytest.mark.parametrize(
    ("engine", "model", "flags", "platform", "words"),
    [
        ("sglang", "gpt-oss-20b", "--enable-deterministic-inference", "b200", "Use --attention-backend triton"),
        ("sglang", "gpt-oss-20b", "--attention-backend flashinfer", "a100", "sinks"),
        ("sglang", "gpt-oss-20b", "--decode-attention-backend fa3", "h100", "only one phase's flag"),
        ("sglang", "llama-3.1-8b", "--speculative-algorithm EAGLE --attention-backend trtllm_mha", "b200", "topk is 4"),
        ("sglang", "llama-3.1-8b", "--speculative-algorithm NGRAM --page-size 16", "h100", "page size of 16"),
        ("sglang", "llama-3.1-8b", "--tp 6", "h100", "not divisible among 6"),
        ("sglang", "llama-3.2-11b-vision", "--attention-backend triton", "h100", "encoder-decoder"),
        ("sglang", "deepseek-r1", "--attention-backend trtllm_mha", "b200", "the model has latent"),
        ("sglang", "deepseek-v3.2", "--kv-cache-dtype fp8_e4m3 --dsa-decode-backend tilelang", "h100", "both phases"),
        ("sglang", "deepseek-v3.2", "", "a100", "Use another platform"),
        ("sglang", "qwen3.5-35b-a3b", "--attention-backend torch_native", "b200", "gated delta"),
        ("sglang", "qwen3-vl-235b-a22b", "--mm-attention-backend fa3", "b200", "fa3 needs"),
        ("vllm", "llama-3.1-8b", "--dtype bfloat16", "t4", "Use --dtype float16"),
        ("vllm", "llama-3.1-8b", "--attention-backend FLASH_ATTN", "t4", "TRITON_ATTN, or drop"),
        ("vllm", "llama-3.1-8b", "--attention-backend XFORMERS", "h100", "Invalid attention backend"),
        ("vllm", "llama-3.1-8b", "--attention-backend torch_sdpa", "h100", "CUSTOM with ATTN_REGISTRY_BACKEND"),
        (
            "vllm",
            "llama-3.1-8b",
            "-tp 8 --hf-overrides.num_attention_heads 12 --hf-overrides.num_key_value_heads 4",
            "h100",
            "12 attention heads",
        ),
        ("vllm", "llama-3.1-8b", "-ac.flash_attn_version=[]", "h100", "Use 2, 3 or 4"),
        ("vllm", "gpt-oss-20b", "", "t4", "mxfp4 weights need SM80"),
        ("vllm", "gemma-3-4b", "--dtype half", "h100", "refuses float16"),
        ("vllm", "deepseek-v3.2", "", "a100", "sparse"),
        ("vllm", "deepseek-v3.2", "--attention-backend CUSTOM", "h100", "adapter"),
    ],
)
def test_a_failing_command_has_its_cause(engine, model, flags, platform, words):
    assert words in said(check(engine, model, flags, platform).errors)


def test_a_replaced_value_is_rewritten_only_where_nothing_else_changes():
    assert check("sglang", "llama-3.1-8b", "--page-size 1", "b200").launch_args[1:] == ["--page-size", "64"]
    # With pages of 64 typed, the server would choose flashinfer.
    result = check("sglang", "llama-3.1-8b", f"--page-size 1 {TREE} 1", "b200")
    assert (result.resolved["page_size"], result.launch_args[1:3]) == (64, ["--page-size", "1"])


@pytest.mark.parametrize(("engine", "name"), [("sglang", "attn_registry"), ("vllm", "CUSTOM")])
def test_the_adapter_runs_a_registered_backend(engine, name):
    result = check(engine, "deepseek-r1", f"--attention-backend {name}", ATTN_REGISTRY_BACKEND="torch_sdpa")
    assert (result.ok, result.engine_backends["decode"], result.resolved["decode_backend"]) == (
        True,
        name,
        "torch_sdpa",
    )
    refused = check(engine, "llama-3.1-8b", f"--attention-backend {name}", "b200", ATTN_REGISTRY_BACKEND="fa3")
    assert "cannot serve" in said(refused.errors)
    assert check(engine, "llama-3.1-8b", ATTN_REGISTRY_BACKEND="torch_sdpa").resolved["decode_backend"] == "fa"


def test_a_variable_that_vllm_no_longer_reads_is_pointed_out():
    result = check("vllm", "llama-3.1-8b", VLLM_ATTENTION_BACKEND="FLASHINFER")
    assert (result.engine_backends["decode"], "ignores it" in said(result.warnings)) == ("FLASH_ATTN", True)


def test_a_repair_that_the_model_forbids_does_not_pass(saved):
    model = saved({"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"]})
    assert "not flashinfer" in said(check("sglang", model, "--enable-mis").errors)


def test_a_backend_that_ignores_the_soft_cap_gets_a_warning(saved):
    model = saved({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]})
    assert "ignores the model's soft cap" in said(check("sglang", model, platform="b200").warnings)


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('{\n"a": }', "line 2"),
        (LLAMA | {"num_attention_heads": "x"}, "must be a whole number"),
        (LLAMA | {"compress_ratios": [4]}, "compressed keys"),
        (LLAMA | {"architectures": ["InklingForConditionalGeneration"]}, "rules of its own"),
        ({"model_type": "mamba2"}, "no attention layers"),
    ],
)
def test_a_model_without_rules_never_passes(engine, config, words, saved):
    result = check(engine, saved(config))
    assert (result.verdict, words in said(result.unknown)) == ("unknown", True)


def test_an_unknown_model_type_is_read_with_a_warning(saved):
    assert [each.code for each in check("vllm", saved(LLAMA | {"model_type": "new"})).warnings] == ["unknown_model"]


@pytest.mark.parametrize(
    ("flags", "platform", "backends"),
    [
        ("", "h100", ("fa", "fa")),
        ("", "b200", ("dynamic_cudnn_sdpa", "dynamic_cudnn_sdpa")),
        ("", "mi300x", ("aiter", "aiter")),
        ("--attention-backend fa3", "t4", ("torch_sdpa", "torch_sdpa")),
        ("--attention-backend video_sparse_attn", "h100", ("video_sparse_attn", "fa")),
        ("--component-attention-backends.transformer.cross torch_sdpa", "h100", ("fa", "torch_sdpa")),
        ("--attention-backend fa --component-attention-backends transformer=sage_attn", "h100", ("sage_attn",) * 2),
    ],
)
def test_a_diffusion_models_components(flags, platform, backends, saved):
    result = check("sglang", saved(WAN), flags, platform)
    assert (result.ok, tuple(result.resolved["component_backends"].values())) == (True, backends)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--attention-backend flashinfer", "for a diffusion model"),
        ("--attention-backend aiter", "needs rocm"),
        ("--component-attention-backends transformer.other=fa", "Invalid attention role"),
        ("--component-attention-backends vae", "component=backend"),
        ("--num-gpus 2 --ring-degree 2 --attention-backend torch_sdpa", "Ring attention"),
        ("--num-gpus 2 --ring-degree 2 --ulysses-degree 2", "divisible"),
    ],
)
def test_a_diffusion_command_that_fails(flags, words, saved):
    assert words in said(check("sglang", saved(WAN), flags).errors)
