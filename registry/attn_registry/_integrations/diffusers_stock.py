"""Runs Diffusers' commonest processors with another SDPA, and without a mode.

A mode taxes every torch call, which shows on a UNet with its many small attention modules. These processors reach
SDPA only through their global `F`, so their own code can run with that one name rebound.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

_HOME = "diffusers.models.attention_processor"
_PROCESSORS = {"AttnProcessor2_0.__call__", "JointAttnProcessor2_0.__call__"}
# `Attention.forward` hands these to the processor as they are, and sifts any others.
_PASSED_ON = {"hidden_states", "encoder_hidden_states", "attention_mask"}


class _Functional:
    def __init__(self, sdpa: Callable[..., Any]) -> None:
        self.scaled_dot_product_attention = sdpa

    def __getattr__(self, name: str) -> Any:
        return getattr(nn.functional, name)


def stock_forward(
    forward: Callable[..., Any], processor: Any, options: dict[str, Any], sdpa: Callable[..., Any]
) -> Callable[..., Any] | None:
    """What stands in for this call of a module's `forward`. None if a hook, subclass or patch may do more."""
    body: Any = type(processor).__call__
    if not (isinstance(forward, partial) and _stock_name(forward.func) == "Attention.forward"):
        return None
    if _stock_name(body) not in _PROCESSORS or not options.keys() <= _PASSED_ON:
        return None
    names = body.__globals__ | {"F": _Functional(sdpa)}
    rebound = FunctionType(body.__code__, names, None, body.__defaults__, body.__closure__)
    rebound.__kwdefaults__ = body.__kwdefaults__
    return partial(rebound, processor, *forward.args)


def _stock_name(function: object) -> str | None:
    """By its code, since a wrapper may have copied its name."""
    if isinstance(function, FunctionType) and function.__globals__.get("__name__") == _HOME:
        return function.__code__.co_qualname
    return None
