"""What the built-in backends declare, seen through the selector."""

import pytest

import attn_registry as ar
from attn_registry._machine.named import NAMED_PLATFORMS

GQA = {"num_heads": 32, "num_kv_heads": 8, "head_size": 128, "dtype": "bfloat16"}
DEEPSEEK = {"form": "decode", "latent": True, "num_heads": 128, "num_kv_heads": 1, "scale": 0.07}
DEEPSEEK |= {"head_size": 576, "head_size_v": 512}
SCALED = {"kv_dtype": "fp8_e4m3", "needs": "tensor_scales"}


def choice(platform, backend=None, options=None, **fields):
    return ar.select(ar.Spec(**GQA | fields), backend, platform=platform, backend_options=options)


def reasons(platform, backend, options=None, **fields):
    with pytest.raises(ar.NoBackendError) as caught:
        choice(platform, backend, options, **fields)
    return str(caught.value)


@pytest.mark.parametrize("form", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("platforms", "pin"),
    [
        ("t4 a100 a10 l4 l40s rtx4090 rtx5090 gb10", "flashinfer"),
        ("h100 h200", "fa3"),
        ("b200 b300", "trtllm_gen"),
        ("mi300x mi355x", "triton"),
        ("cpu mps", "torch_sdpa"),
    ],
)
def test_paged_defaults_are_sglangs(platforms, pin, form):
    for platform in platforms.split():
        assert choice(platform, form=form, dtype="float16", page_size=64).pin == pin


@pytest.mark.parametrize(
    ("platform", "fields", "pin"),
    [
        ("a100", {"causal": True}, "fa2"),
        ("h100", {"causal": True, "needs": "grad"}, "fa3"),
        ("b200", {"form": "varlen"}, "fa4"),
        ("mi300x", {}, "fa2"),
        ("mi300x", {"softcap": 50.0}, "triton"),
        ("t4", {"dtype": "float16"}, "torch_sdpa"),
        ("h100", {"needs": "mask"}, "torch_sdpa"),
        ("h100", {"needs": ["mask", "cuda_graph"]}, "torch_cudnn_sdpa"),
        ("h100", {"dropout": 0.1, "needs": "grad"}, "fa2"),
        ("h100", {"dtype": "float32"}, "torch_sdpa"),
        ("a100", {"form": "decode", "needs": "sinks"}, "triton"),
        ("h100", {"form": "decode", "kv_dtype": "fp8_e5m2"}, "flashinfer"),
        ("h100", {"form": "decode", "kv_dtype": "fp8_e4m3", "needs": "exact_query"}, "flashinfer"),
        ("b200", {"form": "decode", "page_size": 1}, "fa4"),
        ("b200", {"form": "prefill", "needs": "multi_item"}, "flashinfer"),
        ("h100", {"form": "decode", "head_size": 100}, "triton"),
        ("b200", {"form": "decode", "num_heads": 96, "page_size": 64}, "trtllm_gen"),
        ("a100", {"form": "prefill", "needs": "tree"}, "flashinfer"),
        ("h100", {"form": "decode", **SCALED}, "fa3"),
        ("b200", {"form": "decode", **SCALED}, "fa4"),
        ("b200", DEEPSEEK | SCALED, "trtllm_gen"),
        ("a100", DEEPSEEK, "flashinfer"),
        ("h100", DEEPSEEK, "fa3"),
        ("h100", DEEPSEEK | {"form": "prefill"}, "fa3"),
        ("h100", DEEPSEEK | {"kv_dtype": "fp8_e4m3"}, "flashinfer"),
        ("b200", DEEPSEEK, "trtllm_gen"),
        ("b200", DEEPSEEK | {"page_size": 1}, "flashinfer"),
    ],
)
def test_options_move_the_choice(platform, fields, pin):
    assert choice(platform, **fields).pin == pin


@pytest.mark.parametrize("platform", NAMED_PLATFORMS)
def test_both_phases_agree_on_a_cache_everywhere(platform):
    specs = [ar.Spec(**GQA | {"form": form, "dtype": "float16"}) for form in ("prefill", "decode")]
    preferred = dict.fromkeys(("b200", "gb200", "b300", "gb300"), 64)
    preferred |= dict.fromkeys(("mi250x", "mi300x", "mi325x", "mi350x", "mi355x"), 128)
    assert ar.cache_layout(specs, platform=platform).page_size == preferred.get(platform, 16)


def test_cudnn_ranks_low_where_lengths_keep_changing():
    with_torch_alone = ["torch_sdpa", "torch_cudnn_sdpa"]
    for causal, pin in ((False, "torch_cudnn_sdpa"), (True, "torch_sdpa")):
        assert ar.select(ar.Spec(**GQA, causal=causal), allowed=with_torch_alone, platform="h100").pin == pin


@pytest.mark.parametrize(
    ("platform", "backend", "form"),
    [
        ("h100", "fa3", "decode"),
        ("h100", "fmha_v2", "prefill"),
        ("h100", "xqa", "decode"),
        ("b200", "trtllm", "prefill"),
    ],
)
def test_a_rounded_query_is_said_and_can_be_ruled_out(platform, backend, form):
    fields = {"form": form, "kv_dtype": "fp8_e4m3"}
    assert "rounds_query" in [note.code for note in choice(platform, backend, **fields).notes]
    assert "rounds the query" in reasons(platform, backend, **fields, needs="exact_query")


@pytest.mark.parametrize(
    ("platform", "backend", "fields", "words"),
    [
        ("b200", "fa3", {}, "found cuda SM100"),
        ("h100", "fa3", {"form": "decode", "kv_dtype": "fp8_e5m2"}, "Store the cache as fp8_e4m3 or bfloat16"),
        ("h100", "fa3", {"head_size": 256, "needs": ["grad", "deterministic"]}, "deterministic gradients above"),
        ("l40s", "fa2", {"head_size": 256, "dropout": 0.1, "needs": "grad"}, "147,456 B of shared memory"),
        ("a100", "fa2", {"form": "prefill", "needs": "grad"}, "gradients"),
        ("mi300x", "fa2", {"form": "decode", "page_size": 64}, "128 to 65536 in steps of 128"),
        ("mi300x", "fa2", {"dropout": 0.1, "needs": "cuda_graph"}, "dropout in a graph on ROCm"),
        ("a100", "fa2_torch", {"causal": True, "needs": "alibi"}, "ALiBi"),
        ("a100", "fa2_torch", {"needs": ["grad", "deterministic"]}, "a switch for the whole process"),
        ("h100", "fa3", {"form": "decode", "head_size": 576, "head_size_v": 512}, "Pass latent=True"),
        ("a100", "flashinfer", {"form": "decode", "head_size": 576, "head_size_v": 512}, "Pass latent=True"),
        ("b200", "trtllm_mha", {"form": "decode", "head_size": 576, "head_size_v": 512}, "Pass latent=True"),
        ("b200", "trtllm_mha", {"form": "decode", "num_kv_heads": 1}, "only up to 16"),
        ("b200", "trtllm", {"form": "decode", "head_size": 512, **SCALED}, "tensors only on a latent cache"),
        ("t4", "flashinfer", {}, "bfloat16 on SM75"),
        ("a100", "flashinfer", {"window": (9, 9)}, "a window without the causal rule"),
        ("a100", "flashinfer", {"causal": True, "needs": "alibi"}, "ALiBi"),
        ("rtx5090", "trtllm_mha", {"form": "prefill", "head_size": 96}, "only 64, 128, 256 or 512"),
        ("h100", "fmha_v2", {"form": "prefill", "kv_dtype": "fp8_e4m3", "window": (9, 0)}, "has hung"),
        ("h100", "trtllm_mha", {"form": "prefill", "needs": "lse"}, "the log-sum-exp"),
        ("b200", "trtllm_mha", {"form": "decode", "num_kv_heads": 32, "page_size": 128}, "without grouped heads"),
        ("h100", "cudnn_sdpa", {"dropout": 0.1}, "multiples of 1/16"),
        ("h100", "cudnn_sdpa", {"head_size": 256}, "cuDNN 9.23"),
        ("t4", "triton", {"dtype": "float32", "head_size": 256, "needs": "grad"}, "66,560 B of shared memory"),
    ],
)
def test_a_trap_is_declined_with_its_reason(platform, backend, fields, words):
    assert words in " ".join(reasons(platform, backend, **fields).split())


def test_skip_softmax_is_never_dropped_in_silence():
    assert "skip-softmax in decode" in reasons("h100", "xqa", {"trtllm_mha": {"skip_softmax_decode": 2}}, form="decode")
    assert "on SM12x" in reasons("rtx5090", "trtllm", {"trtllm_mha": {"skip_softmax_prefill": 2}}, form="prefill")
    with pytest.raises(ar.AttentionError, match="at least 0"):
        choice("b200", options={"trtllm_mha": {"skip_softmax_decode": -1}})


@pytest.mark.parametrize(
    ("cudnn", "fields", "extent", "words"),
    [
        ("9.20.0", {}, (1, 64), "at least 2 queries"),
        ("9.20.0", {}, (64, 1), "at least 2 queries"),
        ("9.15.0", {"needs": "grad"}, (100, 100), "memory faults"),
        ("9.25.1", {"needs": "grad", "causal": True}, (192, 256), "NaN gradients"),
    ],
)
def test_cudnns_known_faults_go_to_another_backend(cudnn, fields, extent, words):
    def exceeded(version, q_len, kv_len):
        (backend,) = (each for each in ar.Registry().backends if each.name == "torch_cudnn_sdpa")
        setup = ar.Setup(spec=ar.Spec(**GQA | fields), platform=ar.load_platform("h100").replace(cudnn=version))
        call = ar.Extent(q_lens=(q_len,), kv_lens=(kv_len,))
        return " ".join(limit.message for limit in backend.limits(setup) if limit.exceeded(call))

    assert words in exceeded(cudnn, *extent)
    assert not exceeded(cudnn, 128, 128)
    assert 1 in extent or not exceeded("9.26.0", *extent)


def test_broken_cudnn_versions_are_denied():
    h100 = ar.load_platform("h100")
    assert "known fault" in reasons(h100.replace(cudnn="9.10.1"), "cudnn")
    assert "its dropout fails" in reasons(h100.replace(cudnn="9.13.1"), "cudnn", dropout=0.25)
    assert choice(h100.replace(cudnn="9.13.1"), "cudnn").pin == "torch_cudnn_sdpa"


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *[
            ("FLASH_ATTN", "fa"),
            (" FA3 ", "fa"),
            ("fa4", "fa"),
            ("FLASHINFER", "flashinfer"),
            ("TRITON_ATTN", "triton"),
        ],
        *[("flashinfer_fa2", "flashinfer"), ("cudnn_sdpa", "torch_cudnn_sdpa"), ("torch_native", "torch_sdpa")],
    ],
)
def test_other_engines_spellings(name, backend):
    assert ar.normalize_backend_name(name) == backend
