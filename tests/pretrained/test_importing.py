"""Files as they are published, and as they go wrong."""

import errno
import http.server
import json
import logging
import shutil
import threading
from hashlib import sha1

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import transformer
from tests.support.commands import call, refusal
from tests.support.models import weights_of
from tests.support.published import random_tensors, write_model
from transformer.console import log
from transformer.runs.workdir import Workdir


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published("bart").folder, tmp_path / "theirs")


def parameters(workdir):
    return weights_of(transformer.load(workdir))


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def with_tensors(changes):
    def change(folder):
        tensors = {name: x for name, x in (random_tensors("bart") | changes).items() if x is not None}
        save_file(tensors, folder / "model.safetensors")

    return change


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_shards_in_half_precision_with_no_prefix_and_repeated_tables(dtype, folder, published, tmp_path):
    tensors = {name.removeprefix("model."): x.astype(dtype) for name, x in random_tensors("bart").items()}
    tensors |= {"lm_head.weight": tensors["shared.weight"], "encoder.version": np.ones(1)}
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: x for name, x in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    transformer.import_model(folder, tmp_path / "ours")
    shutil.rmtree(folder)
    expected = {
        name: np.asarray(x).astype(dtype).astype("f") for name, x in parameters(published("bart").workdir).items()
    }
    np.testing.assert_equal({name: np.asarray(x) for name, x in parameters(tmp_path / "ours").items()}, expected)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: change_config(folder, model_type="mamba"), "model_type=mamba"),
        (lambda folder: change_config(folder, decoder_ffn_dim=32), "decoder_ffn_dim=32"),
        (lambda folder: change_config(folder, activation_function="mish"), "activation_function=mish"),
        (lambda folder: change_config(folder, d_model="wide"), "d_model"),
        (lambda folder: change_config(folder, max_position_embeddings=64), "embed_positions.weight"),
        (lambda folder: change_config(folder, tie_word_embeddings=False), "lm_head.weight"),
        (with_tensors({"model.encoder.layers.1.fc1.bias": None}), "encoder.layers.1.fc1.bias"),
        (with_tensors({"classification_head.dense.bias": np.ones(3)}), "classification_head"),
        (with_tensors({"model.encoder.layers.1.fc1.bias": np.ones(24, np.int8)}), "quantised"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "tokenizer"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_a_bad_model_is_refused_by_its_cause_and_leaves_nothing(damage, cause, folder, tmp_path):
    damage(folder)
    assert cause in refusal("import", f"--model={folder}", f"--workdir={tmp_path}/ours")
    assert not (tmp_path / "ours").exists()


def test_a_full_disk_leaves_the_folder_as_it_was(folder, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Workdir, "write_config", fail)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/import.log").touch()
    for name in ("new", "old"):
        assert "is full" in refusal("import", f"--model={folder}", f"--workdir={tmp_path / name}")
    assert not (tmp_path / "new").exists()
    assert [file.name for file in (tmp_path / "old").iterdir()] == ["import.log"]


def test_a_workdir_is_never_overwritten(folder, published):
    assert "already" in refusal("import", f"--model={folder}", f"--workdir={published('t5').workdir}")


def test_a_repositorys_code_is_not_run(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change_config(folder, auto_map={"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", None]})
    transformer.import_model(folder, tmp_path / "ours")
    assert transformer.load(tmp_path / "ours").tokenizer.encode("a")
    assert not (tmp_path / "ran").exists()


def test_generation_settings_become_the_decode_group_and_the_rest_are_named(tmp_path, caplog, monkeypatch):
    task = {"prefix": "summarize: ", "num_beams": 3, "min_length": 5, "max_length": 20, "length_penalty": 2.0}
    folder = write_model(tmp_path / "t5", "t5", task_specific_params={"summarization": task})
    (folder / "generation_config.json").write_text(
        '{"repetition_penalty": 1.2, "renormalize_logits": true, "min_p": 0.1, "no_repeat_ngram_size": 2}'
    )
    monkeypatch.setattr(log, "propagate", True)
    with caplog.at_level(logging.WARNING):
        transformer.import_model(folder, tmp_path / "ours", source_prefix="summarize: ")
    decode = Workdir(tmp_path / "ours").read_config().decode
    assert (decode.beam_size, decode.min_tokens, decode.max_tokens, decode.alpha, decode.no_repeat_ngram) == (
        3,
        4,
        19,
        2,
        2,
    )
    assert (decode.repetition_penalty, decode.renormalize, decode.stopping) == (1.2, True, "heuristic")
    assert "not honoured: min_p=0.1 (it is ignored)." in caplog.text
    assert not decode.split_sentences

    assert call("export", f"--workdir={tmp_path}/ours", f"--output={tmp_path}/out", "--format=huggingface").status == 0
    written = {file.stem: json.loads(file.read_text()) for file in (tmp_path / "out").glob("*config.json")}
    settings = [
        written["generation_config"][key] for key in ("repetition_penalty", "renormalize_logits", "early_stopping")
    ]
    assert settings == [1.2, True, False]
    assert (written["config"]["prefix"], written["config"]["task_specific_params"]) == ("summarize: ", None)
    assert "'summarize: ' before each source" in (tmp_path / "out/README.md").read_text()
    assert "extra_special_tokens" not in written["tokenizer_config"]  # As a list, it stops Transformers 4.


def test_a_tied_models_stale_head_is_not_used(folder, published, tmp_path):
    with_tensors({"lm_head.weight": np.ones((400, 16), np.float32)})(folder)
    transformer.import_model(folder, tmp_path / "ours")
    np.testing.assert_equal(
        *(jax.device_get(parameters(one)) for one in (tmp_path / "ours", published("bart").workdir))
    )


def test_a_tokenizer_with_more_tokens_than_rows_is_refused(folder, tmp_path):
    change_config(folder, vocab_size=200)
    assert "past the model's 200 rows" in refusal("import", f"--model={folder}", f"--workdir={tmp_path}/ours")


def test_a_bilingual_model_cannot_be_turned_around(tmp_path):
    folder = write_model(tmp_path / "marian", "marian")
    for name, change in {
        "vocab.json": lambda ids: {piece.replace(">>", ""): token for piece, token in ids.items()},
        "tokenizer_config.json": lambda settings: settings | {"source_lang": "eng", "target_lang": "deu"},
    }.items():
        (folder / name).write_text(json.dumps(change(json.loads((folder / name).read_text()))))
    flags = [f"--model={folder}", f"--workdir={tmp_path}/ours", "--source_language=de", "--target_language=en"]
    assert "and not the other way" in refusal("import", *flags)


def test_the_originals_dropouts_are_kept(published, tmp_path):
    t5 = Workdir(published("t5").workdir).read_config().model
    assert t5.dropout == t5.attention_dropout == t5.activation_dropout == t5.output_dropout == 0.1
    transformer.import_model(write_model(tmp_path / "bart", "bart", activation_dropout=0.3), tmp_path / "ours")
    assert Workdir(tmp_path / "ours").read_config().model.activation_dropout == 0.3


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves open/bart on loopback, and refuses all else as the Hub does."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            status, headers, body = 200, {"X-Repo-Commit": "0" * 40, "ETag": sha1(self.path.encode()).hexdigest()}, b""
            if "gated/" in self.path and "resolve" in self.path:
                status, headers = 403, {"X-Error-Code": "GatedRepo"}
            elif "absent/" in self.path:
                status, headers = 401, {"X-Error-Code": "RepoNotFound"}
            elif self.path.startswith("/api/"):
                files = [{"rfilename": file.name} for file in folder.iterdir()]
                body = json.dumps({"id": "open/bart", "sha": "0" * 40, "siblings": files}).encode()
            else:
                body = (folder / self.path.split("/")[-1]).read_bytes()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield server
        server.shutdown()


def test_the_hub_serves_refuses_and_goes_away(hub, tmp_path):
    def refused(model):
        return refusal("import", f"--model={model}", f"--workdir={tmp_path}/refused")

    transformer.import_model("open/bart", tmp_path / "online")
    assert Workdir(tmp_path / "online").read_provenance()[0]["imported"] == {"model": "open/bart", "revision": "0" * 40}
    assert "is gated" in refused("gated/bart")
    assert "neither a folder nor a model" in refused("absent/bart")
    hub.shutdown()
    hub.server_close()
    assert "Cannot reach" in refused("other/bart")
    assert not (tmp_path / "refused").exists()
    transformer.import_model("open/bart", tmp_path / "offline")
    assert parameters(tmp_path / "offline").keys() == parameters(tmp_path / "online").keys()


def test_a_revision_is_what_is_fetched(hub, tmp_path):
    assert call("import", "--model=open/bart", "--revision=refs/pr/4", f"--workdir={tmp_path}/ours").status == 0
    of_the_model = [path for path in hub.paths if "open/bart" in path]
    assert len(of_the_model) > 3
    assert all("refs%2Fpr%2F4" in path for path in of_the_model)
