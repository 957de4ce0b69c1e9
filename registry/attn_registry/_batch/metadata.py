"""The per-step facts that a backend declares, and takes through `plan(metadata=...)`."""

from collections.abc import Mapping
from typing import Any

from .._data.contract import Backend
from .._data.errors import AttentionError
from .._data.text import listed
from .._select.parsing import check_options, with_defaults


def checked_metadata(backend: Backend, metadata: object) -> Mapping[str, Any]:
    values = check_options(backend.metadata, metadata, "metadata", backend.name)
    if missing := [entry.name for entry in backend.metadata if entry.required and entry.name not in values]:
        raise AttentionError(
            f"{backend.name} needs the metadata {listed(missing, 'and')} at each step. "
            "Pass a plan made with attn.plan(metadata={...})."
        )
    return with_defaults(backend.metadata, values)


def metadata_for(backend: Backend, chosen: Backend, metadata: object) -> Mapping[str, Any]:
    """The runner wrote it for the chosen backend. One that takes a call in its place gets what it knows."""
    checked = checked_metadata(chosen, metadata)
    if backend is chosen or not isinstance(metadata, Mapping):
        return checked
    known = [entry.name for entry in backend.metadata]
    return checked_metadata(backend, {name: metadata[name] for name in known if name in metadata})
