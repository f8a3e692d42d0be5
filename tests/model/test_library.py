"""The model as a plain Flax module, through public names alone."""

import sys

import jax
import numpy as np
import pytest
from flax import nnx

import transformer
from tests.support.configs import tiny_config
from tests.support.models import decode_step, empty_cache


@pytest.mark.slow
def test_the_module_takes_lists_of_ids_and_decoding_leaves_it_as_it_was():
    model = transformer.Transformer(transformer.ModelConfig.of(tiny_config()), 11, 8, rngs=nnx.Rngs(0))
    source, target = transformer.Sequences.of([[5, 6, 7], [8]]), transformer.Sequences.of([[1, 9], [1, 4, 4]])
    logits = nnx.jit(lambda model, source, target: model.head(model(source, target)))
    assert not np.allclose(logits(model, source, target), logits(model, source, target))

    model.eval()
    before = logits(model, source, target)
    alone = logits(model, transformer.Sequences.of([[8]], 3), transformer.Sequences.of([[1, 4, 4]]))
    assert before.shape == (2, 3, 11)
    np.testing.assert_allclose(before[1], alone[0], atol=1e-5)

    @jax.jit
    def decode_and_pass(source, target):
        first, zeros = target.tokens[:, :1], 0 * target.tokens[:, :1]
        step, _ = decode_step(model, empty_cache(model, source, 2, 1, 4), first, zeros, zeros[:, 0])
        return step, model.head(model(source, target))

    step, after = decode_and_pass(source, target)
    np.testing.assert_allclose(after, before, atol=1e-5)
    np.testing.assert_allclose(step, before[:, :1], atol=1e-5)


def test_a_run_gives_its_module_and_its_tokenizer(translator):
    tokenizer, pair = translator.tokenizer, ("The dog sees the cat.", "Der Hund sieht die Katze.")
    assert tokenizer.decode(tokenizer.encode(pair[0])) == pair[0]
    assert tokenizer.encode(list(pair)) == [tokenizer.encode(text) for text in pair]
    source, (labels,) = tokenizer.framed(pair[:1], "source"), tokenizer.framed(pair[1:], "target")
    inputs = transformer.Sequences.of(source), transformer.Sequences.of([[tokenizer.start, *labels[:-1]]])
    logits = nnx.jit(lambda model: model.head(model(*inputs)))(translator.module)
    log_probability = jax.nn.log_softmax(logits)[0, np.arange(len(labels)), np.array(labels)].sum()
    assert log_probability == pytest.approx(translator.score([pair])[0].log_probability, abs=1e-4)


@pytest.mark.parametrize("sentences", [[], [5, 6], ["a dog"], [[1.5]]])
def test_what_is_not_lists_of_ids_is_refused(sentences):
    with pytest.raises(transformer.UserError, match="token ids for each sentence"):
        transformer.Sequences.of(sentences)


def test_the_library_finds_a_module_here_and_leaves_the_path_as_it_was(tmp_path, monkeypatch):
    (tmp_path / "lies_here.py").write_text("from transformer import EncoderLayer as Layer")
    monkeypatch.chdir(tmp_path)
    path, config = list(sys.path), transformer.ModelConfig.of(tiny_config(model__encoder_layer="lies_here:Layer"))
    nnx.eval_shape(lambda: transformer.Transformer(config, 11, 8, rngs=nnx.Rngs(0)))
    assert sys.path == path
