"""Guesses at the inputs of any Transformers model, from its signature and its config."""

import inspect
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Inputs: TypeAlias = dict[str, Any]

LENGTH = 12
_LARGEST_IMAGE = 256


def random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def _tokens(*shape: int) -> Tensor:
    return torch.randint(4, 30, shape, generator=torch.Generator().manual_seed(len(shape) + shape[-1]))


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.long)


def parameters_of(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def field(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these fields that the config or one of its parts has."""
    parts = [getattr(config, key, None) for key in sorted(config.sub_configs, key=lambda key: "vision" not in key)]
    found = (getattr(each, name, None) for name in names for each in (config, *parts))
    value = next((each for each in found if each is not None), default)
    return value[0] if isinstance(value, list | tuple) else value


def images(model: Any) -> Iterator[Inputs]:
    """Two of them, whole or as patches."""
    config, takes = model.config, parameters_of(model)
    side = min(field(config, "image_size", default=64), _LARGEST_IMAGE)
    channels, patch = field(config, "num_channels", "in_channels", default=3), field(config, "patch_size", default=14)
    for grid in takes & {"grid_thw", "image_grid_thw"}:
        frames = field(config, "temporal_patch_size", "patch_temporal", default=1)
        name = "pixel_values" if "pixel_values" in takes else "hidden_states"
        more = {grid: torch.tensor([[1, 4, 4]] * 2)} | ({"merge_sizes": _ones(2)} if "merge_sizes" in takes else {})
        for shape in ((channels * frames * patch * patch,), (channels, patch, patch)):
            yield {name: random(32, *shape)} | more
    if "spatial_shapes" in takes:
        more = {"spatial_shapes": torch.tensor([[4, 4], [3, 4]]), "pixel_attention_mask": _ones(2, 16)}
        more["pixel_attention_mask"][1, 12:] = 0
        yield {"pixel_values": random(2, 16, channels * patch * patch)} | more
    for name in takes & {"pixel_position_ids", "image_position_ids"}:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
        yield {"pixel_values": random(2, 36, 3 * patch * patch), name: places}
    if "aspect_ratio_ids" in takes:
        more = {"aspect_ratio_ids": _ones(2, 1), "aspect_ratio_mask": _ones(2, 1, 4)}
        yield {"pixel_values": random(2, 1, 4, channels, side, side)} | more
    if "flattened_patches" in takes:
        width = field(config, "patch_embed_hidden_size", default=64)
        yield {"flattened_patches": torch.cat([_tokens(2, 16, 2), random(2, 16, width)], -1)}
    for name in takes & {"pixel_values", "pixel_values_videos"}:
        frames = field(config, "num_frames", "frames_per_clip", default=2)
        yield {name: random(2, channels, side, side)}
        yield {name: random(2, channels, side, side), "image_sizes": torch.tensor([[side, side]] * 2)}
        yield from ({name: random(2, count, channels, side, side)} for count in (1, frames))
        yield {name: random(2, 3, 128, 128)}


def _sequences(model: Any) -> Iterator[Inputs]:
    """Sounds, time series and embeddings."""
    config, takes = model.config, parameters_of(model)
    widths = [each.in_features for each in model.modules() if isinstance(each, nn.Linear)][:1]
    for name in sorted(takes & {"input_features", "input_values"}):
        bins = field(config, "num_mel_bins", "feature_size", "input_feat_per_channel", default=80)
        shapes = [(bins, 32), (64, bins), (4000,), (1, 4000), (field(config, "max_length", default=64), bins)]
        # A waveform is the likelier meaning of `input_values`.
        shapes = shapes[2:] + shapes[:2] if name == "input_values" else shapes
        for shape in (*shapes, *((64, width) for width in widths)):
            yield {name: random(2, *shape)}
            if "input_features_mask" in takes:
                yield {name: random(2, *shape), "input_features_mask": _ones(2, shape[shape[0] == bins])}
    if "past_values" in takes:
        length, series = field(config, "context_length", default=32), field(config, "num_input_channels", default=1)
        yield from ({"past_values": random(2, length, *each)} for each in ((), (series,)))
    for name in sorted(takes & {"inputs_embeds", "hidden_states", "inputs", "query_embeds"}):
        yield from ({name: random(2, LENGTH, width)} | _mask_from_outside(config) for width in widths)


def _mask_from_outside(config: Any) -> Inputs:
    """This part gets its mask from the model around it. Without one, eager attention and SDPA disagree."""
    causal = torch.full((2, 1, LENGTH, LENGTH), -torch.inf).triu(1)
    return {"attention_mask": causal} if config.model_type == "blt_global_transformer" else {}


def candidate_inputs(model: Any) -> Iterator[Inputs]:
    """Unpadded batches of two. The model's own attention says which guess is right."""
    takes = parameters_of(model)
    text = {name: _tokens(2, LENGTH) for name in sorted(takes & {"input_ids", "qformer_input_ids"})}
    target = {"decoder_input_ids": _tokens(2, 7)} if "decoder_input_ids" in takes else {}
    if text and "bbox" in takes:
        text["bbox"] = _tokens(2, LENGTH, 4).sort().values
    if text:
        yield text | target
    for media in (*images(model), *_sequences(model)):
        yield media | target
        if text:
            yield media | text | target
    if text and (books := field(model.config, "num_codebooks", "num_channels")):
        yield from ({"input_ids": _tokens(*each)} for each in ((2 * books, LENGTH), (2, LENGTH, books)))
        yield text | {"decoder_input_ids": _tokens(2 * books, 7)}


def with_images(model: Any, text: Inputs) -> Iterator[Inputs]:
    """The text with placeholders for an image in each row, as many as the model may make of one."""
    token = field(model.config, "image_token_id", "image_token_index")
    if token is None or text.keys() != {"input_ids"}:
        return
    # A codec's or a detector's large images would take most of the sweep's time.
    for media in (each for each in images(model) if next(iter(each.values())).numel() < 200_000):
        for count in (4, 16, 17, 1):
            ids = torch.cat([text["input_ids"][:, :2], torch.full((2, count), token), text["input_ids"][:, 2:]], 1)
            types = dict.fromkeys(parameters_of(model) & {"token_type_ids", "mm_token_type_ids"}, (ids == token).long())
            yield media | types | {"input_ids": ids}
