import json
import math
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import sacrebleu
from scipy import stats

from tests.support.commands import call, refusal
from transformer.corpora.languages import Languages
from transformer.corpora.toy import read_toy
from transformer.decoding.mbr import expected_utilities, pairwise_chrf
from transformer.evaluation.metrics import scorer_of
from transformer.evaluation.references import References
from transformer.evaluation.scorers import OfSentences
from transformer.evaluation.significance import bootstrap


def score_by(name):
    return lambda hypotheses, references: scorer_of(name, "de").score(hypotheses, References([references], "de"))


paper_bleu, token_bleu = score_by("paper_bleu"), score_by("token_bleu")


def scores_of(tmp_path, hypotheses, references):
    (tmp_path / "h").write_text(hypotheses)
    (tmp_path / "r").write_text(references)
    return ["bleu", f"--hypothesis={tmp_path / 'h'}", f"--reference={tmp_path / 'r'}", "--json"]


def test_token_bleu_is_the_definition():
    expected = 100 * math.exp(1 - 7 / 6) * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    assert token_bleu(["a b c d x f"], ["a b c d e f g"]) == pytest.approx(expected)
    assert token_bleu(["a b c x d"], ["a b c y d"]) == 0


def test_paper_bleu_splits_compounds_without_overlap():
    split = "der a ##AT##-##AT## b-c Plan ist gut .", "der a ##AT##-##AT## b-d Plan ist gut ."
    assert paper_bleu(["der a-b-c Plan ist gut."], ["der a-b-d Plan ist gut."]) == token_bleu(*([s] for s in split))


@pytest.mark.parametrize("typeset", ["“ja” …", "„ja“ …", "«ja» ...", "»ja« ...", "＂ja＂ …"])
def test_paper_bleu_makes_punctuation_plain_on_both_sides(typeset):
    plain, fancy = ['Er sagte "ja" ... zu dem Plan.'], [f"Er sagte {typeset} zu dem Plan."]
    assert (paper_bleu(plain, fancy), paper_bleu(fancy, plain)) == pytest.approx((100, 100))


def test_blank_and_decomposed_lines_score_as_in_sacrebleus_own_command(tmp_path):
    hypotheses, references = (
        "Der Bär läuft sehr schnell.\n\nEin Hund.\nJa\n",
        "Der Ba\u0308r läuft sehr schnell.\nJa.\n\nJa\n",
    )
    result = call(*scores_of(tmp_path, hypotheses, references))
    command = [sys.executable, "-m", "sacrebleu", tmp_path / "r", "-i", tmp_path / "h", "-m", "bleu", "chrf", "-w", "6"]
    bleu, chrf = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))
    ours = json.loads(result.out)
    assert (ours["bleu"], ours["chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-5)
    assert (ours["signature"], ours["sentences"]) == (bleu["signature"], 4)
    assert "1 references are not in Unicode NFC" in result.err


@pytest.mark.parametrize("language", ["zh", "zh-CN", "zho", "Chinese"])
def test_any_name_of_a_language_chooses_its_tokeniser(tmp_path, language):
    assert "tok:zh" in call(*scores_of(tmp_path, "你好\n", "你好\n"), f"--target_language={language}").out


def test_unequal_and_empty_files_are_refused(tmp_path):
    assert "has 2 lines but" in refusal(*scores_of(tmp_path, "a\nb\n", "a\n"))
    assert "nothing to score" in refusal(*scores_of(tmp_path, "", ""))


def test_pairwise_chrf_and_mbr_equal_sacrebleu():
    rng = random.Random(0)
    texts = ["", "a", *("".join(rng.choices("abä c", k=rng.randrange(30))) for _ in range(12))]
    expected = np.array([[sacrebleu.sentence_chrf(one, [other]).score for other in texts] for one in texts])
    np.testing.assert_allclose(pairwise_chrf(texts), expected, atol=1e-6)
    np.testing.assert_allclose(expected_utilities([texts], None, "chrf", "de")[0], expected.mean(1), atol=1e-6)


@pytest.mark.slow
def test_a_published_systems_scores(real_data):
    files = [f"--hypothesis={real_data}/wmt/newstest2013.system.de", f"--reference={real_data}/wmt/newstest2013.de"]
    scores = json.loads(call("bleu", *files, "--target_language=de", "--json").out)
    assert scores["paper_bleu"] == pytest.approx(25.52, abs=0.02)
    assert (round(scores["bleu"], 2), round(scores["chrf"], 2)) == (25.24, 54.16)


def sacrebleu_command(hypothesis, *references_and_flags):
    command = [sys.executable, "-m", "sacrebleu", *references_and_flags, "-i", hypothesis, "-w", "6"]
    return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))


@pytest.fixture
def noisy(tmp_path):
    """A system's output and two references, which share most words."""
    rng, lines = random.Random(0), [target for _, target in read_toy("test", Languages("en", "de"))][:40]
    for name in "hrs":
        text = "".join(" ".join(w if rng.random() < 0.85 else "x-y" for w in line.split()) + "\n" for line in lines)
        (tmp_path / name).write_text(text)
    return [tmp_path / name for name in "hrs"]


def bleu_json(hypothesis, references, *flags):
    return json.loads(
        call("bleu", f"--hypothesis={hypothesis}", *(f"--reference={r}" for r in references), *flags, "--json").out
    )


def test_several_references_and_a_tokeniser_give_sacrebleus_scores_and_signatures(noisy):
    ours = bleu_json(noisy[0], noisy[1:], "--metrics=BLEU,chrf++,ter", "--tokenize=intl")
    theirs = sacrebleu_command(*noisy, "-m", "bleu", "chrf", "ter", "--chrf-word-order", "2", "-tok", "intl")
    for name, expected in zip(("bleu", "chrf++", "ter"), theirs, strict=True):
        assert (ours[name], ours["signatures"][name]) == (
            pytest.approx(expected["score"], abs=1e-5),
            expected["signature"],
        )
    assert "chrf" not in ours


def test_wmts_xml_brings_all_its_references(noisy, tmp_path):
    def version(tag, language, file):
        segments = "".join(f'<seg id="{n}">{line}</seg>' for n, line in enumerate(file.read_text().splitlines()))
        return f'<{tag} lang="{language}">{segments}</{tag}>'

    versions = version("src", "en", noisy[0]) + version("ref", "de", noisy[1]) + version("ref", "de", noisy[2])
    (tmp_path / "t.xml").write_text(f"<dataset><doc>{versions}</doc></dataset>")
    assert (
        bleu_json(noisy[0], [tmp_path / "t.xml"]) == bleu_json(noisy[0], noisy[1:]) != bleu_json(noisy[0], noisy[1:2])
    )


def test_rouge_is_the_mean_f1_of_its_library(noisy):
    from rouge_score.rouge_scorer import RougeScorer

    hypotheses, references = (file.read_text().splitlines() for file in noisy[:2])
    ours = bleu_json(noisy[0], noisy[1:2], "--metrics=rouge", "--target_language=en")
    library = RougeScorer(["rouge1", "rouge2", "rougeL"])
    each = list(map(library.score, references, hypotheses))
    for name in library.rouge_types:
        assert ours[name] == pytest.approx(100 * np.mean([scores[name].fmeasure for scores in each]))


@pytest.mark.parametrize(
    ("languages", "text", "tokeniser"),
    [
        ("cmn_Hans yue zh-TW wuu", "今天的天气很好", "zh"),
        ("jpn_Jpan Japanese kor_Hang", "今日はいい天気です", "(char|..-mecab)"),
        ("th tha_Thai khm_Khmr lo Burmese bo", "วันนี้อากาศดี", "char"),
    ],
)
def test_a_script_without_spaces_gets_a_tokeniser_that_suits_it(tmp_path, languages, text, tokeniser):
    command = scores_of(tmp_path, text + text[0], text + text[1])
    for language in [*languages.split(), "", "summary"]:
        scores = json.loads(call(*command, f"--target_language={language}").out)
        assert re.search(f"tok:{tokeniser}", scores["signature"]) and scores["bleu"] > 50
        assert not {"paper_bleu", "token_bleu"} & scores.keys()


def test_a_researchers_metric_gets_the_sources(noisy):
    name = "tests.support.own_training:copied_words"
    hypotheses, sources = (noisy[index].read_text().splitlines() for index in (0, 2))
    expected = np.mean([len(set(h.split()) & set(s.split())) for h, s in zip(hypotheses, sources, strict=True)])
    assert bleu_json(noisy[0], noisy[1:2], f"--metrics={name}", f"--source={noisy[2]}")[name] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metrics=blue"], "Did you mean bleu"),
        (["--tokenize=moses"], "13a"),
        (["--metrics=ter", "--tokenize=zh"], "for BLEU alone"),
        (["--metrics=os.path:basename"], "The metric os.path:basename takes (p)"),
    ],
)
def test_mistakes_in_the_metrics(tmp_path, flags, message):
    assert message in refusal(*scores_of(tmp_path, "a\n", "a\n"), *flags)


def test_the_bootstrap_of_a_mean_agrees_with_the_normal_approximation():
    values = dict(zip("ab", np.random.default_rng(0).normal([[0], [0.12]], 1, (2, 800)), strict=True))
    interval, p = bootstrap(OfSentences(lambda name, _: values[name]), "b", None, "a")
    assert interval == pytest.approx(1.96 * stats.sem(values["b"]), rel=0.1)
    # sacreBLEU's test centres the absolute differences, and so is one-sided once they keep their sign.
    assert p == pytest.approx(stats.ttest_rel(values["a"], values["b"]).pvalue / 2, abs=0.02)


@pytest.mark.slow
def test_every_metric_and_its_paired_test_on_a_real_test_set(real_data, tmp_path):
    from rouge_score.rouge_scorer import RougeScorer

    system, reference = real_data / "wmt/newstest2013.system.de", real_data / "wmt/newstest2013.de"
    hypotheses, references = (file.read_text().split("\n")[:-1] for file in (system, reference))
    other = [" ".join(line.split()[1:]) if number % 150 == 0 else line for number, line in enumerate(hypotheses)]
    other = [references[number] if number % 1500 == 1 else line for number, line in enumerate(other)]
    (tmp_path / "other").write_text("".join(line + "\n" for line in other))
    for name, flags in {"bleu": "bleu", "chrf": "chrf", "chrf++": "chrf --chrf-word-order 2", "ter": "ter"}.items():
        command = [sys.executable, "-m", "sacrebleu", reference, "-i", system, tmp_path / "other", "--paired-bs"]
        # Its JSON fails for chrF.
        table = subprocess.check_output(
            [*command, "-f", "text", "-w", "4", "-m", *flags.split()], stdin=subprocess.DEVNULL
        ).decode()
        first, second = re.findall(r"([\d.]+) \([\d.]+ ± ([\d.]+)\)", table)
        theirs = map(float, [*first, *second, re.search(r"p = ([\d.]+)", table)[1]])
        printed = call("compare", system, tmp_path / "other", f"--reference={reference}", f"--metric={name}", "--json")
        rows = json.loads(printed.out)["rows"]
        ours = [*(row[key] for row in rows for key in ("score", "interval")), rows[1]["p_test_set"]]
        assert ours == pytest.approx(list(theirs), abs=1e-4)
    ours = bleu_json(system, [reference], "--metrics=rouge", "--target_language=en")
    library = RougeScorer(["rouge1", "rouge2", "rougeL"])
    each = list(map(library.score, references, hypotheses))
    for name in library.rouge_types:
        assert ours[name] == pytest.approx(100 * np.mean([scores[name].fmeasure for scores in each]))
