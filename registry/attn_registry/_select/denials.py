"""Applying deny rules: the operator's, and the faults that a backend declares itself."""

from collections.abc import Iterator
from typing import TypeAlias

from .._data.deny import Deny
from .._data.findings import Note, Rejection
from .._data.platform import Platform
from .._data.spec import Spec
from .._data.text import listed
from .._registry.catalog import Candidate, Target

CONFIG_VARIABLE = "ATTN_REGISTRY_CONFIG"

#: The operator's rules, each with the backend or variant that it is about.
Rules: TypeAlias = tuple[tuple[Target, Deny], ...]


def denials(candidate: Candidate, rules: Rules, platform: Platform, spec: Spec | None) -> Iterator[Rejection | Note]:
    known = [(rule, "has a known fault", "Change one of those.") for part in candidate.parts for rule in part.deny]
    denied = [
        (rule, "is denied", f"The rule is in the file that {CONFIG_VARIABLE} names.")
        for target, rule in rules
        if candidate.answers_to(target)
    ]
    for rule, verdict, hint in (*known, *denied):
        if (found := rule.matches(platform, spec)) is not None:
            where = f" ({', '.join(found)})" if found else ""
            yield Rejection("denied", f"{verdict}{where}: {rule.reason}", hint)
    for rule, _, _ in denied:
        # A misspelt package would otherwise switch a rule off in silence.
        if absent := [name for name in rule.packages if platform.version(name) is None]:
            yield Note(
                "idle_rule", f"a deny rule names {listed(absent, 'and'):.300}, which this platform does not have"
            )
