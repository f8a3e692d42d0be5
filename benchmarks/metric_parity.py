"""The largest gap between our learned metrics and their own packages', on 100 sentences and their scale of 0 to 1.

python benchmarks/metric_parity.py THEIR_PYTHON MQM.jsonl.gz [ENCODER ...]

COMET cannot be installed beside this project, so THEIR_PYTHON is that of another environment:
python3.11 -m venv theirs && theirs/bin/pip install unbabel-comet bert-score 'setuptools<81'
"""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import transformer

MODELS = ("google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base")

records = list(map(json.loads, gzip.decompress(Path(sys.argv[2]).read_bytes()).splitlines()))
texts = [[one[key] for one in records[:: len(records) // 100][:100]] for key in ("hypothesis", "reference", "source")]
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "texts.json").write_text(json.dumps(texts))
    subprocess.run(
        [sys.argv[1], Path(__file__).with_name("their_metrics.py"), folder, *(sys.argv[3:] or MODELS)], check=True
    )
    for name, theirs in json.loads(Path(folder, "scores.json").read_text()).items():
        gap = abs(np.array(transformer.load_metric(name)(*texts)) / 100 - theirs).max()
        print(
            f"{name.replace(folder + '/', '')}: {gap:.1e}, where scores run from {min(theirs):.3f} to {max(theirs):.3f}"
        )
