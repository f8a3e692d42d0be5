"""A corpus in each of a multilingual run's directions, and the balance between them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from transformer.corpora.corpus import Corpus, is_blank, open_corpora, open_corpus, require_names, two_files
from transformer.corpora.formats.headerless import named_languages
from transformer.corpora.languages import UNLABELLED, Lacking, Languages, Pair, Record, is_language
from transformer.corpora.layouts import USUAL_LAYOUTS, groups_among
from transformer.corpora.templates import NO_TEMPLATES, Templates
from transformer.errors import UserError


def open_in_directions(
    names: str,
    directions: Sequence[Languages],
    root: str = ".",
    source: str = "",
    templates: tuple[str, str] = NO_TEMPLATES,
) -> list[Corpus]:
    """Where only reading shows that a corpus lacks a direction, it is there and empty."""
    if len(directions) == 1:
        return open_corpora(names, directions[0], root, source, templates)
    corpora: list[Corpus] = []
    for name, weight in require_names(names, root):
        stated, found = name + _stated_by_its_files(name, root), []
        for languages in directions:
            labelled = Templates(*templates).for_reading(languages)
            opener = functools.partial(open_corpus, stated, root=root, source=source, templates=labelled)
            as_it_stands = functools.cache(functools.partial(_first_pair, functools.partial(opener, UNLABELLED)))
            try:
                found.append(_if_it_has_them(opener(languages), as_it_stands))
            except Lacking as error:
                lack = error
        if not found:
            raise in_no_direction(name, directions, str(lack).partition(" Choose with")[0])
        corpora += [dataclasses.replace(corpus, weight=weight) for corpus in found]
    return corpora


def in_no_direction(name: str, directions: Sequence[Languages], cause: str = "") -> UserError:
    return UserError(f"{name} has no pairs in any of the directions {', '.join(map(str, directions))}. {cause}".strip())


def balanced_weights(corpora: Sequence[Corpus], sizes: Sequence[int], temperature: float) -> list[float]:
    """A direction with n pairs gets a share in proportion to n^(1/temperature). The largest keeps its weights."""
    totals = dict.fromkeys((corpus.languages for corpus in corpora), 0.0)
    for corpus, size in zip(corpora, sizes, strict=True):
        totals[corpus.languages] += corpus.weight * size
    shortfalls = max(totals.values()) / np.array([totals[corpus.languages] or np.inf for corpus in corpora])
    factors = np.maximum(shortfalls, 1) ** (1 - 1 / temperature)
    return [corpus.weight * factor for corpus, factor in zip(corpora, factors.tolist(), strict=True)]


def _stated_by_its_files(name: str, root: str) -> str:
    """For a.en+b.de, #en-de."""
    labels = [next(groups_among([file], USUAL_LAYOUTS), None) for file in two_files(name, root)]
    codes = [next(iter(group.files)).replace("-", "_") for group in labels if group]
    return f"#{codes[0]}-{codes[1]}" if len(codes) == 2 and all(map(is_language, codes)) else ""


def _if_it_has_them(corpus: Corpus, as_it_stands: Callable[[], Pair | None]) -> Corpus:
    """A corpus that gives the same first pair when no languages are asked for has none of its own."""
    first_pair = functools.cache(functools.partial(_first_pair, lambda: corpus))

    def examples() -> Iterable[Record]:
        if first_pair() is None:
            return ()
        if first_pair() == as_it_stands():
            likely = named_languages(corpus.name, corpus.languages) or corpus.languages
            raise UserError(
                f"{corpus.name} does not name its languages, so it would be read alike in every direction. "
                f"Say which they are, in its own order, as in {corpus.name}#{likely}"
            )
        return corpus.examples()

    return dataclasses.replace(corpus, examples=examples)


def _first_pair(opener: Callable[[], Corpus]) -> Pair | None:
    try:
        return next((pair for pair in opener().as_written() if not is_blank(pair, has_source=True)), None)
    except Lacking:
        return None
