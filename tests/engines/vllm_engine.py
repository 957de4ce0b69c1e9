"""The real vLLM, with tiny models. test_engines.py runs this file in vLLM's environment."""

import contextlib
import gc
import logging

import pytest
import torch
import vllm
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture

import attn_registry as ar
import checkpoints

SETTINGS = {
    "attention_backend": "CUSTOM",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 22,
    "gpu_memory_utilization": 0.1,
    "max_model_len": 128,
    # Prompts are cut into chunks, which share their steps with decoding requests.
    "max_num_batched_tokens": 32,
    "max_num_seqs": 4,
    "block_size": 16,
}


@pytest.fixture
def start(tmp_path):
    """Gives Transformers' model, and an engine that runs the same weights."""
    with contextlib.ExitStack() as stack:

        def started(kind, config=(), **settings):
            # An engine that is collected later would take down this one's process groups.
            gc.collect()
            model = checkpoints.save(kind, tmp_path, **dict(config))
            checkpoints.register_with_vllm(model)
            stack.callback(vllm.distributed.cleanup_dist_env_and_memory)
            llm = vllm.LLM(str(tmp_path), compilation_config={"custom_ops": ["none"]}, **SETTINGS | settings)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            return model, llm

        yield started


@pytest.fixture
def log(monkeypatch):
    """The adapter's lines."""
    lines = []
    monkeypatch.setattr("attn_vllm.builder._logged", set())
    monkeypatch.setattr(logging.getLogger("vllm.attn_registry"), "filters", [lambda r: lines.append(r.getMessage())])
    return lines


def greedy(count):
    return vllm.SamplingParams(temperature=0, max_tokens=count, logprobs=0, ignore_eos=True, detokenize=False)


def check(model, prompt, result, **options):
    (found,) = result.outputs
    logprobs = [each[token].logprob for each, token in zip(found.logprobs, found.token_ids, strict=True)]
    checkpoints.assert_greedy(model, prompt, found.token_ids, logprobs, **options)


def generate(model, llm, prompts, count=4, **options):
    results = llm.generate([{"prompt_token_ids": each} for each in prompts], greedy(count), use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        check(model, prompt, result, **options)
    return results


def runner_of(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]


def counter(llm, name):
    return sum(each.value for each in llm.get_metrics() if each.name == f"vllm:{name}")


@pytest.mark.parametrize(
    ("kind", "kinds_of_layer", "option", "backend"),
    [
        ("gemma2", 2, "soft cap", "torch_sdpa"),
        ("gemma2", 2, "soft cap", "cpu_simd"),
        ("gpt_oss", 2, "sinks", "cpu_simd"),
        ("llama4_text", 1, "causal", "cpu_simd"),
        ("bloom", 1, "alibi", "cpu_simd"),
        ("deepseek_v3", 1, "latent", "torch_sdpa"),
    ],
)
def test_models_give_transformers_tokens(start, log, monkeypatch, kind, kinds_of_layer, option, backend):
    monkeypatch.setenv("ATTN_REGISTRY_BACKEND", backend)
    # vLLM's CPU platform turns off chunked prefill and prefix caching for latent models.
    latent = kind == "deepseek_v3"
    model, llm = start(kind, max_num_batched_tokens=128 if latent else 32)
    first, later = checkpoints.prompts()
    generate(model, llm, first)
    assert generate(model, llm, later)[0].num_cached_tokens == (0 if latent else 64)
    assert len(log) == 2 * kinds_of_layer
    assert {ar.normalize_backend_name(line.split()[2]) for line in log} == {backend}
    assert all(option in line for line in log)


def test_preempted_requests_resume(start):
    model, llm = start("llama", num_gpu_blocks_override=6, max_model_len=64, disable_log_stats=False)
    generate(model, llm, [each[:30] for each in checkpoints.prompts()[0][::2]], count=6)
    assert counter(llm, "num_preemptions") > 0


def test_drafts_are_verified(start, tmp_path):
    drafter = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    model, llm = start("llama", speculative_config=drafter | {"attention_backend": "CUSTOM"}, disable_log_stats=False)
    generate(model, llm, checkpoints.prompts()[0], count=7)
    # The draft is the model itself, so a rejected token would show a fault in one of the two.
    assert counter(llm, "spec_decode_num_accepted_tokens") == counter(llm, "spec_decode_num_draft_tokens") > 0


def test_tensor_parallelism(start):
    model, llm = start("gemma2", tensor_parallel_size=2)
    generate(model, llm, checkpoints.prompts()[0])


def test_an_encoder_only_model(start):
    pooling = vllm.config.PoolerConfig(seq_pooling_type="MEAN", use_activation=False)
    model, llm = start(
        "bert", runner="pooling", pooler_config=pooling, max_num_batched_tokens=128, skip_tokenizer_init=False
    )
    prompts = checkpoints.prompts()[0]
    for prompt, result in zip(prompts, llm.embed([{"prompt_token_ids": each} for each in prompts]), strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0].mean(0)
        assert result.outputs.embedding == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_images_tokens_see_each_other(start, tmp_path):
    text, image, prompt, pixels = checkpoints.image_prompt(tmp_path)
    model, llm = start("gemma3", skip_tokenizer_init=False)
    (result,) = llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, greedy(4), use_tqdm=False)
    check(model, prompt, result, pixels=pixels)


def test_an_fp8_cache_with_scales(start):
    model, llm = start("llama", {"num_hidden_layers": 1}, kv_cache_dtype="fp8")
    layer = runner_of(llm).model.model.layers[0].self_attn.attn
    layer._k_scale_float, layer._v_scale_float = 0.3, 0.07
    checkpoints.round_cache_to_fp8(model, 0.3, 0.07)
    # A value that lies between two fp8 numbers may round either way.
    generate(model, llm, checkpoints.prompts()[0], tolerance=1e-2)


@pytest.mark.parametrize("kind", ["gemma2", "deepseek_v3"])
def test_steps_of_a_captured_shape_update_the_captured_plans(start, monkeypatch, kind):
    """vLLM's own code prepares the capture. A replay runs no Python, so each step gets the capture's metadata."""
    model, llm = start(kind, max_num_batched_tokens=128)
    runner, replays = runner_of(llm), []
    parts = (runner.model_state, runner.input_buffers, runner.block_tables, runner.attn_groups, runner.kv_cache_config)
    captured, _ = prepare_inputs_to_capture(3, 3, *parts, full_cudagraph=True, max_query_len=1)
    # vLLM prepares each graph twice, and once more for each LoRA case.
    prepare_inputs_to_capture(3, 3, *parts, full_cudagraph=True, max_query_len=1)
    prepare = runner.model_state.prepare_attn

    def replaying(batch, *arguments, **options):
        fresh = prepare(batch, *arguments, **options)
        replays.append(batch.num_reqs == batch.num_tokens == 3)
        return captured if replays[-1] else fresh

    monkeypatch.setattr(runner.model_state, "prepare_attn", replaying)
    generate(model, llm, checkpoints.prompts()[0], count=13)
    assert sum(replays) == 12


def test_a_backend_that_cannot_serve_is_refused_at_start_up_unless_the_request_is_a_chain(
    start, log, monkeypatch, tmp_path
):
    monkeypatch.setenv("ATTN_REGISTRY_BACKEND", "tutorial")
    with pytest.raises(ar.NoBackendError, match="does not implement the prefill form, only dense"):
        start("llama")
    vllm.distributed.cleanup_dist_env_and_memory()
    monkeypatch.delenv("ATTN_REGISTRY_BACKEND")
    (tmp_path / "attention.yaml").write_text(
        "backend: tutorial/auto\ndeny: [{backend: cpu_simd, reason: under review}]"
    )
    monkeypatch.setenv("ATTN_REGISTRY_CONFIG", str(tmp_path / "attention.yaml"))
    generate(*start("llama"), checkpoints.prompts()[1])
    assert [line.split()[2] for line in log] == ["torch_sdpa"] * 2
