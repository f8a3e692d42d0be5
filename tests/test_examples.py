import ast
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import transformer
from examples import ablate_heads, hidden_states
from tests.support.commands import losses, metrics, spawn, started, wait_until
from tests.support.configs import TINY
from tests.support.preparing import PAIRS

EXAMPLES = Path(__file__).parents[1] / "examples"
CONFIGS = {
    "focal_loss": "accuracy",
    "mixture_of_experts": "balance",
    "optax_optimizer": "learning_rate",
    "stochastic_depth": "skipped_rows",
    "weighted_task": "tokens",
}


def overrides(steps):
    small = {key: value for key, value in TINY.items() if not key.startswith("optimizer.")}
    return small | {"model.num_encoder_layers": 2, "train.steps": steps, "train.microbatches": 2, "train.remat": True}


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.stem)
def test_an_example_is_short_and_uses_only_public_names(file):
    assert len(file.read_text().splitlines()) < 60
    assert file.stem in (*CONFIGS, "own_loop", "ablate_heads", "hidden_states", "glossary", "make_preferences")
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "transformer":
            assert node.attr in transformer.__all__
        assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("transformer"))


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_an_example_trains(name, tmp_path):
    config = overrides(12) | {"train.microbatches": 1, "train.checkpoint_every": 12}
    config["train.remat"] = name == "mixture_of_experts"  # Its experts are a list, inside a layer that sows.
    transformer.train(
        transformer.load_config(EXAMPLES / f"{name}.py", config | {"optimizer.warmup_steps": 2}), tmp_path
    )
    first, *_, last = metrics(tmp_path)
    assert last["loss"] < first["loss"]
    assert last[CONFIGS[name]] != first[CONFIGS[name]]


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_an_example_is_killed_and_resumes_exactly_and_is_the_same_on_a_mesh(name, tmp_path):
    def command(workdir, *more):
        flags = [f"--config.{key}={value}" for key, value in overrides(24).items()]
        return "train", f"--config={EXAMPLES / name}.py", *flags, f"--workdir={tmp_path / workdir}", *more

    spawn(*command("calm"))
    with started(*command("killed")) as process:
        wait_until(lambda: len(metrics(tmp_path / "killed")) >= 7, process)
        process.send_signal(signal.SIGKILL)
    assert "Resuming after step" in spawn(*command("killed")).err
    assert losses(tmp_path / "killed") == losses(tmp_path / "calm")
    spawn(*command("mesh", "--config.mesh.fsdp=2", "--config.mesh.tensor=2"), devices=8)
    assert losses(tmp_path / "mesh") == pytest.approx(losses(tmp_path / "calm"), abs=1e-4)
    own = [[line[CONFIGS[name]] for line in metrics(tmp_path / run)] for run in ("calm", "killed", "mesh")]
    assert own[0] == own[1] == pytest.approx(own[2], abs=1e-4)


def test_the_ablation_reports_each_head_and_puts_it_back(trained, translator, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(transformer, "tune_process", lambda: None)
    pairs = PAIRS[:16]
    for side, lines in zip("st", zip(*pairs, strict=True), strict=True):
        (tmp_path / side).write_text("".join(f"{line}\n" for line in lines))
    ablate_heads.main(trained, tmp_path / "s", tmp_path / "t")
    whole, *heads = ((line[:44].strip(), float(line[44:50])) for line in capsys.readouterr().out.splitlines())
    assert (whole[1], len(heads)) == (pytest.approx(translator.evaluate(pairs, metrics="bleu")["bleu"], abs=0.01), 6)

    run = transformer.load(trained)
    kernel = run.module.encoder.layers[0].self_attention.output.kernel
    kernel[16:] = 0
    expected = pytest.approx(run.evaluate(pairs, metrics="bleu")["bleu"], abs=0.01)
    assert dict(heads)["encoder.layers.0.self_attention head 2"] == expected != whole[1]


def test_the_last_hidden_state_is_the_models_output_before_its_norm(trained, capsys):
    model, text = transformer.load(trained).module, transformer.Sequences.of([[5, 6, 7]])
    (states,) = jax.jit(hidden_states.hidden_states)(model, text, text)
    np.testing.assert_allclose(model.decoder.norm(states), jax.jit(type(model).__call__)(model, text, text), atol=1e-5)


@pytest.mark.slow
def test_the_logit_lens_prints_each_layer(trained, capsys):
    hidden_states.main(trained, *PAIRS[0])
    assert capsys.readouterr().out.startswith("layer 1: ")


def own_loop(folder, steps, devices=1, killed_after=None):
    command = [sys.executable, EXAMPLES / "own_loop.py", folder, str(steps)]
    environment, found = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}, {}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for step, loss in map(str.split, process.stdout):
            found[int(step)] = float(loss)
            if int(step) == killed_after:
                process.kill()
                return found
    assert process.returncode == 0
    return found


@pytest.mark.slow
def test_the_loop_of_ones_own_learns(tmp_path):
    found = own_loop(tmp_path, 30)
    assert found[30] < 0.9 * found[1]


@pytest.mark.slow
def test_the_loop_of_ones_own_is_killed_and_resumes_exactly_and_is_the_same_on_a_mesh(tmp_path):
    calm = own_loop(tmp_path / "calm", 60)
    before = own_loop(tmp_path / "killed", 60, killed_after=35)
    after = own_loop(tmp_path / "killed", 60)
    assert 1 < min(after) < 60
    assert before | after == calm
    on_a_mesh = own_loop(tmp_path / "mesh", 20, devices=8)
    assert on_a_mesh == pytest.approx({step: calm[step] for step in range(1, 21)}, abs=1e-4)
