"""examples/paged_runner.py gives Transformers' results."""

import importlib
import sys

import pytest
import torch
import transformers

from accuracy import Baseline
from sandbox import ROOT, run
from tiny import tiny

pytestmark = pytest.mark.slow

SETTINGS = {"page_size": 2, "chunked_prefill_size": 9, "kv_cache_dtype": "auto", "cuda_graph_decode": "full"}
SETTINGS |= {"prefill_backend": "auto", "decode_backend": "auto", "prefill_variant": None, "decode_variant": None}
SETTINGS |= {"backend_options": {}}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    with torch.no_grad():
        yield importlib.import_module("paged_runner")


def serve(example, model, prompts, tokens, tree_size, **settings):
    """Each prompt's tokens, and the runner."""
    longest = max(map(len, prompts)) + tokens
    runner = example.Runner(model, SETTINGS | settings, 2 * longest, 3, longest, tree_size)
    runner.waiting += (requests := [example.Request(list(each), len(each) + tokens) for each in prompts])
    while runner.waiting or runner.running:
        runner.step(end_token=2)
    assert len(runner.free) == 2 * longest
    return [each.tokens for each in requests], runner


def greedy(model, prompts, tokens):
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": 2}
    return [model.generate(torch.tensor([each], device=model.device), **options)[0].tolist() for each in prompts]


def test_the_command_gives_transformers_greedy_tokens():
    flags = ["--page-size", "8", "--chunked-prefill-size", "32", "--tokens", "10", "--cache-tokens", "160"]
    printed = run(sys.executable, ROOT / "examples/paged_runner.py", *flags, "--tree-size", "4")
    assert "Paris" in printed
    assert printed.endswith("the same as Transformers'.\n")


@pytest.mark.parametrize("tree_size", [0, 8])
@pytest.mark.parametrize("latent", [False, True])
def test_graph_plans_chunks_and_trees_on_tiny_models(example, latent, tree_size, device, monkeypatch):
    model = (example.tiny_deepseek(64) if latent else tiny()).to(device)
    prompts, moved = [[5, 6, 7, 5, 9, 10, 11, 5, 6, 8, 5], [12], [13, 14, 15], [16, 17]], []
    expected = greedy(model, prompts, 8)

    def lucky(text, size):
        """Wrong guesses around two right ones, which must then move in the cache."""
        whole = next(each for each in expected if each[: len(text)] == text)
        first, second = [*whole[len(text) :], 3, 3][:2]
        tokens, parents, depths = (
            [text[-1], first ^ 1, first, second, second ^ 1, second],
            [-1, 0, 0, 1, 2, 2],
            [0, 1, 1, 2, 2, 2],
        )
        return example.Draft(tokens[:size], parents[:size], depths[:size])

    move = example.Network.move
    monkeypatch.setattr(example, "draft", lucky)
    monkeypatch.setattr(example.Network, "move", lambda *arguments: moved.append(move(*arguments)))
    found, runner = serve(example, model, prompts, 8, tree_size)
    assert found == expected
    assert (list(runner.graphs), runner.network.layout.latent, bool(moved)) == ([1, 2, 3], latent, bool(tree_size))


def test_a_tiny_deepseek_on_a_latent_cache_gives_transformers_logits(example):
    model, tokens = example.tiny_deepseek(64), torch.randint(64, (21,))
    model.set_experts_implementation("eager")  # The grouped product has no float64.
    baseline = Baseline(model, lambda own: own(tokens[None]).logits[0])
    runner, request = (
        example.Runner(model, SETTINGS, 16, 1, 32),
        example.Request(tokens.tolist(), 32, [*range(15, 0, -1)]),
    )
    logits = []
    for count in (9, 9, 1, 1, 1):
        hidden, _ = runner.forward([(request, request.tokens[request.cached :][:count], None)])
        logits.append(model.lm_head(hidden))
        request.cached += count
    baseline.check_result(torch.cat(logits))
    assert runner.network.layout.bytes_per_page == 2 * 576 * 4


def test_speculation_on_smollm2_gives_the_greedy_tokens_in_fewer_steps(example):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": example.PROMPTS[3]}]
    prompts = [
        transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(chat, add_generation_prompt=True)[
            "input_ids"
        ]
    ]
    plain, guessed = (
        serve(example, model, prompts, 12, size, page_size=16, chunked_prefill_size=0) for size in (0, 16)
    )
    assert plain[0] == guessed[0] == greedy(model, prompts, 12)
    assert sum(guessed[1].steps.values()) < sum(plain[1].steps.values())
