"""Asks torch's own cuDNN gate about every call that the adapter makes on fake CUDA tensors."""

import itertools
import json
import os
from collections import Counter

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.backends import cuda
from torch.utils._python_dispatch import TorchDispatchMode

import attn_registry as ar
from attn_backends.torch_cudnn_sdpa.kernel import Cudnn
from attn_registry._machine.software import torch_build
from attn_registry.toolkit import Call

torch.cuda.is_available = lambda: False
mode, seen = FakeTensorMode(allow_non_fake_inputs=True), Counter()
build = torch_build()
platform = ar.load_platform("h100").replace(sm=int(os.environ["FAKE_SM"]), torch=build.torch, cudnn=build.cudnn)


def fake(*shape, dtype, grad=False):
    return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cuda", 0), requires_grad=grad)


def gate(q, k, v, bias, dropout, causal, grad):
    q = fake(*q.shape, dtype=q.dtype, grad=True) if grad else q
    with torch.enable_grad():
        return cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, bias, dropout, causal, q.shape[1] != k.shape[1]))


class Judge(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "cudnn_attention" in operator.__name__:
            q, k, v, bias, _, dropout, causal = args[:7] + (0.0, False)[len(args) - 5 :]
            assert gate(q, k, v, bias, dropout, causal, "grad" in spec.needs), (spec, q.shape, k.shape)
            seen["accepted"] += 1
        assert operator.__name__.partition(".")[0] not in ("_local_scalar_dense", "nonzero"), "a host sync"
        return operator(*args, **kwargs or {})


# The constructor's own question to the gate would allocate on the card.
Cudnn.torch_accepts = lambda _: True
SIZES = [(8, 8), (72, 72), (128, 64), (192, 128), (160, 160), (256, 256), (68, 68), (264, 264)]
OPTIONS = [{}, {"causal": True}, {"needs": ["mask", "lse"]}, {"needs": "grad"}, {"dropout": 0.25}, {"dropout": 0.1}]
for dtype, (size, size_v), options in itertools.product((torch.bfloat16, torch.float32), SIZES, OPTIONS):
    spec = ar.Spec(num_heads=8, num_kv_heads=2, head_size=size, head_size_v=size_v, dtype=dtype, **options)
    for q_len, kv_len in ((100, 100), (30, 200)):
        q, k, v = (fake(2, *shape, dtype=dtype) for shape in ((q_len, 8, size), (kv_len, 2, size), (kv_len, 2, size_v)))
        try:
            ar.select(spec, "torch_cudnn_sdpa", platform=platform)
        except ar.NoBackendError:
            with mode:
                accepted = gate(
                    *(each.transpose(1, 2) for each in (q, k, v)), None, spec.dropout, False, "grad" in spec.needs
                )
            seen[f"declined, though torch accepts {spec}" if accepted else "refused"] += 1
            continue
        mask = fake(2, 1, 1, kv_len, dtype=torch.bool) if "mask" in spec.needs else None
        call = Call(q, k, v, mask, return_lse="lse" in spec.needs, dropout=spec.dropout)
        with mode, Judge():
            out, lse = Cudnn(ar.Setup(spec=spec, platform=platform)).run(call)
        assert out.shape == (2, q_len, 8, size_v)
        assert not call.return_lse or lse.shape == (2, q_len, 8)
print(json.dumps(seen))
