import json
import signal

import pytest

import transformer
from tests.support.commands import call, ended, job, losses, metrics, refusal, spawn, started, wait_until
from tests.support.configs import sweep_file, tiny_config
from tests.support.models import weights_of

TWO = "trial('short') + trial('long', {'train.steps': 400, 'train.checkpoint_every': 100})"
BROKEN = "trial('broken', {'model.attention': 'tests.support.own_modules:Missing'})"


@pytest.mark.slow
def test_a_failed_trial_is_named_the_others_go_on_and_only_what_is_left_runs_again(tmp_path, capsys):
    config = transformer.load_config(sweep_file(tmp_path / "config.py", f"{BROKEN} + trial('fine')"))
    with pytest.raises(transformer.RunError, match="1 of 2 trials failed: broken"):
        transformer.sweep(config, tmp_path / "sweep")
    assert "Missing is not defined" in capsys.readouterr().err
    results = tmp_path / "sweep/fine/results.json"
    written = results.stat().st_mtime_ns

    config.train.log_every = 3  # Changes no result.
    assert transformer.sweep(config, tmp_path / "sweep", trials=["fine"])["fine"]["step"] == 6
    assert results.stat().st_mtime_ns == written
    config.train.steps = 8
    assert transformer.sweep(config, tmp_path / "sweep", trials=[1])["fine"]["step"] == 8
    config.model.d_ff = 8
    with pytest.raises(transformer.UserError, match=r"In the trial fine: .* model\.d_ff from 32 to 8"):
        transformer.sweep(config, tmp_path / "sweep")


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ({"model.num_heads": 3}, "In the trial last: model.num_heads=3 does not divide"),
        ({"mesh.tensor": 4}, "mesh.tensor=4 does not divide"),
        ({"model.attention": "nowhere:Attention"}, "No module named 'nowhere'"),
        ({"data.train": "nothing.tsv"}, "Found no corpus"),
    ],
)
def test_every_trial_is_checked_before_the_first_starts(last, words, tmp_path):
    config = sweep_file(tmp_path / "config.py", f"trial('first') + trial('last', {last})")
    assert words in refusal("sweep", f"--config={config}", f"--workdir={tmp_path}/sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_the_test_set_is_held_out_but_scored_only_when_asked(tmp_path):
    config = tiny_config(sweep__seeds=[0], data__test="holdout:4")
    assert transformer.sweep(config, tmp_path)["base"].keys() == {"step", "flops"}
    trained = losses(tmp_path / "base")
    config.sweep.test = True
    assert transformer.sweep(config, tmp_path)["base"]["test"]["sentences"] == 4
    assert losses(tmp_path / "base") == trained
    config.data.train = "toy:valid"
    with pytest.raises(transformer.UserError, match=r"content of data\.train"):
        transformer.sweep(config, tmp_path)


@pytest.mark.slow
def test_a_trial_starts_from_an_earlier_one_once_that_has_finished(tmp_path):
    copy = "trial('copy', {'train.init_from': 'trial:parent@4', 'train.steps': 0})"
    config = transformer.load_config(sweep_file(tmp_path / "config.py", f"trial('parent') + {copy}", sweep__seeds=[1]))
    with pytest.raises(transformer.UserError, match="needs the trial parent,seed=1, which has not finished"):
        transformer.sweep(config, tmp_path / "sweep", trials=[1])
    assert list(transformer.sweep(config, tmp_path / "sweep")) == ["parent,seed=1", "copy,seed=1"]
    copied, *parents = (
        weights_of(transformer.load(tmp_path / f"sweep/{name},seed=1", checkpoint=step))["embedding.table"]
        for name, step in (("copy", "last"), ("parent", "4"), ("parent", "6"))
    )
    assert [bool((copied == parent).all()) for parent in parents] == [True, False]


@pytest.mark.slow
def test_a_student_learns_from_earlier_trials_and_not_from_one_that_failed(tmp_path):
    students = (
        "trial('student', {'train.teacher': 'trial:a,trial:b'}) + trial('idle', {'train.teacher': 'trial:broken'})"
    )
    trials = f"trial('a') + trial('b', {{'model.d_ff': 8}}) + {BROKEN} + {students}"
    config = sweep_file(tmp_path / "config.py", trials, sweep__seeds=[1])
    said = spawn("sweep", f"--config={config}", f"--workdir={tmp_path}/sweep", status=1).err
    assert "idle,seed=1 failed: It needs the trial broken,seed=1" in said
    teachers = f"{tmp_path}/sweep/a,seed=1,{tmp_path}/sweep/b,seed=1"
    transformer.train(tiny_config(seed=1, train__teacher=teachers), tmp_path / "alone")
    assert losses(tmp_path / "sweep/student,seed=1") == pytest.approx(losses(tmp_path / "alone"))
    assert losses(tmp_path / "alone") != pytest.approx(losses(tmp_path / "sweep/a,seed=1"))


def test_mistakes(trained, tmp_path):
    with pytest.raises(transformer.UserError, match="not a sweep's folder"):
        transformer.sweep(tiny_config(sweep__seeds=[0]), trained)
    assert "from 0 to 19" in refusal("sweep", "--config=table3", "--trial=20", f"--workdir={tmp_path}")
    assert "needs --workdir" in refusal("sweep", "--config=table3")
    assert "set it themselves: big" in call("sweep", "--config=table3", "--list", "--config.train.steps=5").err


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_process_and_goes_on_when_run_again(stop, tmp_path):
    config = sweep_file(tmp_path / "config.py", f"{TWO} + {BROKEN}")
    command, long = ["sweep", f"--config={config}", f"--workdir={tmp_path}/sweep"], tmp_path / "sweep/long"
    with started(*command) as sweep:
        wait_until(lambda: losses(long), sweep)
        sweep.send_signal(stop)
        assert "failed" not in ended(sweep, 143 if stop == signal.SIGTERM else -stop).err
    # The trainer shares the sweep's pipes, so `ended` waited for it too. Left alive, it would have finished.
    assert max(losses(long)) < 400
    assert not (tmp_path / "sweep/broken").exists()
    assert stop == signal.SIGKILL or (long / f"checkpoints/{max(losses(long))}").exists()

    again = spawn(*command, status=1).err
    assert "1 of 3 trials have finished already" in again
    assert "1 of 3 trials failed: broken" in again
    assert list(losses(long)) == list(range(1, 401))


@pytest.mark.slow
def test_two_hosts_run_the_same_trials_even_past_a_failure(tmp_path):
    config = sweep_file(tmp_path / "config.py", f"trial('a') + {BROKEN} + trial('b', {{'model.d_ff': 8}})")
    with job("sweep", f"--config={config}", f"--workdir={tmp_path}/sweep") as hosts:
        assert all("1 of 3 trials failed: broken" in ended(host, 1).err for host in hosts)
    for name in "ab":
        assert '"processes": 2' in (tmp_path / "sweep" / name / "provenance.json").read_text()
        assert (tmp_path / "sweep" / name / "results.json").exists()


def test_trials_of_one_shape_share_a_program_and_one_that_diverges_is_a_result(tmp_path, capsys):
    other = {"seed": 3, "model.dropout": 0.3, "optimizer.weight_decay": 0.2, "optimizer.learning_rate": 0.05}
    trials = f"trial('first') + trial('wild', {{'optimizer.learning_rate': 1e30}}) + trial('other', {other})"
    config = transformer.load_config(sweep_file(tmp_path / "config.py", trials))
    results = transformer.sweep(config, tmp_path / "sweep")
    assert capsys.readouterr().err.count("Compiling.") == 1
    assert [one.get("diverged") for one in results.values()] == [None, True, None]
    assert transformer.sweep(config, tmp_path / "sweep") == results
    assert "3 of 3 trials have finished already" in capsys.readouterr().err
    assert "diverged" in call("status", tmp_path / "sweep/wild").out

    alone = transformer.train(tiny_config(**other), tmp_path / "alone")
    assert losses(tmp_path / "sweep/other") == losses(tmp_path / "alone") != losses(tmp_path / "sweep/first")
    assert alone["flops"] == 6 * metrics(tmp_path / "alone")[0]["flops"]


@pytest.mark.slow
def test_a_crash_costs_only_its_own_trial(tmp_path):
    (tmp_path / "crash.py").write_text("import os\ndef now(*arguments):\n    os._exit(9)\n")
    trials = "trial('a') + trial('crash', {'train.objective': 'crash:now'}) + trial('b', {'seed': 1}) + trial('c')"
    config = sweep_file(tmp_path / "config.py", trials)
    said = spawn("sweep", f"--config={config}", f"--workdir={tmp_path}/sweep", status=1, cwd=tmp_path).err
    assert "1 of 4 trials failed: crash" in said and said.count("Compiling.") == 3
    assert losses(tmp_path / "sweep/c") == losses(tmp_path / "sweep/a")


@pytest.mark.slow
def test_halving_stops_the_same_trials_in_one_go_in_parts_and_side_by_side(tmp_path):
    rates = [1e-5, 3e-2, 1e-4, 1e-2]
    settings = {
        "data__valid": "holdout:4",
        "train__eval_every": 2,
        "train__evals_per_bleu": 9,
        "sweep__halving": [2, 4],
    }
    file = sweep_file(tmp_path / "config.py", f"grid({{'optimizer.learning_rate': {rates}}})", **settings)
    config = transformer.load_config(file)
    assert list(transformer.sweep(config, tmp_path / "whole")) == ["learning_rate=0.03"]
    for trials in ([3, 2], [0], None):
        transformer.sweep(config, tmp_path / "parts", trials=trials)
    command = ["sweep", f"--config={file}", f"--workdir={tmp_path}/lanes"]
    with started(*command, "--trial=0", "--trial=1") as first, started(*command, "--trial=2", "--trial=3") as second:
        ended(first, 0), ended(second, 0)
    for folder in ("whole", "parts", "lanes"):
        assert [max(losses(tmp_path / folder / f"learning_rate={rate}")) for rate in rates] == [2, 6, 2, 4]
    transformer.train(tiny_config(**settings, optimizer__learning_rate=3e-2), tmp_path / "alone")
    assert losses(tmp_path / "alone") == losses(tmp_path / "lanes/learning_rate=0.03")
    assert "halving" in json.loads(call("status", tmp_path / "whole", "--json").out)["runs"][0]["detail"]


def test_a_random_search_is_seeded_and_even_on_a_logarithmic_scale():
    values = {
        "optimizer.learning_rate": (1e-4, 1e-2),
        "optimizer.warmup_steps": (10, 1000),
        "model.norm": ["pre", "post"],
    }
    trials = transformer.random_search(400, values)
    assert trials[:5] == transformer.random_search(5, values) != transformer.random_search(5, values, seed=1)
    rates = [one.overrides["optimizer.learning_rate"] for one in trials]
    assert 1e-4 <= min(rates) < max(rates) <= 1e-2 and 170 < sum(rate < 1e-3 for rate in rates) < 230
    assert {type(one.overrides["optimizer.warmup_steps"]) for one in trials} == {int}
    with pytest.raises(transformer.UserError, match="above 0"):
        transformer.random_search(2, {"model.dropout": (0, 0.3)})
