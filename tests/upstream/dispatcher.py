"""fmha_v2's generated dispatcher, as the set of calls for which it has a kernel."""

import itertools
import re

import torch

import attn_registry as ar

TYPES = {torch.float16: "FP16", torch.bfloat16: "BF16", torch.float8_e4m3fn: "E4M3"}


def served(layout, dtype, out_dtype):
    """(head size, soft cap, skip-softmax), for calls without ALiBi and without statistics."""
    from flashinfer.jit.attention.modules import gen_fmha_v2_module

    folder = gen_fmha_v2_module(layout, dtype, out_dtype).sources[-1].parent
    text = next(folder.rglob("fmha_v2_api.h")).read_text().partition("inline void run_fmha_v2(")[2]
    found = set()
    for condition in re.findall(r"if\( *(data_type == .*?)\) *\{", text.partition("Unsupported config")[0], re.S):
        terms = {" ".join(term.split()) for term in condition.split("&&")}
        size = next(int(term[5:]) for term in terms if term.startswith("d == "))
        needed = {f"data_type == DATA_TYPE_{TYPES[dtype]}", f"output_data_type == DATA_TYPE_{TYPES[out_dtype]}"}
        if terms >= {*needed, f"dv == {size}"} and not terms & {
            "params.has_alibi",
            "params.softmax_stats_ptr != nullptr",
        }:
            found.add((size, "enable_attn_logit_softcapping" in terms, "enable_skip_softmax" in terms))
    return found


def declared(card, **fields):
    found = set()
    for size, capped, skipping in itertools.product(range(8, 577, 8), (False, True), (False, True)):
        spec = ar.Spec(num_heads=4, head_size=size, softcap=30.0 if capped else None, **fields)
        options = {"trtllm_mha": {"skip_softmax_prefill": float(skipping)}}
        try:
            ar.select(spec, "fmha_v2", platform=card, backend_options=options)
        except ar.NoBackendError:
            continue
        found.add((size, capped, skipping))
    return found


def compare(card):
    calls = [("Q_PAGED_KV_NHD", torch.bfloat16, torch.bfloat16), ("CONTIGUOUS_Q_KV", torch.float16, torch.float16)]
    calls += [("Q_PAGED_KV_HND", torch.float8_e4m3fn, out) for out in (torch.bfloat16, torch.float16) if card == "h100"]
    for layout, dtype, out_dtype in calls:
        fields = {"form": "prefill", "kv_dtype": dtype} if "PAGED" in layout else {"form": "varlen"}
        ours, theirs = declared(card, dtype=out_dtype, **fields), served(layout, dtype, out_dtype)
        assert ours == theirs, (layout, dtype, out_dtype, "ours alone:", ours - theirs, "theirs alone:", theirs - ours)
        assert ours or out_dtype == torch.float16
