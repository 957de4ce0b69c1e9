"""`use` and `component` on functions whose bodies run later."""

import asyncio
import contextvars
import functools
import inspect

import pytest

import attn_registry as ar
from imaginary import fleet, spec


@pytest.fixture(autouse=True)
def _fleet():
    with ar.use(registry=fleet()):
        yield


@pytest.fixture(params=[lambda: ar.use("torch_sdpa"), lambda: ar.component("vae", default="torch_sdpa")])
def pinned(request):
    return request.param()


def chosen():
    return ar.select(spec(), platform="h100").backend


def test_a_coroutine_has_the_settings_and_its_neighbour_does_not(pinned):
    async def handler():
        await asyncio.sleep(0)
        return chosen()

    async def both():
        return await asyncio.gather(pinned(handler)(), handler())

    assert inspect.iscoroutinefunction(pinned(handler))
    assert asyncio.run(both()) == ["torch_sdpa", "fa"]


def test_a_generator_has_the_settings_and_its_consumer_does_not(pinned):
    seen = []

    @pinned
    def stream():
        try:
            seen.append((yield chosen()))
            yield
        except KeyError:
            yield chosen()
        finally:
            seen.append(chosen())

    steps = stream()
    assert (next(steps), chosen()) == ("torch_sdpa", "fa")
    steps.send("sent")
    assert (steps.throw(KeyError()), chosen()) == ("torch_sdpa", "fa")
    steps.close()
    assert (seen, chosen()) == (["sent", "torch_sdpa"], "fa")


def test_a_generator_may_take_each_step_in_another_context(pinned):
    @pinned
    def stream():
        yield chosen()
        return chosen()

    steps = stream()
    assert contextvars.copy_context().run(next, steps) == "torch_sdpa"
    with pytest.raises(StopIteration, match="torch_sdpa"):
        contextvars.copy_context().run(next, steps)


def test_an_async_generator_has_the_settings_and_its_consumer_does_not(pinned):
    @pinned
    async def stream():
        for _ in range(2):
            await asyncio.sleep(0)
            yield chosen()

    async def consume():
        return [(inner, chosen()) async for inner in stream()]

    assert asyncio.run(consume()) == [("torch_sdpa", "fa")] * 2


def test_a_coroutine_behind_another_decorator_has_the_settings(pinned):
    async def handler():
        return chosen()

    hidden = functools.wraps(handler)(lambda: handler())
    assert asyncio.run(pinned(hidden)()) == "torch_sdpa"
