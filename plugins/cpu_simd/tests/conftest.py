import shutil
from functools import cache

import pytest
import torch
from attn_cpu_simd import library
from builds import BUILDS, NATIVE, Replay, compile_replay


def pytest_addoption(parser):
    parser.addoption("--deep", action="store_true", help="every build, the deep kit, and more random problems")


def pytest_generate_tests(metafunc):
    deep = metafunc.config.getoption("deep")
    if "backend" in metafunc.fixturenames:
        targets = [f"installed-{name}" for name in NATIVE]
        for build in BUILDS if deep else ("address", "avx512_model"):
            targets += [f"{build}-{name}" for name in BUILDS[build].instruction_sets]
        metafunc.parametrize("backend", targets, indirect=True)
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(40 if deep else 12))


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    return cache(lambda name: compile_replay(BUILDS[name], tmp_path_factory.mktemp(name)))


@pytest.fixture
def backend(request, program, monkeypatch):
    """A request that reaches one instruction set of one build."""
    name, instruction_set = request.param.split("-")
    if name == "installed":
        yield f"cpu_{instruction_set}"
        return
    build = BUILDS[name]
    if missing := [tool for tool in (build.compiler, build.emulator) if tool and not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    replay = Replay(build, program(name), instruction_set)
    monkeypatch.setattr(library, "load", lambda: replay)
    with replay.process:
        yield "cpu_portable"
    assert replay.process.returncode == 0


@pytest.fixture(autouse=True)
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
