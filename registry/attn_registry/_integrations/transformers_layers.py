"""Looks a Transformers model over: which layers call the attention interface, and what their calls will mean."""

import inspect
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from .._data.text import listed
from .parts import UnreachableError, attends_by_itself, names_used_by

# Transformers gives meaning to parts of this name: it must not contain "flash", "sdpa" or "/".
IMPLEMENTATION = "attn_registry"
#: The attributes under which a layer holds its `Component` and its `LayerFacts`.
COMPONENT, FACTS = "_attn_registry_component", "_attn_registry_facts"

_CROSS = ("cross", "encoder_attn", "encdecattention")
_BUILDER = re.compile(r"create_(bidirectional|causal|sliding_window_causal|chunked_causal)\w*_mask")


class LayerFacts(NamedTuple):
    """What a layer's call does not say. The defaults are for a layer of a model that we have not seen whole."""

    #: Whether a call without a mask sees every key, whatever its `is_causal` says.
    unmasked_sees_all: bool = False
    cross: bool = False
    #: What to do with `cu_seq_lens_q`, which Transformers hands to every layer of every part.
    offsets: Literal["apply", "ignore", "refuse"] = "apply"
    #: Whether its mask already holds the selection that it also passes as `indices`.
    mask_holds_indices: bool = False


class Place(NamedTuple):
    """A module, and where it lies in its model."""

    path: str
    module: nn.Module
    #: The innermost model around it, which says whether it can be switched.
    owner: Any
    component: str | None
    #: The kinds of mask, such as "causal", that the modules from its owner down to it ask Transformers for.
    builds: frozenset[str]

    @property
    def role(self) -> str:
        crossing = getattr(self.module, "is_cross_attention", False) or any(
            word in self.path.lower() for word in _CROSS
        )
        return "cross" if crossing else "self"

    @property
    def reader(self) -> Any:
        """The module whose config names this layer's attention."""
        return self.module if hasattr(self.module, "config") else self.owner

    @property
    def config(self) -> Any:
        return self.reader.config

    @property
    def calls_us(self) -> bool:
        return self.module is not self.owner and "ALL_ATTENTION_FUNCTIONS" in names_used_by(self.module)


class Survey(NamedTuple):
    places: list[Place]
    #: The layers that can be routed.
    callers: list[Place]
    #: Why each class of inner model cannot be switched.
    causes: dict[type, str]

    def unreached(self) -> list[str]:
        """Names each such class, with its attention layers."""
        found = []
        for kind, cause in self.causes.items():
            own = (each for each in self.places if type(each.owner) is kind)
            layers = {type(each.module).__name__ for each in own if each.calls_us or attends_by_itself(each.module)}
            found.append(f"{kind.__name__}: {cause}" + f" ({listed(sorted(layers), 'and')})" * bool(layers))
        return sorted(found)

    def accounted_for(self) -> set[nn.Module]:
        """The modules that are routed, or that `unreached` speaks of."""
        return {each.module for each in self.places if each.calls_us or type(each.owner) in self.causes}


def why_unreachable(kind: Any) -> str | None:
    """For a class of model."""
    if not kind._can_set_attn_implementation():
        return "it does not use Transformers' attention interface, so it would never call us"
    # Such a model may edit its mask as if it were additive, and ours is boolean or absent.
    if not (kind._supports_sdpa or kind._supports_flash_attn):
        return "it is written for eager attention alone"
    return None


def places_in(model: Any) -> Iterator[Place]:
    names = {"llm_config": "text", "language_config": "text"}
    by_config = {
        id(getattr(model.config, key, None)): names.get(key, key.removesuffix("_config"))
        for key in model.config.sub_configs
    }
    parts = (
        {"encoder", "decoder"}
        if _has_encoder_and_decoder(model) or ("encoder" in model._modules and "decoder" in model._modules)
        else set()
    )

    def walk(path: str, module: nn.Module, outer: Place) -> Iterator[Place]:
        owner, builds = (
            (module, frozenset[str]()) if isinstance(module, PreTrainedModel) else (outer.owner, outer.builds)
        )
        builds |= _masks_among(names_used_by(module))
        name = path.rpartition(".")[2]
        own = by_config.get(id(vars(module).get("config", module))) or (name if name in parts else None)
        yield (place := Place(path, module, owner, outer.component or own, builds))
        for name, child in module.named_children():
            yield from walk(f"{path}.{name}".lstrip("."), child, place)

    return walk("", model, Place("", model, model, None, frozenset()))


def _has_encoder_and_decoder(model: Any) -> bool:
    return bool(getattr(model.config, "is_encoder_decoder", False))


@cache
def _masks_among(names: frozenset[str]) -> frozenset[str]:
    return frozenset(found[1] for each in names if (found := _BUILDER.fullmatch(each)))


def survey(model: Any) -> Survey:
    """Raises `UnreachableError` if no layer can be routed."""
    places = list(places_in(model))
    owners = dict.fromkeys(
        type(each.owner) for each in places if each.calls_us or not type(each.owner)._can_set_attn_implementation()
    )
    causes = {kind: cause for kind in owners if (cause := why_unreachable(kind))}
    for each in places:
        if each.calls_us and (cause := _why_it_never_runs(each)):
            causes.setdefault(type(each.owner), cause)
    callers = [each for each in places if each.calls_us and type(each.owner) not in causes]
    if not callers:
        raise UnreachableError(
            next(iter(causes.values()), "it has no layer that calls Transformers' attention interface")
        )
    return Survey(places, callers, causes)


def _why_it_never_runs(place: Place) -> str | None:
    kind: type = type(place.module)
    if "get_interface" not in names_used_by(place.module) and _looks_up_an_attribute(kind):
        return "its layers look for the attention function in the wrong place, and always fall back to eager"
    if "block_indices=" in names_used_by(place.module) and getattr(place.module, "indexer", None) is not None:
        return "its layers select blocks of keys, which they put in a mask only for eager attention and SDPA"
    return None


@cache
def _looks_up_an_attribute(kind: type) -> bool:
    """The interface is a mapping, so `getattr` never finds a name in it."""
    try:
        return re.search(r"getattr\(\s*ALL_ATTENTION_FUNCTIONS", inspect.getsource(kind)) is not None
    except (OSError, TypeError):
        return False


def facts_of(place: Place, model: Any) -> LayerFacts:
    """Call it before the model is switched."""
    names, implementation = names_used_by(place.module), place.config._attn_implementation
    if implementation == IMPLEMENTATION:
        earlier = getattr(place.module, FACTS, None)
        was_eager = earlier.unmasked_sees_all if earlier else not place.owner._supports_sdpa
    else:
        was_eager = implementation in ("eager", None)
    # Eager attention reads no flag. And a model that asks only for bidirectional masks means none to be causal.
    sees_all = was_eager or place.builds == {"bidirectional"}
    return LayerFacts(
        sees_all, place.role == "cross", _offsets(place, model), "build_attention_mask_from_topk" in names
    )


def _offsets(place: Place, model: Any) -> Literal["apply", "ignore", "refuse"]:
    """A caller's offsets describe the text. They say nothing of an image's patches, or of cross-attention's keys."""
    names = names_used_by(place.module)
    if "cu_seq_lens_q=" in names and "is_flash_attention_requested" not in names:
        return "apply"  # It passes its own.
    if place.role == "cross":
        return "refuse" if _has_encoder_and_decoder(model) else "ignore"
    is_text = place.component in (None, "text", "encoder", "decoder") or type(place.config) is type(_text_config(model))
    return "apply" if is_text else "ignore"


def _text_config(model: Any) -> Any:
    try:
        return model.config.get_text_config()
    except ValueError:
        # It has several.
        return model.config
