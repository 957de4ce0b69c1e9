"""From a declaration to the cases that exercise it: each claim alone over all the edges, and then in pairs.

Many kernels compile for each dtype and head shape, so options are tried on one of each. That one is small and in
float32, which has the tightest tolerance; or it is realistic, because a GPU runs other kernels for what models use.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from .._data.contract import Capability
from .._data.errors import AttentionError
from .._data.options import DEEPSEEK_LATENT, FEATURES, NEEDS
from .._data.spec import Spec
from ._case import Case

Lengths: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]

#: Changes to a spec or, with a leading dot, to a case.
Change: TypeAlias = Mapping[str, Any]

# Queries and keys. The first entries have the most edges; later ones are tame, for backends with limits.
_DENSE = [(20, 45), (20, 7), (33, 33), (130, 130), (1, 37), (1, 1), (128, 128), (0, 5), (4, 0)]
_PACKED: list[Lengths] = [
    ((17, 0, 1, 40, 6, 3), (17, 9, 33, 70, 2, 0)),
    ((5, 130), (64, 150)),
    ((1, 1), (1, 20)),
    ((16, 16), (16, 16)),
]
_DECODE = [(17, 0, 1, 70, 16), (130, 300), (32, 32)]
_LONG = [(300, 517), (1, 2100), (1025, 1025)]
# Past 1,024, where kernels change their tiles and split the keys.
_REALISTIC: dict[str, list[Lengths]] = {
    "dense": [((1030,), (1030,)), ((1, 1), (4200, 4200))],
    "varlen": [((1030, 1, 40), (1030, 4200, 1300))],
    "prefill": [((1030, 1, 40), (1100, 4200, 1300))],
    "decode": [((1, 1, 1), (4200, 1, 1300))],
}


def cases_for(capability: Capability, device_plans: bool, deep: bool, realistic: bool = False) -> Iterator[list[Case]]:
    """Each entry lists alternatives, of which the first that the backend takes is run."""
    for form in capability.forms:
        base, lengths = _base(capability, form, realistic), _lengths(form, deep) + _REALISTIC[form] * realistic
        options, shapes = _options(capability, base, device_plans), list(_shapes(capability, base, deep))
        shapes += _realistic_shapes(capability) if realistic else ()
        for change in [{}, *itertools.chain(*options), *shapes]:
            yield from ([_case(base, each, change)] for each in lengths if _valid(base, change))
        # The first form of each option stands for it. A deep run pairs everything, at more lengths.
        paired = [*itertools.chain(*options), *shapes] if deep else [changes[0] for changes in options]
        dtypes = [{"dtype": each} for each in capability.dtypes if realistic and not deep and each != base.dtype]
        for pair in [*itertools.product(paired, dtypes), *itertools.combinations(paired, 2)]:
            if _compatible(*pair) and _valid(base, *pair):
                alternatives = [_case(base, each, *pair) for each in lengths]
                # A dense batch has one shape, so it takes a second case to get rows without keys.
                count = 4 if deep else 2 if form == "dense" else 1
                yield from (alternatives[start::count] for start in range(count))


def _base(capability: Capability, form: str, realistic: bool) -> Spec:
    """Two KV heads, where grouping is claimed: the fewest that show a wrong one."""
    dtypes = ("bfloat16", "float16", "float32") if realistic else ("float32", "float16", "bfloat16")
    dtype = next(each for each in (*dtypes, "float64") if each in capability.dtypes)
    heads, size = (8, 128) if realistic else (4, 64)
    paged = form in ("prefill", "decode")
    spec = Spec(
        form=form,
        dtype=dtype,
        num_heads=heads,
        num_kv_heads=2 if "gqa" in capability.features else heads,
        head_size=_nearest(capability.head_sizes, size),
        causal=paged and "causal" in capability.features,
        page_size=capability.preferred_page_size or _nearest(capability.page_sizes, 16) if paged else None,
    )
    # A kernel for latent caches alone has only their head sizes.
    only_latent = paged and "latent" in capability.features and spec.head_size >= DEEPSEEK_LATENT["head_size_v"]
    return spec.replace(**DEEPSEEK_LATENT) if only_latent else spec


def _options(capability: Capability, base: Spec, device_plans: bool) -> list[list[Change]]:
    declared = {
        name: each for name, each in FEATURES.items() if name in capability.features and base.form in each.forms
    }
    changes = (each.cases or ([{"needs": [name]}] if name in NEEDS else []) for name, each in declared.items())
    claimed = [
        kept
        for each in changes
        if (kept := [change for change in each if declared.keys() >= {*change.get("needs", ())}])
    ]
    # Every backend must honour these.
    implied: list[list[Change]] = [[{"scale": 2 * base.softmax_scale}], [{".strided": True}], [{".out": True}]]
    implied += [[{"causal": False}]] if base.causal else []
    implied += [[{".device_plan": True}]] if device_plans and base.form != "dense" else []
    if base.paged and capability.kv_dtypes:
        claimed.append([{"kv_dtype": dtype} for dtype in capability.kv_dtypes])
    if "head_size_v" in capability.features:
        others = [size for size in capability.head_sizes or (32, 64) if size != base.head_size]
        claimed += [[{"head_size_v": _nearest(others, 32)}]] if others else []
    return [*claimed, *implied]


def _shapes(capability: Capability, base: Spec, deep: bool) -> Iterator[Change]:
    causal = {"causal": True} if "causal" in capability.features else {}
    yield from ({"dtype": dtype, **causal} for dtype in capability.dtypes if dtype != base.dtype)
    if "gqa" in capability.features:
        yield from (
            {"num_heads": heads, "num_kv_heads": kv} for heads, kv in [(4, 4), (4, 1), (6, 2)][: 3 if deep else 1]
        )
    for size in _spread(capability.head_sizes, (8, 72, 128, 256), base.head_size, deep):
        yield {"head_size": size}
    if base.paged:
        yield from (
            {"page_size": size} for size in _spread(capability.page_sizes, (1, 3, 64, 256), base.page_size, deep)
        )
        yield from ({".cache_order": order} for order in list(capability.cache_orders)[1:])


def _realistic_shapes(capability: Capability) -> Iterator[Change]:
    """Those of GPT-OSS, Gemma, Qwen2.5 and DeepSeek's prefill, and a window of many tiles."""
    sizes = {size for size in (64, 128, 192, 256) if capability.head_sizes is None or size in capability.head_sizes}
    causal = {"causal": True} if "causal" in capability.features else {}
    yield from ({"head_size": size, **causal} for size in (64, 256) if size in sizes)
    if "gqa" in capability.features:
        yield {"num_heads": 7, "num_kv_heads": 1}
    if "head_size_v" in capability.features and {128, 192} <= sizes:
        yield {"head_size": 192, "head_size_v": 128, **causal}
    if causal and "window" in capability.features:
        yield {"window": (511, 0), **causal}


def _spread(declared: Collection[int] | None, typical: Sequence[int], usual: int | None, deep: bool) -> list[int]:
    """The smallest and the largest, up to 512; in a deep run, some between them too."""
    sizes = [size for size in sorted(typical if declared is None else declared) if size <= 512]
    chosen = sizes[:: max(1, len(sizes) // 6)] if deep else sizes[:1]
    return [size for size in dict.fromkeys([*chosen, *sizes[-1:]]) if size != usual]


def _nearest(sizes: Collection[int] | None, wanted: int) -> int:
    return wanted if sizes is None else min(sizes, key=lambda size: abs(size - wanted))


def _lengths(form: str, deep: bool) -> list[Lengths]:
    long = _LONG if deep else []
    if form == "dense":
        return [((q_len,) * 2, (kv_len,) * 2) for q_len, kv_len in (*_DENSE, *long)]
    if form == "decode":
        return [((1,) * len(kv_lens), kv_lens) for kv_lens in (*_DECODE, *((kv_len, 3) for _, kv_len in long))]
    return [*_PACKED, *(((q_len, 3), (kv_len, 3)) for q_len, kv_len in long)]


def _compatible(one: Change, other: Change) -> bool:
    return all(key == "needs" or one[key] == other[key] for key in one.keys() & other.keys())


def _valid(base: Spec, *changes: Change) -> bool:
    try:
        _case(base, ((), ()), *changes)
    except AttentionError:
        return False
    return True


def _case(base: Spec, lengths: Lengths, *changes: Change) -> Case:
    fields = {key: value for change in changes for key, value in change.items()}
    fields["needs"] = [need for change in changes for need in change.get("needs", ())]
    switches = {key[1:]: fields.pop(key) for key in list(fields) if key.startswith(".")}
    return Case(base.replace(**fields), *lengths, **switches)
