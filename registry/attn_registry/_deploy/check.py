"""Runs the rules in the order in which they depend on each other."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._data.errors import AttentionError
from .._data.platform import Platform
from .._data.text import listed
from .._machine.resolve import PlatformLike, resolve_platforms
from .._models.layers import Model
from .._registry.registry import Registry
from .._select.scope import registry_in_force
from . import layout
from .backends import choose_backends, choose_components
from .candidates import PhaseCandidate
from .flags import FLAGS, PHASES
from .graphs import resolve_graphs
from .launch import launch_args
from .model import find_model, on_one_rank, resolve_dtypes
from .pages import check_chunks, default_chunk, resolve_pages
from .report import Deployment, Findings
from .state import State
from .user_flags import FlagsLike, read_user_flags

_RESOLVED = (
    *("dtype", "kv_cache_dtype", "page_size", "chunked_prefill_size", "disable_radix_cache", "enable_mis"),
    *("disaggregation_mode", "load_balance_method", "tp_size", "attn_cp_size"),
    *("dcp_size", "dcp_comm_backend", "dcp_replicate_q_proj"),
)


def check_deployment(
    flags: FlagsLike,
    platform: PlatformLike = None,
    strict: bool = False,
    env: Mapping[str, str] | None = None,
    *,
    registry: Registry | None = None,
) -> Deployment:
    """Validate and resolve a server's launch flags. Wrong flags are errors in the result, not exceptions.

    Args:
        flags: A list or a line of words, a mapping, or an argparse namespace.
        platform: A name such as "h100", a device such as "cuda:1", a snapshot's path, or a `Platform`. By default,
            this machine.
        strict: Overriding a value that the user wrote is an error.
        env: The server's environment variables; by default, this process's.
        registry: A private registry to use in place of the one in force.

    Returns:
        The verdict, with the resolved settings.

    Raises:
        AttentionError: `flags` has another type, or the platform is unknown or has different devices.
    """
    platforms = resolve_platforms(platform)
    if len(platforms) > 1:
        raise AttentionError(
            f"A check is for one kind of device. Name one of {listed(each.name for each in platforms)}."
        )
    return check_each(flags, platforms, strict, env, registry)[0]


def check_each(
    flags: FlagsLike,
    platforms: Sequence[Platform],
    strict: bool,
    env: Mapping[str, str] | None = None,
    registry: Registry | None = None,
) -> list[Deployment]:
    """The flags, the file and the model's config are read once for all."""
    catalog, findings = registry_in_force(registry)._catalog(), Findings(strict)
    user_flags = read_user_flags(flags, env, findings)
    model = find_model(user_flags, findings)
    settings = {flag.key: user_flags.values.get(flag.key, flag.default) for flag in FLAGS}
    return [_check(State(catalog, each, user_flags, findings.copy(), dict(settings)), model) for each in platforms]


def _check(state: State, model: Model) -> Deployment:
    settings, findings = state.settings, state.findings
    if state.platform.source == "named":
        findings.assumed.append("each backend's packages are installed, at the versions that it was checked with")
    if settings["chunked_prefill_size"] is None:
        settings["chunked_prefill_size"] = default_chunk(state.platform)
    for rule in layout.RULES:
        rule(state)
    resolve_dtypes(state, model)
    model = on_one_rank(state, model)
    chosen = choose_backends(state, model)
    components = choose_components(state, model)
    resolve_pages(state, chosen)
    check_chunks(state)
    graphs = resolve_graphs(state, model, chosen)

    resolved = _backends(chosen) | {key: settings[key] for key in _RESOLVED}
    resolved |= {f"cuda_graph_{phase}": graphs[phase]["backend"] for phase in PHASES}
    return Deployment(
        platform=state.platform.name,
        errors=findings.errors,
        warnings=findings.warnings,
        changes=findings.changes,
        not_checked=list(dict.fromkeys(words[0] for words in state.user_flags.others)),
        assumed=list(dict.fromkeys(findings.assumed)),
        resolved=resolved | {"cuda_graph_config": graphs, "component_attention_backends": components},
        launch_args=[] if findings.errors else launch_args(state, chosen, graphs, components),
    )


def _backends(chosen: Mapping[str, PhaseCandidate]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    options: dict[str, dict[str, float]] = {}
    for phase in PHASES:
        candidate = chosen[phase].candidate if phase in chosen else None
        found[f"{phase}_backend"] = candidate and candidate.backend.name
        found[f"{phase}_variant"] = candidate and candidate.variant and candidate.name
        if candidate and chosen[phase].options:
            options.setdefault(candidate.backend.name, {}).update(chosen[phase].options)
    return found | {"backend_options": options}
