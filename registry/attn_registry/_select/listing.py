"""What is there, and what is wrong with the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._data.contract import Backend
from .._data.findings import Rejection
from .._data.platform import Platform
from .._data.spec import Spec
from .._machine.resolve import PlatformLike, resolve_platforms
from .._registry.catalog import Candidate
from .._registry.registry import Registry
from .assess import assess, labelled, merge_rejections
from .config import deny_rules
from .denials import Rules, denials
from .machine import with_imports_tried
from .request import Request
from .requirements import as_seen_by, not_evaluated, unfit_hardware, unmet_requirements
from .scope import registry_in_force

#: Best first. A backend has the best status of its variants.
STATUSES = ("available", "broken", "missing", "unsupported")


@dataclass(frozen=True, kw_only=True)
class BackendStatus:
    """Whether one backend can run on a platform.

    Attributes:
        name: The backend's.
        status: "available", "missing", "broken" or "unsupported". With variants, it is the best of theirs.
        reasons: Why it is not available.
        summary: Its declaration's one line.
        aliases: Its other names.
        variants: The status of each.
    """

    name: str
    status: str
    reasons: tuple[Rejection, ...] = ()
    summary: str = ""
    aliases: tuple[str, ...] = ()
    variants: tuple["BackendStatus", ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Its entry in the JSON of `attn-registry list`."""
        return {
            "name": self.name,
            "status": self.status,
            "reasons": [reason.to_dict() for reason in self.reasons],
            "summary": self.summary,
            "aliases": list(self.aliases),
            "variants": [variant.to_dict() for variant in self.variants],
        }


def list_backends(platform: PlatformLike = None, *, registry: Registry | None = None) -> list[BackendStatus]:
    """List every backend with its status. For this machine, the kernel imports are tried in a child process, once.

    Args:
        platform: A name such as "h100", a device such as "cuda:1", a snapshot's path, or a `Platform`. By default,
            this machine.
        registry: A private registry to use in place of the one in force.

    Returns:
        The statuses, best first.

    Raises:
        AttentionError: The platform is unknown, or the config file is wrong.
    """
    catalog = registry_in_force(registry)._catalog()
    deny = deny_rules(catalog)
    platforms = with_imports_tried(catalog, resolve_platforms(platform), deny)
    by_backend: dict[Backend, list[Candidate]] = {}
    for candidate in catalog.candidates:
        by_backend.setdefault(candidate.backend, []).append(candidate)

    statuses = [_backend_status(backend, candidates, platforms, deny) for backend, candidates in by_backend.items()]
    merit = {backend.name: _merit(candidates, platforms) for backend, candidates in by_backend.items()}
    statuses.sort(key=lambda each: (STATUSES.index(each.status), merit[each.name]))
    absent = not_evaluated(catalog, platforms)
    return statuses + [BackendStatus(name=name, status="missing", reasons=why) for name, why in absent.items()]


def available_backends(platform: PlatformLike = None, *, registry: Registry | None = None) -> list[str]:
    """Name the backends that are usable on a platform.

    Args:
        platform: A name such as "h100", a device such as "cuda:1", a snapshot's path, or a `Platform`. By default,
            this machine.
        registry: A private registry to use in place of the one in force.

    Returns:
        Their names, best first.

    Raises:
        AttentionError: The platform is unknown, or the config file is wrong.
    """
    return [each.name for each in list_backends(platform, registry=registry) if each.status == "available"]


def _backend_status(
    backend: Backend, candidates: Sequence[Candidate], platforms: Sequence[Platform], deny: Rules
) -> BackendStatus:
    parts = [_candidate_status(candidate, platforms, deny) for candidate in candidates]
    status = min((part.status for part in parts), key=STATUSES.index)
    reasons = [labelled(part.name, each) if backend.variants else each for part in parts for each in part.reasons]
    return BackendStatus(
        name=backend.name,
        status=status,
        reasons=() if status == "available" else tuple(reasons),
        summary=backend.summary,
        aliases=tuple(backend.aliases),
        variants=tuple(parts) if backend.variants else (),
    )


def _candidate_status(candidate: Candidate, platforms: Sequence[Platform], deny: Rules) -> BackendStatus:
    reasons = merge_rejections(
        platforms, [unusable_because(candidate, as_seen_by(candidate, each), deny) for each in platforms]
    )
    # The prefix of a code says what would mend it: an install, a repair, or other hardware.
    prefixes = [reason.code.partition("_")[0] for reason in reasons]
    kinds = [prefix if prefix in ("missing", "broken") else "unsupported" for prefix in prefixes]
    return BackendStatus(
        name=candidate.name,
        status=max(kinds, key=STATUSES.index, default="available"),
        reasons=tuple(reasons),
        aliases=tuple(candidate.parts[-1].aliases),
    )


def unusable_because(candidate: Candidate, platform: Platform, deny: Rules) -> list[Rejection]:
    capabilities = candidate.declared("capabilities")
    unmet = unmet_requirements(candidate, platform)
    unmet += [each for each in denials(candidate, deny, platform, None) if isinstance(each, Rejection)]
    if unmet or not all(each.hardware for each in capabilities):
        return unmet
    return unfit_hardware([option for each in capabilities for option in each.hardware], platform)


def _merit(candidates: Sequence[Candidate], platforms: Sequence[Platform]) -> tuple[bool, int]:
    """A sort key. Ranks depend on the spec, so each is taken for a plain layer that the candidate serves."""
    keys = [(True, 0)]
    for candidate in candidates:
        for capability in candidate.declared("capabilities"):
            sizes = capability.head_sizes
            size = 128 if not sizes or 128 in sizes else min(sizes)
            spec = Spec(
                num_heads=32,
                head_size=size,
                dtype=capability.dtypes[0],
                form=capability.forms[0],
                causal=False,
            )
            found = assess(candidate, spec, platforms, Request())
            keys.append((found.opt_in is not None, -found.rank.value))
    return min(keys)
