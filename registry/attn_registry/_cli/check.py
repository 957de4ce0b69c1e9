"""Check an SGLang or vLLM command, which follows --, before it starts."""

import argparse
import re
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .listing import SEVERAL_HELP, several_platforms
from .output import Outcome, print_table, printable

if TYPE_CHECKING:
    from .._deploy.report import Deployment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--platform PLATFORM] [--engine ENGINE] [--strict] [--json] [--redact] -- COMMAND"
    parser.epilog = "COMMAND may be as in 'vllm serve MODEL -tp 8', inside docker run or bash -c, or its flags alone."
    parser.add_argument("--platform", help=SEVERAL_HELP)
    parser.add_argument("--engine", help="sglang or vllm, for flags without their program (default: sglang)")
    parser.add_argument("--strict", action="store_true", help="fail where a value would be overridden, or is in doubt")
    parser.add_argument("--redact", action="store_true", help="mask keys and tokens in JSON, as tables always do")


def run(arguments: argparse.Namespace) -> Outcome:
    from .._deploy.check import check_each

    platforms = several_platforms(arguments.platform)
    results = check_each(arguments.server_flags, platforms, arguments.strict, engine=arguments.engine)

    def show() -> None:
        for at, result in enumerate(results):
            print(end="\n" * bool(at))
            print_table(_rows(result))
            if words := result.to_dict(redact=True)["launch_args"]:
                # Outside the table, which would wrap it.
                print(printable(f"\nLaunch with: {' '.join(map(_quoted, words))}"))

    verdicts = {result.verdict for result in results}
    answer = [result.to_dict(redact=arguments.redact) for result in results]
    return Outcome(answer, show, verdicts == {"pass"}, unknown="fail" not in verdicts)


def _quoted(word: str) -> str:
    """A variable must still expand when the line is pasted."""
    plain = "$" in word and re.fullmatch(r"([\w./:=@-]|\$\w|\$\{\w+(:-[\w./-]*)?\})+", word)
    return f'"{word}"' if plain else shlex.quote(word)


def _rows(result: "Deployment") -> Iterator[tuple[str, str]]:
    resolved, count = result.resolved, len(result.errors)
    verdicts = {"pass": "passed", "fail": f"failed, with {count} error{'s' * (count > 1)}", "unknown": "unknown"}
    yield result.platform, verdicts[result.verdict]
    if result.ok:
        yield "Engine", result.engine
        yield from _settings(result)
        yield from resolved.get("component_backends", resolved["component_attention_backends"]).items()
    yield from (("Error", str(each)) for each in result.errors)
    yield from (("Unknown" if each in result.unknown else "Warning", str(each)) for each in result.warnings)
    yield from (("Change", str(each)) for each in result.changes)
    if result.not_checked:
        yield "Not checked", " ".join(result.not_checked)
    yield from (("Assumed", each) for each in result.assumed)


def _settings(result: "Deployment") -> Iterator[tuple[str, str]]:
    resolved = result.resolved
    if resolved["kv_cache_dtype"] is None:
        # A diffusion model has neither phases nor a cache.
        return
    for phase, name in result.engine_backends.items():
        variant, graph = resolved[f"{phase}_variant"], resolved[f"cuda_graph_{phase}"]
        details = f" ({variant})" if variant not in (None, name) else ""
        yield phase.title(), f"{name}{details}{f', CUDA graph {graph}' if graph else ''}"
    cache = resolved["dtype"] if resolved["kv_cache_dtype"] == "auto" else resolved["kv_cache_dtype"]
    yield "Cache", f"{cache}, pages of {resolved['page_size']}" if resolved["page_size"] else cache
