"""Runs with several directions, sets and metrics, and what watches them."""

import json
import math
import shutil

import numpy as np
import pytest
import sacrebleu

import transformer
from tests.support.commands import call, losses, metrics, refusal
from tests.support.configs import tiny_config
from transformer.corpora.languages import Languages
from transformer.corpora.toy import read_toy

PAIRS = read_toy("test", Languages("en", "de"))
SHAPE = {"model__d_model": 32, "model__d_ff": 64, "train__batch_tokens": 512, "optimizer__name": "muon"}


@pytest.fixture(scope="module")
def multilingual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multilingual")
    for name, pairs in {"a.tsv": PAIRS[:8], "b.tsv": PAIRS[8:14]}.items():
        (folder / name).write_text("".join(f"{source}\t{target}\n" for source, target in [("en", "de"), *pairs]))
    config = tiny_config(
        **SHAPE,
        data__root=folder,
        data__directions="en-de,de-en",
        data__valid="news=a.tsv,talks=b.tsv",
        train__steps=80,
        train__log_every=20,
        train__eval_every=40,
        train__checkpoint_every=40,
        train__metrics="ter",
    )
    return folder, transformer.train(config, folder / "run")


@pytest.mark.slow
def test_each_set_and_direction_has_its_scores_curves_and_translations(multilingual):
    folder, results = multilingual
    valid, last = results["valid"], metrics(folder / "run")[-1]
    for name, pairs in {"news": PAIRS[:8], "talks": PAIRS[8:14]}.items():
        of_set = valid["sets"][name]
        for direction, side in {"en-de": 1, "de-en": 0}.items():
            written = (folder / f"run/translations/valid.{name}.{direction}.txt").read_text().splitlines()
            expected = sacrebleu.corpus_ter(written, [[pair[side] for pair in pairs]]).score
            assert of_set["directions"][direction]["ter"] == expected == last[f"valid_ter/{name}.{direction}"]
        assert of_set["ter"] == pytest.approx(np.mean([one["ter"] for one in of_set["directions"].values()]))
        assert of_set["perplexity"] == pytest.approx(math.exp(of_set["loss"]))
    assert valid["ter"] == last["valid_ter"] == valid["sets"]["news"]["ter"] != valid["sets"]["talks"]["ter"]


@pytest.mark.slow
def test_the_target_language_is_chosen_and_an_unknown_one_is_refused_with_the_list(multilingual):
    folder, results = multilingual
    model, (english, german) = transformer.load(folder / "run"), PAIRS[0]
    to_english = model.directed(target_language="English")
    assert to_english.config.data.source_language == "de"
    assert model.tokenizer.pieces(to_english.tokenizer.framed([""], "source")[0]) == ["<2en>", "</s>"]
    assert model.score([(english, german)]) != to_english.score([(english, german)])
    saved = (folder / "run/translations/valid.news.de-en.txt").read_text().splitlines()
    assert model.translate([german], target_language="eng") == saved[:1]
    command = ["evaluate", f"--workdir={folder}/run", f"--data={folder}/a.tsv", "--json"]
    assert json.loads(call(*command).out) == results["valid"]["sets"]["news"]
    assert (
        json.loads(call(*command, "--target_language=en").out)
        == results["valid"]["sets"]["news"]["directions"]["de-en"]
    )
    assert "no 'fr'. It has: de, en" in refusal(*command, "--target_language=fr")


@pytest.mark.slow
def test_compare_shows_every_part_and_tests_the_one_that_is_chosen(multilingual):
    folder, results = multilingual
    talks, file = results["valid"]["sets"]["talks"], folder / "run/translations/valid.talks.de-en.reference.txt"
    comparison = transformer.compare(folder / "run", metric="chrf")
    assert (comparison.rows[0]["score"], comparison.rows[0]["sets"]["talks"]) == (
        results["valid"]["chrf"],
        talks["chrf"],
    )
    assert "chrF talks.de-en" in comparison.table()
    chosen = transformer.compare([folder / "run", file], set="talks.de-en", metric="ter")
    assert [row["score"] for row in chosen.rows] == [talks["directions"]["de-en"]["ter"], 0]
    assert chosen.rows[1]["exceeds"] == ["test set"]
    logged = [line["valid_ter/talks.de-en"] for line in metrics(folder / "run") if "valid_ter" in line]
    assert list(chosen.curves().axes[2].lines[0].get_ydata()) == logged
    assert "Did you mean talks" in refusal("compare", folder / "run", "--set=talk")


@pytest.mark.slow
def test_tensorboard_gets_sample_translations_at_each_validation(multilingual):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, results = multilingual
    events = EventAccumulator(str(folder / "run/tensorboard")).Reload().Tensors("translations/news.en-de")
    assert [event.step for event in events] == [40, 80]
    text = events[-1].tensor_proto.string_val[0].decode()
    assert all(value in text for value in results["examples"][0].values())
    assert all(line.startswith("    ") for line in text.splitlines())  # Markdown leaves such a block alone.


@pytest.mark.slow
def test_any_metric_chooses_the_best_checkpoint_and_ends_the_run(tmp_path):
    name = "tests.support.own_training:peaks_early"
    keys = {"train__best_by": name, "train__patience": 2, "train__eval_every": 1, "train__checkpoint_every": 100}
    assert transformer.train(tiny_config(data__valid="holdout:2", **keys), tmp_path)["step"] == 4
    best, second = (transformer.load(tmp_path, checkpoint=which).score(PAIRS[:1]) for which in ("best", 2))
    assert best == second
    (run,) = json.loads(call("status", tmp_path, "--json").out)["runs"]
    assert (run["state"], run["best_score"], run["best_step"]) == ("finished", 3.0, 2)
    assert transformer.compare(tmp_path).rows[0]["score"] == 2.5


@pytest.mark.slow
def test_a_noised_run_resumes_exactly_and_goes_on_with_its_wandb_run(tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in PAIRS[:30]))
    keys = {"data__train": f"{tmp_path}/a.tsv", "data__vocab_size": 380, "data__noise_variants": 2, "train__steps": 12}
    keys |= {f"data__{key}": 0.1 for key in ("bpe_dropout", "case_noise", "copy_noise")}
    transformer.train(tiny_config(**keys), tmp_path / "whole")
    transformer.train(tiny_config(**keys | {"train__steps": 5, "train__callbacks": "wandb"}), tmp_path / "halves")
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    transformer.train(
        tiny_config(**keys, data__cache=tmp_path / "cache", train__callbacks="wandb"), tmp_path / "halves"
    )
    assert losses(tmp_path / "halves") == losses(tmp_path / "whole")
    first, second = sorted((tmp_path / "halves/wandb").glob("offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{(tmp_path / 'halves/wandb-id.txt').read_text()}.wandb"
    for file, step in ((first, 5), (second, 12)):
        assert repr(losses(tmp_path / "whole")[step]).encode() in file.read_bytes()


@pytest.mark.slow
def test_a_tracker_that_fails_does_not_stop_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    assert transformer.train(tiny_config(train__callbacks="wandb"), tmp_path)["step"] == 6
    assert capsys.readouterr().err.count("The callback wandb failed") == 1


@pytest.mark.slow
def test_short_target_rows_give_the_loss_of_long_ones(tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{source * 4}\t{target[:9]}\n" for source, target in PAIRS[:7]))
    keys = {"data__train": f"{tmp_path}/a.tsv", "data__vocab_size": 330, "data__truncate": True, "model__dropout": 0}
    for length in (0, 12):
        transformer.train(tiny_config(**keys, data__target_max_length=length, train__steps=3), tmp_path / str(length))
    assert losses(tmp_path / "12") == pytest.approx(losses(tmp_path / "0"), rel=1e-5)
    (hypothesis,) = transformer.load(tmp_path / "12").nbest([PAIRS[0][0]], 1, min_tokens=12)[0]
    assert len(hypothesis.pieces) == 12
