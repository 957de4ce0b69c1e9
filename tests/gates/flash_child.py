"""Asks torch's own FlashAttention gate about what fa2_torch declares, and runs its calls on fake CUDA tensors."""

import itertools
import json
import os
from collections import Counter

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.backends import cuda

import attn_registry as ar
from attn_backends.fa.from_torch import Torch2
from attn_registry._machine.software import torch_build
from attn_registry.toolkit import Call

torch.cuda.is_available = lambda: False
mode, seen = FakeTensorMode(allow_non_fake_inputs=True), Counter()
platform = ar.load_platform("h100").replace(sm=int(os.environ["FAKE_SM"]), torch=torch_build().torch)


def fake(*shape, dtype, grad=False):
    return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cuda", 0), requires_grad=grad)


OPTIONS = [{"needs": "lse", "causal": True, "window": (9, 0)}, {"needs": "grad"}, {"needs": "grad", "dropout": 0.1}]
for dtype, size, options in itertools.product((torch.bfloat16, torch.float32), (8, 72, 192, 208, 256, 264), OPTIONS):
    spec = ar.Spec(num_heads=8, num_kv_heads=2, head_size=size, dtype=dtype, **options)
    q, k = fake(2, 8, 30, size, dtype=dtype, grad="grad" in spec.needs), fake(2, 2, 200, size, dtype=dtype)
    with mode:
        accepted = cuda.can_use_flash_attention(cuda.SDPAParams(q, k, k, None, spec.dropout, False, True))
    try:
        ar.select(spec, "fa2_torch", platform=platform)
    except ar.NoBackendError:
        seen[f"declined, though torch accepts {spec}" if accepted else "refused"] += 1
        continue
    seen["accepted" if accepted else f"declared, though torch refuses {spec}"] += 1
    q, k = fake(2, 30, 8, size, dtype=dtype), fake(2, 200, 2, size, dtype=dtype)
    call = Call(q, k, k, return_lse="lse" in spec.needs, dropout=spec.dropout)
    with mode:
        out, lse = Torch2(ar.Setup(spec=spec, platform=platform)).run(call)
    assert out.shape == q.shape
    assert not call.return_lse or lse.shape == q.shape[:-1]
print(json.dumps(seen))
