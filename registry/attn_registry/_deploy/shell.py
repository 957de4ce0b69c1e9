"""Cuts text into statements and words as a shell would, and runs nothing."""

import re
from collections.abc import Iterator, Mapping, Sequence

from .._data.errors import AttentionError

_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+\""""
_EXPANSION = r"\$\((?:[^()]|\([^()]*+\))*+\)|\$\{[^{}]*+\}|`[^`]*+`"
_TOKEN = re.compile(
    rf"""(?P<skip>[^\S\n]++|\\[ \t]*+\r?\n|\#[^\n]*+)
    |(?P<operator>\n|[0-9&]?[<>]++&?|[;&|()]++)
    |(?P<word>(?:{_QUOTED}|{_EXPANSION}|\\[^\r\n]|[^\s'"\\;&|()<>])++|\\\Z)""",
    re.VERBOSE | re.DOTALL,
)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\}|\((\w+)\))")
# Also a template's placeholder, as Helm writes it.
_UNEXPANDED = re.compile(r"\$[\w{(@*]|`|\{\{\s*[.\w]")
_FLAG = re.compile(r"(--?|[\u2013\u2014]-?)[A-Za-z]")


def is_flag(word: str) -> bool:
    """Word processors turn two hyphens into a dash."""
    return _FLAG.match(word) is not None


def unexpanded(word: object) -> bool:
    return isinstance(word, str) and _UNEXPANDED.search(word) is not None


def expanded(word: str, variables: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda found: variables.get(found[found.lastindex or 0], found[0]), word)


def split_script(text: str) -> list[list[str]]:
    statements: list[list[str]] = [[]]
    line_ended = redirected = False
    for kind, token in _tokens(text):
        if token == "\n":
            line_ended = True
        elif kind == "operator":
            redirected = bool({"<", ">"} & set(token))
            statements += [] if redirected else [[]]
        elif redirected:
            redirected = False
        else:
            # A line that begins with a flag has only lost the backslash before it.
            statements += [[]] if line_ended and not is_flag(token) else []
            statements[-1].append(_unquoted(token))
            line_ended = False
    return [each for each in statements if each]


def split_words(words: Sequence[str]) -> list[list[str]]:
    """For words that a shell or a program has already cut."""
    statements: list[list[str]] = [[]]
    for word in words:
        if re.fullmatch(r"[|&;]+|[12&]?>.*", word):
            statements.append([])
        elif re.match(r"--[\w.-]+ +\S", word):
            statements[-1] += [part for statement in split_script(word)[:1] for part in statement]
        elif word.strip() != "\\" and word not in ("\n", "\r\n"):
            statements[-1].append(word)
    return [each for each in statements if each]


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    at = 0
    while at < len(text):
        if (found := _TOKEN.match(text, at)) is None:
            raise AttentionError(f"The command has a quote that never closes, at character {at + 1}. Check its quotes.")
        if found.lastgroup != "skip" and found[0] != "\\":
            yield str(found.lastgroup), found[0]
        at = found.end()


def _unquoted(token: str) -> str:
    def plain(found: re.Match[str]) -> str:
        text = found[0]
        if text[0] == '"':
            return re.sub(r'\\(?:\r?\n|(["\\$`]))', r"\1", text[1:-1])
        return text[1:-1] if text[0] == "'" else text.removeprefix("\\")

    return re.sub(rf"{_EXPANSION}|{_QUOTED}|\\.", plain, token, flags=re.DOTALL)
