"""The notebooks, run from the top in a kernel built like Colab's. They install from a folder of wheels."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import transformer
from tests.support.installing import ROOT, repository
from tests.support.published import write_model

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

# What Colab's own start-up may have imported before the first cell.
IMPORTED = "import google.auth, google.protobuf, matplotlib.pyplot, numpy, pandas, PIL.Image, psutil, requests, tqdm"
RUN_ALL = """
import sys, nbclient, nbformat
book = nbformat.read(sys.argv[1], 4)
book.cells.insert(0, nbformat.v4.new_code_cell(sys.argv[2]))
nbclient.execute(book, timeout=1200)
nbformat.write(book, "executed.ipynb")
"""


def code_cells(path):
    return [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]


def versions(lines):
    return dict(re.findall(r"^(\S+)==(\S+)", lines, re.MULTILINE))


@pytest.fixture
def colab(tmp_path):
    """Runs a command with a new copy of Colab's Python and libraries first on the PATH."""
    folder = Path(os.environ.get("TRANSFORMER_TEST_COLAB", tmp_path))
    if not (folder / ".wheels").exists():
        pytest.skip("needs Python 3.13 and wheels for it: `make test-all COLAB_PYTHON=python3.13` fetches them")
    (tmp_path / "content").mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": f"{tmp_path}/colab/bin:/usr/bin:/bin",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(folder / "wheels"),
        "UV_CONFIG_FILE": str(tmp_path / "uv.toml"),
        "TRANSFORMER_REPOSITORY": str(repository(tmp_path / "repository")),
    }
    (tmp_path / "uv.toml").write_text(f"offline = true\nno-index = true\nfind-links = ['{folder}/wheels']\n")

    def run(*command, **settings):
        options = {"cwd": tmp_path / "content", "env": environment | settings, "capture_output": True, "text": True}
        result = subprocess.run(command, **options)
        assert result.returncode == 0, result.stderr[-5000:]
        return result.stdout

    uv, python = [sys.executable, "-m", "uv"], tmp_path / "colab/bin/python"
    run(*uv, "venv", "--python", folder / "bin/python", tmp_path / "colab")
    run(*uv, "pip", "install", "--python", python, "--requirements", ROOT / "tests/support/colab.txt")
    return run


@pytest.mark.slow
@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_run_all_works_on_colab_with_the_tested_versions(notebook, colab, real_data, tmp_path):
    before = versions(colab("pip", "freeze").lower())
    settings = {"TRANSFORMER_SMALL": "1", "TRANSFORMER_DATA": str(real_data / "multi30k")}
    settings["TRANSFORMER_MODEL"] = str(write_model(tmp_path / "t5", "t5"))
    settings["TRANSFORMER_LANGUAGE_MODEL"] = str(write_model(tmp_path / "llama", "llama"))
    settings["TRANSFORMER_WMT"] = str(real_data / "wmt")
    settings["TRANSFORMER_TEXT"] = str(real_data / "shakespeare/input.txt")
    colab("python", "-c", RUN_ALL, notebook, IMPORTED, **settings)
    assert '"image/png"' in (tmp_path / "content/executed.ipynb").read_text()

    after = versions(colab("pip", "freeze").lower())
    changed = {f"{re.sub('[_.]', '-', name)}=={version}" for name, version in after.items() - before.items()}
    tested = {line.split()[0] for line in (ROOT / "constraints.txt").read_text().splitlines()}
    assert changed - tested == {f"uv=={after['uv']}"}
    assert (after["numpy"], after["matplotlib"]) == (before["numpy"], before["matplotlib"])
    assert after["jax"] != before["jax"]


@pytest.mark.parametrize(
    ("plugins", "extra"), [([], "cuda"), (["jax-cuda12-plugin"], "cuda"), (["jax-cuda13-plugin"], "cuda13")]
)
def test_a_gpu_keeps_the_cuda_that_it_had(plugins, extra, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert runpy.run_path(str(ROOT / "notebooks/install.py"))["accelerator_extras"](plugins) == [extra]


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_uses_only_the_public_interface(notebook):
    code = "\n".join("".join(cell["source"]) for cell in code_cells(notebook))
    assert set(re.findall(r"\btransformer(?:\.| import )(\w+)", code)) <= set(transformer.__all__)


def test_the_notebooks_share_one_setup_hold_no_outputs_and_quote_the_documented_score():
    books = [code_cells(path) for path in NOTEBOOKS]
    assert len({str([cell["source"] for cell in cells[:2]]) for cells in books}) == 1
    assert not any(cell["outputs"] for cells in books for cell in cells)
    (score,) = re.findall(r"DOCUMENTED = ([\d.]+)", NOTEBOOKS[1].read_text())
    assert all(f"**{score}" in (ROOT / page).read_text() for page in ("README.md", "docs/results.md"))
