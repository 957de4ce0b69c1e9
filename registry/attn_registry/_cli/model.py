"""Show a model's kinds of layer, what its cache costs, and how many tokens fit."""

import argparse
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._data.errors import AttentionError
from .._data.platform import Platform
from .._data.spec import Spec
from .._data.text import shown
from .._data.values import FP8_DTYPES, whole
from .._machine.resolve import load_platform
from .._models.capacity import Capacity, capacity
from .._models.model import Model
from .listing import PLATFORM_HELP
from .output import Outcome, print_table
from .workload import MODEL_HELP, find_model, has_bfloat16

_PREFIXES = "kmgt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--tp-size", type=int, default=1, metavar="N", help="the ranks that share the heads (default: 1)")
    add("--dtype", help="(default: the model's if that has 16 bits, or bfloat16; float16 on a card without it)")
    add("--kv-dtype", metavar="DTYPE", help=f"{', '.join(FP8_DTYPES)} (default: as --dtype)")
    add("--page-size", type=int, metavar="N", help="(default: the one that the platform's backends prefer)")
    add = parser.add_argument_group("what fits").add_argument
    add("--platform", help=f"{PLATFORM_HELP} (default: this machine)")
    add("--memory", metavar="SIZE", help="the budget on each rank, as in 40GiB or 40GB, or 90%% of the device")
    add("--weights", metavar="SIZE", help="the whole model's, which the ranks share out of that budget (default: 0)")
    add("--context", type=int, metavar="N", help="also count the requests of this many tokens that fit")


def run(arguments: argparse.Namespace) -> Outcome:
    if arguments.memory is None and (arguments.weights, arguments.context) != (None, None):
        raise AttentionError("--weights and --context need a budget. Add --memory, as in 90% or 40GiB.")
    platform = None if (arguments.platform, arguments.memory) == (None, None) else load_platform(arguments.platform)
    model = _on_one_rank(find_model(arguments.model, assume=False), arguments, platform)
    notes, fits = [*model.caveats, *model.side_caveats], None
    if platform and arguments.memory is None:
        notes.append("add --memory, as in 90% or 40GiB, to see how many tokens fit")
    elif platform and not model.unmodelled:
        context = None if arguments.context is None else whole("--context", arguments.context)
        fits = capacity(model, platform, _budget(arguments, platform), context)
        notes += fits.notes
    content = {
        "model_type": model.model_type,
        "layers": [row.to_dict() for row in _rows(model)],
        "kv_bytes_per_token": None if model.unmodelled else model.kv_bytes_per_token,
        "platform": platform and platform.name,
        "capacity": fits and {name: value for name, value in fits._asdict().items() if name != "notes"},
        "unmodelled": list(model.unmodelled),
        "notes": notes,
    }
    known = not model.unmodelled
    return Outcome(content, lambda: _show(model, platform, fits, notes), ok=known, unknown=not known)


def _on_one_rank(model: Model, arguments: argparse.Namespace, platform: Platform | None) -> Model:
    """As a server decodes with it, which is in 16 bits whatever the weights are stored in."""
    half = model.dtype == "float16" or (platform is not None and not has_bfloat16(platform))
    dtype, ranks = arguments.dtype or ("float16" if half else "bfloat16"), whole("--tp-size", arguments.tp_size)
    cache = {"page_size": arguments.page_size, "kv_dtype": arguments.kv_dtype}
    layers = (layer.sharded(ranks) if layer.served else layer for layer in model.layers)
    placed = (
        each.in_form("decode", dtype=dtype, **cache) if each.decodes else each.with_spec(dtype=dtype) for each in layers
    )
    return dataclasses.replace(model, layers=tuple(placed))


def _budget(arguments: argparse.Namespace, platform: Platform) -> int:
    memory = _size("--memory", arguments.memory, platform)
    if platform.memory_bytes is not None and memory > platform.memory_bytes:
        raise AttentionError(
            f"--memory is {_in_units(memory)}, but {platform.name} has {_in_units(platform.memory_bytes)}. "
            "Give the budget of one rank."
        )
    weights = 0 if arguments.weights is None else _size("--weights", arguments.weights, None) // arguments.tp_size
    if weights > memory:
        raise AttentionError(
            f"The weights take {_in_units(weights)} on each rank, which is over the budget of {_in_units(memory)}. "
            "Raise --tp-size or --memory."
        )
    return memory - weights


def _size(flag: str, text: str, platform: Platform | None) -> int:
    """With a platform, it may also be a share of its memory."""
    found = re.fullmatch(r"(\d{1,15}\.?\d{0,9}|\.\d{1,9}) ?(%|b|[kmgt](?:ib?|b)?|)", text.strip().lower())
    number, unit = (float(found[1]), found[2]) if found else (0, "")
    if unit[:1].isalpha():
        # A bare G is a GiB, as in free and docker.
        return int(number * (1000 if unit[1:] == "b" else 1024) ** (_PREFIXES.find(unit[0]) + 1))
    share = number / 100 if unit else number
    if platform is None or not 0 < share <= 1:
        shares = ", or a share such as 90% or 0.9" * (platform is not None)
        raise AttentionError(f"{flag} must be a size such as 40GiB or 40GB{shares}, not {shown(text)}.")
    if platform.memory_bytes is None:
        raise AttentionError(f"The memory of {platform.name} is not known. Give {flag} as a size, such as 40GiB.")
    return int(share * platform.memory_bytes)


def _in_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB" if power else f"{size} bytes"


class _Row(NamedTuple):
    component: str | None
    kind: str
    layers: int
    spec: Spec | None = None
    kv_bytes_per_token: int = 0
    shares_cache: bool = False
    top_k: int | None = None

    def to_dict(self) -> dict[str, Any]:
        values = self._asdict() | {"spec": self.spec and self.spec.to_dict()}
        return {"count" if name == "layers" else name: value for name, value in values.items()}

    def cells(self) -> tuple[str, ...]:
        size = "shared" if self.shares_cache else f"{self.kv_bytes_per_token:,}"
        text = str(self.spec or "recurrent, of a fixed size") + (f", {self.top_k:,} keys each" if self.top_k else "")
        return self.component or "", self.kind, str(self.layers), size, text


def _rows(model: Model) -> list[_Row]:
    rows = [
        _Row(each.component, each.kind, each.count, each.spec, each.kv_bytes_per_token, each.shares_cache, each.top_k)
        for each in model.layers
    ]
    if model.state_layers:
        served = [each for each in model.layers if each.served]
        rows.insert(len(served), _Row(served[0].component if served else None, "state", model.state_layers))
    return rows


def _show(model: Model, platform: Platform | None, fits: Capacity | None, notes: list[str]) -> None:
    if rows := _rows(model):
        first = 0 if any(row.component for row in rows) else 1
        headers = ("Component", "Kind", "Layers", "Bytes/token", "Spec")
        print_table((row.cells()[first:] for row in rows), headers[first:])
        print()
    print_table([*_totals(model, platform, fits), *(("Note", f"{each[0].upper()}{each[1:]}.") for each in notes)])


def _totals(model: Model, platform: Platform | None, fits: Capacity | None) -> Iterator[tuple[str, str]]:
    yield "Model", model.model_type or "of no stated type"
    for what in model.unmodelled:
        yield "Unknown", f"The model has {what}, which attn-registry does not model."
    if not model.unmodelled:
        size = model.kv_bytes_per_token
        yield "KV cache", f"{size:,} bytes for each token, on one rank" if size else "none"
    if platform and fits:
        yield "Platform", str(platform)
        pages = f", in pages of {fits.page_size}" if fits.page_size else ""
        yield "Fits", f"{fits.tokens:,} tokens in {_in_units(fits.memory_bytes)}{pages}"
        if fits.requests is not None:
            yield "", f"{fits.requests:,} request{'s' * (fits.requests != 1)} of {fits.context:,} tokens"
