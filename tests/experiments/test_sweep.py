import signal

import pytest

import transformer
from tests.support.commands import call, ended, job, losses, refusal, spawn, started, wait_until
from tests.support.configs import sweep_file, tiny_config
from tests.support.models import weights_of

TWO = "trial('short') + trial('long', {'train.steps': 400, 'train.checkpoint_every': 100})"
BROKEN = "trial('broken', {'model.attention': 'tests.support.own_modules:Missing'})"


def test_a_failed_trial_is_named_the_others_go_on_and_only_what_is_left_runs_again(tmp_path, capsys):
    config = transformer.load_config(sweep_file(tmp_path / "config.py", f"{BROKEN} + trial('fine')"))
    with pytest.raises(transformer.RunError, match="1 of 2 trials failed: broken"):
        transformer.sweep(config, tmp_path / "sweep")
    assert "Missing is not defined" in capsys.readouterr().err
    results = tmp_path / "sweep/fine/results.json"
    written = results.stat().st_mtime_ns

    config.train.log_every = 3  # Changes no result.
    assert transformer.sweep(config, tmp_path / "sweep", trials=["fine"]) == {"fine": {"step": 6}}
    assert results.stat().st_mtime_ns == written
    config.train.steps = 8
    assert transformer.sweep(config, tmp_path / "sweep", trials=[1]) == {"fine": {"step": 8}}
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
    assert transformer.sweep(config, tmp_path) == {"base": {"step": 6}}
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
