import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.commands import call, refusal
from transformer import UserError
from transformer.corpora.corpus import open_corpus
from transformer.corpora.languages import Languages

PAIRS = [
    ("The bear is big, and he knows it.", "Der Bär ist groß, und er weiß es."),
    ('"Hello," she said; he left.', "„Grüß dich“, sagte sie; er ging."),
    ("None", "NA"),
    ("007", "1.50"),
    ("Tom & Jerry pay 5 € if x<y.", "Tom & Jerry müssen 5 € zahlen."),
]


def read(path, source="en", target="de"):
    return list(open_corpus(str(path), Languages(source, target)))


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def table(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue().replace("\r\n", "\n")


def tmx(pairs):
    unit = '<tu><tuv xml:lang="DE-de"><seg>{1}</seg></tuv>\n<tuv xml:lang="en-US"><seg>{0}</seg></tuv></tu>\n'
    units = "".join(unit.format(*map(escape, pair)) for pair in pairs)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<tmx version="1.4"><header/><body>\n{units}</body></tmx>\n'


def segments(pairs, side):
    return "".join(f'<seg id="{index}">{escape(pair[side])}</seg>\n' for index, pair in enumerate(pairs, 1))


def sgml(pairs, side):
    return f'<refset setid="t">\n<DOC docid="d">\n<p>\n{segments(pairs, side)}</p>\n</DOC>\n</refset>\n'


# Each gives the files of a corpus. It is named by the first, or by the prefix "c".
WRITERS = {
    "aligned": lambda pairs: {f"c.{x}": "".join(pair[i] + "\n" for pair in pairs) for i, x in enumerate(["en", "de"])},
    "tsv": lambda pairs: {"c.tsv": table([("EN", "de"), *pairs], "\t")},
    "headerless tsv": lambda pairs: {"c.txt": table(pairs, "\t")},
    "csv": lambda pairs: {
        "c.csv": table([("id", "Target", "Source"), *((i, t, s) for i, (s, t) in enumerate(pairs))], ",")
    },
    "semicolons": lambda pairs: {"c.csv": table([("German", "English"), *((t, s) for s, t in pairs)], ";")},
    "headerless csv": lambda pairs: {"c.csv": table(pairs, ",")},
    "headerless semicolons": lambda pairs: {"c.csv": table(pairs, ";")},
    "jsonl": lambda pairs: {
        "c.jsonl": "".join(json.dumps({"de": t, "en": s}, ensure_ascii=False) + "\n" for s, t in pairs)
    },
    "translation": lambda pairs: {
        "c.json": "\n".join(json.dumps({"translation": {"en": s, "de": t}}) for s, t in pairs)
    },
    "array": lambda pairs: {"c.json": json.dumps([{"source": s, "target": t} for s, t in pairs], indent=1)},
    "keyed by id": lambda pairs: {
        "c.json": json.dumps({f"a{n}": {"en": s, "de": t} for n, (s, t) in enumerate(pairs)})
    },
    "tmx": lambda pairs: {"c.tmx": tmx(pairs)},
    "xml": lambda pairs: {
        "c.xml": f'<dataset><doc><src lang="en">{segments(pairs, 0)}</src>'
        f'<ref lang="de">{segments(pairs, 1)}</ref></doc></dataset>'
    },
    "sgml": lambda pairs: {"c-src.en.sgm": sgml(pairs, 0), "c-ref.de.sgm": sgml(pairs, 1)},
}
SAVINGS = {
    "plain": lambda name, text: (name, text.encode()),
    "byte-order mark": lambda name, text: (name, text.encode("utf-8-sig")),
    "utf-16": lambda name, text: (name, text.replace("\n", "\r\n").encode("utf-16")),
    "windows-1252": lambda name, text: (name, text.replace("\n", "\r\n").encode("cp1252")),
    "old mac": lambda name, text: (name, text.replace("\n", "\r").encode()),
    "upper case": lambda name, text: (name.upper(), text.encode()),
    "no last newline": lambda name, text: (name, text.rstrip("\n").encode()),
    "gz": lambda name, text: (f"{name}.gz", gzip.compress(text.encode())),
    "bz2": lambda name, text: (f"{name}.bz2", bz2.compress(text.encode())),
    "xz": lambda name, text: (f"{name}.XZ", lzma.compress(text.encode())),
}


def save(folder, kind, pairs, saving="plain"):
    files = [write(folder, *SAVINGS[saving](name, text)) for name, text in WRITERS[kind](pairs).items()]
    return folder / "c" if kind == "aligned" else files[0]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_however_it_is_saved(tmp_path, kind, saving):
    assert read(save(tmp_path, kind, PAIRS, saving)) == PAIRS


def random_pairs(seed):
    rng = random.Random(seed)
    words = [*"\"',;|&<>\\{}[]#ß½中😀\u00a0\u2028\x85", "&amp;", "</seg>", "null", "word", "Wörter", " ", "  ", '""']
    return [
        tuple(f"S{''.join(rng.choices(words, k=rng.randrange(12)))} e" for _ in "st") for _ in range(rng.randint(8, 30))
    ]


@pytest.mark.parametrize("kind", WRITERS)
def test_random_text_comes_back_from_every_format(tmp_path, kind):
    for seed in range(25):
        assert read(save(tmp_path, kind, random_pairs(seed))) == random_pairs(seed), seed


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_shards(tmp_path, nested):
    for seed in range(3):
        records = [{"DE": target, "en": source, "score": 0.5} for source, target in random_pairs(seed)]
        records = [{"translation": record} for record in records] if nested else records
        pq.write_table(pa.Table.from_pylist(records), tmp_path / f"train-{seed}.parquet", row_group_size=5)
    assert read(tmp_path / "train-*.parquet") == [pair for seed in range(3) for pair in random_pairs(seed)]
    with pytest.raises(UserError, match=r"no 'fr'. It has: DE, en, score"):
        read(tmp_path / "train-0.parquet", target="fr")


@pytest.mark.parametrize("kind", ["aligned", "headerless tsv", "tmx", "sgml"])
def test_zips_as_opus_and_tatoeba_ship_them(tmp_path, kind):
    extras = {"README": "x", "LICENSE": "x", "_about.txt": "x"} | (
        {"c.xml": "<a/>", "c.ids": "1"} if kind == "aligned" else {}
    )
    with zipfile.ZipFile(tmp_path / "c.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in (WRITERS[kind](PAIRS) | extras).items():
            archive.writestr(f"folder/{name}", text)
    assert read(tmp_path / "c.zip") == PAIRS


@pytest.mark.parametrize(
    "kind", ["tsv", "headerless tsv", "csv", "semicolons", "headerless csv", "headerless semicolons"]
)
@pytest.mark.parametrize("title", ["My corpus\n\n", "My corpus{d}\n{d}\n", "sep={d}\n"])
def test_titles_and_empty_rows(tmp_path, kind, title):
    ((name, text),) = WRITERS[kind](PAIRS).items()
    delimiter = "\t" if "tsv" in kind else ";" if "semi" in kind else ","
    assert read(write(tmp_path, name, title.format(d=delimiter) + text.replace("\n", f"\n\n{delimiter}\n"))) == PAIRS


@pytest.mark.parametrize("inside", ["\u2028", "\x85", "\x0c", "\r", "\x0b", "\u00a0", "  "])
@pytest.mark.parametrize("name", ["c", "c.tsv", "c.csv"])
def test_only_a_line_feed_ends_a_line(tmp_path, inside, name):
    write(tmp_path, "c.en", f"a{inside}b\nc\n")
    write(tmp_path, "c.de", "x\ny\n")
    write(tmp_path, "c.tsv", f"a{inside}b\tx\nc\ty\n")
    write(tmp_path, "c.csv", f"a{inside}b,x\nc,y\n")
    assert read(tmp_path / name) == [(f"a{inside}b", "x"), ("c", "y")]


def test_a_pair_blank_on_one_side_is_skipped_and_counted(tmp_path):
    write(tmp_path, "c.en", "one\n\nthree\n\n\n")
    write(tmp_path, "c.de", "eins\nzwei\ndrei\n")
    result = call("corpus", f"--data={tmp_path}/c")
    assert [tuple(json.loads(line).values()) for line in result.out.splitlines()] == [
        ("one", "eins"),
        ("three", "drei"),
    ]
    assert "2 pairs. Skipped: 1 blank" in result.err


def test_files_of_unequal_length_are_refused(tmp_path):
    write(tmp_path, "c.en", "a\n" * 1000)
    write(tmp_path, "c.de", "b\n" * 999)
    with pytest.raises(UserError, match=r"c.en has 1,000 lines but .*c.de has 999"):
        read(tmp_path / "c")


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Go away', "Geh weg"), ("I stay", "Ich bleibe")],
        [('"Go away', "Geh weg"), ('now"', "jetzt"), ("I stay", "Ich bleibe")],
        [("Go away", '"Geh weg'), ('now"', "jetzt")],
        [('"Yes."', '"Ja."'), ('He said "no".', "Er sagte nein.")],
    ],
)
def test_quotes_in_a_plain_tsv_are_text(tmp_path, pairs):
    assert read(write(tmp_path, "c.tsv", "".join(f"{s}\t{t}\n" for s, t in pairs))) == pairs


@pytest.mark.parametrize("kind", ["tsv", "headerless tsv", "csv"])
def test_a_spreadsheets_cell_may_hold_a_line_break_or_a_tab(tmp_path, kind):
    pairs = [*PAIRS, ("two\nlines", "zwei\n\nZeilen"), ("a\ttab", "ein Tab")]
    assert read(save(tmp_path, kind, pairs)) == pairs


def test_text_is_normalised_to_nfc_and_otherwise_untouched(tmp_path):
    assert read(write(tmp_path, "c.tsv", " a\u0308 ½ \tﬁn  &amp;\n")) == [(" ä ½ ", "ﬁn  &amp;")]


def test_columns_by_any_name_or_by_number(tmp_path):
    named = write(tmp_path, "c.csv", "id,Summary,article\n1,Short.,A long text.\n")
    assert read(named, "article", "summary") == [("A long text.", "Short.")]
    assert "give the names or numbers" in refusal("corpus", f"--data={named}").lower()
    headerless = write(tmp_path, "d.tsv", "Hi.\tHallo!\n")
    assert "first pair is 'Hi.' → 'Hallo!'" in call("corpus", f"--data={headerless}").err
    assert read(write(tmp_path, "c.txt", "Hi\tHallo\tCC-BY\nNo\tNein\tCC-BY\n"), "2", "1") == [
        ("Hallo", "Hi"),
        ("Nein", "No"),
    ]


def test_a_shift_is_not_hidden_by_blank_lines_at_the_end(tmp_path):
    write(tmp_path, "c.en", "one\ntwo\nthree\n\n")
    write(tmp_path, "c.de", "eins\ndrei\n\n")
    with pytest.raises(UserError, match="has 4 lines but"):
        read(tmp_path / "c")


def test_commas_of_prose_do_not_outvote_the_real_delimiter(tmp_path):
    file = write(tmp_path, "c.csv", "Hello, you;Hallo du\nYes, sir;Ja Herr\nNo, sir\n")
    assert read(file) == [("Hello, you", "Hallo du"), ("Yes, sir", "Ja Herr"), ("No, sir", "")]


def test_one_sided_text(tmp_path):
    assert read(write(tmp_path, "book.txt", "One, two\tthree\nFour\n"), "", "en") == [
        ("", "One, two\tthree"),
        ("", "Four"),
    ]
    assert read(write(tmp_path, "c.csv", 'text\n"One, two"\nFour\n'), "", "en") == [("", "One, two"), ("", "Four")]
    for kind in ("aligned", "tsv", "jsonl", "tmx", "xml", "sgml"):
        (folder := tmp_path / kind).mkdir()
        assert read(save(folder, kind, PAIRS), "", "de") == [("", target) for _, target in PAIRS]


def test_json_numbers_stay_as_written_and_missing_sides_are_blank(tmp_path):
    file = write(tmp_path, "c.jsonl", '{"en": "a"}\n\n{"en": 1.50, "de": 1e3}\n{"en": "b", "de": null}\n')
    assert read(file) == [("a", ""), ("1.50", "1e3"), ("b", "")]


def test_tmx_inline_markup_and_units_that_lack_a_language(tmp_path):
    segment = (
        '<seg>Click <bpt i="1">&lt;b&gt;</bpt><hi>here</hi><ept i="1">&lt;/b&gt;</ept><ph>{1}</ph><!-- c --> now.</seg>'
    )
    file = write(
        tmp_path,
        "c.tmx",
        '<!DOCTYPE tmx SYSTEM "tmx14.dtd"><tmx xmlns="http://www.lisa.org/tmx14"><body>'
        '<tu><tuv xml:lang="en"><seg>Alone</seg></tuv><tuv xml:lang="fr"><seg>Seul</seg></tuv></tu>'
        f'<tu><tuv lang="EN_gb">{segment}</tuv><tuv xml:lang="de"><seg>\n  Hier\n  klicken.\n</seg></tuv></tu>'
        "</body></tmx>",
    )
    assert read(file) == [("Alone", ""), ("Click here now.", "Hier klicken.")]


def test_sgml_with_bare_markup_characters_and_reordered_documents(tmp_path):
    first, second = '<doc docid="a"><seg id="1">{}</seg></doc>\n', '<doc docid="b"><seg id="1">{}</seg></doc>\n'
    write(tmp_path, "t-src.en.sgm", first.format("AT&T &copy &amp; <unk>") + second.format("two"))
    write(tmp_path, "t-ref.de.sgm", second.format("zwei") + first.format("eins"))
    assert read(tmp_path / "t") == read(tmp_path / "t-ref.de.sgm") == [("AT&T &copy & <unk>", "eins"), ("two", "zwei")]
    assert len(read(tmp_path / "t-*.sgm")) == 2
    write(tmp_path, "t-ref.de.sgm", second.format("zwei"))
    with pytest.raises(UserError, match="segment 1 of the document 'a'"):
        read(tmp_path / "t")


LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
BROKEN = {
    "unclosed quote": ("c.csv", 'en,de\na,b\n"c,d\ne,f\n', "line 3: a quote is not closed"),
    "unquoted comma": ("c.csv", "en,de\na,b\nWell, no,Nein\n", "line 3: 3 cells in a table of 2"),
    "stray tab": ("c.tsv", "a a\tb\nc\td\te\nf\tg\n", "line 2: 3 cells"),
    "one column": ("c.en", "One, two.\nThree, four.\n", "name only what they share"),
    "other languages": ("c.tsv", "fr\tes\nun\tuno\n", "no 'en'. It has: es, fr. Choose with --source_language"),
    "one language": ("c.csv", "en,fr\none,un\n", "no 'de'. It has: en, fr. Choose with --target_language"),
    "wordy header": ("c.csv", "German sentence,English (US)\nJa,Yes\n", "It has: English (US), German sentence"),
    "ids": ("c.tsv", "0\tx\tA dog.\tEin Hund.\n1\ty\tA cat.\tDie Katze.\n", "language=3 --target_language=4"),
    "bars": ("c.txt", "a b ||| c\nd ||| e ||| f\ng ||| h\n", "line 2: 3 cells"),
    "gettext": ("c.po", 'msgid "a"\nmsgstr "b"\n', "gettext catalogue: convert it to TMX"),
    "xliff": ("c.xlf", "<xliff/>", "XLIFF: export it as TMX"),
    "xliff as xml": ("c.xml", "<xliff/>", "If it is XLIFF, export it as TMX"),
    "subtitles": ("c.srt", "1\n00:00:01,000 --> 00:00:02,000\nHi\n", "subtitles, in one language"),
    "not a workbook": ("c.xlsx", "x", "damaged or cut short"),
    "not a tar": ("c.tgz", "text", "damaged or cut short"),
    "two regions": ("c.csv", "en-US,en-GB,de\na,b,c\n", "en-US and en-GB both match 'en'. Name just one"),
    "json syntax": ("c.jsonl", '{"en": "a", "de": "b"}\n{"en": \n', "line 2, column 8: not valid JSON"),
    "json language": ("c.jsonl", '{"translation": {"en": "a", "xho": "b"}}\n', "no 'de'. It has: en, xho"),
    "json list": ("c.jsonl", '{"en": ["a"], "de": "b"}\n', "line 1: a sentence must be text"),
    "json surrogate": ("c.jsonl", '{"en": "\\ud800", "de": "b"}\n', "line 1: holds half"),
    "json nesting": ("c.jsonl", '{"en": ' + "[" * 100_000, "nested more than 100"),
    "conversations": ("c.jsonl", '{"messages": [{"role": "user", "content": "Hi"}]}', "holds no pairs"),
    "long line": ("c.tsv", "a\tb\n" + "x" * 1_000_001, "line 2: longer than 1,000,000"),
    "late bad byte": ("c.tsv", "ä b\tc\n".encode() * 50_000 + b"\xff\tx\n", "line 50001: not valid utf-8"),
    "binary": ("c.tsv", b"a\tb\n\0\0\0\x01", "line 2: holds a NUL"),
    "cut gzip": ("c.tsv.gz", gzip.compress(b"a a\tb\n" * 1000)[:-12], "damaged or cut short"),
    "not a zip": ("c.zip", "text", "damaged or cut short"),
    "not parquet": ("c.parquet", "just some text", "Cannot read"),
    "spreadsheet": ("c.ods", "x", "Save it as .xlsx, CSV"),
    "empty": ("c.tsv", "\n\n", "holds no pairs"),
    "xml syntax": ("c.tmx", "<tmx>\n<body>\n<tu></body>", "line 3: not well-formed"),
    "xml nesting": ("c.tmx", "<a>" * 100_000, "depth"),
    "xml expansion": ("c.tmx", f'<!DOCTYPE tmx [<!ENTITY e0 "ha">{LAUGHS}]><tmx><tu>&e10;</tu></tmx>', "amplification"),
    "tmx language": ("c.tmx", tmx([("a", "")]).replace("DE-de", "fr"), "no 'de'. It has: en-US, fr"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_file_is_refused_with_its_name_and_the_cause(tmp_path, fault):
    name, content, message = BROKEN[fault]
    result = call("corpus", f"--data={write(tmp_path, name, content)}")
    assert result.status == 2
    assert name in result.err
    assert message in result.err


@pytest.mark.parametrize("kind", ["aligned", "tsv", "csv", "jsonl", "tmx"])
def test_one_stray_byte_in_utf8_is_refused_by_its_line(tmp_path, kind):
    name = save(tmp_path, kind, [*PAIRS, ("It is ours.", "Er ist HERE.")])
    file = next(file for file in tmp_path.iterdir() if b"HERE" in file.read_bytes())
    line = file.read_bytes().partition(b"HERE")[0].count(b"\n") + 1
    file.write_bytes(file.read_bytes().replace(b"HERE", b"Ana\x92s"))
    with pytest.raises(UserError, match=f"{file.name}, line {line}: not valid utf-8"):
        read(name)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Паром отходит в полдень, пожалуйста, закройте окно."),
        ("gb18030", "渡船中午开出，请把窗户关上，我们找到了一个安静的房间。"),
        ("shift_jis", "フェリーは正午に出発します。窓を閉めてください。"),
        ("euc_kr", "여객선은 정오에 출발합니다. 창문을 닫아 주세요."),
    ],
)
def test_a_file_wholly_in_an_old_encoding_is_read(tmp_path, encoding, text):
    assert read(write(tmp_path, "c.tsv", f"A ferry.\t{text}\n".encode(encoding) * 9)) == [("A ferry.", text)] * 9


@pytest.mark.parametrize("name", ["c.tsv", "c.csv", "c.jsonl", "c.tmx"])
def test_endless_blank_lines_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr("transformer.corpora.text.MAX_BLANK_LINES", 1000)
    file = write(tmp_path, f"{name}.gz", gzip.compress((b",\n" if "csv" in name else b" \n") * 2000))
    assert "over 1,000 blank lines" in refusal("corpus", f"--data={file}")
    assert len(read(write(tmp_path, "spaced.tsv", "a b\tc d\n\n" * 2000))) == 2000


@pytest.mark.parametrize(("limit", "unit"), [("MAX_CHARACTERS", "characters"), ("MAX_CONTAINERS", "objects")])
def test_one_json_document_has_a_limit_and_json_lines_none(tmp_path, monkeypatch, limit, unit):
    monkeypatch.setattr(f"transformer.corpora.formats.json_values.{limit}", 150)
    with pytest.raises(UserError, match=f"more than 150 {unit}.* Save it as JSON Lines"):
        read(save(tmp_path, "array", PAIRS * 40))
    assert read(save(tmp_path, "jsonl", PAIRS * 40)) == PAIRS * 40


def test_records_under_their_ids_may_fill_more_than_a_line_could_hold(tmp_path):
    pairs = [("a " * 20_000, "b [{")] * 30
    assert read(save(tmp_path, "keyed by id", pairs)) == read(save(tmp_path, "jsonl", pairs * 2))[:30] == pairs
    assert read(save(tmp_path, "jsonl", [("a " * 50_000, "b")] * 2)) == [("a " * 50_000, "b")] * 2


def test_an_xml_entity_never_loads_a_file(tmp_path):
    secret = write(tmp_path, "secret", "hidden words")
    document = (
        tmx([("HERE", "b")])
        .replace("HERE", "&x;")
        .replace("<tmx", f'<!DOCTYPE tmx [<!ENTITY x SYSTEM "{secret.as_uri()}">]><tmx')
    )
    assert "hidden words" not in refusal("corpus", f"--data={write(tmp_path, 'c.tmx', document)}")


def test_a_prefix_that_lacks_a_language_lists_those_it_has(tmp_path):
    save(tmp_path, "aligned", PAIRS)
    assert "no 'fr'. It has: de, en" in refusal("corpus", f"--data={tmp_path}/c", "--target_language=fr")
    assert "both 'de'" in refusal("corpus", f"--data={tmp_path}/c", "--source_language=de")
    assert "nor d.en and d.de" in refusal("corpus", f"--data={tmp_path}/d")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "count"),
    [
        ("formats/anki.en-hi.txt", "hi", 1000),
        ("formats/mafand.en-xho.json", "xho", 486),
        ("formats/newstest2013-src.en.sgm", "de", 249),
        ("formats/newstest2013", "de", 249),
        ("formats/newssample2021.xml", "ha", 153),
        ("tatoeba/deu-eng.zip", "de", 169_197),
        ("multi30k/train", "de", 29_000),
        ("wmt/newstest2014", "de", 3003),
    ],
)
def test_real_corpora(real_data, name, target, count):
    assert call("corpus", f"--data={real_data / name}", f"--target_language={target}").out.count("\n") == count
