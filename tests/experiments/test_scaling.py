"""Made-up runs with a known law, written into copies of one workdir."""

import itertools
import json
import shutil

import numpy as np
import pytest

import transformer
from tests.experiments.test_compare import edit
from tests.support.commands import call, refusal
from transformer.evaluation.scaling_laws import fit_laws
from transformer.experiments.tables import render

BUDGETS = [1e12, 2e12, 4e12, 8e12, 16e12]


def law(compute):
    return 2 + 1.5 * (compute / 1e12) ** -0.25


@pytest.mark.parametrize(("budgets", "multiplier"), [(4, 1.5), (5, 3.0)])
def test_the_interval_holds_the_true_multiplier_in_95_of_100_trials(budgets, multiplier):
    compute, held = np.array(BUDGETS[:budgets]), 0
    for seed in range(100):
        noise = np.exp(np.random.default_rng(seed).normal(0, 0.003, (2, budgets)))
        losses = law(np.outer([1, multiplier], compute)) * noise
        laws = fit_laws([np.stack([compute, own], 1) for own in losses])
        middle, half = laws.log_multiplier(1, (losses[0].min() + losses[1].max()) / 2)
        held += abs(middle - np.log(multiplier)) < half
    assert 90 <= held <= 99


@pytest.fixture(scope="module")
def sweep(language_model, tmp_path_factory):
    """`new` is worth twice the compute. The middle rate is the best, and the highest diverges."""
    folder = tmp_path_factory.mktemp("scaling")
    for (name, norm, worth), flops, rate in itertools.product(
        [("old", "layer", 1), ("new", "rms", 2)], BUDGETS[:4], [0.001, 0.01, 0.1]
    ):
        run = folder / f"{'ab'[worth - 1]},{name},flops={flops:g},rate={rate}"
        shutil.copytree(language_model, run, ignore=shutil.ignore_patterns("checkpoints", "tensorboard"))

        def change(config, norm=norm, flops=flops, rate=rate):
            config["model"]["norm_type"], config["train"]["flops"] = norm, flops
            config["optimizer"]["learning_rate"] = rate

        edit(run / "config.json", change)
        loss = law(flops * worth) + 0.05 * (rate != 0.01)
        line = {"step": 100, "flops": flops, "loss": 1e9 if rate == 0.1 else loss, "tokens": 1, "tokens_per_second": 1}
        (run / "metrics.jsonl").write_text(json.dumps(line))
        results = {"diverged": True} if rate == 0.1 else {"valid": {"loss": loss, "perplexity": np.exp(loss)}}
        (run / "results.json").write_text(json.dumps(results))
    return folder


def test_the_verdict_has_the_true_exponent_and_multiplier(sweep, tmp_path):
    report = json.loads(call("compare", sweep, "--scaling", "--json", f"--output={tmp_path}/law.svg").out)
    old, new = report["scaling"]
    assert (old["name"], new["name"], report["warnings"]) == ("a,old", "b,new", [])
    assert [old["exponent"], new["exponent"], new["multiplier"]] == pytest.approx([0.25, 0.25, 2], rel=1e-2)
    assert new["prediction_error"] == pytest.approx(0, abs=1e-4)
    assert {point["best"].rpartition("=")[2] for point in new["points"]} == {"0.01"}
    assert "2.00×" in (tmp_path / "law.svg").read_text()
    assert "0.50" in call("compare", sweep, "--scaling", "--baseline=b,new").out
    assert "do not differ" in refusal("compare", sweep, "--scaling", "--by=model.d_ff")


def test_it_says_when_the_runs_cannot_bear_the_verdict(sweep):
    runs = sorted(sweep.iterdir())
    unequal = transformer.compare([run for run in runs if "old" in run.name or run.name[-4:] != "=0.1"], scaling=True)
    assert ["edge of its grid" in unequal.warnings[0], "tuned unequally" in unequal.warnings[1]] == [True, True]
    few = transformer.compare([run for run in runs if "=1e" in run.name or "=2e" in run.name], scaling=True)
    assert few.scaling[1]["multiplier"] is None and "cannot support a fit" in few.warnings[0]
    lone = [run for run in runs if "=1e" not in run.name or run.name.endswith("=0.1")]
    assert "diverged in every trial at 1e+12" in transformer.compare(lone, scaling=True).warnings[0]
    assert few.curves().axes and "a,old" in few.table()


def test_a_diverged_trial_is_marked_and_leaves_the_curves_legible(sweep):
    comparison = transformer.compare(sorted(sweep.iterdir())[:3])
    assert (comparison.metric, [row["diverged"] for row in comparison.rows]) == ("loss", [0, 0, 1])
    assert comparison.rows[1]["difference"] == pytest.approx(-0.05)
    assert "diverged" in comparison.table()
    assert comparison.curves().axes[0].get_ylim()[1] < 10


def test_a_shape_at_one_size_is_a_variant(sweep, tmp_path):
    for run in shutil.copytree(sweep, tmp_path / "sweep").glob("b,new*"):
        edit(run / "config.json", lambda config: config["model"].update(norm_type="layer", num_kv_heads=1))
    assert transformer.compare(tmp_path / "sweep", scaling=True).scaling[1]["multiplier"] == pytest.approx(2, rel=1e-2)


@pytest.mark.parametrize(
    ("interval", "words"), [((1.1, 2), "is better"), ((0.9, 2), "do not tell"), ((0.5, 0.9), "is worse")]
)
def test_the_verdict_is_said_in_words(interval, words):
    idea = {"name": "idea", "multiplier": sum(interval) / 2, "multiplier_interval": interval}
    idea |= {"points": [], "exponent": 0.2, "at_loss": 3.0, "prediction_error": None}
    assert words in render(
        {"scaling": [idea | {"name": "base"}, idea], "metric": "loss", "rows": [], "baseline": "base"}, "text", (), {}
    )
