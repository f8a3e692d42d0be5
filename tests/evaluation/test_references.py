import json

import pytest

from tests.support.commands import call, refusal

PAIRS = [("The dog runs across the field.", "Der Hund läuft über das Feld."), ("We eat at six.", "Wir essen um sechs.")]


def table(row, header=""):
    return header + "".join(row.format(*pair, number) + "\n" for number, pair in enumerate(PAIRS))


def records(*keys):
    return "".join(json.dumps(dict(zip(keys, pair[-len(keys) :], strict=True))) + "\n" for pair in PAIRS)


@pytest.fixture
def command(tmp_path):
    def write(name, text, language=""):
        (tmp_path / "output").write_text(table("{1}"))
        (tmp_path / name).write_text(text)
        files = f"--hypothesis={tmp_path / 'output'}", f"--reference={tmp_path / name}"
        return ["bleu", *files, "--metrics=exact_match", "--json", *[f"--target_language={language}"] * bool(language)]

    return write


@pytest.mark.parametrize(
    ("name", "text", "language"),
    [
        ("r.tsv", table("{0}\t{1}"), ""),
        ("r.tsv", table("{0}\t{1}"), "de"),
        ("r.tsv", table("{0};{1}"), ""),
        ("r.txt", table("{0}\t{1}"), ""),
        ("r.tsv", table("{1}\t{0}"), "1"),
        ("r.tsv", table("{2}\t{0}\t{1}"), ""),
        ("r.tsv", table("{1}"), ""),
        ("r.csv", table('"{1}"'), ""),
        ("r.csv", table("{1},{0}", "German,English\n"), "de"),
        ("r.csv", table("{1};{0}", "target;source\n"), "de"),
        ("r.csv", table("{2},{0},{1}", "id,article,highlights\n"), "highlights"),
        ("r.jsonl", records("source", "target"), ""),
        ("r.jsonl", records("text", "summary"), "summary"),
        ("r.jsonl", records("en", "de"), "de"),
        ("r.jsonl", records("text"), "text"),
        ("r.jsonl", records("target"), "target"),
        ("r.xml", "<d>" + table('<doc><ref lang="gsw"><seg id="1">{1}</seg></ref></doc>') + "</d>", ""),
    ],
)
def test_a_tables_target_is_the_reference(command, name, text, language):
    result = call(*command(name, text, language))
    assert result.status == 0, result.err
    assert json.loads(result.out)["exact_match"] == 100


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.jsonl", records("dialogue", "summary")),
        ("r.jsonl", records("text", "summary")),
        ("r.csv", table("{0},{1}", "en,de\n")),
        ("r.csv", table("{0},{1}", "article,highlights\n")),
        ("r.xml", '<d><doc><ref lang="de"/><ref lang="fr"/></doc></d>'),
    ],
)
def test_a_table_with_no_clear_target_is_refused(command, name, text):
    assert "--target_language" in refusal(*command(name, text))


def test_a_table_is_not_scored_as_a_systems_output(command, tmp_path):
    arguments = command("r.txt", table("{1}"))
    (tmp_path / "output").write_text(table("{0}\t{1}"))
    assert "is a table" in refusal(*arguments)
