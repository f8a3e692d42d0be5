import http.server
import json
import threading
import urllib.parse
import urllib.request

import pytest

import transformer
from tests.support.commands import free_port, losses, spawn
from tests.support.configs import tiny_config, tiny_flags
from tests.support.texts import prose, text_settings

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
        **dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:1"),  # For a library that ignores those.
        "no_proxy": "127.0.0.1",
    }
    server.stop()


def fetch(store, path):
    with urllib.request.urlopen(f"{store['STORAGE_EMULATOR_HOST']}/{path}") as response:
        return response.read()


def upload(store, name):
    address = f"{store['STORAGE_EMULATOR_HOST']}/upload/storage/v1/b/bucket/o?uploadType=media&name="
    request = urllib.request.Request(address + urllib.parse.quote(name, safe=""), b" ", {"Content-Type": "text/plain"})
    urllib.request.urlopen(request).close()


def names_in(store, prefix):
    listed = json.loads(fetch(store, f"storage/v1/b/bucket/o?prefix={urllib.parse.quote(prefix, safe='')}"))
    return [item["name"].split("/") for item in listed["items"]]


def test_a_folder_that_holds_only_its_marker_is_empty(store):
    upload(store, "run/")
    assert (
        "Trained for 2 steps" in spawn("train", *tiny_flags(train__steps=2), "--workdir=gs://bucket/run", env=store).out
    )


@pytest.mark.parametrize("command", [["train", "--config=quickstart"], ["score", "--data=toy:test"]])
def test_a_bucket_without_credentials_gets_the_command_that_makes_them(store, command):
    class Refuses(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            message = "Anonymous caller does not have storage.objects.get access to the Google Cloud Storage object."
            self.send_response(401)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"code": 401, "message": message}}).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        refusing = store | {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{server.server_port}"}
        said = spawn(*command, "--workdir=gs://bucket/run", env=refusing, status=2).err
        server.shutdown()
    assert "gcloud auth application-default login" in said
    assert "Traceback" not in said


def test_train_resume_and_translate_on_an_object_store(store, tmp_path):
    settings, workdir = {"data__cache": "gs://bucket/cache", "decode__average_last": 2}, "--workdir=gs://bucket/run"
    assert "Learning" in spawn("prepare", *tiny_flags(**settings), env=store).err
    worker = store | {"HOME": str(tmp_path / "worker")}
    assert "Learning" not in spawn("train", *tiny_flags(**settings, train__steps=3), workdir, env=worker).err
    assert "Resuming after step 3" in spawn("train", *tiny_flags(**settings), workdir, env=worker).err

    transformer.train(tiny_config(), tmp_path / "local")
    lines = fetch(store, "download/storage/v1/b/bucket/o/run%2Fmetrics.jsonl?alt=media").splitlines()
    assert [(r["step"], r["loss"]) for r in map(json.loads, lines)] == list(losses(tmp_path / "local").items())
    names = names_in(store, "run/")
    assert {name[2] for name in names if name[1] == "checkpoints"} - {""} == {"4", "6"}
    assert sum(name[1] == "tensorboard" for name in names) == 2
    (expected,) = transformer.load(tmp_path / "local").translate(["A dog."])
    assert spawn("translate", workdir, stdin="A dog.\n", env=worker).out == expected + "\n"
    (run,) = json.loads(spawn("status", "gs://bucket/run", "--json", env=worker).out)["runs"]
    assert (run["state"], run["step"]) == ("finished", 6)
    beat = json.loads(fetch(store, "download/storage/v1/b/bucket/o/run%2F.status.json?alt=media"))
    assert beat["state"] == "finished"


def test_running_text_is_read_from_a_bucket_and_its_rows_from_shards_there(store, tmp_path):
    settings = text_settings(tmp_path, [prose(300, seed) for seed in range(9)], data__valid="holdout:2")
    spawn("train", *tiny_flags(**settings), f"--workdir={tmp_path / 'disk'}")
    address = f"{store['STORAGE_EMULATOR_HOST']}/upload/storage/v1/b/bucket/o?uploadType=media&name=text%2Fa.jsonl"
    request = urllib.request.Request(address, settings["data__train"].read_bytes(), {"Content-Type": "text/plain"})
    urllib.request.urlopen(request).close()
    remote = tiny_flags(**settings | {"data__train": "gs://bucket/text", "data__cache": "gs://bucket/cache"})
    spawn("train", *remote, f"--workdir={tmp_path / 'bucket'}", env=store)
    assert losses(tmp_path / "bucket") == losses(tmp_path / "disk")
    assert any(name[-1].endswith(".tokens") for name in names_in(store, "cache/text-"))
    assert not list(tmp_path.glob(".cache/**/*.tokens"))
