import math

import numpy as np
import pytest
import sacrebleu

import transformer
from tests.support.models import (
    examples_of,
    log_probabilities,
    model_def_of,
    one_a_row,
    random_model,
    weights_of,
    with_model,
)
from transformer.corpora.languages import Languages
from transformer.corpora.toy import read_toy

PAIRS = read_toy("test", Languages("en", "de"))[:16]
SOURCES = [source for source, _ in PAIRS]


def test_a_translation_does_not_depend_on_its_batch(translator):
    together = translator.translate(SOURCES)
    assert translator.translate(SOURCES[::-1])[::-1] == together
    assert translator.translate(SOURCES, batch_size=1) == together


def test_blank_lines_stay_in_place(translator):
    (dog,) = translator.translate([SOURCES[0]])
    assert translator.translate(["", SOURCES[0], " \t"]) == ["", dog, ""]
    assert translator.translate([]) == []


def test_nbest_scores_equal_a_fresh_scoring(translator):
    found, vocabulary = translator.nbest(SOURCES, 4), translator.tokenizer
    assert all(len({tuple(one.pieces) for one in hypotheses}) == 4 for hypotheses in found)
    assert [hypotheses[0].text for hypotheses in found] == translator.translate(SOURCES)
    # `score` takes text, so it sees the same tokens only where the model spelt it as the vocabulary does, and ended it.
    comparable = [
        (source, one)
        for source, hypotheses in zip(SOURCES, found, strict=True)
        for one in hypotheses
        if one.pieces == [*vocabulary.pieces(*vocabulary.encode([one.text])), "</s>"] and len(one.pieces) <= 32
    ]
    assert len(comparable) > 20
    scored = translator.score([(source, one.text) for source, one in comparable])
    for (_, one), fresh in zip(comparable, scored, strict=True):
        assert (one.log_probability, len(one.pieces)) == pytest.approx(tuple(fresh), abs=1e-4)
        assert one.score == pytest.approx(fresh.log_probability / ((5 + fresh.tokens) / 6) ** 0.6, abs=1e-4)


def test_a_forced_prefix(translator):
    assert all(line.startswith("Vielleicht 中") for line in translator.translate(SOURCES, prefix="Vielleicht 中"))


@pytest.mark.slow
def test_a_line_break_in_the_output_becomes_a_space(translator):
    assert translator.translate(SOURCES[:1], prefix="a\nb\u2028c\r\nd")[0].startswith("a b c d")


def test_perplexity_is_unsmoothed_and_of_each_piece(translator):
    eos = translator.tokenizer.eos
    sides = ([[*ids, eos] for ids in translator.tokenizer.encode(side)] for side in zip(*PAIRS, strict=True))
    batch = one_a_row(examples_of(*sides, eos), 32)
    log_p = np.asarray(log_probabilities(model_def_of(translator), weights_of(translator), batch))
    mean = np.take_along_axis(log_p, batch.labels[..., None], -1)[batch.target.segments > 0].mean()
    assert translator.evaluate(PAIRS)["perplexity"] == pytest.approx(math.exp(-mean), rel=1e-5)


@pytest.mark.slow
def test_a_sample_depends_on_the_seed_and_the_line_and_not_on_the_batch(translator):
    options, lines = {"strategy": "sample", "temperature": 1.5}, SOURCES[:1] * 16
    samples = translator.translate(lines, **options)
    assert len(set(samples)) > 8
    assert translator.translate(["", *lines[5:]], line_numbers=range(5, 17), **options)[1:] == samples[5:]
    assert translator.translate(lines, seed=1, **options) != samples


def test_mbr_picks_the_sample_with_the_best_mean_chrf(translator):
    texts = [one.text for one in translator.nbest(SOURCES[:1], 16, strategy="mbr", temperature=1.5)[0]]
    means = [np.mean([sacrebleu.sentence_chrf(text, [other]).score for other in texts]) for text in texts]
    assert len(set(texts)) > 8
    assert translator.translate(SOURCES[:1], strategy="mbr", temperature=1.5) == [texts[np.argmax(means)]]


@pytest.mark.parametrize(
    ("positions", "lengths"), [("learned", [32, 32]), pytest.param("sinusoidal", [42, 44], marks=pytest.mark.slow)]
)
def test_each_sentence_has_its_own_limit_and_a_learned_table_ends(translator, positions, lengths):
    model_def, weights = random_model(translator.tokenizer.size, positions=positions)
    weights["embedding.table"] = weights["embedding.table"].at[translator.tokenizer.eos].set(0)  # Never the likeliest.
    untrained = with_model(translator, model_def, weights)
    found = untrained.nbest(["the", "the the the"], 1, beam_size=1, max_extra_length=40)
    assert [len(best.pieces) for [best] in found] == lengths


def test_an_ensemble_needs_one_vocabulary(trained, language_model):
    assert len(transformer.load([trained, trained]).live.ensemble.states) == 2
    with pytest.raises(transformer.UserError, match="different vocabularies"):
        transformer.load([trained, language_model])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 0}, "from 1 to 256"),
        ({"alpha": -1}, "from 0 to 10"),
        ({"beam": 2}, "Unknown decoding option"),
        ({"temperature": 0.5}, "beam ignores --temperature"),
        ({"strategy": "sample", "beam_size": 2}, "sample ignores --beam_size"),
        ({"strategy": "sample", "top_p": 1.5}, "at most 1"),
        ({"checkpoint": "last"}, "transformer.load"),
        ({"prefix": "x " * 5000}, "--prefix has"),
    ],
)
def test_bad_options_are_refused(translator, options, message):
    with pytest.raises(transformer.UserError, match=message):
        translator.translate(SOURCES, **options)


def test_a_language_model_continues_a_prompt_and_each_kind_refuses_the_others_job(language_model, translator):
    model = transformer.load(language_model)
    first, second = model.generate(["The small", "The small"], max_tokens=9)
    assert first != second
    assert first.startswith("The small")
    assert model.evaluate([("", source) for source in SOURCES])["perplexity"] < 40
    with pytest.raises(transformer.UserError, match="generate"):
        model.translate(SOURCES)
    with pytest.raises(transformer.UserError, match="translate"):
        translator.generate(["The"])
    with pytest.raises(transformer.UserError, match="list of sentences"):
        translator.translate("One string.")
