"""Context managers that also decorate coroutines and generators, whose bodies run after the call has returned."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
Enter: TypeAlias = Callable[[], AbstractContextManager[None]]


class Block(AbstractContextManager[None]):
    """Sets a context variable for a `with` block, or for the body of a decorated function of any kind."""

    def __init__(self, variable: ContextVar[Any], enter: Enter) -> None:
        self._variable, self._enter = variable, enter

    def __enter__(self) -> None:
        self._manager = self._enter()
        self._manager.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._manager.__exit__(*error)

    def __call__(self, function: F) -> F:
        if inspect.iscoroutinefunction(function):
            wrapper = self._coroutine
        elif inspect.isasyncgenfunction(function):
            wrapper = self._async_generator
        else:
            wrapper = self._generator if inspect.isgeneratorfunction(function) else self._function
        return cast(F, wraps(function)(wrapper(function)))

    def _function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self._enter():
                result = function(*args, **kwargs)
            # Another decorator may hide what kind of function this is.
            for is_kind, wrap in (
                (inspect.iscoroutine, self._coroutine),
                (inspect.isgenerator, self._generator),
                (inspect.isasyncgen, self._async_generator),
            ):
                if is_kind(result) and hasattr(function, "__wrapped__"):
                    return wrap(lambda: result)()
            return result

        return wrapper

    def _coroutine(self, function: Callable[..., Any]) -> Callable[..., Any]:
        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self._enter():
                return await function(*args, **kwargs)

        return wrapper

    def _generator(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with self._pausable() as paused:
                steps = function(*args, **kwargs)
                resume = partial(steps.send, None)
                while True:
                    try:
                        item = resume()
                    except StopIteration as stop:
                        return stop.value
                    try:
                        with paused():
                            resume = partial(steps.send, (yield item))
                    except BaseException as error:
                        resume = partial(steps.throw, error)

        return wrapper

    def _async_generator(self, function: Callable[..., Any]) -> Callable[..., Any]:
        async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            with self._pausable() as paused:
                steps = function(*args, **kwargs)
                resume = partial(steps.asend, None)
                while True:
                    try:
                        item = await resume()
                    except StopAsyncIteration:
                        return
                    try:
                        with paused():
                            resume = partial(steps.asend, (yield item))
                    except BaseException as error:
                        resume = partial(steps.athrow, error)

        return wrapper

    @contextmanager
    def _pausable(self) -> Iterator[Enter]:
        """Between a generator's steps, its consumer must have its own value of the variable."""
        variable = self._variable
        outer = variable.get()

        @contextmanager
        def paused() -> Iterator[None]:
            nonlocal outer
            inner = variable.get()
            variable.set(outer)
            try:
                yield
            finally:
                outer = variable.get()
                variable.set(inner)

        try:
            with self._enter():
                yield paused
        finally:
            variable.set(outer)


def block(variable: ContextVar[Any]) -> Callable[[Callable[P, Iterator[None]]], Callable[P, Block]]:
    """Like `contextlib.contextmanager`, for a function that sets `variable`."""

    def decorate(function: Callable[P, Iterator[None]]) -> Callable[P, Block]:
        @wraps(function)
        def make(*args: P.args, **kwargs: P.kwargs) -> Block:
            function(*args, **kwargs)  # Wrong arguments raise here, and none of the body runs.
            return Block(variable, partial(contextmanager(function), *args, **kwargs))

        return make

    return decorate
