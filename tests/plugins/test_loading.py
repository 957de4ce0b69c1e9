"""Plugins on disk, found through their entry points. A bad one leaves nothing behind."""

import json
import os
import sys

import pytest

import attn_registry as ar
from imaginary import backend, codes, registry, spec
from sandbox import run

HEADER = "import attn_registry as ar\nfrom imaginary import backend\n"


def declaring(*expressions):
    body = "".join(f"    yield {each}\n" for each in expressions)
    return f"{HEADER}@ar.hookimpl\ndef attention_backends():\n{body}"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)

    def write(name, source):
        (tmp_path / f"plugin_{name}.py").write_text(source)
        info = tmp_path / f"{name}_dist-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}-dist\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[attn_registry]\n{name} = plugin_{name}\n")

    yield write
    for name in [name for name in sys.modules.keys() - before if name.startswith("plugin_")]:
        del sys.modules[name]


def names(made):
    return {each.name for each in made.backends} - {each.name for each in registry().backends}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "ModuleNotFoundError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("raise GeneratorExit", "GeneratorExit"),
        ("def broken(:", "SyntaxError"),
        ("", "declares nothing"),
        (declaring("backend('half')", "1 / 0"), "ZeroDivisionError"),
        (declaring("backend('half')", "__import__('sys').exit('bye')"), "SystemExit: bye"),
        (declaring("backend('half')", "'other'"), "must give Backend values, not 'other'"),
        (declaring("backend('half')", "backend('half')"), "Two of its backends claim the name 'half'"),
        (declaring("backend('half', hardware=['tpu'])"), "Backend 'half' is malformed"),
        (declaring("backend('half', ranks=1)"), "unexpected keyword argument 'ranks'"),
        (declaring("backend('half', contract=99)"), "written for contract 99"),
        (declaring("backend('half')").replace("backends()", "backend()"), "Did you mean 'attention_backends'"),
        (declaring("backend('half')").replace("backends()", "backends(registry)"), "registry"),
    ],
)
def test_a_failure_is_listed_and_the_others_load(install, source, cause):
    install("bad", source)
    install("good", declaring("backend('good')"))
    made = ar.Registry()
    (failure,) = made.plugin_errors
    assert (failure.plugin, failure.distribution, cause in failure.message) == ("bad", "bad-dist", True)
    assert ("good" in names(made), "half" in names(made)) == (True, False)
    with pytest.raises(ar.UnknownBackendError, match="'bad-dist' was not loaded"):
        ar.normalize_backend_name("half", registry=made)


@pytest.mark.parametrize("claim", ["backend('torch_sdpa')", "backend('mine', aliases=['Torch-Native'])"])
def test_our_distribution_keeps_its_names(install, claim):
    install("thief", declaring("backend('other')", claim))
    made = ar.Registry()
    (failure,) = made.plugin_errors
    assert ("'attn-registry'" in failure.message, "'thief-dist'" in failure.message) == (True, True)
    assert not {"mine", "other"} & names(made)
    assert (
        ar.select(spec(window=(3, 0), dtype="float64"), "torch_native", platform="cpu", registry=made).pin
        == "torch_sdpa"
    )


def test_two_outside_claimants_are_both_refused_until_one_is_blocked(install, monkeypatch):
    install("one", declaring("backend('first', variants=[ar.Variant(name='shared')])"))
    install("two", declaring("backend('shared')"))
    made = ar.Registry()
    assert not {"first", "shared"} & names(made)
    assert [("'one-dist'" in each.message, "'two-dist'" in each.message) for each in made.plugin_errors] == [
        (True, True)
    ] * 2
    monkeypatch.setenv("ATTN_REGISTRY_BLOCK", "one")
    assert ("shared" in names(ar.Registry()), ar.Registry().plugin_errors) == (True, ())


def test_blocking_by_plugin_distribution_or_backend(install, monkeypatch):
    install("fatal", "import os; os._exit(9)")
    install("other", declaring("backend('kept')", "backend('unwanted')"))
    monkeypatch.setenv("ATTN_REGISTRY_BLOCK", " Fatal-Dist, unwanted,torch_sdpa")
    made = ar.Registry()
    assert {each.name for each in made.backends} & {"kept", "unwanted", "torch_sdpa"} == {"kept"}
    with pytest.raises(ar.UnknownBackendError, match="'unwanted' is blocked by ATTN_REGISTRY_BLOCK"):
        ar.normalize_backend_name("unwanted", registry=made)


def test_list_shows_the_distribution_and_the_cause_and_json_stays_json(install, tmp_path):
    install("bad", "print('loading...'); raise SystemExit('[red]no licence')")
    install("eager", "import attn_registry as ar; ar.available_backends()")
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path), "ATTN_REGISTRY_BLOCK": "bda"}}
    command = [sys.executable, "-m", "attn_registry", "list", "--platform", "cpu"]
    found = json.loads(run(*command, "--json", **options))
    assert [each["distribution"] for each in found["plugin_errors"]] == ["bad-dist", "eager-dist"]
    assert "used the registry while it was being loaded" in found["plugin_errors"][1]["message"]
    table = " ".join(run(*command, **options).split())
    assert "distribution 'bad-dist' was not loaded: SystemExit: [red]no licence" in table
    assert "names 'bda', which is not installed. Did you mean 'bad'?" in table


def test_a_plugin_is_rejected_for_a_feature_that_its_contract_lacks():
    made = registry(backend("old", {"features": ["causal", "multi_item"]}, contract=1))
    with pytest.raises(ar.NoBackendError, match="'multi_item', which takes contract 2: it is written for 1") as caught:
        ar.select(spec(form="prefill", needs="multi_item"), "old", platform="cpu", registry=made)
    assert codes(caught.value, "old") == ["contract"]
    assert ar.select(spec(), platform="cpu", registry=made).backend == "old"


def test_an_optional_hook_of_a_later_release_is_accepted(install):
    later = "@ar.hookimpl(optionalhook={})\ndef attention_kernels_of_the_future(anything):\n    pass\n"
    install("careful", declaring("backend('careful')") + later.format(True))
    install("careless", declaring("backend('careless')") + later.format(False))
    made = ar.Registry()
    assert names(made) & {"careful", "careless"} == {"careful"}
    assert [each.plugin for each in made.plugin_errors if "unknown hook" in each.message] == ["careless"]
