"""Imaginary backends. Their limits are fixtures, not facts about any real kernel."""

import torch

import attn_registry as ar
from attn_registry import reference
from attn_registry.toolkit import Kernel

FORMS = ("dense", "varlen", "prefill", "decode")
HALF = ("float16", "bfloat16")
DTYPES = (*HALF, "float32")
EVERYWHERE = ("cpu", "cuda", "rocm", "mps")


class Constant(Kernel):
    """Fills the output with one number, so that a test can see who ran."""

    def __init__(self, setup, value=7.0):
        super().__init__(setup)
        self.value = value
        self.calls = []

    def run(self, call):
        self.calls.append(call)
        out = torch.full((*call.q.shape[:-1], call.v.shape[-1]), self.value, dtype=call.q.dtype)
        return out, torch.zeros(out.shape[:-1]) if call.return_lse else None


class Compressed(Kernel):
    """Paged attention from a compressed page list that it builds in `plan`, as vendor libraries do.

    `run` reads device tensors alone, so it behaves as a replayed graph would.
    """

    plans = 0

    def plan(self, batch):
        self.plans += 1
        state = {"ids": torch.zeros(batch.host.page_table.numel(), dtype=torch.int32)}
        state["starts"] = torch.zeros(len(batch.kv_lens) + 1, dtype=torch.int32)
        self.update(state, batch)
        return state

    def update(self, state, batch):
        counts = [-(-length // batch.page_size) for length in batch.kv_lens]
        ids = torch.cat([row[:count] for row, count in zip(batch.host.page_table, counts, strict=True)])
        state["ids"][: len(ids)] = ids
        state["starts"][1:] = torch.tensor(counts).cumsum(0)

    def run(self, call):
        self.last_call = call
        indices, starts = call.batch.device, call.state["starts"]
        table = [call.state["ids"][start:] for start in starts[:-1]]
        out, _ = reference.paged_attention(call.q, call.k, call.v, table, indices.kv_lens, indices.cu_seqlens_q)
        padding = torch.full((len(call.q) - len(out), *out.shape[1:]), torch.nan)
        return torch.cat([out, padding]).to(call.q.dtype), None


def capability(**fields):
    return ar.Capability(**{"forms": FORMS, "dtypes": DTYPES, "features": ("causal", "gqa")} | fields)


def backend(name, can=None, **fields):
    defaults = {"hardware": EVERYWHERE, "capabilities": [capability(**can or {})], "rank": 50, "build": Constant}
    return ar.Backend(name=name, **defaults | fields)


def registry(*backends):
    """torch_sdpa and these backends, whatever else is installed."""
    from attn_backends import torch_sdpa

    made = ar.Registry(installed=False)
    for each in (torch_sdpa, *backends):
        made.register(each)
    return made


def cuda(*sm, **versions):
    return [ar.Hardware("cuda", sm=sm[0] if len(sm) == 1 and isinstance(sm[0], range) else sm, **versions)]


def fleet():
    """Six backends in the shape of the real ones."""
    windows = ("causal", "gqa", "window")
    fa = ar.Backend(
        name="fa",
        aliases=["flash_attn"],
        hardware=cuda(range(80, 122)),
        capabilities=[capability(dtypes=HALF, head_sizes=range(32, 257, 32), features=(*windows, "grad"))],
        build=Constant,
        variants=[
            ar.Variant(name="fa2", rank=60, packages=[ar.Package("imaginary-fa2", checked="2.8", versions=">=2.7")]),
            ar.Variant(
                name="fa3",
                rank=80,
                hardware=cuda(90),
                packages=[ar.Package("imaginary-fa3", checked="3.0")],
                capabilities=[
                    capability(dtypes=HALF, head_sizes=range(32, 257, 32), features=windows),
                    capability(forms=FORMS[2:], dtypes=HALF, kv_dtypes=["fp8_e4m3"], rounds_query=True),
                ],
            ),
        ],
    )
    trtllm = ar.Backend(
        name="trtllm_mha",
        hardware=cuda(100, 103, 120),
        capabilities=[
            capability(forms="prefill", dtypes=HALF, page_sizes=(16, 32, 64), hardware=cuda(100, 103)),
            capability(forms="decode", dtypes=HALF, page_sizes=(16, 32, 64), features=(*windows, "sinks")),
        ],
        rank=90,
        build=Constant,
    )
    return registry(
        fa,
        trtllm,
        backend("flashinfer", {"forms": FORMS[1:], "dtypes": HALF}, hardware=cuda(range(75, 122)), rank=70),
        backend("triton", {"features": windows}, aliases=["TRITON_ATTN"], hardware=["cuda", "rocm"], rank=30),
        backend("torch_cudnn_sdpa", {"forms": "dense"}, aliases=["cudnn_sdpa"], hardware=cuda(90), rank=20),
    )


def codes(outcome, name):
    return [rejection.code for rejection in outcome.rejected[name]]


def spec(**fields):
    return ar.Spec(**{"num_heads": 4, "head_size": 128, "dtype": "bfloat16"} | fields)


def small(**fields):
    return ar.Spec(**{"num_heads": 2, "head_size": 8, "dtype": "float32"} | fields)
