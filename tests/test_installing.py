"""Installed outside the checkout, the package lists, selects and runs."""

import json
import subprocess
import sys

import pytest

from sandbox import ROOT, Sandbox, copy_of_checkout, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works(source, tmp_path):
    checkout = copy_of_checkout(tmp_path / "checkout")
    if source == "wheel":
        # By way of the source archive, which shows that it is complete too.
        run(sys.executable, "-m", "build", "--outdir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
            subprocess.run(["git", *arguments], cwd=checkout, check=True, capture_output=True)
        requirement = f"git+{checkout.as_uri()}"

    box = Sandbox(tmp_path / "box")
    box.install(requirement)
    assert box.python("import attn_backends, attn_registry; print(attn_registry.__file__)").startswith(str(box.folder))
    assert "torch_sdpa" in [each["name"] for each in json.loads(box.run("attn-registry", "list", "--json"))["backends"]]
    assert json.loads(box.run("attn-registry", "explain", "--platform", "cpu", "--json"))[0]["backend"] == "torch_sdpa"
    assert "exists in SGLang" in box.run("attn-registry", "explain", "--backend", "aiter", status=2)
    assert "Largest difference" in box.run("python", ROOT / "examples/tour.py")
