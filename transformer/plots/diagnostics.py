"""Each layer's diagnostics, over depth and time."""

from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm
from matplotlib.ticker import MaxNLocator

from transformer.plots.figures import Picture, plain_log_ticks, style_for

_TITLES = {
    "activation": "Output's RMS",
    "gradient": "Gradient's norm",
    "update": "Update's norm over the weights'",
    "entropy": "Attention's entropy, in nats",
}


def draw_diagnostics(logged: Sequence[Mapping[str, float]]) -> Picture:
    """A row for each stack and a panel for each quantity, in which each layer is a line."""
    layers = [key.removeprefix("activation/").split(".") for key in logged[-1] if key.startswith("activation/")]
    depths = {stack: sum(stack == one for one, _ in layers) for stack, _ in sorted(layers, reverse=True)}
    with style_for([]):
        picture = Picture((12, 2.8 * len(depths)), layout="constrained")
        for row, (stack, depth) in zip(picture.subplots(len(depths), 4, squeeze=False), depths.items(), strict=True):
            edges = [index - 0.5 for index in range(depth + 1)]
            colours = ScalarMappable(BoundaryNorm(edges, 230), matplotlib.colormaps["viridis"])
            for axes, (quantity, title) in zip(row, _TITLES.items(), strict=True):
                for index in range(depth):
                    lines = [line for line in logged if f"{quantity}/{stack}.{index}" in line]
                    values = [line[f"{quantity}/{stack}.{index}"] for line in lines]
                    axes.plot([line["step"] for line in lines], values, color=colours.to_rgba(index), linewidth=1.1)  # type: ignore[arg-type]
                axes.set(title=title, xlabel="Step")
                if quantity in ("gradient", "update"):
                    axes.set_yscale("log")
                    plain_log_ticks(axes.yaxis)
                axes.spines[["top", "right"]].set_visible(False)
                axes.grid(alpha=0.25)
            bar = picture.colorbar(colours, ax=row, label=f"Layer of the {stack}", pad=0.01)
            bar.set_ticks([tick for tick in MaxNLocator(8, integer=True).tick_values(0, depth) if 0 <= tick < depth])
            bar.minorticks_off()
    return picture
