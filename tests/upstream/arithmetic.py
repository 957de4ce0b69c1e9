"""What the stand-ins for device kernels compute with. It is our reading of upstream's kernels, and no more."""

import itertools

import torch

#: The blocks that CUDA allows on the Y and Z axes of a grid.
GRID = 65_535


def attend(q, k, v, scale, left=None, right=None, cap=None, bias=None, sinks=None, dropout=None):
    """One sequence, as (tokens, heads, size). Returns float32, with an LSE of (tokens, heads)."""
    q, k, v = (each.float().transpose(0, 1) for each in (q, k, v))
    k, v = (each.repeat_interleave(len(q) // len(each), 0) for each in (k, v))
    scores = q @ k.mT * scale
    scores = torch.tanh(scores / cap) * cap if cap else scores
    scores = scores if bias is None else scores + bias
    distance = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    hidden = (distance < -(2**40 if left is None else left)) | (distance > (2**40 if right is None else right))
    sink = torch.full((len(q),), -torch.inf) if sinks is None else sinks.flatten()
    scores = torch.cat([scores.masked_fill(hidden, -torch.inf), sink[:, None, None].expand(*q.shape[:2], 1)], 2)
    blind = scores.amax(2, keepdim=True) == -torch.inf
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(2).masked_fill(blind, 0)[..., :-1]
    weights = weights if dropout is None else weights * dropout
    return (weights @ v).transpose(0, 1), scores.logsumexp(2).masked_fill(blind[..., 0], -torch.inf).T


def bound(side):
    return None if side is None or side < 0 else side


def spans(offsets):
    assert offsets.dtype == torch.int32
    assert offsets.is_contiguous()
    return [slice(*pair) for pair in itertools.pairwise(offsets.tolist())]


def gathered(cache, pages, length):
    """A request's keys from a cache of (pages, page size, heads, size)."""
    assert pages.dtype == torch.int32
    return cache.float()[pages[: -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]


def assert_aligned(*tensors):
    """Kernels load 16 bytes at a time, and their hosts do not check."""
    for each in tensors:
        offsets = [each.data_ptr(), *(stride * each.element_size() for stride in each.stride()[:-1])]
        assert each.stride(-1) == 1
        assert not any(offset % 16 for offset in offsets), "a misaligned load"


def assert_launches(blocks):
    assert blocks <= GRID, "upstream's launch grid is too large"


def assert_addressed(bits, *tensors):
    for each in tensors:
        last = sum((size - 1) * stride for size, stride in zip(each.shape, each.stride(), strict=True))
        assert last < 2**bits, "upstream's offset overflows"


def as_if_contiguous(tensor):
    """What a kernel that ignores strides would read."""
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def flash_sequences(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, seqused_k=None, page_table=None, **_):
    """For FA3 and FA4: the index of each sequence's queries, and its K and V."""
    rows = range(len(q)) if cu_seqlens_q is None else spans(cu_seqlens_q)
    assert_launches(len(rows))
    for at, row in enumerate(rows):
        if page_table is not None:
            yield row, *(gathered(cache, page_table[at], int(seqused_k[at])) for cache in (k, v))
        elif cu_seqlens_k is None:
            yield row, k[at], v[at]
        else:
            # A whole tile of V is loaded, and what lies past the sequence gets a weight of 0.
            keys = spans(cu_seqlens_k)[at]
            beyond = v[keys.stop : keys.stop + (keys.start - keys.stop) % 128].detach()
            yield row, k[keys], v[keys] + (0 * beyond).sum(0)


def flash(arguments, sinks=None):
    """FA3's and FA4's forward pass in float32, with heads before tokens in the LSE."""
    q, right = arguments["q"], 0 if arguments["causal"] else bound(arguments["window_size_right"])
    out, lse = torch.full((*q.shape[:-1], arguments["v"].shape[-1]), torch.nan), torch.full(q.shape[:-1], torch.nan)
    for at, (row, k, v) in enumerate(flash_sequences(**arguments)):
        k, v = (
            each if (scales := arguments.get(name)) is None else each * scales[at, :, None]
            for each, name in ((k, "k_descale"), (v, "v_descale"))
        )
        query = q[row]
        if arguments.get("qv") is not None:
            query, k = torch.cat([query, arguments["qv"][row]], -1), torch.cat([k, v], -1)
        assert len(q[row]) <= (arguments["max_seqlen_q"] or len(q[row]))
        options = (arguments["softmax_scale"], bound(arguments["window_size_left"]), right, arguments["softcap"])
        out[row], lse[row] = attend(query, k, v, *options, sinks=sinks)
    return out, lse.mT


def flash_gradients(arguments, grad_out, grad_lse=None, sinks=None):
    given = [*(arguments[name] for name in "qkv"), *([] if sinks is None else [sinks])]
    # A custom op runs below autograd.
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd, torch.enable_grad():
        leaves = [each.detach().float().requires_grad_() for each in given]
        out, lse = flash(arguments | dict(zip("qkv", leaves, strict=False)), *leaves[3:])
        upstream = (grad_out.float(), torch.zeros_like(lse) if grad_lse is None else grad_lse)
        found = torch.autograd.grad((out, lse), leaves, upstream, materialize_grads=True)
    for gradient, side in zip(found, "qkk", strict=False):
        if (offsets := arguments.get(f"cu_seqlens_{side}")) is not None:
            gradient[: offsets[0]] = gradient[offsets[-1] :] = torch.nan
    return [gradient.to(each.dtype) for gradient, each in zip(found, given, strict=True)]
