"""Who decides: chains, precedence, components, roles, `allowed` and `default`."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import attn_registry as ar
from imaginary import backend, codes, registry, spec

LETTERS = "abcdefg"


@pytest.fixture(autouse=True)
def backends():
    made = registry(
        *(backend(name, rank=20) for name in LETTERS),
        backend("best", rank=99),
        backend("unfit", {"dtypes": ["float64"]}),
        backend("sparse", rank=100, sparse=True),
        backend("quantised", rank=100, approximate=True),
    )
    with ar.use(registry=made):
        yield made


def select(layer=None, **request):
    return ar.select(layer or spec(), platform="h100", **request)


def test_one_name_is_strict_and_a_chain_is_tried_in_order():
    with pytest.raises(ar.NoBackendError, match="Request 'best', or 'unfit/auto' to allow a fallback"):
        select(backend="unfit")
    assert select(backend="unfit/c/best").backend == select(backend=["unfit", "c/best"]).backend == "c"
    assert select(backend="unfit/auto").backend == "best"
    assert codes(select(backend="c/auto"), "best") == ["not_requested"]


def test_precedence_from_top_to_bottom():
    components = {"dit_2.cross": "b", "dit.cross": "c", "dit_2": "d", "dit": "e"}

    def winner(global_request="f", **request):
        with ar.use(global_request, components):
            choice = select(component="dit_2", role="cross", **request)
        return choice.backend, choice.source

    assert winner(backend="a", default="g") == ("a", "argument")
    for key, name in list(components.items()):
        assert winner(default="g") == (name, f"use[{key}]")
        del components[key]
    assert winner(default="g") == ("f", "use")
    assert winner(None, default="g") == ("g", "default")
    assert winner(None) == ("best", "automatic")


def test_an_inner_use_beats_an_outer_one_and_both_beat_the_environment(monkeypatch):
    monkeypatch.setenv("ATTN_REGISTRY_BACKEND", " A/auto ")
    assert (select().backend, select().source) == ("a", "ATTN_REGISTRY_BACKEND")
    with ar.use("b", "vae=d"):
        with ar.use("c"):
            assert (select().backend, select(component="vae").backend) == ("c", "d")
        assert select().backend == "b"
    monkeypatch.setenv("ATTN_REGISTRY_BACKEND", "")
    assert select().backend == "best"
    monkeypatch.setenv("ATTN_REGISTRY_BACKEND", "bset")
    with pytest.raises(ar.UnknownBackendError, match=r"'bset' in ATTN_REGISTRY_BACKEND.*Did you mean 'best'"):
        select()


def test_use_is_undone_after_an_exception():
    with pytest.raises(ZeroDivisionError), ar.use("a", "never=b"):
        _ = 1 / 0
    assert select().backend == "best"


def test_allowed_is_a_hard_constraint():
    assert select(allowed=["c"]).reason == "component constraint"
    assert select(allowed={"c", "b", "sage_attn"}).backend == "b"
    with pytest.raises(ar.NoBackendError, match="not supported by this attention layer, which allows only b or c"):
        select(backend="a", allowed=["b", "c"])
    with ar.component("outer", allowed=["b", "c"]), ar.component("inner", allowed=["a", "c"]):
        assert (select().backend, select().component) == ("c", "inner")
    with ar.component("exotic", allowed=["sage_attn"]), pytest.raises(ar.NoBackendError, match="not installed"):
        select()


@pytest.mark.parametrize(("allowed", "message"), [([], "allowed is empty"), (["bset"], "'bset' in allowed")])
def test_bad_allowed(allowed, message):
    with pytest.raises(ar.AttentionError, match=message):
        select(allowed=allowed)


def test_a_default_is_only_a_suggestion():
    assert select(default="unfit").backend == select(default="quantised").backend == "best"
    with ar.component("vae", default="c"):
        assert (select().backend, select(default="d").backend) == ("c", "d")


def test_a_global_request_gives_way_only_to_a_layer_with_wishes_of_its_own():
    with ar.use("unfit"):
        with pytest.raises(ar.NoBackendError):
            select()
        for choice, name in [(select(default="c"), "c"), (select(allowed="d/e"), "d")]:
            assert choice.backend == name
            assert choice.reason.startswith("global backend fallback: unfit cannot serve")
            assert "dtype" in codes(choice, "unfit")
    with ar.use(components="vae=unfit"), pytest.raises(ar.NoBackendError, match="for component 'vae'"):
        select(component="vae", default="c")


def test_approximate_backends_run_only_when_asked_for():
    assert codes(select(), "sparse") == codes(select(), "quantised") == ["approximate"]
    assert select(backend="quantised").notes[0].code == "approximate"


def test_a_sparse_preference_lets_cross_attention_and_the_text_encoder_fall_back():
    with ar.use("sparse"):
        cross = select(component="dit", role="cross")
        assert (select(component="dit").backend, cross.backend) == ("sparse", "best")
        assert cross.reason.startswith("dense cross-attention fallback")
        with ar.component("text_encoder", allowed=["a", "b"]):
            assert select().backend == "a"
            with ar.use(components="text_encoder=sparse"), pytest.raises(ar.NoBackendError, match="'text_encoder'"):
                select()


def test_a_component_setting_that_reached_no_layer_is_reported_when_use_ends():
    with pytest.warns(ar.AttentionWarning) as caught, ar.use(components="text_encodr=a,vae=b,vae.cross=c"):
        _ = select(component="text_encoder"), select(component="vae", backend="d")
    typo, role = (str(each.message) for each in caught)
    assert "component 'text_encodr' reached no layer" in typo
    assert "Did you mean 'text_encoder'" in typo
    assert "'vae.cross' reached no layer" in role
    assert caught[0].filename == __file__


def test_a_misspelt_backend_raises_when_use_starts():
    with pytest.raises(ar.UnknownBackendError, match="for component 'vae'"), ar.use(components="vae=bset"):
        pytest.fail("entered")


def test_threads_and_tasks_each_see_their_own_request(backends):
    barrier = threading.Barrier(len(LETTERS))

    def in_thread(name):
        with ar.use(name, registry=backends):
            barrier.wait(30)
            return select().backend

    async def in_task(name):
        with ar.use(name):
            await asyncio.sleep(0)
            return select().backend

    async def all_tasks():
        return await asyncio.gather(*map(in_task, LETTERS))

    with ThreadPoolExecutor(len(LETTERS)) as pool:
        assert list(pool.map(in_thread, LETTERS)) == asyncio.run(all_tasks()) == list(LETTERS)


def test_one_decision_is_made_and_logged_once_across_threads(backends, caplog):
    with caplog.at_level(logging.INFO, "attn_registry"), ThreadPoolExecutor(8) as pool:
        choices = list(pool.map(lambda _: select(backend="unfit/auto", registry=backends), range(200)))
    assert all(choice is choices[0] for choice in choices)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "unfit: does not implement bfloat16" in record.getMessage()


def test_a_components_name_stays_on_one_line_of_the_log(caplog):
    select(backend="unfit/auto", component="100%s\nERROR forged")
    assert "'100%s\\nERROR forged'" in caplog.records[0].getMessage()


def test_a_cached_decision_does_not_outlive_a_registration(backends):
    assert select().backend == "best"
    backends.register(backend("better", rank=200))
    assert select().backend == "better"
    backends.unregister("better")
    assert select().backend == "best"
    assert "best" not in ar.AttentionBackendEnum.__members__


def test_the_cache_of_choices_is_bounded():
    made = registry(backend("only"))
    for heads in range(1, 5000):
        ar.select(spec(num_heads=heads), platform="cpu", registry=made)
    assert len(made._catalog().memo) == 4096
