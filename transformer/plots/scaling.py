"""Loss against compute, with each variant's fitted law."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.lines import Line2D

from transformer.plots.figures import Picture, plain_log_ticks, style_for


def draw_scaling(series: Sequence[Mapping[str, Any]], y_label: str) -> Picture:
    """A dot is a budget's best run, and the faint ones are the others. An arrow spans a multiplier."""
    with style_for(one["name"] for one in series):
        picture = Picture((5.4, 3.8), layout="constrained")
        axes, labels = picture.subplots(), []
        for number, one in enumerate(series):
            colour, points = f"C{number % 10}", one["points"]
            flops = [point["flops"] for point in points]
            others = [(point["flops"], loss) for point in points for loss in point["others"] if loss]
            axes.scatter([x for x, _ in others], [y for _, y in others], s=8, color=colour, alpha=0.25, linewidths=0)
            axes.scatter(flops, [point["loss"] for point in points], s=24, color=colour, zorder=3)
            if one["exponent"]:
                compute = np.geomspace(min(flops) / 1.2, max(flops) * 1.2)
                axes.plot(
                    compute, one["floor"] + one["scale"] * compute ** -one["exponent"], color=colour, linewidth=1.2
                )
            labels.append(
                f" {one['name']}" + " (baseline)" * (not number)
            )  # Matplotlib would hide a label that starts with an underscore.
            if loss := one["at_loss"]:
                own = ((loss - one["floor"]) / one["scale"]) ** (-1 / one["exponent"])
                arrow = {"arrowstyle": "->", "color": colour, "shrinkA": 0, "shrinkB": 0}
                axes.annotate("", (own, loss), (own * one["multiplier"], loss), arrowprops=arrow)
                labels[-1] += ": worth {:.2f}× the compute (95%: {:.2f} to {:.2f})".format(
                    one["multiplier"], *one["multiplier_interval"]
                )
        best = [point["loss"] for one in series for point in one["points"]]
        axes.set(xscale="log", yscale="log", xlabel="Training FLOPs", ylabel=y_label)
        axes.set_ylim(min(best) / 1.04, max(best) * 1.06)
        plain_log_ticks(axes.yaxis)
        budgets = sorted({float(f"{point['flops']:.2g}") for point in series[0]["points"]})
        axes.set_xticks(budgets[:: len(budgets) // 7 + 1])
        axes.minorticks_off()
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:.2g}".replace("e+", "e"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        lines = [Line2D([], [], color=f"C{number % 10}", marker="o", markersize=4) for number in range(len(series))]
        faint = Line2D([], [], color="grey", alpha=0.4, marker="o", markersize=3, linestyle="", markeredgewidth=0)
        axes.legend([*lines, faint], [*labels, " other settings"], frameon=False, fontsize="small", loc="upper right")
    return picture
