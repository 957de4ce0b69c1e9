"""Transformers' continuous batching, on the paged forms and on Transformers' own cache.

For each layer, that cache stores the new tokens and then gathers all keys. Here it only stores them, and the backend
reads them where they lie. A sliding layer's ring, and keys that a model changes after the cache, are still gathered,
and run as varlen.
"""

import copy
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from transformers.generation.continuous_batching import PagedAttentionCache

from .._batch.sequences import HostSequences, read_on_host
from .._data.errors import AttentionError
from .._run.planning.plan import Plan
from ..toolkit import Call
from .component import Component
from .routes import UNSET, set_or_remove
from .transformers_layers import IMPLEMENTATION

_INIT = "init_continuous_batching"

_managers: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()
#: For each cache, the layers that have been seen to attend to just what it gave them.
_in_place: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def install_batching(model: Any) -> Callable[[], None]:
    """Returns the function that undoes it."""
    # Earlier releases of Transformers have another cache, and go on refusing our name.
    if not hasattr(model, _INIT) or not hasattr(PagedAttentionCache, "_create_allocator"):
        return lambda: None
    # A manager is built either with masks or without them.
    if (kept := vars(model).get("_cached_continuous_batching_manager")) and kept not in _managers.get(model, ()):
        model.destroy_cached_continuous_batching_manager()
    outer = vars(model).get(_INIT, UNSET)
    vars(model)[_INIT] = partial(_init_manager, model)
    hook = model.register_forward_pre_hook(_start_step, with_kwargs=True)

    def restore() -> None:
        if outer is UNSET:
            model.destroy_cached_continuous_batching_manager()
            for manager in _managers.pop(model, ()):
                manager.start = _refuse_to_start
        hook.remove()
        set_or_remove(vars(model), _INIT, outer)

    return restore


def refuse_while_batching(model: Any) -> None:
    if any(each.is_running() for each in _managers.get(model, ())):
        raise AttentionError("The model's continuous batching is running on our backends. Stop its manager first.")


def _refuse_to_start() -> None:
    raise AttentionError("This manager was made while the model was enabled. Make another for the disabled model.")


def _init_manager(
    model: Any, /, generation_config: Any = None, continuous_batching_config: Any = None, *others: Any, **options: Any
) -> Any:
    init, config = partial(getattr(type(model), _INIT), model, generation_config), model.config
    if config._attn_implementation_internal != IMPLEMENTATION:
        return init(continuous_batching_config, *others, **options)
    stored = getattr(generation_config or model.generation_config, "continuous_batching_config", None)
    settings = copy.copy(continuous_batching_config or stored or transformers.ContinuousBatchingConfig())
    settings.auto_switch_to_flash = False
    # The manager accepts only Transformers' own names. It asks later whether to build masks, and then builds none.
    config._attn_implementation_internal = "sdpa"
    try:
        manager = init(settings, *others, **options)
    finally:
        config._attn_implementation_internal = IMPLEMENTATION
    if any(manager.continuous_batching_config.cuda_graph_booleans):
        raise AttentionError(
            "An enabled model plans each step of continuous batching on the host, which no CUDA graph can replay. "
            "Pass use_cuda_graph=False in the ContinuousBatchingConfig."
        )
    _managers.setdefault(model, weakref.WeakSet()).add(manager)
    return manager


def _start_step(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if type(options.get("cache")) is not PagedAttentionCache or options.get("block_table") is not None:
        return None
    return _with_step(model, arguments, options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_step(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if model.config.get_text_config()._attn_implementation_internal == IMPLEMENTATION:
        return arguments, options | {"cache": Step(options)}
    if model in _managers and options.get("attention_mask") is None and model.config._attn_implementation == "sdpa":
        raise AttentionError("The model's attention was switched during continuous batching. Make another manager.")
    return None


class Step(PagedAttentionCache):  # type: ignore[misc]
    """Stands in for the cache during one forward pass, and holds the plans that its layers share."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.__dict__.update(vars(options["cache"]))
        self._in_place = _in_place.setdefault(options["cache"], set())
        # A compiled step is padded with empty requests.
        ends = options["cu_seq_lens_q"].tolist()
        count = ends.index(ends[-1]) + 1
        self._q_offsets = ends[:count]
        self._k_offsets = {kind: each[:count].tolist() for kind, each in options["cu_seq_lens_k"].items()}
        self._reads, self._writes = options["read_index"], options["write_index"]
        self._no_reads = [each[:0] for each in self._reads]
        self._plans: dict[Any, Plan] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        if layer_idx in self._in_place:
            kwargs["read_index"] = self._no_reads
        found = super().update(key_states, value_states, layer_idx, kwargs)
        kwargs["attn_registry_paged"] = partial(self._attend, layer_idx, found)
        return found

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _attend(
        self,
        layer: int,
        given: tuple[Tensor, Tensor],
        passed: tuple[Tensor, Tensor],
        component: Component,
        call: Call,
        scoring: Mapping[str, Any],
    ) -> Tensor:
        """`given` is what the cache gave the layer, and `passed` what the layer passed on."""
        allocator, rows, used = self.layer_to_allocator[layer], call.q.shape[1], self._q_offsets[-1]
        call.q, gathered = call.q[0, :used], (call.k, call.v)
        paged = allocator.supports_block_table and given[0] is passed[0] and given[1] is passed[1]
        if paged:
            call.k, call.v = allocator.get_cache_for_block_table(layer)
            options = {**scoring, "causal": True, "form": "decode" if used == len(self._q_offsets) - 1 else "prefill"}
            if layer not in self._in_place and (paged := _can_page(component, call, options)):
                self._in_place.add(layer)
        elif layer in self._in_place:
            raise AttentionError(
                f"Layer {layer} changes its keys after the cache in some steps only. Disable the handle."
            )
        if not paged:
            call.k, call.v = (each[0, : self._k_offsets[allocator.layer_type][-1]] for each in gathered)
            size = getattr(allocator, "sliding_window", None)
            options = {**scoring, "causal": True, "form": "varlen", "window": size and (size - 1, 0)}
        out = component.attend(call, options, self._plan(component, allocator, call, options))
        return (out if used == rows else pad(out, (0, 0, 0, 0, 0, rows - used)))[None]

    def _plan(self, component: Component, allocator: Any, call: Call, options: Mapping[str, Any]) -> Plan:
        layer = component.layer_for(call, options)
        if (key := (layer, allocator.index)) not in self._plans:
            offsets = self._k_offsets[allocator.layer_type]
            indices = self._pages(allocator, offsets) if layer.spec.paged else {"cu_seqlens_k": offsets}
            sequences: HostSequences = read_on_host(layer.spec, cu_seqlens_q=self._q_offsets, **indices)
            self._plans[key] = component.plan(call, options, sequences)
        return self._plans[key]

    def _pages(self, allocator: Any, offsets: list[int]) -> dict[str, Any]:
        """Transformers lists the slot of every key, or only those to write if all keys are new."""
        reads, size = self._reads[allocator.index], allocator.tokens_per_page
        slots = (reads if len(reads) else self._writes[allocator.index]).cpu().numpy()
        return {
            "page_table": [(slots[start:end:size] // size).tolist() for start, end in pairwise(offsets)],
            "kv_lens": [end - start for start, end in pairwise(offsets)],
        }


def _can_page(component: Component, call: Call, options: Mapping[str, Any]) -> bool:
    """A request may name a backend that has varlen, but not these pages."""
    return all(component.can(call, {**options, "form": form}) for form in ("prefill", "decode"))
