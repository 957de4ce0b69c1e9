"""The pluggy hook through which backends arrive."""

from collections.abc import Iterable

import pluggy

from .._data.contract import Backend

#: pluggy's project name, and the entry-point group.
GROUP = "attn_registry"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def attention_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Return or yield the plugin's declarations. Import neither torch nor a kernel package here."""
