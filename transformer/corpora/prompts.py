"""Sources with no targets, for a reward that needs no reference."""

import contextlib
import functools
from collections.abc import Iterable

from transformer.corpora.conversations import Conversation
from transformer.corpora.corpus import Corpus, is_blank, open_corpus, require_names
from transformer.corpora.languages import Languages, Record
from transformer.corpora.preferences import PROMPTS
from transformer.corpora.templates import is_frame
from transformer.errors import UserError

_NO_TARGET = "."  # It stands for one, so that a prompt is filtered and measured as a pair is.


def open_prompts(names: str, languages: Languages, root: str, template: str = "") -> list[Corpus]:
    """Of a corpus that has targets, they are the sources."""

    def opened(name: str, weight: float) -> Corpus:
        corpus = _with_text(name, languages, root, (template, "")) or _one_sided(name, languages.source, root, template)
        examples, side = functools.partial(_as_pairs, corpus), corpus.languages
        return Corpus(
            name, languages, examples, lambda: ["prompts", side, corpus.fingerprint()], weight, revision=corpus.revision
        )

    return [opened(*one) for one in require_names(names, root)]


def has_only_prompts(names: str, languages: Languages, root: str, templates: tuple[str, str]) -> bool:
    """A corpus that is neither pairs nor prompts is refused later, with its cause."""
    with contextlib.suppress(UserError):
        name = require_names(names, root)[0][0]
        return not _with_text(name, languages, root, templates) and bool(
            _one_sided(name, languages.source, root, templates[0])
        )
    return False


def _one_sided(name: str, language: str, root: str, template: str) -> Corpus:
    """Conversations, a table's column, or lines of text."""
    if template and not is_frame(template):
        return open_corpus(name, Languages("", language), root, templates=("", template))
    turns = _with_text(name, Languages("", "prompt"), root, ("", ""))
    if turns and isinstance(next(iter(turns))[1], Conversation):
        return turns
    columns = (
        _with_text(name, Languages("", language), root, ("", f"{{{one}}}"))
        for one in (language, *PROMPTS)
        if one != "source"
    )
    corpus = next(filter(None, columns), None) or _with_text(name, Languages("", "source"), root, ("", ""))
    return corpus or open_corpus(name, Languages("", language), root)


def _with_text(name: str, languages: Languages, root: str, templates: tuple[str, str]) -> Corpus | None:
    with contextlib.suppress(UserError):
        corpus = open_corpus(name, languages, root, templates=templates)
        if not all(is_blank(record, bool(languages.source)) for record in corpus.examples()):
            return corpus
    return None


def _as_pairs(corpus: Corpus) -> Iterable[Record]:
    return ((record[0 if corpus.languages.source else 1], _NO_TARGET) for record in corpus.examples())
