"""Generates text through the registry and through Transformers' own SDPA, on a left-padded batch.

It downloads SmolLM2-135M-Instruct (269 MB), and fails unless both ways give the same greedy tokens.
"""

import argparse
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attn_registry as ar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Explain to a child, in two or three short sentences, why the sky is blue during the day.",
    "Write a Python function that adds two numbers.",
    "Name three rivers.",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="a name or a chain (default: automatic)")
    parser.add_argument("--tokens", type=int, default=32, help="new tokens for each prompt")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds each way")
    arguments = parser.parse_args()

    device = ar.detect_platforms()[0].device
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa").to(device)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt").to(
        device
    )

    def generate() -> tuple[torch.Tensor, float]:
        start = time.perf_counter()
        tokens = model.generate(
            **batch, do_sample=False, min_new_tokens=arguments.tokens, max_new_tokens=arguments.tokens
        )
        new = tokens[:, batch["input_ids"].shape[1] :].cpu()
        return new, new.numel() / (time.perf_counter() - start)

    # The two ways take turns, and the first round only warms up.
    theirs, ours = [], []
    for _ in range(arguments.rounds + 1):
        theirs.append(generate())
        with ar.enable(model, arguments.backend) as handle:
            ours.append(generate())

    for prompt, tokens in zip(PROMPTS, ours[0][0], strict=True):
        print(f"> {prompt}\n{tokenizer.decode(tokens, skip_special_tokens=True)}\n")
    print(handle, end="\n\n")
    for name, runs in (("sdpa", theirs), ("attn_registry", ours)):
        print(f"{name:14}{statistics.median(speed for _, speed in runs[1:] or runs):6.1f} tokens/s")
    same = all(torch.equal(tokens, theirs[0][0]) for tokens, _ in ours)
    print("The greedy tokens are the same." if same else "The greedy tokens DIFFER.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
