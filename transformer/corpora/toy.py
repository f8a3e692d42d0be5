"""A toy English-German corpus, generated from a grammar.

It is far easier than real text, but cannot be translated word by word. German articles and adjectives agree in gender,
number and case, verbs agree with their subject, and the verb moves: second after a fronted adverb, and last after a
modal or in a subordinate clause.
"""

import functools
import random
from typing import NamedTuple

from transformer.corpora.languages import Languages, Pair, lacking
from transformer.errors import UserError, suggest

_SIZES = {"test": 300, "valid": 200, "train": 20_000}
_MASCULINE, _FEMININE, _NEUTER, _PLURAL = range(4)

# English singular and plural, German singular and plural, and gender.
_NOUNS = [
    ("dog", "dogs", "Hund", "Hunde", _MASCULINE),
    ("man", "men", "Mann", "Männer", _MASCULINE),
    ("bird", "birds", "Vogel", "Vögel", _MASCULINE),
    ("king", "kings", "König", "Könige", _MASCULINE),
    ("fox", "foxes", "Fuchs", "Füchse", _MASCULINE),
    ("cat", "cats", "Katze", "Katzen", _FEMININE),
    ("woman", "women", "Frau", "Frauen", _FEMININE),
    ("mouse", "mice", "Maus", "Mäuse", _FEMININE),
    ("cow", "cows", "Kuh", "Kühe", _FEMININE),
    ("child", "children", "Kind", "Kinder", _NEUTER),
    ("horse", "horses", "Pferd", "Pferde", _NEUTER),
    ("pig", "pigs", "Schwein", "Schweine", _NEUTER),
]
_ADJECTIVES = [("small", "klein"), ("big", "groß"), ("young", "jung"), ("hungry", "hungrig"), ("clever", "klug")]
# English stem, German third person singular and infinitive, and the case of the object.
_VERBS = [
    ("see", "sieht", "sehen", "accusative"),
    ("hear", "hört", "hören", "accusative"),
    ("love", "liebt", "lieben", "accusative"),
    ("find", "findet", "finden", "accusative"),
    ("chase", "jagt", "jagen", "accusative"),
    ("help", "hilft", "helfen", "dative"),
    ("follow", "folgt", "folgen", "dative"),
    ("thank", "dankt", "danken", "dative"),
]
_MODALS = [("can", "kann", "können"), ("must", "muss", "müssen"), ("will", "wird", "werden")]
_ADVERBS = [("today", "heute"), ("sometimes", "manchmal"), ("now", "jetzt"), ("perhaps", "vielleicht")]
_CONJUNCTIONS = [("because", "weil"), ("although", "obwohl"), ("if", "wenn")]
# By case, then by gender or plural: the article, and the ending of an adjective after it.
_DEFINITE = {
    "nominative": [("der", "e"), ("die", "e"), ("das", "e"), ("die", "en")],
    "accusative": [("den", "en"), ("die", "e"), ("das", "e"), ("die", "en")],
    "dative": [("dem", "en"), ("der", "en"), ("dem", "en"), ("den", "en")],
}
_INDEFINITE = {
    "nominative": [("ein", "er"), ("eine", "e"), ("ein", "es")],
    "accusative": [("einen", "en"), ("eine", "e"), ("ein", "es")],
    "dative": [("einem", "en"), ("einer", "en"), ("einem", "en")],
}


class _Clause(NamedTuple):
    """An English clause, and the German parts whose order depends on where the clause stands."""

    english: str
    subject: str
    finite_verb: str
    rest: str


def read_toy(split: str, languages: Languages) -> list[Pair]:
    if split not in _SIZES:
        raise UserError(f"There is no corpus toy:{split}. {suggest(split, _SIZES)}")
    for side, language in languages._asdict().items():
        if language not in ("", "en", "de"):
            raise lacking(f"toy:{split}", side, language, ("en", "de"))
    texts = ({"": "", "en": english, "de": german} for english, german in _splits()[split])
    return [(text[languages.source], text[languages.target]) for text in texts]


@functools.cache
def _splits() -> dict[str, list[Pair]]:
    """No sentence is in two splits."""
    rng, pairs = random.Random(0), dict[str, str]()
    while len(pairs) < sum(_SIZES.values()):
        english, german = _sentence(rng)
        pairs[english] = german
    remaining = iter(pairs.items())
    return {split: [next(remaining) for _ in range(size)] for split, size in _SIZES.items()}


def _sentence(rng: random.Random) -> Pair:
    main = _clause(rng)
    english, german = main.english, f"{main.subject} {main.finite_verb} {main.rest}"
    if rng.random() < 0.3:
        adverb, german_adverb = rng.choice(_ADVERBS)
        english, german = f"{adverb} {english}", f"{german_adverb} {main.finite_verb} {main.subject} {main.rest}"
    if rng.random() < 0.3:
        (conjunction, german_conjunction), second = rng.choice(_CONJUNCTIONS), _clause(rng)
        english += f" {conjunction} {second.english}"
        german += f", {german_conjunction} {second.subject} {second.rest} {second.finite_verb}"
    return f"{english[0].upper()}{english[1:]}.", f"{german[0].upper()}{german[1:]}."


def _clause(rng: random.Random) -> _Clause:
    verb, singular, infinitive, case = rng.choice(_VERBS)
    subject, german_subject, is_plural = _noun_phrase(rng, "nominative")
    thing, german_thing, _ = _noun_phrase(rng, case)
    if rng.random() < 0.3:
        modal, *forms = rng.choice(_MODALS)
        return _Clause(
            f"{subject} {modal} {verb} {thing}", german_subject, forms[is_plural], f"{german_thing} {infinitive}"
        )
    verb, finite_verb = (verb, infinitive) if is_plural else (f"{verb}s", singular)
    return _Clause(f"{subject} {verb} {thing}", german_subject, finite_verb, german_thing)


def _noun_phrase(rng: random.Random, case: str) -> tuple[str, str, bool]:
    noun, plural, german, german_plural, gender = rng.choice(_NOUNS)
    if is_plural := rng.random() < 0.3:
        noun, gender = plural, _PLURAL
        german = german_plural + "n" * (case == "dative" and not german_plural.endswith("n"))
    article, declension = ("the", _DEFINITE) if is_plural or rng.random() < 0.6 else ("a", _INDEFINITE)
    german_article, ending = declension[case][gender]
    if rng.random() < 0.4:
        adjective, stem = rng.choice(_ADJECTIVES)
        noun, german = f"{adjective} {noun}", f"{stem}{ending} {german}"
    return f"{article} {noun}", f"{german_article} {german}", is_plural
