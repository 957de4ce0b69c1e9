"""The flags of SGLang's language-model server that decide attention."""

from attn_registry._data.values import FP8_DTYPES
from attn_registry._deploy.engine import PHASES, Flag
from attn_registry._deploy.values import as_given, choice, integer, json_object, sizes, switch, text

SKIP_SOFTMAX = {phase: f"SGLANG_SKIP_SOFTMAX_{phase.upper()}_THRESHOLD_SCALE_FACTOR" for phase in PHASES}

#: The server has them, and no registered backend can.
OTHER_CACHES = ("nvfp4", "mxfp8", "fp4_mx_block16", "fp4_e2m1", "fp4_e4m3_block16", "int8")

_DTYPES = choice(
    ("auto", "float16", "bfloat16", "float32"),
    {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"},
)
_BALANCING = ("auto", "round_robin", "follow_bootstrap_room", "total_requests", "total_tokens")

#: Those that a runner's own parser gets too.
RUNNER_FLAGS = (
    Flag("--model-path", text, "a folder, a config.json or a hub name", aliases=("--model",)),
    Flag("--revision", text, "the model's revision on the hub", "main"),
    Flag("--config", text, "a YAML or JSON file of these flags; the command line wins"),
    Flag("--attention-backend", as_given, "the backend for both phases (default: automatic)"),
    Flag("--prefill-attention-backend", as_given, "the backend for prefill"),
    Flag("--decode-attention-backend", as_given, "the backend for decode"),
    Flag("--component-attention-backends", as_given, "as in vision=NAME,decoder.cross=NAME", dotted=True),
    Flag("--dtype", _DTYPES, "auto, float16, bfloat16 or float32", "auto"),
    Flag(
        "--kv-cache-dtype",
        choice(("auto", "bfloat16", *FP8_DTYPES, *OTHER_CACHES), {"bf16": "bfloat16"}),
        "auto, bfloat16, fp8_e4m3 or fp8_e5m2",
        "auto",
    ),
    Flag("--page-size", integer(1), "tokens in a page of the cache (default: what the backends take)"),
    Flag("--chunked-prefill-size", integer(-1), "the most tokens in a prefill step; -1 is off (default: by memory)"),
    Flag("--disable-radix-cache", switch, "do not share prefixes", False),
    Flag("--enable-mis", switch, "multi-item scoring", False),
    Flag("--cuda-graph-config", json_object, 'as in \'{"decode": {"backend": "full", "max_bs": 64}}\''),
    Flag("--cuda-graph-backend-prefill", as_given, "full, breakable or disabled"),
    Flag("--cuda-graph-backend-decode", as_given, "full, breakable or disabled"),
    Flag("--cuda-graph-max-bs-prefill", integer(1), "the most tokens in a prefill graph", decisive=False),
    Flag(
        "--cuda-graph-max-bs-decode",
        integer(1),
        "the largest batch in a decode graph",
        removed=("--cuda-graph-max-bs",),
        decisive=False,
    ),
    Flag("--cuda-graph-bs-prefill", sizes, "the token counts to capture", decisive=False),
    Flag("--cuda-graph-bs-decode", sizes, "the batch sizes to capture", removed=("--cuda-graph-bs",), decisive=False),
    Flag("--cuda-graph-max-seq-len-prefill", integer(1), "the longest sequence in a prefill graph", decisive=False),
    Flag("--cuda-graph-prefill-max-context", integer(1), "the longest context in a prefill graph", decisive=False),
    Flag(
        "--disable-prefill-cuda-graph",
        switch,
        "no graphs in prefill",
        False,
        removed=("--disable-piecewise-cuda-graph",),
    ),
    Flag("--disable-decode-cuda-graph", switch, "no graphs in decode", False),
    Flag("--disable-cuda-graph", switch, "no graphs at all", False),
    Flag("--disaggregation-mode", choice(("null", *PHASES)), "null, prefill or decode", "null"),
    Flag("--load-balance-method", choice(_BALANCING), ", ".join(_BALANCING), "auto"),
    Flag("--tp-size", integer(1), "ranks of tensor parallelism", 1, ("--tensor-parallel-size", "--tp")),
    Flag("--dp-size", integer(1), "ranks of data parallelism", 1, ("--data-parallel-size", "--dp")),
    Flag("--pp-size", integer(1), "pipeline stages", 1, ("--pipeline-parallel-size",), removed=("--pp",)),
    Flag("--enable-dp-attention", switch, "attention is data parallel within the tensor-parallel ranks", False),
    Flag("--enable-two-batch-overlap", switch, "overlap two micro-batches", False),
    Flag("--attn-cp-size", integer(1), "ranks of context parallelism", 1, ("--attention-context-parallel-size",)),
    Flag(
        "--enable-prefill-cp",
        switch,
        "context parallelism in prefill",
        False,
        removed=("--enable-prefill-context-parallel",),
    ),
    Flag("--dcp-size", integer(1), "ranks of context parallelism in decode", 1, ("--decode-context-parallel-size",)),
    Flag("--dcp-comm-backend", choice(("ag_rs", "a2a", "fi_a2a")), "ag_rs, a2a or fi_a2a (default: by hardware)"),
    Flag("--dcp-replicate-q-proj", switch, "repeat the query projection on those ranks", negatable=True),
)

_SPARSE = choice(
    (
        *("flashmla_sparse", "flashmla_sparse_q8", "flashmla_kv", "flashmla_auto", "flashinfer_sparse_mla", "fa3"),
        *("triton_sparse_mla", "tilelang", "triton", "aiter", "trtllm", "prims_ts", "intel_xpu"),
    )
)
_LINEAR = choice(
    ("triton", "cutedsl", "flashinfer", "flashkda", "flydsl", "nvidia_kda", "ptx_kda", "helion", "intel_xpu")
)
_VISION = choice(
    ("sdpa", "fa3", "fa4", "triton_attn", "ascend_attn", "aiter_attn", "flashinfer_cudnn", "amx_attn", "xpu_attn")
)
_STRATEGIES = ("auto", "no_buffer", "extra_buffer", "extra_buffer_lazy")

SERVER_FLAGS = (
    *RUNNER_FLAGS,
    Flag("--model-type", text, "auto, llm or diffusion"),
    Flag("--device", text, "the kind of device"),
    Flag("--json-model-override-args", json_object, "changes to the model's config"),
    Flag("--attn-dp-size", integer(1), "ranks of data-parallel attention", 1, ("--attention-data-parallel-size",)),
    Flag("--cp-strategy", choice(("zigzag", "interleave")), "zigzag or interleave"),
    Flag("--enable-deterministic-inference", switch, "results that do not depend on the batch", False),
    Flag("--rl-on-policy-target", text, "the trainer to match, which makes inference deterministic"),
    Flag("--disable-overlap-schedule", switch, "do not schedule while the GPU runs", False),
    Flag("--enable-hierarchical-cache", switch, "keep prefixes on the host too", False),
    Flag("--speculative-algorithm", text, "EAGLE, EAGLE3, NEXTN, STANDALONE, NGRAM or DFLASH"),
    Flag("--speculative-num-steps", integer(0), "the draft model's steps"),
    Flag("--speculative-eagle-topk", integer(1), "the branches at each step"),
    Flag("--speculative-num-draft-tokens", integer(1), "the tokens that are verified at once"),
    Flag("--speculative-ngram-max-bfs-breadth", integer(1), "the branches of an n-gram draft", 10),
    Flag("--speculative-attention-mode", choice(PHASES), "the phase whose backend verifies", "prefill"),
    Flag("--speculative-draft-attention-backend", text, "the draft model's backend"),
    Flag("--dsa-prefill-backend", _SPARSE, "the kernel for sparse prefill", removed=("--nsa-prefill-backend",)),
    Flag("--dsa-decode-backend", _SPARSE, "the kernel for sparse decode", removed=("--nsa-decode-backend",)),
    Flag("--mm-attention-backend", _VISION, "the backend of a vision tower"),
    Flag(
        "--mamba-radix-cache-strategy",
        choice(_STRATEGIES),
        ", ".join(_STRATEGIES),
        "auto",
        removed=("--mamba-scheduler-strategy",),
    ),
    Flag("--mamba-track-interval", integer(1), "the tokens between two stored states", 256),
    Flag("--mamba-ssm-dtype", choice(("float32", "bfloat16", "float16")), "float32, bfloat16 or float16"),
    Flag("--linear-attn-backend", _LINEAR, "the kernels for linear attention", "triton"),
    Flag("--linear-attn-prefill-backend", _LINEAR, "those for its prefill"),
    Flag("--linear-attn-decode-backend", _LINEAR, "those for its decode"),
)

RETIRED: dict[str, tuple[str, ...]] = {
    # Graphs in prefill are now the default.
    "--enable-piecewise-cuda-graph": (),
    "--enable-flashinfer-allreduce-fusion": ("--flashinfer-allreduce-fusion-backend", "auto"),
    "--disable-fast-image-processor": ("--image-processor-backend", "pil"),
    **dict.fromkeys(("--disable-outlines-disk-cache", "--show-time-cost", "--triton-attention-reduce-in-fp32"), ()),
}

#: Flags that only tune a kernel, or only size or move the cache, are left out: they change neither choice nor verdict.
BEARS_ON_ATTENTION = (
    r"attention-back|attn-back|mla$|-nsa-|dsa-(?!topk|paged)|dsv4|sparse|sparsity|dllm|-cp-|^--cp-|dwdp|-swa-bounded"
    r"|kv-layout|kv-cache-(dtype|dequant|sharding)|disable-kv-cache|unified-memory|replayssm|c128|megakernel|monokernel"
    r"|speculative-adaptive|model-impl|model-config-parser|decrypted-config|pdmux|lean-attention|enable-flashinfer$"
)
