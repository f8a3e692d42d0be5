"""Any metric as a score for each sentence: for a program, for MBR and with no reference."""

import json

import numpy as np
import pytest
import sacrebleu

import transformer
from tests.support.commands import call, refusal
from transformer.decoding.mbr import expected_utilities
from transformer.evaluation.metrics import utilities
from transformer.evaluation.references import References

GIVEN = ["Ein Hund rennt.", "Ein Hund", "Eine Katze rennt schnell.", "Ein Hund"]
RIGHT = ["Ein Hund rennt schnell.", "Ein Hund", "Ein Hund rennt.", "Zwei Katzen"]
OWN = "tests.support.rewards"


@pytest.mark.parametrize("name", ["bleu", "chrf", "ter"])
def test_a_sentences_score_is_sacrebleus(name):
    theirs = getattr(sacrebleu, f"sentence_{name}")
    assert transformer.load_metric(name)(GIVEN, RIGHT) == pytest.approx(
        [theirs(a, [b]).score for a, b in zip(GIVEN, RIGHT, strict=True)]
    )
    sign, groups = -1 if name == "ter" else 1, [GIVEN, RIGHT]
    expected = [[sign * np.mean([theirs(one, [other]).score for other in group]) for one in group] for group in groups]
    np.testing.assert_allclose(expected_utilities(groups, ["a", "b"], name, "de"), expected, rtol=1e-6)


def test_a_metric_of_whole_texts_is_called_for_each_sentence():
    assert transformer.load_metric(f"{OWN}:total_brevity")(GIVEN) == [-len(one) for one in GIVEN]


def test_only_a_metric_that_needs_references_asks_for_them(tmp_path):
    (tmp_path / "out").write_text("ab\nabcd\n")
    command = ["bleu", f"--hypothesis={tmp_path}/out"]
    assert json.loads(call(*command, f"--metrics={OWN}:brevity", "--json").out)[f"{OWN}:brevity"] == -3
    assert "--reference" in refusal(*command)
    assert "`references` were None" in refusal(*command, f"--metrics={OWN}:length_of_the_reference")
    with pytest.raises(transformer.UserError, match="one reference and one source for each"):
        transformer.load_metric("chrf")(GIVEN, RIGHT[:1])


def test_mbr_chooses_by_the_utility_that_is_named(translator):
    samples = [one.text for one in translator.nbest(["A dog sees a cat."], 8, strategy="sample")[0]]
    chosen = translator.translate(["A dog sees a cat."], strategy="mbr", samples=8, utility=f"{OWN}:brevity")
    assert len(chosen[0]) == min(map(len, samples)) < max(map(len, samples))


def test_a_runaway_sample_gets_the_worst_score():
    found = utilities("ter", ["a b", "a " * 600, "c d e f"], References([["a b"] * 3], "en"))
    assert found.tolist() == [0, -200, -200]
