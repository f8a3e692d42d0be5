"""Silences each attention head in turn, and prints the BLEU that is left (after Michel et al. 2019).

python examples/ablate_heads.py WORKDIR SOURCES REFERENCES
"""

import sys
from pathlib import Path

from flax import nnx

import transformer


def main(workdir: str, sources: str, references: str) -> None:
    transformer.tune_process()
    run = transformer.load(workdir)
    lines = (Path(file).read_text("utf-8-sig").removesuffix("\n").split("\n") for file in (sources, references))
    pairs = list(zip(*lines, strict=True))
    whole = run.evaluate(pairs, metrics="bleu")["bleu"]
    print(f"{'nothing':<44}{whole:6.2f}")

    for path, attention in list(nnx.iter_modules(run.module)):
        if isinstance(attention, transformer.MultiHeadAttention):
            kernel, depth = attention.output.kernel, attention.config.d_v
            original = kernel[...]
            for head in range(attention.config.num_heads):
                kernel[...] = original.at[head * depth : (head + 1) * depth].set(0)  # The head's rows of W^O.
                bleu = run.evaluate(pairs, metrics="bleu")["bleu"]
                print(
                    f"{'.'.join(map(str, path)) + f' head {head + 1}':<44}{bleu:6.2f} {bleu - whole:+6.2f}", flush=True
                )
            kernel[...] = original


if __name__ == "__main__":
    main(*sys.argv[1:])
