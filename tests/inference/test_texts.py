import numpy as np
import pandas as pd
import pytest

import transformer
from tests.support.commands import call

PAIRS = [("The dog.", "Der Hund."), ("A cat.", "Eine Katze.")]


@pytest.mark.parametrize("method", ["score", "evaluate"])
@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["The dog.", "Der Hund."], "Pair 1 is 'The dog.'.*zip"),
        (["ab", "cd"], "Pair 1 is 'ab'"),
        ("The dog.", "Pass a list"),
        (None, "Pass a list"),
        ([{"source": "a", "target": "b"}], "Pair 1"),
        ([("a", "b", "c")], "Pair 1"),
        ([PAIRS[0], ("A cat.", None)], "target of pair 2 is None"),
        (pd.DataFrame([PAIRS[0], (float("nan"), "b")]), "source of pair 2 is nan"),
        ([(b"a", b"b")], "Decode it"),
    ],
)
def test_what_is_not_pairs_of_text_is_refused(translator, method, pairs, message):
    with pytest.raises(transformer.UserError, match=message):
        getattr(translator, method)(pairs)


@pytest.mark.parametrize("sentence", [None, float("nan"), b"A cat.", ["A cat."]])
def test_what_is_not_a_sentence_is_refused(translator, sentence):
    with pytest.raises(transformer.UserError, match=r"Sentence 2 is .* not text"):
        translator.translate(["The dog.", sentence])


def test_arrays_and_columns_are_as_good_as_lists(translator):
    table, numbers = pd.DataFrame(PAIRS, columns=["en", "de"], index=[7, 3]), np.arange(1, 3)
    for pairs in (np.array(PAIRS), table, zip(table.en, table.de, strict=True)):
        assert translator.score(pairs, line_numbers=numbers) == translator.score(PAIRS)
    assert translator.evaluate(table) == translator.evaluate(PAIRS)
    for sources in (table.en, np.array(PAIRS)[:, 0]):
        assert translator.translate(sources, line_numbers=numbers) == translator.translate(["The dog.", "A cat."])


def test_data_given_twice_reads_both():
    both = call("corpus", "--data=toy:valid", "--data=toy:test").out
    assert both == call("corpus", "--data=toy:valid").out + call("corpus", "--data=toy:test").out
