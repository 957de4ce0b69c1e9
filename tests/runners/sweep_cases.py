"""The calls that the sweep makes of a model. Each returns the tensors to compare."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from accuracy import gradients, in_float64, loss_of
from sweep_inputs import LENGTH, Inputs, field, parameters_of, random, with_images

Case: TypeAlias = Callable[[Any], list[Tensor]]

# The error of fewer numbers than this is too much a matter of luck to compare.
_FEWEST_VALUES = 16


def outputs(model: Any, inputs: Inputs) -> list[Tensor]:
    torch.manual_seed(0)
    # Some models write to their inputs.
    result = model(**{name: each.clone() if isinstance(each, Tensor) else each for name, each in inputs.items()})
    found = [each for each in tree_leaves(result) if isinstance(each, Tensor) and each.is_floating_point()]
    if not found:
        raise ValueError("the model returns no floating-point tensor")
    return [each for each in found if each.numel() >= _FEWEST_VALUES] or found


def runs(case: Case, model: Any) -> list[Tensor] | None:
    """None if the model cannot make this call."""
    try:
        return case(model)
    except Exception:
        return None


def _gradients(model: Any, run: Case) -> list[Tensor]:
    with torch.enable_grad():
        return [gradients(loss_of(run(model)[0]), model)]


def _generated(model: Any, inputs: Inputs, **options: Any) -> list[Tensor]:
    given = {name: each for name, each in inputs.items() if name != "decoder_input_ids"}
    if "input_ids" in given:
        # Or a random token might be taken for padding.
        given.setdefault("attention_mask", torch.ones_like(given["input_ids"]))
    steps = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1, "use_cache": True}
    start = {"decoder_start_token_id": 1} if "decoder_input_ids" in inputs else {}
    torch.manual_seed(0)
    result = model.generate(**given, **steps, **start, **options, output_logits=True, return_dict_in_generate=True)
    return [torch.stack(result.logits)]


def _after_a_prefix(model: Any, inputs: Inputs) -> list[Tensor]:
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    cache = "cache" if "cache" in parameters_of(model) else "past_key_values"
    first = model(**inputs | {name: inputs[name][:, :-3]}, use_cache=True)
    return outputs(model, inputs | {name: inputs[name][:, -3:], "use_cache": True, cache: first[cache]})[:1]


def _packed(inputs: Inputs, offsets: bool = False) -> Inputs:
    """The first row as two documents, with or without the offsets that a packing collator adds."""
    length = inputs["input_ids"].shape[1]
    positions = torch.cat([torch.arange(length - 5), torch.arange(5)])[None]
    ends = torch.tensor([0, length - 5, length], dtype=torch.int32)
    more = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": length - 5, "max_length_k": length - 5}
    row = {name: each[: len(each) // 2] for name, each in inputs.items()}
    return row | {"position_ids": positions, "use_cache": False} | (more if offsets else {})


def _keeps_documents_apart(model: Any, inputs: Inputs) -> bool:
    """Eager attention ignores offsets, so it is a yardstick for them only where positions do the same work."""
    alone = _packed(inputs)
    apart = runs(partial(outputs, inputs=alone), model)
    other = alone["input_ids"].clone()
    other[:, :-5] += 1
    changed = runs(partial(outputs, inputs=alone | {"input_ids": other}), model)
    if apart is None or changed is None or apart[0].shape[:2] != (1, LENGTH):
        return False
    return torch.allclose(apart[0][:, -5:], changed[0][:, -5:], rtol=1e-4, atol=1e-4)


class _NothingForEmptyRows(TorchFunctionMode):
    """Eager attention gives a query that sees no key the mean of all values. This makes it 0."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_softmax = getattr(function, "__name__", "") == "softmax" and args and args[0].ndim > 2
        return result * (args[0].amax(-1, keepdim=True) > -1e30) if is_softmax else result


def _padded(model: Any, inputs: Inputs) -> Iterator[tuple[str, Inputs, Tensor]]:
    """For each side, the inputs, and the outputs that have a meaning: those that owe nothing to the padding."""
    name = next(
        (each for each in ("input_ids", "inputs_embeds", "input_features", "input_values") if each in inputs), ""
    )
    if not name or "attention_mask" in inputs or inputs[name].shape[1] < LENGTH:
        return
    at = torch.arange(length := inputs[name].shape[1])
    sides = {"right": at < torch.tensor([[length - 2], [length * 7 // 12]])}
    sides |= {"left": at >= torch.tensor([[0], [5]])} if length == LENGTH else {}
    for side, keep in sides.items():
        keep = keep.repeat_interleave(len(inputs[name]) // 2, 0)
        given, other = inputs | {"attention_mask": keep.long()}, inputs[name].clone()
        other[~keep] += 1
        usual = runs(partial(in_float64, partial(outputs, inputs=given)), model)
        with _NothingForEmptyRows():
            changed = runs(partial(in_float64, partial(outputs, inputs=given | {name: other})), model)
        if usual is not None and changed is not None:
            # Other padding reaches other experts, and a CPU may round a product by its number of rows.
            meant = torch.isclose(usual[0], changed[0], rtol=1e-11, atol=1e-11)
            meant = meant.all(-1, keepdim=True).expand_as(meant)
            if meant.shape[:2] == keep.shape:
                meant = meant & keep.view(*keep.shape, *[1] * (meant.ndim - 2))
            if meant.any():
                yield side, given, meant


def _meant(model: Any, inputs: Inputs, meant: Tensor) -> list[Tensor]:
    return [outputs(model, inputs)[0][meant]]


def cases(model: Any, inputs: Inputs) -> dict[str, Case]:
    """All that may apply. Those that the model cannot run with eager attention are left out later."""
    takes, batch = parameters_of(model), inputs
    found: dict[str, Case] = {"unpadded": partial(outputs, inputs=inputs)}
    found["gradients"] = partial(_gradients, run=found["unpadded"])
    for side, given, meant in _padded(model, inputs):
        found[f"padded {side}"] = partial(_meant, inputs=given, meant=meant)
        # Generation can be compared if the padded row's last output has a meaning.
        batch = given if side == "left" and meant[-1, -1].all() else batch
    if "padded right" in found:
        found["padded gradients"] = partial(_gradients, run=found["padded right"])
    if "logits_to_keep" in takes:
        found["logits_to_keep"] = partial(outputs, inputs=inputs | {"logits_to_keep": 3})
    if takes & {"cache", "past_key_values"}:
        found["cached"] = partial(_after_a_prefix, inputs=inputs)
    if model.can_generate():
        found["generate"] = partial(_generated, inputs=batch)
        found["static cache"] = partial(_generated, inputs=inputs, cache_implementation="static")
        if batch is not inputs:
            found["padded static cache"] = partial(_generated, inputs=batch, cache_implementation="static")
    for name in takes & {"encoder_hidden_states", "cross_attention_states"}:
        memory = random(2, 15, field(getattr(model.config, "text_config", model.config), "hidden_size", default=64))
        found["cross"] = partial(outputs, inputs=inputs | {name: memory})
    pictured = next((each for each in with_images(model, inputs) if runs(partial(outputs, inputs=each), model)), None)
    if pictured is not None:
        found["image"] = partial(outputs, inputs=pictured)
    if "position_ids" in takes and "input_ids" in inputs:
        found["packed"] = partial(outputs, inputs=_packed(inputs))
        if "decoder_input_ids" not in inputs and _keeps_documents_apart(model, inputs):
            found["packed with offsets"] = partial(outputs, inputs=_packed(pictured or inputs, offsets=True))
    return found
