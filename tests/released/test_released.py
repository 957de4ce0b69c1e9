"""What was written for a release, or by it, keeps working. Each file here is named for its release's commit."""

import json
import sys
from pathlib import Path

import pytest
import torch

import attn_registry as ar
from attn_registry import reference, toolkit
from attn_registry._select import stored
from attn_registry.testing import check_call
from imaginary import Compressed, backend, registry, small
from sandbox import run

HERE = Path(__file__).parent


def files(kind):
    return pytest.mark.parametrize("path", sorted(HERE.glob(f"{kind}_*")), ids=lambda path: path.name)


def breaks(old, new):
    """Whether some call that fits the old parameters would fail with the new, or mean something else."""
    positional = [each for each in old if each[1] == "POSITIONAL_OR_KEYWORD"]
    added = [each for each in new if each not in old]
    return new[: len(positional)] != positional or any(each not in new for each in old) or any(not d for *_, d in added)


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ([["a", "POSITIONAL_OR_KEYWORD", None], ["c", "KEYWORD_ONLY", "2"], ["b", "KEYWORD_ONLY", "1"]], False),
        ([["c", "POSITIONAL_OR_KEYWORD", "2"], ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "1"]], True),
        ([["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "2"]], True),
        ([["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "1"], ["c", "KEYWORD_ONLY", None]], True),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert breaks([["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "1"]], new) is broken


@pytest.mark.slow
@files("surface")
def test_the_public_surface_has_only_grown(path):
    old, new = json.loads(path.read_text()), json.loads(run(sys.executable, HERE / "surface.py"))
    assert old["names"].keys() - new["names"].keys() == set()
    assert [name for name, each in old["names"].items() if each and breaks(each, new["names"][name])] == []
    for section in ("flags", "json", "words"):
        assert {name: {*each} - {*new[section][name]} for name, each in old[section].items()} == {
            name: set() for name in old[section]
        }
    (old_arguments, old_results), (new_arguments, new_results) = (each["op"].split(") -> ") for each in (old, new))
    added = new_arguments.removeprefix(old_arguments).split(", ")
    assert (added[0], new_results) == ("", old_results)
    assert all("=" in each for each in added[1:])


@files("snapshot")
def test_a_snapshot_opens_whole(path):
    (stored_device,) = json.loads(path.read_text())["devices"]
    opened = ar.load_platform(path).to_dict()
    assert {key: opened[key] for key in stored_device} == stored_device | {"name": f"{path}:cpu"}
    assert ar.select(small(), platform=path).backend == "torch_sdpa"


@files("measurements")
def test_measurements_open_whole_and_are_written_as_before(path, tmp_path):
    runs = tuple(each for _, each in stored._read(path))
    assert [each.spec for each in runs] == [small(head_size=16, causal=True, window=(7, 0), needs="sinks")]
    ar.Tuning(ar.load_platform("cpu"), runs, None).save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()


@files("config")
def test_a_config_file_means_the_same(path, monkeypatch):
    monkeypatch.setenv("ATTN_REGISTRY_CONFIG", str(path))
    monkeypatch.delenv("ATTN_REGISTRY_MEASUREMENTS")
    spec = ar.Spec(num_heads=8, head_size=128, dtype="bfloat16", form="decode", window=(9, 0))
    assert ar.select(spec, platform="h100").pin == "triton"
    assert ar.select(spec, component="vae", platform="h100").pin == "torch_sdpa"
    assert ar.select(spec, component="transformer", role="cross", platform="h100").pin == "fa4"
    assert ar.select(spec, "auto", platform="b200").pin == "fa4"


class Rearranging(toolkit.Kernel):
    """Written as a vendor's adapter was for contract 2: with `Sighted`, `spec.reach`, and the table on the host."""

    def plan(self, batch):
        return toolkit.Sighted(self.spec, batch)

    def run(self, call):
        batch, (left, _) = call.state.batch, self.spec.reach
        step = batch.host.page_table, batch.kv_lens, batch.host.cu_seqlens_q
        out, _ = reference.paged_attention(call.state.queries(call.q), call.k, call.v, *step, window=(left, 0))
        return call.state.restored(out.to(call.q.dtype), None)


@pytest.mark.parametrize("device_plan", [False, True])
@pytest.mark.parametrize(
    ("contract", "build", "fields"), [(1, Compressed, {"needs": "cuda_graph"}), (2, Rearranging, {"window": (5, 0)})]
)
def test_plugins_of_earlier_contracts_run(contract, build, fields, device_plan):
    made = registry(backend("old", {"features": ["causal", "window", "cuda_graph"]}, contract=contract, build=build))
    layer = ar.Attention(small(form="prefill", page_size=4, **fields), "old", "cpu", registry=made)
    check_call(layer, [3, 0, 5], [9, 4, 3] if contract == 2 else [9, 4, 30], device_plan=device_plan)


def test_a_pair_still_serves_as_a_pattern():
    expected = torch.ones(4, 6, dtype=torch.bool).tril(2).triu(1)
    assert torch.equal(toolkit.visible_keys(reach=(1, 0), q_len=4, kv_len=6, device="cpu"), expected)
