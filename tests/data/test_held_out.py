"""How validation and test sets are read, and kept out of the training text."""

import collections
import json
from types import SimpleNamespace

import pytest

from tests.support.commands import call, refusal
from tests.support.configs import tiny
from transformer import UserError
from transformer.corpora.corpus import open_corpora
from transformer.corpora.languages import Languages
from transformer.corpora.sets import read_set
from transformer.data.splits import Splits

RUNS = [("Low tide.", "Ebbe."), ("Low tide.", "Niedrigwasser."), ("Far?", "Weit?"), ("Far?", "Fern?"), ("No.", "Nein.")]
MERGED = [("Low tide.", "Ebbe.", "Niedrigwasser."), ("Far?", "Weit?", "Fern?"), ("No.", "Nein.")]


@pytest.fixture
def splits(tmp_path):
    def of(files, **data):
        for name, rows in files.items():
            (tmp_path / name).write_text("".join("\t".join(row) + "\n" for row in rows))
        data = {"root": tmp_path, "train": "a.tsv", "valid": "", "test": ""} | data
        return Splits(tiny(**{f"data__{key}": value for key, value in data.items()}).data)

    return of


def trained_on(splits):
    dropped = collections.Counter()
    return [pair for _, pair in splits.training_pairs(dropped)], dropped


def test_sources_of_every_set_are_dropped_however_they_are_spaced(splits):
    train = [("A  café.", "x"), (" Low\u00a0tide. ", "y"), ("Far?", "z"), ("far?", "kept"), ("Ebbe.", "kept")]
    files = {
        "a.tsv": train,
        "b.tsv": [("A cafe\u0301.", "1")],
        "c.tsv": RUNS[:1],
        "d.tsv": [("Far? ", "2"), ("", "Ebbe.")],
    }
    sets = {"valid": "one=b.tsv,two=c.tsv", "test": "d.tsv"}
    assert trained_on(splits(files, **sets)) == (train[3:], {"source is in data.valid": 2, "source is in data.test": 1})
    assert trained_on(splits(files, drop_overlap=False, **sets)) == (train, {})


def test_a_test_set_that_is_all_of_the_training_text_is_refused(prepared):
    with pytest.raises(UserError, match=r"5 source is in data.test. Give data.test text .*data.drop_overlap=false"):
        prepared({"a.tsv": RUNS}, valid="", test="a.tsv")


def test_a_holdout_has_every_target_of_its_sources(splits):
    held = splits({"a.tsv": [*RUNS, ("Low  tide.", "Ebbe.")]}, valid="holdout:3")
    assert sorted(held.held_out["valid"][0].records) == sorted(MERGED)
    assert trained_on(held) == ([], {"held out": 6})


@pytest.mark.parametrize(
    ("rows", "records", "said"),
    [(RUNS, MERGED, "read as several references"), (RUNS[1:], RUNS[1:], "each of the 4 rows is a sentence of its own")],
)
def test_only_where_most_sources_come_in_runs_are_those_references(splits, capsys, rows, records, said):
    assert splits({"a.tsv": RUNS, "b.tsv": rows}, test="b.tsv").held_out["test"][0].records == records
    assert said in capsys.readouterr().err


def test_a_pair_that_is_only_repeated_stays_several_sentences(splits):
    assert splits({"a.tsv": RUNS, "b.tsv": RUNS[:1] * 3}, test="b.tsv").held_out["test"][0].records == RUNS[:1] * 3


def test_lines_of_one_sided_text_are_never_references(tmp_path):
    (tmp_path / "a.txt").write_text("One\nOne\nTwo\n")
    (text,) = read_set("", open_corpora(str(tmp_path / "a.txt"), Languages("", "en")), "")
    assert text.records == [("", "One"), ("", "One"), ("", "Two")]


def test_templates_make_every_split(splits):
    files = {"a.tsv": [("go", "went", "PST"), ("go", "goes", "PRS")], "b.tsv": [("go", "went", "PST")]}
    joined = splits(files, test="b.tsv", source_template="{1} {3}")
    assert joined.held_out["test"][0].records == [("go PST", "went")]
    assert trained_on(joined)[0] == [("go PRS", "goes")]
    assert joined.fingerprint != splits(files, test="b.tsv", source_template="{3} {1}").fingerprint


@pytest.mark.slow
def test_evaluate_joins_columns_and_reads_runs_as_references(trained, tmp_path):
    (tmp_path / "t.tsv").write_text("".join(f"{source}\t{target}\tnow\n" for source, target in RUNS))
    flags = [f"--workdir={trained}", f"--data={tmp_path}/t.tsv", "--max_tokens=2", "--json"]
    result = call("evaluate", *flags, "--source_template={1} {3}", f"--output={tmp_path}/out")
    assert "several references" in result.err and "bleu" in json.loads(result.out)
    assert "Low tide. now\nFar? now\nNo. now\n" in [file.read_text() for file in (tmp_path / "out").iterdir()]
    assert "part of the model" in refusal("evaluate", *flags, "--source_template=Say {source}")


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the library. With no commit it cannot be reached."""
    import pyarrow as pa

    state = SimpleNamespace(commit="a" * 40)

    def builder(name, config, revision):
        if not state.commit:
            raise ConnectionError("no network")
        return SimpleNamespace(hash=state.commit)

    def load(name, config, split, revision):
        table = pa.table({"en": [f"{name} {split}"], "de": [revision]})
        rows = SimpleNamespace(features=SimpleNamespace(arrow_schema=table.schema), iter=lambda _: [table])
        return SimpleNamespace(with_format=lambda _: rows)

    library = SimpleNamespace(load_dataset_builder=builder, load_dataset=load)
    monkeypatch.setattr("transformer.corpora.formats.huggingface.import_extra", lambda *_, **__: library)
    return state


def test_a_new_revision_on_the_hub_is_new_data(splits, hub):
    names = {"train": "hf:us/sea:train", "test": "hf:us/sea:test"}
    old = splits({}, **names)
    assert old.fingerprint == splits({}, **names).fingerprint
    hub.commit = "b" * 40
    assert old.fingerprint != splits({}, **names).fingerprint
    assert old.revisions == dict.fromkeys(names.values(), "a" * 40)
    assert trained_on(old)[0] == [("us/sea train", "a" * 40)]


def test_a_named_commit_needs_no_network_and_no_other_is_read_for_it(splits, hub):
    name, latest = f"hf:us/sea@{hub.commit}:train", splits({}, train="hf:us/sea:train").fingerprint
    hub.commit = ""
    assert splits({}, train=name).fingerprint == latest
    hub.commit = "b" * 40
    with pytest.raises(UserError, match=r"is of b+, not a+"):
        trained_on(splits({}, train=name))


@pytest.mark.slow
def test_with_no_network_the_librarys_own_copy_gives_the_commit(splits, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "copies")
    (tmp_path / "sea").mkdir()
    (tmp_path / "sea/train.csv").write_text("en,de\nLow tide.,Ebbe.\n")
    datasets.load_dataset(str(tmp_path / "sea"))
    (copy,) = (file.parent for file in tmp_path.glob("copies/sea/*/*/*/dataset_info.json"))
    copy.rename(copy.with_name("a" * 40))
    (tmp_path / "copies/sea").rename(tmp_path / "copies/us___sea")
    offline = splits({}, train="hf:us/sea:train")
    assert (offline.revisions, trained_on(offline)[0]) == ({"hf:us/sea:train": "a" * 40}, RUNS[:1])
