import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attn_registry as ar
from imaginary import codes, fleet, spec

# Users keep such files. This one must open in every release, so it is never edited.
VERSION_1 = Path(__file__).with_name("snapshot_v1.json")
TEXT = VERSION_1.read_text()


def test_version_1_opens_whole():
    for index, device in enumerate(json.loads(TEXT)["devices"]):
        found = ar.load_platform(f"{VERSION_1}:{index}").to_dict()
        assert found == found | device | {"name": f"{VERSION_1}:cuda:{index}", "source": "snapshot"}


def test_a_snapshot_speaks_only_of_what_its_machine_has():
    choice = ar.select(spec(), platform=f"{VERSION_1}:1", registry=fleet())
    assert (choice.pin, codes(choice, "fa3"), codes(choice, "triton")) == (
        "fa2",
        ["missing_package"],
        ["missing_plugin"],
    )
    assert codes(choice, "house_kernel") == ["not_evaluated"]
    assert ar.list_backends(VERSION_1)[-1].reasons[0].message.startswith("not evaluated")


def test_a_whole_snapshot_means_all_of_its_devices():
    assert ar.select(spec(), platform=VERSION_1, registry=fleet()).backend == "torch_sdpa"
    with pytest.raises(ar.AttentionError, match="The devices differ"):
        ar.load_platform(VERSION_1)
    with pytest.raises(ar.AttentionError, match=r"no device 'cuda:2'.*only cuda:0 and cuda:1"):
        ar.load_platform(f"{VERSION_1}:2")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "box.json").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert ar.load_platform(f"{tmp_path}/box.json:1").sm == 90


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (TEXT[:200].encode(), r"is not JSON \(line 7"),
        (b"[" * 100_000, "is not a snapshot"),
        (b" " * (1 << 21), "limit of 1 MiB"),
        (b"\x80\x81\x82\x83", "not UTF-8"),
        (TEXT.replace('"version": 1', '"version": 2').encode(), "format version 2.*Upgrade"),
        (TEXT.replace('"sm": 90', '"sm": "90"').encode(), '"sm" cannot be "90"'),
        (TEXT.replace('"kind": "cuda"', '"kind": "tpu"').encode(), "damaged: Invalid platform kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "box.json").write_bytes(content)
    with pytest.raises(ar.AttentionError, match=message):
        ar.load_platform(tmp_path / "box.json")


@given(
    key=st.sampled_from(list(json.loads(TEXT)["devices"][0])),
    value=st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(max_size=3),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
        max_leaves=3,
    ),
)
def test_any_damage_gives_an_answer_or_our_error(tmp_path_factory, key, value):
    data = json.loads(TEXT)
    data["devices"][0][key] = value
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(data))
    try:
        outcome = str(ar.select(spec(), platform=path, registry=fleet()))
    except ar.AttentionError as error:
        outcome = str(error)
    assert "damaged.json" in outcome


def test_named_platforms():
    assert ar.load_platform(" RTX-4090").sm == 89
    with pytest.raises(ar.AttentionError, match=r"Unknown platform 'h10'.*Did you mean 'h100'"):
        ar.load_platform("h10")
