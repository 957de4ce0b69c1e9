"""Prints docs/support.md from the declarations of the installed backends. `make docs` runs it."""

from collections.abc import Iterator

import attn_registry as ar
from attn_registry._data.options import FEATURES
from attn_registry._data.text import sizes_text
from attn_registry._select.capabilities import needs_host_lengths
from attn_registry._select.requirements import hardware_text

INTRODUCTION = """\
# Support table

Generated from the declarations by `make docs`. A backend's `limits` may narrow a row further; `attn-registry explain`
gives the whole answer for one layer. [Backends](backends.md) says what was run where."""


def rows(backend: ar.Backend) -> Iterator[list[str]]:
    for part in backend.variants or [backend]:
        for each in part.capabilities or backend.capabilities:
            sizes = "any" if each.page_sizes is None else sizes_text(each.page_sizes)
            paged = {"prefill", "decode"} & set(each.forms)
            yield [
                f"`{part.name}`",
                ", ".join(each.forms),
                hardware_text(each.hardware or part.hardware or backend.hardware),
                ", ".join(each.dtypes),
                "any" if each.head_sizes is None else sizes_text(each.head_sizes),
                ", ".join([f"pages: {sizes}", *each.kv_dtypes]) if paged else "",
                ", ".join(feature for feature in FEATURES if feature in each.features),
                "" if set(each.forms) == {"dense"} else device_plans(backend, each),
            ]


def device_plans(backend: ar.Backend, capability: ar.Capability) -> str:
    return "with host lengths" if needs_host_lengths(backend.contract, capability) else "yes"


def main() -> None:
    headers = ["Backend", "Forms", "Hardware", "Dtypes", "Head sizes", "Cache", "Features", "Device plans"]
    table = [headers, ["---"] * len(headers), *(row for each in ar.Registry().backends for row in rows(each))]
    print(INTRODUCTION, "\n".join(f"| {' | '.join(row)} |" for row in table), sep="\n\n")


if __name__ == "__main__":
    main()
