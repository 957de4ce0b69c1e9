"""A small server's core: SmolLM2 with a page pool, continuous batching, chunked prefill and speculative decoding.

Prefill and decode each have their own backend, chosen by the server flags (try --help). Each step makes one plan,
which all layers share. On a GPU, decode steps replay CUDA graphs. It downloads SmolLM2-135M-Instruct (269 MB).
"""

import argparse
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise

import torch
from paged_networks import Network, network_for
from prompt_lookup import Draft, draft
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV3Config, PreTrainedModel

import attn_registry as ar

PROMPTS = [
    "What is the capital of France?",
    "Explain to a child, in two or three short sentences, why the sky is blue during the day and red at sunset.",
    "Write a Python function that adds two numbers.",
    "Correct the spelling: The quick brown fox jumps over the lazy dog, and the quick brown dog folows the fox.",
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


class DecodeGraph:
    """A decode step of one batch size. Without a GPU, the same code runs eagerly."""

    def __init__(self, network: Network, attn: ar.Attention, batch_size: int, max_length: int) -> None:
        self.plan = attn.graph_plan(batch_size, max_length)
        self.inputs = torch.zeros(2, batch_size, dtype=torch.int64, device=network.model.device)
        self.run: Callable[[], Tensor] = lambda: network(attn, self.plan, self.inputs)
        if self.inputs.is_cuda:
            # Once before the capture, so that kernels compile and workspaces exist.
            self.run()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                hidden = self.run()
            self.run = lambda: (graph.replay(), hidden)[1]

    def __call__(self, inputs: Tensor, page_table: list[list[int]], kv_lens: list[int]) -> Tensor:
        # The padding's slots are -1, so it writes nothing.
        self.inputs.zero_()[:, : len(kv_lens)] = inputs
        self.plan.update(page_table=page_table, kv_lens=kv_lens)
        return self.run()[: len(kv_lens)]


class Runner:
    def __init__(
        self,
        model: PreTrainedModel,
        settings: dict,
        num_pages: int,
        max_batch: int,
        max_length: int,
        tree_size: int = 0,
    ) -> None:
        self.network, self.tree_size, self.layers = network_for(model), tree_size, {}
        graphs = settings["cuda_graph_decode"] == "full"
        needs = {"prefill": ["tree"] if tree_size else [], "decode": ["cuda_graph"] if graphs else []}
        for phase in ("prefill", "decode"):
            spec = ar.Spec(
                form=phase,
                num_heads=model.config.num_attention_heads,
                dtype=model.dtype,
                page_size=settings["page_size"],
                kv_dtype=None if settings["kv_cache_dtype"] == "auto" else settings["kv_cache_dtype"],
                needs=needs[phase],
                **self.network.spec_fields(),
            )
            backend = settings[f"{phase}_variant"] or settings[f"{phase}_backend"]
            # The flags were resolved for plain attention, so another backend may have to take trees or a latent cache.
            backend = [backend, "auto"] if spec.latent or "tree" in spec.needs else backend
            self.layers[phase] = ar.Attention(spec, backend, model.device, backend_options=settings["backend_options"])
            self.layers[phase].warmup()

        self.network.allocate(ar.cache_layout(self.layers.values()), num_pages)
        sizes = sorted({min(1 << power, max_batch) for power in range(max_batch.bit_length() + 1)}) if graphs else []
        self.graphs = {size: DecodeGraph(self.network, self.layers["decode"], size, max_length) for size in sizes}
        self.chunk = settings["chunked_prefill_size"] if (settings["chunked_prefill_size"] or 0) > 0 else sys.maxsize
        self.free, self.max_batch = list(range(num_pages)), max_batch
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.steps = dict.fromkeys(self.layers, 0)

    def admit(self) -> None:
        """A request gets all its pages at once, so a running one is never stuck."""
        while self.waiting and len(self.running) < self.max_batch:
            count = -(-self.waiting[0].limit // self.network.layout.page_size)
            if count > len(self.free):
                if not self.running:
                    raise SystemExit(f"A request needs {count} pages, and the pool has {len(self.free)}.")
                return
            request = self.waiting.popleft()
            request.pages, self.free = self.free[:count], self.free[count:]
            self.running.append(request)

    def schedule(self) -> list[tuple[Request, list[int], Draft | None]]:
        """Each request's tokens for this step. Those that decode come first, and prompts share what is left."""
        batch, room = [], self.chunk
        for request in sorted(self.running, key=lambda each: each.pending):
            size = min(self.tree_size, request.limit - len(request.tokens), room)
            tree = draft(request.tokens, size) if request.pending == 1 and size > 1 else None
            if tokens := tree.tokens if tree else request.tokens[request.cached :][:room]:
                batch.append((request, tokens, tree))
                room -= len(tokens)
        return batch

    def forward(self, batch: list[tuple[Request, list[int], Draft | None]]) -> tuple[Tensor, ar.Plan]:
        columns = [
            (token, request.cached + depth)
            for request, tokens, tree in batch
            for token, depth in zip(tokens, tree.depths if tree else range(len(tokens)), strict=True)
        ]
        inputs = torch.tensor(columns, device=self.network.model.device).T
        # Lengths and tables are plain lists, so planning never waits for the device.
        step = {
            "page_table": [request.pages for request, _, _ in batch],
            "kv_lens": [request.cached + len(tokens) for request, tokens, _ in batch],
        }
        phase = "decode" if len(columns) == len(batch) else "prefill"
        self.steps[phase] += 1
        if phase == "decode" and self.graphs:
            graph = self.graphs[min(size for size in self.graphs if size >= len(batch))]
            return graph(inputs, **step), graph.plan
        if phase == "prefill" and self.tree_size:
            step["tree"] = [tree and tree.parents for _, _, tree in batch]
        plan = self.layers[phase].plan(**step, cu_seqlens_q=[0, *accumulate(len(tokens) for _, tokens, _ in batch)])
        return self.network(self.layers[phase], plan, inputs), plan

    def step(self, end_token: int) -> None:
        self.admit()
        batch = self.schedule()
        hidden, plan = self.forward(batch)
        starts = [0, *accumulate(len(tokens) for _, tokens, _ in batch)]
        # A tree needs the model's choice after each of its tokens, and anything else only after its last.
        rows = [
            range(start if tree else end - 1, end)
            for (_, _, tree), (start, end) in zip(batch, pairwise(starts), strict=True)
        ]
        choices = iter(self.network.model.lm_head(hidden[[*chain(*rows)]]).argmax(-1).tolist())
        moves = []
        for (request, tokens, tree), own in zip(batch, rows, strict=True):
            best = [next(choices) for _ in own]
            path = tree.accepted(best) if tree else [0]
            # The accepted tokens close up in the cache. The others' slots are written again later.
            moves += [(own[token], own[depth]) for depth, token in enumerate(path) if token != depth]
            request.cached += len(path) if tree else len(tokens)
            if request.cached >= len(request.tokens):
                self.extend(request, [best[token] for token in path], end_token)
        if moves:
            self.network.move(*plan.slots[torch.tensor(moves).T])

    def extend(self, request: Request, tokens: list[int], end_token: int) -> None:
        for token in tokens:
            request.tokens.append(token)
            if token == end_token or len(request.tokens) == request.limit:
                self.running = [each for each in self.running if each is not request]
                self.free += request.pages
                return


def tiny_deepseek(vocab_size: int) -> PreTrainedModel:
    """With random weights, because the smallest published latent model has 16 billion."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 32}
    experts = {
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    }
    config = DeepseekV3Config(vocab_size=vocab_size, initializer_range=0.1, **sizes, **heads, **experts)
    return AutoModelForCausalLM.from_config(config).eval()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    ar.add_cli_args(parser)
    parser.add_argument("--tokens", type=int, default=24, help="the most new tokens for each prompt")
    parser.add_argument("--max-batch", type=int, default=3, help="requests that run side by side")
    parser.add_argument("--cache-tokens", type=int, default=2048, help="the size of the page pool")
    parser.add_argument("--tree-size", type=int, default=0, help="check a tree of this many guesses at each step")
    parser.add_argument("--latent", action="store_true", help="run a tiny random DeepSeek-V3, on a latent cache")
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
    if arguments.latent:
        model = tiny_deepseek(len(tokenizer)).to(platform.device, getattr(torch, settings["dtype"]))
    else:
        model = AutoModelForCausalLM.from_pretrained(arguments.model_path, dtype=settings["dtype"]).to(platform.device)
    chats = ([{"role": "user", "content": prompt}] for prompt in PROMPTS)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    requests = [Request(list(prompt), len(prompt) + arguments.tokens) for prompt in prompts]

    num_pages = arguments.cache_tokens // settings["page_size"]
    runner = Runner(
        model, settings, num_pages, arguments.max_batch, max(each.limit for each in requests), arguments.tree_size
    )
    runner.waiting += requests
    while runner.waiting or runner.running:
        runner.step(tokenizer.eos_token_id)

    same = True
    for text, prompt, request in zip(PROMPTS, prompts, requests, strict=True):
        print(f"\n> {text}\n{tokenizer.decode(request.tokens[len(prompt) :], skip_special_tokens=True)}")
        alone = torch.tensor([prompt], device=model.device)
        options = {"do_sample": False, "max_new_tokens": arguments.tokens, "eos_token_id": tokenizer.eos_token_id}
        same &= model.generate(alone, **options)[0].tolist() == request.tokens
    print()
    for phase, layer in runner.layers.items():
        print(f"{phase}: {runner.steps[phase]} steps on {layer.selection.pin}")
    print("The greedy tokens are the same as Transformers'." if same else "The greedy tokens DIFFER.")
    return 0 if same else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
