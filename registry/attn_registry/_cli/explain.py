"""Show which backend a layer would get, and why each other one is passed over."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from .._data.findings import Note
from .._data.platform import Platform
from .._data.selection import NO_BACKEND, NoBackendError, Selection, Verdict
from .._models.layers import Layer
from .._select.scope import use
from .._select.select import select
from .listing import SEVERAL_HELP, several_platforms
from .output import Outcome, briefly, platform_rows, print_table, printable
from .workload import add_backend_options, add_workload_arguments, names, read_workload

# Nearly every vendor backend has these, so a comparison of platforms leaves them out.
_ROUTINE = ("assumed", "compiles", "needs_zeroed", "host_lengths")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", help=SEVERAL_HELP)
    add_workload_arguments(parser)
    request = parser.add_argument_group("the request").add_argument
    request("--backend", metavar="REQUEST", help="a name, or a chain such as NAME/NAME/auto")
    request("--component", metavar="NAME", help="the part of the model that the layer is in")
    request("--role", default="self", help="self or cross (default: self)")
    request("--allowed", type=names, metavar="NAMES", help="the only backends that the model can use")
    request("--default", metavar="REQUEST", help="the model's suggestion")
    add_backend_options(request)
    measured = parser.add_argument_group("measurements").add_argument
    measured(
        "--typical", type=_sizes, metavar="batch=N,q_len=N,kv_len=N", help="the layer's usual sizes; any of the three"
    )
    measured("--measurements", metavar="FILE", help="their file, or off (default: the user's cache folder)")


def run(arguments: argparse.Namespace) -> Outcome:
    workload, platforms = read_workload(arguments), several_platforms(arguments.platform)
    # By kind of layer, and then by platform.
    verdicts = [
        [_verdict(layer, platform, arguments) for layer, platform in zip(same, platforms, strict=True)]
        for same in zip(*map(workload.layers_on, platforms), strict=True)
    ]
    notes = [Note("model", each) for each in workload.caveats]
    content = [
        verdict.to_dict()
        | {"notes": [each.to_dict() for each in (*verdict.notes, *notes)]}
        | ({"layers": layer.count} if arguments.model else {})
        for at in range(len(platforms))
        for layer, verdict in zip(workload.model.layers, (same[at] for same in verdicts), strict=True)
    ]
    unmodelled = [f"The model has {what}, which attn-registry does not model" for what in workload.model.unmodelled]
    if not (verdicts or unmodelled):
        unmodelled.append("The model has no attention layers, so there is no backend to choose")
    content += [_unmodelled(platform, reason) for platform in platforms for reason in unmodelled]

    def show() -> None:
        for at, (layer, same) in enumerate(zip(workload.model.layers, verdicts, strict=True)):
            print(end="\n" * bool(at))
            count = layer.count if arguments.model else None
            _print_one(same[0], count) if len(same) == 1 else _print_several(same, count)
        closing = [*(f"{reason}." for reason in unmodelled), *(f"Note: {each}." for each in workload.caveats)]
        if count := workload.model.state_layers:
            closing.append(f"Note: the recurrent state of {count} layers is no attention backend's work.")
        if len(platforms) > 1:
            if any(platform.source == "named" for platform in platforms):
                closing.append("On a named platform, each backend's packages count as installed.")
            closing.append("For every rejection, name one platform or add --json.")
        print(end=printable("".join(f"\n{line}" for line in closing) + "\n" * bool(closing)))

    found = all(isinstance(verdict, Selection) for same in verdicts for verdict in same)
    return Outcome(content, show, ok=found and not unmodelled)


def _verdict(layer: Layer, platform: Platform, arguments: argparse.Namespace) -> Verdict:
    request = {
        name: getattr(arguments, name) for name in ("backend", "allowed", "default", "typical", "backend_options")
    }
    role = layer.role if arguments.model else arguments.role
    try:
        with use(measurements=arguments.measurements):
            component = layer.component or arguments.component
            return select(layer.spec, platform=platform, component=component, role=role, **request)
    except NoBackendError as error:
        return error.verdict


def _sizes(text: str) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in (each.split("=") for each in names(text))}
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be as in batch=8,kv_len=2048, not {text!r}") from None


def _unmodelled(platform: Platform, reason: str) -> dict[str, Any]:
    empty = dict.fromkeys(("component", "role", "spec", "backend", "variant", "pin", "source", "layers"))
    return {"platform": platform.name, **empty, "reason": reason, "notes": [], "rejected": {}}


def _print_one(verdict: Verdict, count: int | None) -> None:
    print_table(
        [
            *platform_rows(verdict.platforms),
            *_layer_rows(verdict, count),
            ("Backend", _chosen(verdict) or NO_BACKEND),
            ("Reason", verdict.reason),
            ("Source", verdict.source),
            *(("Note", note.message) for note in verdict.notes),
        ]
    )
    if verdict.rejected:
        print()
        rows = [
            ("" if index else name, text) for name in verdict.rejected for index, text in enumerate(_why(verdict, name))
        ]
        print_table(rows, ("Passed over", "Why"))


def _why(verdict: Verdict, name: str) -> list[str]:
    """Where the hardware is wrong, the rest hardly matters. JSON has it all."""
    rejections = verdict.rejected[name]
    wrong = {variant for each in rejections if each.code == "hardware" for variant in _variants(each.message)}
    return [
        briefly(each) for each in rejections if each.code == "hardware" or not wrong.issuperset(_variants(each.message))
    ]


def _variants(message: str) -> list[str]:
    label = re.match(r"(\w+(?:, \w+)*): ", message)
    return label[1].split(", ") if label else [""]


def _print_several(verdicts: Sequence[Verdict], count: int | None) -> None:
    print_table(_layer_rows(verdicts[0], count))
    print()
    answers: dict[tuple[str, str], list[str]] = {}
    for verdict in verdicts:
        details = [f"in {verdict.spec.dtype}"] * (verdict.spec.dtype != verdicts[0].spec.dtype)
        details += [note.message for note in verdict.notes if note.code not in _ROUTINE]
        if not isinstance(verdict, Selection):
            details += [f"{name}: {each}" for name in verdict.rejected for each in _why(verdict, name)]
        answer = (_chosen(verdict) or "none", "\n".join([verdict.reason, *details]))
        answers.setdefault(answer, []).append(verdict.platform.name)
    print_table([("\n".join(names), *answer) for answer, names in answers.items()], ("Platform", "Backend", "Reason"))


def _layer_rows(verdict: Verdict, count: int | None) -> list[tuple[str, str]]:
    label = "Layer" if count is None else f"{count} layer{'s' * (count > 1)}"
    rows = [(label, f"{verdict.spec}{', cross-attention' if verdict.role == 'cross' else ''}")]
    return [*rows, ("Component", verdict.component)] if verdict.component else rows


def _chosen(verdict: Verdict) -> str | None:
    if not isinstance(verdict, Selection):
        return None
    return f"{verdict.backend} ({verdict.variant})" if verdict.variant else verdict.backend
