"""Against Transformers itself, on PyTorch."""

import re
import shutil

import numpy as np
import pytest

import transformer
from tests.support.commands import call, refusal
from tests.support.configs import TINY
from tests.support.published import CONFIGS, EVERY_CONFIG, PAIRS, RECORDED, random_tensors

pytestmark = pytest.mark.slow
LANGUAGE = re.compile(r">>\w+<<|__\w+?__|[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}")
SENTENCES = [source for source, _ in PAIRS[:6]]


@pytest.fixture(autouse=True)
def torch():
    return pytest.importorskip("torch")


def generated(workdir, folder, texts, **settings):
    """By Transformers, from the exported folder with its own generation settings."""
    import transformers

    assert call("export", f"--workdir={workdir}", f"--output={folder}", "--format=huggingface").status == 0
    is_seq2seq = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    model, problems = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    outputs = [model.generate(**tokenizer(text, return_tensors="pt"), **settings)[0] for text in texts]
    left_out = {tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id}
    texts = [tokenizer.decode([token for token in ids.tolist() if token not in left_out]) for ids in outputs]
    return [LANGUAGE.sub("", text.replace("<unk>", "⁇")) for text in texts]


@pytest.mark.parametrize("name", EVERY_CONFIG)
def test_the_recorded_outputs_are_still_theirs(name, published):
    from tests.pretrained.make_transformers_outputs import logits_of, shapes_of

    assert shapes_of(name) == {key: list(x.shape) for key, x in random_tensors(name).items()}
    np.testing.assert_allclose(logits_of(name, published(name).folder), np.load(RECORDED)[f"{name}.logits"], atol=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_an_exported_model_searches_alike(name, published, tmp_path):
    model = transformer.load(published(name).workdir)
    ours = {"beam_size": 3, "alpha": 2, "min_tokens": 4, "max_tokens": 12, "no_repeat_ngram": 2}
    theirs = {
        "num_beams": 3,
        "length_penalty": 2.0,
        "min_new_tokens": 4,
        "max_new_tokens": 12,
        "no_repeat_ngram_size": 2,
    }
    texts = [">>deu<<" * (name == "marian") + text for text in SENTENCES]
    expected = generated(published(name).workdir, tmp_path, texts, early_stopping=False, **theirs)
    found = model.generate(SENTENCES, **ours) if name == "gpt2" else model.translate(SENTENCES, **ours)
    assert ["".join(text.split()) for text in found] == ["".join(text.split()) for text in expected]


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("name", ["t5", "marian"])
def test_penalties_and_renormalising_are_theirs(name, beams, published, tmp_path):
    shared = {"repetition_penalty": 1.4}
    ours = shared | {"beam_size": beams, "renormalize": True, "min_tokens": 2, "max_tokens": 14, "no_repeat_ngram": 3}
    theirs = shared | {"num_beams": beams, "renormalize_logits": True, "min_new_tokens": 2, "max_new_tokens": 14}
    texts = [">>deu<<" * (name == "marian") + text for text in SENTENCES]
    expected = generated(published(name).workdir, tmp_path, texts, no_repeat_ngram_size=3, **theirs)
    found = transformer.load(published(name).workdir).translate(SENTENCES, **ours)
    assert ["".join(text.split()) for text in found] == ["".join(text.split()) for text in expected]


@pytest.mark.parametrize("name", ["t5", "marian", "m2m100", "nllb"])
def test_a_grown_model_is_served_alike(name, published, tmp_path):
    import ctranslate2
    import transformers

    pairs = [(source, f"{target} Ààrẹ ló lè") for source, target in PAIRS[:40]]
    (tmp_path / "a.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
    settings = {"train.init_from": published(name).workdir, "data.train": tmp_path / "a.tsv", "data.valid": ""}
    settings |= {"train.patience": 0}
    settings |= {"data.add_pieces": 5, "train.steps": 2, "train.batch_tokens": 192, "model.lora_rank": 2}
    transformer.train(transformer.load_config("finetune", settings), tmp_path / "run")
    run = transformer.load(tmp_path / "run")
    for format in ("huggingface", "ctranslate2"):
        assert (
            call("export", f"--workdir={tmp_path}/run", f"--output={tmp_path / format}", f"--format={format}").status
            == 0
        )

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "huggingface")
    batch = tokenizer(">>deu<<" * (name == "marian") + pairs[0][0], text_target=pairs[0][1], return_tensors="pt")
    loss = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "huggingface")(**batch).loss.item()
    (ours,) = run.score(pairs[:1])
    assert -ours.log_probability / ours.tokens == pytest.approx(loss, rel=1e-4)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "ctranslate2/tokenizer")
    source, target = (tokenizer.convert_ids_to_tokens(batch[key][0]) for key in ("input_ids", "labels"))
    (scored,) = ctranslate2.Translator(str(tmp_path / "ctranslate2")).score_batch([source], [target[:-1]])
    assert sum(scored.log_probs) == pytest.approx(ours.log_probability, rel=1e-3)


def test_a_model_trained_from_scratch_is_published(tmp_path):
    toy = {"data.train": "toy:train", "data.download": "", "data.vocab_size": 600, "data.max_length": 32}
    run = {"train.steps": 200, "train.checkpoint_every": 200, "model.d_model": 32, "decode.max_tokens": 30}
    transformer.train(transformer.load_config("multi30k:m2m100", TINY | toy | run), tmp_path / "run")
    found = transformer.load(tmp_path / "run").translate(SENTENCES)
    assert len(set(found)) > 1
    assert generated(tmp_path / "run", tmp_path / "out", SENTENCES) == found
    transformer.import_model(tmp_path / "out", tmp_path / "again")
    assert transformer.load(tmp_path / "again").translate(SENTENCES) == found


class NoTensor:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorchs_own_files_are_read_but_never_run(is_zip, torch, published, tmp_path):
    folder = shutil.copytree(published("m2m100").folder, tmp_path / "theirs")
    (folder / "model.safetensors").unlink()
    tensors = {name: torch.tensor(x) for name, x in random_tensors("m2m100").items()}
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    transformer.import_model(folder, tmp_path / "ours")
    ours, expected = (
        transformer.load(workdir).score(PAIRS[:2]) for workdir in (tmp_path / "ours", published("m2m100").workdir)
    )
    assert ours == expected
    torch.save(tensors | {"hook": NoTensor()}, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert "more than tensors" in refusal("import", f"--model={folder}", f"--workdir={tmp_path}/refused")


@pytest.mark.parametrize("name", [name for name in EVERY_CONFIG if name not in CONFIGS])
def test_todays_families_are_exported_with_their_logits(name, published, tmp_path):
    from tests.pretrained.make_transformers_outputs import logits_of

    assert (
        call("export", f"--workdir={published(name).workdir}", f"--output={tmp_path}", "--format=huggingface").status
        == 0
    )
    np.testing.assert_allclose(logits_of(name, tmp_path), np.load(RECORDED)[f"{name}.logits"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        (
            "gemma3",
            {"target_modules": ["q_proj", "up_proj"], "rank_pattern": {"up_proj": 1}, "layers_to_transform": [1]},
        ),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "alpha_pattern": {"c_proj": 1}, "fan_in_fan_out": True}),
        ("t5", {"target_modules": ["q", "v"]}),
    ],
)
def test_pefts_adapter_is_imported_and_exported_with_its_logits(name, settings, published, torch, tmp_path):
    peft = pytest.importorskip("peft")
    from tests.pretrained.make_transformers_outputs import class_of

    def base():
        return class_of(name).from_pretrained(published(name).folder)

    ids = [[2, 21, 5, 5, 17, 40]]
    inputs = dict.fromkeys(["input_ids", *["decoder_input_ids"] * (name == "t5")], torch.tensor(ids))
    theirs = peft.get_peft_model(base(), peft.LoraConfig(r=3, lora_alpha=7, **settings)).eval()
    for key, parameter in theirs.named_parameters():
        if "lora_B" in key:
            parameter.data.normal_(0, 0.3, generator=torch.manual_seed(0))
    theirs.save_pretrained(tmp_path / "adapter")
    expected = theirs(**inputs).logits.detach().numpy()
    assert not np.allclose(expected, base()(**inputs).logits.detach(), atol=1e-2)

    transformer.import_model(tmp_path / "adapter", tmp_path / "run")
    module, text = transformer.load(tmp_path / "run").module, transformer.Sequences.of(ids)
    np.testing.assert_allclose(module.head(module(text if name == "t5" else None, text)), expected, atol=1e-4)
    assert call("export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/out", "--format=peft").status == 0
    again = peft.PeftModel.from_pretrained(base(), tmp_path / "out")
    np.testing.assert_allclose(again(**inputs).logits.detach(), expected, atol=1e-4)
