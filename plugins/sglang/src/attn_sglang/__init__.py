"""attn-registry as SGLang's `attn_registry` attention backend. SGLang loads this module in every process."""

import logging
from functools import cache
from importlib.metadata import version
from typing import Any

from packaging.specifiers import SpecifierSet

NAME = "attn_registry"
TESTED = SpecifierSet("==1.0.*", prereleases=True)


def register() -> None:
    """Adds the name to the choices of --attention-backend."""
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create)


def _create(runner: Any) -> Any:
    # The warning comes first, since another SGLang may fail the import.
    _check_version()
    from .backend import Backend

    return Backend(runner)


@cache
def _check_version() -> None:
    if (found := version("sglang")) not in TESTED:
        message = "attn-registry-sglang is tested with sglang%s, and this is %s. Check the model's output."
        logging.getLogger(__name__).warning(message, TESTED, found)
