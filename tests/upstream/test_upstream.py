"""The vendor adapters against upstream's own host code, on CPU tensors. `make test-upstream` fetches it and runs all.

Each test is a short program that runs in a process of its own, with the names of pretend.py.
"""

import sys
import textwrap

import pytest

from sandbox import ROOT, run, sampled

pytestmark = pytest.mark.slow

PACKAGES = {"trtllm_mha": "flashinfer", "trtllm_gen": "flashinfer", "xqa": "flashinfer", "fmha_v2": "flashinfer"}
#: What a stand-in needs fetched, where that is not its own name.
FETCHED = {"cudnn": [], "torch": ["fa2"], "vllm": ["vllm", "fa2", "fa4"]}


def on(card, name, program):
    package = PACKAGES.get(name, name.rpartition("_")[2])
    if not all((ROOT / ".upstream" / each / "recipe").exists() for each in FETCHED.get(package, [package])):
        pytest.skip(f"{package} has not been fetched: run make test-upstream")
    return run(sys.executable, ROOT / "tests/upstream/pretend.py", card, package, textwrap.dedent(program))


@pytest.mark.parametrize(
    ("name", "card", "every"),
    sampled(
        [
            *[("fa2", "a100", 1), ("fa2", "rtx5090", 5), ("fa3", "h100", 1), ("fa3", "l40s", 5)],
            *[("fa4", "a100", 5), ("fa4", "h100", 3), ("fa4", "b200", 1), ("fa4", "rtx5090", 5)],
            ("fa4_vllm", "b200", 7),
            # Off Hopper its Python takes one route on every card.
            *[("flashinfer", card, 5) for card in ("t4", "b200", "rtx5090")],
            *[("flashinfer", "a100", 1), ("flashinfer", "h100", 1)],
            *[("trtllm_mha", "h100", 1), ("trtllm_mha", "b200", 1), ("trtllm_mha", "rtx5090", 3)],
            *[("cudnn", "a100", 3), ("cudnn", "h100", 1)],
        ],
        lambda name, card, every: every == 1 and (name, card) not in {("flashinfer", "h100"), ("trtllm_mha", "h100")},
    ),
)
def test_what_we_declare_upstream_accepts(name, card, every):
    assert "cases" in on(card, name, f"conforms({name!r}, {every})")


REFUSALS = {
    ("fa2", "a100"): """
        refused("fa2", "divisible by 256", form="prefill", page_size=16)
        refused("fa2", "only support fp16 and bf16", dtype="float32")
        refused("fa2", "at most 256", head_size=264)
        refused("fa2", "v must have shape", head_size_v=32)
        refused("fa2", "does not support dropout", softcap=2.0, dropout=0.1)
        refused("fa2", "the output is wrong", ([20], [7]), window=(2, None))
        refused("fa2", "the LSE is wrong", causal=True, needs=["alibi", "lse"])
        refused("fa2", "the gradient of q is wrong", needs=["grad", "lse"])
    """,
    ("fa3", "h100"): """
        refused("fa3", "the output is wrong", ([130], [140]), form="prefill", page_size=128, head_size_v=128)
        refused("fa3", "no such head size", form="prefill", page_size=16, head_size=512)
        refused("fa3", "no such qv", form="prefill", page_size=16, latent=True, head_size=80, head_size_v=64, scale=1)
    """,
    ("fa3", "l40s"): """refused("fa3", "different bits", needs=["grad", "deterministic"])""",
    ("fa2", "t4"): """refused("fa2", "Ampere GPUs or newer")""",
    ("fa4", "b200"): """
        refused("fa4", "not supported on SM100", head_size=192)
        refused("fa4", "not supported on SM100", head_size=68)
    """,
    ("fa4", "h100"): """
        refused("fa4", "only supported on SM100", form="prefill", page_size=16, kv_dtype="fp8_e4m3")
        refused("fa4", "head_dim", head_size_v=32, needs="grad")
        refused("fa4", "SM90 backward", num_kv_heads=4, head_size=64, head_size_v=128, needs="grad")
    """,
    ("fa4", "a100"): """refused("fa4", "Unsupported compute capability", needs="grad")""",
    ("fa4", "rtx5090"): """
        refused("fa4", "deterministic", needs=["grad", "deterministic"])
        refused("fa4", "ink", needs=["grad", "sinks"])
    """,
    ("flashinfer", "a100"): """refused("flashinfer", "multiples of 64", head_size=96)""",
    ("flashinfer", "b200"): """
        from limits import DEEPSEEK
        refused("flashinfer", "requires an SM90", ([1], [20]), form="decode", kv_dtype="fp8_e4m3", **DEEPSEEK)
    """,
    ("trtllm_gen", "b200"): """
        refused("trtllm_gen", "Unsupported head dimensions", form="varlen", head_size=64)
        refused("trtllm_gen", "requires window_right", form="prefill", page_size=16, causal=False, window=(3, None))
        refused("trtllm_gen", "right-window bound", form="varlen", head_size=128, window=(3, 2))
        from limits import DEEPSEEK
        latent = DEEPSEEK | {"form": "decode", "page_size": 64, "lengths": ([1], [20])}
        refused("trtllm_gen", "64 < num_heads_q < 128", **latent | {"num_heads": 96})
        refused("trtllm_gen", "block_size in", **latent | {"page_size": 16})
        refused("trtllm_gen", "bfloat16", **latent | {"dtype": "float16"})
    """,
    ("xqa", "rtx5090"): """
        refused("xqa", "page_size", ([1], [20]), form="decode", page_size=8)
        refused("xqa", "head_dim", ([1], [20]), form="decode", page_size=16, head_size=72)
        refused("xqa", "head_group_ratio", ([1], [20]), form="decode", page_size=16, head_size=512, num_heads=64)
        refused("fmha_v2", "not yet supported", form="prefill", page_size=16, kv_dtype="fp8_e4m3")
    """,
}


@pytest.mark.parametrize(("name", "card"), sampled(REFUSALS, lambda name, card: name in ("fa2", "fa3", "trtllm_gen")))
def test_what_we_decline_upstream_refuses_or_gets_wrong(name, card):
    on(card, name, REFUSALS[name, card])


@pytest.mark.parametrize(
    ("name", "card", "module", "old", "new"),
    sampled(
        [
            ("fa2", "a100", "fa.flash", "lse.masked_fill(lse == torch.inf, -torch.inf)", "lse"),
            ("fa3", "h100", "fa.flash", "spec.softmax_scale * call.k_scale", "spec.softmax_scale"),
            ("fa4", "h100", "fa.fa4", 'options["learnable_sink"]', "_"),
            ("flashinfer", "a100", "flashinfer.wrapped", "lse.mul_(math.log(2))", "lse"),
            ("flashinfer", "a100", "flashinfer.wrapped", "[generation].popleft()", "[generation][-1]"),
            ("flashinfer", "a100", "flashinfer.indices", "(lengths - 1) % size + 1", "lengths % size"),
            ("trtllm_gen", "b200", "trtllm_mha.kernels", '"causal": spec.causal, ', ""),
            ("xqa", "h100", "trtllm_mha.kernels", "call.q.contiguous()", "call.q"),
            ("cudnn", "h100", "torch_cudnn_sdpa.kernel", " and q.shape[2] == k.shape[2]", ""),
        ],
        lambda name, *_: name == "fa2",
    ),
)
def test_a_fault_in_an_adapter_is_caught(name, card, module, old, new):
    on(card, name, f"caught({name!r}, 'attn_backends.{module}', {old!r}, {new!r})")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "card", "feature", "module", "old", "new"),
    [
        ("fa3", "h100", "latent", "fa.flash3", "q[..., shared:], k[..., shared:]", "q[..., shared:], k[..., :64]"),
        ("flashinfer", "a100", "tree", "flashinfer.indices", "prefix + paths.sum(1) - 1", "prefix + np.arange(q_len)"),
        ("trtllm_gen", "b200", "latent", "trtllm_mha.kernels", "else scales * common[name]", "else scales"),
    ],
)
def test_a_fault_in_a_pattern_or_a_latent_cache_is_caught(name, card, feature, module, old, new):
    on(card, name, f"caught({name!r}, 'attn_backends.{module}', {old!r}, {new!r}, {feature!r})")


ALL_FORMS = "dense varlen prefill decode"
LIMITS = {
    ("fa2", "a100"): f"""
        large_batches("fa2", {ALL_FORMS!r}, needs=["grad"])
        fa2_rows_without_keys("fa2")
        check_call(layer("fa2", form="varlen"), [1, 0, 1], [5, 3, 9])
        check_call(layer("fa2/torch_sdpa", window=(2, None)), [20], [7])
        fa2_after_2_8_3()
    """,
    ("fa2", "mi300x"): """wide_views("fa2", 31)""",
    ("fa3", "h100"): f"""
        large_batches("fa3", {ALL_FORMS!r}, needs=["grad"])
        padding_of_a_varlen_graph("fa3")
        fa3_splits_within_what_warmup_shows()
    """,
    ("fa4", "b200"): """
        large_batches("fa4", "varlen decode", needs=["lse", "grad"])
        padding_of_a_varlen_graph("fa4")
        gradient_through_the_lse_alone()
        fa4_warms_up_other_lengths()
    """,
    ("flashinfer", "h100"): """
        flashinfer_plans_in_a_row()
        flashinfer_workspace()
        flashinfer_on_hopper()
        wide_views("flashinfer", 32)
        large_batches("xqa", "decode", kv_dtype="fp8_e4m3")
        large_batches("fmha_v2", "dense varlen prefill")
        one_gpu_in_a_process("xqa")
    """,
    ("trtllm_gen", "b200"): f"""
        large_batches("trtllm_gen", {ALL_FORMS!r}, head_size=128, needs=["lse"])
        for heads in (24, 32):
            attn = layer("trtllm_gen", form="decode", num_heads=heads, dtype="bf16", kv_dtype="fp8_e4m3")
            check_call(attn, [1], [20])
        one_gpu_in_a_process("trtllm_gen")
    """,
}


@pytest.mark.parametrize(("name", "card"), LIMITS)
def test_calls_at_the_limits(name, card):
    on(card, name, "from limits import *" + textwrap.dedent("\n" + LIMITS[name, card]))


@pytest.mark.parametrize(
    ("provider", "card", "program"),
    [
        ("torch", "a100", "conforms('fa2_torch', 3); fa2_rows_without_keys('fa2_torch')"),
        ("sglang", "h100", "conforms('fa3_sglang', 7); sinks_of_a_fork('fa3_sglang')"),
        (
            "vllm",
            "h100",
            "conforms('fa2_vllm', 3); fa2_rows_without_keys('fa2_vllm'); "
            "conforms('fa3_vllm', 7); sinks_of_a_fork('fa3_vllm')",
        ),
    ],
    ids=["torch", "sglang", "vllm"],
)
def test_a_provider_accepts_what_we_declare(provider, card, program):
    on(card, provider, f"from limits import *; {program}")


@pytest.mark.sweep
@pytest.mark.parametrize("card", ["h100", "rtx5090"])
def test_the_fmha_v2_allow_list_is_its_dispatchers(card):
    on(card, "fmha_v2", f"import dispatcher; dispatcher.compare({card!r})")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("card", "fields"),
    [
        ("a100", {"form": "prefill", "page_size": 16, "softcap": 30.0}),
        ("h100", {"form": "varlen", "window": (9, 0), "needs": ["sinks", "lse", "grad"]}),
        ("b200", {"form": "decode", "page_size": 128, "kv_dtype": "fp8_e4m3", "head_size": 128}),
        ("rtx5090", {"softcap": 30.0, "needs": ["grad"]}),
    ],
)
def test_fa4_compiles_our_calls(card, fields):
    program = f"""
        fake.compiling = True
        check_call(layer("fa4", causal=True, **{fields!r}), [{1 if fields.get("form") == "decode" else 9}], [20])
        assert fake.compiled
    """
    on(card, "fa4", program)


def test_fa3s_build_is_read_from_its_files():
    program = """
        from attn_backends.fa import declare_fa3
        assert {"BACKWARD", "PAGEDKV", "LOCAL", "FP16"} == set(declare_fa3._left_out().split())
        sys.path.append(str(HERE.parents[1] / ".upstream/fa2/hopper"))
        assert declare_fa3._left_out() == "LSE"
    """
    on("h100", "fa3", program)


def test_flashinfer_plans_once_and_shares_its_memory():
    program = """
        from attn_registry.testing import sample_call
        layers = [layer("flashinfer", form="decode", page_size=16, window=window) for window in (None, None, (9, 0))]
        sample = sample_call(layers[0], [1, 1], [40, 7])
        plan = layers[0].plan(**sample.step)
        planned = fake.last_call.pop("BatchPrefillWithKVCachePlan")
        for each in layers[:2]:
            each(sample.q, sample.k, sample.v, plan)
        assert "BatchPrefillWithKVCachePlan" not in fake.last_call

        layers[2].plan(**sample.step)
        assert fake.last_call["BatchPrefillWithKVCachePlan"].float_workspace_buffer is planned.float_workspace_buffer
        del plan
        layers[0].plan(**sample.step)
        assert fake.last_call["BatchPrefillWithKVCachePlan"].int_workspace_buffer is planned.int_workspace_buffer
    """
    on("a100", "flashinfer", program)


@pytest.mark.parametrize(("name", "card"), [("flashinfer", "a100"), ("trtllm_gen", "b200")])
@pytest.mark.parametrize("form", ["prefill", "decode"])
def test_a_graph_plan_keeps_every_address_and_no_cache_is_copied(name, card, form):
    program = f"""
        from attn_registry.testing import sample_call
        attn = layer({name!r}, form={form!r}, page_size=16, needs="cuda_graph")
        sample = sample_call(attn, [1, 1, 1], [40, 0, 7])
        plan, seen = attn.graph_plan(3, 64, 3), []
        for _ in range(2):
            attn(sample.q, sample.k, sample.v, plan)
            arguments = vars(list(fake.last_call.values())[-1]).values()
            tensors = [each for each in arguments if torch.is_tensor(each)]
            seen.append([each for each in tensors if each.dtype in (torch.int32, torch.uint8)])
            assert {{sample.k.data_ptr(), sample.v.data_ptr()}} <= {{each.data_ptr() for each in tensors}}
            plan.update(**sample.step)
        assert len(seen[0]) >= 4
        assert [each.data_ptr() for each in seen[0]] == [each.data_ptr() for each in seen[1]]

        with pytest.raises(ar.AttentionError, match="Allocate them with cache_layout"):
            attn(sample.q, sample.k.mT.contiguous().mT, sample.v, plan)
    """
    on(card, name, program)


@pytest.mark.parametrize(
    ("card", "form", "function"),
    sampled(
        [
            ("b200", "prefill", "trtllm_paged_attention_context"),
            ("b200", "decode", "trtllm_paged_attention_decode"),
            ("b200", "varlen", "trtllm_ragged_attention"),
            ("h100", "prefill", "fmha_v2_run"),
        ],
        lambda card, form, function: form == "decode",
    ),
)
def test_skip_softmax_reaches_the_kernel_of_its_phase(card, form, function):
    program = f"""
        options = {{"trtllm_mha": {{"skip_softmax_prefill": 3, "skip_softmax_decode": 5}}}}
        attn = layer("trtllm_mha", options, form={form!r}, head_size=128)
        check_call(attn, [1], [20])
        assert fake.last_call[{function!r}].skip_softmax_threshold_scale_factor == {5 if form == "decode" else 3}
        assert "approximate" in [note.code for note in attn.selection.notes]
    """
    on(card, "trtllm_mha", program)
