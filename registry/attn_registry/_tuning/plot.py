"""Time against length: a panel for each spec and batch size, and a line for each candidate."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._data.errors import AttentionError
from .._data.measurements import Measurement
from .._data.spec import Spec
from .._data.text import listed

_ENDINGS = (".png", ".svg", ".pdf")


def new_figure(path: Path) -> Any:
    """Also says, before any time is spent on measuring, whether such a file can be drawn."""
    if path.suffix.lower() not in _ENDINGS:
        raise AttentionError(f"A plot's name must end in {listed(_ENDINGS)}, and {path} does not.")
    if not path.parent.is_dir():
        raise AttentionError(f"Cannot write {path}: there is no such folder. Choose another path.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise AttentionError("A plot needs matplotlib. Run: pip install 'attn-registry[plot]'") from None
    return Figure(layout="constrained")


def draw(by_spec: Mapping[Spec, Sequence[Measurement]], title: str, path: Path) -> None:
    figure = new_figure(path)
    batches = {spec: list(dict.fromkeys(run.sizes.batch for run in runs)) for spec, runs in by_spec.items()}
    names = list(dict.fromkeys(each.name for runs in by_spec.values() for run in runs for each in run.timings))
    columns = max(map(len, batches.values()))
    figure.set_size_inches(max(6.5, 4.5 * columns), 0.5 + 3.5 * len(by_spec))
    figure.suptitle(title, fontsize="small", parse_math=False)
    for row, (spec, runs) in enumerate(by_spec.items()):
        for column, batch in enumerate(batches[spec]):
            axes = figure.add_subplot(len(by_spec), columns, row * columns + column + 1)
            axes.set_title(textwrap.fill(f"{spec}; batch {batch}", 55), fontsize="medium")
            _panel(axes, [run for run in runs if run.sizes.batch == batch], names)
    figure.savefig(path)


def _panel(axes: Any, runs: Sequence[Measurement], names: Sequence[str]) -> None:
    runs = sorted(runs, key=lambda run: (run.sizes.kv_len, run.sizes.q_len))
    for colour, name in enumerate(names):
        own = [(at, each) for at, run in enumerate(runs) for each in run.timings if each.name == name]
        points = [(at, t.seconds * 1e3, t.low * 1e3, t.high * 1e3) for at, t in own if t.seconds and t.low and t.high]
        if points:
            places, middles, lows, highs = zip(*points, strict=True)
            axes.plot(places, middles, "o-", color=f"C{colour}", label=name)
            axes.fill_between(places, lows, highs, color=f"C{colour}", alpha=0.2)
    axes.set_xticks(range(len(runs)), [f"{run.sizes.q_len:,} x {run.sizes.kv_len:,}" for run in runs])
    axes.set(xlabel="queries x keys", ylabel="ms for a call")
    if axes.lines:
        axes.set_yscale("log")
        axes.legend()
