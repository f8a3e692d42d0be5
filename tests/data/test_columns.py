"""Which columns of a table are read, and how templates join them."""

import csv
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.commands import call, refusal
from transformer import UserError
from transformer.corpora.corpus import open_corpus
from transformer.corpora.directions import open_in_directions
from transformer.corpora.languages import Languages
from transformer.corpora.templates import is_frame, parts

PAIRS = [("The tide is low.", "Es ist Ebbe."), ("He oils the gate.", "Er ölt das Tor."), ("Is it far?", "Ist es weit?")]
TURNED = [pair[::-1] for pair in PAIRS]
FORMS = "go\twent\tV;PST\ngo\tgoes\tV;PRS;3\nsee\tsaw\tV;PST\n"


def read(name, source="en", target="de", templates=("", "")):
    return list(open_corpus(str(name), Languages(source, target), templates=templates))


def write(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


@pytest.fixture(params=["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
def table(request, tmp_path):
    def save(header, rows):
        file, records = tmp_path / f"t.{request.param}", [dict(zip(header, row, strict=True)) for row in rows]
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(records), file)
        elif request.param == "xlsx":
            book = openpyxl.Workbook()
            for row in (header, *rows):
                book.active.append(row)
            book.save(file)
        elif "json" in request.param:
            file.write_text(json.dumps(records) if request.param == "json" else "\n".join(map(json.dumps, records)))
        else:
            with file.open("w", newline="") as stream:
                csv.writer(stream, delimiter="," if request.param == "csv" else "\t").writerows([header, *rows])
        return file

    return save


def test_a_template_joins_columns_whose_values_are_only_text(table):
    file = table(["id", "Question", "context", "answer"], [["1", "Who?", "{answer} {0}", "Ann"], ["2", "", "", "Bo"]])
    templates = "{{{target_language}}} {question} | {context}", "{answer}!"
    assert read(file, templates=templates) == [("{de} Who? | {answer} {0}", "Ann!"), ("", "Bo!")]
    assert read(file, "en", "answer", ("{id}: {Question}", ""))[0] == ("1: Who?", "Ann")
    assert read(file, "", "en", ("", "{question} {answer}"))[0] == ("", "Who? Ann")
    with pytest.raises(UserError, match=r"no 'de'.*--target_language"):
        read(file, templates=("{question}", ""))


@pytest.mark.parametrize("field", ["qestion", "question.__class__", "question[0]", "9"])
def test_an_unknown_column_is_refused_with_the_files_columns(table, field):
    file = table(["question", "answer"], [["Who?", "Ann"]])
    message = refusal("corpus", f"--data={file}", f"--source_template={{{field}}}", "--target_language=answer")
    assert "no such column. Its columns are: question, answer" in message


@pytest.mark.parametrize("template", ["{", "{}", "{a!r}", "{a:>99}", "plain", "{source_language}"])
def test_a_malformed_template_is_refused(template):
    assert "Write each column as {NAME}" in refusal("corpus", "--data=toy:test", f"--source_template={template}")


def test_a_frame_is_left_to_the_tokenizer(table):
    frame = "translate {source_language} to {target_language}: {source} {{end}}"
    assert [is_frame(one) for one in (frame, "", "{source} {1}", "{target}")] == [True, False, False, False]
    assert parts(frame, Languages("en", "de")) == ["translate en to de: ", " {end}"]
    name = str(table(["en", "de"], PAIRS))
    framed, plain = (open_corpus(name, Languages("en", "de"), templates=(one, "")) for one in (frame, ""))
    assert (list(framed), framed.fingerprint()) == (PAIRS, plain.fingerprint())


def test_a_joining_template_is_part_of_the_fingerprint(table):
    name = str(table(["en", "de", "note"], [(*pair, "a note") for pair in PAIRS]))
    every = [("", ""), ("{source} {note}", ""), ("{note} {source}", ""), ("", "{target}.")]
    prints = [repr(open_corpus(name, Languages("en", "de"), templates=one).fingerprint()) for one in every]
    assert len(set(prints)) == len(every)


@pytest.mark.parametrize(
    ("languages", "templates"),
    [
        (("en", "de"), ("{1} {3}", "")),
        (("en", "2"), ("{1} {3}", "")),
        (("lemma", "form"), ("{1} {3}", "{2}")),
        (("en", "de"), ("{source} {3}", "")),
    ],
)
def test_a_template_numbers_the_columns_of_a_file_with_no_header(tmp_path, languages, templates):
    pairs = read(write(tmp_path, "forms.tsv", FORMS), *languages, templates)
    assert pairs == [("go V;PST", "went"), ("go V;PRS;3", "goes"), ("see V;PST", "saw")]


def test_no_column_is_left_out_or_chosen_in_silence(tmp_path):
    data = f"--data={write(tmp_path, 'forms.tsv', FORMS)}"
    assert "columns of text are not read: 3." in call("corpus", data).err
    assert "--source_template='{1} {3}'" in refusal("corpus", data, "--source_language=1+3", "--target_language=2")
    for flag in ("--source_template={1}", "--source_language=3"):
        assert "Give the number of the target's" in refusal("corpus", data, flag)
    headed = write(tmp_path, "headed.tsv", f"lemma\tform\ttags\n{FORMS}")
    assert read(headed, "en", "form", ("{1} {3}", ""))[0] == ("go V;PST", "went")


def test_text_that_is_no_table_has_only_its_sides(tmp_path):
    write(tmp_path, "c.en", "Low tide\n"), write(tmp_path, "c.de", "Ebbe\n")
    assert read(tmp_path / "c", templates=("", "{source} = {target}")) == [("Low tide", "Low tide = Ebbe")]
    for name in (tmp_path / "c", "toy:test", f"{tmp_path}/c.en+c.de"):
        with pytest.raises(UserError, match="is not a table"):
            read(name, templates=("{source} {note}", ""))


def test_a_template_serves_every_direction(table, tmp_path):
    directions, templates = [Languages("en", "de"), Languages("de", "en")], ("{target_language} {note}: {source}", "")
    file = table(["en", "de", "note"], [(*PAIRS[0], "sea")])
    corpora = open_in_directions(str(file), directions, templates=templates)
    assert [list(one) for one in corpora] == [
        [("de sea: The tide is low.", "Es ist Ebbe.")],
        [("en sea: Es ist Ebbe.", "The tide is low.")],
    ]
    nameless = write(tmp_path, "n.tsv", "source\ttarget\tnote\nLow\tEbbe\tsea\n")
    with pytest.raises(UserError, match="does not name its languages"):
        list(open_in_directions(str(nameless), directions, templates=templates)[0])


def test_a_template_reaches_beside_a_translation_field_and_past_a_missing_one(tmp_path):
    records = [{"translation": {"en": "a", "de": "b"}, "domain": "law"}, {"translation": {"en": "c", "de": "d"}}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "t.parquet")
    for file in (tmp_path / "t.parquet", write(tmp_path, "t.json", json.dumps(records))):
        assert read(file, templates=("{domain}:{source}", "")) == [("law:a", "b"), (":c", "d")]


@pytest.mark.parametrize("languages", [("instruction", "output"), ("instruction", "de"), ("en", "de")])
def test_an_input_follows_its_instruction(table, languages):
    file = table(
        ["instruction", "input", "output"], [["Shorten it.", "Very far", "Far"], ["Name a sea.", "", "Baltic"]]
    )
    assert read(file, *languages) == [("Shorten it.\n\nVery far", "Far"), ("Name a sea.", "Baltic")]
    assert read(file, "input", "output")[0] == ("Very far", "Far")


def test_known_names_are_read_and_unread_text_is_named(table):
    file = table(["n", "prefix", "input_text", "target_text"], [(str(n), "do", *pair) for n, pair in enumerate(PAIRS)])
    assert "columns of text are not read: prefix." in call("corpus", f"--data={file}").err
    assert read(file) == PAIRS
    assert read(file, templates=("{prefix}: {source}", ""))[0] == ("do: The tide is low.", "Es ist Ebbe.")


def test_a_column_that_is_asked_for_by_name_is_read_beside_a_known_one(table):
    assert read(table(["source", "target", "edited"], [(s, "raw", t) for s, t in PAIRS]), "en", "edited") == PAIRS


@pytest.mark.parametrize(
    ("row", "advice"),
    [("{2}\t{0}\t{1}", "=2 --target_language=3"), ("{0}\t{2}\t{1}", "=1 --target_language=3"),
     ("{2}\tweb\t{0}\t{1}", "=3 --target_language=4"), ("to German\t{0}\t{1}", "=2 --target_language=3")],
)  # fmt: skip
def test_a_column_of_labels_is_not_taken_for_sentences(tmp_path, row, advice):
    rows = [row.format(*pair, label) for pair, label in zip(PAIRS, ["sea", "farm", "travel"], strict=True)]
    assert advice in refusal("corpus", "--data", write(tmp_path, "c.tsv", "\n".join(rows)))


def test_a_header_of_unknown_names_is_not_taken_for_a_pair(tmp_path):
    file = write(tmp_path, "c.csv", "story,question,answer\n" + "".join(f"{s},{t},So {s}\n" for s, t in PAIRS))
    assert "1: 'story', 2: 'question'" in refusal("corpus", f"--data={file}")


@pytest.mark.parametrize(
    "codes",
    [{"lp": "en-de_DE"}, {"LP": "EN-DE"}, {"lang_pair": "eng_Latn-deu_Latn"}, {"src_lang": "en", "tgt_lang": "German"}],
)
def test_the_languages_that_rows_name_are_believed(table, codes):
    file = table([*codes, "source", "target"], [(*codes.values(), *pair) for pair in PAIRS])
    assert read(file) == read(file, "source", "target") == PAIRS
    assert read(file, "de", "en") == TURNED
    assert read(file, "", "en") == [("", source) for source, _ in PAIRS]
    assert "has no rows in en-fr. It has: " in refusal("corpus", f"--data={file}", "--target_language=fr")
    directions = [Languages("en", "de"), Languages("de", "en"), Languages("en", "fr")]
    assert [list(one) for one in open_in_directions(str(file), directions)] == [PAIRS, TURNED, []]


def test_rows_in_other_languages_are_skipped_and_counted(table):
    file = table(["lp", "source", "target"], [("en-de", *PAIRS[0]), ("en-fr", "Yes", "Oui"), ("de-en", *TURNED[1])])
    assert "1 rows are in other languages" in call("corpus", f"--data={file}").err
    assert read(file) == PAIRS[:2]


def test_another_language_never_stands_in(table):
    file = table(["english", "minangkabau", "indonesian"], [("Thank you.", "Tarimo kasih.", "Terima kasih.")])
    assert "has no 'ms'" in refusal("corpus", f"--data={file}", "--target_language=ms")
