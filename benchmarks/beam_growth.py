"""How the time of warm decoding grows with the beam.

python benchmarks/beam_growth.py WORKDIR TEXT [EVERY]
"""

import statistics
import sys
import time

import transformer
from transformer.corpora.text import read_lines
from transformer.storage import locate

BEAMS, ROUNDS = (4, 16, 100), 3


def main(workdir: str, text: str, every: str = "1") -> None:
    transformer.tune_process()
    model, sentences = transformer.load(workdir), list(read_lines(locate(text)))[:: int(every)]

    def seconds(beams: int, stopping: str) -> float:
        start = time.perf_counter()
        model.translate(sentences, beam_size=beams, stopping=stopping)
        return time.perf_counter() - start

    for stopping in ("exact", "first"):
        _, *rounds = ([seconds(beams, stopping) for beams in BEAMS] for _ in range(1 + ROUNDS))
        for index, beams in enumerate(BEAMS):
            taken = statistics.median(times[index] for times in rounds)
            growth = statistics.median(times[index] / times[0] for times in rounds)
            print(f"{stopping}, beam {beams}: {taken:.1f} s, or {growth:.1f} times beam {BEAMS[0]}'s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
