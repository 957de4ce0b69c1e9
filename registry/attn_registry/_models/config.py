"""One part's config, with its class's defaults, and with each value under its most usual key."""

import json
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from .._data.errors import AttentionError
from .._data.text import shown
from .._data.values import finite, whole

MOST_LAYERS = 10_000
_LARGEST = 2**31 - 1

#: The keys that hold each value, of which the first one present counts.
SPELLINGS = {
    "num_attention_heads": (
        *("num_attention_heads_per_layer", "num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads"),
        *("num_query_heads", "vt_num_attention_heads", "heads", "encoder_attention_heads", "decoder_attention_heads"),
    ),
    "num_key_value_heads": (
        *("num_key_value_heads_per_layer", "num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv"),
        *("kv_n_heads", "num_attention_groups", "num_query_groups"),
    ),
    "num_hidden_layers": (
        *("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth", "num_transformer_layers"),
        *("vt_num_hidden_layers", "layers", "encoder_layers", "decoder_layers"),
    ),
    # Qwen2-VL's vision tower has both embed_dim and hidden_size, and attends in the first.
    "hidden_size": ("embed_dim", "hidden_size", "n_embd", "n_embed", "d_model", "dim", "vt_hidden_size", "width"),
    "head_dim": ("head_dim", "attention_head_dim", "d_kv", "kv_channels", "hidden_size_per_head", "dim_head"),
    "sliding_window": ("interleaved_sliding_window", "sliding_window", "sliding_window_size", "attention_window_size"),
    "layer_types": ("layer_types", "layers_block_type", "attention_layers"),
    "index_topk": ("index_topk", "indexer_budget"),
    "rope_parameters": ("rope_parameters", "rope_scaling"),
}


@cache
def families() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("families.toml").read_text(encoding="utf-8"))


@cache
def class_defaults() -> dict[str, Any]:
    """Transformers saves only what differs from them in a nested config, and older configs lack newer keys."""
    found: dict[str, Any] = json.loads(Path(__file__).with_name("defaults.json").read_text(encoding="utf-8"))
    return found


def family_of(table: str, model_type: str) -> str | None:
    """The entry of a table in families.toml that lists this type."""
    return next((name for name, types in families()[table].items() if model_type in types.split()), None)


class Config:
    """Each getter raises `AttentionError` for a value of the wrong type."""

    def __init__(self, values: Mapping[str, Any], model_type: str | None = None) -> None:
        self.type = model_type or str(values.get("model_type"))
        self.given = values
        defaults = class_defaults().get(self.type, {}) | families()["defaults"].get(self.type, {})
        self.values = _respelt(defaults) | _respelt(values)

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        other = Config({}, self.type)
        other.given, other.values = self.given, self.values | _respelt(changes)
        return other

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def is_a(self, trait: str) -> bool:
        return self.type in families()["traits"][trait].split()

    def number(self, key: str, default: int | None = None, least: int = 1) -> int:
        return whole(f"The model config's {key}", default if self.get(key) is None else self._small(key), least)

    def real(self, key: str) -> float | None:
        return None if self.get(key) is None else finite(f"The model config's {key}", self._small(key))

    def _small(self, key: str) -> object:
        if isinstance(value := self.get(key), int) and abs(value) > _LARGEST:
            raise AttentionError(f"The model config's {key} is past the limit of {_LARGEST:,}.")
        return value

    def depth(self, key: str = "num_hidden_layers", default: int | None = None, least: int = 1) -> int:
        return within_limit(self.number(key, default, least))

    def head_size(self, widths: int = 1) -> int:
        """As stated, or else each head's share of this many hidden sizes."""
        if self.get("head_dim"):
            return self.number("head_dim")
        if self.get("hidden_size") is None:
            raise AttentionError("The model config names neither a head size nor a hidden size.")
        return widths * self.number("hidden_size") // self.number("num_attention_heads")

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self.get(key) or [], list | tuple):
            raise AttentionError(f"The model config's {key} must be a list, not {shown(value)}.")
        within_limit(len(value))
        return list(value)

    def mapping(self, key: str) -> Mapping[str, Any]:
        return as_mapping(key, self.get(key))


def as_mapping(key: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value := value or {}, Mapping):
        raise AttentionError(f"The model config's {key} must be an object, not {shown(value)}.")
    return value


def within_limit(count: int) -> int:
    if count > MOST_LAYERS:
        raise AttentionError(f"The model config has {count:,} layers, and the limit is {MOST_LAYERS:,}.")
    return count


def _respelt(given: Mapping[str, Any]) -> dict[str, Any]:
    # MPT and DBRX keep these apart.
    inner = given.get("attn_config")
    values = {**(inner if isinstance(inner, Mapping) else {}), **given}
    for usual, keys in SPELLINGS.items():
        if present := [values[key] for key in keys if key in values]:
            values[usual] = next((each for each in present if each is not None), None)
    return values
