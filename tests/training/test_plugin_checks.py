"""A researcher's code is judged by its behaviour, kept with its run, and imported only when it is named."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

import transformer
from tests.support.commands import call, losses, refusal, spawn
from tests.support.configs import tiny_flags
from transformer import imports

OWN = "tests.support.own_modules"


def checked(**overrides):
    result = call("check", *tiny_flags(**overrides), "--json")
    checks = {check["name"]: check["ok"] for check in json.loads(result.out)["checks"]}
    assert result.status == (not all(checks.values()))
    return checks


def test_a_layer_that_sees_the_future_is_refused_before_training(tmp_path):
    message = refusal("train", *tiny_flags(model__decoder_layer=f"{OWN}:SeesTheFuture"), f"--workdir={tmp_path}")
    assert "SeesTheFuture, the decoder is not causal" in message
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("overrides", "failed", "decoding"),
    [
        ({"model__decoder_layer": f"{OWN}:SeesTheExampleBefore"}, ["packed examples"], "uncached"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({"model__decoder_layer": f"{OWN}:AttendsTwice"}, [], "cached"),
                ({"model__num_encoder_layers": 0, "model__prefix_attention": True}, [], "cached"),
                ({"model__decoder_layer": f"{OWN}:TokenShift"}, [], "uncached"),
                ({"model__decoder_layer": f"{OWN}:SeesTheFutureInTraining"}, ["causal", "packed examples"], "cached"),
                ({"model__decoder_layer": f"{OWN}:CountsAlongTheRow"}, ["packed examples"], "uncached"),
                ({"model__encoder_layer": f"{OWN}:PoolsTheRow"}, ["packed examples"], "cached"),
            ]
        ),
    ],
)
@pytest.mark.slow
def test_check_judges_a_configs_model(overrides, failed, decoding):
    names = ["causal", "packed examples", f"{decoding} decoding"]
    assert checked(**overrides) == {name: name not in failed for name in names}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current directory, whose modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for name in ("my_idea", "my_helper"):
        sys.modules.pop(name, None)
        imports._FINDER.pop(name, None)


def test_a_run_keeps_its_code_and_an_edit_must_be_accepted(folder):
    idea = "import transformer\nfrom my_helper import FACTOR\n\ndef objective(model, batch, options):\n"
    idea += "    loss = transformer.cross_entropy(model, batch)\n    return loss._replace(total=FACTOR * loss.total)\n"
    (folder / "my_idea.py").write_text(idea + "def get_config():\n    return 1\n")
    (folder / "my_helper.py").write_text("FACTOR = 1\n")
    train = ["train", *tiny_flags(train__objective="my_idea:objective"), "--workdir=run"]
    assert call(*train, "--config.train.steps=2").status == 0

    (folder / "my_idea.py").write_text(idea + "def get_config():\n    return 2\n")
    (folder / "my_helper.py").write_text("FACTOR = 1.0\n")
    assert "my_helper.py is not the code" in (message := refusal(*train))
    assert "my_idea.py" not in message
    assert call(*train, "--config.train.accept_changed_code=true").status == 0
    assert [(folder / f"run/code/{step}/my_helper.py").read_text() for step in (0, 2)] == [
        "FACTOR = 1\n",
        "FACTOR = 1.0\n",
    ]
    first, second = (start["code"] for start in json.loads((folder / "run/provenance.json").read_text()))
    assert first["my_helper.py"] != second["my_helper.py"]

    (folder / "my_helper.py").write_text("FACTOR = 2\n")
    assert "--trust_code" in refusal("train", "--config=run", "--workdir=run")
    assert "my_helper.py is not the code" in refusal("train", "--config=run", "--workdir=run", "--trust_code")


@pytest.mark.slow
def test_a_moved_run_opens_and_resumes_from_its_own_copy_of_the_code(folder):
    (folder / "my_idea.py").write_text("import transformer\nfrom my_helper import Layer")
    (folder / "my_helper.py").write_text("import transformer\nclass Layer(transformer.DecoderLayer): pass")
    assert call("train", *tiny_flags(model__decoder_layer="my_idea:Layer"), "--workdir=run").status == 0
    elsewhere = shutil.copytree(folder / "run", folder / "elsewhere/run").parent
    assert spawn("translate", "--workdir=run", "--trust_code", stdin="The dog.\n", cwd=elsewhere).out.count("\n") == 1
    shutil.rmtree(elsewhere / "run/checkpoints/6")
    spawn("train", "--config=run", "--workdir=run", "--trust_code", cwd=elsewhere)
    assert losses(elsewhere / "run") == losses(folder / "run")


def test_a_task_that_is_edited_in_one_process_runs_as_it_is_on_disk(folder):
    task = (
        "import transformer\ndef task(record, tokenizer, rng, options):\n    return transformer.Example([5], [6] * {})"
    )
    flags = tiny_flags(data__task="my_idea:task", data__train="toy:test", data__vocab_size=330, data__noise_variants=1)
    for length in (2, 9):
        (folder / "my_idea.py").write_text(task.format(length))
        result = call("prepare", *flags, "--json")
        assert f" {json.loads(result.out)['pairs']['train'] * (1 + length):,} tokens" in result.err
    (folder / "my_idea.py").write_text(task.format("2, 0"))
    assert "every token the weight 0" in refusal("prepare", *flags)


@pytest.mark.slow
def test_a_checkpoint_opens_with_the_code_that_trained_it(folder):
    layer = "import transformer\nclass Layer(transformer.DecoderLayer):\n    def __call__(self, *inputs):\n"
    layer += "        return {} * super().__call__(*inputs)\n"
    train = ["train", *tiny_flags(model__decoder_layer="my_idea:Layer"), "--workdir=run"]
    (folder / "a.tsv").write_text("The dog.\tDer Hund.\n")
    score = ["score", f"--workdir={folder}/run", "--trust_code", "--checkpoint=2", f"--data={folder}/a.tsv"]
    (folder / "my_idea.py").write_text(layer.format(1))
    assert call(*train, "--config.train.steps=2").status == 0
    before = call(*score).out
    (folder / "my_idea.py").write_text(layer.format(-1))
    assert call(*train, "--config.train.steps=4", "--config.train.accept_changed_code=true").status == 0
    assert f"trained them is in {folder}/run/code/0" in call(*score).err
    assert spawn(*score, cwd=folder / "run").out == before


def test_each_config_imports_its_own_neighbour(tmp_path):
    for width in (8, 16):
        (tmp_path / str(width)).mkdir()
        (tmp_path / f"{width}/common.py").write_text(f"WIDTH = {width}")
        lines = ["import transformer", "def get_config():", "    import common"]
        lines += ["    return transformer.load_config('quickstart', {'model.d_ff': common.WIDTH})"]
        (tmp_path / f"{width}/mine.py").write_text("\n".join(lines))
        assert transformer.load_config(tmp_path / f"{width}/mine.py").model.d_ff == width


@pytest.mark.parametrize("way", ["module", pytest.param("library", marks=pytest.mark.slow)])
def test_only_a_module_that_is_named_comes_from_the_current_directory(tmp_path, way):
    for name in ("libtpu", "jax_plugins", "tqdm"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'w')")
    (tmp_path / "mine.py").write_text(
        "import jax\ndef keep(source, target, rng):\n    import helper\n    return source, target"
    )
    (tmp_path / "helper.py").write_text("try:\n    __import__('libtpu')\nexcept ImportError:\n    open('helped', 'w')")
    flags = tiny_flags(
        data__transform="mine:keep", data__train="toy:test", data__vocab_size=330, data__noise_variants=1
    )
    program = "import transformer; transformer.tune_process(); from transformer.cli.main import main; main()"
    start = ["-m", "transformer"] if way == "module" else ["-P", "-c", program]
    subprocess.run([sys.executable, *start, "prepare", *flags, "--config.data.cache=cache"], cwd=tmp_path, check=True)
    assert not (tmp_path / "ran").exists()
    assert (tmp_path / "helped").exists() or importlib.util.find_spec("libtpu")
