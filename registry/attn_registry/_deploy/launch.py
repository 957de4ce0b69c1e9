"""The flags that give a result, in the server's own spelling."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from .._data.rules import GraphOff
from .candidates import PhaseCandidate
from .flags import FLAGS, PHASES
from .state import State
from .values import switch

# Spelt out whether or not they were given, so that the line does not lean on the server's defaults.
_ALWAYS = ("dtype", "page_size")


def launch_args(
    state: State,
    chosen: Mapping[str, PhaseCandidate],
    graphs: Mapping[str, Mapping[str, Any]],
    components: Mapping[str, str],
) -> list[str]:
    stray = [words for words in state.user_flags.others if not words[0].startswith("-")]
    words = [word for each in stray for word in each]
    words += [*_plain(state), *_backends(chosen), *_graphs(graphs)]
    if components:
        words += ["--component-attention-backends", json.dumps(components, separators=(",", ":"))]
    return words + [word for each in state.user_flags.others if each not in stray for word in _joined(each)]


def _joined(words: list[str]) -> list[str]:
    """A value that looks like a flag stays one only behind an equals sign."""
    flag, *values = words
    return (
        [f"{flag}={values[0]}", *values[1:]]
        if values and values[0][:1] == "-" and not values[0][1:2].isdigit()
        else words
    )


def _plain(state: State) -> Iterator[str]:
    changed = {change.flag for change in state.findings.changes}
    for flag in FLAGS:
        value = state.settings[flag.key]
        if "cuda_graph" in flag.key or "attention_backend" in flag.key or value is None:
            continue
        if flag.read is switch:
            yield from [flag.name] if value else [f"--no-{flag.name[2:]}"] if flag.default is None else []
        elif flag.key in state.user_flags.values or flag.key in _ALWAYS or flag.name in changed:
            yield from _joined([flag.name, str(value)])


def _backends(chosen: Mapping[str, PhaseCandidate]) -> list[str]:
    names = {phase: each.server_name or each.candidate.name for phase, each in chosen.items()}
    if len(set(names.values())) == 1:
        return ["--attention-backend", names["decode"]]
    # The server applies some rules to this flag whatever the phases use, so it must not be left to its default.
    base = min(PHASES, key=lambda phase: bool(chosen[phase].says(GraphOff)))
    other = next(phase for phase in PHASES if phase != base)
    return ["--attention-backend", names[base], f"--{other}-attention-backend", names[other]]


def _graphs(graphs: Mapping[str, Mapping[str, Any]]) -> list[str]:
    if any(len(graph) > 1 for graph in graphs.values()):
        return ["--cuda-graph-config", json.dumps(graphs, separators=(",", ":"), sort_keys=True)]
    return [word for phase, graph in graphs.items() for word in (f"--cuda-graph-backend-{phase}", graph["backend"])]
