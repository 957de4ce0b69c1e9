"""The real SGLang, with tiny models. test_engines.py runs this file in SGLang's environment."""

import contextlib
import multiprocessing
from types import SimpleNamespace

import attn_sglang
import pytest
import sglang
import torch
import transformers
import zmq
from attn_sglang import batches
from attn_sglang.backend import Backend
from sglang.srt.models.gemma3_mm import Gemma3ForConditionalGeneration
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.models.registry import ModelRegistry

import attn_registry as ar
import checkpoints
from attn_registry import reference

# A failed start leaves a context with unsent messages, for which its finalizer would wait for ever.
zmq.Context.__del__ = lambda self: None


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
    "mem_fraction_static": 0.5,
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
    yield
    # A failed start leaves some behind.
    for child in multiprocessing.active_children():
        child.kill()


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


def change_llama(monkeypatch, change):
    """Has `change` called on the module around each attention layer, once the weights are loaded."""
    load = LlamaForCausalLM.load_weights

    def load_and_change(self, weights):
        load(self, weights)
        for layer in self.model.layers:
            change(layer.self_attn)

    monkeypatch.setattr(LlamaForCausalLM, "load_weights", load_and_change)


def serves_chunks_and_prefixes(model, engine):
    first, later = checkpoints.prompts()
    generate(model, engine, first)
    assert generate(model, engine, later)[0]["cached_tokens"] >= 64


def test_gemma2_with_its_two_pools_in_padded_graphs(start, replays, monkeypatch):
    monkeypatch.setenv("ATTN_REGISTRY_BACKEND", "cpu_simd")
    serves_chunks_and_prefixes(*start("gemma2"))
    assert "DECODE 1" in replays()


def test_llama4(start, monkeypatch):
    def in_place(self, positions, q, k, *_, **__):
        """SGLang's text-only Llama 4 counts on a kernel that rotates in place, and on reordered weights."""
        self.is_neox_style = False
        rotated = self.forward_native(positions, q, k)
        return q.copy_(rotated[0]), k.copy_(rotated[1])

    monkeypatch.setattr("sglang.srt.layers.rotary_embedding.RotaryEmbedding.forward", in_place)
    serves_chunks_and_prefixes(*start("llama4_text"))


def test_deepseek(start):
    serves_chunks_and_prefixes(*start("deepseek_v3"))


def test_retracted_requests_resume(start, monkeypatch):
    monkeypatch.setattr("sglang.srt.managers.scheduler.TEST_RETRACT", True)
    model, engine = start("llama")
    assert sum(each["num_retractions"] for each in generate(model, engine, checkpoints.prompts()[0], count=12)) > 0


def test_an_encoder_only_model(start):
    model, engine = start(
        "bert",
        is_embedding=True,
        chunked_prefill_size=-1,
        disable_radix_cache=True,
        enable_mixed_chunk=False,
        skip_tokenizer_init=False,
    )
    prompts = checkpoints.prompts()[0]
    texts = [" ".join(f"t{token}" for token in each) for each in prompts]
    for text, result in zip(texts, engine.encode(texts), strict=True):
        hidden = model(torch.tensor([engine.tokenizer_manager.tokenizer(text).input_ids])).last_hidden_state
        assert result["embedding"] == pytest.approx(torch.nn.functional.normalize(hidden[:, 0])[0].tolist(), abs=1e-4)


def test_an_images_tokens_see_each_other(start, tmp_path, monkeypatch):
    text, image, prompt, pixels = checkpoints.image_prompt(tmp_path)
    # SGLang's vision tower has another activation than Transformers', and is not under test.
    features = checkpoints.save("gemma3", tmp_path).model.get_image_features(pixels).pooler_output.detach()
    monkeypatch.setattr(Gemma3ForConditionalGeneration, "get_image_feature", lambda self, items: features)
    model, engine = start("gemma3", skip_tokenizer_init=False, enable_multimodal=True, mm_attention_backend="sdpa")
    generate(model, engine, checkpoints.prompts()[1])
    check(model, prompt, engine.generate(text, image_data=image, **greedy(4)), pixels=pixels)


def test_an_fp8_cache_with_scales_in_pages(start, monkeypatch):
    # On a CPU, SGLang keeps fp8 for a backend of its own.
    monkeypatch.setattr("sglang.srt.mem_cache.kv_cache_dtype.current_platform", SimpleNamespace(is_cpu=lambda: False))
    change_llama(monkeypatch, lambda owner: vars(owner.attn).update(k_scale=0.3, v_scale=0.07))
    model, engine = start("llama", {"num_hidden_layers": 1}, kv_cache_dtype="fp8_e5m2", page_size=16)
    checkpoints.round_cache_to_fp8(model, 0.3, 0.07, torch.float8_e5m2)
    # A value that lies between two fp8 numbers may round either way.
    generate(model, engine, checkpoints.prompts()[0], tolerance=1e-2)


def test_tensor_parallelism(start, monkeypatch):
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|1")
    # Its CPU build would find no NCCL.
    monkeypatch.setattr("sglang.srt.distributed.device_communicators.pynccl.NCCLLibrary", None)
    serves_chunks_and_prefixes(*start("llama", tp_size=2))


def test_trees_of_drafts_are_verified_in_padded_graphs(start, replays):
    model, engine = start(
        "llama", speculative_algorithm="NGRAM", speculative_num_draft_tokens=6, enable_mixed_chunk=False
    )
    prompts = checkpoints.prompts()[0]
    generate(model, engine, prompts, count=10)
    # Now the drafter has seen the answers.
    assert all(each["spec_verify_ct"] < 9 for each in generate(model, engine, prompts, count=10))
    assert "TARGET_VERIFY 3" in replays()


def test_sinks_and_alibi(start, monkeypatch):
    """They are added to Llama, since SGLang keeps GPT-OSS for its own backends and Baichuan's slopes on a GPU."""
    sinks, slopes = torch.tensor([1.0, 2, 3, 4]), torch.tensor([0.5, 0.25, 0.125, 0.0625])

    def add(owner):
        owner.sinks, owner.alibi_slopes = torch.nn.Parameter(sinks, requires_grad=False), slopes
        owner.attn.register_forward_pre_hook(lambda _, a, k: (a, k | {"sinks": owner.sinks}), with_kwargs=True)

    def expected(module, *tensors, **_):
        q, k, v = (each.transpose(1, 2) for each in tensors[:3])
        return reference.attention(q, k, v, causal=True, sinks=sinks, alibi_slopes=slopes)[0].float(), None

    change_llama(monkeypatch, add)
    model, engine = start("llama")
    transformers.AttentionInterface.register("expected", expected)
    model.set_attn_implementation("expected")
    generate(model, engine, checkpoints.prompts()[0])


def test_a_layer_that_the_adapter_cannot_serve_stops_the_start(start, monkeypatch, capfd):
    change_llama(monkeypatch, lambda owner: setattr(owner.attn, "xai_temperature_len", 1024))
    with pytest.raises(RuntimeError):
        start("llama")
    assert "does not implement a temperature that grows with length. Do without" in capfd.readouterr().err


def test_an_argument_that_is_not_used_is_refused():
    with pytest.raises(ar.AttentionError, match="does not implement the argument score_mod\\. "):
        Backend.forward_extend(*[None] * 6, score_mod=abs, return_lse=False, rel_bias=None)


def test_a_trees_parents_follow_from_its_links():
    links = {"retrieve_next_token": [[1, 3, 4, -1, -1]], "retrieve_next_sibling": [[-1, 2, -1, -1, -1]]}
    draft = SimpleNamespace(**{name: torch.tensor(each) for name, each in links.items()})
    assert batches.tree(SimpleNamespace(spec_info=draft, batch_size=2)) == [[-1, 0, 0, 1, 2], None]


@pytest.mark.parametrize(("version", "count"), [("1.0.2", 0), ("1.1.0", 1)])
def test_an_untested_version_gets_one_warning(monkeypatch, caplog, version, count):
    monkeypatch.setattr(attn_sglang, "version", lambda name: version)
    monkeypatch.setattr("attn_sglang.backend.Backend", str)
    caplog.set_level("WARNING", "attn_sglang")
    attn_sglang._check_version.cache_clear()
    for runner in ("prefill", "decode"):
        attn_sglang._create(runner)
    assert [version in each for each in caplog.messages] == [True] * count
