"""Preferences and prompts, in the forms that TRL's datasets have."""

import json

import numpy as np
import pandas
import pytest

from tests.support.commands import call, refusal
from tests.support.configs import tiny
from transformer.corpora.languages import Languages
from transformer.corpora.prompts import has_only_prompts, open_prompts
from transformer.training.inputs import prepared


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def reply(text):
    return [{"role": "assistant", "content": text}]


FORMS = {
    "plain": {"prompt": "Who is it?", "chosen": "A dog.", "rejected": "A cat."},
    "language": {"Rejected": "A cat.", "en": "Who is it?", "Chosen": "A dog.", "score": 3},
    "input": {"input": "Who is it?", "chosen": "A dog.", "rejected": "A cat."},
    "question": {"question": "Who is it?", "chosen": reply("A dog."), "rejected": reply("A cat.")},
    "turns": {"prompt": turns("Who is it?"), "chosen": reply("A dog."), "rejected": reply("A cat.")},
    "implicit": {"chosen": turns("Who is it?", "A dog."), "rejected": turns("Who is it?", "A cat.")},
    "both": {
        "prompt": "Who is it?",
        "chosen": turns("Who is it?", "A dog."),
        "rejected": turns("Who is it?", "A cat."),
    },
}


def read(file):
    result = call("corpus", f"--data={file}")
    assert result.status == 0, result.err
    return [
        [record.get(key) for key in ("source", "target", "rejected")]
        for record in map(json.loads, result.out.splitlines())
    ]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_format_gives_the_same_preference(form, tmp_path):
    table = pandas.DataFrame([FORMS[form]] * 2)
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    if form in ("plain", "language"):
        table.to_csv(tmp_path / "a.csv", sep=";", index=False)
    for file in tmp_path.iterdir():
        assert read(file) == [["Who is it?", "A dog.", "A cat."]] * 2, file


def test_whole_texts_part_where_they_differ_and_other_histories_are_refused(tmp_path):
    (file := tmp_path / "a.jsonl").write_text(
        json.dumps({"chosen": "The sky is blue.", "rejected": "The sky is black."})
    )
    assert read(file) == [["The sky is", "blue.", "black."]]
    file.write_text(json.dumps({"chosen": turns("Who?", "A dog."), "rejected": turns("What?", "A cat.")}))
    assert "line 1: the outputs must" in refusal("corpus", f"--data={file}")


@pytest.mark.parametrize("encoder_layers", [1, 0])
def test_a_rejected_target_lies_beside_its_chosen_one(encoder_layers, tmp_path):
    rng = np.random.default_rng(0)
    records = {f"s{n}": ["c" * rng.integers(1, 20), "r" * rng.integers(1, 20)] for n in range(40)}
    faulty = {"long": ["c", "r" * 99], "blank": ["c", " "]}
    lines = [["prompt", "chosen", "rejected"], *([source, *both] for source, both in (records | faulty).items())]
    (tmp_path / "a.tsv").write_text("\n".join(map("\t".join, lines)))
    changes = {"data__task": "preference", "train__objective": "dpo", "data__vocabulary_type": "byte"}
    config = tiny(data__train=tmp_path / "a.tsv", model__num_encoder_layers=encoder_layers, **changes)
    data, found = prepared(config), {}
    assert sorted(data.dropped.values()) == [1, 1]
    loader = data.loader(config, [config.row_lengths])
    for step in range(1, 30):
        both = loader.one_epoch(step, np.arange(config.rows))
        for row in range(config.rows):
            for segment in range(1, both[0].target.segments[row].max() + 1):
                sources, targets = zip(*(sides_of(one, row, segment, data.tokenizer) for one in both), strict=True)
                assert sources[0] == sources[1] and sources[0] not in found
                found[sources[0]] = list(targets)
    assert found == records


def sides_of(batch, row, segment, tokenizer):
    is_own, labels = batch.target.segments[row] == segment, batch.labels[row]
    source = (
        batch.source.tokens[row][batch.source.segments[row] == segment]
        if batch.source
        else labels[is_own & (batch.weights[row] == 0)]
    )
    return tokenizer.decode(source.tolist()), tokenizer.decode(labels[is_own & (batch.weights[row] > 0)].tolist())


def test_an_epoch_of_prompts_has_each_as_often_as_its_weight_says(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n\nthree\n")
    (tmp_path / "b.jsonl").write_text(json.dumps({"id": 1, "prompt": "four\nlines"}))
    changes = {
        "data__task": "prompts",
        "train__objective": "grpo",
        "train__reward": "a:b",
        "train__options": {"prompts": 2},
    }
    config = tiny(data__train=f"{tmp_path}/a.txt,{tmp_path}/b.jsonl@3", data__vocabulary_type="byte", **changes)
    prompts = prepared(config).prompts(config)
    first, second = ([record[0] for step in steps for _, record in prompts(step)] for steps in ((1, 2, 3), (4, 5, 6)))
    assert sorted(first) == sorted(second) == [*["four\nlines"] * 3, "one", "three", "two"]
    assert first != second and prompts(2) == prepared(config).prompts(config)(2)


def jsonl(file, *records):
    file.write_text("\n".join(map(json.dumps, records)))
    return file


def test_no_part_of_a_record_is_lost_or_turned(tmp_path):
    file, plain = tmp_path / "a.jsonl", FORMS["plain"]
    assert "It has: chosen, query, rejected" in refusal(
        "corpus", f"--data={jsonl(file, {'query': 'Who?', 'chosen': 'A b', 'rejected': 'A c'})}"
    )
    assert read(jsonl(file, FORMS["turns"] | {"system": "Be brief."}, FORMS["turns"] | {"rejected": None})) == [
        ["system: Be brief.\nuser: Who is it?", "A dog.", "A cat."]
    ]
    assert read(jsonl(file, plain | {"lp": "de-en"}, plain | {"lp": "en-de"})) == [[*plain.values()]]
    for prompt in ("Sky?", turns("Sky?")):
        labelled = jsonl(file, {"prompt": prompt, "completion": "Green.", "label": False})
        assert "a label for each completion" in refusal("corpus", f"--data={labelled}")
    solved = jsonl(file, {"prompt": turns("1+1?"), "solution": "2"})
    assert json.loads(call("corpus", f"--data={solved}", "--target_language=solution").out)["target"] == "2"


@pytest.mark.parametrize(
    ("name", "content", "has_targets"),
    [
        ("a.txt", "A dog, too.\n", False),
        ("a.csv", 'Prompt\r\n"A dog, too."\r\n', False),
        ("a.csv", 'id,prompt\n7,"A dog, too."\n', False),
        ("a.tsv", "prompt\ttopic\nA dog, too.\tanimals\n", False),
        ("a.jsonl", '{"prompt": "A dog, too.", "text": "other"}', False),
        ("a.jsonl", '{"source": "A dog, too."}', False),
        ("a.jsonl", json.dumps({"prompt": turns("A dog, too.")}), False),
        ("a.tsv", "source\ttarget\nA dog, too.\tEin Hund.\n", True),
    ],
)
def test_prompts_are_found_in_any_form(name, content, has_targets, tmp_path):
    (tmp_path / name).write_text(content)
    (corpus,) = open_prompts(name, Languages("en", "de"), str(tmp_path))
    assert [source for source, _ in corpus] == ["A dog, too."]
    assert has_only_prompts(name, Languages("en", "de"), str(tmp_path), ("", "")) != has_targets


def test_a_table_of_only_two_outputs_is_not_taken_for_pairs(tmp_path):
    (tmp_path / "a.csv").write_text("chosen,rejected\nA dog runs.,A dog sits.\n")
    assert "It has: chosen, rejected" in refusal("corpus", f"--data={tmp_path / 'a.csv'}")
