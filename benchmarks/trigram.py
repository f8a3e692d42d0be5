"""A language model's validation perplexity beside that of an interpolated Kneser-Ney trigram model on the same tokens.

python benchmarks/trigram.py WORKDIR
"""

import collections
import math
import sys

import transformer
from transformer.data.document_splits import DocumentSplits

Gram = tuple[int, ...]


class KneserNey:
    def __init__(self, trigrams: list[Gram], vocab_size: int) -> None:
        self.vocab_size = vocab_size
        # Below the top order, an n-gram counts once for each different token that comes before it.
        self.counts = {3: collections.Counter(trigrams)}
        for order in (2, 1):
            self.counts[order] = collections.Counter(gram[1:] for gram in self.counts[order + 1])
        self.totals, self.followers = collections.Counter[Gram](), collections.Counter[Gram]()
        for counts in self.counts.values():
            for gram, count in counts.items():
                self.totals[gram[:-1]] += count
                self.followers[gram[:-1]] += 1

    def probability(self, gram: Gram, discount: float) -> float:
        lower = self.probability(gram[1:], discount) if len(gram) > 1 else 1 / self.vocab_size
        if not (total := self.totals[gram[:-1]]):
            return lower
        return (max(self.counts[len(gram)][gram] - discount, 0) + discount * self.followers[gram[:-1]] * lower) / total


def trigrams_of(sentences: list[str]) -> list[Gram]:
    padded = ([-1, -1, *ids, model.tokenizer.eos] for ids in model.tokenizer.encode(sentences))
    return [tuple(ids[start : start + 3]) for ids in padded for start in range(len(ids) - 2)]


model = transformer.load(sys.argv[1])
splits = DocumentSplits(model.config.data)
training = [one.text for group in splits.groups for one in splits.training_passages(group, collections.Counter())]
baseline, valid = KneserNey(trigrams_of(training), model.tokenizer.size), splits.held_out["valid"][0].records
grams = trigrams_of([text for _, text in valid])
# The baseline gets the discount that suits the validation set best.
perplexity, discount = min(
    (math.exp(-sum(math.log(baseline.probability(gram, d / 20)) for gram in grams) / len(grams)), d / 20)
    for d in range(10, 20)
)
print(f"Kneser-Ney trigrams (discount {discount}): {perplexity:.2f}")
print(f"Transformer: {model.evaluate(valid)['perplexity']:.2f}")
