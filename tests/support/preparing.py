import numpy as np

from transformer.corpora.languages import Languages
from transformer.corpora.toy import read_toy

PAIRS = read_toy("test", Languages("en", "de"))


def text_of(data, variant=0):
    pairs = data.variants[variant].examples
    sentences = np.split(pairs.tokens, np.cumsum(pairs.lengths)[:-1])
    assert all(sentence[-1] == data.tokenizer.eos for sentence in sentences)
    texts = [data.tokenizer.decode(sentence.tolist()) for sentence in sentences]
    return list(zip(texts[0::2], texts[1::2], strict=True))


def held_out(data):
    return {split: [example for one in sets for example in one.records] for split, sets in data.held_out.items()}
