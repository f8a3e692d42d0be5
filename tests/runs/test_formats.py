"""Workdirs that earlier releases saved, and the values that those releases gave."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import transformer
from tests.support.commands import call, losses, refusal
from tests.support.configs import tiny_config
from tests.support.models import weights_of
from transformer.runs import migrations
from transformer.runs.checkpoints import Checkpoints
from transformer.runs.migrations import FORMAT_VERSION
from transformer.runs.workdir import Workdir
from transformer.sharding.mesh import make_mesh
from transformer.training.step import TrainStep

PAIR = ("The dog.", "Der Hund.")


def saved(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / f"format-{name}", tmp_path / "saved")
    return folder, json.loads((folder / "expected.json").read_text())


def version_of(workdir):
    return json.loads((workdir / "config.json").read_text())["format_version"]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_workdir_of_every_format_opens_translates_and_trains_on_in_the_current_one(tmp_path, version):
    folder, expected = saved(version, tmp_path)
    workdir = folder / "workdir"

    def assert_scores(checkpoints):
        for checkpoint in checkpoints:
            (scored,) = transformer.load(workdir, checkpoint=checkpoint).score([PAIR])
            assert scored.log_probability == pytest.approx(expected["log_probabilities"][checkpoint], abs=1e-3)

    assert_scores(expected["log_probabilities"])
    assert transformer.load(workdir).translate(PAIR[:1], prefix="Der") == [expected["translation"]]
    more = ["--config.train.steps=22", "--config.decode.average_last=3"]
    assert call("train", f"--config={workdir}", *more, f"--workdir={workdir}").status == 0
    # Earlier formats drew other dropout masks.
    tolerance = 1e-4 if version == FORMAT_VERSION else 0.05
    assert list(losses(workdir).values())[-2:] == pytest.approx(expected["next_losses"], abs=tolerance)
    assert version_of(workdir) == FORMAT_VERSION
    assert_scores(["10"])


def test_the_optimizer_of_format_1_is_restored_whole(tmp_path):
    run = Workdir(saved(1, tmp_path)[0] / "workdir")
    config, tokenizer = run.read_config(), run.read_tokenizer()
    layout = TrainStep(config, tokenizer.size, make_mesh(config)).state
    ours = Checkpoints(run, config, tokenizer).restore(20, layout.items(layout.abstract))["optimizer"]
    theirs = ocp.StandardCheckpointHandler().restore(run.checkpoints / "20/optimizer")
    kernel = "decoder.layers.0.feed_forward.inner.kernel"
    for new, old in [
        (f"direction.inner_states.muon.inner_state.0.mu.{kernel}", f"muon.mu.{kernel}"),
        ("direction.inner_states.adam.inner_state.nu.embedding.table", "adam.nu.embedding.table"),
        ("rate.count", "adam.count"),
    ]:
        assert np.any(theirs[old])
        np.testing.assert_array_equal(ours[new], theirs[old])


def test_format_1_has_only_its_provenance_to_know_its_data_by(tmp_path):
    workdir = saved(1, tmp_path)[0] / "workdir"
    (workdir / "provenance.json").unlink()
    assert "provenance.json is missing" in refusal("train", f"--config={workdir}", f"--workdir={workdir}")


@pytest.mark.parametrize(
    "name",
    ["imported", "lora", *(pytest.param(f"sweep/{one}", marks=pytest.mark.slow) for one in ("grouped", "language"))],
)
def test_each_kind_of_run_of_format_2_has_its_weights_scores_text_and_next_losses(tmp_path, name):
    folder, expected = saved("2-kinds", tmp_path)
    workdir, expected = folder / name, expected["runs"][name]
    run = transformer.load(workdir)
    assert sum(np.abs(np.float64(array)).sum() for array in weights_of(run).values()) == pytest.approx(
        expected["weights"]
    )
    (scored,) = run.score([PAIR if "pieces" in expected else ("", PAIR[1])])
    assert scored.log_probability == pytest.approx(expected["log_probability"], abs=1e-3)
    if "pieces" in expected:
        assert run.nbest(PAIR[:1], 1, max_tokens=6)[0][0].pieces == expected["pieces"]
    else:
        # Bytes that form no character are now left out.
        assert run.generate(["The"], max_tokens=6) == [expected["text"].replace("\ufffd", "")]
    if "next_losses" in expected:  # These runs have no dropout.
        transformer.train(transformer.load_config(workdir, {"train.steps": 6}), workdir)
        tolerance = 0.1 if name == "sweep/language" else 1e-4  # Running text is now cut into other rows.
        assert list(losses(workdir).values())[-2:] == pytest.approx(expected["next_losses"], abs=tolerance)
        assert version_of(workdir) == FORMAT_VERSION


def test_a_sweep_of_format_2_is_compared_and_known_to_be_finished(tmp_path):
    folder, expected = saved("2-kinds", tmp_path)
    rows = transformer.compare(folder / "sweep").rows
    assert {row["name"]: row["perplexity"] for row in rows} == expected["perplexities"]
    config = transformer.load_config(folder / "sweep/grouped")
    config.sweep.trials = transformer.trial("grouped")
    assert transformer.sweep(config, folder / "sweep")["grouped"]["step"] == 4
    assert version_of(folder / "sweep/grouped") == 2


@pytest.mark.slow
def test_a_checkpoint_with_no_buffers_measures_each_batch_and_then_keeps_them(tmp_path):
    """As in format 1."""
    config = tiny_config(model__encoder_layer="tests.support.own_training:SowingLayer", train__steps=2)
    transformer.train(config, tmp_path)
    record = json.loads((file := tmp_path / "checkpoints/2/record/metadata").read_text())
    del record["checksums"]["buffers"]
    file.write_text(json.dumps(record))
    assert not transformer.load(tmp_path, trust_code=True).module.encoder.layers[0].norm.use_running_average
    config.train.steps = 5
    transformer.train(config, tmp_path)
    layer = transformer.load(tmp_path, checkpoint="last", trust_code=True).module.encoder.layers[0]
    assert (jax.device_get(layer.calls[...]), layer.norm.use_running_average) == (3, True)


def test_a_key_that_is_added_later_takes_its_value_for_absence(trained, tmp_path, monkeypatch):
    workdir = Workdir(shutil.copytree(trained, tmp_path / "run"))
    saved = json.loads(workdir.config_file.read_text())
    del saved["decode"]["top_k"]
    workdir.config_file.write_text(json.dumps(saved))
    monkeypatch.setitem(migrations._ABSENT["decode"], "top_k", 7)
    assert workdir.read_config().decode.top_k == 7
