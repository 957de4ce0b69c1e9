"""Random problems that every rank draws alike, shards, and holds against the single-process reference."""

from functools import cache

import pytest
import torch
import torch.distributed as dist

import attn_registry as ar
from attn_registry import parallel, reference
from attn_registry.parallel import _ring
from problems import TOLERANCE, Draw, assert_matches


def draw_for(seed, ring):
    draw = Draw(seed, lengths=(0, 1, 2, 5, 16, 37, 90), sizes=(8, 12), chunks=not ring)
    # Parts are merged by their LSE, which is float32.
    draw.dtype = draw.pick(torch.float32, torch.float32, torch.bfloat16)
    draw.kv_heads = draw.pick(1, 2, 3, 4)
    draw.heads = draw.kv_heads * draw.pick(*(group for group in (1, 2, 3, 4, 5) if group * draw.kv_heads >= 4))
    draw.options["sinks"] = draw.maybe(torch.randn(draw.heads), 0.3)
    draw.options["alibi_slopes"] = None if ring else draw.maybe(torch.rand(draw.heads) / 8, 0.3)
    return draw


@cache
def grid():
    """Four ranks as two Ulysses groups on a ring of two."""
    groups = {members: dist.new_group(members) for members in ((0, 1), (2, 3), (0, 2), (1, 3))}
    return [group for members, group in groups.items() if dist.get_rank() in members]


def each_seed(check, seeds, *arguments):
    for seed in seeds:
        try:
            with pytest.MonkeyPatch.context() as patch:
                # So that the ring's backward pass goes round in parts at these lengths.
                patch.setattr(_ring, "_LEAST_TOKENS_ON_CPU", 3 if seed % 3 == 0 else 512)
                check(seed, *arguments)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return len(seeds)


def check_sequence(seed, scheme, layout, bound):
    draw = draw_for(seed, ring=scheme != "ulysses")
    leading, trailing = (draw.pick(0, 0, 1, 6) if bound else 0 for _ in range(2))
    q_len, batch = draw.pick(*draw.lengths), draw.pick(1, 2)
    kv_len = draw.pick(q_len, q_len, draw.pick(*draw.lengths))
    whole = [each.requires_grad_() for each in draw.qkv(*((batch, leading + n + trailing) for n in (q_len, kv_len)))]
    options, sinks = dict(draw.options), draw.options["sinks"]
    leaves = whole if sinks is None else [*whole, sinks.requires_grad_()]
    mask = None
    if bound and draw.chance(0.5):
        mask = torch.rand(batch, whole[1].shape[1]) < draw.pick(0.1, 0.7)
        mask = draw.pick(mask, torch.randn(mask.shape).masked_fill(~mask, -torch.inf))

    if bound:
        groups = {"ulysses": (dist.group.WORLD, None), "ring": (None, dist.group.WORLD)}.get(scheme) or grid()
        fields = {
            name: options.pop(name) for name in ("causal", "window", "chunk", "scale", "softcap") if name in options
        }
        sizes = {
            "num_heads": draw.heads,
            "num_kv_heads": draw.kv_heads,
            "head_size": draw.size,
            "head_size_v": draw.size_v,
        }
        needs = ["mask", "sinks", "lse", *(["alibi"] if scheme == "ulysses" else [])]
        attend = parallel.Attention(ar.Spec(**sizes, **fields, dtype="float32", needs=needs), *groups, layout)
        cut, options = attend.shard, options | {"leading": leading, "trailing": trailing}
        assert torch.equal(attend.unshard(attend.shard(whole[0])), whole[0])
    else:
        attend = parallel.ulysses_attention if scheme == "ulysses" else parallel.ring_attention
        options |= {} if scheme == "ulysses" else {"layout": layout}

        def cut(tensor):
            return parallel.shard(tensor, layout=layout)

    def own(tensor):
        end = tensor.shape[1] - trailing
        return torch.cat([tensor[:, :leading], cut(tensor[:, leading:end]), tensor[:, end:]], 1)

    options |= {} if mask is None else {"mask": own(mask)}
    result = attend(*map(own, whole), **options, return_lse=draw.return_lse)
    expected = reference.attention(*whole, **draw.options, mask=None if mask is None else mask[:, None, None])
    expected = [own(each) for each in expected]
    assert_matches(result, expected, draw.dtype)

    # Each rank has a loss of its own, and the gradients of their sum are compared.
    torch.manual_seed(seed + 1000 * dist.get_rank())
    results = result if draw.return_lse else [result]
    weights = [torch.randn(each.shape).to(draw.dtype).double() for each in results]

    def gradients(values):
        loss = sum((v.double().nan_to_num(neginf=0) * w).sum() for v, w in zip(values, weights, strict=False))
        found = torch.cat(
            [each.double().flatten() for each in torch.autograd.grad(loss, leaves, materialize_grads=True)]
        )
        dist.all_reduce(found)
        return found

    found, wanted, tolerance = gradients(results), gradients(expected), TOLERANCE[draw.dtype]
    torch.testing.assert_close(found, wanted, atol=tolerance * max([1, *wanted.abs().tolist()]), rtol=tolerance)


def check_decode(seed, comm):
    draw, rank, size = draw_for(seed, ring=False), dist.get_rank(), dist.get_world_size()
    draw.heads = draw.kv_heads * size * draw.pick(1, 2)
    draw.options.pop("chunk", None)
    for name in ("sinks", "alibi_slopes"):
        draw.options[name] = draw.maybe(torch.rand(draw.heads) / 4, 0.4)
    draw.options["window"] = draw.maybe((draw.pick(0, 1, 2, 3, 5, 11, 40), 0), 0.6)
    lengths, page_size = [draw.pick(*draw.lengths) for _ in range(draw.pick(1, 4))], draw.pick(1, 4, 16)
    q, k, v = draw.qkv((len(lengths),), (len(lengths), 96))
    if draw.chance(0.2):
        k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
        draw.options |= {"k_scale": 0.7, "v_scale": 1.3}
    expected = reference.paged_attention(q, k, v, [[row] for row in range(len(q))], lengths, **draw.options)

    own_lengths, caches = [len(range(rank, length, size)) for length in lengths], []
    for whole in (k, v):
        cache = torch.full((len(q), 48, *whole.shape[2:]), torch.nan).to(whole.dtype)
        for row, length in enumerate(lengths):
            cache[row, : own_lengths[row]] = whole[row, rank:length:size]
        caches.append(cache.view(-1, page_size, *whole.shape[2:]))
    table = torch.arange(len(caches[0])).view(len(q), -1)

    def own(tensor):
        return tensor.chunk(size, 0 if tensor.ndim == 1 else 1)[rank]

    options = {
        name: draw.pick(own(value), value) if torch.is_tensor(value) else value for name, value in draw.options.items()
    }
    result = parallel.decode_attention(
        own(q), *caches, table, own_lengths, comm=comm, **options, return_lse=draw.return_lse
    )
    assert_matches(result, [own(each) for each in expected], draw.dtype)
