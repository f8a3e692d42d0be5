"""How models bear text that is not clean: white space, paragraphs, capitals, and strings to copy.

python benchmarks/real_text.py CORPUS WORKDIR [WORKDIR ...]

The strings are drawn here, by other rules than `data.copy_noise` has, and each goes between two random words of a line.
Training may have seen a short one, such as %s or a single emoji, since there are so few of them.
"""

import logging
import math
import random
import sys

from sacrebleu import corpus_bleu

import transformer
from transformer.corpora.corpus import open_corpus
from transformer.corpora.languages import Languages

WORDS = [
    "name",
    "user",
    "count",
    "file",
    "total",
    "city",
    "value",
    "order",
    "item",
    "title",
    "path",
    "date",
    "index",
    "label",
    "price",
    "email",
    "account",
]
HOSTS = ["example.org", "example.com", "github.com", "python.org", "gmail.com", "bahn.de", "mozilla.org", "posteo.net"]
KINDS = {
    "numbers": lambda rng: rng.choice([str(rng.randrange(1000, 100_000)), f"{rng.uniform(1, 1000):.2f}"]),
    "`%s`": lambda rng: rng.choice(["%s", "%d", "%1$s", "%2$d"]),
    "`{name}`": lambda rng: "{" + rng.choice(WORDS) + "}",
    "web addresses": lambda rng: f"https://{rng.choice(HOSTS)}/{rng.choice(WORDS)}",
    "email addresses": lambda rng: f"{rng.choice(WORDS)}@{rng.choice(HOSTS)}",
    "emoji": lambda rng: chr(rng.randrange(0x1F300, 0x1F650)),
}


def measure(workdir: str, corpus: str) -> dict[str, str]:
    model, rng = transformer.load(workdir), random.Random(0)
    data = model.config.data
    pairs = list(open_corpus(corpus, Languages(data.source_language, data.target_language)))
    sources, references = map(list, zip(*pairs, strict=True))

    def bleu(lines: list[str], right: list[str] = references, lowercase: bool = False) -> str:
        return f"{corpus_bleu(lines, [right], lowercase=lowercase).score:.2f}"

    def in_threes(lines: list[str]) -> list[str]:
        return [" ".join(lines[start : start + 3]) for start in range(0, len(lines), 3)]

    nats = -sum(scored.log_probability for scored in model.score(pairs))
    clean, paragraphs = model.translate(sources), in_threes(sources)
    spaced = ["  " + "".join(word + rng.choice(["\u00a0", "\t", "  "]) for word in line.split()) for line in sources]
    rows = {
        "Perplexity of a character": f"{math.exp(nats / sum(len(line) + 1 for line in references)):.4f}",
        "Clean, BLEU": bleu(clean),
        "Tabs, no-break spaces and an indent": bleu(model.translate(spaced)),
        "Three sentences a line": bleu(model.translate(paragraphs), in_threes(references)),
        "With `--nosplit_sentences`": bleu(model.translate(paragraphs, split_sentences=False), in_threes(references)),
        "The sentences apart, then joined": bleu(in_threes(clean), in_threes(references)),
        "Clean, ignoring case": bleu(clean, lowercase=True),
        "Capitals, ignoring case": bleu(model.translate([line.upper() for line in sources]), lowercase=True),
    }

    kinds = [list(KINDS)[number % len(KINDS)] for number in range(len(sources))]
    strings, lines = [KINDS[kind](rng) for kind in kinds], []
    for line, string in zip(sources, strings, strict=True):
        words = line.split()
        words.insert(rng.randrange(len(words)), string)
        lines.append(" ".join(words))
    is_copied = [string in line for string, line in zip(strings, model.translate(lines), strict=True)]
    for kind in KINDS:
        of_kind = [copied for copied, its in zip(is_copied, kinds, strict=True) if its == kind]
        rows[f"Copied: {kind}"] = f"{sum(of_kind) / len(of_kind):.0%}"
    return rows | {"Copied: all": f"{sum(is_copied) / len(is_copied):.1%}"}


if __name__ == "__main__":
    transformer.tune_process()
    logging.getLogger("transformer").setLevel(logging.ERROR)
    columns = [measure(workdir, sys.argv[1]) for workdir in sys.argv[2:]]
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")
