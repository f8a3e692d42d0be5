"""What a published vocabulary cannot spell shows, and gets no score."""

import json

import pytest

import transformer
from tests.support.published import write_model
from transformer.runs.workdir import Workdir


def test_an_unknown_token_shows_and_sentinels_stay(published):
    tokenizer = Workdir(published("t5").workdir).read_tokenizer()
    ids = [tokenizer.start, *tokenizer.encode("Dvořak<extra_id_0>"), tokenizer.eos]
    assert tokenizer.decode(ids) == "Dvo⁇ak<extra_id_0>"


@pytest.mark.slow
def test_a_target_that_cannot_be_spelt_has_no_score(published, capsys):
    run = transformer.load(published("t5").workdir)
    pairs = [("Dvořak", "Der Hund."), ("a", "Der {Hund}.")]
    spelt, unspelt = run.score(pairs)
    assert (spelt.unknown, unspelt.log_probability, unspelt.unknown) == (0, None, 2)
    scores = run.evaluate(pairs, max_tokens=2)
    assert (scores["loss"], scores["unknown_sentences"]) == (pytest.approx(-spelt.log_probability / spelt.tokens), 1)
    assert "line 1: the source has characters that the model cannot read" in capsys.readouterr().err


def test_a_source_that_names_its_language_gets_no_second_token(published):
    tokenizer = Workdir(published("marian").workdir).read_tokenizer()
    (named,), (plain,) = (tokenizer.framed([text], "source") for text in (">>fra<< The dog.", "The dog."))
    assert named == [tokenizer.languages["fra"], *plain[1:]]


def test_byte_fallback_is_read_as_sentencepiece_reads_it(tmp_path):
    folder = write_model(tmp_path / "mt5", "mt5")
    pipeline = json.loads((folder / "tokenizer.json").read_text())
    pipeline["model"]["vocab"] += [[f"<0x{byte:02X}>", 0.0] for byte in range(256)]
    pipeline["added_tokens"] = [token for token in pipeline["added_tokens"] if "extra" not in token["content"]]
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    transformer.import_model(folder, tmp_path / "ours")
    tokenizer = Workdir(tmp_path / "ours").read_tokenizer()
    ids = tokenizer.encode("a ☃ b")
    assert (tokenizer.pieces(ids)[3:6], tokenizer.decode(ids)) == (["<0xE2>", "<0x98>", "<0x83>"], "a ☃ b")
