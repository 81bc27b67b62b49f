"""Draws the three operators beside their peers and the ceilings, from a benchmark's JSON."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter


class Panel(NamedTuple):
    title: str
    shape: str
    share: str  # the figure that is a share of the ceiling
    ceiling: str


COPY = "copy, {copy_tb_s:.2f} TB/s"
PRODUCT = "matrix product, {matmul_tflops:.0f} TFLOP/s"
PANELS = {
    "comba": Panel("Comba", "B, T, H, K, V", "of_copy", COPY),
    "based": Panel("Based", "B, T, H, K, V", "of_copy", COPY),
    "video": Panel("Video attention", "cached frames, CQ, S, NH, D", "of_matmul", PRODUCT),
}
CONTENDERS = {
    "longwave": ("Longwave", "#0b6bcb"),
    "fla": ("flash-linear-attention", "#e08a1e"),
    "cudnn": ("cuDNN", "#5b9a52"),
    "flash": ("FlashAttention-2", "#a3a3a3"),
}


def draw_panel(axes: Axes, panel: Panel, cases: dict[str, Any], ceilings: dict[str, float]) -> None:
    for row, results in enumerate(cases.values()):
        height = 0.8 / len(results)
        for position, (name, figures) in enumerate(results.items()):
            label, colour = CONTENDERS[name]
            y = row - 0.4 + (position + 0.5) * height
            axes.barh(y, figures[panel.share], height, color=colour, label=label)
        if gains := [x["time_ratio"] for name, x in results.items() if name != "longwave"]:
            text = f"{min(gains):.1f}\N{MULTIPLICATION SIGN}"
            axes.text(1.3, row, text, ha="right", va="center", weight="bold")
    axes.axvline(1, color="black", linestyle="dashed", linewidth=1)
    axes.set_yticks(range(len(cases)), [label.strip("()") for label in cases], fontsize=8)
    axes.set_xlabel(f"ceiling: {panel.ceiling.format(**ceilings)}", fontsize=8)
    axes.set_title(f"{panel.title} ({panel.shape})", loc="right", fontsize=10)
    axes.set_xlim(0, 1.3)
    axes.set_xticks([0, 0.5, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def draw(reports: dict[str, Any], path: Path) -> None:
    """`reports` has, for each suite, the run that it is taken from."""
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    legend = {}
    for axes, (suite, panel) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        draw_panel(axes, panel, reports[suite][suite]["cases"], reports[suite]["ceilings"])
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    gpus = " and ".join(sorted({report["gpu"] for report in reports.values()}))
    title = f"Forward pass in bf16 on {gpus}: share of the ceiling, and gain over the best peer"
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=4, frameon=False, title=title
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "longwave"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("json", type=Path, nargs="+", help=f"with the suites {', '.join(PANELS)}")
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    options = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in options.json]
    reports = {suite: run for run in runs for suite in PANELS if suite in run}
    if missing := [suite for suite in PANELS if suite not in reports]:
        parser.error(f"no file has the suites {', '.join(missing)}")
    draw(reports, options.picture)


if __name__ == "__main__":
    main()
