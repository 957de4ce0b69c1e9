import http.server
import json
import threading

import pytest
from huggingface_hub import close_session, constants
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import attn_registry as ar
from attn_registry._cli.main import main
from attn_registry._models import source

LLAMA = {"model_type": "llama", "num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}
# As published: a nested config has only what differs from its class's defaults.
GEMMA_3 = {
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {"hidden_size": 2560, "model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024},
    "vision_config": {"hidden_size": 1152, "model_type": "siglip_vision_model", "num_attention_heads": 16},
}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return str(tmp_path)

    return save


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub on the loopback interface, with an empty cache. It has org/llama, behind a redirect and a token."""
    stop = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "slow" in self.path:
                stop.wait()
                return
            known = self.headers["Authorization"] == "Bearer secret"
            self.send_response(
                401 if not known else 200 if self.path == "/blob" else 307 if "llama" in self.path else 404
            )
            self.send_header("Location", "/blob")
            self.end_headers()
            self.wfile.write(json.dumps(LLAMA).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_TOKEN", "secret")
        monkeypatch.setenv("no_proxy", "*")
        # The library reads the other variables once, when it is imported.
        url = f"http://127.0.0.1:{server.server_port}" + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        close_session()
        yield server
        close_session()
        stop.set()
        server.shutdown()


def explain(capsys, *flags, status=0):
    assert main(["explain", "--platform", "h100", "--json", *flags]) == status
    return json.loads(capsys.readouterr().out)


def check(model, *flags, platform="h100", **options):
    return ar.check_deployment(["--model-path", model, *flags], platform, env={}, **options)


def test_a_vision_language_model_has_three_kinds_of_layer(saved, capsys):
    found = explain(capsys, "--model", saved(GEMMA_3), "--form", "decode", "--tp-size", "2")
    keys = ("form", "num_heads", "num_kv_heads", "head_size", "window", "causal")
    assert [(each["component"], each["layers"], *map(each["spec"].get, keys)) for each in found] == [
        ("text", 29, "decode", 4, 2, 256, [1023, 0], True),
        ("text", 5, "decode", 4, 2, 256, None, True),
        ("vision", 12, "dense", 16, 16, 72, None, False),
    ]
    assert check(saved(GEMMA_3)).resolved["cuda_graph_prefill"] == "disabled"
    refused = check(saved(GEMMA_3), "--component-attention-backends", "vision=flashinfer")
    assert "head size 72" in str(refused.errors)


@pytest.mark.parametrize(
    ("name", "platform", "backend"),
    [("Gemma2Config", "b200", "fa"), ("GptOssConfig", "a100", "triton"), ("GptOssConfig", "b200", "trtllm_mha")],
)
def test_a_soft_cap_or_sinks_move_the_choice(name, platform, backend, saved):
    import transformers

    model = saved(getattr(transformers, name)().to_json_string())
    assert check(model, platform=platform).resolved["decode_backend"] == backend
    assert check(model, "--attention-backend", "trtllm_mha", platform="b200").ok is (name == "GptOssConfig")


def test_an_encoder_decoder_is_refused_where_the_server_would(saved):
    from transformers import WhisperConfig

    model = saved(WhisperConfig().to_json_string())
    assert check(model).ok
    assert "encoder-decoder" in str(check(model, "--attention-backend", "triton").errors)


def test_heads_must_divide_among_the_ranks(saved):
    assert check(saved(LLAMA), "--tp", "16").ok
    assert "64 query heads over 8 KV heads are not divisible among 6" in str(check(saved(LLAMA), "--tp", "6").errors)


def test_an_unknown_model_type_is_read_with_a_warning(saved):
    assert [each.code for each in check(saved(LLAMA | {"model_type": "new"})).warnings] == ["unknown_model"]


def test_a_malformed_config_is_an_error(saved):
    assert "line 2" in str(check(saved('{\n"a": }')).errors)
    assert "num_attention_heads must be a whole number" in str(
        check(saved(LLAMA | {"num_attention_heads": "x"})).errors
    )


def test_a_hub_name_is_fetched_unless_it_is_in_the_cache(hub, tmp_path, capsys):
    assert explain(capsys, "--model", "org/llama")[0]["spec"]["num_heads"] == 64
    repository = tmp_path / "models--org--llama"
    for name, text in (
        ("refs/main", "abc"),
        ("snapshots/abc/config.json", json.dumps(LLAMA | {"num_attention_heads": 16})),
    ):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    assert explain(capsys, "--model", "org/llama")[0]["spec"]["num_heads"] == 16


@pytest.mark.parametrize(
    ("model", "variables", "words"),
    [
        ("org/absent", {}, "404"),
        ("org/llama", {"HF_TOKEN": "wrong"}, "needs HF_TOKEN"),
        ("org/llama", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"),
        ("org/slow", {}, "did not give it"),
        ("/no/such/folder", {}, "no file"),
    ],
)
def test_without_a_config_the_assumed_shape_is_named(hub, model, variables, words, monkeypatch, capsys):
    monkeypatch.setattr(source, "TIME_LIMIT_SECONDS", 0.2 if "slow" in model else 30)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", "HF_HUB_OFFLINE" in variables)
    (warning,) = check(model).warnings
    assert words in warning.message
    assert "32 query heads" in warning.message
    assert not check(model, strict=True).ok
    assert "32 query heads" in str(explain(capsys, "--model", model)[0]["notes"])


KEYS = [*LLAMA, "head_dim", "sliding_window", "layer_types", "num_hidden_layers", "query_pre_attn_scalar", "dtype"]
KEYS += ["attn_logit_softcapping", "is_encoder_decoder", "use_sliding_window", "max_window_layers", "text_config"]
VALUES = st.sampled_from(
    [None, True, 0, -1, 3, 10**30, 1e308, float("nan"), "x", "modernbert", "t5", [], [{}], {}, LLAMA]
)


@pytest.mark.slow
@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=4))
def test_no_config_gives_a_traceback(saved, changes):
    json.dumps(check(saved(LLAMA | changes)).to_dict())
