"""Finds a model's config.json: in a folder, in the hub's cache, or on the hub. No model code runs."""

import json
import os
import re
import threading
from pathlib import Path
from typing import Any

from .._data.errors import AttentionError
from .._data.files import MAX_FILE_BYTES, read_text

TIME_LIMIT_SECONDS = 5


class ConfigUnavailableError(AttentionError):
    """There is no config to read, as opposed to one that is wrong."""


def load_config(model: str, revision: str = "main") -> dict[str, Any]:
    path = Path(os.path.expanduser(model))
    # os.path answers False for a name that no file system would take.
    path = path / "config.json" if os.path.isdir(path) else path
    if os.path.isfile(path):
        return _parsed(read_text(path, "model config"), str(path))
    if os.path.isdir(path.parent if path.name == "config.json" else path) or not _is_hub_name(model, revision):
        raise ConfigUnavailableError(f"there is no file {path}")
    if cached := _in_cache(model, revision):
        return _parsed(read_text(cached, "model config"), str(cached))
    return _parsed(_download(model, revision), f"of {model}")


def _is_hub_name(model: str, revision: str) -> bool:
    well_formed = re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", model, re.ASCII) and not model.endswith(".json")
    return bool(well_formed and re.fullmatch(r"\w[\w./-]{0,200}", revision, re.ASCII) and ".." not in revision)


def _parsed(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise AttentionError(f"The model config {where} is not valid JSON ({error}). Correct it there.") from None
    if not isinstance(config, dict):
        raise AttentionError(f"The model config {where} must hold a JSON object. Check that it is the right file.")
    return config


def _home() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("HF_HOME") or f"{caches}/huggingface"))


def _in_cache(model: str, revision: str) -> Path | None:
    root = os.path.expanduser(os.environ.get("HF_HUB_CACHE") or _home() / "hub")
    repository = Path(root, f"models--{model.replace('/', '--')}")
    if os.path.isfile(reference := repository / "refs" / revision):
        revision = read_text(reference, "hub reference").strip()
    config = repository / "snapshots" / revision / "config.json"
    return config if os.path.isfile(config) else None


def _download(model: str, revision: str) -> bytes:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise ConfigUnavailableError("it is neither a path nor in the hub's cache, and HF_HUB_OFFLINE is set")
    outcome: list[bytes | Exception] = []

    def fetch() -> None:
        try:
            outcome.append(_get(f"{model}/resolve/{revision.replace('/', '%2F')}/config.json"))
        except Exception as error:
            outcome.append(error)

    # A socket's timeout covers neither the name lookup nor a reply that trickles.
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(TIME_LIMIT_SECONDS)
    found = outcome[0] if outcome else TimeoutError(f"no answer within {TIME_LIMIT_SECONDS} s")
    if isinstance(found, Exception):
        gated = "; a gated model needs HF_TOKEN" if getattr(found, "code", None) in (401, 403) else ""
        raise ConfigUnavailableError(f"it is not a path, and the hub did not give it ({found}{gated})")
    if len(found) > MAX_FILE_BYTES:
        raise AttentionError(f"The model config of {model} is over the limit of 1 MiB. Check the model's name.")
    return found


def _get(path: str) -> bytes:
    # Imported here: it takes a fifth of a whole check.
    import urllib.request

    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    saved = _home() / "token"
    token = os.environ.get("HF_TOKEN") or (saved.read_text().strip() if saved.is_file() else "")

    class Authorise(urllib.request.BaseHandler):
        def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
            # Asked again at each redirect, so the token follows one within the hub and no other.
            if token and request.full_url.startswith(f"{endpoint}/"):
                request.add_unredirected_header("Authorization", f"Bearer {token}")
            return request

        https_request = http_request

    with urllib.request.build_opener(Authorise).open(f"{endpoint}/{path}", timeout=TIME_LIMIT_SECONDS) as reply:
        return bytes(reply.read(MAX_FILE_BYTES + 1))
