"""An outside package's rules go through the same hook as those of the built-in backends."""

import itertools
from types import SimpleNamespace

import pytest

import attn_registry as ar
from attn_registry.rules import Claims, GraphOff, Pages, Refuse, Rule, Serves


def plugin(*rules, backends=()):
    @ar.hookimpl
    def deployment_rules():
        return rules

    @ar.hookimpl
    def attention_backends():
        return backends

    return SimpleNamespace(deployment_rules=deployment_rules, attention_backends=attention_backends)


def check(flags, *plugins, env=None):
    registry = ar.Registry()
    for each in plugins:
        registry.register(each)
    return ar.check_deployment(flags, "h100", env=env or {}, registry=registry)


def ours(*features, **fields):
    capability = ar.Capability(forms=("prefill", "decode"), dtypes="bfloat16", features=("causal", "gqa", *features))
    return ar.Backend(name="ours", hardware="cuda", capabilities=[capability], build="no:where", contract=2, **fields)


@pytest.mark.parametrize(
    ("forced", "explicit", "graph"), [(False, False, "disabled"), (False, True, "full"), (True, True, "disabled")]
)
def test_any_backend_can_turn_a_graph_off(forced, explicit, graph):
    rule = Rule("ours", "graphs", lambda phase: [GraphOff("it syncs", forced)] if phase.name == "decode" else [])
    flags = "--attention-backend ours" + " --cuda-graph-backend-decode full" * explicit
    resolved = check(flags, plugin(rule, backends=[ours("cuda_graph")])).resolved
    assert (resolved["cuda_graph_prefill"], resolved["cuda_graph_decode"]) == ("breakable", graph)


def test_a_backend_that_cannot_be_captured_gets_no_full_graph():
    assert check("--attention-backend ours", ours()).resolved["cuda_graph_decode"] == "disabled"
    assert "cannot be captured" in str(
        check("--attention-backend ours --cuda-graph-backend-decode full", ours()).errors
    )


def test_it_takes_a_rule_to_serve_multi_item_scoring():
    flags, capable = "--enable-mis --attention-backend ours", ours("multi_item")
    assert "requires flashinfer" in str(check(flags, capable).errors)
    assert check(flags, plugin(Rule("ours", "mis", lambda phase: [Serves("--enable-mis")]), backends=[capable])).ok
    assert not check("--enable-mis --attention-backend torch_sdpa").ok


def test_a_claimed_variable_becomes_an_option():
    variable = "SGLANG_SKIP_SOFTMAX_DECODE_THRESHOLD_SCALE_FACTOR"
    rule = Rule("ours", "skip", lambda phase: [Claims(variable, "skip")] if phase.name == "decode" else [])
    result = check(
        "--attention-backend ours", plugin(rule, backends=[ours(options=[ar.Option("skip")])]), env={variable: "3"}
    )
    assert (result.resolved["backend_options"], result.warnings) == ({"ours": {"skip": 3.0}}, [])


def test_the_outcome_does_not_depend_on_the_order_of_registration():
    plugins = [
        plugin(
            Rule("fa3", "site_policy", lambda phase: [Refuse("We keep it out of decode")] * (phase.name == "decode"))
        ),
        plugin(Rule("flashinfer", "pages", lambda phase: [Pages((16, 32), default=16), GraphOff("one reason")])),
        plugin(Rule("fa", "pages", lambda phase: [Pages((32, 64), default=64)]), Rule("absent", "idle", print)),
    ]
    first, *others = (check("", *order) for order in itertools.permutations(plugins))
    assert all(each == first for each in others)
    assert [first.resolved[key] for key in ("prefill_variant", "decode_backend", "page_size")] == [
        "fa3",
        "flashinfer",
        32,
    ]


def test_two_phases_that_share_no_cache_are_refused():
    pages = plugin(Rule("triton", "pages", lambda phase: [Pages((8,), default=8)]))
    flags = "--prefill-attention-backend triton --decode-attention-backend trtllm_mha"
    assert "No page size suits both phases" in str(check(flags, pages).errors)

    heads_first = ar.Capability(forms="decode", dtypes="bfloat16", features=("causal", "gqa"), cache_orders="hnd")
    decoder = ar.Backend(name="ours", hardware="cuda", capabilities=[heads_first], build="no:where")
    flags = "--prefill-attention-backend trtllm_mha --decode-attention-backend ours"
    assert "No cache order suits" in str(check(flags, decoder).errors)


def test_a_broken_rule_rules_out_its_own_backend_and_no_other():
    broken = plugin(Rule("fa3", "oops", lambda phase: 1 / 0))
    assert check("", broken).resolved["decode_backend"] == "flashinfer"
    assert "ZeroDivisionError" in str(check("--attention-backend fa3", broken).errors)
    with pytest.raises(ar.PluginError, match="must give Rule values"):
        check("", plugin("a rule"))
