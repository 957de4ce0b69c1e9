"""The pluggy hooks through which backends and their deployment rules arrive."""

from collections.abc import Iterable

import pluggy

from .._data.contract import Backend
from .._data.rules import Rule

#: pluggy's project name, and the entry-point group.
GROUP = "attn_registry"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def attention_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Return or yield the plugin's declarations. Import neither torch nor a kernel package here."""


@hookspec
def deployment_rules() -> Iterable[Rule]:  # type: ignore[empty-body]
    """Return or yield rules for `check_deployment`, about this plugin's backends or any others."""
