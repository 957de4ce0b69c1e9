"""The adapter: describes a call's tensors to the compiled library."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attn_registry import AttentionError, Setup
from attn_registry.toolkit import Call, Kernel, RequestTable, Result, Shortcut

from . import library
from .library import ADDRESSES, LAYER, LAYOUT, NUMBERS
from .threads import PARALLEL_FOR

_DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(library.DTYPES)}
_NO_LAYOUT = bytes(LAYOUT.size)
_PYTHON = torch._C.DispatchKey.Python


class CpuSimd(Kernel):
    """Runs every form as one call of the library, which reads the lengths itself and so needs no plan."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec, instruction_set = self.spec, str(setup.variant).removeprefix("cpu_")
        if instruction_set not in library.cpu_features():
            raise AttentionError(
                f"This CPU does not run {instruction_set}. Ask for 'cpu_simd', which picks what it does."
            )
        pattern = spec.pattern
        # No sequence is this long, and a larger number would overflow.
        bounds = (-1 if each is None else min(each, 2**31) for each in (pattern.left, pattern.right, pattern.chunk))
        self._layer = LAYER.pack(
            library.INSTRUCTION_SETS.index(instruction_set),
            library.FORMS.index("paged" if spec.paged else spec.form),
            *(spec.num_heads, spec.num_kv_heads, spec.group_size, spec.head_size, spec.head_size_v),
            spec.latent,
            *bounds,
            *(spec.softmax_scale, spec.softcap or 0),
        )

    def run(self, call: Call) -> Result:
        q, rows = call.q, call.q.shape[:-1]
        out = q.new_empty((*rows, self.spec.head_size_v)) if call.out is None else call.out
        lse = q.new_empty(rows, dtype=torch.float32) if call.return_lse else None
        tensors = [q, call.k, call.v, out, lse, call.mask, _floats(call.sinks), _floats(call.alibi_slopes)]
        if call.batch is None or self.spec.form == "dense":
            tensors += [None] * 4
        else:
            indices = call.batch.device
            tensors += [indices.cu_seqlens_q, indices.cu_seqlens_k, indices.kv_lens, indices.page_table]
        tensors += [call.key_indices, _floats(call.k_scales), _floats(call.v_scales)]
        for table in _tables(call):
            tensors += table or (None, None)
        _require_plain(*tensors)
        _attend(self._describe(call) + ADDRESSES.pack(*[0 if each is None else each.data_ptr() for each in tensors]))
        return out, lse

    def shortcut(self, call: Call) -> Shortcut:
        described, shape = self._describe(call), (*call.q.shape[:-1], self.spec.head_size_v)
        unused = (0,) * 15

        def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out = q.new_empty(shape)
            _require_plain(q, k, v, out)
            _attend(described + ADDRESSES.pack(q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), *unused))
            return out

        return run

    def _describe(self, call: Call) -> bytes:
        """A Problem, up to its addresses."""
        mask = _NO_LAYOUT if call.mask is None else _mask_layout(call.mask)
        selected = _NO_LAYOUT if call.key_indices is None else _layout(call.key_indices)
        if call.batch is None or self.spec.form == "dense":
            table, sequences = _NO_LAYOUT, call.q.shape[0]
        else:
            indices = call.batch.device
            table, sequences = _layout(indices.page_table), call.batch.size
        rows = [0 if each is None else len(each.rows) for each in _tables(call)]
        numbers = NUMBERS.pack(sequences, *rows, call.k_scale, call.v_scale)
        layouts = _layout(call.q), _layout(call.k), _layout(call.v), mask, table, selected
        return b"".join((self._layer, *layouts, numbers))


def _tables(call: Call) -> tuple[RequestTable | None, RequestTable | None]:
    return (None, None) if call.batch is None else (call.batch.span_table, call.batch.tree_table)


def _attend(problem: bytes) -> None:
    if error := library.load().attn_attend(problem, PARALLEL_FOR, torch.get_num_threads()):
        raise AttentionError(error.decode())


def _layout(tensor: Tensor) -> bytes:
    missing = 4 - tensor.ndim
    return LAYOUT.pack(_DTYPE_CODES[tensor.dtype], *(1,) * missing, *tensor.shape, *(0,) * missing, *tensor.stride())


def _mask_layout(mask: Tensor) -> bytes:
    strides = [stride if size > 1 else 0 for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    return LAYOUT.pack(_DTYPE_CODES[mask.dtype], *mask.shape, *strides)


def _floats(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.float().contiguous()


def _require_plain(*tensors: Tensor | None) -> None:
    """Refuses what works by following torch's operators, which would see an empty output made and nothing else."""
    for tensor in tensors:
        # Such a subclass may have no memory behind its address.
        if type(tensor) is not Tensor and tensor is not None and torch._C._dispatch_keys(tensor).has(_PYTHON):
            raise AttentionError(
                f"cpu_simd reads memory directly, and cannot take a {type(tensor).__name__}. "
                "Pass plain tensors, or ask for the backend 'torch_sdpa'."
            )
    if (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY))
    ):
        raise AttentionError(
            "cpu_simd cannot run under torch.jit.trace, make_fx, torch.func or forward-mode gradients. "
            "Use torch.compile or torch.export, or ask for the backend 'torch_sdpa'."
        )
