"""A torch function mode that takes over torch's SDPA and multi-head attention, and runs them through one component."""

import sys
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .component import Component
from .multihead import function_forward
from .padding import attend_dense
from .sdpa import Attend, sdpa, why_only_torch_can

_SDPA_OP = torch.ops.aten.scaled_dot_product_attention.default
_ROUTES = f"{__package__}.routes"
_RECOMPUTED = "it is checkpointed as a plain function, whose second run would miss the backend (checkpoint a module)"


class SdpaMode(TorchFunctionMode):
    def __init__(self, component: Component, layer: str) -> None:
        """`layer` names the module in `unreached`."""
        super().__init__()
        self.component, self.layer, self.called = component, layer, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is scaled_dot_product_attention or function is _SDPA_OP:
            return self._take(function, _sdpa, args, kwargs or {})
        if function is multi_head_attention_forward:
            return self._take(function, function_forward, args, kwargs or {})
        if function is Tensor.unflatten:
            # The compiler cannot follow this method under a mode, but can its function.
            return torch.unflatten(*args, **kwargs or {})
        return function(*args, **kwargs) if kwargs else function(*args)

    def _take(self, theirs: Any, ours: Any, args: Any, kwargs: Any) -> Any:
        cause = None
        if not torch.compiler.is_compiling():
            self.called, cause = True, _why_left_alone(sys._getframe(2))
        result = ours(self.component, *args, **kwargs) if cause is None else cause
        if not isinstance(result, str):
            return result
        self.component.miss(self.layer, result)
        return theirs(*args, **kwargs)


def attend_in_force() -> Attend | None:
    """For the drop-in: that of the routed method which is calling it, if there is one."""
    modes = [each for each in _get_current_function_mode_stack() if isinstance(each, SdpaMode)]
    if not modes:
        return None
    if not torch.compiler.is_compiling():
        modes[-1].called = True
        if (cause := _why_left_alone(sys._getframe(2))) is not None:
            modes[-1].component.miss(modes[-1].layer, cause)
            return None
    return partial(attend_dense, modes[-1].component)


def _sdpa(component: Component, /, query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Any:
    """The output, or why torch has to take the call."""
    cause = why_only_torch_can(query, key, value)
    return cause or sdpa(partial(attend_dense, component), query, key, value, *others, **options)


def _why_left_alone(frame: FrameType | None) -> str | None:
    """Judges by what lies between the routed method and this call. The cause is empty for a call of our own."""
    while frame is not None and (name := frame.f_globals.get("__name__", "")) != _ROUTES:
        if name.startswith("attn_registry."):
            return ""
        if name in ("torch.utils.checkpoint", "torch.autograd.function"):
            return _RECOMPUTED
        frame = frame.f_back
    return None
