"""Everything that must follow from the one description of each option does."""

import dataclasses
import inspect
import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attn_registry as ar
from attn_backends.torch_sdpa import attention_backends
from attn_registry import reference, toolkit
from attn_registry._cli.main import main
from attn_registry._data.options import CALL_OPTIONS, FEATURES, PLAN_OPTIONS, SPEC_OPTIONS
from attn_registry.testing import check_call, sample_call
from attn_registry.testing._claims import cases_for
from faulty import Tampered, changed, plainly
from imaginary import Constant, backend, codes, registry, small

OPTIONS = [*SPEC_OPTIONS, *PLAN_OPTIONS, *CALL_OPTIONS]
ONE_OFFS = {"dense": ar.attention, "varlen": ar.varlen_attention, "prefill": ar.paged_attention}


def each_of(options):
    return pytest.mark.parametrize("option", options, ids=lambda option: option.name)


def ignoring(option):
    """The constructor of an honest kernel that never hears of this option."""

    class WithoutPlanOption(Tampered):
        def plan(self, batch):
            return super().plan(dataclasses.replace(batch, **{option.name: None}))

    def build(setup):
        if option in PLAN_OPTIONS:
            stripped = changed(batch=lambda call: call.batch and dataclasses.replace(call.batch, **{option.name: None}))
            return WithoutPlanOption(setup, lambda spec: {}, stripped)
        if option in SPEC_OPTIONS and not option.training_only:
            return Tampered(
                setup, lambda spec: {option.name: option.off, "needs": {*spec.needs} - {"multi_item"}}, plainly
            )
        honest = changed(**{option.name: lambda call: option.off})
        return Tampered(setup, lambda spec: {}, lambda kernel, call: (honest(kernel, call)[0], None))

    return build


def ignorable():
    """Each option, on each form for which torch_sdpa declares it and on which it changes anything."""
    (declared,) = attention_backends()
    for option, capability in itertools.product(OPTIONS, declared.capabilities[:4]):
        (form,) = capability.forms
        on_form = option.feature in capability.features if option.feature else bool(capability.kv_dtypes)
        # A kernel that reads a latent cache as any two views is right.
        if on_form and (option.name, form) != ("causal", "decode") and option.name != "latent":
            yield pytest.param(option, form, id=f"{option.name}-{form}")


@pytest.mark.parametrize("approximate", [False, True], ids=["exact", "approximate"])
@pytest.mark.parametrize(("option", "form"), [*ignorable()])
def test_the_kit_fails_a_kernel_that_ignores_an_option(option, form, approximate):
    features = {option.feature, "causal"} - {None}
    fp8 = ["fp8_e4m3", "fp8_e5m2"] if option.feature in (None, "tensor_scales") else []
    can = {"forms": form, "dtypes": "bfloat16", "features": features, "head_sizes": [16], "kv_dtypes": fp8}
    planted = backend(
        "planted", can | {"needs_host_lengths": True}, contract=3, build=ignoring(option), approximate=approximate
    )
    made = registry(planted)
    cases = (each[0] for each in cases_for(planted.capabilities[0], device_plans=False, deep=False))
    wanted = [each for each in cases if option.feature in each.spec.features or (fp8 and each.spec.kv_dtype)]

    def check_all():
        for case in wanted:
            check_call(ar.Attention(case.spec, "planted", "cpu", registry=made), **case.arguments)

    with pytest.raises(AssertionError, match=r"is wrong|is ignored|changed nothing|returned none|returned no LSE"):
        check_all()


def test_an_approximate_kernel_that_ignores_nothing_passes():
    can = {"features": ["causal", "window", "chunk", "sinks"], "needs_host_lengths": True}
    made = registry(
        backend("rough", can, contract=3, approximate=True, build=lambda s: Tampered(s, lambda _: {}, plainly))
    )
    spec = small(form="prefill", window=(3, 0), chunk=7, needs="sinks")
    check_call(ar.Attention(spec, "rough", "cpu", registry=made), [5, 1], [20, 9])


@each_of(SPEC_OPTIONS)
def test_a_spec_option_has_a_flag_and_is_refused_unless_declared(option, capsys):
    value, flags = option.cases[0][option.name], [f"--form={option.forms[0]}"]
    for name, each in option.cases[0].items():
        words = [] if each is True else [",".join(map(str, each)) if isinstance(each, tuple) else str(each)]
        flags.append("=".join([f"--{name.replace('_', '-')}", *words]))
    assert main(["explain", "--platform", "cpu", "--json", *flags]) == 0
    spec = ar.Spec(**json.loads(capsys.readouterr().out)[0]["spec"])
    assert getattr(spec, option.name) == value
    choice = ar.select(spec, platform="cpu", registry=registry(backend("plain", {"features": []}, contract=3)))
    assert option.feature in codes(choice, "plain")
    assert option.words in str(choice)


@each_of([each for each in OPTIONS if each.name != "latent"])
def test_an_option_reaches_the_kernel_through_every_one_off_call_that_has_it(option):
    keyword = getattr(option, "keyword", option.name)
    kernels, forms = [], [form for form, call in ONE_OFFS.items() if keyword in inspect.signature(call).parameters]
    assert forms == [form for form in ONE_OFFS if form in option.forms] or keyword in ("dropout", "k_scale", "v_scale")
    assert forms

    class Recording(Constant):
        def run(self, call):
            kernels.append(self)
            return super().run(call)[0], call.q.new_zeros(call.q.shape[:-1])

    made = registry(backend("all", {"features": FEATURES, "kv_dtypes": ["fp8_e4m3"]}, contract=3, build=Recording))
    for form in forms:
        in_spec = {option.name: option.cases[0][option.name]} if option in SPEC_OPTIONS else {}
        needs = [option.feature] if option.feature and not in_spec else []
        spec = small(form=form, needs=needs, kv_dtype="fp8_e4m3" if form == "prefill" else None, **in_spec)
        sample = sample_call(ar.Attention(spec, "all", "cpu", registry=made), [9], [20])
        with ar.use("all", registry=made):
            ONE_OFFS[form](sample.q, sample.k, sample.v, **sample.step, **sample.options, **in_spec)
        call = kernels[-1].calls[-1]
        holder = kernels[-1].spec if in_spec else call.batch if option in PLAN_OPTIONS else call
        found, given = getattr(holder, option.name), (in_spec | sample.step | sample.options)[keyword]
        assert torch.equal(found, given) if torch.is_tensor(given) else json.dumps(found) == json.dumps(given)


def test_a_plugin_cannot_have_meant_a_feature_from_after_its_contract():
    made = registry(backend("eager_to_please", {"features": FEATURES}, contract=2))
    assert codes(ar.select(small(chunk=4), registry=made), "eager_to_please") == ["contract"]


@pytest.mark.parametrize("chunk", [0, -1, 2.0, True, "8"])
def test_a_chunk_is_a_positive_whole_number(chunk):
    with pytest.raises(ar.AttentionError, match="chunk must be a whole number of at least 1"):
        small(chunk=chunk)


def test_chunks_by_hand():
    """Equal scores, so each output is the mean of the positions that its query sees."""
    v = torch.arange(7.0).view(1, 7, 1, 1)
    for attend in (ar.attention, lambda *inputs, **options: reference.attention(*inputs, **options)[0]):
        assert attend(v * 0, v, v, chunk=3).flatten().tolist() == pytest.approx([1, 1, 1, 4, 4, 4, 6])
        assert attend(v[:, :3] * 0, v, v, chunk=3, causal=True).flatten().tolist() == pytest.approx([3.5, 4, 6])
        assert attend(v * 0, v[:, 2:], v[:, 2:], chunk=3).flatten().tolist() == pytest.approx([0, 0, 3, 3, 3, 5.5, 5.5])


SIDES, LENGTHS = st.none() | st.integers(0, 9), st.integers(0, 20)


@given(SIDES, SIDES, st.none() | st.integers(1, 9), st.booleans(), LENGTHS, LENGTHS, st.integers(0, 12))
def test_the_pattern_agrees_with_the_reference(left, right, chunk, causal, q_len, kv_len, cut):
    rules = {"window": (left, right), "chunk": chunk, "causal": causal}
    q, k, v = torch.zeros(1, q_len, 1, 1), torch.zeros(1, kv_len + cut, 1, 1), torch.eye(kv_len + cut)[None, :, None]
    expected = reference.attention(q, k, v, **rules)[0][0, :, 0, cut:] > 0
    pattern = small(**rules).pattern.without_first(cut)
    assert torch.equal(toolkit.visible_keys(pattern, q_len, kv_len, "cpu"), expected)
    assert pattern.rows_without_keys(q_len, kv_len) == (~expected.any(1)).sum()
    assert not q_len or expected[-1].sum() <= pattern.most_keys(kv_len)
    for row, position in zip(expected, range(kv_len - q_len, kv_len), strict=True):
        assert row.nonzero().flatten().tolist() == [
            *range(pattern.first_key(position), pattern.end_key(position, kv_len))
        ]
