"""Show which backend a layer would get, and why each other one is passed over."""

import argparse
import dataclasses
from collections.abc import Sequence

from .._data.platform import Platform
from .._data.selection import NO_BACKEND, NoBackendError, Selection, Verdict
from .._data.spec import DTYPES, FORMS, FP8_DTYPES, NEEDS, Spec, Window
from .._data.text import fold
from .._machine.named import NAMED_PLATFORMS
from .._machine.resolve import resolve_platforms
from .._select.select import select
from .listing import PLATFORM_HELP
from .output import Outcome, platform_rows, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", help=f"{PLATFORM_HELP}; several with commas, or all (default: this machine)")

    layer = parser.add_argument_group("the layer").add_argument
    layer("--num-heads", type=int, default=32, metavar="N", help="query heads (default: 32)")
    layer("--head-size", type=int, default=128, metavar="N", help="(default: 128)")
    layer("--dtype", default="bfloat16", help=f"{', '.join(DTYPES)} (default: bfloat16)")
    layer("--form", default="dense", help=f"{', '.join(FORMS)} (default: dense)")
    layer("--num-kv-heads", type=int, metavar="N", help="(default: as --num-heads)")
    layer("--head-size-v", type=int, metavar="N", help="(default: as --head-size)")
    layer("--causal", action=argparse.BooleanOptionalAction, help="(default: causal on the paged forms only)")
    layer("--scale", type=float, metavar="X", help="(default: 1 / sqrt(head size))")
    layer("--window", type=_window, metavar="LEFT,RIGHT", help="keys seen on each side; none is unbounded")
    layer("--softcap", type=float, metavar="X")
    layer("--dropout", type=float, default=0.0, metavar="P")
    layer("--page-size", type=int, metavar="N", help="(default: any that the backend takes)")
    layer("--kv-dtype", metavar="DTYPE", help=f"{', '.join(FP8_DTYPES)} (default: as --dtype)")
    layer("--needs", type=_names, nargs="+", action="extend", default=[], metavar="NEED", help=", ".join(NEEDS))

    request = parser.add_argument_group("the request").add_argument
    request("--backend", metavar="REQUEST", help="a name, or a chain such as NAME/NAME/auto")
    request("--component", metavar="NAME", help="the part of the model that the layer is in")
    request("--role", default="self", help="self or cross (default: self)")
    request("--allowed", type=_names, metavar="NAMES", help="the only backends that the model can use")
    request("--default", metavar="REQUEST", help="the model's suggestion")


def run(arguments: argparse.Namespace) -> Outcome:
    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Spec)}
    values["needs"] = [need for needs in arguments.needs for need in needs]
    spec = Spec(**values)
    verdicts = [_verdict(spec, platform, arguments) for platform in _platforms(arguments.platform)]
    return Outcome(
        [verdict.to_dict() for verdict in verdicts],
        lambda: _print_one(verdicts[0]) if len(verdicts) == 1 else _print_several(verdicts),
        ok=all(isinstance(verdict, Selection) for verdict in verdicts),
    )


def _platforms(text: str | None) -> tuple[Platform, ...]:
    if text is None:
        return resolve_platforms(None)
    names = _names(text) or [text]
    return resolve_platforms([each for name in names for each in (NAMED_PLATFORMS if fold(name) == "all" else [name])])


def _verdict(spec: Spec, platform: Platform, arguments: argparse.Namespace) -> Verdict:
    request = {name: getattr(arguments, name) for name in ("backend", "component", "role", "allowed", "default")}
    try:
        return select(spec, platform=platform, **request)
    except NoBackendError as error:
        return error.verdict


def _print_one(verdict: Verdict) -> None:
    print_table(
        [
            *platform_rows(verdict.platforms),
            *_layer_rows(verdict),
            ("Backend", _chosen(verdict) or NO_BACKEND),
            ("Reason", verdict.reason),
            ("Source", verdict.source),
            *(("Note", note.message) for note in verdict.notes),
        ]
    )
    if verdict.rejected:
        print()
        rows = [
            ("" if index else name, str(rejection))
            for name, rejections in verdict.rejected.items()
            for index, rejection in enumerate(rejections)
        ]
        print_table(rows, ("Passed over", "Why"))


def _print_several(verdicts: Sequence[Verdict]) -> None:
    print_table(_layer_rows(verdicts[0]))
    print()
    rows = []
    for verdict in verdicts:
        details = [note.message for note in verdict.notes if note.code != "assumed"]
        if not isinstance(verdict, Selection):
            details = [f"{name}: {each}" for name, rejections in verdict.rejected.items() for each in rejections]
        rows.append((verdict.platform.name, _chosen(verdict) or "none", "\n".join([verdict.reason, *details])))
    print_table(rows, ("Platform", "Backend", "Reason"))
    print()
    if any(verdict.platform.source == "named" for verdict in verdicts):
        print("On a named platform, each backend's packages count as installed.")
    print("For every rejection, name one platform or add --json.")


def _layer_rows(verdict: Verdict) -> list[tuple[str, str]]:
    rows = [("Layer", f"{verdict.spec}{', cross-attention' if verdict.role == 'cross' else ''}")]
    return [*rows, ("Component", verdict.component)] if verdict.component else rows


def _chosen(verdict: Verdict) -> str | None:
    if not isinstance(verdict, Selection):
        return None
    return f"{verdict.backend} ({verdict.variant})" if verdict.variant else verdict.backend


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _window(text: str) -> Window:
    try:
        left, right = (
            None if fold(side) in ("", "none", "null") else int(side) for side in text.strip("()[] ").split(",")
        )
    except ValueError:
        size = int(text) if text.isdecimal() and int(text) else 256
        raise argparse.ArgumentTypeError(
            f"must be a pair LEFT,RIGHT, not {text!r}. For the last {size} tokens, the current one included, "
            f"write --window {size - 1},0"
        ) from None
    return left, right
