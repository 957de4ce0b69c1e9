"""Runs torch_sdpa on fake CUDA tensors, and has torch's own gates judge every fused call that it makes."""

import itertools
import json
import os
from collections import Counter

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.backends import cuda
from torch.utils._python_dispatch import TorchDispatchMode

import attn_registry as ar
from attn_backends.torch_sdpa.kernels import build
from attn_registry.toolkit import Batch, Call, Indices

torch.cuda.is_available = lambda: False
mode, seen = FakeTensorMode(allow_non_fake_inputs=True), Counter()


class Judge(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.partition(".")[0].removeprefix("_scaled_dot_product_")
        if name in ("flash_attention", "efficient_attention", "cudnn_attention"):
            named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
            q, k, v = args[:3]
            params = cuda.SDPAParams(
                q, k, v, named.get("attn_bias"), 0.0, named.get("is_causal", False), q.shape[1] != k.shape[1]
            )
            assert getattr(cuda, f"can_use_{name}")(params, True), (name, q.shape, k.shape, q.dtype)
            seen[name] += 1
        assert name not in ("_local_scalar_dense", "nonzero"), "a host sync"
        return operator(*args, **kwargs or {})


def fake(*shape, dtype):
    return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cuda", 0))


def run(dtype, size, kv_heads, lengths, options):
    q_len, kv_len = lengths
    needs = options.get("needs", ())
    form = "decode" if lengths == (1, 700) and "mask" not in needs else "dense"
    spec = ar.Spec(form=form, num_heads=8, num_kv_heads=kv_heads, head_size=size, dtype=dtype, **options)
    kernel = build(ar.Setup(spec=spec, platform=ar.load_platform("h100").replace(sm=int(os.environ["FAKE_SM"]))))
    q, k = fake(2, q_len, 8, size, dtype=dtype), fake(2, kv_len, kv_heads, size, dtype=dtype)
    call = Call(
        q, k, k, fake(2, 1, 1, kv_len, dtype=torch.bool) if "mask" in needs else None, return_lse="lse" in needs
    )
    if form == "decode":
        shapes = {"cu_seqlens_q": (3,), "cu_seqlens_k": (3,), "kv_lens": (2,), "page_table": (2, 1)}
        indices = Indices(**{name: fake(*shape, dtype=torch.int32) for name, shape in shapes.items()})
        lens = {"q_lens": (1, 1), "kv_lens": (700, 9), "max_q_len": 1, "max_kv_len": 700, "page_size": 700}
        call.q, call.batch = q[:, 0], Batch(**lens, host=indices, device=indices, fixed=False, metadata={})
        call.state = kernel.plan(call.batch)
    out, lse = kernel.run(call)
    assert (out.shape, out.dtype, out.device.type) == (call.q.shape, dtype, "cuda")
    assert not call.return_lse or lse.shape == call.q.shape[:-1]


OPTIONS = [
    {"causal": True},
    {"causal": True, "needs": ("lse",)},
    {"causal": True, "window": (99, 0)},
    {"needs": ("mask", "lse")},
]
with mode, Judge():
    for case in itertools.product(
        (torch.float16, torch.bfloat16, torch.float32),
        (20, 64, 512),
        (8, 2),
        ((1, 1), (1, 700), (1, 33), (100, 100), (1100, 1300)),
        OPTIONS,
    ):
        run(*case)
print(json.dumps(seen))
