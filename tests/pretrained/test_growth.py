"""Vocabularies that grow, for every kind of tokenizer."""

import collections
import itertools
import json
import random
import unicodedata

import numpy as np
import pytest
import sentencepiece

import transformer
from tests.support.configs import tiny
from tests.support.published import PAIRS, SIZE, write_model
from transformer.data.grow_tokenizer import grow_tokenizer
from transformer.data.splits import Splits
from transformer.data.train_tokenizer import train_tokenizer
from transformer.pretrained import generation
from transformer.pretrained.hub import Repository
from transformer.pretrained.special_tokens import read_tokenizer
from transformer.runs.new_rows import is_grown_from, with_new_rows
from transformer.tokenizers.growth import learn_merges
from transformer.tokenizers.huggingface import HuggingFaceTokenizer, import_transformers, open_tokenizer
from transformer.tokenizers.sentencepiece import SentencePieceTokenizer

FAMILIES = ["t5", "bart", "mbart", "mbart50", "marian", "m2m100", "nllb", "gpt2", "byt5"]
OURS = ["bpe", "char", "byte", "unigram"]
ALPHABETS = ["abcdeDH", "ẹọṣàáèéẸ\u0300\u0301ae", "ạảấầđươ", "привет", "नमस्ते", "漢字かな", "{}<>\\^~/", "☃🙂"]
LITERALS = ["</s>", "<unk>", "<pad>", "<s>", "<|endoftext|>", "deu_Latn", "__de__", "de_DE"]


def random_texts(seed, count=60):
    rng = random.Random(seed)

    def word():
        letters = rng.choices(rng.choice(ALPHABETS), k=rng.randint(1, 5))
        return rng.choice(LITERALS) if rng.random() < 0.05 else "x" + "".join(letters)

    return [unicodedata.normalize("NFC", " ".join(word() for _ in range(rng.randint(1, 6)))) for _ in range(count)]


def splits_of(folder, targets, **data):
    (file := folder / "pairs.jsonl").write_text(
        "".join(json.dumps({"source": "The dog.", "target": target}) + "\n" for target in targets)
    )
    return Splits(tiny(data__train=str(file), **{f"data__{key}": value for key, value in data.items()}).data)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    made = {}

    def of(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "unigram":
            options = {"model_prefix": str(folder / "own"), "vocab_size": 60, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=itertools.chain(*PAIRS), **options)
            return SentencePieceTokenizer((folder / "own.model").read_bytes())
        if kind in OURS:
            german = [target for _, target in PAIRS]
            return train_tokenizer(splits_of(folder, german, vocabulary_type=kind, vocab_size=350))
        model = write_model(folder / "theirs", "t5" if kind == "byt5" else kind)
        if kind == "byt5":
            (model / "tokenizer.json").unlink()
            import_transformers().ByT5Tokenizer().save_pretrained(model)
        stated = json.loads((model / "config.json").read_text())
        theirs = import_transformers().CONFIG_MAPPING[stated["model_type"]](**stated).to_dict()
        return read_tokenizer(Repository(str(model)), theirs, generation.with_defaults(stated))[0]

    return lambda kind: made.get(kind) or made.setdefault(kind, of(kind))


@pytest.mark.parametrize("kind", FAMILIES + OURS)
def test_every_training_target_survives_and_old_text_keeps_its_tokens(parent, kind, tmp_path):
    old, targets = parent(kind), random_texts(seed=len(kind))
    splits = splits_of(tmp_path, targets)
    new = grow_tokenizer(old, splits).directed(splits.config)
    assert [new.decode(ids) for ids in new.framed(targets, "target")] == targets
    german = [target for _, target in PAIRS[:30]]
    assert new.encode(german) == old.encode(german)
    assert (new.size == old.size) == (kind in ("bart", "gpt2", "byt5", "bpe", "char", "byte"))


@pytest.mark.parametrize("kind", [one for one in FAMILIES + OURS if one != "byt5"])
def test_new_subwords_shorten_the_text_and_lose_none(parent, kind, tmp_path):
    old, targets = parent(kind), ["Ààrẹ ló lè yóhùn padà, lórí ètò kónílégbélé.", "Mínísítà fún ètò ìlera."] * 5
    plain = grow_tokenizer(old, splits_of(tmp_path, targets))
    splits = splits_of(tmp_path, targets, add_pieces=20)
    new = grow_tokenizer(old, splits).directed(splits.config)
    assert is_grown_from(new, old)
    assert new.size - max(plain.size, old.size) == 20
    assert [new.decode(ids) for ids in new.framed(targets, "target")] == targets
    assert len(new.encode(targets[0])) <= len(plain.encode(targets[0])) - 10
    if kind in FAMILIES:
        for name, content in new.exported_files().items():
            (tmp_path / name.removeprefix("tokenizer/")).write_bytes(content)
        theirs = open_tokenizer(str(tmp_path))
        assert theirs(text_target=targets[0], add_special_tokens=False)["input_ids"] == new.encode(targets[0])
        if "source" in new.codes:
            assert theirs("The dog.")["input_ids"] == new.framed(["The dog."], "source")[0]


def test_a_space_before_punctuation_is_kept_once_the_targets_have_one(parent, tmp_path):
    files, name = dict(parent("t5").files), "tokenizer/tokenizer_config.json"
    files[name] = json.dumps(json.loads(files[name]) | {"clean_up_tokenization_spaces": True}).encode()
    old = HuggingFaceTokenizer(files)
    assert old.decode(old.encode("Der Hund .")) == "Der Hund."
    assert grow_tokenizer(old, splits_of(tmp_path, ["Der Hund."])) is old
    new = grow_tokenizer(old, splits_of(tmp_path, ["Der Hund ."]))
    assert new.decode(new.encode("Der Hund .")) == "Der Hund ."
    assert is_grown_from(new, old)


def test_more_subwords_than_the_text_has_are_refused(parent, tmp_path):
    with pytest.raises(transformer.UserError, match=r"data.add_pieces is 500, but data.train has only \d+ new"):
        grow_tokenizer(parent("t5"), splits_of(tmp_path, ["abc abc"] * 2, add_pieces=500))


@pytest.mark.parametrize(
    ("kind", "token"),
    [("nllb", "ext_Latn"), ("m2m100", "__ext__"), ("marian", ">>ext<<"), ("mbart", "ext_XX"), ("mbart50", "ext_XX")],
)
def test_a_language_that_the_model_lacks_gets_a_token(parent, kind, token, tmp_path):
    old, splits = parent(kind), splits_of(tmp_path, ["Der Hund."], target_language="ext")
    new = grow_tokenizer(old, splits).directed(splits.config)
    (source,), (target,) = new.framed(["The dog."], "source"), new.framed(["Der Hund."], "target")
    assert token in new.pieces([*source, new.start, *target])
    assert new.decode(target) == "Der Hund."

    table = np.random.default_rng(0).normal(size=(SIZE, 4)).astype(np.float32)
    grown = with_new_rows({"embedding.table": table}, old, new, seed=1)["embedding.table"]
    for code, row in old.languages.items():
        np.testing.assert_array_equal(grown[new.languages[code]], table[row])
    assert abs(grown[new.ids([token])] - table[list(old.languages.values())].mean(0)).max() < 1


def test_a_new_row_lies_near_its_base_letter(parent, tmp_path):
    old = parent("t5")
    new = grow_tokenizer(old, splits_of(tmp_path, ["ẹ ę ọ"]))
    table = np.random.default_rng(0).normal(size=(SIZE, 64)).astype(np.float32)
    grown = with_new_rows({"embedding.table": table}, old, new, seed=1)["embedding.table"]
    np.testing.assert_array_equal(grown[:SIZE], table)
    rows = grown[new.ids("ẹęọ")]
    assert old.pieces((rows @ table.T).argmax(axis=1)) == ["e", "e", "o"]
    assert not np.allclose(rows[0], rows[1])


def test_merges_equal_those_of_counting_afresh_each_time():
    rng = random.Random(0)
    words = {tuple(rng.choices("abcd", k=rng.randint(1, 7))): rng.randint(1, 5) for _ in range(80)}
    spelt, expected = {" ".join(word): times for word, times in words.items()}, []
    while len(expected) < 25:
        counts = collections.Counter()
        for word, times in spelt.items():
            for pair in itertools.pairwise(word.split()):
                counts[pair] += times
        fresh = [pair for pair in counts if "".join(pair) not in map("".join, expected)]
        expected.append(best := min(fresh, key=lambda pair: (-counts[pair], pair)))
        marked = {"".join(f"({piece})" for piece in word.split()): times for word, times in spelt.items()}
        spelt = {
            word.replace("({})({})".format(*best), "({}{})".format(*best)).replace(")(", " ")[1:-1]: times
            for word, times in marked.items()
        }
    assert learn_merges(words, 25, known=()) == expected
