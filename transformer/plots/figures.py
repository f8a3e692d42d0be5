"""What all of Matplotlib's pictures here share."""

import io
import warnings
from pathlib import PurePath
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from transformer import storage
from transformer.console import warn_once
from transformer.errors import UserError
from transformer.storage import Location

FORMATS = ("png", "svg", "pdf")
_MOST_PIXELS = 10_000  # On a side.
# Sentences and names are text, even with a $ or an _ in them. Journals refuse PDF's Type 3 fonts.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "pdf.fonttype": 42, "svg.hashsalt": "0"}


class Picture(Figure):
    """A figure that a notebook shows by itself, without pyplot."""

    def rendered(self, file_format: str, dpi: int = 200) -> bytes:
        content = io.BytesIO()
        with matplotlib.rc_context(STYLE), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dpi = min(dpi, int(_MOST_PIXELS / max(self.get_size_inches())))
            self.savefig(content, format=file_format, dpi=dpi, bbox_inches="tight")
        if any("missing from font" in str(warning.message) for warning in caught):
            warn_once("Some letters show as boxes. Set font.family in your matplotlibrc to a font that has them.")
        return content.getvalue()

    def save(self, path: Location) -> None:
        if format_of(path) not in FORMATS:
            raise UserError(f"Cannot tell the format of {path}. End its name in .png, .svg or .pdf.")
        storage.write_output(path, self.rendered(format_of(path)))

    def _repr_png_(self) -> bytes:
        return self.rendered("png", dpi=100)


def format_of(path: Location) -> str:
    return PurePath(path).suffix.lower().removeprefix(".")
