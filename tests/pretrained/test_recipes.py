import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import transformer
from tests.support.commands import call
from transformer.data.prepare import prepare
from transformer.runs.run_config import given_tokenizer, settle


@pytest.mark.slow
def test_the_recipe_for_a_summariser_runs_as_it_is_written(published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"The dog number {n} {'sees a cat and ' * 30}runs.,Dog {n} runs." for n in range(12)]
    Path("articles.csv").write_text("\n".join(["article,summary", *rows]))
    Path("new-articles.txt").write_text("The cat runs. The dog sees it.\n")
    small = {"data.valid": "holdout:2", "data.max_length": 64, "train.batch_tokens": 128, "train.steps": 2}
    small |= {"data.target_max_length": 8}
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    script = re.findall(r"```sh\n(.*?)```", page.partition("## Summaries")[2], re.DOTALL)[0].replace(
        "google-t5/t5-small", str(published("t5").folder)
    )
    for _, *command in map(shlex.split, script.replace("\\\n", "").splitlines()):
        result = call(*command, *(f"--config.{key}={value}" for key, value in small.items() if command[0] == "train"))
        assert result.status == 0, result.err
    assert result.out.count("\n") == 1
    assert {"rouge1", "rouge2", "rougeL"} < json.loads(Path("workdirs/summaries/results.json").read_text())[
        "valid"
    ].keys()
    assert transformer.compare("workdirs/summaries").metric == "rougeL"


@pytest.mark.parametrize("family", ["mbart", "nllb"])
def test_an_imported_model_is_told_each_direction_by_its_own_tokens(published, family):
    keys = {"train.init_from": published(family).workdir, "data.train": "toy:valid", "data.valid": "toy:test"}
    config = settle(
        transformer.load_config("finetune", keys | {"data.directions": "en-de,de-en", "data.truncate": True})
    )
    data, model = prepare(config, given_tokenizer(config)), transformer.load(published(family).workdir)
    pairs = data.variants[0].examples
    for index, languages in ((0, ("en", "de")), (200, ("de", "en"))):
        directed = model.directed(*languages).tokenizer
        batch = pairs.batch(*(np.array([n]) for n in (index, 0)), 1, config.row_lengths)
        assert batch.target.tokens[0, 0] == directed.start
        assert directed.languages[directed.codes["target"]] in batch.target.tokens
        assert directed.languages[directed.codes["source"]] in batch.source.tokens
