"""Draws speed.svg from the tables of performance.md, so that the two cannot disagree."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

HERE = Path(__file__).parent

#: The start of a row in those tables, and its label in the chart.
HEADLINES = {
    "dense causal": "plain causal attention",
    "causal window": "sliding window",
    "ragged": "ragged batch",
    "decode, 8": "decode",
    "paged decode": "paged decode",
    "soft cap": "soft cap",
    "Llama, 2,048": "whole Llama, prefill",
    "SmolLM2": "whole SmolLM2, decode",
    "Gemma 2": "whole Gemma 2, prefill",
    "Mistral": "whole windowed Mistral, prefill",
}


def ratios() -> dict[str, str]:
    rows = [line.strip("| ").split(" | ") for line in (HERE / "performance.md").read_text().splitlines() if "|" in line]
    return {label: next(row[2] for row in rows if row[0].startswith(start)) for start, label in HEADLINES.items()}


def main() -> None:
    found, figure = ratios(), Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot()
    colours = ["C1" if label.startswith("whole") else "C0" for label in found]
    bars = axes.barh(list(found), [float(each.removesuffix("x")) for each in found.values()], color=colours)
    axes.bar_label(bars, list(found.values()), padding=3)
    axes.axvline(1, color="grey", linewidth=1, linestyle=":")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("speed against torch's SDPA (or eager, with a soft cap)\nfp32, on 2 CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(HERE / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
