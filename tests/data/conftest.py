import pytest

from tests.support.configs import tiny
from transformer.data.prepare import prepare


@pytest.fixture
def prepared(tmp_path):
    def run(files=None, **data):
        for name, pairs in (files or {}).items():
            (tmp_path / name).write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
        data = {
            "root": tmp_path,
            "cache": tmp_path / "cache",
            "train": "a.tsv",
            "vocab_size": 420,
            "max_length": 64,
        } | data
        return prepare(tiny(**{f"data__{key}": value for key, value in data.items()}))

    return run
