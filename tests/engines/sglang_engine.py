"""The real SGLang, with tiny models. test_engines.py runs this file in SGLang's environment."""

import contextlib
import json
import multiprocessing

import checkpoints
import pytest
import sglang
import torch
from sglang.srt.models.registry import ModelRegistry


def failed(*_):
    raise RuntimeError("One of SGLang's processes failed.")


SETTINGS = {
    "attention_backend": "attn_registry",
    "dtype": "float32",
    "device": "cpu",
    "skip_tokenizer_init": True,
    "disable_overlap_schedule": True,
    "grammar_backend": "none",
    "max_total_tokens": 1024,
    # Prompts are cut into chunks, which share their steps with decoding requests.
    "chunked_prefill_size": 32,
    "enable_mixed_chunk": True,
    # SGLang's own handler would kill pytest when a worker fails.
    "custom_sigquit_handler": failed,
}


@pytest.fixture(autouse=True)
def _forked(monkeypatch):
    """SGLang's processes each import all its models, which takes ten times as long as a test."""
    assert ModelRegistry.get_supported_archs()
    multiprocessing.set_start_method("fork", force=True)
    monkeypatch.setattr(multiprocessing, "set_start_method", lambda *_, **__: None)
    torch.set_num_threads(1)


@pytest.fixture
def start(tmp_path):
    """Gives Transformers' model, and an engine that runs the same weights."""
    with contextlib.ExitStack() as stack:

        def started(kind, config=(), **settings):
            model = checkpoints.save(kind, tmp_path, **dict(config))
            return model, stack.enter_context(sglang.Engine(model_path=str(tmp_path), **SETTINGS | settings))

        yield started


def greedy(count):
    return {"sampling_params": {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}, "return_logprob": True}


def check(model, prompt, result, **options):
    logprobs = [each[0] for each in result["meta_info"]["output_token_logprobs"]]
    checkpoints.assert_greedy(model, prompt, result["output_ids"], logprobs, **options)


def generate(model, engine, prompts, count=4, **options):
    results = engine.generate(input_ids=prompts, **greedy(count))
    for prompt, result in zip(prompts, results, strict=True):
        check(model, prompt, result, **options)
    return [each["meta_info"] for each in results]


@pytest.fixture
def replays(tmp_path, monkeypatch):
    """Sends decoding and verification through SGLang's graph runner, with batches of 2 and 4."""
    monkeypatch.setenv("CPU_GRAPH_LOG", str(log := tmp_path / "replays"))
    return lambda: log.read_text().splitlines()


def serves_chunks_and_prefixes(model, engine):
    first, later = checkpoints.prompts()
    generate(model, engine, first)
    assert generate(model, engine, later)[0]["cached_tokens"] >= 64


def test_gemma2_with_its_two_pools_in_padded_graphs(start, replays, monkeypatch):
    monkeypatch.setenv("ATTN_REGISTRY_BACKEND", "cpu_simd")
    serves_chunks_and_prefixes(*start("gemma2"))
    assert "DECODE 1" in replays()


def test_llama4_on_two_ranks(start):
    serves_chunks_and_prefixes(*start("llama4_text", tp_size=2))


def test_deepseek(start):
    serves_chunks_and_prefixes(*start("deepseek_v3"))


def test_retracted_requests_resume(start, monkeypatch):
    monkeypatch.setenv("SGLANG_TEST_RETRACT", "1")
    model, engine = start("llama")
    assert sum(each["num_retractions"] for each in generate(model, engine, checkpoints.prompts()[0], count=12)) > 0


def test_an_encoder_only_model(start):
    model, engine = start("bert", is_embedding=True, chunked_prefill_size=-1, disable_radix_cache=True, enable_mixed_chunk=False, skip_tokenizer_init=False)
    prompts = checkpoints.prompts()[0]
    texts = [" ".join(f"t{token}" for token in each) for each in prompts]
    for text, result in zip(texts, engine.encode(texts), strict=True):
        hidden = model(torch.tensor([engine.tokenizer_manager.tokenizer(text).input_ids])).last_hidden_state
        assert result["embedding"] == pytest.approx(torch.nn.functional.normalize(hidden[:, 0])[0].tolist(), abs=1e-4)


def test_trees_of_drafts_are_verified_in_padded_graphs(start, replays):
    model, engine = start("llama", speculative_algorithm="NGRAM", speculative_num_draft_tokens=6, enable_mixed_chunk=False)
    prompts = checkpoints.prompts()[0]
    generate(model, engine, prompts, count=10)
    # Now the drafter has seen the answers.
    assert all(each["spec_verify_ct"] < 9 for each in generate(model, engine, prompts, count=10))
    assert "TARGET_VERIFY 3" in replays()


def test_an_images_tokens_see_each_other(start, tmp_path):
    text, image, prompt, pixels = checkpoints.image_prompt(tmp_path)
    model, engine = start("gemma3", skip_tokenizer_init=False, mm_attention_backend="sdpa")
    check(model, prompt, engine.generate(text, image_data=image, **greedy(4)), pixels=pixels)


def test_an_fp8_cache_with_scales_in_pages(start, tmp_path):
    scales = {"model_type": "llama", "kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": {"0": {"0": 0.3}}}}
    (path := tmp_path / "scales.json").write_text(json.dumps(scales))
    settings = {"kv_cache_dtype": "fp8_e4m3", "quantization_param_path": str(path), "page_size": 16}
    model, engine = start("llama", {"num_hidden_layers": 1}, **settings)
    checkpoints.round_cache_to_fp8(model, 0.3, 0.3)
    # A value that lies between two fp8 numbers may round either way.
    generate(model, engine, checkpoints.prompts()[0], tolerance=1e-2)
