import json
import subprocess
import sys

import pytest

import attn_registry as ar
from attn_registry._cli.main import main
from imaginary import backend, fleet, registry, spec


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        try:
            found = main([str(each) for each in arguments])
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    with ar.use(registry=fleet()):
        yield run


def test_list_as_json(cli):
    found = cli("list", "--platform", "a100", "--json")
    assert (found["platform"], found["plugin_errors"]) == ("a100", [])
    assert "count as installed" in found["notes"][0]
    by_name = {each["name"]: each for each in found["backends"]}
    assert (by_name["fa"]["status"], by_name["fa"]["reasons"]) == ("available", [])
    assert by_name["trtllm_mha"]["status"] == "unsupported"
    assert set(by_name["trtllm_mha"]["reasons"][0]) == {"code", "message", "hint"}


def test_explain_has_a_flag_for_each_field_and_gives_selects_answer(cli):
    flags = "--form prefill --num-heads 8 --num-kv-heads 2 --head-size 64 --head-size-v 32 --dtype fp16 --no-causal "
    flags += "--scale 0.5 --window 7,none --softcap 30 --page-size 4 --kv-dtype fp8_e4m3 --needs sinks,lse alibi "
    flags += "--backend fa/auto --component vae --role cross --platform h100 --json"
    (found,) = cli("explain", *flags.split())
    fields = {"form": "prefill", "num_heads": 8, "num_kv_heads": 2, "head_size": 64, "head_size_v": 32, "scale": 0.5}
    fields |= {"window": (7, None), "softcap": 30, "page_size": 4, "kv_dtype": "fp8_e4m3", "causal": False}
    layer = spec(**fields, dtype="fp16", needs=("sinks", "lse", "alibi"))
    assert found == ar.select(layer, "fa/auto", "vae", "cross", platform="h100").to_dict()
    assert found.keys() >= {*"platform component spec backend variant pin source reason notes rejected".split()}  # noqa: SIM905


def test_explain_takes_several_forms_and_gives_the_cache_to_the_paged_ones(cli):
    found = cli("explain", "--platform", "h100", "--form", "varlen,decode", "--page-size", "16", "--json")
    assert [(each["spec"]["form"], each["spec"]["page_size"]) for each in found] == [("varlen", None), ("decode", 16)]
    assert "has none" in cli("explain", "--form", "dense,varlen", "--page-size", "16", status=2)


def test_explain_hands_options_to_the_backend(cli):
    def tile(value):
        if value > 64:
            raise ValueError("it must be at most 64")
        return value

    with ar.use(registry=registry(backend("tiled", options=[ar.Option("tile", tile)]))):
        flags = ("explain", "--platform", "cpu", "--backend", "tiled", "--backend-options")
        assert "tiled" in cli(*flags, '{"tiled": {"tile": 32}}')
        assert "at most 64" in cli(*flags, '{"tiled": {"tile": 128}}', status=2)
        assert "is not JSON" in cli(*flags, "{tiled: 1}", status=2)


def test_one_platform_without_a_backend_is_a_negative_verdict(cli):
    found = cli("explain", "--platform", "t4, H100", "--backend", "fa3", "--json", status=1)
    assert [(each["platform"], each["backend"], each["pin"]) for each in found] == [
        ("t4", None, None),
        ("h100", "fa", "fa3"),
    ]
    assert len(cli("explain", "--platform", "all", "--json")) == 31


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("list --platform t4", 0, "fa3 unsupported needs cuda SM80 to SM121, found cuda SM75"),
        ("explain --platform h100 --head-size 72", 0, "fa fa2, fa3: does not implement head size 72, only 32 to 256"),
        ("explain --platform all", 0, "h100 fa (fa3) highest rank (80)"),
        ("explain --platform t4 --backend fa", 1, "Backend No compatible attention backend is available"),
        ("explain --platform t4,h100 --backend fa", 1, "t4 none the request 'fa'"),
    ],
)
def test_tables_fit_80_columns_and_cut_nothing(cli, arguments, status, words):
    text = cli(*arguments.split(), status=status)
    assert max(map(len, text.splitlines())) <= 80
    assert words in " ".join(text.split())
    assert "…" not in text


def test_text_from_users_and_plugins_stays_text(cli):
    with ar.use(registry=registry(backend("odd", summary="[bold red]x[/] :smile: \x1b[2J"))):
        assert r"[bold red]x[/] :smile: \x1b[2J" in cli("list", "--platform", "cpu")
    assert r"[/vae]\r" in cli("explain", "--component", "[/vae]\rx")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("explain --backend fa5", "Invalid attention backend 'fa5'"),
        ("explain --window 256", "write --window 255,0"),
        ("explain --head-size 0", "head_size must be"),
        ("explain --head 64", "unrecognized arguments"),
        ("list --platform h1000", "Did you mean 'h100'"),
        ("list --platform .", "Cannot read the snapshot"),
        ("snapshot -o no/such/folder.json", "Cannot write"),
    ],
)
def test_wrong_use(cli, arguments, message):
    assert message in cli(*arguments.split(), status=2)


def test_a_snapshot_answers_as_its_machine_does(cli, tmp_path):
    path = tmp_path / "box.json"
    path.write_text("old")
    with ar.use(registry=registry(backend("cracked", build="no_such_module:Kernel"))):
        assert cli("snapshot", "--output", path) == ""
        assert cli("snapshot", "--json") == json.loads(path.read_text())
        here, there = (cli("list", "--json", *where)["backends"] for where in ([], ["--platform", path]))
        assert here == there
        assert [each["status"] for each in there] == ["available", "broken"]
        assert cli("explain", "--json", "--platform", path)[0]["backend"] == "torch_sdpa"
    assert "cracked not evaluated" in " ".join(cli("list", "--platform", path).split())
    assert list(tmp_path.iterdir()) == [path]


def test_a_terminal_without_unicode():
    command = [sys.executable, "-m", "attn_registry", "explain", "--component", "vaé", "--platform", "cpu,t4"]
    done = subprocess.run(command, env={"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert r"va\xe9" in done.stdout
