"""Attention weights as heat maps, and as a page to explore."""

import base64
import dataclasses
import html
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from transformer import storage
from transformer.errors import UserError, suggest
from transformer.plots.figures import Picture, fill_page, format_of, style_for
from transformer.storage import Location

# A kind's title, and what its rows are.
KINDS = {
    "encoder": ("Encoder self-attention", "Each row is a source token."),
    "decoder": ("Decoder self-attention", "Each row is a token that the decoder has just read."),
    "cross": ("Cross-attention", "Each row is the token that the decoder writes next."),
}
_CELL_INCHES, _LEAST_LABEL_INCHES = 0.125, 0.075
_PANEL_INCHES, _WIDTH_INCHES = 4.5, 20  # The most for one head among several, and for a row of heads.


class Heads(NamedTuple):
    """All the layers and heads of one kind. Each query's weights sum to 1."""

    weights: Float[np.ndarray, "layers heads queries keys"]
    queries: list[str]
    keys: list[str]


@dataclasses.dataclass(frozen=True, repr=False)
class AttentionMaps:
    """`maps["cross"].weights[0, 0]` is layer 1, head 1. A notebook shows the page."""

    source: str
    target: str
    kinds: dict[str, Heads]

    def __getitem__(self, kind: str) -> Heads:
        if kind not in self.kinds:
            raise UserError(f"This model has no {kind!r} attention. {suggest(kind, self.kinds)}")
        return self.kinds[kind]

    def figure(self, kind: str | None = None, layer: int | None = None, head: int | None = None) -> Picture:
        """A Matplotlib figure of every kind, layer and head, or of those named. Layers and heads count from 1."""
        blocks = [_Block(name, self[name], layer, head) for name in ([kind] if kind else self.kinds)]
        with style_for(label for block in blocks for label in (*block.heads.queries, *block.heads.keys)):
            size = (max(block.width for block in blocks), sum(block.height + block.margin for block in blocks))
            picture, top = Picture(size), size[1]
            for block in blocks:
                place = (0, (top - block.height) / size[1], block.width / size[0], block.height / size[1])
                block.draw(picture.add_axes(place))
                top -= block.height + block.margin
        return picture

    def html(self) -> str:
        """One file that needs no network."""
        kinds = {
            name: {
                "title": KINDS[name][0],
                "note": KINDS[name][1],
                "shape": heads.weights.shape,
                "queries": heads.queries,
                "keys": heads.keys,
                "weights": base64.b64encode(
                    (heads.weights.clip(0, 1) * 65535).round().astype("<u2").tobytes()
                ).decode(),
            }
            for name, heads in self.kinds.items()
        }
        return fill_page("attention", {"source": self.source, "target": self.target, "kinds": kinds})

    def save(self, path: Location, **choice: Any) -> None:
        """As .html, or as the .png, .svg or .pdf of `figure(**choice)`."""
        if format_of(path) != "html":
            return self.figure(**choice).save(path)
        if any(value is not None for value in choice.values()):
            raise UserError("The page holds every kind, layer and head. Choose among them only for a picture.")
        return storage.write_output(path, self.html())

    def __repr__(self) -> str:
        return f"<attention of {self.source!r} and {self.target!r}: {', '.join(self.kinds)}>"

    def _repr_html_(self) -> str:
        frame = f'<iframe sandbox="allow-scripts" title="Attention" srcdoc="{html.escape(self.html())}"'
        return frame + ' style="width: 100%; height: 700px; border: 0"></iframe>'


class _Block:
    """One kind's chosen heads, tiled into a single image: a layer to a row, and a head to a column."""

    def __init__(self, kind: str, heads: Heads, layer: int | None, head: int | None) -> None:
        self.kind, self.heads = kind, heads
        layers, count, self.queries, self.keys = heads.weights.shape
        self.layers, self.columns = _chosen(layer, layers, "layer"), _chosen(head, count, "head")
        self.gap, longest = max(self.queries, self.keys) // 16 + 1, max(self.queries, self.keys)
        is_alone = len(self.layers) == len(self.columns) == 1
        panel = min(_WIDTH_INCHES if is_alone else _PANEL_INCHES, _WIDTH_INCHES / len(self.columns))
        # A panel is wide enough for its title, however short the sentence.
        self.cell = max(min(_CELL_INCHES, panel / longest), 0.6 / longest)
        self.width = self.cell * (len(self.columns) * (self.keys + self.gap) - self.gap)
        self.height = self.cell * (len(self.layers) * (self.queries + self.gap) - self.gap)
        self.margin = 1 + 0.07 * max(map(len, heads.keys))

    def draw(self, axes: Any) -> None:
        chosen = self.heads.weights[np.ix_(self.layers, self.columns)]
        padded = np.pad(chosen, [(0, 0), (0, 0), (0, self.gap), (0, self.gap)], constant_values=np.nan)
        tiled = np.block([list(layer) for layer in padded])[: -self.gap, : -self.gap]
        image = axes.imshow(tiled, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        axes.spines[:].set_visible(False)
        self._label(axes.xaxis, self.heads.keys, len(self.columns), rotation=90)
        self._label(axes.yaxis, self.heads.queries, len(self.layers))
        beside = {"textcoords": "offset points", "annotation_clip": False, "fontsize": 8}
        for place, head in enumerate(self.columns):
            middle = place * (self.keys + self.gap) + (self.keys - 1) / 2
            axes.annotate(f"Head {head + 1}", (middle, -0.5), (0, 4), ha="center", **beside)
        for place, layer in enumerate(self.layers):
            middle = place * (self.queries + self.gap) + (self.queries - 1) / 2
            axes.annotate(
                f"Layer {layer + 1}", (tiled.shape[1] - 0.5, middle), (4, 0), va="center", rotation=270, **beside
            )
        axes.set_title(KINDS[self.kind][0], loc="left", pad=19, fontweight="bold", fontfamily="sans-serif")
        tall = min(1, 1.2 / self.height)
        scale = axes.inset_axes([1 + 0.35 / self.width, 1 - tall, 0.08 / self.width, tall])
        axes.figure.colorbar(image, scale, ticks=[0, 0.5, 1]).outline.set_visible(False)
        scale.tick_params(labelsize=7, length=0)

    def _label(self, axis: Any, tokens: list[str], panels: int, **style: Any) -> None:
        """Where the cells are too small for every label, some are left out."""
        indices = range(0, len(tokens), int(np.ceil(_LEAST_LABEL_INCHES / self.cell)))
        places = [panel * (len(tokens) + self.gap) + index for panel in range(panels) for index in indices]
        size = min(7.5, 64 * self.cell * indices.step)
        axis.set_ticks(places, [tokens[i] for i in indices] * panels, fontsize=size, parse_math=False, **style)
        axis.set_tick_params(length=2 * (indices.step > 1), width=0.4, pad=2)


def _chosen(number: int | None, count: int, what: str) -> list[int]:
    if number is not None and not 1 <= number <= count:
        raise UserError(f"There is no {what} {number}. They count from 1 to {count}.")
    return list(range(count)) if number is None else [number - 1]
