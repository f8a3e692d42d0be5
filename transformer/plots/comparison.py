"""The page of a comparison."""

import base64
from typing import Any

from transformer.plots.curves import Curve, draw_curves
from transformer.plots.figures import Picture, fill_page


def comparison_page(table: str, warnings: list[str], curves: Picture | None, analysis: dict[str, Any] | None) -> str:
    """`table` is HTML."""
    pictures = {"curves": curves, "lengths": _by_length(analysis) if analysis else None}
    # As an image, nothing in an SVG can run.
    addresses = {
        name: "data:image/svg+xml;base64," + base64.b64encode(picture.rendered("svg")).decode()
        for name, picture in pictures.items()
        if picture
    }
    return fill_page("comparison", {"warnings": warnings, "pictures": addresses, "analysis": analysis}, table=table)


def _by_length(analysis: dict[str, Any]) -> Picture:
    places = range(len(analysis["buckets"]))
    curves = [Curve(system["name"], places, system["by_length"]) for system in analysis["systems"]]
    picture = draw_curves({analysis["metric"]: curves}, analysis["unit"])
    picture.axes[0].set_xticks(places, list(analysis["buckets"]))
    return picture
