"""The tasks of running text, and their batches."""

import collections
import itertools

import jax
import numpy as np
import pytest

import transformer
from tests.support.configs import tiny
from tests.support.texts import prose, text_config
from transformer.data.text_loader import TextLoader, shuffled
from transformer.training.inputs import prepared

EOS = 1
STACKS = {"encoder-decoder": (1, 1), "decoder-only": (0, 1), "encoder-only": (1, 0)}
CELLS = [("causal_lm", "decoder-only"), ("masked_lm", "encoder-only")]
CELLS += itertools.product(("prefix_lm", "span_corruption"), ("encoder-decoder", "decoder-only"))


def settings(task, architecture):
    return dict(zip(("model__num_encoder_layers", "model__num_decoder_layers"), STACKS[architecture], strict=True)) | {
        "data__task": task
    }


class Counting:
    """A corpus in which each token is its place, from `first`. Every so many is the end token."""

    def __init__(self, size, document, first=1000):
        self.size, self.tokens = (
            size,
            np.where(np.arange(size) % document == document - 1, EOS, first + np.arange(size)),
        )

    def read(self, starts, length):
        return self.tokens[(starts[:, None] + np.arange(length)) % self.size]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    config = text_config(tmp_path_factory.mktemp("text"), [prose(999, 0)], **settings("masked_lm", "encoder-only"))
    return prepared(config).tokenizer


def examples_in(batch):
    for row, segments in enumerate(batch.target.segments):
        for number in range(1, segments.max() + 1):
            labels, is_target = (x[row][segments == number] for x in (batch.labels, batch.target.is_target))
            source = (
                labels[~is_target]
                if batch.source is None
                else batch.source.tokens[row][batch.source.segments[row] == number]
            )
            yield source.tolist(), labels[is_target].tolist()


def original(task, source, target, sentinels):
    if task != "span_corruption":
        return target if task == "masked_lm" else source + target
    assert source[-1] == target[-1] == EOS
    starts = [place for place, token in enumerate(target) if token in sentinels]
    assert (
        [target[start] for start in starts] == [one for one in source if one in sentinels] == sentinels[: len(starts)]
    )
    assert not any(a in sentinels and b in sentinels for side in (source, target) for a, b in itertools.pairwise(side))
    spans = {target[start]: target[start + 1 : end] for start, end in zip(starts, [*starts[1:], -1], strict=True)}
    return [token for one in source[:-1] for token in spans.get(one, [one])]


@pytest.mark.parametrize("document", [5, 300])
@pytest.mark.parametrize(("task", "architecture"), CELLS)
def test_an_example_is_a_stretch_of_one_document_and_rows_are_full(tokenizer, task, architecture, document):
    config = tiny(**settings(task, architecture), data__max_length=128, train__batch_tokens=128 * 40)
    batch = TextLoader([(Counting(30_000, document), 1.0)], tokenizer, config).batch(3, np.arange(40))
    for source, target in examples_in(batch):
        text = original(task, source, target, tokenizer.sentinels)
        text = text[:-1] if text[-1] == EOS else text
        assert text == list(range(text[0], text[0] + len(text))) if text else True
        assert source or architecture == "decoder-only"
    if document == 300:
        assert np.mean((batch.source or batch.target).segments > 0) > 0.94
        assert np.mean(batch.target.segments > 0) > 0.85


def test_an_epoch_predicts_every_token_once_from_the_one_before_it(tokenizer):
    config = tiny(**settings("causal_lm", "decoder-only"), train__batch_tokens=32 * 50)
    loader = TextLoader([(corpus := Counting(32 * 50, 70), 1.0)], tokenizer, config)
    first, second = (loader.batch(step, np.arange(50)) for step in (1, 2))
    for batch in (first, second):
        assert sorted(batch.labels.ravel()) == sorted(corpus.tokens)
        is_within = (batch.labels != EOS) & (batch.labels != 1000)
        before = np.where((batch.labels - 1000) % 70, batch.labels - 1, EOS)
        np.testing.assert_array_equal(batch.target.tokens[is_within], before[is_within])
        np.testing.assert_array_equal(batch.target.positions[:, 1:] == 0, batch.labels[:, :-1] == EOS)
    assert set(first.labels[:, 0]) != set(second.labels[:, 0])


def test_the_noise_has_t5s_and_berts_rates_and_is_new_in_each_epoch(tokenizer):
    def batch(task, architecture, step=1):
        config = tiny(**settings(task, architecture), data__max_length=512, train__batch_tokens=512 * 64)
        return TextLoader([(Counting(512 * 64, 10**6), 1.0)], tokenizer, config).batch(step, np.arange(64))

    for source, target in examples_in(batch("span_corruption", "encoder-decoder")):
        assert (len(source), len(target)) == (512, 114)  # As in T5, from 568 tokens.
    masked, later = (batch("masked_lm", "encoder-only", step) for step in (1, 2))
    is_chosen, shown = masked.weights > 0, masked.source.tokens
    np.testing.assert_array_equal(shown[~is_chosen], masked.labels[~is_chosen])
    fates = is_chosen.mean(), np.mean(shown[is_chosen] == tokenizer.mask), np.mean((shown == masked.labels)[is_chosen])
    assert fates == pytest.approx((0.15, 0.8, 0.1), abs=0.015)
    again = np.isin(later.labels[later.weights > 0], masked.labels[is_chosen]).mean()
    assert again == pytest.approx(0.15, abs=0.02)


@pytest.mark.parametrize(("task", "architecture"), CELLS)
def test_a_row_is_the_same_whichever_others_a_process_reads(tokenizer, task, architecture):
    config = tiny(**settings(task, architecture), data__row_length=64, train__batch_tokens=64 * 6)
    loaders = [TextLoader([(Counting(999, 50), 1.0), (Counting(99, 9), 2.5)], tokenizer, config) for _ in range(2)]
    whole, some = loaders[0].batch(10**9, np.arange(7)), loaders[1].batch(10**9, np.array([1, 4, 6]))
    np.testing.assert_equal(jax.tree.map(lambda x: x[[1, 4, 6]], whole), some)
    assert not loaders[1].batch(1, np.array([6])).weights.any()


def test_corpora_mix_by_weight_and_a_fraction_still_shows_all_of_one(tokenizer):
    config = tiny(**settings("causal_lm", "decoder-only"), train__batch_tokens=32 * 40)
    corpora = [(Counting(320, 10**6), 3.0), (Counting(1280, 10**6, first=5000), 0.25)]
    loader = TextLoader(corpora, tokenizer, config)
    seen = collections.Counter(token for step in range(1, 5) for token in loader.batch(step, np.arange(40)).labels.flat)
    assert seen == dict.fromkeys(range(1000, 1320), 12) | dict.fromkeys(range(5000, 6280), 1)


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000])
def test_the_shuffle_is_a_permutation_that_favours_no_place(size):
    orders = [shuffled(np.arange(size), size, np.full(size, key * 2**40, np.uint64)) for key in range(200)]
    assert all(sorted(order) == list(range(size)) for order in orders)
    assert np.mean([order[0] for order in orders]) == pytest.approx((size - 1) / 2, abs=size / 10)


@pytest.mark.parametrize(("task", "architecture"), sorted(set(itertools.product(dict(CELLS), STACKS)) - set(CELLS)))
def test_an_empty_cell_is_refused_with_those_that_would_work(task, architecture):
    with pytest.raises(
        transformer.UserError, match=f"{task} is not for an? {architecture} model. Set .*, or set data.task"
    ):
        tiny(**settings(task, architecture))
