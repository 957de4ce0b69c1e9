"""What is launched, and when Triton would compile. Its real binder specialises the arguments; nothing is compiled."""

import dataclasses

import pytest
import torch

import attn_registry as ar

pytest.importorskip("triton", reason="Triton has no build for this system")

from attn_backends.triton import launch
from attn_backends.triton.options import OPTIONS
from cross_compile import driver_for, kernel_for, sample_call, usual_spec


class Card:
    """Fails the launch of a kept kernel on arguments that Triton would have compiled another one for."""

    def __init__(self, name, spec, monkeypatch):
        self.kernel, self.variants, self.lookups, self.launches = kernel_for(name, spec), set(), 0, 0
        monkeypatch.setattr(
            launch.Launch, "through_triton", lambda own, *rest, **named: self.look_up(own, *rest, **named)
        )

    def look_up(self, own, arguments, only_compile):
        def variant(arguments):
            *_, binder = own._kernel.device_caches[self.kernel.setup.platform.name]
            return own._kernel.__name__, repr(binder(*arguments)[1]), repr(own._options)

        def direct(*later):
            assert variant(later) == first
            self.launches += 1

        class Kept:
            def __getitem__(self, grid):
                return direct

        self.variants.add(first := variant(arguments))
        self.lookups += 1
        return Kept()

    def planned(self, q_len, kv_len, sequences):
        spec = self.kernel.spec
        call = sample_call(spec, 1 if spec.form == "decode" else q_len, kv_len, sequences)
        call.state = call.batch and self.kernel.plan(call.batch)
        return call

    def run(self, call):
        with driver_for(self.kernel.setup.platform):
            out, _ = self.kernel.run(call)
            if out.requires_grad:
                out.backward(torch.empty_like(out))


LENGTHS = [(1, 1, 1), (16, 16, 16), (17, 33, 3), (128, 4096, 2), (1, 70_001, 1), (40, 9000, 1)]
FORMS = [
    ("dense", ["mask", "grad"]),
    ("varlen", ["grad"]),
    ("prefill", []),
    ("decode", []),
    ("decode", ["selected_keys"]),
]


@pytest.mark.parametrize("name", ["a100", "h100"])
@pytest.mark.parametrize(("form", "needs"), FORMS)
def test_after_warming_up_no_length_compiles_again(name, form, needs, monkeypatch):
    # With one head of 24, the strides too change their divisibility with the length.
    card = Card(name, usual_spec(name, form, 24, num_heads=1, num_kv_heads=1, needs=needs), monkeypatch)
    card.kernel.warmup()
    card.run(card.planned(19, 37, 2))
    compiled = set(card.variants)
    for sizes in LENGTHS:
        card.run(card.planned(*sizes))
    assert card.variants == compiled


def test_after_warming_up_a_step_may_leave_out_its_spans_or_its_tree(monkeypatch):
    card = Card("h100", usual_spec("h100", "prefill", 64, needs=["spans", "tree"]), monkeypatch)
    card.kernel.warmup()
    card.run(card.planned(19, 37, 2))
    compiled = set(card.variants)
    for left_out in (["span_table"], ["tree_table"], ["span_table", "tree_table"]):
        call = card.planned(40, 9000, 1)
        call.batch = dataclasses.replace(call.batch, **dict.fromkeys(left_out))
        card.run(call)
    assert card.variants == compiled


def test_later_layers_and_later_steps_skip_tritons_look_up(monkeypatch):
    card = Card("h100", usual_spec("h100", "decode", 128), monkeypatch)
    for kv_len in (5000, 5001, 5002):
        call = card.planned(1, kv_len, 2)
        card.run(call)
        card.run(call)
    assert (card.lookups, card.launches) == (2, 10)


def off_boundary(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


@pytest.mark.parametrize("form", ["dense", "prefill"])
def test_a_kept_kernel_never_gets_arguments_of_another_kind(form, monkeypatch):
    needs = ["sinks", "alibi", "lse", *(["mask"] if form == "dense" else [])]
    card = Card("h100", usual_spec("h100", form, 64, needs=needs), monkeypatch)
    call = card.planned(40, 4096, 1)
    changes = [{}, {"return_lse": False}, {"sinks": None}, {"sinks": call.sinks.half()}, {"alibi_slopes": None}]
    changes += [{name: off_boundary(getattr(call, name))} for name in ("q", "k", "v", "sinks")]
    changes += [{"out": off_boundary(call.q)}, {"k": call.k[:, :, :1].expand_as(call.k)}]
    if form == "dense":
        changes += [{"mask": each} for each in (None, call.mask.half(), call.mask.float(), off_boundary(call.mask))]
    else:
        table = call.batch.device.page_table
        for other in (table.long(), off_boundary(table), table.repeat(1, 2)[:, ::2]):
            batch = dataclasses.replace(call.batch, device=dataclasses.replace(call.batch.device, page_table=other))
            changes.append({"batch": batch, "state": card.kernel.plan(batch)})
    for change in changes * 2:
        card.run(dataclasses.replace(call, **change))
    assert card.launches >= card.lookups > 16


def test_on_rocm_triton_sees_every_call(monkeypatch):
    card = Card("mi300x", usual_spec("mi300x", "decode", 128), monkeypatch)
    call = card.planned(1, 100, 2)
    card.run(call)
    card.run(call)
    assert (card.lookups, card.launches) == (2, 0)


@pytest.mark.parametrize("programs", [1, 65_536, 2**21 + 1, 2**30 + 7, launch.MOST_PROGRAMS])
def test_a_grid_is_within_the_limits_of_cuda_and_hip(programs):
    x, y, z = launch.Launch(None, programs, {}, None).grid
    assert programs <= x * y * z < 2**31
    assert x * 16 * 64 < 2**32
    assert y <= 65_535


def test_more_programs_than_that_are_refused():
    with pytest.raises(ar.AttentionError, match=r"2,147,483,648 programs.*Split the batch"):
        launch.Launch(None, 2**31, {}, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"long_tile": [128, 64]}, r"\[rows, keys, warps, stages\]"),
        ({"short_tile": [16, 48, 4, 3]}, "its keys must be one of 16, 32"),
        ({"descriptors": "no"}, "true or false"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(ar.AttentionError, match=message):
        ar.select(usual_spec("h100", "dense", 128), "triton", platform="h100", backend_options={"triton": options})


@pytest.mark.parametrize(
    ("form", "role", "earlier"), [("decode", "short_tile", (16, 64, 4, 3)), ("prefill", "long_tile", (128, 128, 8, 3))]
)
def test_the_tile_without_pipelined_pages_stays_a_candidate(form, role, earlier):
    (option,) = (each for each in OPTIONS if each.name == role)
    offered = list(option.candidates(kernel_for("h100", usual_spec("h100", form, 128)).setup))
    assert earlier in offered
    assert all(option.convert(list(each)) == each for each in offered)
