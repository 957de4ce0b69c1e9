"""Whole models under `ar.enable`, beside their own attention. Results are compared before anything is timed.

It downloads SmolLM2-135M-Instruct (269 MB). The other models have random weights. The ViT runs only where timm is
installed, which takes a torchvision that was built for this torch.
"""

import argparse
import copy
import importlib.util
import itertools
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from timing import default_device, machine, medians, peak_bytes
from torch import Tensor, nn

import attn_registry as ar

sys.path.append(str(Path(__file__).parents[1] / "tests" / "runners"))
from plain import GPT, transformer_inputs

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SMALL | {"vocab_size": 1000, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 8192}


class Work(NamedTuple):
    model: nn.Module
    run: Callable[[Any], Tensor]
    #: The result in a wider dtype, for a model so deep that any two kernels drift apart by rounding.
    exact: Tensor | None = None
    #: It runs in a thread of its own, whose memory the profiler does not see.
    threaded: bool = False
    #: A backend without gradients then gives way to the next.
    trains: bool = False


def built(kind: str, attention: str = "sdpa", **fields: Any) -> Any:
    config = transformers.AutoConfig.for_model(kind, **fields)
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


def forward(model: nn.Module, lengths: list[int]) -> Work:
    """Padded on the right. Only the real tokens are compared."""
    tokens = torch.randint(3, 1000, (len(lengths), max(lengths)))
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return Work(model, lambda own: own(tokens, attention_mask=real.long()).last_hidden_state[real])


def smollm2(dtype: torch.dtype) -> Any:
    with torch.device("cpu"):  # Loading straight onto a GPU would take another package.
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype, attn_implementation="sdpa")


def batching(lengths: range, new_tokens: int) -> Work:
    """All of `generate_batch`, with the building of its cache."""
    prompts = [torch.randint(3, 1000, (each,)).tolist() for each in lengths]
    greedy = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    config = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=64, max_batch_tokens=512)

    def run(own: Any) -> Tensor:
        return torch.tensor([each.generated_tokens for each in own.generate_batch(prompts, greedy, config).values()])

    return Work(smollm2(torch.float32), run, threaded=True)


def plain(model: nn.Module, train: bool, *arguments: Any, **options: Any) -> Work:
    """With `train`, the backward pass too. The first weight's gradient is then compared."""

    @torch.enable_grad()
    def step(own: Any) -> Tensor:
        gradients = torch.autograd.grad(own(*arguments, **options)[..., 0].sum(), list(own.parameters()))
        return gradients[0] / gradients[0].abs().max()

    return Work(model, step if train else lambda own: own(*arguments, **options), trains=train)


def vit(name: str, batch: int, side: int, train: bool = False) -> Work:
    import timm

    return plain(timm.create_model(name, img_size=side), train, torch.randn(batch, 3, side, side))


def gpt(train: bool) -> Work:
    return plain(GPT(384, 6, 2, 256), train, torch.randint(65, (2, 256)))


def transformer(lengths: list[int], train: bool = False) -> Work:
    model = nn.Transformer(256, 4, 2, 2, 1024, batch_first=True)
    return plain(model, train, **transformer_inputs(lengths, 64, 256))


def decode(dtype: torch.dtype, padded: bool) -> Work:
    """One step. The cache is random, and is put back afterwards."""
    model = smollm2(dtype)
    cache, tokens = transformers.DynamicCache(config=model.config), torch.randint(3, 1000, (8, 1))
    for layer in range(model.config.num_hidden_layers):
        cache.update(*torch.randn(2, 8, 3, 2047, 64, dtype=dtype), layer)
    mask = (torch.arange(2048) >= 100 * padded * torch.arange(8)[:, None]).long()

    def step(own: Any, cache: Any = cache) -> Tensor:
        logits = own(tokens, attention_mask=mask, cache=cache).logits
        cache.crop(-1)
        return logits.float()

    wider = torch.float64 if dtype == torch.float32 and tokens.device.type != "mps" else torch.float32
    wide_cache = transformers.DynamicCache(config=model.config)
    for layer, each in enumerate(cache.layers):
        wide_cache.update(each.keys.to(wider), each.values.to(wider), layer)
    return Work(
        model, step, step(copy.deepcopy(model).to(tokens.device, wider), wide_cache) if wider != dtype else None
    )


def flux() -> Work:
    import diffusers

    sizes = {"attention_head_dim": 64, "num_attention_heads": 4, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    model = diffusers.FluxTransformer2DModel(**sizes, num_layers=1, num_single_layers=1, axes_dims_rope=(16, 24, 24))
    inputs = torch.randn(1, 1024, 64), torch.randn(1, 77, 64), torch.randn(1, 64), torch.ones(1)
    places = torch.rand(1024, 3), torch.rand(77, 3)
    return Work(model, lambda own: own(*inputs, *places).sample)


def unet(channels: int, heads: int) -> Work:
    import diffusers

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
    sizes = {"block_out_channels": (channels, 2 * channels), "layers_per_block": 1, "attention_head_dim": heads}
    model = diffusers.UNet2DConditionModel(**blocks, **sizes, cross_attention_dim=64)
    image, text = torch.randn(1, 4, 32, 32), torch.randn(1, 77, 64)
    return Work(model, lambda own: own(image, 3, text).sample)


CASES: list[tuple[str, str, Callable[[], Work]]] = [
    (
        "Mistral, window of 256, 8,192 tokens",
        "sdpa",
        lambda: forward(built("mistral", **DECODER, sliding_window=256), [8192]),
    ),
    (
        "Gemma 2, soft cap, 2,048 tokens",
        "eager",
        lambda: forward(built("gemma2", "eager", **DECODER, sliding_window=512), [2048]),
    ),
    ("Llama, 2,048 tokens", "sdpa", lambda: forward(built("llama", **DECODER), [2048])),
    ("Llama, 16 tokens", "sdpa", lambda: forward(built("llama", **DECODER), [16])),
    ("Llama, padded: 1,024 down to 256", "sdpa", lambda: forward(built("llama", **DECODER), [1024, 768, 512, 256])),
    ("BERT, padded: 512 down to 64", "sdpa", lambda: forward(built("bert", **SMALL), [*range(512, 0, -64)])),
    ("BERT, padded: 128 down to 16", "sdpa", lambda: forward(built("bert", **SMALL), [*range(128, 0, -16)])),
    ("SmolLM2, a decode step, 8 x 2,048", "sdpa", partial(decode, torch.float32, False)),
    ("the same, padded", "sdpa", partial(decode, torch.float32, True)),
    ("the same, unpadded, bf16", "sdpa", partial(decode, torch.bfloat16, False)),
    ("Flux, 1,024 + 77 tokens", "native", flux),
    ("UNet, 32 x 32, 320 channels as in Stable Diffusion", "native", partial(unet, 320, 8)),
    ("the same with 64 channels", "native", partial(unet, 64, 2)),
    ("SmolLM2, `generate_batch`: 8 prompts of 32 to 144, 16 new", "sdpa", partial(batching, range(32, 145, 16), 16)),
    ("nanoGPT-style, 2 x 256 tokens", "itself", partial(gpt, False)),
    ("nanoGPT-style, with the backward pass", "itself", partial(gpt, True)),
    ("`nn.Transformer`, 4 x 256 to 64 tokens", "itself", partial(transformer, [256] * 4)),
    ("`nn.Transformer`, padded: 256 down to 64", "itself", partial(transformer, [256, 192, 128, 64])),
    ("`nn.Transformer`, padded, with the backward pass", "itself", partial(transformer, [256, 192, 128, 64], True)),
]
if importlib.util.find_spec("timm"):
    CASES += [
        ("timm ViT-S/16, 2 x 197 tokens", "itself", partial(vit, "vit_small_patch16_224", 2, 224)),
        ("timm ViT-Ti/16, 1,025 tokens", "itself", partial(vit, "vit_tiny_patch16_224", 1, 512)),
        (
            "timm ViT-Ti/16, 2 x 197, with the backward pass",
            "itself",
            partial(vit, "vit_tiny_patch16_224", 2, 224, True),
        ),
    ]


def measure(work: Work, backends: list[str], rounds: int, device: str, clock: Callable[[], float]) -> str:
    theirs = work.model.eval().to(device)
    # The weights are shared, so that neither side finds its own colder in the cache.
    shared = {id(each): each for each in itertools.chain(theirs.parameters(), theirs.buffers())}
    stock, ours = partial(work.run, theirs), []
    expected = stock()
    for backend in backends:
        ar.enable(
            model := copy.deepcopy(theirs, dict(shared)),
            f"{backend}/auto" if work.trains and backend != "auto" else backend,
        )
        ours.append(partial(work.run, model))
        if work.exact is None:
            torch.testing.assert_close(work.run(model), expected, atol=1e-3, rtol=1e-3)
        else:
            error, usual = ((each - work.exact).norm() for each in (work.run(model), expected))
            assert error <= 1.5 * usual, (backend, error, usual)
    # A quick case can afford more rounds, and needs them.
    (once,) = medians([stock], 1, device, clock)
    rounds = max(rounds, min(20 * rounds, int(0.3 * rounds / once)))
    baseline, *times = medians([stock, *ours, stock], rounds, device, clock)
    # The profiler misses the release of a block that it did not see made, such as the cache of the step before.
    measured = () if work.threaded else (stock, stock, ours[-1])
    peaks = [f"{peak_bytes(each, device) / 1e6:,.0f} MB" for each in measured][1:] or ["-", "-"]
    return " | ".join([*(f"{baseline / each:.2f}x" for each in times), f"{baseline * 1e3:,.1f} ms", *peaks])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--only", default="", help="a word that a case's name must have")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    transformers.logging.disable_progress_bar()

    print(f"{machine(arguments.device)}; medians of at least {arguments.rounds} alternating rounds\n")
    backends = ["cpu_simd", "torch_sdpa"] if "cpu_simd" in ar.available_backends(arguments.device) else ["auto"]
    headers = ["Model", "Baseline", *(f"`{each}`" for each in backends), "Baseline against itself"]
    headers += ["Its time", "Its peak", "Our peak"]
    print(f"| {' | '.join(headers)} |\n" + "|---" * len(headers) + "|")
    for name, baseline, make in CASES:
        if arguments.only in name:
            torch.manual_seed(0)
            with torch.device(arguments.device):
                work = make()
            figures = measure(work, backends, arguments.rounds, arguments.device, clock)
            print(f"| {name} | {baseline} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
