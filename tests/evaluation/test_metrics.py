"""Each metric against its library or a sum done on paper, in several scripts and at its limit."""

import json
import random
import tracemalloc
import unicodedata

import jiwer
import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.significance import PairedTest

from tests.support.commands import call, refusal
from transformer.cli.printing import print_scores
from transformer.config.metrics import TITLES, USUAL, is_better_low
from transformer.errors import UserError
from transformer.evaluation.metrics import scorer_of
from transformer.evaluation.references import References
from transformer.evaluation.scores import require_scorable, score_translations
from transformer.evaluation.significance import bootstrap

CHINESE = ["他昨天买了三本新书。", "火车八点准时出发。"], ["他今天买了三本旧书。", "火车八点准时出发。"]
THAI = ["แมวนอนอยู่บนเก้าอี้"], ["หมานอนอยู่บนเก้าอี้"]


def score(name, hypotheses, *streams, language=""):
    return score_translations(hypotheses, References(streams, language), [name])[name]


def noisy(seed, count=30):
    rng, words = random.Random(seed), ["the", "small", "grey", "cat", "sat", "on", "a", "warm", "mat", "today."]
    return [" ".join(rng.choice(words) for _ in range(rng.randrange(3, 9))) for _ in range(count)]


@pytest.fixture
def command(tmp_path):
    def write(hypotheses, references):
        for name, lines in (("h", hypotheses), ("r", references)):
            (tmp_path / name).write_text("".join(line + "\n" for line in lines))
        return ["bleu", f"--hypothesis={tmp_path / 'h'}", f"--reference={tmp_path / 'r'}", "--json"]

    return write


def test_error_rates_are_jiwers():
    hypotheses, references = [*noisy(0), "", "extra words"], [*noisy(1), "missed", ""]
    assert score("wer", hypotheses, references) == pytest.approx(100 * jiwer.wer(references, hypotheses))
    assert score("cer", hypotheses, references) == pytest.approx(100 * jiwer.cer(references, hypotheses))
    assert [name for name in TITLES if is_better_low(name)] == ["ter", "wer", "cer"]


def test_each_sentence_takes_its_nearest_reference():
    given, references = ["a b", "c d e", "F"], (["x y z", "c d", "f"], ["a  b ", None, "f g h"])
    assert score("exact_match", given, *references) == pytest.approx(100 / 3)
    assert score("wer", given, *references) == pytest.approx(100 * (0 + 1 + 1) / (2 + 2 + 1))


def test_a_combining_accent_is_no_error():
    composed = ["très âgé"]
    decomposed = [unicodedata.normalize("NFD", composed[0])]
    assert [score(name, composed, decomposed) for name in ("exact_match", "wer", "cer", "rouge1")] == [100, 0, 0, 100]


@pytest.mark.parametrize(
    ("given", "right", "expected"),
    [
        ("Wir zählen schöne Tage.", "Wir zöhlen schüne Täge.", 25),
        ("Кошка спит на окне", "кошка спит на полу", 75),
        ("Η γάτα κοιμάται εδώ", "Η γάτα τρώει εκεί", 50),
        ("बिल्ली सो रही है", "बल्ला सो रहा है", 50),
        ("القطة نائمة", "القطة جائعة", 50),
        ("고양이가 잔다", "강아지가 잔다", 50),
        ("我用Python写。", "我用Java写！", 75),
        ("กินข้าว", "กันข้าว", 80),
    ],
)
def test_rouge_reads_the_words_of_any_script(given, right, expected):
    assert score("rouge1", [given], [right]) == pytest.approx(expected)
    assert score("rougeL", [right], [right]) == score("rougeLsum", [right], [right]) == 100


@pytest.mark.parametrize("language", ["en", "", "summary"])
def test_english_rouge_is_the_librarys_even_with_a_borrowed_word(language):
    given, right = [*noisy(0), "A naïve café_owner's 3.5%"], [*noisy(1), "The naïve owner of a cafe"]
    for name in ("rouge1", "rouge2", "rougeL"):
        expected = np.mean([RougeScorer([name]).score(*both)[name].fmeasure for both in zip(right, given, strict=True)])
        assert score(name, given, right, language=language) == pytest.approx(100 * expected)


def test_rouge_lsum_is_the_librarys_on_the_sentences():
    given, right = ["Dr. Lee left early.", "It rained all day."], ["It snowed all day.", "Then Dr. Lee left."]
    expected = 100 * RougeScorer(["rougeLsum"]).score("\n".join(right), "\n".join(given))["rougeLsum"].fmeasure
    for gap in " \n":
        assert score("rougeLsum", [gap.join(given)], [gap.join(right)]) == pytest.approx(expected)
    assert score("rougeL", [" ".join(given)], [" ".join(right)]) < expected
    assert score("rougeLsum", ["猫睡了。狗跑了。"], ["狗跑了。猫睡了。"]) == 100


@pytest.mark.parametrize("flags", [[], ["--target_language=zh"], ["--target_language=de"]])
def test_chinese_is_scored_as_sacrebleu_scores_it_when_told(command, flags):
    result = call(*command(*CHINESE), "--metrics=bleu,ter,cer,paper_bleu,token_bleu,wer", *flags)
    scores, (given, right) = json.loads(result.out), CHINESE
    for name, metric in {"bleu": BLEU(trg_lang="zh"), "ter": TER(normalized=True, asian_support=True)}.items():
        assert scores[name] == pytest.approx(metric.corpus_score(given, [right]).score)
        assert scores["signatures"][name] == str(metric.get_signature())
    assert [scores["ter"], scores["cer"]] == pytest.approx([100 * 2 / 19] * 2)
    assert not {"paper_bleu", "token_bleu", "wer"} & scores.keys()


def test_a_few_foreign_words_do_not_decide_the_script(command):
    for line, tokeniser in {"The sign said 北京 in red.": "13a", "请在 GitHub 上更新 README 文件。": "zh"}.items():
        assert f"tok:{tokeniser}" in call(*command([line], [line])).out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ter", THAI),
        ("wer", THAI),
        ("ter", (["ねこがねています"], ["いぬがねています"])),
        ("paper_bleu", CHINESE),
        ("paper_bleu", (["Ọ̀rẹ́ mi dé"], ["Ọ̀rẹ́ mi lọ"])),
    ],
)
def test_a_metric_that_cannot_read_the_script_is_refused_alone(command, name, text):
    assert "script" in refusal(*command(*text), f"--metrics={name}")


def test_text_that_was_split_into_words_keeps_the_metrics_on_words():
    given, right = ["แมว นอน อยู่ บน เก้าอี้"], ["หมา นอน อยู่ บน เก้าอี้"]
    assert score("ter", given, right) == score("wer", given, right) == pytest.approx(20)


def test_a_part_of_a_set_is_read_as_the_whole_is():
    references = References([[*CHINESE[1], "OK, go!"]], "")
    expected = TER(normalized=True, asian_support=True).corpus_score(["OK go"], [["OK, go!"]]).score
    assert scorer_of("ter", "").score(["OK go"], references.among([2])) == expected


@pytest.mark.parametrize(("name", "most"), [("ter", 500), ("rougeL", 3000), ("rougeLsum", 3000), ("wer", 100_000)])
def test_a_line_past_the_limit_is_refused_by_the_command_and_left_out_of_a_validation(command, name, most):
    short, long = ["a b", "a b"], ["a b", "a " * (most + 1)]
    for kind, text in {"hypothesis": (long, short), "reference": (short, long)}.items():
        message = refusal(*command(*text), f"--metrics=bleu,{name}")
        assert f"at most {most:,} words a line, but {kind} 2 has {most + 1:,}" in message
    scores = score_translations(long, References([short], "de"), ["chrf", name])
    assert name not in scores and scores["chrf"] > 0
    require_scorable(References([["a " * most]], "de"), [name])
    with pytest.raises(UserError, match="at most"):
        require_scorable(References([long], "de"), [name])
    with pytest.raises(UserError, match="at most"):
        bootstrap(scorer_of(name, "de"), short, References([short], "de"), long)


@pytest.mark.parametrize("name", ["bleu", "chrf"])
def test_memory_does_not_grow_with_the_n_grams_of_the_text(name):
    lines = [" ".join(f"w{number}" for number in range(25))] * 500
    score(name, lines[:1], lines[:1])
    tracemalloc.start()
    score(name, lines, lines)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * len(lines)  # The n-grams of a line take 7 KB for BLEU, and over 20 KB for chrF.


@pytest.mark.parametrize(("name", "metric"), [("bleu", BLEU()), ("chrf++", CHRF(word_order=2)), ("ter", TER())])
def test_the_bootstrap_and_the_signature_are_sacrebleus(name, metric):
    first, second, streams = noisy(0, 31), noisy(1, 31), [noisy(2, 31), [None, *noisy(3)]]
    references = References(streams, "en")
    scores = score_translations(second, references, [name])
    assert scores[name] == pytest.approx(metric.corpus_score(second, streams).score)
    assert scores["signatures"][name] == str(metric.get_signature())
    *_, (_, theirs) = PairedTest([("a", first), ("b", second)], {"": metric}, streams, "bs")()[1].values()
    ours = bootstrap(scorer_of(name, "en"), second, references, first)
    assert ours == pytest.approx((theirs.ci, theirs.p_value), abs=1e-4)


@pytest.mark.parametrize("name", ["exact_match", "wer", "cer", "rougeLsum"])
def test_compare_finds_the_perfect_system_significantly_better(command, tmp_path, name):
    command(noisy(0), noisy(1))
    files = tmp_path / "h", tmp_path / "r", f"--reference={tmp_path / 'r'}", "--target_language=en"
    worse, perfect = json.loads(call("compare", *files, f"--metric={name}", "--json").out)["rows"]
    assert worse["score"] == pytest.approx(score(name, noisy(0), noisy(1)))
    assert (perfect["score"], perfect["interval"]) == (0 if is_better_low(name) else 100, 0)
    assert perfect["p_test_set"] < 0.01


def test_printing_says_what_the_perplexity_leaves_out_and_copes_with_missing_scores(capsys):
    german = {"sentences": 3, "loss": 1.0, "perplexity": 2.72, "unknown_sentences": 0, **dict.fromkeys(USUAL, 1.0)}
    chinese = {"sentences": 2, "loss": None, "perplexity": None, "unknown_sentences": 2, "bleu": 5.0}
    print_scores(german)
    assert "leaves out" not in capsys.readouterr().out
    print_scores(chinese | {"long_sentences": 1})
    out = capsys.readouterr().out
    assert "leaves out 2 targets that the vocabulary cannot spell" in out and "None" not in out
    assert "leaves out 1 target that the model has too few positions for" in out
    print_scores({"sets": {"zh": chinese, "de": german}})
    note, header, *rows = capsys.readouterr().out.splitlines()
    assert "2 targets of zh" in note and "paper_bleu" in header
    assert ["zh", "2", "-", "-", "-", "-", "5.00"] in map(str.split, rows)
