import io
import random

import pytest
import sentencepiece
from etils import epath

from transformer import UserError
from transformer.corpora.languages import Languages
from transformer.corpora.toy import read_toy
from transformer.tokenizers.sentencepiece import SentencePieceTokenizer

TEXT = [sentence for pair in read_toy("test", Languages("en", "de")) for sentence in pair]


@pytest.fixture(scope="module")
def vocabulary():
    return SentencePieceTokenizer.learn([*TEXT, "a\tb </s> <unk>"], 400)


def test_any_text_comes_back_unchanged(vocabulary):
    rng = random.Random(0)
    alphabet = [
        *"ab ▁\0\t\n\r\u00a0\u200b\ufeff\ufffd\u2585½²ﬁ…中😀⁇",
        "Hund",
        "</s>",
        "<unk>",
        "<pad>",
        "<0x41>",
        "  ",
    ]
    texts = ["½ m² ﬁn …", "", " ", *("".join(rng.choices(alphabet, k=rng.randrange(9))) for _ in range(2000))]
    encoded = vocabulary.encode(texts)
    assert [vocabulary.decode(ids) for ids in encoded] == texts
    assert not {piece for ids in encoded for piece in ids} & {vocabulary.eos, *vocabulary.never_written}


@pytest.mark.parametrize(
    ("size", "pattern"), [(37_000, r"too large.*Set it to (\d+) or less"), (50, r"Set it to (\d+) or more")]
)
def test_a_size_that_cannot_be_learnt_is_refused_with_one_that_can(size, pattern):
    with pytest.raises(UserError, match=pattern) as refused:
        SentencePieceTokenizer.learn(TEXT, size)
    offered = int(str(refused.value).split("Set it to ")[1].split()[0])
    assert SentencePieceTokenizer.learn(TEXT, offered).size == offered


def test_a_users_own_model_keeps_its_special_pieces(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT), model_writer=model, vocab_size=90, minloglevel=2
    )
    (file := epath.Path(tmp_path / "own.model")).write_bytes(model.getvalue())
    assert (SentencePieceTokenizer.load(file).eos, SentencePieceTokenizer.load(file).never_written) == (2, (0, 1))
    file.write_text("not a model")
    with pytest.raises(UserError, match="not a SentencePiece model"):
        SentencePieceTokenizer.load(file)


def test_the_toy_splits_share_no_sentence():
    sources = [source for split in ("train", "valid", "test") for source, _ in read_toy(split, Languages("en", "de"))]
    assert len(set(sources)) == len(sources)
