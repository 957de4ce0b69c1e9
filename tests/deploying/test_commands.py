"""Finding the server in what people paste, saying when there can be no verdict, and keeping secrets."""

import json
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import attn_registry as ar
from attn_registry._cli.main import main

LLAMA = str(Path(__file__).parent / "models" / "llama-3.1-8b")
FLAGS = [LLAMA, "--block-size", "32"]
SERVE = shlex.join(["vllm", "serve", *FLAGS])
SECRET = "s3cr3t-value"


@pytest.fixture(autouse=True, scope="module")
def _offline():
    """A generated word may land where the model's name belongs."""
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        yield


def check(command, platform="h100", **options):
    return ar.check_deployment(command, platform, **{"env": {}} | options)


def printed(capsys, *words, status=0):
    assert main(["check", "--platform", "h100", *words]) == status
    return "".join(capsys.readouterr())


def pod(**container):
    containers = [{"name": "proxy", "image": "nginx", "args": ["-g"]}, {"name": "server", **container}]
    return {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": containers}}


WRAPPED = [
    SERVE,
    f"CUDA_VISIBLE_DEVICES=0,1 nohup uv run {SERVE} > log 2>&1 &",
    f"srun -N 1 --gres=gpu:8 env A=1 /opt/venv/bin/{SERVE} | tee log",
    f"docker run --gpus all -p 8000:8000 vllm/vllm-openai:v0.35.0 {shlex.join(FLAGS)}",
    f"docker run --entrypoint bash vllm/vllm-openai -c {shlex.quote(f'pip install x && exec {SERVE}')}",
    f"sudo podman run image /bin/sh -lc {shlex.quote('bash -c ' + shlex.quote(SERVE))}",
    json.dumps(["vllm", "serve", *FLAGS]),
]


@pytest.mark.parametrize("line", WRAPPED)
@pytest.mark.parametrize("split", [shlex.split, str, lambda line: [line]], ids=["words", "line", "quoted"])
def test_the_server_is_found(line, split):
    result = check(split(line))
    assert (result.engine, result.launch_args, result.resolved["page_size"], result.warnings) == ("vllm", FLAGS, 32, [])


@pytest.mark.parametrize(
    "manifest",
    [
        pod(image="vllm/vllm-openai:latest", args=FLAGS),
        pod(image="own", command=["vllm", "serve"], args=[LLAMA, "--block-size 32"]),
        pod(image="own", command=["/bin/sh", "-c"], args=[f"set -e\n{SERVE}\n"]),
        {"command": ["vllm", "serve", *FLAGS]},
    ],
)
@pytest.mark.parametrize("form", [dict, json.dumps, yaml.safe_dump])
def test_a_kubernetes_object(manifest, form):
    assert check(form(manifest)).launch_args == FLAGS


def test_a_script_brings_its_variables():
    script = f"""\ufeff#!/bin/bash
        export VLLM_ROCM_USE_AITER=1  # it's faster
        MODEL={LLAMA}; SIZE=32
        echo vllm serve is starting
        vllm serve $MODEL \\
            # the ranks
            -tp 2 --block-size=${{SIZE}} --port $PORT --kv-transfer-config '{{"kv_connector": "Nixl"}}'
        wait"""
    for text in (script, script.replace("\n", "\r\n")):
        result = check(text, "mi300x")
        assert (result.engine_backends["decode"], result.resolved["page_size"]) == ("ROCM_AITER_FA", 32)
        assert result.launch_args[:6] == ["$MODEL", "-tp", "2", "--block-size=${SIZE}", "--port", "$PORT"]


def test_a_container_has_its_own_variables_and_folders():
    run = f"docker run -v {Path(LLAMA).parent}:/models:ro %s vllm/vllm-openai-rocm --model /models/deepseek-r1"
    found = [
        check(run % options, "mi300x", env={"VLLM_ROCM_USE_AITER": "1"}).engine_backends["decode"]
        for options in ("", "-e VLLM_ROCM_USE_AITER", "--env=VLLM_ROCM_USE_AITER=true")
    ]
    assert found == ["TRITON_MLA", "ROCM_AITER_MLA", "ROCM_AITER_MLA"]


def test_the_command_names_the_engine_before_the_caller_does():
    assert [check(each, engine="vllm").engine for each in ("sglang serve", FLAGS)] == ["sglang", "vllm"]
    assert check("--tp 2").engine == "sglang"
    with pytest.raises(ar.AttentionError, match="sglang, vllm"):
        check("", engine="tgi")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("ls -la", "'ls' starts no server"),
        ("vllm bench serve --model x", "starts no server"),
        ("python -m sglang.bench_serving --backend sglang", "starts no server"),
        ("docker run --entrypoint bash vllm/vllm-openai -c true", "starts no server"),
        (f"{SERVE} & {SERVE}", "2 servers"),
        ("args: [a, {", "neither valid YAML"),
        ("args: [&a x, *a]", "aliases"),
        ("vllm serve /no/such/folder --attention-backend FLASHMLA", "cannot be read"),
        ("vllm serve $MODEL", "'$MODEL' is known only"),
        (f"{SERVE} -tp $(nvidia-smi -L | wc -l) -dcp 2", "known only"),
        (f"{SERVE} --trust-remote-code $MORE", "more flags"),
        (f"{SERVE} --dtype '{{{{ .Values.dtype }}}}'", "known only"),
        (f"{SERVE} --kv-cache-dtype-skip-layers 0 1", "bears on attention"),
        (f"{SERVE} -ac.backend_per_kind.sliding_window=TRITON_ATTN", "backend_per_kind"),
        (f"{SERVE} --attention-backend HPC_ATTN", "no rules"),
        (f"VLLM_BATCH_INVARIANT=$X {SERVE}", "known only"),
        ("sglang serve --attention-backend ${BACKEND:-fa3}", "known only"),
        ("sglang serve --enable-hisparse", "bears on attention"),
        ("sglang serve --enable-flashinfer-mla", "does not have it"),
        ("sglang serve --device npu", "another device"),
    ],
)
def test_what_cannot_be_judged_is_unknown(command, words, capsys):
    (result,) = json.loads(printed(capsys, "--json", "--", command, status=3))
    assert (result["verdict"], result["ok"], result["errors"], result["launch_args"]) == ("unknown", False, [], [])
    assert words in " ".join(each["message"] for each in result["unknown"])
    with pytest.raises(ar.AttentionError, match="cannot be judged"):
        check(command).raise_for_errors()


def test_an_error_that_holds_for_any_model_still_fails():
    assert check("sglang serve /no/such/folder --attention-backend fa3", "b200").verdict == "fail"
    assert check("sglang serve $MODEL --page-size 0").verdict == "fail"


def test_a_variable_that_decides_nothing_passes_and_still_expands(capsys):
    table = printed(capsys, "--", "sglang serve --cuda-graph-max-bs $N --port=$PORT")
    assert 'Launch with: --cuda-graph-max-bs-decode "$N" "--port=$PORT"' in table


@pytest.mark.parametrize(
    "flags",
    [
        f"--api-key {SECRET}",
        f"--api_key={SECRET}",
        f"--api-key first {SECRET}",
        f"--hf-token {SECRET}",
        f"""--model-loader-extra-config '{{"s3_secret_access_key": "{SECRET}"}}'""",
        f"--otlp-traces-endpoint https://me:{SECRET}@host/v1",
    ],
)
def test_a_typed_secret_is_masked_in_tables_and_on_request(flags, capsys):
    command = f"{SERVE} {flags} --max-num-batched-tokens 123456"
    assert SECRET in printed(capsys, "--json", "--", command)
    for options in ([], ["--json", "--redact"]):
        text = printed(capsys, *options, "--", command)
        assert (SECRET in text, "***" in text, "123456" in text) == (False, True, True)


@pytest.mark.parametrize(
    ("name", "content", "status"),
    [
        ("server.yaml", f"api-key: {SECRET}\n", 0),
        ("server.json", json.dumps({"api_key": SECRET}), 0),
        ("server.yaml", f"api-key: {SECRET}\ndp-size: 1\nenable-dp-attention: true\n", 0),
        ("server.yaml", f"api-key: *{SECRET}\n", 1),
        ("server.yaml", f"api-key: !{SECRET} x\n", 1),
    ],
)
def test_a_secret_in_a_file_is_never_printed(name, content, status, tmp_path, capsys):
    (tmp_path / name).write_text(content)
    assert SECRET not in printed(capsys, "--json", "--", "--config", str(tmp_path / name), status=status)


@pytest.mark.parametrize(
    "command",
    [
        f"HF_TOKEN={SECRET} {SERVE}",
        f"docker run -e HF_TOKEN={SECRET} vllm/vllm-openai {LLAMA}",
        f"export HF_TOKEN={SECRET}; vllm serve /nowhere/$HF_TOKEN --dtype $HF_TOKEN",
        f"HF_TOKEN={SECRET} ls",
        f"export KEY={SECRET}; {SERVE} --api-key $KEY",
    ],
)
def test_a_secret_in_the_environment_is_never_printed(command):
    assert SECRET not in json.dumps(check(command).to_dict())


@pytest.mark.parametrize("text", ["x " * 20_000, "x" * 2**21, "sglang serve --api-key 'open"], ids=range(3))
def test_a_command_that_cannot_be_cut_is_an_error(text):
    assert [each.code for each in check(text).errors] == ["command"]


def test_vllm_takes_its_model_after_a_flag_too():
    assert check(f"vllm serve --enforce-eager -O3 {LLAMA} -tp 3").errors[0].code == "divisible"


def test_wrong_use_prints_no_secret(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--api-key", SECRET])
    assert SECRET not in capsys.readouterr().err


def test_a_path_with_spaces(tmp_path):
    folder = shutil.copytree(LLAMA, tmp_path / "my models")
    assert check(["vllm", "serve", str(folder)]).ok


PIECES = [
    *("vllm serve", "sglang serve", "sglang generate", "docker run", "vllm/vllm-openai", "bash -c", "-v", "-e", "A=1"),
    *("args:", "command:", "env:", "[", "]", "{", "}", "'", '"', "\\", "\n", "$(", ")", "$X", ";", "#", ">", "-", "--"),
    *("-ac", "-ac.backend", "-ac.flash_attn_version", "--attention-backend", "--hf-overrides.num_attention_heads"),
    *("--component-attention-backends", "-tp", "--kv-cache-dtype", "fp8", "CUSTOM", "attn_registry", "3", "[]", "{}"),
]


@pytest.mark.slow
@settings(max_examples=250)
@given(
    st.sampled_from(["", SERVE, f"sglang serve {LLAMA}"]),
    st.lists(st.sampled_from(PIECES), max_size=7),
    st.sampled_from(["h100", "mi300x", "cpu"]),
)
def test_no_text_gives_a_traceback(start, pieces, platform):
    pieces = [each for each in pieces if start or not each.endswith(("serve", "generate", "openai"))]
    for command in (" ".join([start, *pieces]), [*start.split(), *pieces]):
        json.dumps(check(command, platform).to_dict(redact=True), allow_nan=False)
