"""Forked children, and files that several processes and users share."""

import os
import stat
import subprocess
import sys
import time

import pytest

from attn_registry._data.files import write_atomically
from attn_registry._select import stored

FORK_WHILE_LOCKED = """
import os, signal, threading
import attn_registry as ar
from attn_registry._data import locks
from attn_registry._data.spec import Spec

spec = ar.Spec(num_heads=8, head_size=64, dtype="float32")
ar.select(spec, platform="cpu")
held = threading.Event()

def stop_inside(self):
    for lock in list(locks._locks):
        lock.acquire()
    held.set()
    threading.Event().wait()

compute, Spec.features.func = Spec.features.func, stop_inside
threading.Thread(target=lambda: spec.replace(head_size=32).features, daemon=True).start()
held.wait()
Spec.features.func = compute
if not (child := os.fork()):
    signal.alarm(20)
    ar.unregister_backend("fa")
    ar.select(spec.replace(head_size=128), platform="cpu")
    os._exit(0)
os._exit(bool(os.waitpid(child, 0)[1]))
"""


def test_a_child_selects_though_another_thread_held_every_lock():
    assert subprocess.run([sys.executable, "-c", FORK_WHILE_LOCKED], timeout=60, check=False).returncode == 0


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_rewritten_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "box.json").write_text("old")
    path.chmod(mode)
    write_atomically(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)
    assert os.listdir(tmp_path) == ["box.json"]


def test_only_abandoned_drafts_are_removed(tmp_path):
    names = [".box[1].json.0000dead.tmp", ".box[1].json.000011fe.tmp", ".box[1].json.notes.tmp"]
    for name, age in zip(names, (3600, 0, 3600), strict=True):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    write_atomically(tmp_path / "box[1].json", "new")
    assert sorted(os.listdir(tmp_path)) == [*names[1:], "box[1].json"]
    write_atomically(tmp_path / "box[1].json", "new", locked=True)
    assert sorted(os.listdir(tmp_path)) == [names[2], "box[1].json"]


def test_measurements_stay_where_the_first_release_put_them(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = tmp_path / "attn-registry" / "measurements.json"
    assert stored.path_of(True) == first or sys.platform != "linux"
    monkeypatch.setattr(stored.platformdirs, "user_cache_path", lambda *_, **__: tmp_path / "Caches")
    assert stored.path_of(True) == tmp_path / "Caches" / "measurements.json"
    first.parent.mkdir()
    first.touch()
    assert stored.path_of(True) == first
