"""Compiles the triton backend's kernels for cards that are not here.

The real adapter makes the calls, and Triton's real launcher specialises their arguments. Only the driver is a
stand-in, and nothing is launched. As a program, it prints the table in docs/triton.md.
"""

import contextlib
import itertools
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import attn_registry as ar
from attn_backends.triton import launch
from attn_backends.triton.adapter import TritonKernel
from attn_backends.triton.options import OPTIONS
from attn_registry.toolkit import Batch, Call, Indices, RequestTable
from attn_registry.toolkit._dtypes import TORCH_DTYPES

CARDS = ["t4", "a100", "a10", "l40s", "h100", "b200", "rtx5090", "mi300x"]
SIZES = [64, 128, 256]


class Compiled(NamedTuple):
    kernel: str
    key: str
    shared: int
    registers: int
    #: Bytes of stack, or of scratch memory, for each thread.
    spilled: int
    tensor_cores: str
    #: ptxas gave up overlapping Hopper's matrix instructions, and waits for each one.
    serialised: bool
    #: The copies of a block of keys that its main loop keeps in shared memory, to load one while it uses another.
    buffers: int
    copy_engine: bool


@contextlib.contextmanager
def driver_for(platform):
    target = GPUTarget("cuda", platform.sm, 32) if platform.sm else GPUTarget("hip", platform.arch, 64)
    drivers, before = triton.runtime.driver, triton.runtime.driver._active
    # Triton keeps a cache for each device, so each card gets a number of its own.
    utils = SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": platform.shared_memory_bytes},
        unload_module=lambda _: None,
        load_binary=lambda *_: (0, 0, 0, 0, 1024),
    )
    drivers.set_active(
        SimpleNamespace(
            get_current_device=lambda: platform.name,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
            launcher_cls=lambda *_: lambda *_: None,
            utils=utils,
        )
    )
    try:
        yield
    finally:
        drivers.set_active(before)


def kernel_for(card, spec, **options):
    """The backend's kernel for a card, on tensors that lie on the CPU."""
    options = {each.name: each.default for each in OPTIONS} | options
    kernel = TritonKernel(ar.Setup(spec=spec, platform=ar.load_platform(card), options=options))
    kernel._card._properties = SimpleNamespace(multi_processor_count=132, L2_cache_size=50 << 20)
    return kernel


def compile_call(card, spec, q_len=300, kv_len=200, sequences=2, mask=torch.bool, only=None, **options):
    """Every kernel that one call of this spec launches, the backward pass included if it needs gradients."""
    kernel, found, real = kernel_for(card, spec, **options), [], launch.Launch.through_triton

    def instead_of_launching(self, arguments, only_compile):
        if only in (None, self._kernel.__name__):
            found.append(_measure(real(self, arguments, only_compile=True)))

    call = sample_call(spec, 1 if spec.form == "decode" else q_len, kv_len, sequences, mask)
    call.state = call.batch and kernel.plan(call.batch)
    with driver_for(kernel.setup.platform), mock.patch.object(launch.Launch, "through_triton", instead_of_launching):
        out, _ = kernel.run(call)
        if "grad" in spec.needs:
            out.backward(torch.empty_like(out))
    return found


def sample_call(spec, q_len, kv_len, sequences, mask=torch.bool):
    def tensor(*shape, dtype=spec.dtype):
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype], requires_grad="grad" in spec.needs)

    pages = -(-kv_len // (spec.page_size or 1))
    q_axes = (sequences, q_len) if spec.form == "dense" else (sequences * q_len,)
    kv_axes = {"dense": (sequences, kv_len), "varlen": (sequences * kv_len,)}.get(spec.form, (pages, spec.page_size))
    call = Call(
        tensor(*q_axes, spec.num_heads, spec.head_size),
        tensor(*kv_axes, spec.num_kv_heads, spec.head_size, dtype=spec.cache_dtype),
        tensor(*kv_axes, spec.num_kv_heads, spec.head_size_v, dtype=spec.cache_dtype),
        mask=torch.empty(sequences, 1, q_len, kv_len, dtype=mask) if "mask" in spec.needs else None,
        sinks=torch.empty(spec.num_heads) if "sinks" in spec.needs else None,
        alibi_slopes=torch.empty(spec.num_heads) if "alibi" in spec.needs else None,
        return_lse="lse" in spec.needs,
        dropout=spec.dropout,
        key_indices=torch.zeros(*q_axes, kv_len, dtype=torch.int32) if "selected_keys" in spec.needs else None,
        k_scales=torch.ones(spec.num_kv_heads) if "tensor_scales" in spec.needs else None,
    )
    call.v = call.k[..., : spec.head_size_v] if spec.latent else call.v
    steps = torch.arange(sequences + 1, dtype=torch.int32)
    tables = {
        field: RequestTable(steps.clone(), steps.new_zeros(sequences, columns))
        for need, field, columns in (("spans", "span_table", 2), ("tree", "tree_table", 3))
        if need in spec.needs
    }
    if spec.form != "dense" or tables:
        indices = Indices(
            cu_seqlens_q=steps * q_len,
            cu_seqlens_k=steps * kv_len,
            kv_lens=steps.diff() * kv_len,
            page_table=steps.new_zeros(sequences, pages),
        )
        lengths = {"q_lens": (q_len,) * sequences, "kv_lens": (kv_len,) * sequences}
        bounds = {"max_q_len": q_len, "max_kv_len": kv_len, "page_size": spec.page_size}
        call.batch = Batch(**lengths, **bounds, **tables, host=indices, device=indices, fixed=False, metadata={})
    return call


def _measure(compiled):
    serialised = False
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        registers, spilled = (
            re.search(rf"\.{key}:\s+(\d+)", code) for key in ("vgpr_count", "private_segment_fixed_size")
        )
    else:
        code = compiled.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
            if "wgmma" in code:
                machine_code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name], text=True)
                serialised = machine_code.count("WARPGROUP.DEPBAR") >= machine_code.count("HGMMA")
        registers, spilled = (re.search(rf"{key}:(\d+)", usage) for key in ("REG", "STACK"))
    cores = next((name for name in ("tcgen05.mma", "wgmma", "mma.sync", "v_mfma") if name in code), "")
    depths = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x(?:\d+x)*b?f\d", compiled.asm["ttgir"])
    sizes = compiled.metadata.shared, int(registers[1]), int(spilled[1])
    pipeline = max(map(int, depths), default=1), "cp.async.bulk.tensor" in code
    return Compiled(compiled.name, compiled.hash, *sizes, cores, serialised, *pipeline)


def usual_spec(card, form, size, wide=False, **options):
    """A causal layer with groups of 4, in 16 bits or 32."""
    dtype = "float32" if wide else "float16" if card == "t4" else "bfloat16"
    paged = {"page_size": 16} if form in ("prefill", "decode") else {}
    fields = {"num_heads": 8, "num_kv_heads": 2, "head_size": size, "dtype": dtype, "causal": True}
    return ar.Spec(form=form, **fields | paged | options)


def compile_row(card, size, wide=False):
    """One row of the tile table: the forward kernel, the two backward ones, decode and paged prefill."""
    training = usual_spec(card, "dense", size, wide, needs="grad")
    declined = ar.select(training, "triton/auto", platform=card).backend != "triton"
    # In float32, prefill shares the forward kernel's tile and has room to spare.
    forms = ["decode"] if wide else ["decode", "prefill"]
    dense = compile_call(card, training.replace(needs=()) if declined else training)
    return [*dense, *(compile_call(card, usual_spec(card, form, size, wide))[0] for form in forms)]


def compile_every_option(card):
    options, needs = {"window": (99, 0), "chunk": 512, "softcap": 30.0, "head_size_v": 64}, ["alibi", "sinks", "lse"]
    paged = {"page_size": 3, **options}
    dense = usual_spec(card, "dense", 72, dropout=0.1, needs=[*needs, "mask", "grad", "spans"], **options)
    prefill = usual_spec(card, "prefill", 128, kv_dtype="fp8_e5m2", needs=[*needs, "spans", "tree"], **paged)
    needs += ["selected_keys", "tensor_scales"]
    decode = usual_spec(card, "decode", 128, kv_dtype="fp8_e4m3", needs=needs, **paged)
    return [*compile_call(card, dense), *compile_call(card, prefill), *compile_call(card, decode, kv_len=2048)]


def compile_latent(card, heads, wide=False, **options):
    """DeepSeek's decode."""
    fields = {"latent": True, "num_heads": heads, "num_kv_heads": 1, "head_size_v": 512, "scale": 0.07, "page_size": 64}
    return compile_call(card, usual_spec(card, "decode", 576, wide, **fields, **options))


def _table_row(job):
    card, size = job
    kernels = compile_row(card, size) if size else [*compile_latent(card, 16), *compile_latent(card, 128)]
    cells = [
        f"{each.shared // 1024} / {each.registers}" + (f" / **{each.spilled}**" if each.spilled else "")
        for each in kernels
    ]
    target = ar.load_platform(card).hardware.split()[1]
    return f"| {' | '.join([target, *([str(size)] if size else []), *cells])} |"


if __name__ == "__main__":
    tables = {
        ("Target", "Head size", "Forward", "dQ", "dK and dV", "Decode", "Paged prefill"): SIZES,
        ("Target", "Latent decode, 16 heads", "128 heads"): [None],
    }
    with ProcessPoolExecutor() as pool:
        for headers, sizes in tables.items():
            print(f"\n| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
            for row in pool.map(_table_row, itertools.product(sys.argv[1:] or CARDS, sizes)):
                print(row, flush=True)
