"""A torch function mode that takes over torch's SDPA, and runs it through one component."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from .._data.errors import AttentionError
from ..toolkit import Call
from .component import Component, refuse_jit_tracing
from .structure import Structure
from .structured import attend_structured


def foreign_modes() -> int:
    """How many modes have been entered since the last of ours."""
    stack = _get_current_function_mode_stack()
    return len(stack) - max([0, *[at + 1 for at, each in enumerate(stack) if isinstance(each, SdpaMode)]])


def run_beneath(count: int, mode: TorchFunctionMode, run: Callable[[], Any]) -> Any:
    """Runs with `mode` beneath that many of the modes in force."""
    above = [_pop_mode() for _ in range(count)][::-1]
    for each in (mode, *above):
        _push_mode(each)
    try:
        return run()
    finally:
        for _ in range(count + 1):
            _pop_mode()
        for each in above:
            _push_mode(each)


class SdpaMode(TorchFunctionMode):
    def __init__(self, component: Component) -> None:
        super().__init__()
        self.component, self.called = component, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.unflatten:
            # The compiler cannot follow this method under a mode, but can its function.
            return torch.unflatten(*args, **kwargs or {})
        if function is not scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        if torch.compiler.is_compiling():
            return _sdpa(self.component, *args, **kwargs or {})
        return self.attend(*args, **kwargs or {})

    def attend(self, *arguments: Any, **options: Any) -> Tensor:
        self.called = True
        refuse_jit_tracing()
        # A backend may call SDPA itself, and the module around this one may be routed too.
        with torch._C.DisableTorchFunction():
            return _sdpa(self.component, *arguments, **options)


def _sdpa(
    component: Component,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """With the meaning of torch's function, on (batch, heads, length, size)."""
    if query.ndim == key.ndim == 3:
        mask = attn_mask[:, None] if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
        return _sdpa(component, query[:, None], key[:, None], value[:, None], mask, dropout_p, is_causal, scale)[:, 0]
    if query.ndim != 4:
        raise AttentionError(f"The model attends over a tensor of {query.ndim} axes, and enable takes 3 or 4.")
    q, k, v, mask = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_mask
    if len(k) == 1 < len(q):
        k, v = k.expand(len(q), -1, -1, -1), v.expand(len(q), -1, -1, -1)
    if is_causal and q.shape[1] != k.shape[1]:
        # torch's causal rule is aligned top-left.
        mask, is_causal = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril(), False

    call = Call(q, k, v, dropout=dropout_p)
    padding = mask is not None and mask.dtype == torch.bool and mask.shape == (len(q), 1, 1, k.shape[1])
    if mask is not None and padding and not is_causal and not torch.compiler.is_compiling():
        return attend_structured(component, call, _padding(mask, q.shape[1]), {"scale": scale}).transpose(1, 2)
    call.mask = mask
    return component.attend(call, {"causal": is_causal, "scale": scale}).transpose(1, 2)


def _padding(mask: Tensor, q_len: int) -> Structure:
    """Every block is given a view of the same mask, so that carries what was worked out from it."""
    if mask.is_inference():
        return Structure(False, None, q_len, mask.shape[3], mask[:, 0, 0])
    known: dict[tuple[Any, ...], Structure] = vars(mask if mask._base is None else mask._base).setdefault(
        "_attn_registry_structures", {}
    )
    if (key := (q_len, mask.shape, mask.stride(), mask.storage_offset(), mask._version)) not in known:
        known.clear()
        known[key] = Structure(False, None, q_len, mask.shape[3], mask[:, 0, 0].clone())
    return known[key]
