"""Reads the layers of one Diffusers model: a transformer, a UNet or an autoencoder."""

from collections.abc import Mapping
from typing import Any

from .._data.errors import AttentionError
from .._data.spec import Spec
from .._data.text import shown
from .config import Config, families, family_of, within_limit
from .model import Layer, Model, counted

#: How the names of a pipeline's denoisers begin.
DENOISERS = ("transformer", "unet")


def is_pipeline(config: Mapping[str, Any]) -> bool:
    return str(config.get("_class_name")).endswith("Pipeline")


def pipeline_components(index: Mapping[str, Any]) -> list[str]:
    """Those that hold a network. In an index, each is a library and a class, and an absent one is two nulls."""
    others = ("tokenizer", "scheduler", "processor", "extractor", "guider")
    return [
        str(name)
        for name, entry in index.items()
        if isinstance(entry, Mapping) or (isinstance(entry, list | tuple) and [*map(type, entry)][:2] == [str, str])
        if not str(name).startswith("_") and not any(word in str(name) for word in others)
    ]


def is_diffusers(config: Mapping[str, Any]) -> bool:
    """A config that was never saved names no class."""
    unsaved = any(key in config for key in ("attention_head_dim", "block_out_channels", "_use_default_values"))
    return "_class_name" in config or (unsaved and "model_type" not in config)


def read_diffusers(values: Mapping[str, Any], component: str | None) -> Model:
    config = Config(values, str(values.get("_class_name")))
    family = family_of("diffusers", config.type)
    guess = f"the class {shown(config.type)} is not one that we know; its config was read by the usual keys"
    if "_class_name" not in values:
        guess = "the config has no _class_name; it was read by the usual keys"
    if family == "autoencoder":
        layers = _autoencoder(config)
    elif family == "unet" or (family is None and config.get("cross_attention_dim") and config.get("down_block_types")):
        layers = _unet(config)
    elif config.get("num_attention_heads") and not config.get("down_block_types"):
        layers = _transformer(config, family)
        guess += ", which do not show cross-attention or further blocks"
    else:
        return Model(unmodelled=(f"a {shown(config.type)} whose attention its config does not show",), diffusion=True)
    placed = [Layer(each.spec, each.count, component, each.role, served=False) for each in layers]
    return Model(counted(placed), caveats=() if family else (guess,), diffusion=True)


def _layer(heads: int, size: int, count: int, role: str = "self", kv_heads: int | None = None) -> Layer:
    return Layer(Spec(num_heads=heads, num_kv_heads=kv_heads, head_size=size, dtype="bfloat16"), count, role=role)


def _transformer(config: Config, family: str | None) -> list[Layer]:
    """A joint block attends to image and text at once. A cross block has a second attention, to the text."""
    heads = config.number("num_attention_heads")
    size = config.head_size()
    keys = families()["diffusers_blocks"].get(config.type, ["num_hidden_layers", "num_single_layers"])
    count = sum(
        len(config.items(key)) if isinstance(config.get(key), list | tuple) else config.depth(key, 0, 0) for key in keys
    )
    if not count:
        raise AttentionError("The model config names no number of layers.")
    kv_heads = config.number("num_key_value_heads", heads)
    roles = ("self", "cross") if family == "cross" else ("self",)
    return [_layer(heads, size, count, role, kv_heads) for role in roles]


def _per_block(config: Config, key: str, blocks: int) -> list[int]:
    values = config.items(key) if isinstance(config.get(key), list | tuple) else [config.get(key)] * blocks
    if len(values) != blocks:
        raise AttentionError(f"The model config has {blocks} blocks, but {len(values)} values for {key}.")
    return [config.changed({key: each}).number(key) for each in values]


def _unet(config: Config) -> list[Layer]:
    down, up, middle = config.items("down_block_types"), config.items("up_block_types"), config.get("mid_block_type")
    plain = {
        "DownBlock2D",
        "UpBlock2D",
        "CrossAttnDownBlock2D",
        "CrossAttnUpBlock2D",
        "UNetMidBlock2DCrossAttn",
        "None",
    }
    odd = ("only_cross_attention", "dual_cross_attention", "reverse_transformer_layers_per_block")
    if others := [*sorted(set(map(str, (*down, *up, middle))) - plain), *filter(config.get, odd)]:
        raise AttentionError(f"The UNet has {shown(others[0])}, which attn-registry does not model.")
    if not down or len(up) != len(down):
        raise AttentionError(f"The UNet has {len(down)} blocks down and {len(up)} up, and needs as many of each.")
    # A UNet's attention_head_dim has always been its number of heads.
    heads = _per_block(config, "num_attention_heads" if config.get("num_attention_heads") else "head_dim", len(down))
    widths, repeats, depths = (
        _per_block(config, key, len(down))
        for key in ("block_out_channels", "layers_per_block", "transformer_layers_per_block")
    )
    layers = []
    for at, (going_down, going_up) in enumerate(zip(down, reversed(up), strict=True)):
        blocks = repeats[at] * ("Attn" in going_down) + (repeats[at] + 1) * ("Attn" in going_up)
        count = within_limit(depths[at] * (blocks + bool(middle and at == len(down) - 1)))
        layers += [_layer(heads[at], widths[at] // heads[at], count, role) for role in ("self", "cross")]
    return layers


def _autoencoder(config: Config) -> list[Layer]:
    """The encoder and the decoder each attend once, in their middle, with one head as wide as the block."""
    if config.get("base_dim"):
        if config.items("attn_scales"):
            raise AttentionError("The autoencoder has attn_scales, which attn-registry does not model.")
        factor = _per_block(config, "dim_mult", len(config.items("dim_mult")) or 1)[-1]
        base = config.number("base_dim")
        return [_layer(1, factor * width, 1) for width in (base, config.number("decoder_base_dim", base))]
    width = _per_block(config, "block_out_channels", len(config.items("block_out_channels")) or 1)[-1]
    return [_layer(1, width, 2)] * (config.get("mid_block_add_attention") is not False)
