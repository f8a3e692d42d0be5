"""The docs say what the code does, and the packages keep their order."""

import ast
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

import transformer
from tests.support.models import log_probabilities, one_a_row, random_model, random_pairs
from transformer.cli.command_line import Flags
from transformer.cli.main import COMMANDS
from transformer.config.loading import shipped_configs
from transformer.config.resolving import resolve
from transformer.config.trials import expand
from transformer.experiments.comparing import Comparison
from transformer.experiments.planning import plan
from transformer.inference.translator import Translator
from transformer.plots.attention import AttentionMaps

ROOT = Path(__file__).parents[1]
ORDER = [
    "errors",
    "console",
    "signals",
    "imports",
    "plugins",
    "storage",
    "config",
    "plots",
    "corpora",
    "tokenizers",
    "data",
    "evaluation",
    "decoding",
    "sharding",
    "kernels",
    "model",
    "runs",
    "inference",
    "pretrained",
    "learned",
    "training",
    "checks",
    "experiments",
    "launch",
    "cli",
]


def rows(page):
    lines = (ROOT / "docs" / page).read_text().splitlines()
    return {
        cells[0]: cells[1] for cells in ([c.strip() for c in line.split("|")[1:]] for line in lines if line[:1] == "|")
    }


def test_a_package_imports_only_from_those_before_it():
    for file in [*(ROOT / "transformer").rglob("[!_]*.py"), *(ROOT / "launch").glob("*.py")]:
        own = file.relative_to(ROOT).as_posix().removeprefix("transformer/").removesuffix(".py").split("/")[0]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                for alias in node.names:
                    path = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
                    top, *inside = filter(None, path)
                    if top == "transformer" and inside:
                        assert ORDER.index(inside[0]) <= ORDER.index(own), f"{file} imports {inside[0]}"


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in (ROOT / "transformer").rglob("__init__.py")}
    assert set(listed) == found | {"transformer.configs", "transformer.launch"}


def test_every_config_and_key_is_documented_with_bases_value():
    base = transformer.load_config("base").to_dict()
    values = {"seed": base.pop("seed")} | {f"{g}.{key}": value for g in base for key, value in base[g].items()}
    documented = {
        name.strip("`"): value for name, value in rows("config.md").items() if re.fullmatch(r"`(seed|\w+\.\w+)`", name)
    }
    assert documented == {key: str(value) for key, value in values.items()}
    assert all(f"`{name}`" in "".join(rows("config.md")) for name in shipped_configs())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_documented(command):
    table, flags = rows("interface.md"), Flags()
    importlib.import_module(f"transformer.cli.{command}").define_flags(flags)
    text = " ".join(table.get(part, part) for part in table[f"`{command}`"].split(", "))
    assert set(re.findall(r"--(\w+)", text)) == set(flags.values)


def test_every_public_name_is_documented_with_its_parameters():
    documented = " ".join(name for name in rows("interface.md") if name.strip("`") not in COMMANDS)
    members = [member for owner in (Translator, Comparison, AttentionMaps) for member in vars(owner).items()]
    methods = [(name, method) for name, method in members if callable(method) and name[0] != "_"]
    for name, thing in [*((name, getattr(transformer, name)) for name in transformer.__all__), *methods]:
        signatures = re.findall(rf"`{name}(\(.*?\))?`", documented)
        assert signatures, name
        if inspect.isfunction(thing):
            parameters = [parameter for parameter in inspect.signature(thing).parameters if parameter != "self"]
            assert parameters in [re.findall(r"(?<![=\w])[a-z_]+", re.sub(r'".*?"', "", one)) for one in signatures]


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)


def test_the_docs_own_attention_equals_the_papers_until_it_learns_a_bias(tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1]
    (tmp_path / "relative.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    (paper, weights), (own, own_weights) = random_model(), random_model(attention="relative:RelativeBias")
    batch = one_a_row(random_pairs(paper, [(6, 6)]), 6)
    expected, unbiased = (
        log_probabilities(paper, weights, batch),
        {name: 0 * array for name, array in own_weights.items()},
    )
    np.testing.assert_allclose(log_probabilities(own, unbiased | weights, batch), expected, atol=1e-5)
    assert not np.allclose(log_probabilities(own, own_weights | weights, batch), expected, atol=1e-3)


@pytest.mark.slow
def test_table_3_in_the_docs_is_that_of_the_config():
    page = (ROOT / "docs/paper.md").read_text()
    for trial in expand(transformer.load_config("table3")):
        count, published = plan(resolve(trial.config))["parameters"], trial.change.published
        row = rf"`{trial.name}` \| {count:,} \|.*\| {published['perplexity']:.2f} \| {published['bleu']} \|"
        assert re.search(row, page), trial.name


def test_the_docs_sweep_has_its_trials(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/experiments.md").read_text(), re.DOTALL)[1]
    (tmp_path / "sizes.py").write_text(code)
    folders = [trial.folder for trial in expand(transformer.load_config(tmp_path / "sizes.py"))]
    assert (len(folders), folders[1], folders[7]) == (12, "rms", "rms,seed=1")
