"""What all pictures share: Matplotlib's figure and style, and pages of one file that need no network."""

import io
import json
import re
import warnings
from collections.abc import Iterable
from importlib import resources
from pathlib import PurePath
from typing import Any

import matplotlib
from matplotlib import font_manager, ticker
from matplotlib.figure import Figure

from transformer import storage
from transformer.console import warn_once
from transformer.errors import UserError
from transformer.storage import Location

FORMATS = ("png", "svg", "pdf")
_MOST_PIXELS = 10_000  # On a side.
# Sentences and names are text, even with a $ or an _ in them. Journals refuse PDF's Type 3 fonts.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "pdf.fonttype": 42, "svg.hashsalt": "0"}


class Picture(Figure):
    """A figure that a notebook shows by itself, without pyplot."""

    def rendered(self, file_format: str, dpi: int = 200) -> bytes:
        content = io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dpi = min(dpi, int(_MOST_PIXELS / max(self.get_size_inches())))
            self.savefig(content, format=file_format, dpi=dpi, bbox_inches="tight")
        if any("missing from font" in str(warning.message) for warning in caught):
            warn_once("Some letters show as boxes, since Matplotlib knows no font with them. An .html page shows them.")
        return content.getvalue()

    def save(self, path: Location) -> None:
        if format_of(path) not in FORMATS:
            raise UserError(f"Cannot tell the format of {path}. End its name in .png, .svg or .pdf.")
        storage.write_output(path, self.rendered(format_of(path)))

    def _repr_png_(self) -> bytes:
        return self.rendered("png", dpi=100)


def style_for(texts: Iterable[str]) -> Any:
    """The context to draw in. Installed fonts stand in for letters that Matplotlib's own lacks."""
    families, missing = list(matplotlib.rcParams["font.family"]), set(map(ord, "".join(texts)))
    missing -= font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap().keys()
    for font in font_manager.fontManager.ttflist if missing else ():
        # Last Resort has a box for every letter.
        is_plain = font.style == "normal" and font.weight == 400 and not font.name.startswith("Last Resort")
        if is_plain and (letters := missing & font_manager.get_font(font.fname).get_charmap().keys()):
            families, missing = [*families, font.name], missing - letters
    return matplotlib.rc_context(_STYLE | {"font.family": families})


def plain_log_ticks(axis: Any) -> None:
    """Round numbers written out, as many as fit, whether the axis spans a tenth of a decade or several."""
    low, high = axis.get_view_interval()
    steps = (1,) if high > 100 * low else (1, 2, 5)
    axis.set_major_locator(ticker.MaxNLocator(5) if high < 8 * low else ticker.LogLocator(subs=steps))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(ticker.NullFormatter())


def format_of(path: Location) -> str:
    return PurePath(path).suffix.lower().removeprefix(".")


def fill_page(name: str, data: Any, **markup: str) -> str:
    """NAME.html, with NAME.js at {script}, the data at {data}, and markup that is safe already at its own names."""
    page, script = (resources.files(__package__).joinpath(f"{name}.{end}").read_text("utf-8") for end in ("html", "js"))
    # With no < in it, no sentence can end the script element.
    parts = {"script": script, "data": json.dumps(data).replace("<", "\\u003c"), **markup}
    return re.sub(r"\{(\w+)\}", lambda place: parts.get(place[1], place[0]), page)
