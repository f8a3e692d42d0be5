"""`reproduce --notebook`: a Colab notebook with the runs' configs, code, hashes and figures, but not their text."""

import json
import pprint
from collections.abc import Mapping
from typing import Any

from transformer import storage
from transformer.corpora.names import paths_named
from transformer.experiments.reproducing import Original, find_originals
from transformer.runs import code
from transformer.runs.metrics import read_metrics
from transformer.runs.sweep_folder import SweepFolder
from transformer.runs.workdir import Workdir
from transformer.storage import Location

_INTRODUCTION = """# Reproduce a result

This trains the runs again and checks each of their figures. Set `REPOSITORY`, and choose "Run all".

The cell of `FILES` holds each run's config and figures, and any code of its author's, **which this notebook runs**.
It holds no corpus. If a run reads files, upload them, and say in `MOVED` where they are."""
_INSTALL = """import os
import runpy
import subprocess
import sys
import tempfile
from importlib import metadata

REPOSITORY = ""  # @param {type: "string"}
REPOSITORY = os.environ.get("TRANSFORMER_REPOSITORY", REPOSITORY)  # The git address of the `transformer` project.
if REPOSITORY and "transformer" not in sys.modules:
    with tempfile.TemporaryDirectory() as clone:
        subprocess.run(["git", "clone", "--", REPOSITORY, clone], check=True)
        if COMMIT and subprocess.run(["git", "-C", clone, "checkout", "--quiet", COMMIT, "--"]).returncode:
            print("The repository lacks the commit that was used, so its newest is installed.")
        runpy.run_path(f"{clone}/notebooks/install.py", run_name="__main__")
elif not any(metadata.distributions(name="transformer")):
    raise RuntimeError("Set REPOSITORY in this cell, and run it again.")"""
_REPRODUCE = """from pathlib import Path

import transformer

transformer.tune_process()
for name, text in FILES.items():
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
for folder, options in IMPORTS.items():
    if not Path(folder).exists():
        transformer.import_model(workdir=folder, **options)

report = transformer.reproduce("original", "reproduced", trust_code=True, moved=MOVED)
for figure in report["figures"]:
    print("{run}  {figure}: {original} and {reproduced}, {verdict}".format(**figure))
assert report["agrees"], "Some figures differ."
print("All the figures agree.")"""


def notebook_for(original: Location, moved: Mapping[str, str]) -> str:
    originals, files, imports = find_originals(original, moved), dict[str, str](), dict[str, Any]()
    places = {str(one.run): f"original/{one.name}".rstrip("/") for one in originals}
    for parent in (run for one in originals for run in one.parents.values() if str(run) not in places):
        if options := _import_options(parent):
            imports[places.setdefault(str(parent), f"imported/{len(imports)}")] = options
    for one in originals:
        files |= {f"{places[str(one.run)]}/{name}": text for name, text in _record_of(one, places).items()}
    if (index := SweepFolder(original).index_file).exists():
        files["original/sweep.json"] = index.read_text()

    named = (getattr(one.config.data, key) for one in originals for key in ("train", "valid", "test"))
    local = [path for name in named for path in paths_named(name, ".")]
    local += [name for one in originals for name, run in one.parents.items() if str(run) not in places]
    commit = (originals[-1].run.read_provenance()[-1].get("commit") or "").removesuffix("-dirty")
    cells = [
        f"COMMIT = {commit if commit.isalnum() else ''!r}\n{_INSTALL}",
        "# The files that the runs name, and where each is now.\n"
        f"MOVED = {pprint.pformat({name: name for name in local})}",
        f"IMPORTS = {pprint.pformat(imports)}\nFILES = {pprint.pformat(files, width=120, sort_dicts=False)}",
        _REPRODUCE,
    ]
    of_code: dict[str, Any] = {"cell_type": "code", "execution_count": None, "outputs": []}
    every: list[Any] = [
        {"cell_type": "markdown", "source": _INTRODUCTION},
        *(of_code | {"source": cell} for cell in cells),
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    whole = {"nbformat": 4, "nbformat_minor": 4, "metadata": kernel}
    return json.dumps(whole | {"cells": [cell | {"metadata": {}} for cell in every]}, indent=1) + "\n"


def _record_of(one: Original, places: Mapping[str, str]) -> dict[str, str]:
    """The files of a workdir that `reproduce` reads."""
    run, config = one.run, storage.read_json(one.run.config_file)
    for key in ("init_from", "teacher"):
        for name, parent in one.parents.items():
            config["train"][key] = config["train"].get(key, "").replace(name, places.get(str(parent), name))
    start = {key: run.read_provenance()[-1][key] for key in ("data", "devices", "versions")}
    results = {key: value for key, value in storage.read_json(run.results_file).items() if key != "examples"}
    contents = {run.config_file: config, run.provenance_file: [start], run.results_file: results}
    if logged := read_metrics(run):
        contents[run.metrics_file] = logged[-1]
    sources = {f"code/0/{name}": text.decode() for name, text in code.kept_code(run).items()}
    return {file.name: json.dumps(content) for file, content in contents.items()} | sources


def _import_options(parent: Workdir) -> dict[str, Any]:
    """Of a model that came from the Hub."""
    origin, data = [{}, *parent.read_provenance()][-1].get("imported", {}), parent.read_config().data
    if not origin.get("revision") or origin.get("adapter"):
        return {}
    languages = {"source_language": data.source_language or None, "target_language": data.target_language}
    return {"model": origin["model"], "revision": origin["revision"], **languages}
