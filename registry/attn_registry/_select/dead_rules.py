"""Finds deny rules that can hold on no machine."""

import re
from collections.abc import Iterator

from .._data.architectures import kind_of
from .._data.deny import VERSION_KEYS, Deny, is_ranged
from .._data.platform import KINDS
from .._data.text import shown
from .._data.versions import within

# Conditions on what only one kind of platform has.
_ONLY_ON = {"sm": "cuda", "cuda": "cuda", "driver_cuda": "cuda", "rocm": "rocm"}


def why_dead(rule: Deny) -> Iterator[str]:
    """A sentence for each condition, or value of one, that can never hold."""
    platform = rule.platform
    kinds = [set(platform.get("kind", KINDS)), *({_ONLY_ON[key]} for key in platform if key in _ONLY_ON)]
    for name in (name for name in platform.get("arch", ()) if kind_of(name) is None):
        yield f"{shown(name)} is no known architecture. Write it as in gfx942, sm90 or hopper."
    if known := {kind for name in platform.get("arch", ()) if (kind := kind_of(name))}:
        kinds.append(known)
    if not set.intersection(*kinds):
        yield "No device meets all of its platform conditions. Write one rule for each kind."

    ranged = [
        (key, values, key in VERSION_KEYS) for key, values in (*platform.items(), *rule.spec.items()) if is_ranged(key)
    ]
    for key, values, versions in (*ranged, *((name, values, True) for name, values in rule.packages.items())):
        for each in (each for each in values if "," in each and not _can_hold(each, versions)):
            yield f"No {key} is in the range {shown(each)}. A comma means 'and'; for 'or', write a list."
    if any(re.search(r"[=>]\s*\d{4}", each) for each in platform.get("cudnn", ())):
        yield "cudnn takes a version such as '9.10.2', and not the number 91002."
    if "page_size" in rule.spec and not {"prefill", "decode"} & set(rule.spec.get("form", ["decode"])):
        yield "Only the prefill and decode forms have a page_size."


def _can_hold(bounds: str, versions: bool) -> bool:
    """A range that holds anything holds one of its bounds, or a value just beside one. A long one is not examined."""
    edges = re.findall(r"\d+(?:\.\d+)*", bounds)
    if len(edges) > 8 or re.search("[a-z]", bounds):
        return True
    above = [f"{edge}.0.0.1" if versions else str(int(edge) + 1) for edge in edges]
    return any(within(each, bounds) for each in ("0", *edges, *above))
