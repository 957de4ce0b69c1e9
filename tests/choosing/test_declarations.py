from types import SimpleNamespace

import pytest

import attn_registry as ar
from imaginary import backend, capability, registry


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "a/b"}, "cannot be a name"),
        ({"aliases": ["Auto"]}, "cannot be a name"),
        ({"hardware": []}, "declares no hardware"),
        ({"hardware": ["gpu"]}, "Choose from: cpu, cuda, rocm, mps"),
        ({"capabilities": []}, "declares no capabilities"),
        ({"capabilities": [{"forms": "dense"}]}, "must hold Capability values"),
        ({"build": None}, "declares no build"),
        ({"build": "module.Kernel"}, "package.module:Name"),
        ({"rank": "high"}, "rank must be"),
        ({"variants": [ar.Variant(name="mine")]}, "more than one of its parts"),
    ],
)
def test_a_malformed_backend_is_named_at_once(fields, message):
    with pytest.raises(ar.PluginError, match=f"Backend '.*' is malformed.*{message}"):
        backend(**{"name": "mine"} | fields)


def test_malformed_parts():
    with pytest.raises(ar.AttentionError, match="Did you mean 'softcap'"):
        capability(features=["soft_cap"])
    with pytest.raises(ar.AttentionError, match="not a version range"):
        ar.Package("x", checked="1", versions="2.7+")


def test_a_plugin_object_registers_all_of_its_backends_or_none():
    class Plugin:
        def __init__(self, *names):
            self.names = names

        @ar.hookimpl
        def attention_backends(self):
            return map(backend, self.names)

    made = registry(Plugin("one", "two"))
    for names, message in [(("three", "3"), "cannot be a name"), (("three", "sdpa"), "'sdpa' is claimed by")]:
        with pytest.raises(ar.PluginError, match=message):
            made.register(Plugin(*names))
    assert [each.name for each in made.backends] == ["one", "torch_sdpa", "two"]


def test_a_misspelt_or_unmarked_hook_is_named():
    with pytest.raises(ar.PluginError, match=r"unknown hook 'attention_backend'. Did you mean 'attention_backends'"):
        registry(SimpleNamespace(attention_backend=ar.hookimpl(lambda: [backend("a")])))
    with pytest.raises(ar.PluginError, match=r"marked with @attn_registry.hookimpl"):
        registry(SimpleNamespace(attention_backends=lambda: [backend("a")]))


def test_built_ins_arrive_through_their_entry_points():
    assert "torch_sdpa" in [each.name for each in ar.Registry().backends]
    assert ar.Registry(installed=False).backends == ar.Registry().plugin_errors == ()
