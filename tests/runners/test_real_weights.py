"""Published models give what they gave before. They are downloaded once: 269, 151 and 91 MB."""

import sys

import pytest
import torch
import transformers

import attn_registry as ar
from accuracy import Baseline
from sandbox import ROOT, run
from tiny import without_masks

pytestmark = pytest.mark.slow


def test_smollm2_gives_the_same_greedy_tokens_on_a_left_padded_batch():
    printed = run(sys.executable, ROOT / "examples/generate.py", "--rounds", "0", "--tokens", "24")
    assert "Paris" in printed
    assert printed.endswith("The greedy tokens are the same.\n")


def test_generate_batch_on_smollm2_gives_the_tokens_of_generate():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = ["The capital of France is", "def add(a, b):", "Once upon a time, in a small village by the sea, there"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    greedy = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1, pad_token_id=0)
    expected = [model.generate(torch.tensor([each]), greedy)[0, len(each) :].tolist() for each in prompts]
    config = transformers.ContinuousBatchingConfig(page_size=8, num_blocks=16, max_batch_tokens=16)
    with ar.enable(model) as handle:
        results = model.generate_batch(prompts, greedy, config)
    assert [each.generated_tokens for each in results.values()] == expected
    assert {"prefill", "decode"} <= {each.spec.form for each in handle.selections}


@torch.no_grad()
def test_whisper_transcribes_the_same():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    extractor = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    time = torch.arange(32_000) / 16_000
    chirp = torch.sin(900 * time * (1 + time)) * torch.sin(9 * time)
    sound = extractor(chirp.numpy(), sampling_rate=16_000, return_tensors="pt").input_features

    tokens = model.generate(sound, max_new_tokens=8, language="en")
    sdpa = Baseline(model, lambda own: own(sound, decoder_input_ids=tokens).logits)
    with ar.enable(model):
        assert torch.equal(model.generate(sound, max_new_tokens=8, language="en"), tokens)
        sdpa.check(model)


@pytest.mark.parametrize("registry", [None, without_masks()], ids=["masked", "packed"])
@torch.no_grad()
def test_minilm_embeds_the_same(registry):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(["A cat.", "The kitten sleeps on a warm stone by the door."], padding=True, return_tensors="pt")
    sdpa = Baseline(model, lambda own: own(**batch).last_hidden_state)
    with ar.enable(model, registry=registry):
        sdpa.check(model)
