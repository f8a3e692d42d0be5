import gzip
import hashlib
import http.server
import threading
from types import SimpleNamespace

import pytest

from transformer import UserError
from transformer.corpora import download
from transformer.corpora.corpus import open_corpus
from transformer.corpora.languages import Languages

FILES = {"val.en.gz": gzip.compress(b"A dog.\n"), "val.de.gz": gzip.compress(b"Ein Hund.\n")}
TOKENISED = {"val.en": b"a dog .\n", "val.de": b"ein hund .\n"}
SERVED = FILES | {name.replace(".", ".tok."): content for name, content in TOKENISED.items()}


@pytest.fixture
def server(monkeypatch, tmp_path):
    requests, faults = [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            fault, content = faults.pop() if faults else None, SERVED[self.path[1:]]
            self.send_response(503 if fault == "status" else 200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write({"cut": content[:9], "wrong": content[::-1]}.get(fault, content))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        for source, files, infix in [("multi30k", FILES, ""), ("multi30k-tokenised", TOKENISED, ".tok")]:
            hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
            stand_in = download.Source(f"http://127.0.0.1:{httpd.server_port}", hashes, infix)
            monkeypatch.setitem(download.SOURCES, source, stand_in)
        monkeypatch.setattr(download, "_FIRST_WAIT_SECONDS", 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield SimpleNamespace(
            requests=requests,
            faults=faults,
            corpus=lambda source="multi30k": open_corpus("val", Languages("en", "de"), str(tmp_path), source),
        )
        httpd.shutdown()


def test_missing_files_are_fetched_once_and_only_when_read(server):
    fingerprint = server.corpus().fingerprint()
    assert not server.requests
    server.faults += ["cut", "status"]
    assert list(server.corpus()) == list(server.corpus()) == [("A dog.", "Ein Hund.")]
    assert len(server.requests) == 4
    assert server.corpus().fingerprint() == fingerprint


def test_files_with_longer_names_at_their_source_are_kept_under_plain_ones(server, tmp_path):
    fingerprint = server.corpus("multi30k-tokenised").fingerprint()
    assert list(server.corpus("multi30k-tokenised")) == [("a dog .", "ein hund .")]
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == TOKENISED
    assert server.corpus("multi30k-tokenised").fingerprint() == fingerprint


def test_a_users_own_files_of_the_same_name_are_not_replaced(server, tmp_path):
    (tmp_path / "val.en.txt").write_text("Mine.\n")
    (tmp_path / "val.de.txt").write_text("Meins.\n")
    assert (list(server.corpus()), server.requests) == ([("Mine.", "Meins.")], [])


@pytest.mark.parametrize("fault", ["status", "cut", "wrong"])
def test_a_failing_download_gives_up_and_keeps_nothing(server, tmp_path, fault):
    server.faults += [fault] * 10
    with pytest.raises(UserError, match=f"by hand to {tmp_path}/val.en.gz"):
        list(server.corpus())
    assert (len(server.requests), list(tmp_path.iterdir())) == (3, [])


@pytest.mark.slow
def test_the_pinned_hashes_are_multi30ks(real_data):
    for name, sha256 in download.SOURCES["multi30k"].sha256.items():
        assert hashlib.sha256((real_data / "multi30k" / name).read_bytes()).hexdigest() == sha256
    for name, sha256 in download.SOURCES["multi30k-tokenised"].sha256.items():
        text = gzip.decompress((real_data / "multi30k-tokenised" / f"{name}.gz").read_bytes())
        assert hashlib.sha256(text).hexdigest() == sha256
