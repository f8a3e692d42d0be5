import itertools
import random

import jax.numpy as jnp
import pytest

import transformer
from examples import glossary
from transformer.decoding.stops import Stops, before_any

SOURCES = ["The dog sees the cat.", "The cat sleeps.", "A man and a dog find the old book."]


class Alternating:
    """Counts the tokens of its own beam, and allows only ids whose parity is that of their sum."""

    def __init__(self, tokenizer):
        self.size = tokenizer.size

    def start(self, source):
        return {"sum": len(source)}

    def __call__(self, state, scores, written):
        return jnp.where((jnp.arange(self.size) - state["sum"] // 3) % 2, -jnp.inf, scores)

    def update(self, state, token):
        return {"sum": state["sum"] + token}


def test_the_automaton_ends_where_a_search_of_the_text_does():
    rng, stops = random.Random(0), ["aab", "bé", "abab"]
    tokens = [b"", b"a", b"b", b"ab", b"aa", b"baabb", b"\xc3", b"\xa9", b"c"]
    automaton = Stops(stops, tokens)
    for _ in range(60):
        ids = rng.choices(range(len(tokens)), k=6)
        states = itertools.accumulate(jnp.array(ids), automaton.update, initial=jnp.array(automaton.start("")))
        texts = itertools.accumulate((tokens[one] for one in ids), initial=b"")
        assert [bool(automaton.has_ended(one)) for one in states] == [
            any(stop.encode() in text for stop in stops) for text in texts
        ]
    assert before_any("a: b: c", [": c", ":"], start=2) == "a: b"


def test_an_output_ends_before_a_stop_string(translator):
    (whole,) = translator.translate(SOURCES[:1], beam_size=1)
    stop = whole[whole.index(" ") - 1 :][:3]  # It spans two words.
    ((best,),) = translator.nbest(SOURCES[:1], 1, beam_size=1, stop=[stop, "never"])
    assert best.text == whole[: whole.index(stop)]
    assert len(best.pieces) < len(translator.tokenizer.encode(whole))


@pytest.mark.parametrize(
    "options", [{"beam_size": 3, "stopping": "first"}, pytest.param({"strategy": "sample"}, marks=pytest.mark.slow)]
)
def test_a_processors_state_follows_its_beam(translator, options):
    found = translator.nbest(
        SOURCES, 3, processors="tests.decoding.test_processors:Alternating", max_tokens=8, **options
    )
    for source, hypotheses in zip(SOURCES, found, strict=True):
        for ids in (translator.tokenizer.ids(one.pieces) for one in hypotheses):
            assert [token % 2 for token in ids] == [
                total // 3 % 2 for total in itertools.accumulate(ids[:-1], initial=len(source))
            ]


@pytest.mark.slow
def test_the_example_forces_its_terms(translator):
    outputs = translator.translate(SOURCES, processors="examples.glossary:Glossary")
    assert [[term for term in glossary.TERMS.values() if term in text] for text in outputs] == [
        ["Köter"],
        [],
        ["Köter", "Herr"],
    ]
    assert outputs[1] == translator.translate(SOURCES[1:2])[0]
    with pytest.raises(transformer.UserError, match=r"has no method __init__|has no method start"):
        translator.translate(SOURCES, processors="tests.decoding.test_processors:test_the_example_forces_its_terms")
