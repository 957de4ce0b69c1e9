"""Finds a model's config.json: in a folder, in the hub's cache, or on the hub. No model code runs."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._data.errors import AttentionError
from .._data.files import MAX_FILE_BYTES, read_text
from .diffusion import is_pipeline, pipeline_components

TIME_LIMIT_SECONDS = 5
# A pipeline's index, Transformers' or Diffusers' config, and Mistral's own format.
_FILES = ("model_index.json", "config.json", "params.json")


class ConfigUnavailableError(AttentionError):
    """There is no config to read, as opposed to one that is wrong."""


class _NotOnHubError(ConfigUnavailableError):
    pass


def load_config(model: str, revision: str = "main") -> dict[str, Any]:
    """For a pipeline, its index with each component's config in place of that component's class."""
    path = Path(os.path.expanduser(model))
    # os.path answers False for a name that no file system would take.
    if os.path.isdir(path):
        path = next((path / name for name in _FILES if os.path.isfile(path / name)), path / "config.json")
    if os.path.isfile(path):
        return _with_components(_read(path), lambda name: _read(path.parent / name))
    if os.path.isdir(path.parent if path.name == "config.json" else path) or not _is_hub_name(model, revision):
        raise ConfigUnavailableError(f"there is no file {path}")
    # Imported here, so that a local model does not pay for it.
    from huggingface_hub import try_to_load_from_cache

    deadline = time.monotonic() + TIME_LIMIT_SECONDS

    def cached(name: str) -> Path | None:
        found = try_to_load_from_cache(model, name, revision=revision)
        return Path(found) if isinstance(found, str) else None

    def from_hub(name: str) -> dict[str, Any]:
        if path := cached(name):
            return _read(path)
        return _parsed(_download(model, revision, name, deadline - time.monotonic()), f"of {model}")

    try:
        config = from_hub(next(filter(cached, _FILES), "config.json"))
    except _NotOnHubError:
        config = from_hub("model_index.json")
    return _with_components(config, from_hub)


def _read(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise ConfigUnavailableError(f"there is no file {path}")
    return _parsed(read_text(path, "model config"), str(path))


def _with_components(config: dict[str, Any], read: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    """A component without a config keeps its entry, and the reader then reports it."""
    for name in pipeline_components(config) if is_pipeline(config) else ():
        if name.isidentifier() and not isinstance(config[name], dict):
            with contextlib.suppress(ConfigUnavailableError):
                config[name] = read(f"{name}/config.json")
    return config


def _is_hub_name(model: str, revision: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(model)
    except ValueError:
        return False
    return not model.endswith(".json") and ".." not in revision


def _parsed(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise AttentionError(f"The model config {where} is not valid JSON ({error}). Correct it there.") from None
    if not isinstance(config, dict):
        raise AttentionError(f"The model config {where} must hold a JSON object. Check that it is the right file.")
    return config


def _download(model: str, revision: str, name: str, seconds: float) -> bytes:
    """Not into the hub's cache, where it would stand for the model from then on."""
    outcome: list[bytes | Exception] = []

    def fetch() -> None:
        try:
            outcome.append(_get(model, revision, name))
        except Exception as error:
            outcome.append(error)

    # A socket's timeout covers neither the name lookup nor a reply that trickles.
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(max(seconds, 0))
    found = outcome[0] if outcome else TimeoutError(f"no answer within {TIME_LIMIT_SECONDS} s")
    if isinstance(found, Exception):
        kind = _NotOnHubError if isinstance(found, FileNotFoundError) else ConfigUnavailableError
        raise kind(f"it is not a path, and the hub did not give it ({found})")
    if len(found) > MAX_FILE_BYTES:
        raise AttentionError(f"The model config of {model} is over the limit of 1 MiB. Check the model's name.")
    return found


def _get(model: str, revision: str, name: str) -> bytes:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(model, name, revision=revision)
    headers = build_hf_headers() | {"Range": f"bytes=0-{MAX_FILE_BYTES}"}
    reply = get_session().get(url, headers=headers, timeout=TIME_LIMIT_SECONDS)
    if reply.status_code >= 300:
        gated = "; a gated model needs HF_TOKEN" if reply.status_code in (401, 403) else ""
        raise (FileNotFoundError if reply.status_code == 404 else OSError)(f"HTTP {reply.status_code}{gated}")
    return bytes(reply.content)
