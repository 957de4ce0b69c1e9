"""A small server's core: SmolLM2 with a page pool, continuous batching and chunked prefill.

Prefill and decode each have their own backend, chosen by the server flags (try --help). Each step makes one plan,
which all layers share. On a GPU, decode steps replay CUDA graphs. It downloads SmolLM2-135M-Instruct (269 MB).
"""

import argparse
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import attn_registry as ar

PROMPTS = [
    "What is the capital of France?",
    "Explain to a child, in two or three short sentences, why the sky is blue during the day and red at sunset.",
    "Write a Python function that adds two numbers.",
    "Name three rivers.",
    "Give me one word for the opposite of cold.",
]


@dataclass
class Request:
    tokens: list[int]
    #: The length at which it ends, at the latest.
    limit: int
    pages: list[int] = field(default_factory=list)
    #: How many of its tokens are in the cache.
    cached: int = 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached


class Network:
    """The model's own weights and norms, around attention over our cache."""

    def __init__(self, model: PreTrainedModel, layout: ar.CacheLayout, num_pages: int) -> None:
        self.model, self.page_size = model, layout.page_size
        self.caches = [layout.allocate(num_pages, model.device) for _ in model.model.layers]

    def __call__(self, attn: ar.Attention, plan: ar.Plan, inputs: Tensor) -> Tensor:
        """`inputs` has three rows: each token, its position, and its slot in the cache."""
        tokens, positions, slots = inputs
        body, where = self.model.model, (slots // self.page_size, slots % self.page_size)
        x = body.embed_tokens(tokens)
        cos, sin = (each[0, :, None] for each in body.rotary_emb(x, positions[None]))

        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        for layer, (k_cache, v_cache) in zip(body.layers, self.caches, strict=True):
            own, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (each(normed).unflatten(1, (-1, own.head_dim)) for each in (own.q_proj, own.k_proj, own.v_proj))
            # The runner owns the cache, and writes the new tokens before it attends.
            k_cache[where], v_cache[where] = rotated(k).to(k_cache.dtype), v.to(v_cache.dtype)
            x = x + own.o_proj(attn(rotated(q), k_cache, v_cache, plan).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return body.norm(x)


class DecodeGraph:
    """A decode step of one batch size. Without a GPU, the same code runs eagerly."""

    def __init__(self, network: Network, attn: ar.Attention, batch_size: int, max_length: int) -> None:
        self.plan = attn.graph_plan(batch_size, max_length)
        self.inputs = torch.zeros(3, batch_size, dtype=torch.int64, device=network.model.device)
        self.run: Callable[[], Tensor] = lambda: network(attn, self.plan, self.inputs)
        if self.inputs.is_cuda:
            # Once before the capture, so that kernels compile and workspaces exist.
            self.run()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                hidden = self.run()
            self.run = lambda: (graph.replay(), hidden)[1]

    def __call__(self, inputs: Tensor, table: list[list[int]], kv_lens: list[int]) -> Tensor:
        # The padding writes to slot 0, which no request owns.
        self.inputs.zero_()[:, : len(kv_lens)] = inputs
        self.plan.update(page_table=table, kv_lens=kv_lens)
        return self.run()[: len(kv_lens)]


class Runner:
    def __init__(self, model: PreTrainedModel, settings: dict, num_pages: int, max_batch: int, max_length: int) -> None:
        config, graphs = model.config, settings["cuda_graph_decode"] == "full"
        self.layers = {}
        for phase in ("prefill", "decode"):
            spec = ar.Spec(
                form=phase,
                num_heads=config.num_attention_heads,
                num_kv_heads=config.num_key_value_heads,
                head_size=config.head_dim,
                dtype=model.dtype,
                page_size=settings["page_size"],
                kv_dtype=None if settings["kv_cache_dtype"] == "auto" else settings["kv_cache_dtype"],
                needs=["cuda_graph"] if graphs and phase == "decode" else [],
            )
            backend = settings[f"{phase}_variant"] or settings[f"{phase}_backend"]
            self.layers[phase] = ar.Attention(spec, backend, model.device, backend_options=settings["backend_options"])
            self.layers[phase].warmup()

        self.network = Network(model, ar.cache_layout(self.layers.values()), num_pages)
        sizes = sorted({min(1 << power, max_batch) for power in range(max_batch.bit_length() + 1)}) if graphs else []
        self.graphs = {size: DecodeGraph(self.network, self.layers["decode"], size, max_length) for size in sizes}
        self.chunk = settings["chunked_prefill_size"] if (settings["chunked_prefill_size"] or 0) > 0 else sys.maxsize
        self.free, self.max_batch = list(range(1, num_pages)), max_batch
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.steps = dict.fromkeys(self.layers, 0)

    def admit(self) -> None:
        """A request gets all its pages at once, so a running one is never stuck."""
        while self.waiting and len(self.running) < self.max_batch:
            count = -(-self.waiting[0].limit // self.network.page_size)
            if count > len(self.free):
                if not self.running:
                    raise SystemExit(f"A request needs {count} pages, and the pool has {len(self.free)}.")
                return
            request = self.waiting.popleft()
            request.pages, self.free = self.free[:count], self.free[count:]
            self.running.append(request)

    def schedule(self) -> list[tuple[Request, int]]:
        """Each request's tokens for this step. Those that decode come first, and prompts share what is left."""
        batch, room = [], self.chunk
        for request in sorted(self.running, key=lambda each: each.pending):
            if count := min(request.pending, room):
                batch.append((request, count))
                room -= count
        return batch

    def step(self, end_token: int) -> None:
        self.admit()
        batch, size = self.schedule(), self.network.page_size
        columns = [
            (request.tokens[at], at, request.pages[at // size] * size + at % size)
            for request, count in batch
            for at in range(request.cached, request.cached + count)
        ]
        inputs = torch.tensor(columns, device=self.network.model.device).T
        table, kv_lens = [request.pages for request, _ in batch], [request.cached + count for request, count in batch]
        offsets = [0, *accumulate(count for _, count in batch)]

        # Lengths and tables are plain lists, so planning never waits for the device.
        phase = "decode" if len(columns) == len(batch) else "prefill"
        attn = self.layers[phase]
        if phase == "decode" and self.graphs:
            graph = self.graphs[min(size for size in self.graphs if size >= len(batch))]
            hidden = graph(inputs, table, kv_lens)
        else:
            hidden = self.network(attn, attn.plan(page_table=table, kv_lens=kv_lens, cu_seqlens_q=offsets), inputs)
        self.steps[phase] += 1

        best = self.network.model.lm_head(hidden[[end - 1 for end in offsets[1:]]]).argmax(-1).tolist()
        for (request, count), token in zip(batch, best, strict=True):
            request.cached += count
            if not request.pending:
                request.tokens.append(token)
                if token == end_token or len(request.tokens) == request.limit:
                    self.running = [each for each in self.running if each is not request]
                    self.free += request.pages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    ar.add_cli_args(parser)
    parser.add_argument("--tokens", type=int, default=24, help="the most new tokens for each prompt")
    parser.add_argument("--max-batch", type=int, default=3, help="requests that run side by side")
    parser.add_argument("--cache-tokens", type=int, default=2048, help="the size of the page pool")
    # In 16 bits, two correct runners may round a near tie differently.
    parser.set_defaults(model_path="HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    arguments = parser.parse_args()

    platform = ar.detect_platforms()[0]
    deployment = ar.check_deployment(arguments, platform)
    if not deployment.ok:
        print(*deployment.errors, sep="\n", file=sys.stderr)
        return 1
    for change in deployment.changes:
        print(change)
    settings = deployment.resolved

    tokenizer = AutoTokenizer.from_pretrained(arguments.model_path)
    model = AutoModelForCausalLM.from_pretrained(arguments.model_path, dtype=settings["dtype"]).to(platform.device)
    chats = ([{"role": "user", "content": prompt}] for prompt in PROMPTS)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    requests = [Request(list(prompt), len(prompt) + arguments.tokens) for prompt in prompts]

    num_pages = 1 + arguments.cache_tokens // settings["page_size"]
    runner = Runner(model, settings, num_pages, arguments.max_batch, max(each.limit for each in requests))
    runner.waiting += requests
    while runner.waiting or runner.running:
        runner.step(tokenizer.eos_token_id)

    same = True
    for text, prompt, request in zip(PROMPTS, prompts, requests, strict=True):
        print(f"\n> {text}\n{tokenizer.decode(request.tokens[len(prompt) :], skip_special_tokens=True)}")
        alone = torch.tensor([prompt], device=model.device)
        same &= model.generate(alone, do_sample=False, max_new_tokens=arguments.tokens)[0].tolist() == request.tokens
    print()
    for phase, layer in runner.layers.items():
        print(f"{phase}: {runner.steps[phase]} steps on {layer.selection.pin}")
    print("The greedy tokens are the same as Transformers'." if same else "The greedy tokens DIFFER.")
    return 0 if same else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
