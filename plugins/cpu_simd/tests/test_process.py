"""The kernels among torch's threads, Python's threads, forks, tracers and gradients."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import attn_registry as ar
from attn_registry import reference

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import os, re, resource, signal, torch
import attn_registry as ar

def attend(*tensors):
    return ar.attention(*tensors, backend="cpu_simd")

def ticks():
    stats = {each: open(f"/proc/self/task/{each}/stat").read().split() for each in os.listdir("/proc/self/task")}
    return {each: int(fields[13]) for each, fields in stats.items()}

torch.set_num_threads(3)
tensors = torch.randn(3, 1, 1024, 4, 64) + 1
"""


def printed_by(program):
    command = [sys.executable, "-c", PRELUDE + program]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=200, check=True).stdout.split()


def layer(**fields):
    spec = ar.Spec(num_heads=2, head_size=16, dtype="float32", causal=True, **fields)
    return ar.Attention(spec, "cpu_simd", "cpu")


@linux_only
def test_it_works_on_torchs_threads_and_starts_none():
    program = """
existing = ticks().keys()
for count in (3, 1):
    torch.set_num_threads(count)
    attend(*tensors)
    before = ticks()
    for _ in range(40):
        attend(*tensors)
    used = [ticks()[each] - before[each] for each in before]
    print(ticks().keys() <= existing, sum(each > sum(used) / 10 for each in used))
"""
    assert printed_by(program) == ["True", "3", "True", "1"]


@linux_only
def test_it_works_on_both_sides_of_a_fork():
    program = """
expected = attend(*tensors)
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(0 if torch.allclose(attend(*tensors), expected) else 1)
print(os.waitpid(child, 0)[1], torch.equal(attend(*tensors), expected), torch.get_num_threads())
"""
    assert printed_by(program) == ["0", "True", "3"]


@linux_only
def test_scratch_memory_does_not_grow_with_the_keys():
    """As float32, these keys would take 128 MB, and their scores as much."""
    program = """
def peak_mb():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

q, k = torch.ones(1, 64, 1, 64).half(), torch.ones(1, 2**19, 1, 64, dtype=torch.half)
attend(q, k[:, :2000], k[:, :2000])
before = peak_mb()
attend(q, k, k), attend(q[:, :1], k, k)
print(peak_mb() - before)
"""
    assert float(*printed_by(program)) < 4


def test_python_runs_while_a_call_does():
    """Another thread sees the output half written."""
    torch.set_num_threads(1)
    q, out = torch.ones(64, 1024, 2, 16), torch.zeros(64, 1024, 2, 16)
    first, last = out[0, 0, 0].numpy(), out[-1, -1, -1].numpy()
    call = threading.Thread(target=layer(), args=(q, q, q), kwargs={"out": out})
    call.start()
    seen = set()
    while call.is_alive():
        seen.add((bool(first[0]), bool(last[0])))
    assert (True, False) in seen


def test_threads_share_a_layer():
    torch.manual_seed(0)
    attn, inputs = layer(), [torch.randn(3, 2, 300 + at % 2, 2, 16) for at in range(32)]
    with ThreadPoolExecutor(4) as pool:
        for tensors, out in zip(inputs, pool.map(lambda tensors: attn(*tensors), inputs), strict=True):
            torch.testing.assert_close(out, reference.attention(*tensors, causal=True)[0].float())


def test_subnormal_numbers_work_again_after_a_call():
    layer()(*torch.ones(3, 1, 4, 2, 16))
    assert sys.float_info.min / 2 > 0


def test_a_call_that_needs_gradients_goes_to_another_backend():
    q = torch.randn(1, 4, 2, 16, requires_grad=True)
    (found,) = torch.autograd.grad(ar.attention(q, q, q, backend="cpu_simd/auto").sum(), q)
    torch.testing.assert_close(found, *torch.autograd.grad(reference.attention(q, q, q)[0].sum(), q))


def test_it_runs_in_a_compiled_graph():
    attn, tensors = layer(), torch.randn(3, 1, 40, 2, 16)
    assert torch.equal(torch.compile(attn, backend="aot_eager", fullgraph=True)(*tensors), attn(*tensors))


def with_a_tangent(function, q):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(q, q))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        torch.jit.trace,
        lambda function, q: make_fx(function)(q),
        lambda function, q: torch.vmap(function)(q[None]),
        with_a_tangent,
        lambda function, q: function(FakeTensorMode().from_tensor(q)),
    ],
    ids=["jit", "make_fx", "vmap", "forward_ad", "fake"],
)
def test_a_tracer_that_would_miss_the_kernel_gets_an_error(trace):
    attn, q = layer(), torch.ones(1, 4, 2, 16)
    attn(q, q, q)
    with pytest.raises(ar.AttentionError, match="ask for the backend 'torch_sdpa'"):
        trace(lambda q: attn(q, q, q), q)
