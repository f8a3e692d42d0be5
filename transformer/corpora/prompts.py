"""Sources with no targets, for a reward that needs no reference."""

import contextlib
import functools
from collections.abc import Iterable

from transformer.corpora.corpus import Corpus, is_blank, open_corpora, open_corpus, require_names
from transformer.corpora.languages import Lacking, Languages, Record
from transformer.corpora.preferences import PROMPTS
from transformer.corpora.templates import is_frame
from transformer.errors import UserError


def open_prompts(names: str, languages: Languages, root: str, template: str = "") -> list[Corpus]:
    """Each prompt stands for its own target too, so that it is filtered and measured as a pair is."""

    def opened(name: str, weight: float) -> Corpus:
        corpus = _of_prompts(name, languages.source, root, "" if is_frame(template) else template)
        examples = functools.partial(_doubled, corpus)
        return Corpus(
            name, languages, examples, lambda: ["prompts", corpus.fingerprint()], weight, revision=corpus.revision
        )

    return [opened(*one) for one in require_names(names, root)]


def has_only_prompts(names: str, languages: Languages, root: str, templates: tuple[str, str]) -> bool:
    """A corpus that is neither pairs nor prompts is refused later, with its cause."""
    with contextlib.suppress(UserError):
        corpus = open_corpora(names, languages, root, templates=templates)[0]
        if not all(is_blank(record, has_source=True) for record in corpus.examples()):
            return False
    with contextlib.suppress(UserError):
        return bool(open_prompts(names, languages, root, templates[0]))
    return False


def _of_prompts(name: str, language: str, root: str, template: str) -> Corpus:
    """A table's column is named for the language, or is one of the usual names."""
    for label in (language, *PROMPTS):
        with contextlib.suppress(Lacking):
            corpus = open_corpus(name, Languages("", label), root, templates=("", template))
            if any(record[1].strip() for record in corpus.examples()):
                return corpus
    raise UserError(f"{name} holds no prompts. In a table, name their column {language} or prompt.")


def _doubled(corpus: Corpus) -> Iterable[Record]:
    return ((record[1], str(record[1])) for record in corpus.examples())
