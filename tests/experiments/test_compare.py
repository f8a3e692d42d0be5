"""Workdirs here are copies of one trained run, with other settings and translations written into them."""

import csv
import io
import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import sacrebleu
from scipy import stats

import transformer
from tests.support.browser import opened
from tests.support.commands import call, refusal
from tests.support.models import weights_of
from transformer.corpora.languages import Languages
from transformer.corpora.toy import read_toy
from transformer.evaluation.references import References
from transformer.evaluation.scores import score_translations
from transformer.evaluation.significance import holm, seed_p

REFERENCES = [target for _, target in read_toy("test", Languages("en", "de"))][:60]
AWKWARD = "=1+1 $x$ & <b>50%</b> |_a_ \\input{x} #~^"


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def make(trained):
    def make(folder, errors, seed=0, references=REFERENCES, **model):
        shutil.copytree(trained, folder)
        rng = np.random.default_rng([seed, int(errors * 1000)])
        lines = [" ".join("x" if rng.random() < errors else word for word in line.split()) for line in references]
        for name, text in (("valid.txt", lines), ("valid.reference.txt", references), ("valid.source.txt", references)):
            (folder / "translations" / name).write_text("".join(line + "\n" for line in text))
        edit(folder / "config.json", lambda config: config.update(seed=seed) or config["model"].update(model))
        edit(
            folder / "results.json",
            lambda results: results["valid"].update(score_translations(lines, References([references], "de"))),
        )
        edit(folder / "provenance.json", lambda starts: starts[-1]["data"].update(valid=str(len(references))))
        return folder

    return make


@pytest.fixture(scope="module")
def runs(make, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for seed in range(3):
        make(folder / f"a{seed}", 0.1, seed)
    make(folder / "b", 0.4, dropout=0.3, options={"note": AWKWARD})
    make(folder / "c", 0.1, norm="post")
    index = {"metric": "bleu", "trials": {"a0": {"name": "base"}, "b": {"name": AWKWARD, "published": {"bleu": 24.9}}}}
    (folder / "sweep.json").write_text(json.dumps(index))
    return folder


@pytest.fixture(scope="module")
def comparison(runs):
    return transformer.compare(runs)


def test_seeds_share_a_row_and_only_keys_that_differ_are_shown(comparison, runs, translator):
    base, worse, same = comparison.rows
    scores = [json.loads((runs / f"a{seed}/results.json").read_text())["valid"]["bleu"] for seed in range(3)]
    assert [base["score"], base["score_sd"]] == pytest.approx([np.mean(scores), np.std(scores, ddof=1)])
    assert (base["name"], base["seeds"], base["exceeds"]) == ("base", 3, None)
    assert base["parameters"] == sum(array.size for array in weights_of(translator).values())
    assert worse["settings"] == {"model.dropout": 0.3, "model.norm": "pre", "model.options.note": AWKWARD}
    assert (worse["exceeds"], worse["published"]) == (["test set", "seeds"], {"bleu": 24.9})
    assert (same["p_test_set"], same["exceeds"]) == (1, [])  # The same translations as the baseline's.


def test_slots_and_minutes_count_every_step_between_the_logged_ones(make, tmp_path):
    lines = [{"step": step, "tokens": 500, "tokens_per_second": speed} for step, speed in [(1, 5), (2001, 1000)]]
    (make(tmp_path / "a", 0.1) / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    comparison = transformer.compare(tmp_path)
    assert [comparison.rows[0][key] for key in ("slots", "minutes")] == pytest.approx([2001 * 512, 1100 / 60])
    assert "| 1.0M | 18 |" in comparison.table("markdown")


def test_a_seed_that_is_still_training_does_not_lower_the_cost_of_a_score(make, tmp_path):
    for seed, step in enumerate([2000, 10]):
        line = {"step": step, "tokens": 600, "tokens_per_second": 1000}
        (make(tmp_path / f"a{seed}", 0.1, seed) / "metrics.jsonl").write_text(json.dumps(line))
    (tmp_path / "a1/results.json").unlink()
    for folder, cost in [(tmp_path, [2000 * 512, 20]), (tmp_path / "a1", [10 * 512, 0.1])]:
        (row,) = transformer.compare(folder).rows
        assert [row["slots"], row["minutes"]] == pytest.approx(cost)


def test_a_long_list_of_changes_goes_below_the_table(make, tmp_path):
    make(tmp_path / "a", 0.1)
    make(tmp_path / "few", 0.1, norm="post")
    make(tmp_path / "many", 0.1, options=dict.fromkeys("pqrstuvwx", 1))
    table, notes = transformer.compare(tmp_path).table("markdown").split("\n\n")
    assert "| few | norm=post |" in table and "| many | 9 keys |" in table
    assert "many has p=1 q=1 r=1 s=1 t=1 u=1 v=1 w=1 x=1." in notes and "few has" not in notes


def test_the_interval_and_the_paired_test_are_those_of_sacrebleus_command(make, tmp_path):
    folders = [make(tmp_path / "a", 0.1), make(tmp_path / "b", 0.11, norm="post")]
    files = [folder / "translations/valid.txt" for folder in folders]
    command = [sys.executable, "-m", "sacrebleu", files[0].with_suffix(".reference.txt"), "-i", *files, "--paired-bs"]
    expected = json.loads(subprocess.check_output([*command, "-f", "json"], stdin=subprocess.DEVNULL))
    for row, system in zip(transformer.compare(folders).rows, expected, strict=True):
        assert [row["score"], row["interval"], row["p_test_set"]] == pytest.approx(
            [system["BLEU"][key] for key in ("score", "ci", "p_value")], abs=1e-4
        )


def test_seeds_that_disagree_show_nothing_however_sure_each_is(make, tmp_path):
    for seed, errors in enumerate((0.05, 0.5)):
        make(tmp_path / f"a{seed}", 0.25, seed)
        make(tmp_path / f"b{seed}", errors, seed, norm="post")
    _, row = transformer.compare(tmp_path).rows
    assert all(run["p_test_set"] < 0.01 for run in row["runs"])
    assert row["exceeds"] == []


def test_published_figures_stand_only_beside_their_own_metric(runs):
    assert transformer.compare(runs / "b", metric="chrf").rows[0]["published"] == {}


def test_the_noise_of_the_seed_is_students_t_test():
    first, second = [30.1, 30.9, 30.4], [31.0, 31.8]
    assert seed_p(first, second, [first, second]) == pytest.approx(stats.ttest_ind(first, second).pvalue)
    assert seed_p([30], [31], [[30], [31]]) is None


def test_it_warns_of_other_test_sets_vocabularies_and_unfinished_runs(make, language_model, tmp_path):
    first, other = make(tmp_path / "x/run", 0.1), make(tmp_path / "y/run", 0.4, references=REFERENCES[:30])
    (make(tmp_path / "unfinished", 0.1, norm="post") / "results.json").unlink()
    result = call("compare", first, other, language_model, tmp_path / "unfinished", "--json")
    assert all(words in result.err for words in ("different text", "different vocabularies", "not finished"))
    rows = json.loads(result.out)["rows"]
    assert len({row["name"] for row in rows}) == 4
    assert [row["p_test_set"] for row in rows] == [None] * 4
    assert [(row["perplexity"] is None, row["score"] is None) for row in rows[2:]] == [(False, True), (True, True)]


def test_names_and_values_stay_text(comparison):
    row = list(csv.DictReader(io.StringIO(comparison.table("csv"))))[1]
    assert row["name"] == row["model.options.note"] == f"'{AWKWARD}"
    assert float(row["difference"]) == comparison.rows[1]["difference"]
    assert AWKWARD in [cell.text for cell in ElementTree.fromstring(comparison.table("html")).iter("td")]
    assert r"=1+1 \$x\$ \& \<b\>50%\</b\> \|\_a\_ \\input{x} #\~^" in comparison.table("markdown")
    assert r"\$x\$ \& \textless{}b\textgreater{}50\%" in comparison.table("latex")
    assert r"\textbar{}\_a\_ \textbackslash{}input\{x\} \#\textasciitilde{}" in comparison.table("latex")


def test_the_command_writes_a_table_and_curves(runs, tmp_path):
    outputs = [f"--output={tmp_path}/{name}" for name in ("table.tex", "curves.svg")]
    result = call("compare", runs / "b", runs / "a0", f"--baseline={runs}/a0", *outputs)
    assert "Differences are from base" in result.out
    assert r"\begin{tabular}" in (tmp_path / "table.tex").read_text()
    assert ElementTree.parse(tmp_path / "curves.svg").getroot().tag.endswith("svg")


def test_the_curves_are_the_logged_values(comparison, runs):
    logged = [json.loads(line) for line in (runs / "a0/metrics.jsonl").read_text().splitlines()]
    losses, _, scores = comparison.curves().axes
    assert losses.lines[0].get_xydata().tolist() == [[line["step"] * 512 / 1e6, line["loss"]] for line in logged]
    assert list(scores.lines[0].get_ydata()) == [line["valid_bleu"] for line in logged if "valid_bleu" in line]
    final = json.loads((runs / "a0/results.json").read_text())["valid"]["bleu"]
    assert scores.collections[0].get_offsets().tolist() == [[logged[-1]["step"] * 512 / 1e6, final]]
    assert not losses.collections
    beside_test_scores = transformer.compare(runs / "a0", split="test").curves().axes[2]
    assert beside_test_scores.collections[0].get_offsets()[0, 1] == final


def test_mistakes(runs, tmp_path, language_model):
    assert "at least one" in refusal("compare")
    assert "holds none" in refusal("compare", tmp_path)
    assert "Did you mean base" in refusal("compare", runs, "--baseline=bsae")
    assert "sweep.test=true" in refusal("compare", language_model, "--split=test")
    assert "Cannot tell the format" in refusal("compare", runs, f"--output={tmp_path}/table.xlsx")


def test_every_run_that_cannot_be_compared_is_named(make, tmp_path):
    for name, count in {"a": 60, "b": 30, "c": 20, "d": 60}.items():
        make(tmp_path / name, 0.1, references=REFERENCES[:count], options={"name": name})
    (warning,) = transformer.compare(tmp_path).warnings
    assert warning.endswith(f": {tmp_path}/b; {tmp_path}/c.")


def test_files_stand_beside_runs_or_by_themselves(runs, tmp_path):
    copy = shutil.copy(runs / "b/translations/valid.txt", tmp_path / "theirs.de")
    reference = runs / "b/translations/valid.reference.txt"
    _, run, file = transformer.compare([runs / "a0", runs / "b", copy]).rows
    assert [file[key] for key in ("score", "interval", "p_test_set")] == [
        run[key] for key in ("score", "interval", "p_test_set")
    ]
    alone = json.loads(call("compare", reference, copy, f"--reference={reference}", "--json").out)["rows"]
    assert [row["score"] for row in alone] == pytest.approx([100, run["score"]])
    assert transformer.compare(runs / "b", references=[reference, copy]).rows[0]["score"] == pytest.approx(100)
    assert "needs --reference" in refusal("compare", copy)
    (tmp_path / "short").write_text("a\n")
    assert "short has 1 lines but data.valid of" in refusal("compare", runs / "b", tmp_path / "short")


@pytest.mark.slow
def test_the_page_in_chromium(runs, tmp_path):
    hostile = '</script><img src=x onerror="alert(1)"> {table} &amp;'
    lines = [hostile, REFERENCES[1].replace(" ", " sehr ", 1), *REFERENCES[2:]]
    (file := tmp_path / "<b>x").write_text("".join(line + "\n" for line in lines))
    right = runs / "b/translations/valid.reference.txt"
    assert call("compare", right, file, runs / "b", f"--page={tmp_path}/page.html").status == 0
    with opened(tmp_path / "page.html") as (tab, events):
        assert tab.locator("#table td").first.text_content() == right.name
        assert all(image.evaluate("image => image.naturalWidth") > 300 for image in tab.locator("img").all())
        assert tab.locator("img").count() == 2
        assert tab.locator("#list dl").first.locator("dd").last.text_content() == hostile
        assert "".join(tab.locator("#list dl").nth(1).locator("ins, del").all_text_contents()).strip() == "sehr"

        _, *ranges = tab.locator("#lengths tr").first.locator("th").all_text_contents()
        _, *scores = tab.locator("#lengths tr").last.locator("td").all_text_contents()
        theirs = (runs / "b/translations/valid.txt").read_text().splitlines()
        for span, score in zip(ranges, scores, strict=True):
            low, high = int(span.split("–")[0]), int(span.split("–")[-1])
            chosen = [pair for pair in zip(theirs, REFERENCES, strict=True) if low <= len(pair[1].split()) <= high]
            hypotheses, references = zip(*chosen, strict=True)
            assert float(score) == pytest.approx(sacrebleu.corpus_bleu(hypotheses, [references]).score, abs=0.006)

        tab.locator("#more").click()
        assert tab.locator("#list dl").count() == 60
        tab.locator("#search").fill("KÖNIG")
        assert tab.locator("#list dl").count() == sum("König" in line for line in REFERENCES)
        tab.locator("#second").select_option(index=2)
        assert tab.locator("#list dt").last.text_content() == AWKWARD
        assert [event for event in events if not str(event).startswith("data:")] == [(tmp_path / "page.html").as_uri()]


def test_holms_correction_has_the_textbooks_values():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_the_papers_table_has_every_metric_the_best_in_bold_and_marks(runs):
    flags = ["--metric=chrf", "--metric=ter,loss", "--format=paper", "--columns=parameters", "--rename=base:A & B"]
    lines = call("compare", runs, *flags).out.splitlines()
    header, base, worse, same = (
        [cell.strip() for cell in line.split(" & ")] for line in lines if line.endswith("\\\\")
    )
    assert [cell.split()[0] for cell in header] == ["Model", "parameters", "chrF", "TER", "loss"]
    assert base[0] == r"A \& B"
    assert ["dagger" in row[2] for row in (base, worse, same)] == [False, True, False]
    assert "textbf" not in worse[2] + worse[3] and all("textbf" in base[n] + same[n] for n in (2, 3))
    assert any(line.startswith("% chrF: nrefs:1") for line in lines)
    assert "no column" in refusal("compare", runs, "--columns=colour")


def test_an_own_metric_gets_the_sources_and_is_called_once_for_each_system(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "copying.py").write_text(
        "def share(hypotheses, references, sources):\n"
        "    open('calls', 'a').write('.')\n"
        "    return [float(a == b) for a, b in zip(hypotheses, sources)]\n"
    )
    for name, text in {"a": "x\ny\n", "b": "x\nq\n", "c": "p\nq\n", "reference": "r\ns\n", "source": "x\ny\n"}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    command = ["compare", "a.txt", "b.txt", "c.txt", "--reference=reference.txt", "--metric=copying:share", "--json"]
    assert [row["score"] for row in json.loads(call(*command, "--source=source.txt").out)["rows"]] == [1, 0.5, 0]
    assert (tmp_path / "calls").read_text() == "..."
    assert "--source" in refusal(*command)
