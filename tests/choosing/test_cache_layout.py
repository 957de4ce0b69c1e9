import pytest
import torch

import attn_registry as ar
from imaginary import backend, registry, small

PAIR = [small(form="prefill"), small(form="decode")]


def layout(prefill, decode, specs=PAIR):
    split = registry(backend("p", {"forms": "prefill"} | prefill), backend("d", {"forms": "decode"} | decode))
    return ar.cache_layout(specs, platform="h100", registry=split)


def test_torch_sdpa_alone():
    found = ar.cache_layout(small(form="decode", num_kv_heads=1, head_size_v=4, kv_dtype="fp8_e5m2"), "torch_sdpa")
    k, v = found.allocate(3, "cpu")
    assert (k.shape, v.shape, k.dtype, found.needs_zeroed) == ((3, 16, 1, 8), (3, 16, 1, 4), torch.float8_e5m2, False)
    assert found.bytes_per_page * 3 == k.nbytes + v.nbytes


@pytest.mark.parametrize(
    ("prefill", "decode", "size"),
    [
        ({}, {"page_sizes": (16, 32, 64), "preferred_page_size": 64}, 64),
        ({"page_sizes": range(32, 4097, 32)}, {"page_sizes": (16, 48, 96)}, 96),
        ({"page_sizes": (1, 2)}, {"preferred_page_size": 64}, 2),
    ],
)
def test_the_page_size_suits_both(prefill, decode, size):
    assert layout(prefill, decode).page_size == size


def test_a_stated_page_size_is_never_changed():
    specs = [PAIR[0].replace(page_size=48), PAIR[1]]
    assert layout({}, {"preferred_page_size": 64}, specs).page_size == 48
    with pytest.raises(ar.AttentionError, match=r"p \(prefill\) takes 48; d \(decode\) takes 16 or 64"):
        layout({}, {"page_sizes": (16, 64)}, specs)


def test_two_backends_agree_on_an_order_or_are_refused():
    assert (
        layout({"cache_orders": ("hnd", "stacked_nhd")}, {"cache_orders": ("nhd", "stacked_nhd")}).order
        == "stacked_nhd"
    )
    with pytest.raises(ar.AttentionError, match=r"No cache order suits.*p \(prefill\) takes nhd; d .* stacked_nhd"):
        layout({"cache_orders": ["nhd"]}, {"cache_orders": ["stacked_nhd"]})


@pytest.mark.parametrize("made", ["nhd", "hnd", "stacked_nhd", "stacked_hnd"])
@pytest.mark.parametrize("read", ["nhd", "hnd", "stacked_nhd", "stacked_hnd"])
def test_a_backend_gets_only_the_order_that_it_reads(made, read):
    k, v = layout({}, {"cache_orders": [made]}).allocate(3, "cpu")
    assert k.shape == v.shape == (3, 16, 2, 8)
    layer = ar.Attention(PAIR[1], registry=registry(backend("picky", {"cache_orders": [read]})))
    arguments = torch.zeros(1, 2, 8), k, v, layer.plan(page_table=[[2]], kv_lens=[5])
    if made == read:
        assert layer(*arguments).eq(7).all()
    else:
        with pytest.raises(ar.AttentionError, match="Allocate them with cache_layout"):
            layer(*arguments)


def test_a_backend_that_needs_a_clean_cache_gets_one_and_says_so():
    found = layout({}, {"needs_zeroed": True})
    assert found.needs_zeroed
    assert not any(cache.any() for cache in found.allocate(50, "cpu"))
    choice = ar.select(PAIR[1], platform="cpu", registry=registry(backend("clean", {"needs_zeroed": True})))
    assert choice.notes[0].code == "needs_zeroed"


def test_offsets_of_32_bits_limit_the_pages_without_allocating():
    huge = small(form="decode", page_size=480, num_heads=1, head_size=576)
    found = layout({}, {"max_cache_elements": 2**31 - 1}, huge)
    assert len(found.allocate(7767, "meta")[0]) == found.max_pages == 7767
    with pytest.raises(ar.AttentionError, match="7,768, but the backend's offsets reach only 7,767"):
        found.allocate(7768, "meta")


def test_bound_modules_bring_their_own_backends():
    both = registry(backend("wide", {"page_sizes": [128]}, rank=None))
    layers = [ar.Attention(spec, name, "cpu", registry=both) for spec, name in zip(PAIR, ("auto", "wide"), strict=True)]
    assert ar.cache_layout(layers).page_size == 128
    assert ar.cache_layout(ar.Attention(PAIR[1], "wide", registry=both), platform="h100").page_size == 128


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([], "specs is empty"),
        ([small()], "serves the forms"),
        ([PAIR[0], small(form="decode", head_size=16)], "head_size is 8 and 16"),
        (["decode"], "must be a Spec"),
    ],
)
def test_specs_that_make_no_cache(specs, message):
    with pytest.raises(ar.AttentionError, match=message):
        ar.cache_layout(specs)
