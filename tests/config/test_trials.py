import pytest

import transformer
from tests.support.commands import call
from tests.support.configs import tiny_config
from transformer import UserError, grid, trial, zipped
from transformer.config.resolving import resolve
from transformer.config.trials import choose, expand


def swept(trials, **overrides):
    config = tiny_config(**overrides)
    config.sweep.trials = trials
    return expand(config)


def test_grids_zipped_lists_names_and_seeds():
    sizes = zipped({"model.d_model": [8, 24], "model.d_ff": [16, 48]})
    trials = swept(trial("base") + grid(sizes, {"model.dropout": [0, 0.3]}), sweep__seeds="0, 7")
    configs = [resolve(one.config) for one in trials]
    shapes = [(16, 32, 0.1), (8, 16, 0), (8, 16, 0.3), (24, 48, 0), (24, 48, 0.3)]
    assert [(c.seed, c.model.d_model, c.model.d_ff, c.model.dropout) for c in configs] == [
        (seed, *shape) for seed in (0, 7) for shape in shapes
    ]
    assert [config.model.d_k for config in configs[:2]] == [8, 4]
    assert [trials[i].folder for i in (0, 1, 5)] == ["base", "d_model=8,d_ff=16,dropout=0", "base,seed=7"]
    assert choose(trials, ["base,seed=7", 1]) == [trials[5], trials[1]]


def test_any_name_gets_a_folder_of_its_own_inside_the_sweep():
    names = ["a/b", "a_b", "a b", "..", "../x", "-rf", "é" * 300, "é" * 301]
    folders = [one.folder for one in swept([change for name in names for change in trial(name)])]
    assert len(set(folders)) == len(names)
    assert not any("/" in folder or folder[0] in ".-" or len(folder.encode()) > 255 for folder in folders)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (list, "no sweep"),
        (lambda: [{"model.dropout": 0.1}], "transformer.trial"),
        (lambda: zipped({"model.d_model": [8, 16], "model.d_ff": [8]}), "model.d_ff has 1"),
        (lambda: grid({"model.norm": "pre"}), "list of values"),
        (lambda: grid({"model.dropuot": [0.1]}), "Did you mean model.dropout"),
        (lambda: trial("x", {"model.dropout": 2}), "In the trial x: model.dropout is 2"),
        (lambda: trial("a") + trial("A"), "taken"),
        (lambda: trial("logs"), "taken"),
        (lambda: trial("a") + trial(0), "a trial's number"),
        (lambda: trial("a", {1: 2}), "Unknown key 1"),
        (lambda: trial("a", published={"bleu": "good"}), "finite number"),
        (lambda: grid({f"model.options.{key}": range(100) for key in "abcdef"}), "limit is 10,000"),
        (lambda: trial("a", {"train.teacher": "trial:b"}) + trial("b"), "trial:b must name a trial that comes before"),
        (lambda: trial("base") + trial("a", {"train.init_from": "trial:bse@last"}), "Did you mean base"),
    ],
)
def test_a_bad_sweep_is_refused(make, words):
    with pytest.raises(UserError, match=words):
        swept(make())


@pytest.mark.parametrize("name", ["table3", "table3:multi30k"])
def test_table3_lists_twenty_different_trials(name):
    assert len(call("sweep", f"--config={name}", "--list").out.splitlines()) == 20
    assert len({resolve(one.config) for one in expand(transformer.load_config(name))}) == 20


def test_table3_is_scored_as_in_the_paper_and_ends_with_big():
    config = transformer.load_config("table3")
    first, *_, last = (resolve(one.config) for one in expand(config))
    assert (config.sweep.metric, first.decode.checkpoint, first.train.score_test) == ("paper_bleu", "last", False)
    for ours, theirs in ((first, "base"), (last, "big")):
        expected = resolve(transformer.load_config(theirs))
        assert (ours.model, ours.optimizer, ours.train.steps) == (
            expected.model,
            expected.optimizer,
            expected.train.steps,
        )
