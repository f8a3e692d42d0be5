"""TFDS's real WMT builder, on small archives that stand in for the real ones."""

import importlib.util
import io
import json
import os
import subprocess
import sys
import tarfile
from xml.sax.saxutils import escape

import pytest
from tensorboardX.record_writer import RecordWriter

from tests.support.commands import call, metrics, refusal, spawn
from transformer.corpora.languages import Languages
from transformer.corpora.toy import read_toy

PAIRS = read_toy("train", Languages("en", "de"))
HELD_OUT = [*read_toy("valid", Languages("en", "de"))[:7], ("Tom & Jerry", "Tom & Jerry")]
SMALL = {
    "model.num_encoder_layers": 1,
    "model.num_decoder_layers": 1,
    "model.d_model": 16,
    "model.d_ff": 16,
    "data.vocab_size": 400,
    "data.max_length": 64,
    "train.steps": 2,
    "train.batch_tokens": 256,
}

# Gives the stand-ins' checksums to the builder, and makes it spill to disk as it does on the real 4.5M pairs.
PREPARE = """
import hashlib, os, pathlib, sys
from tensorflow_datasets.core import shuffle
from tensorflow_datasets.core.download import checksums, downloader
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.translate import wmt14
from transformer.cli.main import main

gcs_utils._is_gcs_disabled = True
shuffle.MAX_MEM_BUFFER_SIZE = 1000
manual = pathlib.Path(os.environ["TFDS_DATA_DIR"], "downloads/manual")
files = {url: manual / info.filename for url, info in wmt14.Wmt14Translate.url_infos.items()}
wmt14.Wmt14Translate.url_infos = {
    url: checksums.UrlInfo(file.stat().st_size, hashlib.sha256(file.read_bytes()).hexdigest(), file.name)
    for url, file in files.items()
    if file.exists()
}
def no_download(*arguments, **options):
    raise AssertionError(f"A stand-in is missing: {arguments} {options}")
downloader._Downloader.download = no_download
if sys.argv[1:] == ["as-tfds-does"]:
    from tensorflow_datasets import download
    config = download.DownloadConfig(try_download_gcs=False, manual_dir=manual)
    wmt14.Wmt14Translate(config="de-en").download_and_prepare(download_config=config)
else:
    main()
"""
WITHOUT_TENSORFLOW = """
import sys
from transformer.cli.main import run

assert run(sys.argv[1:]) == 0
assert "tensorflow" not in sys.modules
"""


def lines(pairs, side):
    return "".join(pair[side] + "\n" for pair in pairs)


def sgml(side):
    return "".join(f'<seg id="{index}">{escape(pair[side])}</seg>\n' for index, pair in enumerate(HELD_OUT, 1))


def write_stand_ins(folder):
    def both(prefix, pairs):
        return {f"{prefix}.en": lines(pairs, 0), f"{prefix}.de": lines(pairs, 1)}

    test = {"dev/newstest2014-deen-src.de.sgm": sgml(1), "dev/newstest2014-deen-ref.en.sgm": sgml(0)}
    archives = {
        "training-parallel-europarl-v7.tgz": both("training/europarl-v7.de-en", PAIRS[:200]),
        "training-parallel-commoncrawl.tgz": both("commoncrawl.de-en", PAIRS[200:400]),
        "training-parallel-nc-v9.tgz": both("training/news-commentary-v9.de-en", PAIRS[400:600]),
        "dev.tgz": both("dev/newstest2013", HELD_OUT) | test,
    }
    folder.mkdir(parents=True)
    for name, members in archives.items():
        with tarfile.open(folder / name, "w:gz") as archive:
            for member, text in members.items():
                (header := tarfile.TarInfo(member)).size = len(text.encode())
                archive.addfile(header, io.BytesIO(text.encode()))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs the wmt extra")
def test_base_prepares_wmt_and_trains_on_it(tmp_path):
    write_stand_ins(tmp_path / "tfds/downloads/manual")
    env = os.environ | {"TFDS_DATA_DIR": str(tmp_path / "tfds")}
    flags = ["--config=base", f"--config.data.cache={tmp_path}/cache", *(f"--config.{k}={v}" for k, v in SMALL.items())]

    def run(program, *arguments):
        result = subprocess.run([sys.executable, "-c", program, *arguments], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    assert run(PREPARE, "prepare", *flags, "--json")[0]["pairs"] == {"train": 600, "valid": 8, "test": 8}
    for name, expected in [("/de-en:test", HELD_OUT), (":train", PAIRS[:600])]:
        printed = run(WITHOUT_TENSORFLOW, "corpus", f"--data=tfds:wmt14_translate{name}")
        assert sorted((pair["source"], pair["target"]) for pair in printed) == sorted(expected)
    assert len(run(WITHOUT_TENSORFLOW, "corpus", "--data=tfds:wmt14_translate/de-en:train[10:25]")) == 15
    assert "no split 'dev'" in spawn("corpus", "--data=tfds:wmt14_translate/de-en:dev", env=env, status=2).err

    # A worker has the token cache and nothing else.
    env["TFDS_DATA_DIR"] = str(tmp_path / "nothing")
    (results,) = run(WITHOUT_TENSORFLOW, "train", *flags, f"--workdir={tmp_path}/run", "--json")
    assert (results["test"]["sentences"], metrics(tmp_path / "run")[-1]["step"]) == (8, 2)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs the wmt extra")
def test_wmt_that_tfds_prepared_by_itself_is_read_without_tensorflow(tmp_path):
    write_stand_ins(tmp_path / "downloads/manual")
    env = os.environ | {"TFDS_DATA_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PREPARE, "as-tfds-does"], env=env, check=True)
    assert [*tmp_path.glob("wmt14_translate/de-en/*/*-train.tfrecord-*")]
    for split, expected in [("test", HELD_OUT), ("train", PAIRS[:600])]:
        command = [sys.executable, "-c", WITHOUT_TENSORFLOW, "corpus", f"--data=tfds:wmt14_translate/de-en:{split}"]
        assert sorted(printed_pairs(subprocess.check_output(command, env=env, text=True))) == sorted(expected)


def printed_pairs(out):
    return [(pair["source"], pair["target"]) for pair in map(json.loads, out.splitlines())]


@pytest.fixture
def tfrecord_shards(tmp_path, monkeypatch):
    """Ten pairs of WMT14 in two shards. TensorBoard's files are TFRecords too, so its writer frames them."""
    from tensorflow_datasets.proto import tf_example_pb2

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path))  # Read on import.
    (folder := tmp_path / "wmt14_translate/de-en/1.0.0").mkdir(parents=True)
    splits = [{"name": "train", "shardLengths": ["6", "4"], "numBytes": "1"}]
    info = {"name": "wmt14_translate", "configName": "de-en", "version": "1.0.0", "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    shards = [folder / f"wmt14_translate-train.tfrecord-0000{index}-of-00002" for index in range(2)]
    for shard, pairs in zip(shards, (PAIRS[:6], PAIRS[6:10]), strict=True):
        writer = RecordWriter(str(shard))
        for pair in pairs:
            example = tf_example_pb2.Example()
            for language, text in zip(("en", "de"), pair, strict=True):
                example.features.feature[language].bytes_list.value.append(text.encode())
            writer.write(example.SerializeToString())
        writer.close()
    return shards


@pytest.mark.parametrize(("part", "expected"), [("", PAIRS[:10]), ("[4:8]", PAIRS[4:8]), ("[70%:]", PAIRS[7:10])])
def test_tfrecords_are_read_in_order(tfrecord_shards, part, expected):
    result = call("corpus", f"--data=tfds:wmt14_translate/de-en:train{part}")
    assert (result.status, printed_pairs(result.out)) == (0, expected), result.err


@pytest.mark.parametrize("kept_bytes", [0, 20, -2])
def test_a_tfrecord_that_is_cut_short_is_refused(tfrecord_shards, kept_bytes):
    shard = tfrecord_shards[1]
    shard.write_bytes(shard.read_bytes()[:kept_bytes])
    result = call("corpus", "--data=tfds:wmt14_translate/de-en:train")
    assert (result.status, f"{shard} is missing or cut short" in result.err) == (2, True)


def test_without_tensorflow_the_user_is_told_what_to_install(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "tensorflow" else find_spec(name))
    assert "pip install -c constraints.txt '.[wmt]'" in refusal("prepare", "--config=base")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("wmt14_translate", "names no split"),
        ("wmt14_translate/xx-en:train", "xx-en not found"),
        ("no_such_set:train", "no_such_set"),
    ],
)
def test_bad_names(name, message):
    assert message in refusal("corpus", f"--data=tfds:{name}")
