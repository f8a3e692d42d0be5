"""Several directions, synthetic text, named sets, and sides of different lengths."""

import collections

import numpy as np
import pytest

from tests.support.models import examples_of
from tests.support.preparing import PAIRS, held_out, text_of
from transformer import UserError
from transformer.data.loader import Loader

FRENCH = [(source, "le " + source.replace("e", "é").replace("o", "ø")) for source, _ in PAIRS]
FILES = {"a.tsv": [("en", "de"), *PAIRS], "b.tsv": [("fr", "en"), *((t, s) for s, t in FRENCH[:12])]}
BOTH = {"train": "a.tsv,b.tsv", "directions": "en-de,en-fr,de-en"}


def first_pieces(data):
    pairs = data.variants[0].examples
    return data.tokenizer.pieces(pairs.tokens[pairs.lengths.sum(1).cumsum() - pairs.lengths.sum(1)].tolist())


def test_each_corpus_is_read_in_the_directions_that_it_has_and_tagged(prepared):
    data = prepared(FILES, **BOTH)
    assert text_of(data) == PAIRS + [pair[::-1] for pair in PAIRS] + FRENCH[:12]
    assert first_pieces(data) == ["<2de>"] * 300 + ["<2en>"] * 300 + ["<2fr>"] * 12
    (tag,) = data.tokenizer.ids(["<2fr>"])
    assert tag in data.tokenizer.never_written and tag not in data.tokenizer.encode("<2fr> <2fr>")


@pytest.mark.parametrize("temperature", [1, 2, 100])
def test_the_temperature_sets_each_directions_share_of_the_batches(prepared, temperature):
    data = prepared(FILES, temperature=temperature, **BOTH)
    loader = Loader(data.variants, 1, (64, 64), seed=0)
    sources = (loader.batch(step, np.arange(1)).source for step in range(1, loader.rows_per_epoch + 1))
    seen = collections.Counter(token for s in sources for token in s.tokens[(s.positions == 0) & (s.segments > 0)])
    german, french = (seen[token] for token in data.tokenizer.ids(["<2de>", "<2fr>"]))
    assert french / german == pytest.approx((12 / 300) ** (1 / temperature), rel=0.01)


def test_the_temperature_gives_a_small_language_more_of_the_vocabulary(prepared):
    plain, balanced = (prepared(FILES, temperature=t, **BOTH).tokenizer.encode(FRENCH[0][1]) for t in (1, 100))
    assert len(balanced) < len(plain)


def test_a_holdout_is_in_no_direction_of_training(prepared):
    data = prepared(FILES, valid="holdout:3", **BOTH)
    assert [(str(one.languages), len(one.records)) for one in data.held_out["valid"]] == [
        ("en-de", 3),
        ("en-fr", 3),
        ("de-en", 3),
    ]
    assert not {text for pair in held_out(data)["valid"] for text in pair} & {t for pair in text_of(data) for t in pair}


def test_a_corpus_that_names_no_languages_must_be_told_them(prepared, tmp_path):
    with pytest.raises(UserError, match=r"as in c.tsv#en-de"):
        prepared({"c.tsv": PAIRS}, train="c.tsv", directions="en-de,de-en")
    for name, side in (("x.en", 0), ("y.de", 1)):
        (tmp_path / name).write_text("".join(pair[side] + "\n" for pair in PAIRS))
    own_names = prepared({"n.tsv": [("old", "new"), *PAIRS]}, train="n.tsv", directions="old-new,new-old")
    assert text_of(own_names)[300] == PAIRS[0][::-1]
    for name in ("c.tsv#en-de", "x.en+y.de"):
        assert text_of(prepared(train=name, directions="en-de,de-en")) == PAIRS + [pair[::-1] for pair in PAIRS]


def test_each_pair_may_have_its_own_first_decoder_input():
    pairs = examples_of([[5], [6], [7]], [[8, 1], [9, 1], [4, 1]], np.array([20, 21, 22]))
    target = pairs.batch(np.array([2, 0, 1]), np.array([0, 0, 1]), 2, (4, 4)).target
    assert target.tokens[target.segments > 0].tolist() == [22, 4, 20, 8, 21, 9]


def test_synthetic_text_is_tagged_and_never_held_out(prepared):
    made = [(f"made {source}", target) for source, target in PAIRS]
    data = prepared({"a.tsv": PAIRS[:40], "m.tsv": made}, synthetic="m.tsv@0.5", valid="holdout:30")
    valid = held_out(data)["valid"]
    assert set(valid) < set(PAIRS[:40])
    assert text_of(data)[10:] == [pair for pair in made if pair[1] not in dict(valid).values()]
    assert [piece == "<synthetic>" for piece in first_pieces(data)] == [False] * 10 + [True] * 270
    assert data.variants[0].corpora == [(10, 1), (270, 0.5)]


def test_a_vocabulary_with_no_reserved_tag_spells_it(prepared, tmp_path):
    (tmp_path / "own.model").write_bytes(prepared({"a.tsv": PAIRS}).tokenizer.files["vocabulary.model"])
    data = prepared({"m.tsv": [("A dog.", "Ein Hund.")]}, synthetic="m.tsv", vocabulary="own.model")
    assert text_of(data)[-1] == ("(synthetic) A dog.", "Ein Hund.")


def test_named_sets(prepared):
    files = {"a.tsv": PAIRS, "b.tsv": PAIRS[:2], "c.tsv": PAIRS[2:5], "x=b.tsv": PAIRS[:7]}
    data = prepared(files, valid="news=b.tsv,c.tsv, talks=c.tsv,own=holdout:4", test="x=b.tsv")
    sizes = [[(one.name, len(one.records)) for one in sets] for sets in data.held_out.values()]
    assert sizes == [[("news", 5), ("talks", 3), ("own", 4)], [("", 7)]]
    assert data.hashes["valid"] == prepared(valid="b.tsv,c.tsv").hashes["valid"]


def test_long_pairs_are_cut_and_counted_and_targets_get_short_rows(prepared, capsys):
    whole = prepared({"a.tsv": PAIRS})
    lengths = whole.variants[0].examples.lengths.astype(int)
    data = prepared(max_length=16, target_max_length=8, truncate=True)
    pairs, excess = data.variants[0].examples, np.maximum(lengths - [16, 8], 0)
    assert pairs.lengths.tolist() == (lengths - excess).tolist() and not data.dropped
    assert [data.cut["sources"], data.cut["target_pieces"]] == [(excess[:, 0] > 0).sum(), excess[:, 1].sum()]
    assert f"loses {excess[:, 1].sum() / lengths[:, 1].sum():.1%}" in capsys.readouterr().err
    ends = pairs.tokens[pairs.lengths.cumsum() - 1].reshape(-1, 2) == data.tokenizer.eos
    assert ends[:, 0].all() and (ends[:, 1] == (excess[:, 1] == 0)).all()

    loader = Loader(data.variants, 1, (48, 24), seed=0)
    batches = [loader.batch(step, np.arange(1)) for step in range(1, loader.rows_per_epoch + 1)]
    assert (batches[0].source.tokens.shape, batches[0].labels.shape) == ((1, 48), (1, 24))
    assert sum(batch.weights.sum() for batch in batches) == pairs.lengths[:, 1].sum()
    assert prepared(target_max_length=20).dropped == {"longer than data.target_max_length": (lengths[:, 1] > 20).sum()}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"directions": "en-de,en-es"}, "no pairs in en-es"),
        ({"train": "a.tsv,b.tsv", "directions": "en-de,de-en"}, "b.tsv has no pairs in any"),
        ({"directions": "en-de,en-de"}, "Name each once"),
        ({"directions": "en-pt-BR"}, "en-pt_BR"),
        ({"temperature": 5}, "data.directions, which is empty"),
        ({"valid": "a.tsv,news=a.tsv"}, "needs a name of its own"),
        ({"valid": "a=holdout:1,b=holdout:2"}, "two holdouts"),
        ({"target_max_length": 65}, "past data.max_length"),
    ],
)
def test_refusals(prepared, data, message):
    with pytest.raises(UserError, match=message):
        prepared(FILES, **data)
