"""Both engines, each in processes of its own: they read their hardware from the environment when they are imported."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import transformers

import checkpoints
import launch

pytestmark = pytest.mark.slow

COMMANDS = {
    "vllm": """vllm serve {model} --attention-backend CUSTOM --enforce-eager --max-num-batched-tokens 32 --block-size 16
        --max-model-len 128 --max-num-seqs 4 --kv-cache-memory-bytes 50000000 --gpu-memory-utilization 0.1
        --enable-prompt-tokens-details --compilation-config.custom_ops+ none""",
    "sglang": """sglang serve --model-path {model} --attention-backend attn_registry --device cpu
        --chunked-prefill-size 32 --disable-overlap-schedule --grammar-backend none --max-total-tokens 1024
        --enable-cache-report""",
}
STORY = (
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick, polished the great lens and wrote the "
    "weather in his book. One night in November a storm came up from the south, and through the rain he saw"
)


@pytest.mark.parametrize("engine", COMMANDS)
def test_cases_inside(engine):
    files = sorted(launch.HERE.glob(f"{engine}_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", *files]
    assert subprocess.run(command, env=launch.environment(engine)).returncode == 0


@contextlib.contextmanager
def server(engine, model, log):
    """Gives its address, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program, *flags = (word.format(model=model) for word in COMMANDS[engine].split())
    command = [f"{sys.prefix}/bin/{program}", *flags, "--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as out:
        process = subprocess.Popen(command, env=launch.environment(engine), stdout=out, stderr=out, process_group=0)
    try:
        deadline = time.monotonic() + 900
        while not healthy(address := f"http://127.0.0.1:{port}"):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        yield address
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def fetch(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as reply:
        return reply.read()


def healthy(address):
    with contextlib.suppress(OSError):
        return fetch(f"{address}/health") is not None
    return False


@pytest.mark.parametrize("engine", COMMANDS)
def test_the_server_completes_as_transformers_does_with_chunks_and_a_prefix_hit(engine, tmp_path):
    folder = launch.smollm2()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    with server(engine, folder, log := tmp_path / "log") as address:
        for prompt, least_cached in ((STORY, 0), (f"{STORY} a small boat that", 32)):
            body = {"model": folder, "prompt": prompt, "max_tokens": 6, "temperature": 0}
            reply = json.loads(fetch(f"{address}/v1/completions", body))
            tokens = tokenizer(reply["choices"][0]["text"]).input_ids
            assert len(tokens) == 6
            checkpoints.assert_greedy(model, tokenizer(prompt).input_ids, tokens)
            assert (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0) >= least_cached
    for form in ("prefill", "decode"):
        assert (
            len(re.findall(rf"Attention backend cpu_\w+ \({form} float32, 9 over 3 .*: highest rank", log.read_text()))
            == 1
        )
