import json
import os
import shutil
import subprocess
import sys

import pytest

import transformer
from tests.runs.test_object_store import names_in, store  # noqa: F401
from tests.support.commands import call, ended, job, losses, refusal
from tests.support.configs import sweep_file
from transformer.runs.lineage import record_parents, why_stale
from transformer.runs.workdir import Workdir

CHILD = "trial('child', {'train.init_from': 'trial:parent', 'train.steps': 2})"
OTHERS = (
    "trial('student', {'train.teacher': 'trial:child', 'train.steps': 2})"
    " + trial('pinned', {'train.init_from': 'trial:parent@2', 'train.steps': 0})"
)
SET_ASIDE = """
import sys
from transformer import storage
from transformer.runs.lineage import why_stale
from transformer.runs.sweep_folder import SweepFolder, Workdir
sweep, child = SweepFolder("gs://bucket/sweep"), Workdir("gs://bucket/sweep/child")
for name in ("parent", "child"):
    storage.copy(storage.locate(sys.argv[1]) / name, sweep.path / name)
assert why_stale(child)
sweep.set_aside(child)
assert not storage.listing(child.path)
"""


def states(sweep):
    return {run["name"]: run["state"] for run in json.loads(call("status", sweep, "--json").out)["runs"]}


def config_file(folder, steps, others=CHILD):
    return sweep_file(folder / f"steps_{steps}.py", f"trial('parent', {{'train.steps': {steps}}}) + {others}")


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.fixture
def family(trained, tmp_path):
    """Copies of one run, recorded as if they had begun from each other."""
    parents = {"parent": [], "child": ["parent"], "grandchild": ["child@120"], "pinned": ["parent@120"]}
    for name, named in parents.items():
        record_parents(Workdir(shutil.copytree(trained, tmp_path / name)), named)
    assert set(states(tmp_path).values()) == {"finished"}
    return tmp_path


def test_status_shows_stale_trials_and_compare_leaves_them_out(family):
    edit(family / "parent/results.json", lambda results: results.update(step=300))
    assert states(family) == {"parent": "finished", "pinned": "finished", "child": "stale", "grandchild": "stale"}
    comparison = transformer.compare(family)
    assert [row["name"] for row in comparison.rows] == ["parent", "pinned"]
    assert "child is stale and is left out: parent has gone from step 240 to 300" in comparison.warnings[0]
    assert "is stale" in refusal("compare", family, "--baseline=child")
    assert "is stale" in refusal("compare", family / "child")


def test_other_weights_make_a_child_stale_and_removed_ones_do_not(family):
    child, pinned = Workdir(family / "child"), Workdir(family / "pinned")
    edit(family / "parent/config.json", lambda config: config["decode"].update(checkpoint="ema"))
    assert "other weights" in why_stale(child) and not why_stale(pinned)
    edit(family / "parent/checkpoints/120/record/metadata", lambda record: record["checksums"].update(parameters=1))
    assert "other weights" in why_stale(pinned)
    shutil.rmtree(family / "parent/checkpoints/120")
    assert not why_stale(pinned)
    shutil.rmtree(family / "parent")
    assert not why_stale(child)


@pytest.mark.slow
def test_a_sweep_keeps_stale_runs_and_ends_as_a_new_one_would(tmp_path):
    short, long = (transformer.load_config(config_file(tmp_path, steps, f"{CHILD} + {OTHERS}")) for steps in (2, 4))
    transformer.sweep(short, sweep := tmp_path / "sweep")
    earlier = losses(sweep / "child")
    for record in sweep.glob("*/.parents.json"):  # As an earlier release left it.
        record.unlink()
    transformer.sweep(long, sweep, trials=["parent"])
    assert states(sweep) == {"parent": "finished", "child": "stale", "student": "stale", "pinned": "finished"}
    with pytest.raises(transformer.UserError, match="needs the trial child, which is stale"):
        transformer.sweep(long, sweep, trials=["student"])
    transformer.sweep(long, sweep)
    transformer.sweep(long, tmp_path / "new")
    assert set(states(sweep).values()) == {"finished"}
    assert all(losses(sweep / name) == losses(tmp_path / "new" / name) for name in ("child", "student"))
    assert states(sweep / ".stale") == {"child-1": "finished", "student-1": "finished"}
    assert losses(sweep / ".stale/child-1") == earlier != losses(sweep / "child")


@pytest.mark.slow
def test_two_hosts_set_a_stale_run_aside_once(tmp_path):
    for steps in (2, 4):
        with job("sweep", f"--config={config_file(tmp_path, steps)}", f"--workdir={tmp_path}/sweep") as hosts:
            for host in hosts:
                ended(host)
    assert states(tmp_path / "sweep") == {"parent": "finished", "child": "finished"}
    assert list(states(tmp_path / "sweep/.stale")) == ["child-1"]


@pytest.mark.slow
def test_in_a_bucket(store, family):  # noqa: F811
    edit(family / "parent/results.json", lambda results: results.update(step=300))
    for checkpoint in family.glob("*/checkpoints/*/*/"):
        if checkpoint.is_dir() and checkpoint.name != "record":
            shutil.rmtree(checkpoint)
    subprocess.run([sys.executable, "-c", SET_ASIDE, family], env=os.environ | store, check=True)
    moved = ["/".join(name[3:]) for name in names_in(store, "sweep/.stale/child-1/")]
    assert {"results.json", "checkpoints/240/record/metadata"} <= set(moved)
