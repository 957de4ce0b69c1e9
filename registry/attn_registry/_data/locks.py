"""Locks that a forked child never finds held. Engines fork workers while other threads select."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T")

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def fork_safe_lock() -> threading.Lock:
    """For state that is usable wherever its holder stops, since a child has no other thread to finish the work."""
    _locks.add(lock := threading.Lock())
    return lock


def cached_property(function: Callable[[Any], T]) -> "functools.cached_property[T]":
    """The standard one without the lock that Python 3.11 gives it."""
    cached = functools.cached_property(function)
    vars(cached)["lock"] = nullcontext()
    return cached


def _release_all() -> None:
    for lock in _locks:
        if lock.locked():
            lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_all)
