"""Under default settings, no text is lost on its way into a model or out of it."""

import dataclasses
import json
import math

import pytest

import transformer
from tests.support.commands import call
from tests.support.configs import tiny
from tests.support.models import random_model, with_model
from transformer.cli import streams
from transformer.inference.reading import Reader
from transformer.tokenizers.sentencepiece import SentencePieceTokenizer

SENTENCES = ["The dog sees a cat.", "Today the king helps a man.", "A bird must find the cow."]


def with_data(run, **changes):
    data = dataclasses.replace(run.config.data, **changes)
    return dataclasses.replace(run, config=dataclasses.replace(run.config, data=data))


def test_a_model_of_single_sentences_splits_a_paragraph_but_not_a_test_set(translator):
    paragraph, apart = "  ".join(SENTENCES), " ".join(translator.translate(SENTENCES))
    assert translator.translate([paragraph, " "]) == [apart, ""]
    (whole,) = translator.translate([paragraph], split_sentences=False)
    assert whole == translator.nbest([paragraph], 1)[0][0].text != apart
    assert translator.evaluate([(paragraph, whole)], metrics="exact_match")["exact_match"] == 100
    assert translator.evaluate([(paragraph, apart)], metrics="exact_match", split_sentences=True)["exact_match"] == 100


def test_the_command_splits_unless_it_is_told_not_to(trained, translator, tmp_path):
    (tmp_path / "in").write_text(paragraph := " ".join(SENTENCES))
    for flags, is_split in [([], True), (["--nosplit_sentences"], False), (["--split_sentences"], True)]:
        written = call("translate", f"--workdir={trained}", f"--input={tmp_path}/in", *flags).out
        assert written == translator.translate([paragraph], split_sentences=is_split)[0] + "\n"


@pytest.mark.parametrize("line", ["the dog sees a cat, " * 80, " ".join(SENTENCES * 20), "dog" * 400, "狗" * 200])
@pytest.mark.parametrize(("by_sentence", "positions"), [(False, 32), (True, math.inf)])
def test_a_long_line_is_read_in_parts_that_lose_none_of_it(translator, line, by_sentence, positions):
    reader = Reader(translator.config, translator.config.decode, translator.tokenizer, positions)
    (parts,) = reader.parts([line], by_sentence)
    assert "".join("".join(parts).split()) == "".join(line.split())
    assert max(map(len, translator.tokenizer.framed(parts, "source"))) <= translator.config.data.max_length
    assert "." not in line or all(part.endswith(".") for part in parts)


def test_an_article_is_read_whole_where_lines_are_not_split(translator):
    reader = Reader(translator.config, translator.config.decode, translator.tokenizer, math.inf)
    assert reader.parts([article := " ".join(SENTENCES * 20)], by_sentence=False) == [[article]]


def test_only_a_run_that_was_trained_to_truncate_cuts_a_source(translator, capsys):
    pairs = [("the dog " * 30 + ending, "Der Hund.") for ending in ("sees", "helps")]
    first, second = translator.score(pairs)
    assert first != second
    assert not capsys.readouterr().err
    first, second = with_data(translator, truncate=True).score(pairs)
    assert first == pytest.approx(second)
    assert "line 2: the source is cut to 32 tokens" in capsys.readouterr().err


def test_a_long_target_is_scored_whole(translator):
    pairs = [("The dog.", "der Hund " * 30 + ending) for ending in ("sieht", "sieht die Katze")]
    scores = translator.score(pairs)
    assert [one.tokens for one in scores] == [len(translator.tokenizer.encode(target)) + 1 for _, target in pairs]
    assert scores[1].log_probability != scores[0].log_probability


def test_past_the_models_positions_score_refuses_and_perplexity_says_what_it_left_out(translator, capsys):
    run = with_model(translator, *random_model(translator.tokenizer.size, positions="learned"))
    pairs = [("The dog.", "Der Hund."), ("The cat.", "die Katze " * 30)]
    with pytest.raises(transformer.UserError, match=r"In line 2, the target has \d+ tokens, past this model's 32"):
        run.score(pairs)
    both, first = run.score_examples(pairs), run.score(pairs[:1])
    assert (both[0], both[1].log_probability) == (first[0], None)
    assert "left out of the loss and the perplexity" in capsys.readouterr().err


@pytest.mark.slow
def test_outputs_that_reach_their_limit_are_counted_over_all_windows(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "WINDOW", 4)
    (tmp_path / "c.en").write_text(f"{SENTENCES[0]}\n{SENTENCES[1]}\n" * 5)
    (tmp_path / "c.de").write_text("Hund\n" * 10)
    for command, flag in [("translate", f"--input={tmp_path}/c.en"), ("evaluate", f"--data={tmp_path}/c")]:
        err = call(command, f"--workdir={trained}", flag, "--max_tokens=2", "--min_tokens=2").err
        warned = [line.split(": ")[1] for line in err.splitlines() if "stops at its limit" in line]
        place = f"{tmp_path}/c, " * (command == "evaluate")
        assert warned == [place + one for one in ("line 1", "line 2", "line 3", "10 lines in all")]


def test_each_score_has_its_line_and_its_text(trained, tmp_path):
    (tmp_path / "a.tsv").write_text("The dog.\tDer Hund.\n\nThe cat.\tDie Katze.\n")
    rows = map(json.loads, call("score", f"--workdir={trained}", f"--data={tmp_path}/a.tsv").out.splitlines())
    found = [(row["line"], row["source"], row["target"], row["unknown"]) for row in rows]
    assert found == [(1, "The dog.", "Der Hund.", 0), (3, "The cat.", "Die Katze.", 0)]


@pytest.mark.slow
def test_samples_of_a_model_that_writes_bytes_at_random_are_valid_text(translator):
    run = with_model(translator, *random_model(translator.tokenizer.size))
    texts = [one.text for one in run.nbest(SENTENCES[:1], 64, strategy="sample", max_tokens=16)[0]]
    assert sum(len(text) for text in texts) > 500
    assert not [letter for text in texts for letter in text if letter == "\ufffd" or (letter < " " and letter != "\t")]


def test_a_special_token_is_a_token_in_a_template_and_text_in_a_corpus():
    plain = SentencePieceTokenizer.of_characters("ab")

    def pieces(text, **data):
        tokenizer = plain.directed(tiny(**{f"data__{key}": value for key, value in data.items()}).data)
        return tokenizer, tokenizer.framed([text], "source")[0]

    tokenizer, ids = pieces("a</s>{b}", source_template="{target_language}</s>{source}!")
    assert ids == [*plain.encode("de"), plain.eos, *plain.encode("a</s>{b}!"), plain.eos]
    assert tokenizer.cut(ids, "source", 6) == [*plain.encode("de"), plain.eos, *plain.encode("a!"), plain.eos]
    _, ids = pieces("a </s> b</s>", source_template="{question} </s> {context}")
    assert ids == [*plain.encode("a "), plain.eos, *plain.encode(" b</s>"), plain.eos]


@pytest.mark.parametrize(("characters", "tokens"), [("aé", 4), ("", 5)])
def test_a_vocabulary_of_characters_or_of_bytes_has_one_token_for_each(characters, tokens):
    assert len(SentencePieceTokenizer.of_characters(characters).encode("aé a")) == tokens
