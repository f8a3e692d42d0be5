"""How well metrics rank translations as people do: Kendall's τ with their MQM scores, over all the sentences.

python benchmarks/mqm.py MQM.jsonl.gz METRIC ...

Each record has a source, a hypothesis, a reference and its mqm score.
"""

import gzip
import json
import sys
from pathlib import Path

from scipy import stats

import transformer

records = list(map(json.loads, gzip.decompress(Path(sys.argv[1]).read_bytes()).splitlines()))
*texts, judged = ([one[key] for one in records] for key in ("hypothesis", "reference", "source", "mqm"))
for name in sys.argv[2:]:
    print(f"{name}: {stats.kendalltau(transformer.load_metric(name)(*texts), judged).statistic:.3f}", flush=True)
