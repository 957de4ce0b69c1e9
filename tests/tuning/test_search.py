"""Searching a backend's options, on a clock that the kernels move."""

import dataclasses
import json

import pytest

import attn_registry as ar
import clocked
from attn_registry._cli.main import main
from imaginary import small

pytestmark = pytest.mark.slow

# By tile, the seconds of a short call and of a long one. 4 is wrong, and 8 is behind on long calls.
COSTS = {1: (0.1, 0.1), 2: (0.05, 0.1), 4: (0.001, 0.001), 8: (0.01, 0.3)}


def build(setup):
    tile, unrolled = setup.options["tile"], setup.options["unrolled"]
    return clocked.Clocked(
        setup,
        lambda rows: COSTS[tile][rows > 100] * (0.5 if unrolled and tile == 2 else 1),
        lambda kernel, out, rows: out * (1.1 if tile == 4 else 1),
    )


def backends(convert=int):
    options = [
        ar.Option("tile", convert, default=1, candidates=lambda setup: [8, 4, 2]),
        ar.Option("unrolled", default=False, candidates=lambda setup: [True]),
    ]
    tiled = dataclasses.replace(clocked.backend("tiled", 10), options=options, build=build)
    return clocked.registry(tiled, clocked.backend("plain", 50, lambda rows: 0.07))


def tune(registry, **options):
    return ar.tune(small(), 1, (16, 256), registry=registry, clock=clocked.clock, rounds=3, device="cpu", **options)


def chosen(registry, spec=None, **options):
    kernel = ar.Attention(spec or small(), device="cpu", registry=registry, **options)._bound().chosen
    return kernel.name, dict(kernel.kernel.setup.options)


def test_the_winners_are_stored_and_layers_get_them(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_REGISTRY_MEASUREMENTS", str(file := tmp_path / "m.json"))
    file.touch()
    registry, defaults, winners = backends(), {"tile": 1, "unrolled": False}, {"tile": 2, "unrolled": True}
    assert "tiled has searched tile=2, unrolled=true" in str(tune(registry, search=True))
    assert json.loads(file.read_text())["version"] == 1
    assert chosen(registry) == ("tiled", winners)

    assert chosen(registry, backend="tiled", backend_options={"tiled": {"tile": 1}}) == ("tiled", defaults)
    assert chosen(registry, small(causal=True), backend="tiled") == ("tiled", defaults)

    def only_odd(value):
        if value % 2 == 0:
            raise ValueError("this version has no such tile")
        return value

    assert chosen(backends(only_odd), backend="tiled") == ("tiled", defaults)

    # A later run without a search times the winners, and keeps them.
    assert tune(registry).measurements[0].timings[-1].seconds == pytest.approx(0.025)
    assert chosen(registry) == ("tiled", winners)


def test_the_command_leaves_the_users_own_options_out_of_the_search(capsys):
    flags = "--search --measurements off --device cpu --backend tiled --batch-sizes 1 --lengths 16 --rounds 3 --json"
    layer = "--num-heads 2 --head-size 8 --dtype float32"
    with ar.use(registry=backends()):
        assert main(["tune", *flags.split(), *layer.split(), "--backend-options", '{"tiled": {"tile": 8}}']) == 0
    ((timing,),) = (run["timings"] for run in json.loads(capsys.readouterr().out)["measurements"])
    assert (timing["searched"], timing["software"]["option tile"]) == (["unrolled"], "8")
