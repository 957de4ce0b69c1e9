import json

import pytest

import attn_registry as ar
from attn_registry._machine.named import NAMED_PLATFORMS
from attn_registry._machine.snapshot import snapshot_of


@pytest.mark.parametrize(
    ("text", "name", "hardware", "gib"),
    [
        ("NVIDIA H100 80GB HBM3", "h100", "SM90", 80),
        ("NVIDIA H100 NVL", "h100nvl", "SM90", 94),
        ("NVIDIA H20-3e", "h203e", "SM90", 140),
        ("NVIDIA GH200 480GB", "gh200", "SM90", 96),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb", "SM90", 144),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb", "SM80", 40),
        ("NVIDIA A100 80GB PCIe MIG 1g.10gb", "a100-10gb", "SM80", 10),
        ("NVIDIA A10G", "a10g", "SM86", 22),
        ("Tesla V100-SXM2-16GB", "v100-16gb", "SM70", 16),
        (" Tesla T4\r\n", "t4", "SM75", 15),
        ("NVIDIA B300 SXM6 AC", "b300", "SM103", 269),
        ("NVIDIA GeForce RTX 4090 D", "rtx4090", "SM89", 24),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "rtx4090laptop", "SM89", None),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtxpro6000", "SM120", 96),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada", "SM89", None),
        ("NVIDIA RTX A4000", "rtxa4000", "SM86", None),
        ("Quadro RTX 6000", "quadrortx6000", "SM75", None),
        ("AMD Instinct MI250X/MI250", "mi250x", "gfx90a", 64),
        ("AMD Instinct MI300X VF", "mi300x", "gfx942", 192),
        ("RTX_5090", "rtx5090", "SM120", 32),
        ("sm_90a", "sm90", "SM90", None),
        ("SM120", "sm120", "SM120", None),
        ("gfx1151", "gfx1151", "gfx1151", None),
    ],
)
def test_cards_as_their_drivers_name_them_and_bare_architectures(text, name, hardware, gib):
    found = ar.load_platform(text)
    assert (found.name, found.hardware.split()[1]) == (name, hardware)
    assert (found.memory_bytes and round(found.memory_bytes / 2**30)) == gib
    assert ar.load_platform(name) == found


@pytest.mark.parametrize("text", ["h1000", "NVIDIA A400", "h100.json", "h100-box", "boxes/h100", "90", "sm35", "gfx"])
def test_a_near_name_is_not_taken_for_a_card(text):
    with pytest.raises(ar.AttentionError, match="Unknown platform"):
        ar.load_platform(text)


def test_an_architecture_that_no_card_has_says_what_is_assumed():
    assert "48 KiB" in ar.load_platform("sm130").remarks[0]


def test_a_snapshot_keeps_its_meaning_when_its_name_becomes_a_platforms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("gb200", "h100"):
        (tmp_path / name).write_text(json.dumps(snapshot_of([NAMED_PLATFORMS["t4"]])))
    assert (ar.load_platform("gb200").sm, ar.load_platform("h100").sm) == (75, 90)
