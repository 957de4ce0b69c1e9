"""The layers that a command is about: one from a flag for each field of a spec, or a model's."""

import argparse
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._data.errors import AttentionError
from .._data.options import NEEDS, SPEC_OPTIONS
from .._data.platform import Platform
from .._data.spec import Spec
from .._data.text import listed, one_of
from .._data.values import DTYPES, FORMS, FP8_DTYPES, PAGED_FORMS, whole
from .._models.layers import ASSUMED, ASSUMED_SHAPE, Layer, Model, read_model
from .._models.source import ConfigUnavailableError, load_config
from .._models.workload import as_run

MODEL_HELP = "a folder, a config.json or a hub name; only the config is read"

# What a model's config decides.
_SHAPE = ["num_heads", "head_size", "num_kv_heads", "head_size_v"]
_SHAPE += (option.name for option in SPEC_OPTIONS if not option.training_only)


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("a model's layers").add_argument
    model("--model", metavar="PATH", help=MODEL_HELP)
    model("--tp-size", type=int, default=1, metavar="N", help="the ranks that share the heads (default: 1)")

    layer = parser.add_argument_group("or one layer").add_argument
    layer("--num-heads", type=int, metavar="N", help="query heads (default: 32)")
    layer("--head-size", type=int, metavar="N", help="(default: 128)")
    layer("--num-kv-heads", type=int, metavar="N", help="(default: as --num-heads)")
    layer("--head-size-v", type=int, metavar="N", help="(default: as --head-size)")

    both = parser.add_argument_group("for either").add_argument
    both("--dtype", help=f"{', '.join(DTYPES)} (default: the model's, or bfloat16; float16 on a card without it)")
    several: dict[str, Any] = {"type": names, "nargs": "+", "action": "extend", "default": []}
    both("--form", **several, help=f"{', '.join(FORMS)}; or several, as in prefill,decode (default: dense)")
    both("--page-size", type=int, metavar="N", help="(default: any that the backend takes)")
    both("--kv-dtype", metavar="DTYPE", help=f"{', '.join(FP8_DTYPES)} (default: as --dtype)")
    both("--needs", **several, metavar="NEED", help=", ".join(NEEDS))

    for option in SPEC_OPTIONS:
        parse, metavar, text = option.flag
        name, add = f"--{option.name.replace('_', '-')}", both if option.training_only else layer
        if parse is None:
            add(name, action=argparse.BooleanOptionalAction, help=text)
        else:
            add(name, type=_reporting(parse), metavar=metavar, help=text)


@dataclass(frozen=True)
class Workload:
    model: Model
    dtype_is_given: bool
    caveats: tuple[str, ...] = ()

    def layers_on(self, platform: Platform) -> list[Layer]:
        if self.dtype_is_given or has_bfloat16(platform):
            return list(self.model.layers)
        return [
            each.with_spec(dtype="float16") if each.spec.dtype == "bfloat16" else each for each in self.model.layers
        ]


def has_bfloat16(platform: Platform) -> bool:
    return (platform.sm or 80) >= 80


def read_workload(arguments: argparse.Namespace, assume: bool = True) -> Workload:
    """With `assume`, a usual shape stands in for a config that cannot be had."""
    shape = {name: value for name in _SHAPE if (value := getattr(arguments, name)) is not None}
    forms = [one_of("form", form, FORMS) for each in arguments.form for form in each or [""]] or ["dense"]
    forms, needs = list(dict.fromkeys(forms)), [need for each in arguments.needs for need in each]
    if arguments.model is None:
        shape = {"num_heads": 32, "head_size": 128, "dtype": arguments.dtype or "bfloat16"} | shape
        # One layer has one causal rule, and a paged form's default wins.
        model = Model((Layer(Spec(**shape, form=max(forms, key=PAGED_FORMS.__contains__)), 1),))
    elif shape:
        flags = listed((f"--{name.replace('_', '-')}" for name in shape), "and")
        raise AttentionError(f"The model's config decides {flags}. Leave that out, or --model.")
    else:
        model = find_model(arguments.model, assume)

    cache = {"page_size": arguments.page_size, "kv_dtype": arguments.kv_dtype}
    options = (cache, arguments.dtype, arguments.dropout or 0.0, needs, whole("--tp-size", arguments.tp_size))
    model = as_run(model, forms, *options)
    caveats = (*model.caveats, *model.side_caveats)
    if model.spans and forms != ["decode"] and not any("spans" in each.spec.needs for each in model.layers):
        caveats += ("this is for text alone. The tokens of an image see each other both ways: add --needs spans",)
    return Workload(model, arguments.dtype is not None, caveats)


def find_model(name: str, assume: bool) -> Model:
    try:
        return read_model(load_config(name))
    except ConfigUnavailableError as error:
        if not assume:
            raise AttentionError(f"The config of {name} cannot be had: {error}. Name its folder.") from None
        return Model(
            ASSUMED.layers, caveats=(f"the config of {name} cannot be had: {error}. Assumed: {ASSUMED_SHAPE}",)
        )


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def add_backend_options(add_argument: Callable[..., object]) -> None:
    add_argument("--backend-options", type=_json, metavar="JSON", help='as in \'{"NAME": {"OPTION": 1}}\'')


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not JSON ({error}). Quote it for the shell, as in '{{...}}'") from None


def _reporting(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would replace our message by a general one."""

    @functools.wraps(parse, assigned=["__name__"], updated=[])
    def parsed(text: str) -> Any:
        try:
            return parse(text)
        except AttentionError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed
