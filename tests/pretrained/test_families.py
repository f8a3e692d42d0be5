"""Every family against Transformers' recorded logits and its own tokenizers."""

import dataclasses
import json

import ctranslate2
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import transformer
from tests.support.commands import call, losses, refusal
from tests.support.models import VARIANTS, random_model
from tests.support.published import (
    CONFIGS,
    DECODERS,
    EVERY_CONFIG,
    PAIRS,
    RECORDED,
    SOURCES,
    TARGETS,
    random_tensors,
    write_model,
)
from transformer.data.batch import Sequences
from transformer.pretrained.families.registry import family_of
from transformer.pretrained.tokenizer_export import as_their_tokenizer
from transformer.runs.workdir import Workdir
from transformer.tokenizers.huggingface import open_tokenizer

CODES = {
    "mbart": ("en_XX", "fr_XX"),
    "mbart50": ("en_XX", "fr_XX"),
    "m2m100": ("en", "fr"),
    "nllb": ("eng_Latn", "fra_Latn"),
}


def packed_and_padded(sentences):
    """Both in the first row, then each in a row of its own."""
    alone, both = Sequences.of(sentences, 10), Sequences.of([sentences[0] + sentences[1]], 10)
    is_second = both.positions >= len(sentences[0])
    both = Sequences(both.tokens, both.positions - is_second * len(sentences[0]), both.segments + is_second)
    return jax.tree.map(lambda *rows: jax.numpy.concatenate(rows), both, alone)


@pytest.mark.parametrize("name", EVERY_CONFIG)
def test_logits_equal_transformers_with_packing_and_with_padding(name, published):
    ensemble = transformer.load(published(name).workdir).live.ensemble
    source, target = None if name in DECODERS else packed_and_padded(SOURCES), packed_and_padded(TARGETS)
    logits = jax.jit(lambda ensemble: [model.head(model(source, target)) for model in ensemble.models()])(ensemble)[0]
    expected = np.tile(np.load(RECORDED)[f"{name}.logits"], (2, 1))
    np.testing.assert_allclose(np.asarray(logits)[target.segments > 0, ::10], expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("name", EVERY_CONFIG)
def test_export_gives_every_tensor_back_and_imports_as_the_same_run(name, published, tmp_path):
    workdir = published(name).workdir
    assert call("export", f"--workdir={workdir}", f"--output={tmp_path}/out", "--format=huggingface").status == 0
    exported = load_file(tmp_path / "out/model.safetensors")
    for key, tensor in random_tensors(name).items():
        np.testing.assert_allclose(
            exported[key], tensor, atol=3e-7 * ("gemma" in name), rtol=0
        )  # It adds 1 to its norms.
    transformer.import_model(tmp_path / "out", tmp_path / "again")
    first, second = (json.loads((folder / "config.json").read_text()) for folder in (workdir, tmp_path / "again"))
    assert first["model"] == second["model"]
    assert first["decode"] | {"max_tokens": 0} == second["decode"] | {"max_tokens": 0}


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "gpt2"])
def test_text_is_framed_as_their_tokenizer_frames_it(name, published):
    model, theirs = transformer.load(published(name).workdir), open_tokenizer(published(name).folder)
    (source, target), is_multilingual = PAIRS[0], name in (*CODES, "marian")
    ours = (model.directed("English", "fr") if is_multilingual else model).tokenizer
    if name in CODES:
        theirs.src_lang, theirs.tgt_lang = CODES[name]
    expected = theirs(">>fra<<" * (name == "marian") + source, text_target=target)
    assert ours.framed([source], "source") == [expected["input_ids"]]
    (labels,) = ours.framed([target], "target")
    assert [*labels, *[ours.start] * (name == "mbart")] == expected["labels"]
    assert ours.decode(labels) == theirs.decode(expected["labels"], skip_special_tokens=True)
    assert not {ours.eos, theirs.pad_token_id} & set(ours.encode("a </s> b <pad>", "source"))


def test_a_language_that_the_model_lacks_is_refused_with_those_it_has(published, tmp_path):
    (tmp_path / "in.txt").write_text("A dog.\n")
    translate = ["translate", f"--input={tmp_path}/in.txt"]
    assert "zul_Latn" in refusal(*translate, f"--workdir={published('nllb').workdir}", "--target_language=tlh")
    assert "zho_Hans and zho_Hant" in refusal(
        *translate, f"--workdir={published('nllb').workdir}", "--target_language=zh"
    )
    assert "is en-de" in refusal(*translate, f"--workdir={published('t5').workdir}", "--target_language=fr")


def test_every_script_and_standard_variety_is_found_by_its_usual_code(published):
    model = transformer.load(published("nllb").workdir)
    codes = {
        "ja": "jpn_Jpan",
        "el": "ell_Grek",
        "ar": "arb_Arab",
        "fa": "pes_Arab",
        "ast": "ast_Latn",
        "zh-Hant": "zho_Hant",
    }
    assert {name: model.directed(target_language=name).tokenizer.codes["target"] for name in codes} == codes


def test_score_directs_the_model_to_the_corpuss_language(published, tmp_path):
    (tmp_path / "c.tsv").write_text("en\tast\nA dog.\tUn perru.\n")
    workdir = published("nllb").workdir
    scored = call("score", f"--workdir={workdir}", f"--data={tmp_path}/c.tsv", "--target_language=ast").out
    asturian, german = (
        transformer.load(workdir).score([("A dog.", "Un perru.")], target_language=x) for x in ("ast", "de")
    )
    assert json.loads(scored)["log_probability"] == asturian[0].log_probability != german[0].log_probability


def test_a_model_that_names_its_target_keeps_it_through_import_and_export(published, tmp_path):
    tags = transformer.load(published("mbart").workdir).tokenizer.languages
    transformer.import_model(
        write_model(tmp_path / "ro", "mbart", decoder_start_token_id=tags["ro_RO"]), tmp_path / "ours"
    )
    model = transformer.load(tmp_path / "ours")
    assert (model.config.data.direction, model.tokenizer.start) == ("en-ro", tags["ro_RO"])
    assert call("export", f"--workdir={tmp_path}/ours", f"--output={tmp_path}/out").status == 0
    assert open_tokenizer(tmp_path / "out/tokenizer").tgt_lang == "ro_RO"
    tags = Workdir(published("mbart50").workdir).read_tokenizer().languages
    to_english = write_model(tmp_path / "en", "mbart50", forced_bos_token_id=tags["en_XX"])
    assert "--source_language" in refusal("import", f"--model={to_english}", f"--workdir={tmp_path}/refused")


def test_a_picture_labels_bytes_in_disguise_as_text(published):
    maps = transformer.load(published("bart").workdir).attention("a b", "c")
    assert maps["cross"].keys == ["<s>", "a", "␣", "·b", "</s>"]


def test_a_translation_starts_with_its_language_and_keeps_the_limits(published):
    model = transformer.load(published("nllb").workdir)
    options = {"target_language": "fr", "min_tokens": 7, "max_tokens": 8, "force_last": True, "no_repeat_ngram": 1}
    [[best]] = model.nbest(["A dog."], 1, **options)
    assert (best.pieces[0], best.pieces[-1], len(set(best.pieces))) == ("fra_Latn", "</s>", 8)
    assert "fra_Latn" not in best.text


@pytest.mark.parametrize(
    "name", ["flan", "mbart", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bart", "marian", "nllb"))]
)
def test_ctranslate2_gives_our_scores(name, published, tmp_path):
    assert call("export", f"--workdir={published(name).workdir}", f"--output={tmp_path}").status == 0
    model = transformer.load(published(name).workdir)
    source, target = (
        model.tokenizer.framed([text], side)[0] for text, side in zip(PAIRS[0], ("source", "target"), strict=True)
    )
    (scored,) = ctranslate2.Translator(str(tmp_path)).score_batch(
        [model.tokenizer.pieces(source)], [model.tokenizer.pieces(target[:-1])]
    )
    assert sum(scored.log_probs) == pytest.approx(model.score(PAIRS[:1])[0].log_probability, rel=1e-4)


@pytest.mark.slow
def test_an_imported_model_is_fine_tuned_with_its_prefix_compared_and_exported(published, tmp_path):
    transformer.import_model(published("t5").folder, tmp_path / "t5", source_prefix="to German. ")
    data = {"data.train": "toy:valid", "data.valid": "", "data.max_length": 64, "train.batch_tokens": 256}
    run = {"train.init_from": tmp_path / "t5", "train.steps": 8, "train.patience": 0, "optimizer.warmup_steps": 1}
    transformer.train(
        transformer.load_config("finetune", data | run | {"optimizer.learning_rate": 0.05}), tmp_path / "tuned"
    )
    assert losses(tmp_path / "tuned")[8] < losses(tmp_path / "tuned")[1]
    tokenizer = transformer.load(tmp_path / "tuned").tokenizer
    assert tokenizer.decode(*tokenizer.framed(["A dog."], "source")) == "to German. A dog."
    assert "train.steps=0" in refusal("compare", tmp_path / "t5", tmp_path / "tuned")
    assert "init_from" in refusal("train", "--config=quickstart", f"--workdir={tmp_path}/t5")
    assert call("export", f"--workdir={tmp_path}/tuned", f"--output={tmp_path}/out", "--format=HuggingFace").status == 0
    assert not np.array_equal(
        load_file(tmp_path / "out/model.safetensors")["shared.weight"], random_tensors("t5")["shared.weight"]
    )


def test_our_vocabulary_cuts_text_alike_in_transformers(translator):
    theirs = as_their_tokenizer(translator.tokenizer, translator.config)
    texts = [*(text for pair in PAIRS for text in pair), "  Zwei  Räume ", "日本 😀\t</s>"]
    assert theirs(texts)["input_ids"] == translator.tokenizer.framed(texts, "source")
    assert theirs.batch_decode(theirs(texts)["input_ids"], skip_special_tokens=True) == texts


def test_a_shape_that_transformers_lacks_is_refused_with_the_keys_that_would_mend_it():
    config, special = transformer.ModelConfig.of(transformer.load_config("multi30k:m2m100")), {"pad_token_id": 0}
    assert family_of(config, special).name == "M2M100"
    with pytest.raises(transformer.UserError, match=r"M2M100.* --config\.model\.norm_epsilon=1e-05\."):
        family_of(dataclasses.replace(config, norm_epsilon=1e-6), special)
    for variant in VARIANTS.values():
        with pytest.raises(transformer.UserError, match="no model of this shape"):
            family_of(random_model(**variant)[0].config, special)
