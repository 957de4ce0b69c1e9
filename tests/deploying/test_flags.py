import argparse
import json
import shlex
from unittest import mock

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import attn_registry as ar
from attn_engines.sglang.flags import SERVER_FLAGS as FLAGS
from attn_engines.sglang.flags import SKIP_SOFTMAX
from attn_registry._cli.main import main
from attn_registry._machine.named import NAMED_PLATFORMS


@pytest.fixture(autouse=True, scope="module")
def _offline():
    """A generated word may land where the model's name belongs."""
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        yield


def check(flags, platform="h100", **options):
    return ar.check_deployment(flags, platform, **{"env": {}} | options)


def said(problems):
    return "\n".join(map(str, problems))


def test_every_error_comes_at_once_with_a_flag_that_works():
    result = check("--attention-backend trtllm_mha --page-size big --dcp-size 3 --tp 8 --disaggregation-mode x", "a100")
    flags = {"--attention-backend", "--page-size", "--dcp-size", "--disaggregation-mode"}
    assert {each.flag for each in result.errors} == flags
    assert "Use --attention-backend flashinfer" in said(result.errors)
    assert "Use --dcp-size 1, 2, 4 or 8" in said(result.errors)
    assert result.launch_args == []
    with pytest.raises(ar.AttentionError, match="cannot run on a100"):
        result.raise_for_errors()


@pytest.mark.parametrize(
    ("platform", "flags", "change"),
    [
        ("b200", "--page-size 1", ("--page-size", 1, 64)),
        ("h100", "--attention-backend fa3 --kv-cache-dtype fp8_e5m2", ("--attention-backend", "fa3", "triton")),
        ("a100", "--enable-mis --cuda-graph-backend-decode full", ("--cuda-graph-backend-decode", "full", "disabled")),
        ("a100", "--enable-mis --chunked-prefill-size 512", ("--chunked-prefill-size", 512, -1)),
        ("t4", "--dtype bfloat16", ("--dtype", "bfloat16", "float16")),
    ],
)
def test_an_override_is_a_change_and_a_warning_or_under_strict_an_error(platform, flags, change):
    result, strict = check(flags, platform), check(flags, platform, strict=True)
    assert result.ok
    assert change in [(each.flag, each.old, each.new) for each in result.changes if each.reason]
    assert [each.code for each in (result.warnings[0], *strict.errors)] == ["overridden"] * 2


def test_a_changed_default_is_no_error_even_under_strict():
    result = check("--kv-cache-dtype fp8_e5m2 --dcp-size 2 --tp 8", strict=True)
    assert result.ok
    assert {("fa3", "triton"), ("breakable", "disabled")} == {(each.old, each.new) for each in result.changes}


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("--attention-backend fa", "--attention-backend fa3"),
        ("--attention-backend SDPA", "--attention-backend torch_native"),
        ("--attention_backend triton", "--attention-backend triton"),
        ("--disaggregation-mode Prefill", "--disaggregation-mode prefill"),
        ("--dtype fp16", "--dtype float16"),
        ("--disable-cuda-graph", "--disable-prefill-cuda-graph --disable-decode-cuda-graph"),
        ("--cuda-graph-max-bs 64", "--cuda-graph-max-bs-decode 64"),
        ("--tp 8 --dp 8 --enable-dp-attention", "--tp 8 --attn-dp-size 8"),
        ("--enable-flashinfer-allreduce-fusion", "--flashinfer-allreduce-fusion-backend auto"),
        ("--mamba-scheduler-strategy auto", "--mamba-radix-cache-strategy auto"),
        ("--enable-mis", "--attention-backend flashinfer"),
        ("\u2013page-size 16", "--page-size 16"),
    ],
)
def test_flags_that_would_not_start_the_server_are_respelt_with_a_warning(typed, wanted):
    result = check(typed)
    assert wanted in " ".join(result.launch_args)
    assert "launch_args" in said(result.warnings)
    assert check(result.launch_args).warnings == []


@pytest.mark.parametrize(
    "program",
    [
        "python -m sglang.launch_server",
        "CUDA_VISIBLE_DEVICES=0,1 nohup python3 -u -m sglang.launch_server",
        "sglang serve",
        "docker run --gpus all --shm-size 32g -p 30000:30000 image /opt/bin/sglang serve",
    ],
)
@pytest.mark.parametrize("split", [shlex.split, str, lambda line: [line]], ids=["words", "line", "quoted"])
def test_a_pasted_command_works(program, split):
    result = check(
        split(f"{program} --tp 2 \\\n  --host 0.0.0.0 --page-size=16 \\\n --trust-remote-code --random-seed -1")
    )
    assert (result.resolved["tp_size"], result.resolved["page_size"], result.warnings) == (2, 16, [])
    assert result.not_checked == ["--host", "--trust-remote-code", "--random-seed"]
    assert " ".join(result.launch_args) == "--tp 2 --host 0.0.0.0 --page-size=16 --trust-remote-code --random-seed -1"


def test_a_pasted_line_brings_its_variables_and_leaves_its_redirections():
    line = f"{SKIP_SOFTMAX['prefill']}=2 sglang serve --attention-backend trtllm_mha > log 2>&1 &"
    assert check(line, "b200").resolved["backend_options"] == {"trtllm_mha": {"skip_softmax_prefill": 2.0}}
    assert not check(line, "rtx5090").ok


@pytest.mark.parametrize(
    ("platform", "flags", "binds"),
    [("b200", "", True), ("h100", "", False), ("h100", "--attention-backend trtllm_mha", False)],
)
def test_skip_softmax_binds_only_a_phase_that_claims_it(platform, flags, binds):
    result = check(flags, platform, env={SKIP_SOFTMAX["decode"]: "0.5"})
    assert result.ok
    assert [each.code for each in result.warnings] == ["approximate" if binds else "no_effect"]
    assert bool(result.resolved["backend_options"]) is binds


@pytest.mark.parametrize("typed", ["--atention-backend", "--page-sizes", "--kv-cache-type"])
def test_a_flag_that_is_nearly_ours_is_pointed_out(typed):
    assert "Did you mean --" in said(check([typed, "x"]).warnings)
    assert (check([typed, "x"]).verdict, check([typed, "x"], strict=True).verdict) == ("unknown", "fail")


def test_an_unambiguous_prefix_is_the_flag():
    result = check("--attention-back triton")
    assert (result.engine_backends["decode"], result.launch_args) == ("triton", ["--attention-back", "triton"])


@pytest.mark.parametrize("typed", ["--triton-attention-num-kv-splits", "--ep-size", "--max-total-tokens", "--port"])
def test_the_servers_other_flags_are_only_listed(typed):
    assert (check([typed, "2"]).warnings, check([typed, "2"]).not_checked) == ([], [typed])


@pytest.mark.parametrize(
    ("platform", "flags", "words"),
    [
        ("h100", "--page-size 0", "must be >= 1"),
        ("h100", "--attn-cp-size 0", "must be >= 1"),
        ("h100", "--page-size", "has none"),
        ("h100", "--cuda-graph-config {", "must be JSON"),
        ("h100", """--cuda-graph-config '{"decode": {"max_bs": "x"}}'""", "decode.max_bs must be a whole number"),
        ("h100", "--kv-cache-dtype fp8", "fp8_e4m3"),
        ("h100", "--kv-cache-dtype bf16 --dtype half", "has the model's dtype"),
        ("h100", "--attention-backend aiter", "aiter needs rocm"),
        ("h100", "--attention-backend cudnn_sdpa", "does not implement the decode form"),
        ("h100", "--tp 8 --dp 3 --enable-dp-attention", "divisible by dp_size 3"),
        ("h100", "--tp 8 --dcp-size 2 --enable-prefill-cp", "excludes"),
        ("h100", "sglang serve --attention-backend fa2", "attn_registry with ATTN_REGISTRY_BACKEND=fa2"),
        ("h100", "sglang serve --page-size 16 32", "'32' is left over"),
        ("a100", "--attention-backend fa2 --page-size 16", "Use --page-size 256"),
        ("a100", "--component-attention-backends vae=trtllm_mha", "component 'vae'"),
        ("a100", "--component-attention-backends vae", "component=backend"),
        ("mi300x", "--attention-backend flashinfer", "Use --attention-backend aiter, or drop"),
    ],
)
def test_more_errors(platform, flags, words):
    assert words in said(check(flags, platform).errors)


@pytest.mark.parametrize(
    ("platform", "flags", "resolved"),
    [
        ("t4", "", {"dtype": "float16", "chunked_prefill_size": 2048}),
        ("rtx5090", "--attention-backend fa", {"decode_variant": "fa4", "chunked_prefill_size": 4096}),
        ("mi300x", "", {"decode_backend": "aiter", "cuda_graph_prefill": "disabled", "chunked_prefill_size": 16384}),
        ("a100", "--attention-backend fa2", {"page_size": 256}),
        ("h100", "--page-size 48 --disaggregation-mode decode", {"page_size": 48}),
        ("h100", "--pp 2", {"cuda_graph_prefill": "disabled"}),
        ("h100", "--disaggregation-mode prefill --cuda-graph-max-bs-decode 8", {"cuda_graph_decode": "disabled"}),
        ("h100", "--disaggregation-mode prefill", {"load_balance_method": "follow_bootstrap_room"}),
        ("b200", "--tp 8 --dcp-size 2", {"dcp_comm_backend": "fi_a2a"}),
        ("h100", "--component-attention-backends.vae fa3", {"component_attention_backends": {"vae": "fa3"}}),
    ],
)
def test_more_results(platform, flags, resolved):
    result = check(flags, platform)
    assert result.ok
    assert resolved.items() <= result.resolved.items()


def test_graph_keys_have_their_precedence_whatever_the_order():
    flags = [["--cuda-graph-config", '{"decode": {"bs": [1, 8]}}'], ["--cuda-graph-bs-decode", "2", "4"]]
    flags += [["--cuda-graph-max-bs-decode", "64"]]
    for order in (flags, flags[::-1]):
        graph = check([word for each in order for word in each]).resolved["cuda_graph_config"]["decode"]
        assert graph == {"backend": "full", "bs": [1, 8], "max_bs": 8}
    assert {"full", "breakable", "disabled"} < set(ar.ALLOWED_BACKENDS_PER_PHASE["decode"])


def test_a_runners_parser_gives_the_same_result():
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", default="float16")
    ar.add_cli_args(parser)
    words = ["--tp", "8", "--dcp-size", "2", "--no-dcp-replicate-q-proj", "--cuda-graph-bs-decode", "1", "2"]
    assert check(parser.parse_args(words)).resolved == check([*words, "--dtype", "float16"]).resolved
    # A runner runs the registered backends, and SGLang its own.
    assert check(parser.parse_args([]), "mi300x").resolved["decode_backend"] == "triton"
    sharded = parser.parse_args([*words, "--decode-attention-backend", "trtllm_mha"])
    assert "log-sum-exp" in said(check(sharded).errors)
    assert len(check(parser.parse_args(["--page-size", "x", "--attention-backend", "y"])).errors) == 2
    assert check({"page-size": 16, "enable_mis": False}).resolved == check("--page-size 16").resolved


YAML = (
    "attention-backend: triton\npage-size: 16\nenable-mis: false\nport: 80\ncuda-graph-config:\n  decode: {max_bs: 8}\n"
)


@pytest.mark.parametrize(
    "content",
    [
        YAML.encode(),
        YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.upper().replace("-", "_").encode(),
        (YAML.replace("16", '"16"') + "disaggregation-mode: null\ndtype:\n").encode(),
        b'{\n\t"attention_backend": "triton", "page_size": 16.0, "port": 80,'
        b'\n\t"cuda-graph-config": {"decode": {"max_bs": 8}}}',
    ],
)
def test_a_config_file_as_people_save_it(content, tmp_path):
    (tmp_path / "server.yaml").write_bytes(content)
    typed = check("""--attention-backend triton --page-size 16 --cuda-graph-max-bs-decode 8 --port 80""")
    result = check([f"--config={tmp_path / 'server.yaml'}"])
    assert result.resolved == typed.resolved == check(result.launch_args).resolved
    assert check(result.launch_args).warnings == []
    both = check(["--page-size", "32", "--port", "81", "--config", str(tmp_path / "server.yaml")])
    assert (both.resolved["page_size"], "80" in both.launch_args) == (32, False)
    assert both.launch_args[:4] == ["--page-size", "32", "--port", "81"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("page-size: 16\n  dtype: half\n", "line 2"),
        ("- a\n", "must map flags to values"),
        ("page-size: [1]\n", "server.yaml: page_size must be a whole number"),
        ("#" * (2**20 + 1), "1 MiB"),
        ("[" * 100_000, "nests deeper"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "aliases"),
    ],
    ids=range(6),
)
def test_a_bad_config_file_is_an_error_with_its_cause(content, words, tmp_path):
    (tmp_path / "server.yaml").write_text(content)
    assert words in said(check(["--config", str(tmp_path / "server.yaml")]).errors)


def test_the_command_line_shows_users_text_as_text(capsys):
    assert main(["check", "--platform", "a100,h100", "--", "--dtype", "[red]\x1b[2J"]) == 1
    printed = capsys.readouterr().out
    assert (printed.count("[red]"), "\x1b" in printed) == (2, False)
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--page-size", "16"])
    assert "after --" in capsys.readouterr().err


def test_an_empty_config_file_gets_a_warning(tmp_path):
    (tmp_path / "server.yaml").touch()
    result = check(["--config", str(tmp_path / "server.yaml")])
    assert (result.ok, "holds no flags" in said(result.warnings)) == (True, True)


# The two that name files have tests of their own.
NAMES = [flag.name for flag in FLAGS if flag.key not in ("model_path", "config")]
JUNK = st.text(max_size=6) | st.sampled_from(["-1", "0", "1e9", "9" * 5000, "[", "{}", "null", "--", "fa/auto", "a=b"])
GOOD = {
    "attention_backend": [
        "fa",
        "fa2",
        "fa3",
        "FA4",
        "triton",
        "flashinfer",
        "trtllm_mha",
        "sdpa",
        "auto",
        "xqa/triton",
    ],
    "component_attention_backends": ["vae=fa", "a.cross=triton/auto"],
    "kv_cache_dtype": ["auto", "bf16", "fp8_e4m3", "fp8_e5m2"],
    "dtype": ["auto", "half", "bf16", "float32"],
    "cuda_graph_config": ['{"decode": {"bs": [1, 4]}}', '{"prefill": {"backend": "full", "max_seq_len": 9}}'],
    "cuda_graph_backend": ["full", "Breakable", "disabled", "tc_piecewise"],
    "disaggregation_mode": ["null", "prefill", "decode"],
    "load_balance_method": ["auto", "total_tokens"],
    "dcp_comm_backend": ["ag_rs", "a2a"],
    "page_size": ["1", "16", "64", "128", "256"],
    "tp_size": ["8"],
    "speculative_algorithm": ["EAGLE", "ngram"],
    "speculative_eagle_topk": ["1", "4"],
}


def plausible(flag):
    if flag.read.__name__ == "switch":
        return st.just([flag.name])
    values = next((values for part, values in GOOD.items() if part in flag.key), ["1", "2", "512"])
    return st.sampled_from(values).map(lambda value: [flag.name, value])


PLAUSIBLE = st.one_of([plausible(flag) for flag in FLAGS if flag.name in NAMES])
ANYTHING = st.lists(st.sampled_from(NAMES) | JUNK | JUNK.map("--x{}".format), max_size=3)
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | JUNK,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["decode", "backend", "bs"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def assert_checks_again(result, platform, env):
    json.dumps(result.to_dict(), allow_nan=False)
    if result.ok:
        again = check(result.launch_args, platform, env=env)
        assert (again.errors, again.resolved, again.launch_args) == ([], result.resolved, result.launch_args)
        assert "overridden" not in [each.code for each in again.warnings]


@pytest.mark.slow
@settings(max_examples=300)
@given(
    st.lists(PLAUSIBLE | PLAUSIBLE | ANYTHING, max_size=5),
    st.sampled_from(list(NAMED_PLATFORMS)),
    st.dictionaries(st.sampled_from(list(SKIP_SOFTMAX.values())), st.sampled_from(["", "0", "2", "nan"]), max_size=1),
)
@example([["\x00"], ["--page-size", "\u00b2"]], "h100", {})
def test_no_flags_give_a_traceback_and_launch_args_check_again_to_the_same(parts, platform, env):
    assert_checks_again(check([word for part in parts for word in part], platform, env=env), platform, env)


@pytest.mark.slow
@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(st.sampled_from([name[2:] for name in NAMES]) | JUNK, JSON, max_size=3).map(json.dumps)
    | st.binary(max_size=30)
)
def test_no_file_gives_a_traceback(tmp_path, content):
    (tmp_path / "any.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert_checks_again(check(["--config", str(tmp_path / "any.yaml")]), "h100", {})
