"""The benchmarks still run, on tiny models. No test looks at how fast."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.configs import TINY

pytestmark = pytest.mark.slow
BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def benchmark(name, *arguments):
    done = subprocess.run([sys.executable, BENCHMARKS / name, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])["contenders"], done.stderr


def test_training_is_raced_against_pytorch():
    pytest.importorskip("torch")
    toy = {"data.download": "", "data.train": "toy:test", "data.vocab_size": 400}
    settings = [f"{key}={value}" for key, value in (TINY | toy).items()]
    contenders, _ = benchmark("train_speed.py", "small", "eager", *settings)
    assert list(contenders) == ["ours", "PyTorch, eager"]


def test_decoding_is_raced_against_ctranslate2_with_the_same_text(trained, tmp_path):
    (tmp_path / "text").write_text("The dog sleeps.\n")
    _, log = benchmark("decode_speed.py", trained, tmp_path / "text", "--rounds=1", "--singly")
    assert "CTranslate2, 1 × batch 1 has our text on 100.0% of them." in log


def test_one_command_prints_a_races_row_and_keeps_its_rounds(trained, tmp_path):
    pytest.importorskip("torch")
    shutil.copytree(trained, tmp_path / "multi30k")
    (tmp_path / "val.en").write_text("The dog sleeps.\nA cat runs.\n")
    flags = "--news=", "--shakespeare=", f"--multi30k={tmp_path}", "--only=beam", "--rounds=2"
    table = subprocess.check_output([sys.executable, BENCHMARKS / "speed.py", tmp_path, *flags], text=True)
    (race,) = json.loads((tmp_path / "report.json").read_text())["races"]["beam"]
    first, second = (ours / theirs for ours, theirs in zip(race["ours"], race["theirs"], strict=True))
    assert "on 2 lines" in table
    assert f"**{(first + second) / 2:.2f}** times the speed" in table
