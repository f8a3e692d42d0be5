"""BERTScore and COMET against their equations. benchmarks/metric_parity.py sets them against their own packages."""

import json
import os
import pickle

import jax
import numpy as np
import pytest
import scipy.special

import transformer
from tests.support.commands import call, metrics, refusal
from tests.support.configs import tiny_config
from tests.support.published import PAIRS, random_tensors, write_model
from transformer.evaluation.references import References
from transformer.learned import comet, encoder
from transformer.model.masks import mask_between

SOURCES, RIGHT = (list(side) for side in zip(*PAIRS[:4], strict=True))
GIVEN = [RIGHT[0], RIGHT[2], "Hund", RIGHT[3][:9]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("metric") / "xlmr", "xlmr")


@pytest.fixture(scope="module")
def layers_of(folder):
    """Each text by itself, through the imported model."""
    transformer.import_model(folder, folder.parent / "ours")
    run = transformer.load(folder.parent / "ours")

    @jax.jit
    def read(model, source):
        outputs = [model.embedding(source, "source")]
        for layer in model.encoder.layers:
            outputs.append(layer(outputs[-1], mask_between(source, source)))
        return outputs

    def of(text):
        ids = run.tokenizer.framed([text], "source")
        return np.array(read(run.module, transformer.Sequences.of(ids, 96)))[:, 0, : len(ids[0])]

    return of


@pytest.mark.parametrize("layer", [1, 2])
def test_bertscore_is_the_f1_of_greedy_matching(layer, folder, layers_of):
    def expected(given, right):
        a, b = ([x / np.linalg.norm(x) for x in layers_of(text)[layer]] for text in (given, right))
        precision, recall = (np.mean([max(x @ y for y in two) for x in one[1:-1]]) for one, two in ((a, b), (b, a)))
        return 200 / (1 / precision + 1 / recall)

    metric = transformer.load_metric(f"bertscore:{folder}" + "@1" * (layer == 1))
    np.testing.assert_allclose(metric(GIVEN, RIGHT), list(map(expected, GIVEN, RIGHT)), atol=1e-3)
    assert metric(["", " Hund "], ["Hund", "Hund"]) == pytest.approx([0, 100], abs=1e-3)


def test_each_distinct_text_is_read_once_and_a_long_one_whole(folder, monkeypatch):
    read, vectors = [], encoder.Encoder.vectors
    monkeypatch.setattr(
        encoder.Encoder, "vectors", lambda self, texts, mix: read.extend(texts) or vectors(self, texts, mix)
    )
    metric, long = transformer.load_metric(f"bertscore:{folder}"), "Ein Hund rennt. " * 20
    metric(["ab", "ba", "ab"], ["ba", "ba", "bb"])
    metric(["bb"], ["aa"])
    assert sorted(read) == ["aa", "ab", "ba", "bb"]
    same, other_end = metric([long + "xxx", long + "yyy"], [long + "xxx"] * 2)
    assert same == pytest.approx(100, abs=1e-3) and other_end < same - 1e-3


def test_past_its_memory_the_oldest_texts_are_forgotten(monkeypatch):
    monkeypatch.setattr(encoder, "_REMEMBERED_BYTES", 16)
    asked = []
    known = encoder.Remembered("", lambda texts: asked.append(texts) or [np.array([float(one)]) for one in texts])
    for row in (["1", "2", "3"], ["3", "1"], ["3"]):
        assert list(known.of_rows([row])) == [[[float(one) for one in row]]]
    assert asked == [["1", "2", "3"], ["1"]]


def comet_tensors(features):
    rng = np.random.default_rng(0)
    tensors = {
        f"encoder.model.{name[8:]}": x for name, x in random_tensors("xlmr").items() if name.startswith("roberta.")
    }
    shapes = {"0.weight": (8, features * 16), "0.bias": (8,), "3.weight": (1, 8), "3.bias": (1,)}
    tensors |= {f"estimator.ff.{name}": rng.normal(0, 0.2, shape) for name, shape in shapes.items()}
    tensors |= {f"layerwise_attention.scalar_parameters.{n}": np.array([x]) for n, x in enumerate([-1.0, 0.7, 0.3])}
    return {
        name: x.astype(np.float32) for name, x in (tensors | {"layerwise_attention.gamma": np.array([1.5])}).items()
    }


@pytest.mark.parametrize(
    ("features", "settings", "shares"),
    [
        (6, {"layer_transformation": "sparsemax", "layer_norm": False}, [0, 0.7, 0.3]),
        (4, {"final_activation": "Sigmoid"}, scipy.special.softmax([-1.0, 0.7, 0.3])),
    ],
)
def test_comet_is_a_network_over_the_means_of_mixed_layers(features, settings, shares, folder, layers_of):
    tensors = comet_tensors(features)

    def vector(text):
        layers = [(x - x.mean()) / x.std() if settings.get("layer_norm", True) else x for x in layers_of(text)]
        return 1.5 * np.tensordot(shares, layers, 1).mean(0)

    def expected(*texts):
        h, s, r = map(vector, texts)
        x = np.hstack([h, r, h * r, abs(h - r), h * s, abs(h - s)] if features == 6 else [h, s, h * s, abs(h - s)])
        x = np.tanh(tensors["estimator.ff.0.weight"] @ x + tensors["estimator.ff.0.bias"])
        (score,) = tensors["estimator.ff.3.weight"] @ x + tensors["estimator.ff.3.bias"]
        return 100 * (score if features == 6 else scipy.special.expit(score))

    readers = {name: (lambda x=x: x, "", x.ndim) for name, x in tensors.items()}
    scorer = comet.estimator("tiny", settings | {"pretrained_model": str(folder)}, readers)
    assert scorer.needs_references == (features == 6)
    found = scorer.each(GIVEN, References([RIGHT] * (features == 6), "de", SOURCES))
    np.testing.assert_allclose(found, list(map(expected, GIVEN, SOURCES, RIGHT)), atol=2e-3)
    with pytest.raises(transformer.UserError, match="--source"):
        scorer.each(GIVEN, References([RIGHT], "de"))
    with pytest.raises(transformer.UserError, match="CometKiwi"):
        comet.estimator("tiny", {"sent_layer": "mix"}, readers)


@pytest.fixture
def files(tmp_path):
    for name, lines in {"hypothesis": GIVEN, "reference": RIGHT, "source": SOURCES}.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    return [f"--{name}={tmp_path / name}" for name in ("hypothesis", "source", "reference")]


def test_the_commands_report_it_under_the_name_before_the_colon(folder, files, tmp_path):
    name = f"bertscore:{folder}"
    scores = json.loads(call("bleu", *files, f"--metrics=chrf,BERTScore:{folder}", "--json").out)
    assert scores["bertscore"] == pytest.approx(np.mean(transformer.load_metric(name)(GIVEN, RIGHT)))
    assert scores["signatures"]["bertscore"].startswith(f"model:{folder}|layer:2")
    compared = transformer.compare(
        [tmp_path / "hypothesis", tmp_path / "reference"], references=tmp_path / "reference", metric=name
    )
    assert [row["score"] for row in compared.rows] == pytest.approx([scores["bertscore"], 100], abs=1e-3)
    assert compared.rows[1]["p_test_set"] < 0.2 and "BERTScore" in compared.table()
    assert "needs a model" in refusal("bleu", *files, "--metrics=bertscore")
    assert "layers 1 to 2" in refusal("bleu", *files, f"--metrics={name}@3")
    assert "Keep one" in refusal("bleu", *files, f"--metrics={name},{name}@1")
    assert "--reference" in refusal("bleu", *files[:2], f"--metrics={name}")
    assert "BERT, RoBERTa or XLM-R" in refusal(
        "bleu", *files, f"--metrics=bertscore:{write_model(tmp_path / 't5', 't5')}"
    )


@pytest.mark.slow
def test_it_chooses_checkpoints_and_outputs_and_is_a_reward(folder, tmp_path):
    name = f"bertscore:{folder}"
    config = tiny_config(data__valid="holdout:4", train__eval_every=3, train__best_by=name, train__reward=name)
    config.train.objective, config.train.options = "grpo", {"prompts": 2, "samples": 2}
    results = transformer.train(config, tmp_path)
    assert results["valid"]["bertscore"] == pytest.approx(
        max(line.get("valid_bertscore", 0) for line in metrics(tmp_path))
    )
    assert transformer.compare(tmp_path, metric="bertscore").rows[0]["score"] == results["valid"]["bertscore"]
    (ranked,) = transformer.load(tmp_path).nbest(SOURCES[:1], 3, strategy="mbr", samples=3, utility=name)
    texts, metric = [one.text for one in ranked], transformer.load_metric(name)
    assert [one.score for one in ranked] == pytest.approx([np.mean(metric([one] * 3, texts)) for one in texts], abs=0.1)


@pytest.mark.slow
def test_a_comet_checkpoint_is_read_without_running_its_code(folder, files, tmp_path):
    torch = pytest.importorskip("torch")
    (tmp_path / "model/checkpoints").mkdir(parents=True)
    weights = {name: torch.tensor(x) for name, x in comet_tensors(4).items()}
    saved = {"state_dict": weights, "hyper_parameters": {"pretrained_model": str(folder)}}
    torch.save(saved, tmp_path / "model/checkpoints/model.ckpt")
    scores = json.loads(call("bleu", *files[:2], f"--metrics=comet:{tmp_path}/model", "--json").out)
    readers = {name: (x.numpy, "", x.ndim) for name, x in weights.items()}
    assert scores["comet"] == comet.estimator("", saved["hyper_parameters"], readers).score(
        GIVEN, References([], "", SOURCES)
    )

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(saved | {"callbacks": Code()}, tmp_path / "code.ckpt", pickle_module=pickle)
    assert "Nothing in it was run" in refusal("bleu", *files[:2], f"--metrics=comet:{tmp_path}/code.ckpt")
    assert not (tmp_path / "ran").exists()
