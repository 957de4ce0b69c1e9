"""Keeps keys, tokens and passwords out of what is printed."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from .shell import is_flag, unexpanded

MASK = "***"

# Not "--max-total-tokens", "--tokenizer" or "--ssl-keyfile".
_NAME = r"(?:key|keys|token|secret|password|passwd|credentials?|authorization)"
_SECRET_NAME = re.compile(rf"(?i)(?:^|[-_.]|api){_NAME}$|secret|password")
_INSIDE = (
    re.compile(rf"""(?i)(\w{{0,40}}{_NAME}["']\s*:\s*["'])[^"']+"""),
    re.compile(rf"(?i)((?:{_NAME}|signature|sig)=)[^\s&,\"']+"),
    re.compile(r"(://[^/\s:@]*:)[^/\s@]+(?=@)"),
    re.compile(r"(\bBearer )\S+|\b(?:hf_|sk-)[\w-]{16,}"),
)
# A shorter value would match ordinary words.
_LEAST_LENGTH = 6


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def secret_variables(env: Mapping[str, str]) -> set[str]:
    return {str(value) for name, value in env.items() if is_secret(name) and not unexpanded(value)}


def masked_words(words: Sequence[str]) -> list[str]:
    """A command's words. A reference such as `$KEY` is no secret, and stays."""
    return list(_mask_values(words))


def _mask_values(words: Sequence[str]) -> Iterator[str]:
    hiding = False
    for word in words:
        name, equals, value = word.partition("=")
        # A key may begin with one hyphen.
        if word.startswith("--") or (is_flag(word) and not hiding):
            hiding = is_secret(name)
            yield f"{name}={MASK}" if hiding and equals and not _reference(value) else _masked_text(word, ())
        else:
            yield MASK if hiding and not _reference(word) else _masked_text(word, ())


def _reference(word: str) -> bool:
    return re.fullmatch(r"\$([A-Z_][A-Z0-9_]*|[{(][A-Z_][A-Z0-9_]*[})])", word) is not None


def masked(value: Any, secrets: Collection[str]) -> Any:
    """JSON values, with every string in them masked."""
    if isinstance(value, Mapping):
        return {key: masked(each, secrets) for key, each in value.items()}
    if isinstance(value, list):
        return [masked(each, secrets) for each in value]
    return _masked_text(value, secrets) if isinstance(value, str) else value


def _masked_text(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK) if len(secret) >= _LEAST_LENGTH else text
    for pattern in _INSIDE:
        text = pattern.sub(lambda found: (found[1] or "") + MASK, text)
    return text
