"""The wording that the built-in backends' limits share."""

from attn_registry import Rejection


def declined(code: str, what: str, hint: str = "Choose another backend.") -> Rejection:
    return Rejection(code, f"does not implement {what}", hint)
