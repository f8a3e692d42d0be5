import json

import pytest

from tests.support.commands import call, refusal
from transformer.corpora.sentences import join, split

SENTENCES = ["The dog sees a cat.", "Today the king helps a man.", "A bird must find the cow."]


@pytest.mark.slow
def test_odd_white_space_gives_the_clean_lines_translation_unless_it_is_to_be_kept(translator):
    line = SENTENCES[1]
    odd = [line.replace(" ", "\u00a0"), line.replace(" ", "\t"), f"    {line} ", line.replace(" ", "   ")]
    assert translator.translate(odd) == translator.translate([line]) * 4
    clean, tidied, kept = (
        translator.score([(source, "Der Hund.")], keep_whitespace=keep)[0]
        for source, keep in [(line, False), (odd[1], False), (odd[1], True)]
    )
    assert clean == tidied != kept


def test_sentences_are_split_and_joined_as_their_language_does():
    assert split("Am 3. Mai kam Dr. Roth. Er blieb.", "deu_Latn") == ["Am 3. Mai kam Dr. Roth.", "Er blieb."]
    assert (
        join(split("他来了。她走了。", "cmn_Hans"), "zh") == "他来了。她走了。" != join(["他来了。", "她走了。"], "th")
    )


def test_evaluate_takes_further_references_named_sets_and_keeps_the_translations(trained, translator, tmp_path):
    written = translator.translate(SENTENCES)
    for name, lines in {"c.en": SENTENCES, "c.de": ["a b c d"] * 3, "own": written}.items():
        (tmp_path / name).write_text("".join(line + "\n" for line in lines))
    command = ["evaluate", f"--workdir={trained}", "--json"]
    both = json.loads(
        call(*command, f"--data={tmp_path}/c", *(f"--reference={tmp_path}/{r}" for r in ("c.de", "own"))).out
    )
    assert both["bleu"] == pytest.approx(100) and both["signature"].startswith("nrefs:2")
    assert both == translator.evaluate(zip(SENTENCES, ["a b c d"] * 3, strict=True), references=[written])

    sets = f"--data=far={tmp_path}/c,near={tmp_path}/c.en+own"
    scores = json.loads(call(*command, sets, "--metrics=ter", f"--output={tmp_path}/out").out)
    assert scores["ter"] == scores["sets"]["far"]["ter"] > scores["sets"]["near"]["ter"] == 0
    assert (tmp_path / "out/near.txt").read_text().splitlines() == written
    assert [line.split()[0] for line in call(*command[:2], sets).out.splitlines()[:3]] == ["set", "far", "near"]
    assert "one set" in refusal(*command, sets, f"--reference={tmp_path}/own")
