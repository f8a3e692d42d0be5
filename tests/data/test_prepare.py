import pytest

from tests.support.preparing import PAIRS, held_out, text_of
from transformer import UserError
from transformer.data import prepare as preparing


def test_each_dropped_pair_is_counted_by_reason_and_test_sets_are_untouched(prepared):
    bad = [("blank", " "), ("dog " * 70, "Hund " * 70), ("a", PAIRS[0][1]), PAIRS[5], PAIRS[5]]
    valid, test = [(PAIRS[0][0], "other")], [PAIRS[1], PAIRS[1], ("dog " * 70, "a\u0308"), ("blank side", "")]
    files = {"a.tsv": PAIRS + bad, "v.tsv": valid, "t.tsv": test}
    data = prepared(files, valid="v.tsv", test="t.tsv", max_length_ratio=3, drop_duplicates=True, drop_overlap=True)
    assert text_of(data) == PAIRS[2:]
    assert held_out(data) == {"valid": valid, "test": test}
    assert data.dropped == {
        "blank": 1,
        "duplicate": 2,
        "source is in data.valid": 1,
        "source is in data.test": 2,
        "over data.max_length_ratio": 1,
    }
    assert prepared().dropped == {"blank": 1, "longer than data.max_length": 1}


def test_a_holdout_takes_whole_sources_and_follows_the_data_seed(prepared):
    both = prepared(
        {"a.tsv": PAIRS + [(source, "anders") for source, _ in PAIRS]}, valid="holdout:20", test="holdout:30"
    )
    train, valid, test = ({source for source, *_ in pairs} for pairs in (text_of(both), *held_out(both).values()))
    assert (len(train), len(valid), len(test), len(train | valid | test)) == (250, 20, 30, 300)
    assert prepared(valid="holdout:20").held_out["valid"] == both.held_out["valid"]
    assert prepared(valid="holdout:20", seed=1).held_out["valid"] != both.held_out["valid"]


def test_several_corpora_with_weights(prepared):
    data = prepared({"a.tsv": PAIRS[:200], "b.tsv": PAIRS[200:]}, train="a.tsv, b.tsv@2.5")
    assert (data.variants[0].corpora, text_of(data)) == ([(200, 1), (100, 2.5)], PAIRS)
    assert prepared(train=["a.tsv", "b.tsv@2.5"]).hashes == data.hashes != prepared(train="a.tsv,b.tsv").hashes


def test_the_cache_follows_the_content_and_not_the_name(prepared, monkeypatch):
    first = prepared({"a.tsv": PAIRS})
    assert text_of(prepared({"a.tsv": PAIRS[::-1]})) == PAIRS[::-1]
    assert prepared({"a.tsv": PAIRS}, max_length=20).folder != first.folder
    monkeypatch.delattr(preparing, "tokenise")
    assert prepared({"b, c.tsv": PAIRS}, train="b, c.tsv").folder == first.folder


def test_an_interrupted_or_damaged_cache_is_built_again(prepared, monkeypatch):
    def interrupted(config, splits, tokenizer, teachers, variant, folder):
        (folder / "0.tokens").write_bytes(b"xx")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(preparing, "tokenise", interrupted)
        prepared({"a.tsv": PAIRS})
    folder = prepared().folder
    (folder / "0.lengths").write_bytes(b"")
    assert text_of(prepared()) == PAIRS
    (folder / "sizes.json").unlink()  # As a kill leaves it.
    assert text_of(prepared()) == PAIRS


def test_the_vocabulary_is_learnt_from_a_sample_of_the_whole_corpus(prepared):
    data = prepared({"a.tsv": PAIRS + [("quux quux", "zyzzy zyzzy")] * 300}, vocabulary_sample=200, vocab_size=380)
    assert [len(ids) for ids in data.tokenizer.encode(["zyzzy", "the"])] == [1, 1]


def test_a_named_vocabulary_is_used(prepared, tmp_path):
    (tmp_path / "own.model").write_bytes(prepared({"a.tsv": PAIRS}, vocab_size=333).tokenizer.files["vocabulary.model"])
    assert prepared(vocabulary="own.model").tokenizer.size == 333


@pytest.mark.parametrize(
    ("pairs", "data", "message"),
    [
        ([], {}, "is empty"),
        (PAIRS, {"max_length": 3}, "300 longer than data.max_length"),
        (PAIRS, {"valid": "holdout:301"}, "only 300 different source sentences"),
        (PAIRS, {"valid": "holdout:ten"}, "as in holdout:1000"),
        (PAIRS, {"test": "missing"}, "Found no corpus 'missing'"),
        (PAIRS, {"train": "a.tsv@0"}, "must be above 0"),
        (PAIRS, {"train": ""}, "No corpus is named"),
        (PAIRS, {"vocabulary": "missing.model"}, "Cannot read the vocabulary"),
    ],
)
def test_refusals(prepared, pairs, data, message):
    with pytest.raises(UserError, match=message):
        prepared({"a.tsv": pairs}, **data)
