"""What each layer of a stack is, from the many ways in which configs say it."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from .._data.errors import AttentionError
from .config import Config, as_mapping, families, within_limit

FULL, WINDOW, CHUNK, SPARSE, CROSS, STATE, NONE = "full", "window", "chunk", "sparse", "cross", "state", "none"
#: Attention and a recurrent state in one layer.
HYBRID, HYBRID_WINDOW = "hybrid", "hybrid_sliding"
#: The config does not say, and we do not know its class's rule.
UNLISTED = "unlisted"

_NAMES = {
    **dict.fromkeys(("full_attention", "attention", "global"), FULL),
    **dict.fromkeys(("sliding_attention", "local"), WINDOW),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"), SPARSE),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent"), STATE),
    **dict.fromkeys(("mlp", "moe"), NONE),
    "chunked_attention": CHUNK,
}
# Ours in families.toml, Nemotron-H's (M, *, E, -) and EXAONE's (L, G).
_LETTERS = {"F": FULL, "W": WINDOW, "M": STATE, "H": HYBRID, "h": HYBRID_WINDOW, "?": UNLISTED}
_LETTERS |= {"*": FULL, "E": NONE, "-": NONE, "L": WINDOW, "G": FULL}


def layer_kinds(config: Config) -> list[str]:
    """One of the names above for each layer, or the config's own word for a kind that we do not know."""
    if not config.get("layer_types") and (pattern := config.get("hybrid_override_pattern")):
        return _spelt(pattern, within_limit(len(str(pattern))))
    count = _depth(config)
    if listed := config.items("layer_types"):
        # A longer list also has the layers that draft tokens.
        kinds = [_NAMES.get(str(each), str(each)) for each in listed][: None if config.is_a("lists_depth") else count]
        if len(kinds) < count and not config.is_a("lists_depth"):
            raise AttentionError(f"The model config has {count} layers, but lists the kinds of {len(kinds)}.")
    else:
        key = next((key for key in _RULES if config.get(key) is not None), None)
        kinds = _RULES[key](config, count) if key else _by_window(config, count)
    if config.is_a("ends_full") and (not listed or config.is_a("global_heads")):
        kinds[-1] = FULL
    if config.get("index_topk") and (SPARSE not in kinds or config.is_a("always_sparse")):
        kinds = [SPARSE if each == FULL else each for each in kinds]
    if config.get("use_dsa") is False:
        kinds = [FULL if each == SPARSE else each for each in kinds]
    crossing = config.items("cross_attention_layers")
    return [CROSS if at in crossing else each for at, each in enumerate(kinds)]


def _depth(config: Config) -> int:
    if config.is_a("two_per_layer") and "num_hidden_layers" not in config.given:
        return within_limit(2 * config.depth("num_layers"))
    # Llama 3.2's vision tower is two stacks.
    return config.depth(default=len(config.items("layer_types")) or 1) + config.depth("num_global_layers", 0, 0)


def _spelt(letters: object, count: int) -> list[str]:
    return _repeated((_LETTERS.get(each, each) for each in str(letters)), count)


def _repeated(cycle: Iterable[str], count: int) -> list[str]:
    return list(itertools.islice(itertools.cycle(list(cycle) or [UNLISTED]), count))


def _every(key: str, other: str) -> Callable[[Config, int], list[str]]:
    """Every nth layer is full."""
    return lambda config, count: [other if (at + 1) % config.number(key) else FULL for at in range(count)]


def _among(indices: list[Any], count: int, first: int = 0) -> list[str]:
    return [FULL if at + first in indices else STATE for at in range(count)]


def _flagged(key: str, on: str, off: str) -> Callable[[Config, int], list[str]]:
    return lambda config, count: _repeated((on if each else off for each in config.items(key)), count)


def _by_period(config: Config, count: int) -> list[str]:
    period, offset = config.number("attn_layer_period"), config.number("attn_layer_offset", 0, 0)
    if config.type == "zamba":
        return [STATE, STATE, HYBRID, *(HYBRID if at % period == offset else STATE for at in range(count))][:count]
    return [FULL if at % period == offset else STATE for at in range(count)]


def _by_linear_config(config: Config, count: int) -> list[str]:
    full = config.changed(config.mapping("linear_attn_config")).items("full_attn_layers")
    # Kimi counts its layers from 1.
    return _among(full, count, first=config.type == "kimi_linear") if full else _by_window(config, count)


def _by_blocks(config: Config, count: int) -> list[str]:
    """Nemotron's searched models drop attention from some layers."""
    blocks = [attention_of(each) for each in config.items("block_configs")]
    gone = [each.get("no_op") or each.get("replace_with_linear") for each in blocks]
    kinds = (
        NONE if no else WINDOW if each.get("window_length") else FULL for each, no in zip(blocks, gone, strict=True)
    )
    return _repeated(kinds, count)


def attention_of(block: object) -> dict[str, Any]:
    return dict(as_mapping("block_configs", as_mapping("block_configs", block).get("attention")))


def _by_rotation(config: Config, count: int, rotated: str, plain: str) -> list[str]:
    """In no_rope_layers, 1 marks a layer that does rotate."""
    if config.items("no_rope_layers"):
        return _flagged("no_rope_layers", rotated, plain)(config, count)
    return [rotated if (at + 1) % config.number("no_rope_layer_interval", 4) else plain for at in range(count)]


def _by_window(config: Config, count: int) -> list[str]:
    if config.type == "llama4_text":
        return _by_rotation(config, count, CHUNK, FULL)
    if config.type == "smollm3":
        return _by_rotation(config, count, FULL, WINDOW)
    if config.is_a("starts_full"):
        return [WINDOW if at % config.number("global_attn_every_n_layers", 3) else FULL for at in range(count)]
    cycle = next((each for each, types in families()["cycles"].items() if config.type in types.split()), None)
    if isinstance(pattern := config.get("sliding_window_pattern"), str):
        return _spelt(pattern, count)
    every = ("sliding_window_pattern", "global_attn_every_n_layers", "global_attention_every_n_layers")
    if cycle != "?" and (key := next(filter(config.get, every), None)):
        return _every(key, WINDOW)(config, count)
    if cycle:
        return _spelt(cycle, count)
    if not config.get("sliding_window"):
        return [FULL] * count
    first = config.number("max_window_layers", 0, 0)
    if config.type == "qwen2_moe":
        return [WINDOW if at % 2 == 0 and at < first else FULL for at in range(count)]
    return [WINDOW if at >= first or config.is_a("windows_all") else FULL for at in range(count)]


# The keys that lay out a stack, where it has no list of kinds. The first one present counts.
_RULES: dict[str, Callable[[Config, int], list[str]]] = {
    "block_configs": _by_blocks,
    "block_types": lambda config, count: _repeated(
        (STATE if each == "recurrent" else WINDOW for each in config.items("block_types")), count
    ),
    "attn_layer_indices": lambda config, count: _among(config.items("attn_layer_indices"), count),
    "full_attn_idxs": lambda config, count: _among(config.items("full_attn_idxs"), count),
    "attn_layer_period": _by_period,
    "attn_type_list": _flagged("attn_type_list", FULL, STATE),
    "hybrid_layer_pattern": _flagged("hybrid_layer_pattern", WINDOW, FULL),
    "full_attention_interval": _every("full_attention_interval", STATE),
    "layer_group_size": _every("layer_group_size", STATE),
    "linear_attn_config": _by_linear_config,
}
