import json
import urllib.parse
import urllib.request

import pytest

import transformer
from tests.support.commands import free_port, losses, spawn
from tests.support.configs import tiny_config, tiny_flags

pytestmark = pytest.mark.slow


@pytest.fixture
def store(tmp_path):
    """The environment of a process for which gs:// is a server on loopback, and which finds no real credentials."""
    from gcp_storage_emulator.server import create_server

    host = f"127.0.0.1:{(port := free_port())}"
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    yield {
        **dict.fromkeys(["TENSORSTORE_GCS_HTTP_URL", "STORAGE_EMULATOR_HOST"], f"http://{host}"),
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], host),
        **dict.fromkeys(["HOME", "CLOUDSDK_CONFIG"], str(tmp_path)),
        "GOOGLE_APPLICATION_CREDENTIALS": "",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "FSSPEC_GCS": '{"token": "anon"}',
        "no_proxy": "127.0.0.1",
    }
    server.stop()


def fetch(store, path):
    with urllib.request.urlopen(f"{store['STORAGE_EMULATOR_HOST']}/{path}") as response:
        return response.read()


def test_train_resume_and_translate_on_an_object_store(store, tmp_path):
    settings, workdir = {"data__cache": "gs://bucket/cache", "decode__average_last": 2}, "--workdir=gs://bucket/run"
    assert "Learning" in spawn("prepare", *tiny_flags(**settings), env=store).err
    worker = store | {"HOME": str(tmp_path / "worker")}
    assert "Learning" not in spawn("train", *tiny_flags(**settings, train__steps=3), workdir, env=worker).err
    assert "Resuming after step 3" in spawn("train", *tiny_flags(**settings), workdir, env=worker).err

    transformer.train(tiny_config(), tmp_path / "local")
    lines = fetch(store, "download/storage/v1/b/bucket/o/run%2Fmetrics.jsonl?alt=media").splitlines()
    assert [(r["step"], r["loss"]) for r in map(json.loads, lines)] == list(losses(tmp_path / "local").items())
    names = [item["name"].split("/") for item in json.loads(fetch(store, "storage/v1/b/bucket/o?prefix=run/"))["items"]]
    assert {name[2] for name in names if name[1] == "checkpoints"} - {""} == {"4", "6"}
    assert sum(name[1] == "tensorboard" for name in names) == 2
    (expected,) = transformer.load(tmp_path / "local").translate(["A dog."])
    assert spawn("translate", workdir, stdin="A dog.\n", env=worker).out == expected + "\n"
