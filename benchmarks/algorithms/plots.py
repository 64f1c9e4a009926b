"""Plots of test accuracy, for the pages of `docs/algorithms`."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from benchmarks.workloads import DATA

Curves = Mapping[str, Mapping[int, float]]
"""For each method, its test accuracy by the number of workers or of rows."""


def plot(name: str, xlabel: str, panels: Mapping[str, Curves]) -> None:
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, curves) in zip(row, panels.items(), strict=True):
        axes.set(title=title, xlabel=xlabel, xscale="log")
        for style, (label, points) in zip(("o-", ".--"), curves.items(), strict=True):
            axes.plot(*zip(*points.items(), strict=True), style, label=label)
            axes.set_xticks(list(points), [f"{x:,}" for x in points])
        axes.minorticks_off()
    row[0].set_ylabel("test accuracy")
    row[0].legend(loc="lower left")
    figure.savefig(DATA.parents[1] / "docs" / "algorithms" / f"{name}.png", dpi=110)
