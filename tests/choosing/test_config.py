"""The file that ATTN_REGISTRY_CONFIG names, and deny rules."""

import itertools
import json

import pytest
import torch
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import attn_registry as ar
from attn_registry._machine.named import NAMED_PLATFORMS
from attn_registry._select.config import deny_rules
from attn_registry._select.scope import current_scope
from imaginary import backend, codes, fleet, registry, small, spec

POLICY = """\
backend: fa/auto
components:
  vae: torch_sdpa
deny:
  - backend: fa3
    packages: {imaginary-fa3: "3.0"}
    platform: {sm: 90}
    spec: {head_size: 256}
    reason: garbles long prompts
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    numbers = itertools.count()

    def write(content):
        path = tmp_path / f"policy{next(numbers)}"
        content = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        monkeypatch.setenv("ATTN_REGISTRY_CONFIG", str(path))
        return path

    with ar.use(registry=fleet()):
        yield write


def select(layer=None, platform="h100", **request):
    return ar.select(layer or spec(), platform=platform, **request)


@pytest.mark.parametrize(
    "content",
    [
        POLICY,
        POLICY.replace("\n", "\r\n").encode("utf-8-sig"),
        POLICY.encode("utf-16"),
        POLICY.replace("backend", "Backend").replace("head_size", "HEAD-SIZE").replace("fa3\n", "FA3\n"),
        POLICY.replace('"3.0"', "3.0").replace("90", "'sm_90'").replace("256", "[192, '256']"),
        POLICY.replace("90", "90.0"),
        POLICY.replace("{sm: 90}", "H100") + "backend_options:\nversion: 1\n",
        json.dumps(yaml.safe_load(POLICY), indent="\t"),
    ],
    ids=["plain", "windows", "utf-16", "case", "spellings", "decimal", "named platform", "json"],
)
def test_a_policy_as_people_write_it(config, content):
    config(content)
    assert (select().pin, select().source) == ("fa3", "ATTN_REGISTRY_CONFIG")
    assert select(component="vae").source == "ATTN_REGISTRY_CONFIG[vae]"
    choice = select(spec(head_size=256))
    assert (choice.pin, codes(choice, "fa3")) == ("fa2", ["denied"])
    assert choice.rejected["fa3"][0].message.endswith("sm 90, head_size 256): garbles long prompts")


def test_the_file_comes_last_but_a_deny_rule_beats_every_request(config, monkeypatch):
    config(POLICY)
    monkeypatch.setenv("ATTN_REGISTRY_BACKEND", "triton")
    assert select().backend == "triton"
    with pytest.raises(ar.NoBackendError, match="garbles long prompts"):
        select(spec(head_size=256), backend="fa3")


def test_a_rule_skips_exactly_what_it_names(config):
    rule = {"packages": {"flashinfer": "0.6.7"}, "platform": {"sm": 103}, "reason": "hangs"}
    package = ar.Package("flashinfer-python", checked="0.7.8", module="flashinfer")
    known = ar.Deny("hangs", packages={"flashinfer-python": "0.6.7"}, platform={"sm": 103})
    for rules, deny, words in [([{"backend": "trtllm_mha", **rule}], [], "is denied"), ([], [known], "known fault")]:
        config({"deny": rules})
        made = registry(backend("trtllm_mha", packages=[package], deny=deny))
        for name, version in itertools.product(["b200", "b300"], ["0.6.6", "0.6.7", "0.6.7+cu130"]):
            platform = ar.load_platform(name).replace(packages={"flashinfer-python": version})
            choice, bad = select(platform=platform, registry=made), name == "b300" and version != "0.6.6"
            assert (choice.backend == "torch_sdpa") is bad
            assert ("trtllm_mha" not in ar.available_backends(platform, registry=made)) is bad
            assert not bad or words in choice.rejected["trtllm_mha"][0].message


@pytest.mark.parametrize(
    ("conditions", "denied"),
    [
        ("packages: {torch: 2.130}", False),
        ("packages: {torch: 2.13}", True),
        ("packages: {torch: '>=2.10,<2.13'}", False),
        ("packages: {torch: '*'}", True),
        ("platform: {cudnn: '>=9.19', kind: CUDA, device_name: h100}", True),
        ("platform: {sm: '>=100'}", False),
        ("platform: [mi300x, a100]", False),
        ("spec: {dtype: [fp16, bf16], causal: true, group_size: '>1'}", True),
        ("spec: {features: [window, sinks]}", False),
        ("spec: {features: gqa, form: dense}", True),
        ("spec: {page_size: 16}", False),
    ],
)
def test_conditions(config, conditions, denied):
    config(f"deny:\n- backend: [triton]\n  reason: no\u00a0good\n  {conditions}\n")
    choice = select(spec(causal=True, num_kv_heads=2, window=(3, 0)), backend="triton/auto")
    assert (choice.backend != "triton") is denied


def test_any_installed_package_can_be_named_and_an_absent_one_is_noted(config):
    with ar.use(registry=registry(backend("seven"))):
        config({"deny": [{"backend": "seven", "packages": {"pluggy": ">=1"}, "reason": "r"}]})
        assert select(platform=None).backend == "torch_sdpa"
        config({"deny": [{"backend": "seven", "packages": {"plugy": ">=1"}, "reason": "r"}]})
        assert [note.code for note in select(platform=None).notes] == ["idle_rule"]


def test_options_merge_by_name_and_an_edited_file_is_read_again(config):
    seen, q = [], torch.zeros(1, 1, 2, 8)
    made = registry(
        backend("seven", options=[ar.Option("a"), ar.Option("b")], limits=lambda at: seen.append(at.options))
    )
    path = config("backend_options: {seven: {a: 0.5, b: [1, 2]}}")
    with ar.use(registry=made):
        ar.select(small(), backend_options={"seven": {"b": 3}})
        assert dict(seen[-1]) == {"a": 0.5, "b": 3}
        assert ar.attention(q, q, q).eq(7).all()
        path.write_text("deny: [{backend: seven, reason: retired}]")
        assert not ar.attention(q, q, q).any()


def test_entries_without_effect_get_a_warning(config):
    config({"deny": [{"backend": ["tritn", "sage_attn"], "reason": "r"}]})
    with pytest.warns(ar.AttentionWarning) as caught:
        select()
    assert [str(each.message).partition(": ")[2] for each in caught] == [
        "'tritn' is not a backend here, so its entry has no effect. Did you mean 'triton'?",
    ]


def test_an_empty_file_gets_a_warning_and_an_absent_one_is_an_error(config):
    path = config("# nothing yet\n")
    with pytest.warns(ar.AttentionWarning, match="holds no settings"):
        assert select().source == "automatic"
    path.unlink()
    with pytest.raises(ar.AttentionError, match="Cannot read the ATTN_REGISTRY_CONFIG file"):
        select()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
BAD_FILES = {
    "Did you mean 'components'": "componets: {}",
    "must be a mapping": "- fa",
    "line 2": "backend: fa\n  deny: []",
    "line 2: the key 'deny' is there twice": "deny: []\ndeny: []",
    "the key 'backend' is there twice": '{"backend": "fa", "backend": "triton"}',
    "The key 'backend' is there twice": "backend: fa\nBACKEND: triton",
    "Invalid attention backend 'fa5'": "backend: fa5",
    "does not implement the option 'x'": "backend_options: {fa: {x: 1}}",
    "rule 2 is wrong. A deny rule needs a reason": "deny: [{backend: fa, reason: r}, {backend: fa}]",
    "It needs a backend": "deny: [{reason: r}]",
    "Did you mean 'head_size'": "deny: [{backend: sage_attn, reason: r, spec: {headsize: 1}}]",
    "not a whole number, such as 103": "deny: [{backend: fa, reason: r, platform: {sm: 103.5}}]",
    "not a version range": "deny: [{backend: fa, reason: r, packages: {torch: newest}}]",
    "'sm' has no value": "deny: [{backend: fa, reason: r, platform: {sm: }}]",
    "packages must be a mapping, not None": "deny: [{backend: fa, reason: r, packages: }]",
    "Upgrade attn-registry": "version: 2",
    "could not determine a constructor": "backend: !!python/object/apply:os.getcwd []",
    "aliases expanded": BOMB,
    "with its aliases": "deny: &self [*self]",
    "nests deeper": "[" * 500_000,
    "deeper than 32": "deny: " + "[" * 1000 + "]" * 1000,
    "limit of 1 MiB": "#" * (1 << 21),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(config, message):
    path = config(BAD_FILES[message])
    with pytest.raises(ar.AttentionError, match=message) as caught:
        select()
    assert str(path) in str(caught.value)


WORDS = st.sampled_from("backend components backend_options deny reason packages platform spec sm fa h100 *".split())  # noqa: SIM905
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(-1, 200) | st.floats(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
RULES = st.dictionaries(WORDS, VALUES, max_size=2).map(lambda rest: {"deny": [{"backend": "fa", "reason": "r"} | rest]})


@pytest.mark.filterwarnings("ignore::attn_registry.AttentionWarning")
@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(content=(VALUES | RULES).map(yaml.safe_dump) | st.text("ab:-[]{}&*!<? \n\t\"'0._", max_size=20))
def test_any_file_gives_a_choice_or_our_error(config, content):
    path = config(content)
    try:
        outcome = select().platform.name
    except ar.AttentionError as error:
        outcome = str(error)
    assert "h100" in outcome or path.name in outcome


def denied_on(config, condition):
    config(f"deny:\n- backend: torch_sdpa\n  reason: hangs\n  {condition}\n")
    names = ("a100", "l4", "h100", "b200", "b300", "mi300x")
    rules = deny_rules(current_scope().registry._catalog())
    return [name for name in names if any(rule.matches(NAMED_PLATFORMS[name], spec()) for _, rule in rules)]


@pytest.mark.parametrize(
    ("condition", "platforms"),
    [
        *((f"sm: {each}", ["h100"]) for each in ("90", "9.0", "90.0", "9", "'9.0'", "sm_90a", "SM90")),
        *((f"arch: {each}", ["h100"]) for each in ("sm90", "sm_90", "Hopper", "9.0")),
        *((f"arch: {each}", ["mi300x"]) for each in ("gfx942", "'gfx942:sramecc+:xnack-'", "CDNA3")),
        ("sm: 10.3", ["b300"]),
        ("sm: 10.0", ["b200"]),
        ("sm: 8", ["a100", "l4"]),
        ("sm: '>=8.9,<10'", ["l4", "h100"]),
        ("arch: [blackwell, gfx942]", ["b200", "b300", "mi300x"]),
    ],
)
def test_every_spelling_of_an_architecture_holds(config, condition, platforms):
    assert denied_on(config, f"platform: {{{condition}}}") == platforms


def test_a_condition_in_two_spellings_holds_for_both_values(config):
    with pytest.warns(ar.AttentionWarning, match="'sm' twice"):
        assert denied_on(config, "platform: {sm: 80, SM: 90}") == ["a100", "h100"]


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("platform: {arch: hoper}", "no known architecture"),
        ("platform: {kind: rocm, sm: 90}", "No device meets"),
        ("platform: {arch: gfx942, cuda: '13.0'}", "No device meets"),
        ("platform: {sm: '<80,>90'}", "A comma means 'and'"),
        ("packages: {torch: '>=2.14,<2.13'}", "A comma means 'and'"),
        ("platform: {cudnn: 92000}", "not the number"),
        ("spec: {form: dense, page_size: 16}", "have a page_size"),
    ],
)
def test_a_rule_that_can_never_hold_is_warned_about(config, condition, words):
    with pytest.warns(ar.AttentionWarning, match=f"Deny rule 1 .* never holds.*{words}"):
        assert denied_on(config, condition) == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- &a " + "x" * 100_000 + "\n" + "- *a\n" * 12_000, "characters with its aliases"),
        ("deny:\n- backend: fa\n  reason: r\n  packages: [&a " + "x" * 20_000 + ", *a" * 50 + "]", "must be a mapping"),
        ("version: 1" + ":1" * 100_000, "digits"),
        ("version: 0x" + "f" * 100_000, "digits"),
        ("backend: " + "x" * 500_000, "xxx"),
    ],
    ids=["aliases", "message", "sexagesimal", "hexadecimal", "name"],
)
def test_a_file_that_would_swell_is_refused_in_few_words(config, text, words):
    config(text)
    with pytest.raises(ar.AttentionError, match=words) as caught:
        select()
    assert len(str(caught.value)) < 2500


def test_repeated_names_make_one_rule_and_few_warnings(config):
    absent = [f"absent{number}" for number in range(100)]
    config({"deny": [{"backend": ["fa"] * 2000 + absent, "platform": ["l4", "h100"] * 1000, "reason": "hangs"}]})
    with pytest.warns(ar.AttentionWarning) as caught:
        assert select().backend != "fa"
    assert len(caught) == 11
    assert "90 more warnings" in str(caught[-1].message)
    assert len(deny_rules(current_scope().registry._catalog())) == 1
