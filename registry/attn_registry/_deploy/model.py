"""The model that a command names."""

from collections.abc import Mapping
from typing import Any

from .._data.errors import AttentionError
from .._data.text import listed
from .._models.layers import ASSUMED, ASSUMED_SHAPE, Layer, Model, read_model
from .._models.source import load_config
from .command import Command
from .engine import Server, flag_of
from .report import Findings
from .user_flags import UserFlags

#: Engines have different backends for each.
CACHE_KINDS = {"plain": "plain KV heads", "latent": "latent attention (MLA)", "sparse": "sparse latent attention"}


def cache_kind(layer: Layer) -> str:
    return "sparse" if layer.top_k else "latent" if layer.latent else "plain"


def find_model(server: Server, user_flags: UserFlags, command: Command) -> tuple[Model, Findings]:
    """With what is doubtful about it. Where it cannot be read, the assumed model stands in."""
    findings, flag = Findings(strict=False), flag_of(server.model_key)
    if (path := user_flags.values.get(server.model_key)) is None:
        if server.model_key not in user_flags.unreadable:
            findings.assumed.append(f"no model is named, so it has {ASSUMED_SHAPE}")
        return ASSUMED, findings
    try:
        config = load_config(command.outside(path), user_flags.values.get("revision", "main"))
        model = read_model(_merged(config, _overrides(server, user_flags)))
    except AttentionError as error:
        message = f"The config of {path} cannot be read: {str(error).rstrip('.')}. Assumed: {ASSUMED_SHAPE}"
        findings.unknown("no_config", flag, message, "Name a folder that holds its config.json")
        return ASSUMED, findings
    usable = model.diffusion or any(layer.served for layer in model.layers)
    if model.unmodelled or not usable:
        message = f"{path} has {listed(model.unmodelled or ['no attention layers'], 'and')}, which has no rules here"
        findings.unknown("unmodelled", flag, message, "Leave the model out to check the other flags alone")
    for caveat in model.caveats:
        findings.warn("unknown_model", flag, caveat[0].upper() + caveat[1:])
    return model if usable else ASSUMED, findings


def _overrides(server: Server, user_flags: UserFlags) -> object:
    found = user_flags.values.get(server.overrides_key, {})
    for path, value in user_flags.parts.get(server.overrides_key, {}).items():
        for key in reversed(path.split(".")):
            value = {key: value}
        found = _merged(found, value)
    return found


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}
