"""Ranks agree, and fail together."""

import copy
import dataclasses
import os
import time
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

import attn_registry as ar
from attn_backends import torch_sdpa
from attn_backends.torch_sdpa.kernels import Dense
from attn_registry import parallel
from attn_registry.parallel._mesh import Axis
from imaginary import backend, codes, registry, small
from ranks import Ranks, serve

pytestmark = pytest.mark.slow


def x(*shape, **options):
    return torch.randn(shape or (1, 6, 4, 8), **options)


def last():
    return dist.get_rank() == dist.get_world_size() - 1


def error_of(call):
    try:
        call()
    except ar.AttentionError as error:
        return str(error)


def like_sdpa(name, rank, **changes):
    (honest,) = torch_sdpa.attention_backends()
    return dataclasses.replace(honest, name=name, aliases=(), rank=rank, **changes)


@pytest.mark.parametrize("trouble", ["absent", "unfit", "broken"])
def test_a_mixed_fleet_gets_the_best_backend_that_every_rank_has(ranks, trouble):
    def run():
        changes = {"unfit": {"hardware": ["mps"]}, "broken": {"build": "no_such_module:Kernel"}}.get(trouble, {})
        best = [] if last() and trouble == "absent" else [like_sdpa("best", 90, **(changes if last() else {}))]
        layer = parallel.Attention(small(num_heads=4), device="cpu", registry=registry(*best, like_sdpa("good", 50)))
        return layer.selection.backend, [each.message for each in layer.selection.rejected.get("best", ())]

    answers = ranks.run(run)
    assert {name for name, _ in answers} == {"good"}
    assert answers[0][1][0].startswith(f"on rank {ranks.size - 1}: ")


def test_the_selector_is_asked_for_what_the_scheme_needs(ranks):
    def run():
        made = registry(backend("no_lse"), backend("no_lse_grad", {"features": ["lse", "grad"]}, rank=40))
        ulysses, ring = (
            parallel.Attention(small(num_heads=4), layout=each, registry=made) for each in ("contiguous", "zigzag")
        )
        ulysses(x(), x(), x()), ring(x(requires_grad=True), x(), x())
        return ulysses.selection.backend, ring.selection.backend, codes(ring.selection, "no_lse_grad")

    assert ranks.run(run) == [("no_lse", "torch_sdpa", ["lse_grad"])] * ranks.size


def test_the_bound_form_agrees_once(ranks):
    def run():
        layer = copy.deepcopy(parallel.Attention(small(num_heads=4, causal=True), layout="zigzag"))
        ar.bind(torch.nn.Sequential(layer), "cpu")
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(Axis, "gather_objects")
            return [layer(*[x(1, length, 4, 8)] * 3).shape[1] for length in (4, 9)]

    assert ranks.run(run) == [[4, 9]] * ranks.size


def test_numbers_go_by_the_cpu_in_a_group_for_gpus_alone(ranks):
    def run():
        group = dist.new_group(backend="cuda:gloo")
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.zeros(1), group=group)
        return [Axis.of(group).gather_numbers([turn, dist.get_rank()]) for turn in range(2)]

    assert ranks.run(run) == [[[[turn, rank] for rank in range(ranks.size)] for turn in range(2)]] * ranks.size


class OnDevice(torch.Tensor):
    """It, and all that is computed from it, refuses what would make the host wait for a GPU."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = function.__name__
        assert name not in {"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__", "nonzero"}, name
        assert not (name == "__getitem__" and isinstance(args[1], tuple) and list in map(type, args[1])), "a list"
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_a_bound_call_reads_nothing_back(ranks, layout):
    def run():
        spec = small(num_heads=4, num_kv_heads=1, causal=True, needs=["mask", "sinks", "grad"])
        layer = parallel.Attention(spec, layout=layout, device="cpu")
        q, k, sinks = (x(*shape).as_subclass(OnDevice).requires_grad_() for shape in ((), (1, 6, 1, 8), (4,)))
        out = layer(q, k, k, mask=(x(1, 6) > -1).as_subclass(OnDevice), sinks=sinks)
        out.sum().backward()
        return type(out).__name__

    assert ranks.run(run) == ["OnDevice"] * ranks.size


def strict_on_a_rank_that_cannot():
    with ar.use("best", registry=registry(like_sdpa("best", 90, hardware=["mps" if last() else "cpu"]))):
        parallel.ring_attention(x(), x(), x())


def decode(table=((0,),), lengths=(2,), **options):
    parallel.decode_attention(x(1, 2, 8), x(1, 4, 2, 8), x(1, 4, 2, 8), table, lengths, **options)


FAULTS = {
    "best: needs mps, found cpu": strict_on_a_rank_that_cannot,
    "Invalid attention backend 'nope'": lambda: parallel.ulysses_attention(
        x(), x(), x(), backend="nope" if last() else None
    ),
    "k has dtype torch.float16": lambda: parallel.ring_attention(x(), x().half() if last() else x(), x()),
    "q must be a torch.Tensor": lambda: parallel.ulysses_attention(None if last() else x(), x(), x()),
    "different calls": lambda: parallel.ring_attention(x(), x(), x(), causal=last()),
    "a batch of 2": lambda: parallel.ulysses_attention(*[x(1 + last(), 6, 4, 8)] * 3),
    "with gradients": lambda: parallel.ring_attention(x(requires_grad=last()), x(), x()),
    "Ulysses 1 x ring": lambda: (parallel.ring_attention if last() else parallel.ulysses_attention)(x(), x(), x()),
    "key-padding mask": lambda: parallel.Attention(small(num_heads=4, needs="mask"))(
        x(), x(), x(), mask=x(6, 6) if last() else x(1, 6)
    ),
    "must each include them": lambda: parallel.Attention(small(num_heads=4))(
        *[x(1, 2 if last() else 6, 4, 8)] * 3, leading=3
    ),
    "the cache has only 1 pages": lambda: decode(table=[[int(last())]]),
    "dealt out in turn": lambda: decode(lengths=[1 + last()], alibi_slopes=x(2)),
    "merged by a2a": lambda: decode(comm="a2a" if last() else "ag_rs"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_one_ranks_fault_is_the_same_error_on_all_and_the_group_lives_on(ranks, message):
    (text,) = set(ranks.run(error_of, FAULTS[message]))
    assert message in text
    assert ranks.run(error_of, lambda: parallel.ring_attention(x(), x(), x())) == [None] * ranks.size


REFUSALS = {
    "does not implement ALiBi": lambda: parallel.ring_attention(x(), x(), x(), alibi_slopes=x(4)),
    "does not implement chunked": lambda: parallel.Attention(small(chunk=4), layout="zigzag"),
    "does not implement dropout": lambda: parallel.Attention(small(dropout=0.1), layout="zigzag"),
    "a query head for each": lambda: parallel.ulysses_attention(*[x(1, 6, 1, 8)] * 3),
    "Did you mean 'zigzag'": lambda: parallel.ring_attention(x(), x(), x(), layout="zig-zag"),
    "Choose from: ag_rs, a2a": lambda: decode(comm="fi_a2a"),
    "use parallel.decode_attention": lambda: parallel.Attention(small(form="decode")),
    "may share only this rank": lambda: parallel.Attention(small(), dist.group.WORLD, dist.group.WORLD),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_a_scheme_cannot_do_is_refused_before_any_communication(ranks, message):
    # One rank calls alone, so any communication would hang.
    assert message in ranks.run(lambda call: error_of(call) if last() else None, REFUSALS[message])[-1]


def test_without_a_process_group():
    with pytest.raises(ar.AttentionError, match="Call init_process_group first"):
        parallel.ring_attention(x(), x(), x())


@pytest.mark.parametrize(
    ("how", "attend"),
    [
        ("dies before the call", parallel.ulysses_attention),
        ("dies in its kernel", parallel.ulysses_attention),
        ("dies in its kernel", parallel.ring_attention),
        ("never calls", parallel.ring_attention),
    ],
)
def test_a_lost_rank_ends_the_others_within_the_groups_timeout(how, attend, tmp_path):
    def run():
        fatal = like_sdpa(
            "fatal", 90, build=lambda setup: type("Fatal", (Dense,), {"run": lambda *_: os._exit(1)})(setup)
        )
        dist.barrier()
        if last() and how != "dies in its kernel":
            return os._exit(1) if how == "dies before the call" else None
        start = time.monotonic()
        with ar.use(registry=registry(fatal if last() else like_sdpa("fatal", 90))):
            text = error_of(lambda: [attend(x(), x(), x(), group=serve.impatient) for _ in range(2)])
        return text, time.monotonic() - start

    with closing(Ranks(3, tmp_path, seconds=10)) as doomed:
        for text, seconds in doomed.run(run)[:2]:
            assert "Communication with another rank failed" in text
            # Far below the default group's 60 s: it is the given group's timeout that counts.
            assert seconds < 40
