"""Learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.lines import Line2D

from transformer.plots.figures import Picture, plain_log_ticks, style_for

_DASHES = ("-", "--", ":", "-.")
_LARGEST = 1e12


class Curve(NamedTuple):
    """Curves with one label, such as the seeds of a trial, share a colour. The point `final` is ringed."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    final: tuple[float, float] | None = None
    has_diverged: bool = False  # The axes are then scaled to the others.


def draw_curves(panels: Mapping[str, Sequence[Curve]], x_label: str, logarithmic: Sequence[str] = ()) -> Picture:
    """A panel for each quantity, side by side."""
    labels = dict.fromkeys(curve.label for curves in panels.values() for curve in curves)
    styles: Any = {label: {"color": f"C{i % 10}", "linestyle": _DASHES[i // 10 % 4]} for i, label in enumerate(labels)}
    columns = max(1, min(len(labels), 40 * len(panels) // (max(map(len, labels)) + 6)))
    with style_for(labels):
        picture = Picture((3.4 * len(panels), 3 + 0.2 * -(-len(labels) // columns)), layout="constrained")
        for axes, (quantity, curves) in zip(
            picture.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            axes.set(title=quantity, xlabel=x_label, yscale="log" if quantity in logarithmic else "linear")
            for curve in sorted(curves, key=lambda curve: curve.has_diverged):
                if curve.has_diverged and not all(one.has_diverged for one in curves):
                    axes.set_ylim(axes.get_ylim())
                y = np.minimum(curve.y, _LARGEST)
                axes.plot(curve.x, y, marker="." * (len(curve.x) < 16), linewidth=1.1, **styles[curve.label])
                if curve.final:
                    axes.scatter(*curve.final, facecolor="none", edgecolor=styles[curve.label]["color"])
            axes.xaxis.set_major_locator(ticker.MaxNLocator(4))
            if quantity in logarithmic:
                plain_log_ticks(axes.yaxis)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        # Matplotlib would hide a label that starts with an underscore.
        lines, names = [Line2D([], [], **style) for style in styles.values()], [f" {label}" for label in labels]
        picture.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
    return picture
