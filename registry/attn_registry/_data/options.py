"""Every attention option, described once.

Validation, rejections, the command line's flags, cache keys, the compiled op, the conformance kit's cases and the
support table all follow from `DESCRIPTIONS`. CONTRIBUTING.md walks through adding an entry.
"""

from functools import partial

from . import call_options, plan_options, spec_options
from .option_kinds import CallOption, Derived, Description, Flag, Need, PlanOption, SpecOption, Table
from .values import FP8_DTYPES, INT32_MAX, PAGED_FORMS, finite, whole

#: A graph plan has room for this many spans for each request, and one more for each token.
SPANS_PER_REQUEST = 64
DEEPSEEK_LATENT = {
    "latent": True,
    "num_heads": 16,
    "num_kv_heads": 1,
    "head_size": 576,
    "head_size_v": 512,
    "scale": 192**-0.5,
}


def _scales_option(keyword: str, lowest: float) -> CallOption:
    return CallOption(
        name=f"{keyword}s",
        given_as=keyword,
        feature="tensor_scales",
        words="fp8 scales that are tensors",
        since=3,
        forms=PAGED_FORMS,
        check_spec=spec_options.require_fp8_cache,
        check=call_options.check_scales,
        sample=lambda each: each.tensor([lowest + head % 3 / 2 for head in range(each.spec.num_kv_heads)], "float32"),
        cases=[{"needs": ["tensor_scales"], "kv_dtype": dtype} for dtype in FP8_DTYPES],
    )


DESCRIPTIONS: tuple[Description, ...] = (
    CallOption(
        name="mask",
        feature="mask",
        words="a mask",
        forms=["dense"],
        check=call_options.check_mask,
        gradient="bias_grad",
        sample=call_options.sample_mask,
        cases=[{"needs": ["mask"]}, {"needs": ["mask"], ".additive_mask": True}],
    ),
    CallOption(
        name="sinks",
        feature="sinks",
        words="attention sinks",
        check=call_options.check_each_head,
        gradient="grad",
        sample=lambda sampler: sampler.normal(sampler.spec.num_heads) + 2,
    ),
    CallOption(
        name="alibi_slopes",
        feature="alibi",
        words="ALiBi",
        check=call_options.check_each_head,
        gradient="bias_grad",
        sample=call_options.sample_slopes,
    ),
    CallOption(
        name="return_lse",
        off=False,
        feature="lse",
        words="the log-sum-exp",
        check=lambda name, value, *_: bool(value),
        sample=lambda sampler: True,
    ),
    Need(feature="grad", words="gradients"),
    Need(
        feature="bias_grad",
        words="gradients for an additive mask or ALiBi slopes",
        cases=[{"needs": ["bias_grad", "mask"]}, {"needs": ["bias_grad", "alibi"]}],
    ),
    Need(feature="deterministic", words="deterministic results"),
    Need(feature="cuda_graph", words="CUDA graph capture"),
    PlanOption(
        name="delimiters",
        feature="multi_item",
        words="multi-item scoring",
        since=2,
        forms=["prefill"],
        check_spec=spec_options.allow_multi_item,
        check=plan_options.check_delimiters,
        sample=plan_options.sample_delimiters,
        cases=[{"needs": ["multi_item"], "causal": True}],
    ),
    PlanOption(
        name="spans",
        feature="spans",
        words="spans whose tokens see each other",
        since=3,
        forms=["dense", "varlen", "prefill"],
        check_spec=spec_options.allow_spans,
        check=plan_options.check_spans,
        table=Table("span_table", 2, tuple, lambda size, tokens: size * SPANS_PER_REQUEST + tokens),
        sample=plan_options.sample_spans,
        cases=[{"needs": ["spans"], "causal": True}, {"needs": ["spans"], "causal": False, "window": (3, 2)}],
    ),
    PlanOption(
        name="tree",
        feature="tree",
        words="trees of new tokens",
        since=3,
        forms=["prefill"],
        check_spec=partial(spec_options.require_causal_prefill, "tree"),
        check=plan_options.check_tree,
        table=Table("tree_table", 3, plan_options.tree_rows, lambda size, tokens: tokens),
        sample=plan_options.sample_tree,
        cases=[{"needs": ["tree"], "causal": True}],
    ),
    CallOption(
        name="key_indices",
        feature="selected_keys",
        words="keys selected for each query",
        since=3,
        forms=["dense", *PAGED_FORMS],
        check_spec=spec_options.allow_selected_keys,
        check=call_options.check_key_indices,
        sample=call_options.sample_key_indices,
    ),
    Need(feature="exact_query", words="queries at full precision", declared=False),
    Need(feature="device_plan", words="plans whose lengths stay on the device", since=3, declared=False),
    Need(feature="any_cache_order", words="a cache in any order", since=3, declared=False),
    SpecOption(
        name="causal",
        off=False,
        feature="causal",
        words="causal attention",
        check=spec_options.check_causal,
        label="causal",
        flag=Flag(None, None, "(default: causal on the paged forms only)"),
        cases=[{"causal": True}],
    ),
    Derived(feature="gqa", words="grouped KV heads", when=lambda spec: spec.group_size > 1),
    Derived(
        feature="head_size_v",
        words="a V head size that differs from K's",
        when=lambda spec: spec.head_size_v != spec.head_size,
    ),
    SpecOption(
        name="scale",
        feature="nonpositive_scale",
        words="a scale of zero or less",
        when=lambda spec: spec.softmax_scale <= 0,
        check=lambda value: finite("scale", value),
        label="scale {:g}",
        flag=Flag(float, "X", "(default: 1 / sqrt(head size))"),
        cases=[{"scale": -0.1}, {"scale": 0.0}],
    ),
    SpecOption(
        name="window",
        feature="window",
        words="a sliding window",
        check=spec_options.check_window,
        label="window {}",
        flag=Flag(spec_options.parse_window, "LEFT,RIGHT", "keys seen on each side; none is unbounded"),
        cases=[{"causal": True, "window": (3, 0)}, {"causal": True, "window": (40, 0)}],
    ),
    Derived(
        feature="noncausal_window",
        words="a window without the causal rule",
        when=lambda spec: spec.window is not None and not spec.causal,
        cases=[{"causal": False, "window": window} for window in ((3, 2), (None, 1), (2, None))],
    ),
    SpecOption(
        name="chunk",
        feature="chunk",
        words="chunked attention",
        since=3,
        # No step has more tokens, and a larger number would overflow a kernel's integers.
        check=lambda value: min(whole("chunk", value), INT32_MAX),
        label="chunks of {}",
        flag=Flag(int, "N", "a query sees only the keys in its own run of N positions"),
        cases=[{"chunk": 7}, {"chunk": 48, "causal": True}],
    ),
    SpecOption(
        name="latent",
        off=False,
        feature="latent",
        words="a latent cache",
        since=3,
        forms=PAGED_FORMS,
        check=spec_options.check_latent_switch,
        label="latent cache",
        flag=Flag(None, None, "V is the first columns of K; it takes --scale"),
        cases=[
            {"latent": True, "num_kv_heads": 1, "head_size": 80, "head_size_v": 64, "scale": 0.15},
            DEEPSEEK_LATENT,
        ],
    ),
    SpecOption(
        name="softcap",
        feature="softcap",
        words="a soft cap",
        check=spec_options.check_softcap,
        label="soft cap {:g}",
        flag=Flag(float, "X", "the bound of X * tanh(score / X)"),
        cases=[{"softcap": 1.0}],
    ),
    SpecOption(
        name="dropout",
        off=0.0,
        feature="dropout",
        words="dropout",
        check=spec_options.check_dropout,
        label="dropout {:g}",
        flag=Flag(float, "P", "the share of weights dropped in training"),
        training_only=True,
        cases=[{"dropout": 0.25}],
    ),
    Derived(
        feature="lse_grad",
        words="gradients through the log-sum-exp",
        when=lambda spec: "lse" in spec.needs and "grad" in spec.needs,
        cases=[{"needs": ["lse", "grad"]}],
    ),
    CallOption(
        name="k_scale", off=1.0, check=call_options.check_scale, sample=lambda each: 0.5 if each.spec.kv_dtype else 1.0
    ),
    CallOption(
        name="v_scale", off=1.0, check=call_options.check_scale, sample=lambda each: 1.5 if each.spec.kv_dtype else 1.0
    ),
    _scales_option("k_scale", 0.25),
    _scales_option("v_scale", 0.75),
)

SPEC_OPTIONS = tuple(each for each in DESCRIPTIONS if isinstance(each, SpecOption))
PLAN_OPTIONS = tuple(each for each in DESCRIPTIONS if isinstance(each, PlanOption))
CALL_OPTIONS = tuple(each for each in DESCRIPTIONS if isinstance(each, CallOption))
TENSOR_OPTIONS = tuple(each for each in CALL_OPTIONS if each.off is None)
#: The numbers and switches that each `Call` carries.
SCALAR_OPTIONS: tuple[CallOption | SpecOption, ...] = tuple(
    each
    for each in DESCRIPTIONS
    if (isinstance(each, CallOption) and each.off is not None) or (isinstance(each, SpecOption) and each.training_only)
)

#: What a spec can ask for in `needs`.
NEEDS = {each.feature: each for each in DESCRIPTIONS if isinstance(each, Need) and each.feature}
#: What a backend can declare.
FEATURES = {each.feature: each for each in DESCRIPTIONS if each.feature and getattr(each, "declared", True)}
