"""The benchmarks still run, on tiny models. No test looks at how fast."""

import json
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
