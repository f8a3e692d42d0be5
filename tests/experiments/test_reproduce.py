import contextlib
import json
import shutil

import pytest

import transformer
from tests.experiments.test_compare import edit
from tests.support.commands import call, refusal, spawn
from tests.support.configs import sweep_file
from tests.support.texts import prose

pytestmark = pytest.mark.slow

LAYER = """import transformer
class Halved(transformer.DecoderLayer):
    def __call__(self, x, *rest):
        return super().__call__(x, *rest) / 2
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A sweep with its own code and data, in which one trial starts from another. Its author's file has moved on."""
    folder = tmp_path_factory.mktemp("author")
    (folder / "text.txt").write_text(prose(2000, 0))
    (folder / "halved.py").write_text(LAYER)
    settings = {"data__train": "./text.txt", "data__valid": "holdout:10%", "data__task": "causal_lm"}
    settings |= {"model__num_encoder_layers": 0, "data__vocab_size": 300, "model__decoder_layer": "halved:Halved"}
    sweep_file(folder / "config.py", "trial('a') + trial('b', {'train.init_from': 'trial:a'})", **settings)
    spawn("sweep", "--config=config.py", "--workdir=sweep", cwd=folder)
    (folder / "halved.py").write_text(LAYER.replace("/ 2", "/ 3"))
    return folder


def test_a_sweep_is_reproduced_elsewhere_unless_its_data_or_a_figure_has_changed(original, tmp_path):
    sweep = shutil.copytree(original / "sweep", tmp_path / "sweep")
    assert "--trust_code" in refusal("reproduce", sweep, f"--workdir={tmp_path}/again")
    command = ["reproduce", "sweep", "--workdir=again", "--trust_code", "--json"]
    report = json.loads(spawn(*command, cwd=tmp_path).out)
    assert report["agrees"] and {one["verdict"] for one in report["figures"]} == {"exact"}
    assert json.loads((tmp_path / "again/b/config.json").read_text())["train"]["init_from"] == f"{tmp_path}/again/a"

    edit(sweep / "b/results.json", lambda results: results["valid"].update(loss=results["valid"]["loss"] - 0.01))
    report = json.loads(spawn(*command, cwd=tmp_path, status=1).out)
    assert [(one["run"], one["figure"]) for one in report["figures"] if one["verdict"] != "exact"] == [
        ("b", "valid.loss")
    ]

    (tmp_path / "other.txt").write_text(prose(2000, 1))
    flags = [f"--workdir={tmp_path}/third", "--trust_code", f"--moved=./text.txt={tmp_path}/other.txt"]
    assert "is not the text" in refusal("reproduce", sweep, *flags)


def test_its_notebook_runs_and_holds_no_corpus(original, tmp_path):
    assert call("reproduce", original / "sweep", f"--notebook={tmp_path}/it.ipynb").status == 0
    text = (tmp_path / "it.ipynb").read_text()
    assert "harbour" not in text
    shutil.copy(original / "text.txt", tmp_path)
    names = {}
    with contextlib.chdir(tmp_path), pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformer, "tune_process", lambda: None, raising=False)
        for cell in json.loads(text)["cells"][1:]:
            exec(cell["source"], names)
    assert {one["run"] for one in names["report"]["figures"]} == {"a", "b"}
