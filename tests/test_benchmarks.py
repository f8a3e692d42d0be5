"""The benchmarks still run, on tiny models. No test looks at how fast."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import transformer
from tests.support.configs import TINY
from transformer.data.languages import Languages
from transformer.data.toy import read_toy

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


def test_the_records_students_learn_from_both_seeds_and_from_text_made_of_the_pairs(tmp_path):
    pairs = list(read_toy("test", Languages("en", "de")))[:20]
    (tmp_path / "pairs.tsv").write_text("".join(f"{en}\t{de}\n" for en, de in pairs))
    own = {"data.download": "", "data.root": tmp_path, "data.train": "pairs.tsv#en-de", "data.vocab_size": 330}
    settings = [f"{key}={value}" for key, value in (TINY | own | {"train.microbatches": 1}).items()]
    subprocess.run([sys.executable, BENCHMARKS / "taught_record.py", tmp_path, *settings], check=True)

    made = [json.loads(line) for line in (tmp_path / "synthetic.jsonl").read_text().splitlines()]
    assert [pair["en"] for pair in made[:20]] == [en for en, _ in pairs]
    assert [pair["de"] for pair in made[20:]] == [de for _, de in pairs] * 3
    student = transformer.load(tmp_path / "student-1").config
    assert student.train.init_from == str(tmp_path / "record-1")
    assert student.train.teacher == f"{tmp_path}/record-0,{tmp_path}/record-1"
    assert student.data.train.endswith("synthetic.jsonl")
