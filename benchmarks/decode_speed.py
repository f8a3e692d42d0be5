"""Warm decoding beside CTranslate2, on the same weights, precision, threads and beam, from text to text.

python benchmarks/decode_speed.py WORKDIR TEXT [ALPHA]
"""

import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import alternate, matrix_products, measure, report

from transformer.runs.workdir import Workdir

ROUNDS, BEAMS = 7, 4


def ours(workdir: str, sentences: list[str], alpha: float, dtype: str) -> Iterator[float]:
    import transformer

    model = transformer.load(workdir)
    while True:
        found = model.nbest(sentences, 1, beam_size=BEAMS, alpha=alpha, dtype=dtype)
        yield sum(len(best.pieces) for (best,) in found)


def ctranslate2(
    folder: str, sentences: list[str], alpha: float, dtype: str, device: str, workers: int, batch: int
) -> Iterator[float]:
    import ctranslate2
    import sentencepiece

    pieces = sentencepiece.SentencePieceProcessor(f"{folder}/vocabulary.model")
    threads = {"inter_threads": workers, "intra_threads": os.cpu_count() // workers}
    model = ctranslate2.Translator(folder, device, compute_type=dtype, **threads)
    while True:
        sources = pieces.encode(sentences, out_type=str)
        results = model.translate_batch(sources, beam_size=BEAMS, length_penalty=alpha, max_batch_size=batch)
        assert all(pieces.decode(result.hypotheses[0]) for result in results)
        yield sum(len(result.hypotheses[0]) + 1 for result in results)


def main(workdir: str, text: str, alpha: str | None = None) -> None:
    from ctranslate2 import get_cuda_device_count

    run, sentences = Workdir(workdir), Path(text).read_text().splitlines()[:1000]
    config, vocab_size = run.read_config(), run.read_vocabulary().size
    device, dtype = ("cuda", "bfloat16") if get_cuda_device_count() else ("cpu", "float32")
    task = (sentences, float(alpha or config.decode.alpha), dtype)
    with tempfile.TemporaryDirectory() as folder:
        measure("-m", "transformer", "export", f"--workdir={workdir}", f"--output={folder}")
        peers = {
            f"CTranslate2, {workers} × batch {batch}": functools.partial(
                ctranslate2, folder, *task, device, workers, batch
            )
            for workers in ({1, os.cpu_count()} if device == "cpu" else {1})
            for batch in (32, 64)
        }
        limit = functools.partial(matrix_products, dtype)
        results = alternate({"ours": functools.partial(ours, workdir, *task), **peers, "limit": limit}, ROUNDS)
    print(f"{len(sentences):,} sentences in {dtype}.")
    # The weights that the decoder multiplies for each token of the output, once for each beam.
    model = config.model
    weights = model.d_model * (model.num_decoder_layers * (6 * model.d_model + 2 * model.d_ff) + vocab_size)
    report(results, 2 * BEAMS * weights)


if __name__ == "__main__":
    main(*sys.argv[1:])
