"""Figures of a run, made without pyplot so that its global state is left alone."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


class _DisplayedFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a figure by this, even before pyplot has been imported."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def plot_result(history: Sequence[Mapping[str, Any]], timings: Mapping[str, float]) -> Figure:
    validated = [key for key in history[-1] if key.startswith("val_") and key != "val_rows"]
    panels = {
        "Loss": ["loss", *(key for key in validated if key == "val_loss")],
        **{f"Validation {key[4:]}": [key] for key in validated if key != "val_loss"},
        "Learning rate": ["lr"],
    }
    figure = _DisplayedFigure(figsize=(3.6 * (len(panels) + 1), 3.2), layout="constrained")
    *curves, bars = figure.subplots(1, len(panels) + 1)
    epochs = [record["epoch"] for record in history]
    for axes, (title, keys) in zip(curves, panels.items(), strict=True):
        for key in keys:
            label, color = ("validation", "C1") if key in validated else ("training", "C0")
            axes.plot(epochs, [r.get(key) for r in history], ".-", label=label, color=color)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if len(keys) > 1:
            axes.legend()
    bars.barh(list(timings), list(timings.values()), color="C7")
    bars.invert_yaxis()
    bars.set(title="Where the time went", xlabel="seconds")
    return figure
