"""BERT, RoBERTa and XLM-R, against Transformers' recorded logits and its own tokenizers."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import transformer
from tests.support.commands import losses, refusal
from tests.support.published import ENCODERS, PAIRS, RECORDED, SOURCES, write_model
from transformer.config.resolving import resolve
from transformer.data.pretraining import masked_lm
from transformer.tokenizers.huggingface import open_tokenizer


def outputs(workdir):
    model, source = transformer.load(workdir).module, transformer.Sequences.of(SOURCES)
    both = jax.jit(lambda model: (model(source), model.head(model(source))))(model)
    return [np.asarray(one)[source.segments > 0] for one in both]


@pytest.mark.parametrize("name", ENCODERS)
def test_logits_and_framing_equal_transformers(name, published):
    expected = np.load(RECORDED)[f"{name}.logits"]
    np.testing.assert_allclose(outputs(published(name).workdir)[1][:, ::10], expected, atol=1e-5 * abs(expected).max())
    ours, theirs = transformer.load(published(name).workdir).tokenizer, open_tokenizer(published(name).folder)
    assert ours.framed([text := f"{PAIRS[0][0]} ☃"], "source") == [theirs(text)["input_ids"]]
    assert ours.mask == theirs.mask_token_id
    assert ours.mask not in ours.encode(f"a {theirs.mask_token} b")


def test_a_file_with_the_first_names_and_no_head_gives_the_same_vectors(published, tmp_path):
    file = write_model(tmp_path / "theirs", "bert") / "model.safetensors"
    body = {name.removeprefix("bert."): x for name, x in load_file(file).items() if name.startswith("bert.")}
    renamed = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for n, x in body.items()}
    save_file(renamed | {"pooler.dense.bias": np.zeros(16, np.float32)}, file)
    transformer.import_model(file.parent, tmp_path / "ours")
    np.testing.assert_array_equal(outputs(tmp_path / "ours")[0], outputs(published("bert").workdir)[0])
    assert "encoder-only" in refusal(
        "export", f"--workdir={tmp_path}/ours", f"--output={tmp_path}/out", "--format=huggingface"
    )


def test_masked_text_stands_between_the_models_own_tokens(published):
    run = transformer.load(published("bert").workdir)
    config, tokenizer = resolve(transformer.load_config("pretrain:masked")), run.tokenizer
    pieces = [np.array([7, 8, 9, tokenizer.eos]), np.arange(6, 36)]
    first, second = masked_lm(pieces, tokenizer, np.random.default_rng(0), config)
    assert (first.target, second.target) == ([2, 7, 8, 9, 3], [2, *range(6, 36), 3])
    assert tokenizer.mask in second.source
    assert second.weights[0] == second.weights[-1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "xlmr"])
def test_an_imported_encoder_goes_on_pre_training_and_learns_a_new_letter(name, published, tmp_path):
    (tmp_path / "book.txt").write_text("\n".join(f"{source} aжa" for source, _ in PAIRS))
    changes = {"train.init_from": published(name).workdir, "data.train": tmp_path / "book.txt", "train.steps": 30}
    changes |= {"train.batch_tokens": 384, "optimizer.learning_rate": 2e-2, "optimizer.warmup_steps": 2}
    results = transformer.train(transformer.load_config("finetune", changes), tmp_path / "run")
    assert results["valid"]["loss"] < 0.8 * losses(tmp_path / "run")[1]
    assert "unknown_tokens" not in results["valid"]
    assert transformer.load(tmp_path / "run").tokenizer.size <= 403
