"""Runs FlashInfer's real Python layer on CPU tensors, with stand-ins for the modules that it would compile.

Each stand-in names its arguments from the C++ parameter list in the wheel, and computes from those alone.
"""

import contextlib
import math
import os
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import torch

import attn_registry as ar
from arithmetic import (
    as_if_contiguous,
    assert_addressed,
    assert_aligned,
    assert_launches,
    attend,
    bound,
    gathered,
    spans,
)

KINDS = {"TensorView": torch.Tensor, "int64_t": int, "int": int, "size_t": int, "bool": int, "string&": str}
KINDS |= {"double": float | int, "float": float | int}

#: The last arguments of each stand-in, by the name of its C++ function.
last_call = {}
#: The pinned buffers from which a copy has been queued, and not waited for.
in_flight = {}
#: Set it to a function from a prefill plan's arguments to the workspace that upstream's scheduler takes.
scheduler = None


class Event:
    """Of a device that is as far behind as it may be."""

    def __init__(self, **_):
        self.after = {}

    def record(self, stream=None):
        self.after = dict(in_flight)

    def query(self):
        return not self.after.items() & in_flight.items()

    def synchronize(self):
        for address, _ in self.after.items() & in_flight.items():
            del in_flight[address]


def queue_copy(pinned):
    assert pinned.data_ptr() not in in_flight, "upstream overwrites a plan that is still being copied"
    in_flight[pinned.data_ptr()] = object()


def install(sm):
    cache = install.cache = tempfile.TemporaryDirectory()
    os.environ |= {
        "FLASHINFER_NO_DOWNLOAD": "1",
        "FLASHINFER_DISABLE_JIT": "1",
        "FLASHINFER_WORKSPACE_BASE": cache.name,
    }
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = f"{sm // 10}.{sm % 10}{'a' if sm >= 90 else ''}"
    import flashinfer

    card = SimpleNamespace(major=sm // 10, minor=sm % 10, multi_processor_count=132, name="a card")
    card.shared_memory_per_block_optin = ar.load_platform("h100").replace(sm=sm).shared_memory_bytes
    card.shared_memory_per_multiprocessor = card.shared_memory_per_block_optin + 1024
    empty = torch.empty
    torch.version.cuda = "13.0"
    torch.empty = lambda *sizes, pin_memory=False, **options: empty(*sizes, **options)
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.device = lambda _: contextlib.nullcontext()
    torch.cuda.Event, torch.cuda.current_stream = Event, lambda *_: SimpleNamespace(cuda_stream=0)
    torch.cuda.is_current_stream_capturing = lambda: False
    for name, module in list(sys.modules.items()):
        if name.startswith("flashinfer") and "get_compute_capability" in vars(module):
            module.get_compute_capability = lambda _: (card.major, card.minor)
    core = flashinfer.jit.core
    core.JitSpec.build_and_load = core.JitSpecNvcc.build_and_load = module_for
    flashinfer.prefill.get_trtllm_gen_fmha_module = flashinfer.decode.get_trtllm_gen_fmha_module = TrtllmGen
    sys.modules["flashinfer.mla._batch_mla._backends.trtllm_gen_backend"].get_trtllm_gen_fmha_module = TrtllmGen


def source(name):
    return (Path(sys.modules["flashinfer"].__file__).parent / "data/csrc" / name).read_text()


def cpp(file, function):
    """Passes the method its arguments by name, having checked their number and kinds."""

    def decorate(method):
        def call(self, *values):
            if function not in self.signatures:
                text = re.sub(r"//.*", "", source(file)).replace(" ADDITIONAL_FUNC_PARAMS", self.additional)
                listed = re.search(rf"^\S[^(\n]* {function}\((.*?)\)\s*[;{{]", text, re.M | re.S)[1]
                self.signatures[function] = [each.rsplit(None, 1) for each in re.split(r",(?![^<]*>)", listed)]
            arguments = {}
            for (kind, name), value in zip(self.signatures[function], values, strict=True):
                optional = re.fullmatch(r"\s*Optional<(.*)>", kind)
                expected = KINDS.get(re.split(r"::|\s", optional[1] if optional else kind)[-1], object)
                assert isinstance(value, expected) or (optional and value is None), (function, name, value)
                arguments[name] = value
            last_call[function] = SimpleNamespace(**arguments)
            return method(self, last_call[function])

        return call

    return decorate


class Module:
    additional = ""

    def __init__(self, spec=None):
        self.spec, self.signatures = spec, {}


def module_for(spec):
    hopper = any("sm90" in each.name for each in spec.sources)
    kinds = {"batch_prefill": HopperPrefill if hopper else Prefill, "batch_mla": HopperLatent if hopper else Latent}
    kinds |= {"quantization": Bits, "xqa": Xqa, "trtllm_fmha_v2": FmhaV2}
    return next(kind for prefix, kind in kinds.items() if spec.name.startswith(prefix))(spec)


def store(out, lse, rows, result, defined=True):
    """A request in which some row sees no key has no defined result."""
    values, log_total = result
    spoilt = 0 if defined else torch.nan
    out[rows] = values + spoilt
    if lse is not None:
        lse[rows] = log_total / math.log(2) + spoilt


def all_see(rows, k, causal):
    return len(k) >= (rows.stop - rows.start if causal else 1)


class Bits(Module):
    def segment_packbits(self, bits, offsets, packed_offsets, order, packed):
        assert order == "little"
        for given, place in zip(spans(offsets), spans(packed_offsets), strict=True):
            padded = torch.nn.functional.pad(bits[given].int(), (0, -len(bits[given]) % 8))
            packed[place] = (padded.view(-1, 8) << torch.arange(8)).sum(1)


class Prefill(Module):
    """Also decode, which on tensor cores is this kernel."""

    offset_bits = 32
    #: A cache whose K and V strides differ is read by another module than the one that planned.
    schedules: ClassVar = {}

    def __init__(self, spec):
        super().__init__(spec)
        config = next(spec.sources[0].parent.glob("*_config.inc")).read_text()
        self.additional = re.search(r"#define ADDITIONAL_FUNC_PARAMS(.*)", config)[1]
        self.window, self.cap = (f"use_{what}_True" in spec.name for what in ("swa", "logits_cap"))

    @cpp("batch_prefill_jit_binding.cu", "BatchPrefillWithKVCachePlan")
    def plan(self, a):
        assert not scheduler or scheduler(a) <= len(a.float_workspace_buffer), "upstream's workspace overflows"
        return self.schedule(a)

    def schedule(self, a):
        queue_copy(a.page_locked_int_workspace_buffer)
        assert a.batch_size > 0
        assert a.qo_indptr.dtype == a.kv_indptr.dtype == torch.int32
        # The schedule lives in the wrapper's own buffer, so a second plan there replaces the first.
        self.schedules[a.int_workspace_buffer.data_ptr()] = a.qo_indptr.tolist()
        return [0]

    def workspace_size(self, *_):
        return [0, 0]

    @cpp("batch_prefill_jit_binding.cu", "BatchPrefillWithRaggedKVCacheRun")
    def ragged_run(self, a):
        self.ragged(a)

    def ragged(self, a):
        assert_aligned(a.k, a.v)
        assert_addressed(self.offset_bits, a.k, a.v)
        self.attend(a, [(a.k[keys], a.v[keys]) for keys in spans(a.kv_indptr)])

    @cpp("batch_prefill_jit_binding.cu", "BatchPrefillWithPagedKVCacheRun")
    def paged_run(self, a):
        self.paged(a)

    def paged(self, a):
        caches, keys = (a.paged_k_cache, a.paged_v_cache), []
        assert_aligned(*caches)
        assert a.paged_kv_last_page_len.dtype == torch.int32
        for pages, last in zip(spans(a.paged_kv_indptr), a.paged_kv_last_page_len.tolist(), strict=True):
            length = max(0, (pages.stop - pages.start - 1) * caches[0].shape[1] + last)
            keys.append([gathered(cache, a.paged_kv_indices[pages], length) for cache in caches])
        self.attend(a, keys)

    def attend(self, a, keys):
        assert a.layout == 0
        assert self.schedules[a.int_workspace_buffer.data_ptr()] == a.qo_indptr.tolist()
        assert_aligned(a.q, a.o)
        assert_addressed(self.offset_bits, a.q, a.o)
        causal, left = a.mask_mode_code in (1, 3), bound(a.window_left) if self.window else None
        for request, (rows, (k, v)) in enumerate(zip(spans(a.qo_indptr), keys, strict=True)):
            visible = self.mask(a, request, rows.stop - rows.start, len(k))
            bias = None if visible is None else torch.where(visible, 0, -torch.inf)
            cap = a.logits_soft_cap if self.cap else None
            out, lse = attend(a.q[rows], k, v, a.sm_scale, left, 0 if causal else None, cap, bias)
            if a.mask_mode_code == 2:
                out[~visible.any(1)] = lse[~visible.any(1)] = torch.nan
            store(a.o, a.maybe_lse, rows, (out, lse), all_see(rows, k, causal))

    def mask(self, a, request, q_len, kv_len):
        if a.mask_mode_code == 2:
            bit = torch.arange(q_len * kv_len)
            return (
                (a.maybe_custom_mask[a.maybe_mask_indptr[request] + bit // 8] >> bit % 8 & 1).bool().view(q_len, kv_len)
            )
        if a.mask_mode_code == 3:
            given = (a.maybe_prefix_len_ptr, a.maybe_token_pos_in_items_ptr, a.maybe_max_item_len_ptr)
            assert [each.dtype for each in given] == [torch.uint32, torch.uint16, torch.uint16]
            prefix, key = int(given[0][request]), torch.arange(kv_len)
            position = key[kv_len - q_len :, None]
            in_item = given[1].long()[request * a.token_pos_in_items_len + (position - prefix).clamp(min=0)]
            assert (in_item <= int(given[2][request])).all()
            return (key < prefix) | (position < key + in_item)
        return None


class HopperPrefill(Prefill):
    offset_bits = 63

    @cpp("batch_prefill_sm90_jit_binding.cu", "BatchPrefillWithKVCacheSM90Plan")
    def plan(self, a):
        return self.schedule(a)

    @cpp("batch_prefill_sm90_jit_binding.cu", "BatchPrefillWithRaggedKVCacheSM90Run")
    def ragged_run(self, a):
        self.ragged(a)

    @cpp("batch_prefill_sm90_jit_binding.cu", "BatchPrefillWithPagedKVCacheSM90Run")
    def paged_run(self, a):
        assert a.paged_k_cache.stride()[:2] == a.paged_v_cache.stride()[:2], "upstream wants K's strides for V"
        self.paged(a)

    def attend(self, a, keys):
        assert (a.mask_mode_code in (0, 1), a.maybe_scale_v, a.scale_v_scalar) == (True, None, 1)
        assert all(k.dtype in (a.q.dtype, torch.float32) for k, _ in keys)
        super().attend(a, keys)


class Latent(Module):
    def __init__(self, spec):
        super().__init__(spec)
        self.schedules = {}

    @cpp("batch_mla_binding.cu", "BatchMLAPagedAttentionPlan")
    def plan(self, a):
        return self.schedule(a)

    @cpp("batch_mla_binding.cu", "BatchMLAPagedAttentionRun")
    def run(self, a):
        self.attend(a)

    def schedule(self, a):
        queue_copy(a.page_locked_int_workspace_buffer)
        requests = zip(spans(a.qo_indptr), spans(a.kv_indptr), a.kv_len.tolist(), strict=True)
        self.schedules[a.int_workspace_buffer.data_ptr()] = list(requests)
        return [0]

    def attend(self, a):
        assert_aligned(a.q_nope, a.q_pe, a.ckv_cache, a.kpe_cache, a.o)
        assert (a.return_lse_base_on_e, a.num_heads, a.page_size) == (False, a.q_nope.shape[1], a.ckv_cache.shape[1])
        q = torch.cat([a.q_nope, a.q_pe], -1)
        for rows, pages, length in self.schedules[a.int_workspace_buffer.data_ptr()]:
            v, rest = (
                gathered(cache[:, :, None], a.kv_indices[pages], length) * scale
                for cache, scale in ((a.ckv_cache, a.ckv_scale), (a.kpe_cache, a.kpe_scale))
            )
            result = attend(q[rows], torch.cat([v, rest], -1), v, a.sm_scale, None, 0 if a.mask_mode_code else None)
            store(a.o, a.maybe_lse, rows, result, length > 0)


class HopperLatent(Latent):
    @cpp("batch_mla_sm90_binding.cu", "BatchMLAPagedAttentionSM90Plan")
    def plan(self, a):
        return self.schedule(a)

    @cpp("batch_mla_sm90_binding.cu", "BatchMLAPagedAttentionSM90Run")
    def run(self, a):
        self.attend(a)


def with_strides_of(k, v):
    return v.as_strided(k.shape, k.stride())


class TrtllmGen(Module):
    @cpp("trtllm_fmha_kernel_launcher.cu", "trtllm_paged_attention_decode")
    def trtllm_paged_attention_decode(self, a):
        assert a.query.dtype in (a.key_cache.dtype, torch.bfloat16)
        assert a.key_cache.shape == a.value_cache.shape
        assert a.lse_scale == 1
        heads, group = a.query.shape[1], a.query.shape[1] // a.key_cache.shape[1]
        if a.out.shape[-1] == a.query.shape[-1] and a.query.dtype != a.key_cache.dtype:
            assert heads % min(group, 16) == 0, "upstream's tile does not divide the heads"
        self.paged(a, [slice(at, at + 1) for at in range(a.batch_size)], 0)

    @cpp("trtllm_fmha_kernel_launcher.cu", "trtllm_paged_attention_context")
    def trtllm_paged_attention_context(self, a):
        assert a.query.dtype == a.key_cache.dtype
        assert a.cum_seq_lens_kv.diff().tolist() == a.seq_lens.tolist()
        self.paged(a, spans(a.cum_seq_lens_q), 0 if a.is_causal else bound(a.window_right))

    @cpp("trtllm_fmha_kernel_launcher.cu", "trtllm_ragged_attention")
    def trtllm_ragged_attention(self, a):
        keys = [(a.key[each], a.value[each]) for each in spans(a.cum_seq_lens_kv)]
        self.attend(a, spans(a.cum_seq_lens_q), keys, 0 if a.is_causal else None)

    def paged(self, a, queries, right):
        assert not a.multi_ctas_kv_counter_buffer.any()
        caches = [each.transpose(1, 2) for each in (a.key_cache, with_strides_of(a.key_cache, a.value_cache))]
        assert_aligned(*caches)
        requests = zip(a.block_tables, a.seq_lens.tolist(), strict=True)
        self.attend(a, queries, [[gathered(cache, *request) for cache in caches] for request in requests], right)

    def attend(self, a, queries, keys, right):
        assert a.attention_sinks is None or a.attention_sinks.dtype == torch.float32
        assert_launches(a.batch_size)
        # As a tensor, the first scale comes in base 2.
        scale = a.bmm1_scale * math.log(2) if torch.is_tensor(a.bmm1_scale) else a.bmm1_scale
        result = a.out.view(len(a.query), -1, a.out.shape[-1])
        for rows, (k, v) in zip(queries, keys, strict=True):
            assert rows.stop - rows.start <= a.max_q_len
            assert len(k) <= a.max_kv_len
            v = v[..., : result.shape[-1]]
            out, lse = attend(a.query[rows], k, v, scale, bound(a.window_left), right, sinks=a.attention_sinks)
            store(result, a.lse, rows, (out * a.bmm2_scale, lse), all_see(rows, k, right == 0))


class Xqa(Module):
    @cpp("xqa/xqa_wrapper.cu", "xqa_wrapper")
    def xqa_wrapper(self, a):
        assert not a.semaphores[:4096].any(), "another kernel has written over the semaphores"
        assert_launches(a.batchSize * (a.nbKHeads if a.run_sm90_fp8_mha else 1))
        q, out, table = map(as_if_contiguous, (a.q, a.output, a.kvCachePageList))
        caches = a.kCacheVLLM, with_strides_of(a.kCacheVLLM, a.vCacheVLLM)
        # With a 16-bit cache, it ignores the scale.
        kv_scale = a.kvCacheScale if a.kCacheVLLM.element_size() == 1 else 1
        scale, left = a.qScale * kv_scale / math.sqrt(q.shape[-1]), bound(a.slidingWinSize - 1)
        for at, length in enumerate(a.seqLen.flatten().tolist()):
            k, v = (gathered(cache, table[at], length) for cache in caches)
            values, lse = attend(q[at], k, v, scale, left, sinks=a.attentionSinks)
            store(out, None, at, (values * kv_scale * a.rcpOutScale, lse), length > 0)


class FmhaV2(Module):
    @cpp("fmha_v2_run.cu", "fmha_v2_run")
    def run(self, a):
        assert a.q.dtype == a.k.dtype
        assert_launches(a.batch_size)
        a.workspace_buffer[:64] = 1
        q, out = as_if_contiguous(a.q), as_if_contiguous(a.o)
        if a.input_layout_str == "contiguous_q_kv":
            keys = [as_if_contiguous(a.k)[each].unbind(1) for each in spans(a.cum_seq_lens_kv)]
        else:
            pool = a.k.as_strided((2 * len(a.k), a.k[0].numel()), (a.k[0].numel(), 1)).view(-1, *a.k.shape[1:])
            pool = pool.transpose(1, 2) if a.input_layout_str.endswith("hnd") else pool
            requests = zip(a.maybe_block_tables, a.seq_lens.tolist(), strict=True)
            keys = [[gathered(pool, 2 * pages + half, length) for half in (0, 1)] for pages, length in requests]
        windowed = a.mask_mode_str == "sliding_window" or 0 < a.window_left < a.max_kv_len
        left, causal = bound(a.window_left) if windowed else None, windowed or a.mask_mode_str != "padding"
        for rows, (k, v) in zip(spans(a.cum_seq_lens_q), keys, strict=True):
            options = (a.scale_bmm1, left, 0 if causal else None, a.softcapping_scale)
            values, lse = attend(q[rows], k, v, *options, sinks=a.sinks)
            store(out, None, rows, (values * a.scale_bmm2, lse), all_see(rows, k, causal))
