"""Public corpora's layouts, each with sentences of our own."""

import gzip
import io
import json
import os
import re
import tarfile
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.commands import call, refusal, spawn
from transformer import UserError
from transformer.corpora.corpus import open_corpus
from transformer.corpora.languages import Languages, find_label, is_language, language_code

PAIRS = [
    ("The tide is low.", "Es ist Ebbe."),
    ("He oils the gate.", "Er ölt das Tor."),
    ("Is it 5 km?", "Sind es 5 km?"),
]
# As a user asks for them, as files have them in two letters and in three, and in FLORES.
LANGUAGES = [
    {"s": "en", "t": "de", "s3": "eng", "t3": "deu", "S": "eng_Latn", "T": "deu_Latn"},
    {"s": "zh", "t": "th", "s3": "cmn", "t3": "tha", "S": "cmn_Hans", "T": "tha_Thai"},
    {"s": "ceb", "t": "war", "s3": "ceb", "t3": "war", "S": "ceb_Latn", "T": "war_Latn"},
]


def lines(template, pairs=PAIRS):
    return "".join(template.format(*pair, n=number) + "\n" for number, pair in enumerate(pairs, 1))


def talk(side):
    return f"<url>http://a.example/1</url>\n<talkid>7</talkid>\n<title>T</title>\n{lines(side)}<reviewer></reviewer>\n"


def mteval(kind, side):
    segments = lines('<seg id="{n}"> ' + side + " </seg>")
    return f'<mteval><{kind}set><doc docid="7"><title>T</title>\n{segments}</doc></{kind}set></mteval>'


SOURCES, TARGETS, OTHERS = lines("{0}"), lines("{1}"), lines("other {n}")
JOINED = lines("{0}\t{1}", [("\ufeff<s>", "<t>"), PAIRS[0], ("\ufeff<t>", "<s>"), *(p[::-1] for p in PAIRS[1:])])
# The name to read, and the files.
LAYOUTS = {
    "tatoeba challenge": ("test.txt", {"test.txt": lines("<s3>\t<t3>\t{0}\t{1}")}),
    "codes the other way": ("test.txt", {"test.txt": "fra\tspa\tun\tuno\n" + lines("<T>\t<S>\t{1}\t{0}")}),
    "wikimatrix": ("w.<s>-<t>.tsv", {"w.<s>-<t>.tsv": lines("1.0{n}\t{0}\t{1}")}),
    "wikimatrix backwards": ("w.<t>-<s>.tsv", {"w.<t>-<s>.tsv": lines("1.0{n}\t{1}\t{0}")}),
    "wikimatrix with langid": ("w.tsv", {"w.tsv": lines("1.0{n}\t{1}\t{0}\t<t>\t<s>")}),
    "codes below a title": ("c.txt", {"c.txt": "Test\t\t\t\nv2\t\t\t\n" + lines("<s3>\t<t3>\t{0}\t{1}")}),
    "codes and a header": ("c.tsv", {"c.tsv": "a\tb\tnote\tsource\ttarget\n" + lines("<s>\t<t>\tx {n}\t{0}\t{1}")}),
    "codes last": ("c.tsv", {"c.tsv": lines("{1}\t{0}\twmt\t<t>\t<s>")}),
    "pandas": ("p.csv", {"p.csv": ",0,1\n" + lines("{n},{0},{1}")}),
    "a wide title": ("t.csv", {"t.csv": "Column1,Column2\nSource,Target\n" + lines("{0},{1}")}),
    "paracrawl": ("p.tsv", {"p.tsv": lines("http://a.example/{n}\thttps://b.example/\t{0}\t{1}\t0.8\tdeadbeef{n}")}),
    "jparacrawl": ("j.txt", {"j.txt": lines("a.example\tb.example\t0.7{n}\t{0}\t{1}")}),
    "ccaligned": ("c.tsv", {"c.tsv": lines("a.example\thttp://a.example/{n}\t{0}\thttp://a.example/x/{n}\t{1}")}),
    "pmindia": ("p.v1.<t>-<s>.tsv", {"p.v1.<t>-<s>.tsv": lines("{0}\t{1}")}),
    "tatoeba's pairs": ("t.tsv", {"t.tsv": lines("12{n}\t{0}\t34{n}\t{1}")}),
    "ids": ("t.tsv", {"t.tsv": lines("SNT.80.{n}\t{0}\t{1}")}),
    "europarl 10": ("e.<t>-<s>.tsv#<t>-<s>", {"e.<t>-<s>.tsv": lines("{1}\t{0}\tep-0{n}\t1\t{n}\tA B")}),
    "joey": ("j.tsv", {"j.tsv": "src\tsrc_note\ttrg\ttrg_note\n" + lines("{0}\tnone\t{1}\tnone")}),
    "joined": ("j.tsv", {"j.tsv": JOINED}),
    "aligner": ("a.txt", {"a.txt": lines("{0} ||| {1}")}),
    "iwslt train": ("train.tags.x", {"train.tags.x.<s>": talk("{0}"), "train.tags.x.<t>": talk("{1}")}),
    "iwslt test": ("tst.x", {"tst.x.<s>.xml": mteval("src", "{0}"), "tst.x.<t>.xml": mteval("ref", "{1}")}),
    "iwslt by one file": ("t.<s>.xml", {"t.<s>.xml": mteval("src", "{0}"), "t.<t>.xml": mteval("ref", "{1}")}),
    "flores": ("", {"<S>.dev": SOURCES, "<T>.dev": TARGETS, "ace_Arab.dev": OTHERS, "yue_Hant.dev": OTHERS}),
    "flores by split": ("dev", {"<S>.dev": SOURCES, "<T>.dev": TARGETS, "<S>.devtest": OTHERS, "<T>.devtest": OTHERS}),
    "flores+": ("dev", {"dev.<S>": SOURCES, "dev.<T>": TARGETS}),
    "ntrex": ("n", {"n-src.<s3>.txt": SOURCES, "n-ref.<t3>.txt": TARGETS, "n-ref.<s3>-GB.txt": OTHERS}),
    "ntrex's folder": ("", {"n-src.<s3>.txt": SOURCES, "n-ref.<t3>.txt": TARGETS, "n-ref.<s3>-GB.txt": OTHERS}),
    "fairseq": ("train", {"train.src": SOURCES, "train.tgt": TARGETS}),
    "summaries": ("val", {"val.source": SOURCES, "val.target": TARGETS}),
    "opennmt": ("", {"src-train.txt": SOURCES, "tgt-train.txt": TARGETS}),
    "opennmt by split": ("val", {"src-val.txt": SOURCES, "tgt-val.txt": TARGETS, "src-train.txt": OTHERS}),
    "suffixes": ("train", {"train_<s>.txt": SOURCES, "train_<t>.txt": TARGETS}),
    "any two": ("c++.in+c++.out", {"c++.in": SOURCES, "c++.out": TARGETS}),
    "a plus of its own": ("a+b", {"a+b": lines("{0}\t{1}"), "a": OTHERS, "b": OTHERS}),
}  # fmt: skip


def read(name, root=".", source="en", target="de"):
    return list(open_corpus(str(name), Languages(source, target), str(root)))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize("saving", ["plain", "upper case", "gz"])
@pytest.mark.parametrize("codes", LANGUAGES, ids=lambda codes: codes["t"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_in_any_language_case_and_compression(tmp_path, layout, codes, saving):
    def filled(text):
        return re.sub("<(s3?|t3?|S|T)>", lambda code: codes[code[1]], text)

    name, files = filled(LAYOUTS[layout][0]), {filled(k): filled(v) for k, v in LAYOUTS[layout][1].items()}
    rename = {"plain": str, "upper case": str.upper, "gz": "{}.gz".format}[saving]
    if name.partition("#")[0] in files or name == "c++.in+c++.out":
        name = re.sub("|".join(map(re.escape, sorted(files, key=len, reverse=True))), lambda f: rename(f[0]), name)
    write(tmp_path, {rename(k): gzip.compress(v.encode()) if saving == "gz" else v for k, v in files.items()})
    assert read(name, tmp_path, codes["s"], codes["t"]) == PAIRS


@pytest.mark.parametrize("names", [("Source", "Target"), ("English", "German"), ("English", "Englisch")])
def test_a_pair_of_words_that_could_head_a_table_is_a_pair(tmp_path, names):
    pairs = [*PAIRS[:2], names, PAIRS[2]]
    write(tmp_path, {"c.tsv": lines("{0}\t{1}", pairs), "titled.tsv": "By:\tus\n" + lines("{0}\t{1}", pairs[2:])})
    assert read("c.tsv", tmp_path) == pairs
    if names[1] != "Englisch":
        assert read("titled.tsv", tmp_path) == PAIRS[2:]


def test_numbers_and_markup_that_are_the_text_stay(tmp_path):
    numbers, tagged = [("12", "twelve"), ("3.5", "three and a half")], [("<title>A</title>", "<title>B</title>")]
    write(tmp_path, {"n.tsv": lines("{0}\t{1}", numbers), "m.en": tagged[0][0], "m.de": tagged[0][1]})
    assert (read("n.tsv", tmp_path), read("m", tmp_path)) == (numbers, tagged)


def test_ids_and_categories_are_not_taken_for_sentences(tmp_path):
    syllables = [("ma1", "妈"), ("ma3", "马"), ("ba4", "爸")]
    write(
        tmp_path,
        {
            "g.tsv": lines("{0}\t{1}\tnote {n}", syllables),
            "i.tsv": "ID\tEnglish\tIndonesian\n" + lines("{n}\t{0}\t{1}"),
        },
    )
    assert (read("g.tsv", tmp_path, "pinyin", "zh"), read("i.tsv", tmp_path, "en", "id")) == (syllables, PAIRS)


@pytest.mark.parametrize("indonesian", ["ind", "Indonesian"])
def test_a_records_id_is_not_taken_for_indonesian(tmp_path, indonesian):
    records = [{"id": f"row {n}", "en": source, indonesian: target} for n, (source, target) in enumerate(PAIRS)]
    write(tmp_path, {"a.json": json.dumps(records), "b.json": json.dumps([{"en": s, "id": t} for s, t in PAIRS])})
    assert read("a.json", tmp_path, "en", "id") == read("b.json", tmp_path, "en", "id") == PAIRS


@pytest.mark.parametrize("lacking", ["en", "ind"])
def test_a_record_that_lacks_a_side_does_not_give_its_id_as_indonesian(tmp_path, lacking):
    whole = {"id": "row 1", "en": "A dog runs.", "ind": "Seekor anjing berlari."}
    partial = {key: value for key, value in whole.items() if key != lacking}
    write(tmp_path, {"a.jsonl": f"{json.dumps(partial)}\n{json.dumps(whole)}\n"})
    pairs = open_corpus("a.jsonl", Languages("en", "id"), str(tmp_path)).as_written()
    assert list(pairs) == [(record.get("en", ""), record.get("ind", "")) for record in (partial, whole)]


def test_what_a_name_says_of_the_languages_is_heeded(tmp_path):
    write(tmp_path, {"deu-eng/t.src": TARGETS, "deu-eng/t.trg": SOURCES, "w.de-en.tsv": lines("1.1\t{1}\t{0}")})
    assert "add #de-en" in refusal("corpus", f"--data={tmp_path}/deu-eng/t")
    assert read("deu-eng/t#de-en", tmp_path) == PAIRS
    assert "no 'fr'. It has: de, en" in refusal("corpus", f"--data={tmp_path}/w.de-en.tsv", "--target_language=fr")
    write(tmp_path, {"deu-eng/t.en": SOURCES, "y.tsv": "en\tyue\n" + lines("{0}\t{1}")})
    assert "no 'de'" in refusal("corpus", f"--data={tmp_path}/deu-eng/t")
    assert "no 'zh'" in refusal("corpus", f"--data={tmp_path}/y.tsv", "--target_language=zh")
    write(tmp_path, {"deu-eng/t.en.tsv": "en\tde\n" + lines("{0}\t{1}")})
    assert "Leave out #en-de" in refusal("corpus", f"--data={tmp_path}/deu-eng/t.en.tsv#en-de")


def test_a_list_whose_name_has_the_languages_the_other_way_gets_a_warning_with_the_remedy(tmp_path):
    write(tmp_path, {"e.de-en.tsv": lines("{1}\t{0}")})
    assert "other way round. To turn it round, add #de-en" in call("corpus", f"--data={tmp_path}/e.de-en.tsv").err


def test_dialogues_whose_turns_are_the_pairs(tmp_path):
    turns = [{"no": 1, "en_sentence": source, "de_sentence": target} for source, target in PAIRS]
    write(tmp_path, {"b.json": json.dumps([{"id": "a", "conversation": part} for part in (turns[:1], turns[1:])])})
    assert "It has: de_sentence, en_sentence, no" in refusal("corpus", f"--data={tmp_path}/b.json")
    assert read("b.json", tmp_path, "en_sentence", "de_sentence") == PAIRS


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
        return
    with tarfile.open(path, f"w:{ {'.tar': '', '.tgz': 'gz'}.get(path.suffix, path.suffix[1:]) }") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))


@pytest.mark.parametrize("name", ["a.tgz", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz", "a.zip"])
def test_an_archive_of_one_corpus_or_of_several(tmp_path, name):
    files = {"./d/orig/train.en": SOURCES, "./d/orig/train.de": TARGETS, "d/README": "x"}
    pack(tmp_path / name, files)
    assert read(name, tmp_path) == read(f"{name}/train", tmp_path) == PAIRS
    pack(tmp_path / name, files | {"d/tok/train.en": OTHERS, "d/tok/train.de": OTHERS, "d/t.tsv": lines("{0}\t{1}")})
    offered = re.findall(rf"{tmp_path}[^\s,]+", refusal("corpus", f"--data={tmp_path / name}").partition("them:")[2])
    assert [read(one)[0] for one in offered] == [PAIRS[0], ("other 1", "other 1")]
    for inside in ("orig", "t.tsv", "orig/train.en+train.de"):
        assert read(f"{name}/{inside}", tmp_path) == PAIRS
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ["My list"],
        [],
        [None, "German", "English", "note"],
        *([None, t, s] for s, t in PAIRS),
        [None, 7, 7.5],
    ]:
        book.active.append(row)
    book.save(tmp_path / "one.xlsx")
    book.create_sheet("About").append(["Made in", 2020])
    book.save(tmp_path / "two.XLSX")
    assert read("one.xlsx", tmp_path) == read("two.XLSX", tmp_path) == [*PAIRS, ("7.5", "7")]
    assert "sheets Sheet, About" in refusal("corpus", f"--data={tmp_path}/two.XLSX", "--target_language=fr")


def test_pipes():
    records = "".join(json.dumps({"en": source, "de": target}) + "\n" for source, target in PAIRS)
    assert [
        tuple(json.loads(line).values())
        for line in spawn("corpus", "--data=/dev/stdin", stdin=records).out.splitlines()
    ] == PAIRS
    ends = []
    for content in (gzip.compress(SOURCES.encode()), TARGETS.encode()):
        reader, writer = os.pipe()
        os.write(writer, content)
        os.close(writer)
        ends.append(reader)
    corpus = open_corpus("/dev/fd/{}+/dev/fd/{}".format(*ends), Languages("en", "de"))
    assert list(corpus) == list(corpus) == PAIRS


@pytest.mark.parametrize("asked", ["wat", "", "wat.en.tok", "wat.en.tok+wat.dee.tok"])
def test_a_corpus_that_is_not_found_is_offered_as_two_files(tmp_path, asked):
    write(tmp_path, {"wat.de.tok": TARGETS, "wat.en.tok": SOURCES, "notes.md": "x", "wat.ids": "1"})
    offered = refusal("corpus", f"--data={tmp_path}/{asked}".replace("+", f"+{tmp_path}/")).split()[-1]
    assert read(offered) == PAIRS


@pytest.mark.slow
def test_a_dataset_in_the_hubs_layout(tmp_path):
    card = "---\nconfigs:\n- config_name: de-en\n  data_files:\n  - split: train\n    path: de-en/train-*\n---\n"
    write(tmp_path, {"wmt/README.md": card, "wmt/de-en/.keep": ""})
    for shard, pairs in enumerate((PAIRS[:1], PAIRS[1:])):
        records = [{"translation": {"de": target, "en": source}} for source, target in pairs]
        pq.write_table(pa.Table.from_pylist(records), tmp_path / f"wmt/de-en/train-0000{shard}-of-00002.parquet")
    assert read("hf:wmt:de-en:train", tmp_path) == read(f"hf:{tmp_path}/wmt:train") == PAIRS
    assert read("hf:wmt:de-en:train[1:]", tmp_path) == PAIRS[1:]
    for name, message in [("wmt:fr-en:train", "de-en"), ("wmt:de-en:dev", "train"), ("wmt", "NAME:CONFIG:SPLIT")]:
        with pytest.raises(UserError, match=message):
            read(f"hf:{name}", tmp_path)


@pytest.mark.parametrize(
    ("wanted", "labels"),
    [
        ("th", "tha_Thai tir_Ethi"),
        ("en", "eng eng-GB eng-US"),
        ("fa", "pes_Arab prs_Arab"),
        ("ps", "pbt_Arab"),
        ("zh", "cmn_Hans yue_Hant"),
        ("zh-TW", "zho_Hant zho_Hans"),
        ("Cantonese", "yue_Hant zho_Hant"),
        ("ak", "aka_Latn twi_Latn"),
        ("ms", "zsm_Latn ind_Latn"),
        ("tl", "fil"),
        ("no", "nob_Latn"),
        ("pt-BR", "por_BR pt-PT"),
        ("pt-BR", "pob por"),
        ("pt", "por pob"),
        ("pt-PT", "por pob"),
        ("pt_br", "pt_br pt_BR"),
        ("pt_BR", "pt_BR pt_br"),
        ("pt-BR", "pt_BR pt_br"),
        ("ar", "arb_Arab arz_Arab"),
        ("az", "azj_Latn azb_Arab"),
        ("qu", "quy_Latn"),
        ("de", "ger"),
        ("de", "Deutsch Dutch"),
        ("ml", "Malayalam Malay"),
        ("bn", "Bengali"),
        ("fr", "Français"),
    ],
)
def test_a_language_finds_its_label(wanted, labels):
    assert find_label(wanted, labels.split()[::-1], "", "target") == len(labels.split()) - 1


def test_what_is_no_language():
    assert not any(map(is_language, ["src", "tgt", "txt", "dev", "summary", "English sentence", "en-text", "2"]))
    for wanted, other in [("ms", "id"), ("ms", "min_Latn"), ("zh", "yue"), ("ar", "arz_Arab"), ("no", "nn")]:
        assert find_label(wanted, [other], "", "target") is None
    assert [language_code(label) for label in ("cmn_Hans", "Japanese", "article")] == ["zh", "ja", "article"]
