"""The file of measurements: where it is, and all that can happen to it."""

import json
import os
import pickle
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attn_registry as ar
from attn_registry._data.measurements import Measurement
from attn_registry._select.stored import _read
from imaginary import fleet
from runs import CARD, SPEC, run, text

WINS = run(fa3=2, triton=1)


def pin(**settings):
    with ar.use(registry=fleet(), **settings):
        return ar.select(SPEC, platform=CARD).pin


def tuning(*runs):
    return ar.Tuning(CARD, tuple(map(Measurement.from_dict, runs)), None)


def stored(path):
    return json.loads(path.read_text())["measurements"]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    monkeypatch.delenv("ATTN_REGISTRY_MEASUREMENTS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "attn-registry" / "measurements.json"


def test_the_users_cache_is_read_unless_a_switch_says_otherwise(cached, tmp_path, monkeypatch):
    assert pin() == "fa3"
    tuning(WINS).save(cached)
    assert (pin(), pin(measurements=False)) == ("triton", "fa3")
    (tmp_path / "fleet.yaml").write_text("measurements: off")
    monkeypatch.setenv("ATTN_REGISTRY_CONFIG", str(tmp_path / "fleet.yaml"))
    assert pin() == "fa3"
    monkeypatch.setenv("ATTN_REGISTRY_MEASUREMENTS", str(cached))
    assert pin() == "triton"
    monkeypatch.setenv("ATTN_REGISTRY_MEASUREMENTS", " OFF ")
    assert (pin(), pin(measurements=True)) == ("fa3", "triton")


def test_a_layer_that_is_unpickled_elsewhere_does_not_miss_the_cache(cached):
    tuning(WINS).save(cached)
    pickled = pickle.dumps(ar.Attention(SPEC))
    cached.unlink()
    ar.bind(layer := pickle.loads(pickled), "cpu")
    assert layer.selection.pin == "torch_sdpa"


def test_a_config_file_names_a_file_beside_itself(cached, tmp_path, monkeypatch):
    (tmp_path / "fleet.yaml").write_text("measurements: h100.json")
    (tmp_path / "h100.json").write_bytes(text(WINS).replace(", ", ",\r\n").encode("utf-16"))
    monkeypatch.setenv("ATTN_REGISTRY_CONFIG", str(tmp_path / "fleet.yaml"))
    assert pin() == "triton"


def test_format_version_1_opens_whole():
    path = Path(__file__).with_name("measurements_v1.json")
    card = CARD.replace(device_name="NVIDIA H100", torch="2.13.0", cuda="13.0", cudnn="9.20.0")
    with ar.use(registry=fleet(), measurements=path):
        assert ar.select(SPEC, platform=card).reason.startswith("measured: 2.00x as fast as fa3")
    assert [Measurement.from_dict(each).to_dict() for each in stored(path)] == stored(path)


UNUSABLE = {
    "cut short": (text(WINS)[:-30], "is not JSON"),
    "newer": (text(WINS, version=2), "format version 2.*Upgrade"),
    "another file": ('{"devices": []}', "is no measurements file"),
    "negative time": (text(WINS, run(fa3=-1)), "damaged at run 2"),
    "no runs": (text().replace("[]", "7"), "damaged at run 1"),
    "deep": ("[" * 100_000, "is not JSON"),
    "huge": (" " * (17 << 20), "limit of 16 MiB"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_file_warns_once_and_is_only_replaced_on_request(name, tmp_path):
    (content, cause), path = UNUSABLE[name], tmp_path / "m.json"
    path.write_text(content)
    with pytest.warns(ar.AttentionWarning, match=cause) as caught:
        assert [pin(measurements=path) for _ in range(3)] == ["fa3"] * 3
    assert len(caught) == 1
    with pytest.raises(ar.AttentionError, match=cause):
        tuning(WINS).save(path)
    assert path.read_text() == content
    tuning(WINS).save(path, overwrite=True)
    assert pin(measurements=path) == "triton"


def test_a_named_file_that_is_absent_warns(tmp_path):
    with pytest.warns(ar.AttentionWarning, match="Cannot read the measurements file"):
        assert pin(measurements=tmp_path / "absent.json") == "fa3"


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (path := tmp_path / "m.json").write_text(text())
    path.chmod(0o444)
    if os.access(path, os.W_OK):  # Root may write anything.
        monkeypatch.setattr(os, "access", lambda *arguments: False)
    with pytest.raises(ar.AttentionError, match="read-only"):
        tuning(WINS).save(path, overwrite=True)
    assert stored(path) == []


def test_a_run_replaces_only_those_that_it_repeats(tmp_path):
    others = [run(fa3=1, fa2=1), run(2048, fa3=1, triton=1), run(device="another", fa3=1) | {"comment": "kept"}]
    (path := tmp_path / "m.json").write_text(text(run(fa3=1, triton=9), run(triton=5), *others))
    tuning(WINS).save(path, overwrite=True)
    assert stored(path)[:-1] == others
    assert pin(measurements=path) == "triton"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(st.data(), VALUES)
def test_no_value_in_the_file_gives_a_traceback(tmp_path_factory, data, value):
    spoilt = Measurement.from_dict(WINS).to_dict()
    part = data.draw(st.sampled_from([spoilt, spoilt["spec"], spoilt["sizes"], spoilt["timings"][0]]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    (path := tmp_path_factory.mktemp("spoilt") / "m.json").write_text(text(spoilt))
    with warnings.catch_warnings(action="ignore"):
        assert pin(measurements=path, typical={"kv_len": 1000}) in ("fa3", "triton")
    tuning(WINS).save(path, overwrite=True)


WRITER = """
import os, signal, sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from runs import run
from attn_registry._data.measurements import Measurement
from attn_registry._select.stored import add

if sys.argv[3] == "die":
    os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
for length in range(1, 31):
    add(Path(sys.argv[2]), [Measurement.from_dict(run(length, device=sys.argv[3], fa3=1))])
"""


def writer(path, name):
    return subprocess.Popen([sys.executable, "-c", WRITER, Path(__file__).parent, path, name])


def test_processes_that_write_at_once_lose_nothing(tmp_path):
    writers = [writer(tmp_path / "m.json", name) for name in "abc"]
    assert [each.wait() for each in writers] == [0, 0, 0]
    assert len(stored(tmp_path / "m.json")) == 90


def test_a_kill_in_mid_write_leaves_the_old_file_and_no_lock(tmp_path):
    (path := tmp_path / "m.json").write_text(text(WINS))
    assert writer(path, "die").wait() == -signal.SIGKILL
    assert stored(path) == [WINS]
    assert writer(path, "next").wait() == 0
    assert len(stored(path)) == 31


@pytest.mark.parametrize("later", [{"chunk": 64}, {"needs": ["device_plan"]}])
def test_a_run_with_a_later_field_is_harmless_to_the_first_release(later, tmp_path):
    first = json.loads(Path(__file__).with_name("measurements_v1.json").read_text())["measurements"][0]
    newer = Measurement.from_dict(WINS | {"spec": SPEC.replace(**later).to_dict()})
    ar.Tuning(CARD, (Measurement.from_dict(WINS), newer), None).save(tmp_path / "runs.json")
    plain, extended = stored(tmp_path / "runs.json")
    assert (plain.keys(), plain["spec"].keys()) == (first.keys(), first["spec"].keys())
    assert (extended["spec"], extended["device"] == plain["device"]) == (plain["spec"], False)
    assert [each for _, each in _read(tmp_path / "runs.json")][1] == newer


def test_a_run_from_a_later_release_is_kept_and_spoils_no_other(tmp_path):
    unknown = run(fa3=1, triton=2) | {"device": "none", "later": {"device": WINS["device"], "spec": {"warp": 9}}}
    (path := tmp_path / "runs.json").write_text(text(unknown))
    tuning(WINS).save(path)
    assert (pin(measurements=path), stored(path)[0]) == ("triton", unknown)
