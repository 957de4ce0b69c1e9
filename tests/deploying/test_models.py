import http.server
import json
import threading
from pathlib import Path

import pytest
from huggingface_hub import close_session, constants

import attn_registry as ar
from attn_registry._cli.main import main
from attn_registry._models import source

MODELS = Path(__file__).with_name("models")
FLUX = {"_class_name": "FluxTransformer2DModel", "num_attention_heads": 24, "attention_head_dim": 128}
ON_THE_HUB = {
    "/org/flux/resolve/main/model_index.json": {"_class_name": "FluxPipeline", "transformer": ["diffusers", "Flux"]},
    "/org/flux/resolve/main/transformer/config.json": FLUX | {"num_layers": 19, "num_single_layers": 38},
}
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
            there = self.path == "/blob" or self.path in ON_THE_HUB
            self.send_response(401 if not known else 200 if there else 307 if "llama" in self.path else 404)
            self.send_header("Location", "/blob")
            self.end_headers()
            self.wfile.write(json.dumps(ON_THE_HUB.get(self.path, LLAMA)).encode())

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


def model(capsys, name, *flags, status=0):
    assert main(["model", str(MODELS / name), "--json", *flags]) == status
    out, err = capsys.readouterr()
    return err if status == 2 else json.loads(out)


def test_a_vision_language_model_has_three_kinds_of_layer(saved, capsys):
    found = explain(capsys, "--model", saved(GEMMA_3), "--form", "decode", "--tp-size", "2")
    keys = ("form", "num_heads", "num_kv_heads", "head_size", "window", "causal")
    assert [(each["component"], each["layers"], *map(each["spec"].get, keys)) for each in found] == [
        ("text", 29, "decode", 4, 2, 256, [1023, 0], True),
        ("text", 5, "decode", 4, 2, 256, None, True),
        ("vision", 12, "dense", 16, 16, 72, None, False),
    ]


def test_a_latent_layer_is_expanded_when_dense_and_absorbed_on_a_cache(capsys):
    flags = ("--form", "dense,prefill", "decode", "--tp-size", "8", "--page-size", "64")
    found = explain(capsys, "--model", str(MODELS / "deepseek-r1"), *flags)
    keys = ("form", "num_heads", "num_kv_heads", "head_size", "head_size_v", "latent", "page_size")
    assert [tuple(map(each["spec"].get, keys)) for each in found] == [
        ("dense", 16, 16, 192, 128, None, None),
        ("prefill", 16, 1, 576, 512, True, 64),
        ("decode", 16, 1, 576, 512, True, 64),
    ]
    assert [ar.Spec(**each["spec"]).softmax_scale for each in found] == pytest.approx([192**-0.5] * 3)


def test_spans_reach_only_the_text_and_only_the_forms_that_take_them(saved, capsys):
    flags = ("--model", saved(GEMMA_3), "--form", "prefill,decode")
    assert "--needs spans" in str(explain(capsys, *flags)[0]["notes"])
    found = explain(capsys, *flags, "--needs", "spans")
    pair = [("prefill", ["spans"]), ("decode", [])]
    assert [(each["spec"]["form"], each["spec"]["needs"]) for each in found] == [*pair, *pair, ("dense", [])]
    assert "--needs spans" not in str(found)


@pytest.mark.parametrize("name", sorted(each.name for each in MODELS.iterdir()))
def test_the_command_counts_the_bytes_that_a_cache_takes(name, capsys):
    found = model(capsys, name)
    assert found["kv_bytes_per_token"] == sum(each["kv_bytes_per_token"] for each in found["layers"]) > 0
    for layer in found["layers"]:
        assert (layer["spec"] is None) == (layer["kind"] == "state")
        if layer["kv_bytes_per_token"]:
            layout = ar.cache_layout(ar.Spec(**layer["spec"]), platform="cpu")
            assert layout.bytes_per_page * layer["count"] == layer["kv_bytes_per_token"] * layout.page_size


@pytest.mark.parametrize(
    ("name", "flags", "size"),
    [
        ("llama-3.1-8b", "--tp-size 4", 32 * 2 * 256 * 2),
        ("llama-3.1-8b", "--tp-size 16 --kv-dtype fp8_e4m3", 32 * 1 * 256),
        ("deepseek-v3.2", "--tp-size 8", 61 * 576 * 2),
    ],
)
def test_ranks_share_kv_heads_but_not_a_latent_cache(name, flags, size, capsys):
    assert model(capsys, name, *flags.split())["kv_bytes_per_token"] == size


@pytest.mark.parametrize(
    ("flags", "page_size", "tokens"),
    [
        ("--platform h100 --memory 1GiB", 16, 8192),
        ("--platform h100 --memory 1gb", 16, 7616),
        ("--platform b200 --memory 1GB --page-size 32", 32, 7616),
        ("--platform mi300x --memory 1GB", 128, 7552),
        ("--platform a100 --memory 50%", 16, 40 * 8192),
        ("--platform a100 --memory .5 --weights 60G --tp-size 2", 16, 10 * 16384),
    ],
)
def test_the_tokens_that_fit_are_whole_pages(flags, page_size, tokens, capsys):
    found = model(capsys, "llama-3.1-8b", *flags.split())["capacity"]
    assert (found["page_size"], found["tokens"]) == (page_size, tokens)


def test_windows_and_chunks_let_more_requests_fit(capsys):
    flags = ("--platform", "h100", "--memory", "64GiB", "--context", "32768", "--page-size", "16")
    # A window of 1,024 can lie on 65 pages. A chunk begins with a page.
    assert model(capsys, "gemma-3-4b", *flags)["capacity"]["requests"] == 2**36 // (4096 * (5 * 32768 + 29 * 65 * 16))
    assert model(capsys, "llama-4-scout", *flags)["capacity"]["requests"] == 2**36 // (4096 * (12 * 32768 + 36 * 8192))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--platform h100 --memory 40", "such as 40GiB or 40GB, or a share"),
        ("--platform h100 --memory 120%", "or a share"),
        ("--platform h100 --memory 100GiB", "h100 has 79.6 GiB"),
        ("--platform sm90 --memory 90%", "memory of sm90 is not known"),
        ("--platform t4 --memory 90% --weights 16GB", "Raise --tp-size"),
        ("--context 4096", "need a budget"),
        ("--tp-size 6", "32 query heads over 8 KV heads are not divisible among 6"),
    ],
)
def test_wrong_use_of_the_command(flags, words, capsys):
    assert words in model(capsys, "llama-3.1-8b", *flags.split(), status=2)


def test_what_we_do_not_model_has_no_size_and_no_backend(saved, capsys):
    path = saved(LLAMA | {"compress_ratios": [0, 4, 128]})
    found = model(capsys, path, "--platform", "h100", "--memory", "1GiB", status=3)
    assert (found["kv_bytes_per_token"], found["capacity"]) == (None, None)
    last = explain(capsys, "--model", path, status=1)[-1]
    assert (last["backend"], "compressed keys" in last["reason"]) == (None, True)


def test_a_model_without_attention_has_only_a_state(saved, capsys):
    path = saved({"model_type": "mamba2", "num_hidden_layers": 48, "num_heads": 128})
    assert [(each["kind"], each["count"]) for each in model(capsys, path)["layers"]] == [("state", 48)]
    assert "no attention layers" in explain(capsys, "--model", path, status=1)[0]["reason"]


def test_the_docs_show_real_output(capsys):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    command, shown = page.split("```text\n$ attn-registry model ")[1].split("```")[0].split("\n", 1)
    assert main(["model", str(MODELS / "gemma-3-4b"), *command.split()[1:]]) == 0
    assert capsys.readouterr().out.replace("─", "").split() == shown.replace("─", "").split()


def test_a_file_that_is_not_json_is_wrong_use(saved, capsys):
    assert "line 2" in model(capsys, saved('{\n"a": }'), status=2)


def test_a_pipeline_is_read_from_its_components_folders(tmp_path, capsys):
    parts = {
        "text_encoder": {
            "model_type": "umt5",
            "architectures": ["UMT5EncoderModel"],
            "num_heads": 64,
            "num_layers": 24,
        },
        "transformer": {"_class_name": "WanTransformer3DModel", "attention_head_dim": 128},
        "vae": {"_class_name": "AutoencoderKLWan", "base_dim": 96, "dim_mult": [1, 2, 4, 4]},
    }
    parts["transformer"] |= {"num_attention_heads": 12, "num_layers": 30}
    index = {"_class_name": "WanPipeline", "transformer_2": [None, None], "scheduler": ["diffusers", "Scheduler"]}
    index |= {name: ["library", "Class"] for name in [*parts, "image_encoder"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    for name, config in parts.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    found = model(capsys, tmp_path)
    assert [
        (*map(each.get, ("component", "kind", "count")), each["spec"]["head_size"]) for each in found["layers"]
    ] == [
        ("transformer", "full", 30, 128),
        ("transformer", "cross", 30, 128),
        ("text_encoder", "full", 24, 64),
        ("vae", "full", 2, 384),
    ]
    assert "the image_encoder part was left out" in found["notes"][0]
    (tmp_path / "transformer/config.json").unlink()
    assert model(capsys, tmp_path, status=3)["unmodelled"] == ["a transformer whose config is not there"]


def test_a_pipeline_on_the_hub(hub, capsys):
    (found,) = explain(capsys, "--model", "org/flux")
    assert (found["component"], found["layers"], found["spec"]["num_heads"]) == ("transformer", 57, 24)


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
    ("name", "variables", "words"),
    [
        ("org/absent", {}, "404"),
        ("org/llama", {"HF_TOKEN": "wrong"}, "needs HF_TOKEN"),
        ("org/llama", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"),
        ("org/slow", {}, "did not give it"),
        ("/no/such/folder", {}, "no file"),
    ],
)
def test_without_a_config_the_assumed_shape_is_named(hub, name, variables, words, monkeypatch, capsys):
    monkeypatch.setattr(source, "TIME_LIMIT_SECONDS", 0.2 if "slow" in name else 30)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", "HF_HUB_OFFLINE" in variables)
    notes = str(explain(capsys, "--model", name)[0]["notes"])
    assert words in notes
    assert "32 query heads" in notes
    assert main(["model", name]) == 2
