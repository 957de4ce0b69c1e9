"""Installs the registry in one Diffusers model.

Older models call torch's SDPA themselves, and newer ones reach it through Diffusers' dispatcher, whose backends
cannot be added to. So each attention module runs under a mode that takes over that one function, unless
`diffusers_stock` has a cheaper way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from .._data.errors import AttentionError
from .._data.spec import Spec
from .._data.text import listed
from ..toolkit import Call
from .component import Component
from .diffusers_stock import stock_forward
from .parts import ComponentFor, Installation, UnreachableError, names_used_by, place_of
from .structure import Structure
from .structured import attend_structured

_WAYS_TO_SDPA = {"scaled_dot_product_attention", "dispatch_attention_fn"}
_PARALLEL = "Diffusers' context parallelism is on, and that is each of its own backends' job"


ModelComponent = Component


def component_of(model: nn.Module) -> str | None:
    """The name that it would have in a pipeline."""
    kind = type(model).__name__.lower()
    words = {"controlnet": "controlnet", "autoencoder": "vae", "transformer": "transformer", "unet": "unet"}
    return next((name for word, name in words.items() if word in kind), None)


def prepare(model: nn.Module, component_for: ComponentFor) -> Installation:
    components: dict[nn.Module, Component] = {}
    processors: dict[int, Any] = {}
    others = set()
    for module in model.modules():
        processor: Any = getattr(module, "processor", None)
        if getattr(processor, "_parallel_config", None) is not None:
            raise AttentionError(f"enable cannot take {type(model).__name__}: {_PARALLEL}. Use attn_registry.parallel.")
        if _WAYS_TO_SDPA & names_used_by(module if processor is None else processor):
            components[module] = component_for(
                None, "cross" if getattr(module, "is_cross_attention", False) else "self"
            )
            processors |= {id(processor): processor} if hasattr(processor, "_attention_backend") else {}
        elif processor is not None:
            others.add(type(processor).__name__)
    causes = [f"{name} does not call torch's scaled_dot_product_attention" for name in sorted(others)]
    if not components:
        raise UnreachableError(listed(causes, "and") if causes else "it has no attention layer")
    for module, component in components.items():
        heads, width = getattr(module, "heads", None), getattr(getattr(module, "to_q", None), "out_features", None)
        if isinstance(heads, int) and isinstance(width, int) and (place := place_of(module, model)):
            component.bind(Spec(num_heads=heads, head_size=width // heads, dtype=place[1]), *place)
    return Installation(lambda: _switch(components, list(processors.values())), causes)


def _switch(components: dict[nn.Module, Component], processors: list[Any]) -> Callable[[], None]:
    # Whichever backend the process has chosen, these processors go to SDPA.
    changes: list[tuple[Any, str, Any]] = [(each, "_attention_backend", "native") for each in processors]
    changes += [
        (each, "forward", partial(_forward, each, component, _unrouted(each))) for each, component in components.items()
    ]
    before = [vars(owner).get(name, _switch) for owner, name, _ in changes]
    for owner, name, value in changes:
        vars(owner)[name] = value

    def restore() -> None:
        if any(name == "forward" and vars(owner).get(name) is not value for owner, name, value in changes):
            raise AttentionError("The model was enabled again later, or given hooks. Undo that first.")
        for (owner, name, _), old in zip(changes, before, strict=True):
            vars(owner).pop(name, None) if old is _switch else vars(owner).update({name: old})

    return restore


def _unrouted(module: nn.Module) -> Any:
    """The module's forward, as hooks of others have left it."""
    own: Any = vars(module).get("forward") or partial(type(module).forward, module)
    return own.args[2] if isinstance(own, partial) and own.func is _forward else own


def _forward(
    module: nn.Module, component: Component, own: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    processor = getattr(module, "processor", None)
    if getattr(processor, "_parallel_config", None) is not None:
        raise AttentionError(f"{_PARALLEL}. Disable the handle first.")
    mode, compiling = _Routed(component), torch.compiler.is_compiling()
    if not compiling and (stock := stock_forward(own, processor, options, mode.attend)):
        result = stock(*arguments, **options)
    else:
        with mode:
            result = own(*arguments, **options)
    if not compiling and not mode.called:
        raise AttentionError(
            f"{type(processor or module).__name__} did not call torch's scaled_dot_product_attention, so the enabled "
            "backend did not run. Disable the handle before changing a model's processors or their backend."
        )
    return result


class _Routed(TorchFunctionMode):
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
        given = mask
        return attend_structured(
            component, call, _padding(given, q.shape[1]), {"scale": scale}, lambda: given
        ).transpose(1, 2)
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
