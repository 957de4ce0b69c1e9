"""Detection on made-up machines. NVIDIA's own Python bindings talk to a stand-in for the driver's libraries."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attn_registry as ar
from attn_registry._machine import amd, detect, software

PROGRAM = """
import json, os, sys, attn_registry as ar
devices = [each.to_dict() for each in ar.detect_platforms()]
choice = ar.select(ar.Spec(num_heads=1, head_size=64, dtype="fp16"))
assert "torch" not in sys.modules
print(json.dumps([os.getpid(), devices, choice.to_dict()["platform"]]))
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in driver needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", folder / name, Path(__file__).with_name("fake_driver.c")], check=True
        )
    return folder


@pytest.fixture
def nvidia(driver, tmp_path):
    def detect(cards, cuda="13.0", **variables):
        (tmp_path / "torch").mkdir(exist_ok=True)
        (tmp_path / "torch/__init__.py").touch()
        (tmp_path / "torch/version.py").write_text(
            f"__version__ = '2.13.0'\ncuda: Optional[str] = {cuda!r}\nhip = None\n"
        )
        starts = tmp_path / "starts"
        starts.touch()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("CUDA_")}
        environment |= {"LD_LIBRARY_PATH": str(driver), "PYTHONPATH": str(tmp_path), "FAKE_STARTS": str(starts)}
        environment |= {"FAKE_SM": cards, "FAKE_DRIVER": "13020"} | variables
        output = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
        assert output.returncode == 0, output.stderr
        pid, devices, detect.chosen_for = json.loads(output.stdout)
        assert str(pid) not in starts.read_text().split(), "CUDA was started in the asking process"
        detect.children = len(starts.read_text().split())
        return devices

    return detect


def sms(devices):
    return [device["sm"] for device in devices[:-1]]


def test_equal_cards_need_only_nvml(nvidia):
    first, second, cpu = nvidia("90,90")
    assert (first["name"], second["index"], cpu["kind"], nvidia.children) == ("cuda:0", 1, "cpu", 0)
    assert (first["sm"], first["driver_cuda"], first["cuda"], first["memory_bytes"]) == (90, "13.2", "13.0", 80 << 30)
    assert nvidia.chosen_for == "cuda:0"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("2,0", [90, 70]),
        ("", []),
        ("-1", []),
        ("1,7,0", [80]),
        ("0,0", []),
        ("GPU-ab2,GPU-ab1", [90, 80]),
        ("GPU-ab", []),
    ],
)
def test_visible_devices(nvidia, setting, expected):
    assert sms(nvidia("70,80,90", CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=setting)) == expected


def test_a_mixed_machine_is_numbered_by_the_driver_and_chosen_for_as_a_whole(nvidia):
    assert sms(nvidia("70,90")) == [90, 70]
    assert nvidia.chosen_for == "cuda:0+cuda:1"
    assert sms(nvidia("70,90", CUDA_VISIBLE_DEVICES="1")) == [70]


def test_without_the_nvml_package_the_driver_is_asked(nvidia, tmp_path):
    (tmp_path / "pynvml.py").write_text("raise ImportError")
    assert sms(nvidia("90")) == [90]


def test_mig_slices_and_a_silent_nvml_are_left_to_the_driver(nvidia):
    assert nvidia("90", FAKE_MIG="1")[0]["device_name"] == "Card 90 MIG"
    assert sms(nvidia("90", FAKE_NVML_DOWN="1")) == [90]


def test_a_chip_without_memory_of_its_own(nvidia):
    assert nvidia("121")[0]["memory_bytes"] is None


@pytest.mark.parametrize(
    ("machine", "remark"), [({"cuda": None}, "torch has no CUDA support"), ({"FAKE_DRIVER": "12080"}, "stops at 12.8")]
)
def test_a_gpu_that_torch_cannot_use_is_remarked_on(nvidia, machine, remark):
    (cpu,) = nvidia("90", **machine)
    assert remark in cpu["remarks"][0]


@pytest.fixture
def fresh_detection():
    detect._detect.cache_clear()
    yield
    detect._detect.cache_clear()


def test_amd(tmp_path, monkeypatch, fresh_detection):
    (tmp_path / "dev/dri").mkdir(parents=True)
    for node, target in {0: 0, 2: 90402, 3: 90402, 10: 90010}.items():
        folder = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{node}"
        (folder / "mem_banks/0").mkdir(parents=True)
        (folder / "mem_banks/0/properties").write_text("heap_type 1\nsize_in_bytes 1024\n")
        (folder / "properties").write_text(f"gfx_target_version {target}\ndrm_render_minor {node}\nunique_id {node}\n")
        if node != 3:
            (tmp_path / f"dev/dri/renderD{node}").touch()
    survey = amd.survey
    monkeypatch.setattr(amd, "survey", lambda: survey(tmp_path))
    monkeypatch.setattr(detect, "torch_build", lambda: software.TorchBuild(torch="2.13.0", rocm="7.2"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)

    def found(**variables):
        for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.setenv(name, variables[name]) if name in variables else monkeypatch.delenv(name, False)
        return [(each.device, each.hardware) for each in ar.detect_platforms() if each.kind == "rocm"]

    assert found() == [("cuda:0", "rocm gfx942"), ("cuda:1", "rocm gfx90a")]
    assert found(ROCR_VISIBLE_DEVICES="1,0", HIP_VISIBLE_DEVICES="1") == [("cuda:0", "rocm gfx942")]
    assert found(ROCR_VISIBLE_DEVICES="GPU-000000000000000a") == [("cuda:0", "rocm gfx90a")]


def test_apple(monkeypatch, fresh_detection):
    monkeypatch.setattr(detect.host, "machine", lambda: "arm64")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert [each.device for each in ar.detect_platforms()] == ["mps", "cpu"]


def test_this_machine_as_torch_sees_it():
    *accelerators, cpu = ar.detect_platforms()
    assert (cpu.kind, cpu.torch) == ("cpu", torch.__version__)
    assert ar.load_platform(torch.device("cpu")) == cpu
    gpus = [each for each in accelerators if each.kind == "cuda"]
    wanted = map(torch.cuda.get_device_capability, range(torch.cuda.device_count() if torch.version.cuda else 0))
    assert [divmod(each.sm, 10) for each in gpus] == list(wanted)
