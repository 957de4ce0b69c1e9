"""Published models give what they gave before. They are downloaded once: 269, 151 and 91 MB."""

import importlib.util
import sys

import pytest
import torch
import transformers

import attn_registry as ar
from accuracy import Baseline
from sandbox import ROOT, run
from tiny import tiny, without_masks

pytestmark = pytest.mark.slow


def test_smollm2_gives_the_same_greedy_tokens_on_a_left_padded_batch():
    printed = run(sys.executable, ROOT / "examples/generate.py", "--rounds", "0", "--tokens", "24")
    assert "Paris" in printed
    assert printed.endswith("The greedy tokens are the same.\n")


def test_the_paged_runner_gives_transformers_greedy_tokens():
    flags = ["--page-size", "8", "--chunked-prefill-size", "32", "--tokens", "12", "--cache-tokens", "160"]
    printed = run(sys.executable, ROOT / "examples/paged_runner.py", *flags)
    assert "Paris" in printed
    assert printed.endswith("the same as Transformers'.\n")


@torch.no_grad()
def test_the_paged_runners_graph_path(device):
    found = importlib.util.spec_from_file_location("paged_runner", ROOT / "examples/paged_runner.py")
    example = sys.modules["paged_runner"] = importlib.util.module_from_spec(found)
    found.loader.exec_module(example)
    model, prompts = tiny().to(device), [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15], [16, 17]]
    settings = ar.check_deployment(
        "--page-size 2 --chunked-prefill-size 4 --dtype float32", ar.detect_platforms()[0]
    ).resolved
    runner = example.Runner(model, settings | {"cuda_graph_decode": "full"}, 16, 3, 20)
    runner.waiting += (requests := [example.Request(list(each), len(each) + 6) for each in prompts])
    while runner.waiting or runner.running:
        runner.step(end_token=2)
    assert (list(runner.graphs), len(runner.free)) == ([1, 2, 3], 15)
    for prompt, request in zip(prompts, requests, strict=True):
        assert request.tokens == model.generate(torch.tensor([prompt], device=device), max_new_tokens=6)[0].tolist()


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
