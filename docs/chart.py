"""Draws speed.svg from the tables of performance.md, so that the two cannot disagree."""

from itertools import product
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

HERE = Path(__file__).parent
BACKENDS = ("cpu_simd", "torch_sdpa")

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


def ratios() -> dict[tuple[str, str], str]:
    """By backend and label, each from the first row that fits. Empty cells are left out."""
    found: dict[tuple[str, str], str] = {}
    for table in (HERE / "performance.md").read_text().split("\n\n"):
        headers, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
        for backend, row, (start, label) in product(BACKENDS, rows, HEADLINES.items()):
            if f"`{backend}`" in headers and row[0].startswith(start):
                found.setdefault((backend, label), row[headers.index(f"`{backend}`")])
    return {key: found[key] for key in product(BACKENDS, HEADLINES.values()) if found[key]}


def main() -> None:
    found, figure = ratios(), Figure(figsize=(7, 5), layout="constrained")
    axes, labels = figure.add_subplot(), list(HEADLINES.values())
    for backend, shift in zip(BACKENDS, (-0.2, 0.2), strict=True):
        texts = [found.get((backend, label), "") for label in labels]
        widths = [float(each.removesuffix("x") or 0) for each in texts]
        bars = axes.barh([at + shift for at in range(len(labels))], widths, height=0.4, label=backend)
        axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.set_yticks(range(len(labels)), labels)
    axes.legend(loc="lower right", frameon=False)
    axes.axvline(1, color="grey", linewidth=1, linestyle=":")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("speed against torch's SDPA (or eager, with a soft cap)\nfp32, on 2 CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(HERE / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
