"""Scores of several sets or directions are nested. Each subset is named as news, en-de or news.en-de."""

from collections.abc import Iterator
from typing import Any


def subsets_of(scores: dict[str, Any], within: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    for name, subset in (scores.get("sets") or scores.get("directions", {})).items():
        yield within + name, subset
        yield from subsets_of(subset, f"{within}{name}.")
