"""FlashAttention-2's kernels, from the pointers and strides that its real host code hands them."""

import ctypes
from types import SimpleNamespace

import torch

from arithmetic import assert_addressed, assert_aligned, assert_launches, attend, bound

#: On ROCm they are Composable Kernel's.
offset_bits = 63


def install(sm):
    from flash_attn import flash_attn_interface as upstream

    global offset_bits
    offset_bits = 63 if sm else 31
    for name in ("forward", "varlen_forward", "backward", "varlen_backward"):
        operator = getattr(upstream, f"_flash_attn_{name}")
        operator.register_kernel("cpu")(operator._init_fn)


def view(address, dtype, shape, strides=(1,), offset=0):
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address + offset * dtype.itemsize)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


class Sequence:
    def __init__(self, fields, index):
        self.fields, self.index = fields, index
        self.p = p = SimpleNamespace(**fields)
        self.q_start, self.q_len = self._span(p.cu_seqlens_q, p.seqlen_q, True)
        self.k_start, self.k_len = self._span(p.cu_seqlens_k, p.seqlen_k, p.is_seqlens_k_cumulative)
        assert self.q_len <= p.seqlen_q, "the grid would miss rows"

    def _span(self, address, length, cumulative):
        if not address:
            return None, length
        first, *following = view(address, torch.int32, (1 + cumulative,), offset=self.index).tolist()
        return (first, following[0] - first) if cumulative else (None, first)

    def tensor(self, name):
        p, of_keys = self.p, name[-1] in "kv"
        start, length = (self.k_start, self.k_len) if of_keys else (self.q_start, self.q_len)
        batch, row, head = (self.fields[f"{name}_{axis}_stride"] for axis in ("batch", "row", "head"))

        def rows(offset, count):
            shape = (count, p.h_k if name in ("k", "v") else p.h, p.d)
            dtype = torch.bfloat16 if p.is_bf16 else torch.float16
            found = view(self.fields[f"{name}_ptr"], dtype, shape, (row, head, 1), offset)
            assert_aligned(*[found][: found.numel()])
            assert_addressed(offset_bits, found)
            return found

        if not (of_keys and p.block_table):
            return rows(self.index * batch if start is None else start * row, length)
        size = p.page_block_size
        pages = view(p.block_table, torch.int32, (-(-length // size),), offset=self.index * p.block_table_batch_stride)
        return torch.cat([rows(0, 0), *(rows(page * batch, size) for page in pages.tolist())])[:length]

    def lse(self):
        p = self.p
        if p.unpadded_lse and p.seqlenq_ngroups_swapped and p.block_table:
            strides, offset = (1, p.total_q), self.index * p.seqlen_q
        elif p.unpadded_lse and p.seqlenq_ngroups_swapped:
            strides, offset = (p.b, p.seqlen_q * p.b), self.index
        elif p.unpadded_lse:
            strides, offset = (1, p.total_q), self.q_start
        else:
            strides, offset = (1, p.seqlen_q), self.index * p.h * p.seqlen_q
        return view(p.softmax_lse_ptr, torch.float32, (self.q_len, p.h), strides, offset)

    def write_early_exits(self):
        """For 64 rows without keys, the paged kernel places the LSE as in a dense batch."""
        p = self.p
        for first in range(0, self.q_len, 64) if p.block_table and p.unpadded_lse else ():
            right = 0 if p.is_causal else bound(p.window_size_right)
            if not self.k_len or (right is not None and first + 64 + self.k_len - self.q_len + right <= 0):
                rows, offset = min(64, self.q_len - first), self.index * p.h * p.seqlen_q + first
                assert offset + (p.h - 1) * p.seqlen_q + rows <= p.h * p.total_q, "upstream writes past its LSE"
                self.lse()[first : first + 64] = torch.nan
                view(p.softmax_lse_ptr, torch.float32, (rows, p.h), (1, p.seqlen_q), offset).fill_(torch.inf)

    def attend(self, q, k, v):
        p, bias, dropout = self.p, None, None
        if p.alibi_slopes_ptr:
            keys, positions = torch.arange(self.k_len), torch.arange(self.k_len - self.q_len, self.k_len)[:, None]
            slopes = view(p.alibi_slopes_ptr, torch.float32, (p.h,))[:, None, None]
            bias = slopes * (keys if p.is_causal else -(positions - keys).abs())
        if p.p_dropout < 1:
            generator = torch.Generator().manual_seed(int(view(p.rng_state, torch.int64, (1,))) + self.index)
            dropout = (torch.rand(p.h, self.q_len, self.k_len, generator=generator) < p.p_dropout) / p.p_dropout
        scale, cap = (p.softcap * p.scale_softmax, p.scale_softmax) if p.softcap else (p.scale_softmax, None)
        left, right = (None, 0) if p.is_causal else (bound(p.window_size_left), bound(p.window_size_right))
        return attend(q, k, v, scale, left, right, cap, bias, dropout=dropout)


def forward(**fields):
    if fields["p_dropout"] < 1:
        view(fields["rng_state"], torch.int64, (1,)).fill_(fields["seed"])
    assert_launches(fields["b"])
    sequences = [Sequence(fields, index) for index in range(fields["b"])]
    for sequence in sequences:
        out, lse = sequence.attend(*map(sequence.tensor, "qkv"))
        sequence.tensor("o").copy_(out)
        sequence.lse().copy_(lse.masked_fill(lse == -torch.inf, torch.inf))
    for sequence in sequences:
        sequence.write_early_exits()


def backward(**fields):
    assert_launches(fields["b"])
    for name in ("dq", "dk", "dv") if fields["cu_seqlens_q"] else ():
        # The rows before the first sequence are left as they were allocated.
        first = Sequence(fields, 0)
        rows = first.q_start if name == "dq" else first.k_start
        view(fields[f"{name}_ptr"], torch.int16, (rows * fields[f"{name}_row_stride"],)).fill_(-1)
    for sequence in (Sequence(fields, index) for index in range(fields["b"])):
        autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
        with autograd, torch.enable_grad():
            # It writes dK and dV for each query head, and the host sums them.
            q, k, v = (sequence.tensor(name).float() for name in "qkv")
            leaves = [each.repeat_interleave(q.shape[1] // each.shape[1], 1).requires_grad_() for each in (q, k, v)]
            found = torch.autograd.grad(sequence.attend(*leaves)[0], leaves, sequence.tensor("do").float())
        for name, gradient in zip(("dq", "dk", "dv"), found, strict=True):
            sequence.tensor(name).copy_(gradient)
