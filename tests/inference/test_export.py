import re
from pathlib import Path

import ctranslate2
import numpy as np
import pytest

import transformer
from tests.support.commands import call, refusal
from tests.support.models import (
    VARIANTS,
    log_probabilities,
    model_def_of,
    one_a_row,
    random_model,
    random_pairs,
    weights_of,
    with_model,
)
from transformer.corpora.languages import Languages
from transformer.corpora.toy import read_toy
from transformer.pretrained.ctranslate2_export import export


def with_random_model(translator, **model):
    return with_model(translator, *random_model(translator.tokenizer.size, **model))


def test_the_docs_serving_code_gives_our_greedy_output(trained, translator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert call("export", f"--workdir={trained}", "--output=exported").status == 0
    page = (Path(__file__).parents[2] / "docs/decoding.md").read_text()
    exec(re.search(r"```python\n(import ctranslate2.*?)```", page, re.DOTALL)[1], served := {})
    sources = [source for source, _ in read_toy("test", Languages("en", "de"))[:16]]
    # The length limits differ, so only translations that end by themselves compare.
    ours = zip(sources, translator.nbest(sources, 1, beam_size=1), strict=True)
    ended = {source: best.text for source, [best] in ours if best.pieces[-1] == "</s>"}
    assert len(ended) > 10
    assert served["translate"](list(ended)) == list(ended.values())
    assert "new or empty folder" in refusal("export", f"--workdir={trained}", "--output=exported")


@pytest.mark.parametrize(
    "model",
    [
        VARIANTS["paper"],
        pytest.param(VARIANTS["biased-plain"], marks=pytest.mark.slow),
        pytest.param(VARIANTS["learned-dot-gelu"], marks=pytest.mark.slow),
        pytest.param({"positions": "rotary", "d_k": 6, "d_v": 6}, marks=pytest.mark.slow),
        VARIANTS["decoder-only"],
        pytest.param(VARIANTS["published"], marks=pytest.mark.slow),
        pytest.param({"positions": "fairseq", "position_offset": 2}, marks=pytest.mark.slow),
        VARIANTS["rms-swiglu-grouped"] | {"qk_norm": False},
        pytest.param(VARIANTS["rms-swiglu-grouped"] | {"num_encoder_layers": 0}, marks=pytest.mark.slow),
        VARIANTS["relative-geglu-lora"] | {"lora_rank": 0},
    ],
)
def test_ctranslate2_gives_our_log_probabilities(translator, tmp_path, model):
    random = with_random_model(translator, **model)
    export(random, tmp_path)
    model_def, weights = model_def_of(random), weights_of(random)
    batch = one_a_row(random_pairs(model_def, [(7, 7)]), 7)
    expected = log_probabilities(model_def, weights, batch)[0, np.arange(7), batch.labels[0]]
    target = random.tokenizer.pieces(batch.labels[0].tolist())
    if batch.source is None:
        (scored,) = ctranslate2.Generator(str(tmp_path)).score_batch([["</s>", *target]])
    else:
        source = random.tokenizer.pieces(batch.source.tokens[0, :-1].tolist())
        (scored,) = ctranslate2.Translator(str(tmp_path)).score_batch([source], [target[:-1]])
    np.testing.assert_allclose(scored.log_probs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("rms-swiglu-grouped", "model.qk_norm"),
        ("rotary-additive", "model.attention"),
        ("prefix-attention", "model.prefix_attention"),
        ("odd-shapes", "model.d_v"),
        ("own-attention", "model.attention"),
    ],
)
def test_what_it_cannot_express_is_refused(translator, tmp_path, name, key):
    with pytest.raises(transformer.UserError, match=key):
        export(with_random_model(translator, **VARIANTS[name]), tmp_path / "out")
    assert not list(tmp_path.iterdir())
