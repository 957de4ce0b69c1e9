"""Looks over each model that is loaded with `attn_implementation="attn_registry"`, as `enable` would.

Transformers accepts that name for any model and has no hook for it, so two methods of its base class are wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from .parts import UnreachableError, own_attention
from .transformers_call import why_name_is_refused
from .transformers_hooks import ForwardCheck
from .transformers_layers import COMPONENT, FACTS, IMPLEMENTATION, facts_of, places_in, survey


@functools.cache
def watch_loading() -> None:
    for name in ("post_init", "set_attn_implementation"):
        setattr(PreTrainedModel, name, _then_look_over(getattr(PreTrainedModel, name)))


def _then_look_over(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(model: Any, *arguments: Any, **options: Any) -> Any:
        result = method(model, *arguments, **options)
        _look_over(model)
        return result

    return wrapped


class _CheckByName(ForwardCheck):
    """Told from the hooks of `enable` by its class."""


def _look_over(model: Any) -> None:
    """An outer model is finished after those inside it, and replaces what was found for them."""
    modules = list(model.modules())
    if any(COMPONENT in vars(each) for each in modules):
        return
    for module in modules:
        for key in [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _CheckByName)]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    configs = (vars(each).get("config") for each in modules)
    if all(getattr(each, "_attn_implementation", None) != IMPLEMENTATION for each in configs):
        return
    try:
        found = survey(model)
    except UnreachableError as cause:
        # If it asks for a mask, that is an error, which needs no warning before it.
        raises = why_name_is_refused(model.config) and any(each.builds for each in places_in(model))
        notice = f"attn_implementation='{IMPLEMENTATION}' does nothing for {type(model).__name__}: {cause}."
        _CheckByName([], notice="" if raises else notice).install(model, [])
        return
    callers = [each for each in found.callers if each.config._attn_implementation == IMPLEMENTATION]
    for each in callers:
        setattr(each.module, FACTS, facts_of(each, model))
    missed = [*found.unreached(), *own_attention(model, found.accounted_for())]
    notice = f"Some attention does not go through attn-registry. {'; '.join(missed)}." if missed else ""
    _CheckByName(callers, notice=notice).install(model, callers)
