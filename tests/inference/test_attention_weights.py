import numpy as np
import pytest

import transformer
from tests.support.commands import call, refusal
from tests.support.models import weights_of
from transformer.inference.attention_weights import readable

SOURCE = "The big dog sees a cat."


def test_the_first_layers_weights_are_equation_1_on_the_saved_parameters(translator):
    weights = {name.removeprefix("encoder.layers.0."): np.asarray(v) for name, v in weights_of(translator).items()}
    tokens = [*translator.tokenizer.encode([SOURCE])[0], translator.tokenizer.eos]
    angles = np.arange(len(tokens))[:, None] / 10000 ** (np.arange(0, 32, 2) / 32)
    x = weights["embedding.table"][tokens] * 32**0.5 + np.stack([np.sin(angles), np.cos(angles)], -1).reshape(-1, 32)
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    x = x * weights["self_attention_residual.norm.scale"] + weights["self_attention_residual.norm.bias"]
    q, k = (
        (x @ weights[f"self_attention.{name}.kernel"]).reshape(-1, 2, 16).swapaxes(0, 1) for name in ("query", "key")
    )
    terms = np.exp(q @ k.swapaxes(1, 2) / 4)
    np.testing.assert_allclose(
        translator.attention(SOURCE)["encoder"].weights[0], terms / terms.sum(-1, keepdims=True), atol=1e-4
    )


def test_the_maps_are_of_the_models_own_translation_or_of_the_one_given(translator):
    own, given = translator.attention(SOURCE), translator.attention(SOURCE, "Ein Hund.")
    assert [own.target] == translator.translate([SOURCE])
    assert (given["cross"].queries, given["decoder"].keys) == (
        ["Ein", "Hund", ".", "</s>"],
        ["<s>", "Ein", "Hund", "."],
    )
    assert given["cross"].keys == ["The", "big", "dog", "sees", "a", "cat", ".", "</s>"]
    assert not np.triu(own["decoder"].weights, 1).any()
    for heads in own.kinds.values():
        assert heads.weights.shape == (1, 2, len(heads.queries), len(heads.keys))
        np.testing.assert_allclose(heads.weights.sum(-1), 1, atol=1e-5)


def test_a_language_model_has_only_the_decoders(language_model):
    assert list(transformer.load(language_model).attention("The dog").kinds) == ["decoder"]


def test_pieces_are_readable():
    pieces = ["▁Schnee", "ball", ",", "▁", "<0xC3>", "<0xA9>", "<0x0A>", "<0xFF>", "</s>"]
    assert readable(pieces) == ["Schnee", "·ball", ",", "␣", "é 1/2", "é 2/2", "\\n", "\ufffd", "</s>"]


@pytest.mark.slow
def test_the_command_writes_each_format(trained, tmp_path):
    starts = {"a.html": b"<!doctype", "a.PNG": b"\x89PNG", "a.svg": b"<?xml", "a.pdf": b"%PDF"}
    outputs = [f"--output={tmp_path / name}" for name in starts]
    assert call("attention", f"--workdir={trained}", f"--source={SOURCE}", "--kind=cross", *outputs).status == 0
    assert all((tmp_path / name).read_bytes().startswith(start) for name, start in starts.items())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--output=a.jpg"], "Cannot tell the format"),
        (["--output=a.png", "--source= "], "Give one sentence"),
        (["--output=a.png", "--head=0"], "from 1 to 2"),
        (["--output=a.png", "--kind=corss"], "Did you mean cross"),
        (["--output=a.html", "--layer=1"], "only for a picture"),
    ],
)
def test_mistakes(flags, words, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert words in refusal("attention", f"--workdir={trained}", f"--source={SOURCE}", *flags)
    assert not [*tmp_path.iterdir()]
