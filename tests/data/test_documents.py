"""Running text, from files to shards."""

import gzip
import json
import random
import tarfile
import textwrap
import zipfile

import numpy as np
import pandas as pd
import pytest
from xopen import xopen

import transformer
from tests.support.commands import call
from tests.support.configs import tiny
from tests.support.texts import prose, text_config
from transformer.corpora.documents import Format, open_documents
from transformer.corpora.passages import of_texts, passages, whole_documents
from transformer.data import document_splits, shards
from transformer.data.shards import Share
from transformer.training.inputs import prepared

DOCUMENTS = ["KEEPER:\nThe lamp is lit,\n\n  and the tide turns.\n", "Zwei Sätze. <b>Noch</b> einer\n", prose(3000, 0)]


def read(name, **form):
    return [text for one in open_documents(str(name), Format(**form)) for text in whole_documents(one.passages())]


def stored(data):
    """The text of each document in the shards."""
    texts = []
    for tokens, _ in data.corpora:
        ids = tokens.read(np.zeros(1, int), tokens.size)[0]
        assert ids[-1] == data.tokenizer.eos
        texts += map(data.tokenizer.decode, np.split(ids, np.flatnonzero(ids[:-1] == data.tokenizer.eos) + 1))
    return texts


def save(kind, folder):
    (folder := folder / kind).mkdir()
    records = [{"url": "https://example.org", "text": text, "meta": {"n": 1}} for text in DOCUMENTS]
    if kind == "separated":
        (folder / "all.txt").write_text("<|endoftext|>\n".join(["", *DOCUMENTS]))
    elif kind == "windows":
        (folder / "ALL.TXT").write_text("</s>\n\n</s>\n".join(DOCUMENTS), "utf-8-sig", newline="\r\n")
    elif kind == "folder":
        (folder / "b").mkdir()
        (folder / "README.md").write_text("Not text to train on.")
        (folder / "a_text.txt").write_text(DOCUMENTS[0], "utf-16")
        (folder / "b/1.txt.gz").write_bytes(gzip.compress(DOCUMENTS[1].encode()))
        with zipfile.ZipFile(folder / "c.zip", "w") as archive:
            archive.writestr("inside/c.txt", DOCUMENTS[2])
    elif kind == "jsonl":
        (folder / "pages.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    elif kind in ("pages.jsonl.zst", "wiki_00"):
        with xopen(folder / kind, "w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    else:
        pd.DataFrame(records).to_parquet(folder / "train-0.parquet")
    return f"hf:{folder}:train" if kind == "hf" else f"{folder}/train-*" if kind == "parquet" else folder


@pytest.mark.parametrize(
    "kind", ["separated", "windows", "folder", "jsonl", "pages.jsonl.zst", "wiki_00", "parquet", "hf"]
)
def test_every_format_gives_the_same_documents_and_corpus_shows_them(kind, tmp_path):
    assert read(name := save(kind, tmp_path)) == DOCUMENTS
    assert [json.loads(line)["text"] for line in call("corpus", f"--data={name}").out.splitlines()] == DOCUMENTS


def test_a_plain_file_may_hold_paragraphs_or_lines(tmp_path):
    (file := tmp_path / "a.txt").write_text("one\ntwo\n \n\nthree\n<|endoftext|>\nfour")
    assert read(file, documents="paragraph") == ["one\ntwo", "three", "four"]
    assert read(file, documents="line") == ["one", "two", "three", "four"]


def test_a_book_may_be_one_record_or_one_line_and_its_column_is_named(tmp_path):
    book = "word " * 300_000
    (tmp_path / "books.jsonl").write_text(2 * (json.dumps({"title": "A", "body": book}) + "\n"))
    (tmp_path / "book.txt").write_text(book)
    assert read(tmp_path / "books.jsonl", text="body") == [book, book]
    assert read(tmp_path / "book.txt", documents="line") == [book]
    with pytest.raises(transformer.UserError, match=r"title.*data\.text"):
        read(tmp_path / "books.jsonl")


def test_a_folder_of_languages_gives_the_one_that_is_asked_for(tmp_path):
    for name in ("a.en", "a.de", "b.en"):
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["a.en", "b.en"]
    assert read(tmp_path / "a", target_language="de") == ["a.de"]


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_passages_are_encoded_as_their_whole_document_is(kind, tmp_path):
    rng = random.Random(0)
    texts = [prose(5000, 1), "".join(rng.choices("aaab0.字é\u0301", k=20_000)), "\n".join("ab" * 5000)]
    tokenizer = prepared(text_config(tmp_path, texts, data__vocabulary_type=kind)).tokenizer
    for text in texts:
        parts = list(passages(of_texts([text])))
        ids = [token for one in shards.encoded(parts, tokenizer) for token in one]
        assert len(parts) > 2
        assert tokenizer.decode(ids) == transformer.corpora.corpus.nfc(text)
        assert ids == tokenizer.encode(text) or " " not in text


def test_all_the_text_is_stored_but_what_is_held_out(tmp_path):
    texts = [prose(30 * n, n) for n in range(1, 41)]
    (tmp_path / "test.txt").write_text(texts[4].replace(" ", "  "))
    data = prepared(text_config(tmp_path, texts, data__valid="holdout:3", data__test=tmp_path / "test.txt"))
    valid = [text for _, text in data.held_out["valid"][0].records]
    assert stored(data) == [text for text in texts if text not in (*valid, texts[4])]
    assert (len(valid), data.dropped["held out"]) == (3, 3)


def test_a_share_is_held_out_from_the_end(tmp_path):
    text = prose(4000, 0)
    data = prepared(text_config(tmp_path, [text], data__valid="holdout:10%", data__test="holdout:5%"))
    (train,), ((_, valid),), ((_, test),) = stored(data), *(data.held_out[one][0].records for one in ("valid", "test"))
    assert train + valid + test == text
    assert (len(valid), len(test)) == (round(len(text) / 10), round(len(text) / 20))
    few = prepared(text_config(tmp_path, [text], data__valid="holdout:500"))
    assert stored(few)[0] + few.held_out["valid"][0].records[0][1] == text


@pytest.mark.parametrize("archive", ["books.zip", "books.tar.gz"])
def test_an_archive_of_many_files_is_read_in_order_of_name(archive, tmp_path):
    texts = {f"{n:03}.txt": prose(20, n) for n in reversed(range(120))}
    with zipfile.ZipFile(tmp_path / "books.zip", "w") as zipped, tarfile.open(tmp_path / "books.tar.gz", "w:gz") as tar:
        for name, text in texts.items():
            (tmp_path / name).write_text(text)
            zipped.write(tmp_path / name, name), tar.add(tmp_path / name, name)
    assert read(tmp_path / archive) == [texts[name] for name in sorted(texts)]


def test_a_folder_gives_all_its_text_whatever_lies_beside_it(tmp_path):
    names = ["_posts/one.md", "a/b/c.txt", "info.txt"]
    for name in (*(f"books/{one}" for one in (*names, "cover.jpg", "desktop.ini", ".git/HEAD")), "books.en"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name.removeprefix("books/"))
    assert read(tmp_path / "books") == names
    assert read(tmp_path / "books/**/*.txt") == ["info.txt", "a/b/c.txt"]
    assert read(tmp_path / "books/*/*.md") == names[:1]


def test_a_copy_of_held_out_text_is_found_however_it_is_spaced_but_a_shared_header_is_not(tmp_path):
    header = prose(80, 9)
    kept, book = f"{header} {prose(500, 0)}", f"{header} {prose(5000, 1)}"
    (tmp_path / "valid.txt").write_text(textwrap.fill(book, 30).replace("\n", " \n\n"))
    assert stored(prepared(text_config(tmp_path, [kept, book], data__valid=tmp_path / "valid.txt"))) == [kept]


def test_a_holdout_takes_nothing_from_another_set_and_at_most_a_tenth(tmp_path):
    first, second = prose(5000, 0), prose(5000, 1)
    (tmp_path / "test.txt").write_text(second)
    data = prepared(text_config(tmp_path, [first, second], data__valid="holdout:9", data__test=tmp_path / "test.txt"))
    assert stored(data) == [first[:-1800]]
    assert data.held_out["valid"][0].records == [("", first[-1800:])]

    texts = [prose(30, n) for n in range(100)]
    data = prepared(text_config(tmp_path, texts, data__valid="holdout:40", data__test="holdout:20%"))
    valid, test = ({text for _, text in data.held_out[split][0].records} for split in ("valid", "test"))
    assert len(valid) == 8 and not valid & test and not (valid | test) & set(stored(data))


@pytest.fixture
def in_small_shards(tmp_path, monkeypatch):
    for number in range(3):
        (tmp_path / f"text/{number}").parent.mkdir(exist_ok=True)
        (tmp_path / f"text/{number}.txt").write_text(prose(6000, number))

    def config(cache):
        return text_config(tmp_path, [], data__train=tmp_path / "text", data__cache=tmp_path / cache)

    whole, written, write = prepared(config("whole")), [], shards.ShardWriter._write_shard
    monkeypatch.setattr(shards, "SHARD_CHARACTERS", 10_000)
    monkeypatch.setattr(document_splits, "GROUP_BYTES", 1000)

    def counting(writer, name, passages):
        if name == counting.fatal:
            raise KeyboardInterrupt
        written.append(name)
        write(writer, name, passages)

    counting.fatal = None
    monkeypatch.setattr(shards.ShardWriter, "_write_shard", counting)
    return config("sharded"), whole, written, counting


def test_a_killed_prepare_keeps_its_shards_and_the_batches_do_not_depend_on_them(in_small_shards):
    config, whole, written, writing = in_small_shards
    writing.fatal = "0-1-2"
    with pytest.raises(KeyboardInterrupt):
        prepared(config, whole.tokenizer)
    writing.fatal = None
    data = prepared(config, whole.tokenizer)
    assert len(set(written)) == len(written) > 6
    assert (data.hashes, stored(data)) == (whole.hashes, stored(whole))
    np.testing.assert_equal(*(one.loader(config).batch(9, np.arange(7)) for one in (data, whole)))

    (data.folder / "0-1-1.tokens").write_bytes(b"..")
    with pytest.raises(transformer.RunError, match="cut short"):
        stored(data)


@pytest.mark.parametrize("count", [2, 5])
def test_processes_share_the_shards(in_small_shards, count):
    config, whole, written, _ = in_small_shards

    def stop():
        raise InterruptedError

    for index in range(count):
        before = len(written)
        with pytest.raises(transformer.UserError):
            prepared(config, whole.tokenizer, Share(index, count, stop))
        assert len(written) > before
    every = list(written)
    assert prepared(config, whole.tokenizer).hashes == whole.hashes
    assert written == every == list(dict.fromkeys(every))


def test_an_empty_corpus_and_a_binary_file_are_refused(tmp_path):
    with pytest.raises(transformer.UserError, match="is empty"):
        prepared(text_config(tmp_path, [" \n"]))
    (tmp_path / "weights.bin").write_bytes(b"PNG\0\0\0" + bytes(range(32, 127)))
    with pytest.raises(transformer.UserError, match=r"weights\.bin"):
        read(tmp_path)
    with pytest.raises(transformer.UserError, match="about sources"):
        tiny(data__task="span_corruption", data__source_prefix="x")
