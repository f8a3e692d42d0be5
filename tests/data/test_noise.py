import random
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece

from tests.support.preparing import PAIRS, held_out, text_of
from transformer import UserError
from transformer.data.loader import Loader
from transformer.tokenizers.bpe_dropout import BpeDropout

VALID = [(f"{source} Yes.", target) for source, target in PAIRS[:20]]
FILES = {"a.tsv": PAIRS, "v.tsv": VALID}


def test_case_noise_changes_its_share_of_the_sources_and_the_vocabulary_learns_them(prepared):
    data = prepared(FILES, valid="v.tsv", case_noise=0.4)
    texts = [text_of(data, variant) for variant in range(4)]
    for pairs in texts:
        assert [(source.lower(), target) for source, target in pairs] == [(s.lower(), t) for s, t in PAIRS]
        assert np.mean([pair != clean for pair, clean in zip(pairs, PAIRS, strict=True)]) == pytest.approx(0.4, abs=0.1)
    assert len(set(map(tuple, texts))) == 4
    assert held_out(data) == {"valid": VALID}
    assert len(data.tokenizer.encode("THE")) == 1 < len(prepared().tokenizer.encode("THE"))


def test_copy_noise_puts_the_same_string_into_both_sides(prepared):
    added = set()
    for pair, clean in zip(text_of(prepared(FILES, copy_noise=1, max_length=128)), PAIRS, strict=True):
        (source,), (target,) = (set(text.split()) - set(was.split()) for text, was in zip(pair, clean, strict=True))
        assert source == target
        added.add(source)
    assert all(any(mark in text for text in added) for mark in ("%s", "{", "https://", "@", "7"))
    assert any(ord(text[0]) > 0x1F000 for text in added)


@pytest.mark.parametrize("rate", [1e-9, 0.1, 0.5])
def test_bpe_dropout_keeps_the_text_and_splits_about_as_much_as_sentencepieces(prepared, rate):
    tokenizer, texts = prepared(FILES).tokenizer, [target for _, target in PAIRS] * 3
    ours = BpeDropout(tokenizer, rate, "seed")(tokenizer.framed(texts, "target"))
    assert list(map(tokenizer.decode, ours)) == texts
    library = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.files["vocabulary.model"])
    theirs = library.encode(texts, enable_sampling=True, alpha=rate, nbest_size=-1, add_eos=True)
    assert sum(map(len, ours)) == pytest.approx(sum(map(len, theirs)), rel=0.05 if rate > 1e-3 else 0)


@pytest.mark.slow
def test_noise_depends_on_the_seed_and_not_on_the_process(prepared, tmp_path):
    noise = {"bpe_dropout": 0.1, "case_noise": 0.2, "copy_noise": 0.2}
    ours = prepared(FILES, **noise)
    keys = noise | {"root": tmp_path, "cache": tmp_path / "other", "train": "a.tsv", "valid": "", "test": ""}
    flags = [f"--config.data.{key}={value}" for key, value in (keys | {"vocab_size": 420, "max_length": 64}).items()]
    subprocess.run([sys.executable, "-m", "transformer", "prepare", "--config=quickstart", *flags], check=True)
    for variant in range(4):
        (theirs,) = (tmp_path / "other").glob(f"tokens-*/{variant}.tokens")
        assert theirs.read_bytes() == ours.variants[variant].examples.tokens.tobytes()
    assert prepared(seed=1, **noise).hashes != ours.hashes


def test_epochs_take_the_variants_in_turn_and_any_step_is_found_at_once(prepared):
    data = prepared(FILES, copy_noise=0.5, noise_variants=3, max_length=128)

    def targets(loader, step, rows):
        _, target, labels, *_ = loader.batch(step, np.arange(rows))
        return [
            data.tokenizer.decode(labels[row][segments == number])
            for row, segments in enumerate(target.segments)
            for number in range(1, segments.max() + 1)
        ]

    by_row, by_seven = (Loader(data.variants, rows, (128, 128), seed=0) for rows in (1, 7))
    rows = [targets(by_row, step, 1) for step in range(1, 5 * by_row.rows_per_epoch)]
    seen = [text for row in rows for text in row]
    for epoch in range(4):
        assert sorted(seen[300 * epoch : 300 * (epoch + 1)]) == sorted(t for _, t in text_of(data, epoch % 3))
    for step in random.Random(0).sample(range(1, len(rows) // 7), len(rows) // 7 - 1):
        assert targets(by_seven, step, 7) == [text for row in rows[7 * step - 7 : 7 * step] for text in row]


def test_a_researchers_transform(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = """
def swap(source, target, rng):
    return None if "dog" in source else (target, source) if rng.random() < 0.5 else (source, target)
def one(source, target, rng):
    return source
def broken(source, target, rng):
    return source.nothing
"""
    (tmp_path / "changes.py").write_text(code)
    data = prepared(FILES, transform="changes:swap", valid="v.tsv")
    kept = [pair for pair in PAIRS if "dog" not in pair[0]]
    assert list(map(sorted, text_of(data))) == list(map(sorted, kept))
    assert kept != text_of(data) != text_of(data, 1)
    assert (data.dropped, held_out(data)) == ({"by data.transform": 300 - len(kept)}, {"valid": VALID})
    (tmp_path / "changes.py").write_text(code + "# Edited.")
    assert prepared(transform="changes:swap", valid="v.tsv").folder != data.folder
    for name, message in [("one", "returns a value of type str"), ("broken", r"changes.py, line 7")]:
        with pytest.raises(UserError, match=message):
            prepared(transform=f"changes:{name}")
