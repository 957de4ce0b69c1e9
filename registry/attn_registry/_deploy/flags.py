"""The flags that we check."""

import argparse
import contextlib
from dataclasses import dataclass
from typing import Any

from .._data.text import fold
from .._data.values import FP8_DTYPES
from .values import Reader, as_given, choice, integer, json_object, sizes, switch, text

PHASES = ("prefill", "decode")
SKIP_SOFTMAX = {phase: f"SGLANG_SKIP_SOFTMAX_{phase.upper()}_THRESHOLD_SCALE_FACTOR" for phase in PHASES}

#: The server has them, and none of our backends.
OTHER_CACHES = ("nvfp4", "mxfp8", "fp4_mx_block16", "fp4_e2m1", "fp4_e4m3_block16", "int8")


@dataclass(frozen=True)
class Flag:
    name: str
    read: Reader
    help: str
    default: Any = None
    aliases: tuple[str, ...] = ()
    #: Spellings that only the older server takes.
    removed: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return key_of(self.name)


def key_of(flag: str) -> str:
    return fold(flag.lstrip("-"))


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


_DTYPES = choice(
    ("auto", "float16", "bfloat16", "float32"),
    {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"},
)
_BALANCING = ("auto", "round_robin", "follow_bootstrap_room", "total_requests", "total_tokens")

FLAGS = (
    Flag("--model-path", text, "a folder, a config.json or a hub name", aliases=("--model",)),
    Flag("--revision", text, "the model's revision on the hub", "main"),
    Flag("--config", text, "a YAML or JSON file of these flags; the command line wins"),
    Flag("--attention-backend", as_given, "the backend for both phases (default: automatic)"),
    Flag("--prefill-attention-backend", as_given, "the backend for prefill"),
    Flag("--decode-attention-backend", as_given, "the backend for decode"),
    Flag("--component-attention-backends", as_given, "as in vision=NAME,decoder.cross=NAME"),
    Flag("--dtype", _DTYPES, "auto, float16, bfloat16 or float32", "auto"),
    Flag(
        "--kv-cache-dtype",
        choice(("auto", "bfloat16", *FP8_DTYPES, *OTHER_CACHES), {"bf16": "bfloat16"}),
        "auto, bfloat16, fp8_e4m3 or fp8_e5m2",
        "auto",
    ),
    Flag("--page-size", integer(1), "tokens in a page of the cache (default: what the backends take)"),
    Flag("--chunked-prefill-size", integer(-1), "the most tokens in a prefill step; -1 is off (default: by memory)"),
    Flag("--disable-radix-cache", switch, "do not share prefixes", False),
    Flag("--enable-mis", switch, "multi-item scoring", False),
    Flag("--cuda-graph-config", json_object, 'as in \'{"decode": {"backend": "full", "max_bs": 64}}\''),
    Flag("--cuda-graph-backend-prefill", as_given, "full, breakable or disabled"),
    Flag("--cuda-graph-backend-decode", as_given, "full, breakable or disabled"),
    Flag("--cuda-graph-max-bs-prefill", integer(1), "the most tokens in a prefill graph"),
    Flag(
        "--cuda-graph-max-bs-decode",
        integer(1),
        "the largest batch in a decode graph",
        removed=("--cuda-graph-max-bs",),
    ),
    Flag("--cuda-graph-bs-prefill", sizes, "the token counts to capture"),
    Flag("--cuda-graph-bs-decode", sizes, "the batch sizes to capture", removed=("--cuda-graph-bs",)),
    Flag("--cuda-graph-max-seq-len-prefill", integer(1), "the longest sequence in a prefill graph"),
    Flag("--cuda-graph-prefill-max-context", integer(1), "the longest context in a prefill graph"),
    Flag(
        "--disable-prefill-cuda-graph",
        switch,
        "no graphs in prefill",
        False,
        removed=("--disable-piecewise-cuda-graph",),
    ),
    Flag("--disable-decode-cuda-graph", switch, "no graphs in decode", False),
    Flag("--disable-cuda-graph", switch, "no graphs at all", False, removed=("--disable-cuda-graph",)),
    Flag("--disaggregation-mode", choice(("null", *PHASES)), "null, prefill or decode", "null"),
    Flag("--load-balance-method", choice(_BALANCING), ", ".join(_BALANCING), "auto"),
    Flag("--tp-size", integer(1), "ranks of tensor parallelism", 1, ("--tensor-parallel-size", "--tp")),
    Flag("--dp-size", integer(1), "ranks of data parallelism", 1, ("--data-parallel-size", "--dp")),
    Flag("--pp-size", integer(1), "pipeline stages", 1, ("--pipeline-parallel-size", "--pp")),
    Flag("--enable-dp-attention", switch, "attention is data parallel within the tensor-parallel ranks", False),
    Flag("--enable-two-batch-overlap", switch, "overlap two micro-batches", False),
    Flag("--attn-cp-size", integer(1), "ranks of context parallelism", 1, ("--attention-context-parallel-size",)),
    Flag(
        "--enable-prefill-cp",
        switch,
        "context parallelism in prefill",
        False,
        removed=("--enable-prefill-context-parallel",),
    ),
    Flag("--dcp-size", integer(1), "ranks of context parallelism in decode", 1, ("--decode-context-parallel-size",)),
    Flag("--dcp-comm-backend", choice(("ag_rs", "a2a", "fi_a2a")), "ag_rs, a2a or fi_a2a (default: by hardware)"),
    Flag("--dcp-replicate-q-proj", switch, "repeat the query projection on those ranks"),
)

BY_KEY = {key_of(name): flag for flag in FLAGS for name in (flag.name, *flag.aliases, *flag.removed)}


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `check_deployment` reads. Those that the parser already has stay as they are.

    The parser checks no value and fills in no default, so that the check can report every error at once, and
    can tell what the user wrote.

    Args:
        parser: A runner's own.
    """
    group = parser.add_argument_group("attention")
    for flag in FLAGS:
        options: dict[str, Any] = {"nargs": "+"} if flag.read is sizes else {}
        if flag.read is switch:
            options["action"] = argparse.BooleanOptionalAction if flag.default is None else "store_true"
        else:
            options["metavar"] = "VALUE"
        for name in dict.fromkeys((flag.name, *flag.aliases, *flag.removed)):
            with contextlib.suppress(argparse.ArgumentError):
                words = flag.help if name == flag.name else argparse.SUPPRESS
                group.add_argument(name, dest=flag.key, default=None, help=words, **options)
