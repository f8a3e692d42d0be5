"""Learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib import ticker
from matplotlib.lines import Line2D

from transformer.plots.figures import Picture, style_for

_DASHES = ("-", "--", ":", "-.")


class Curve(NamedTuple):
    """Curves with one label, such as the seeds of a trial, share a colour. The point `final` is ringed."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    final: tuple[float, float] | None = None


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
            for curve in curves:
                axes.plot(curve.x, curve.y, marker="." * (len(curve.x) < 16), linewidth=1.1, **styles[curve.label])
                if curve.final:
                    axes.scatter(*curve.final, facecolor="none", edgecolor=styles[curve.label]["color"])
            axes.set(title=quantity, xlabel=x_label)
            if quantity in logarithmic:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(2, 0.5)))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        # Matplotlib would hide a label that starts with an underscore.
        lines, names = [Line2D([], [], **style) for style in styles.values()], [f" {label}" for label in labels]
        picture.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
    return picture
