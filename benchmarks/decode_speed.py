"""Warm decoding beside CTranslate2, and Transformers if it has the model's shape, from text to text.

python benchmarks/decode_speed.py WORKDIR TEXT [--every=N] [--rounds=N] [--singly] [--peers=REGEX]

Ours has the run's own settings. The peers get its weights, precision, beam and α, and use the `first` stopping rule.
"""

import argparse
import functools
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from measuring import Turns, alternate, matrix_products, measure, report

from transformer.corpora.text import read_lines
from transformer.runs.workdir import Workdir
from transformer.storage import locate

MOST_TOKENS = 300


class Task(NamedTuple):
    workdir: str
    sentences: list[str]
    beams: int
    alpha: float
    dtype: str
    device: str
    scratch: str

    def done(self, name: str, texts: list[str]) -> float:
        """Keeps the texts. The work is the same for all: the sentences."""
        Path(self.scratch, name).write_text("\n".join(texts))
        return len(texts)


def ours(task: Task, name: str, per_call: int) -> Iterator[float]:
    import transformer

    transformer.tune_process()
    model = transformer.load(task.workdir)
    translate = functools.partial(model.translate, dtype=task.dtype)
    calls = [task.sentences[first : first + per_call] for first in range(0, len(task.sentences), per_call)]
    while True:
        yield task.done(name, [text for sentences in calls for text in translate(sentences)])


def ctranslate2(task: Task, name: str, workers: int, batch: int) -> Iterator[float]:
    import ctranslate2

    tokenizer = Workdir(task.workdir).read_tokenizer()
    threads = {"inter_threads": workers, "intra_threads": os.cpu_count() // workers}
    model = ctranslate2.Translator(f"{task.scratch}/ctranslate2", task.device, compute_type=task.dtype, **threads)
    options = {"beam_size": task.beams, "length_penalty": task.alpha, "max_decoding_length": MOST_TOKENS}
    ends_itself = "vocabulary.model" in tokenizer.files
    while True:
        sources = [
            tokenizer.pieces(ids[: -1 if ends_itself else None]) for ids in tokenizer.framed(task.sentences, "source")
        ]
        results = model.translate_batch(sources, max_batch_size=batch, **options)
        yield task.done(name, [tokenizer.decode(tokenizer.ids(result.hypotheses[0])) for result in results])


def transformers(task: Task, name: str, batch: int) -> Iterator[float]:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    folder, prefix = f"{task.scratch}/huggingface", Workdir(task.workdir).read_config().data.source_prefix
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=getattr(torch, task.dtype)).to(task.device)
    options = {
        "num_beams": task.beams,
        "length_penalty": task.alpha,
        "early_stopping": True,
        "max_length": MOST_TOKENS + 1,
    }
    while True:
        order = sorted(range(len(task.sentences)), key=lambda index: len(tokenizer.tokenize(task.sentences[index])))
        texts = {}
        for indices in (order[first : first + batch] for first in range(0, len(order), batch)):
            inputs = tokenizer([prefix + task.sentences[index] for index in indices], padding=True, return_tensors="pt")
            outputs = model.generate(**inputs.to(task.device), **options)
            texts |= zip(indices, tokenizer.batch_decode(outputs, skip_special_tokens=True), strict=True)
        yield task.done(name, [texts[index] for index in sorted(texts)])


def race(
    workdir: str, sentences: list[str], rounds: int, singly: bool = False, peers: str = "", with_limit: bool = False
) -> tuple[dict[str, Turns], dict[str, list[str]]]:
    """Each contender's sentences a second, and its texts."""
    from ctranslate2 import get_cuda_device_count

    decode = Workdir(workdir).read_config().decode
    device, dtype = ("cuda", "bfloat16") if get_cuda_device_count() else ("cpu", "float32")
    with tempfile.TemporaryDirectory() as scratch:
        task = Task(workdir, sentences, decode.beam_size, decode.alpha, dtype, device, scratch)
        export = ["-m", "transformer", "export", f"--workdir={workdir}"]
        measure(*export, f"--output={scratch}/ctranslate2")
        per_call, batches = (1, [1]) if singly else (len(sentences), [32, 64])
        entries = {"ours": (ours, per_call)}
        workers = os.cpu_count() if device == "cpu" and not singly else 1  # Quicker than one with all the threads.
        entries |= {f"CTranslate2, {workers} × batch {size}": (ctranslate2, workers, size) for size in batches}
        to_transformers = [sys.executable, *export, f"--output={scratch}/huggingface", "--format=huggingface"]
        if re.search(peers, "Transformers") and not subprocess.run(to_transformers, capture_output=True).returncode:
            entries[f"Transformers, batch {batches[0]}"] = (transformers, batches[0])
        entries = {name: entry for name, entry in entries.items() if name == "ours" or re.search(peers, name)}
        contenders = {name: functools.partial(entry[0], task, name, *entry[1:]) for name, entry in entries.items()}
        results = alternate(
            contenders | ({"limit": functools.partial(matrix_products, dtype)} if with_limit else {}), rounds
        )
        texts = {name: Path(scratch, name).read_text().split("\n") for name in entries}

    print(f"{len(sentences):,} sentences in {dtype}.", file=sys.stderr)
    for name in list(texts)[1:]:
        same = sum(one == other for one, other in zip(texts["ours"], texts[name], strict=True)) / len(sentences)
        print(f"{name} has our text on {same:.1%} of them.", file=sys.stderr)
    return results, texts


def main(workdir: str, text: str, every: int, rounds: int, singly: bool, peers: str) -> None:
    run, sentences = Workdir(workdir), list(read_lines(locate(text)))[::every]
    results, texts = race(workdir, sentences, rounds, singly, peers, with_limit=True)
    for name in texts if singly else ():
        print(f"{name} takes {1 / statistics.median(results[name].rates):.3f} s a sentence.", file=sys.stderr)
    # Every contender is credited with the tokens of our output, and the decoder's weights once for each beam.
    model, tokenizer = run.read_config().model, run.read_tokenizer()
    tokens = sum(map(len, tokenizer.framed(texts["ours"], "target"))) / len(sentences)
    in_tokens = {name: results[name]._replace(rates=[tokens * r for r in results[name].rates]) for name in texts}
    weights = model.d_model * (model.num_decoder_layers * (6 * model.d_model + 2 * model.d_ff) + tokenizer.size)
    report(results | in_tokens, 2 * run.read_config().decode.beam_size * weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("workdir")
    parser.add_argument("text")
    parser.add_argument("--every", type=int, default=1, help="Takes every N-th line.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--singly", action="store_true", help="One sentence at a time, for the latency.")
    parser.add_argument("--peers", default="", help="Only those in whose name this expression is found.")
    main(**vars(parser.parse_args()))
