"""Stands in for the two binaries below vLLM's Python, behind the schemas that they register.

Its FlashAttention-2 goes on to upstream's host code, of which it is a fork, and its FlashAttention-4 to its own checks.
"""

import sys
import types
from pathlib import Path

import torch
from torch.nn.functional import pad

import fake_fa3
import fake_fa4
from arithmetic import assert_aligned, gathered

#: The sinks that each call of FlashAttention-3 has given the kernel.
sinks_given = []


def install(sm):
    import vllm

    install.libraries = []
    for name, kernel in (("_vllm_fa2_C", flash2), ("_vllm_fa3_C", flash3)):
        sys.modules[f"vllm.vllm_flash_attn.{name}"] = types.ModuleType(name)
        schema = (Path(vllm.__file__).parent / "vllm_flash_attn" / f"{name}.schema").read_text()
        install.libraries.append(library := torch.library.Library(name, "DEF"))
        library.impl(library.define(schema), by_name(schema, kernel), "CPU")
    if sm // 10 == 10:
        fake_fa4.install(sm, "vllm.vllm_flash_attn")


def by_name(schema, kernel):
    names = [each.name for each in torch._C.parse_schema(schema).arguments]
    return lambda *values: kernel(dict(zip(names, values, strict=True)))


def flash2(arguments):
    import flash_attn_2_cuda as host

    assert not arguments["p_dropout"], "This flash attention build does not support dropout."
    if (table := arguments["block_table"]) is not None:
        assert arguments["k"].shape[1] % 16 == 0, "Paged KV cache block size must be divisible by 16"
        assert_aligned(arguments["k"], arguments["v"])
        arguments |= in_large_pages(table, **arguments)
    return host.varlen_fwd(*(value for name, value in arguments.items() if name != "num_splits"))[:2]


def in_large_pages(table, k, v, seqused_k, **_):
    """The same keys with one page for each request, of a size that upstream takes."""
    lengths = seqused_k.tolist()
    size = max(lengths) // 256 * 256 + 256

    def moved(cache):
        requests = [gathered(cache, pages, length) for pages, length in zip(table, lengths, strict=True)]
        return torch.stack([pad(each, (0, 0, 0, 0, 0, size - len(each))) for each in requests]).to(cache.dtype)

    offsets, own = pad(seqused_k.cumsum(0), (1, 0)).int(), torch.arange(len(table), dtype=torch.int32)[:, None]
    return {"k": moved(k), "v": moved(v), "block_table": own, "cu_seqlens_k": offsets, "seqused_k": None}


def flash3(arguments):
    sinks_given.append(arguments["s_aux"])
    return list(
        fake_fa3.forward_of_fork(
            arguments | {"causal": arguments["is_causal"], "qv": arguments["q_v"]}, sinks_given[-1]
        )
    )
