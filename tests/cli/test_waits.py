"""A long wait says what it is for, and a command does not trace what it has traced before."""

import threading

import pytest

from tests.support.commands import spawn
from transformer import console


def test_only_a_long_wait_is_named_and_a_bar_is_named_in_a_log(monkeypatch):
    said, heard = [], threading.Semaphore(0)
    monkeypatch.setattr(console.log, "info", lambda message: (said.append(message), heard.release()))
    with console.waiting("Something quick"):
        pass
    monkeypatch.setattr(console, "PATIENCE_SECONDS", 0)
    with console.waiting("Compiling"):
        assert heard.acquire(timeout=60)
    assert [heard.acquire(timeout=60) for _ in console.progress_bar("Tokenising", [1])] == [True]
    with console.waiting("Decoding"):
        assert heard.acquire(timeout=60)
        with console.waiting("Compiling"):
            assert heard.acquire(timeout=60)
        assert heard.acquire(timeout=60)
    assert said == ["Compiling.", "Tokenising.", "Decoding.", "Compiling.", "Decoding."]


@pytest.mark.slow
def test_a_second_command_reads_the_traces_of_the_first_but_not_for_another_search(trained, translator, tmp_path):
    sentence, env = "the dog sees the cat", {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}

    def traces_after(**options):
        flags = [f"--{name}={value}" for name, value in options.items()]
        done = spawn("translate", f"--workdir={trained}", *flags, stdin=sentence, env=env)
        assert done.out.splitlines() == translator.translate([sentence], **options)
        return {file: file.stat().st_mtime_ns for file in (tmp_path / "traces").iterdir()}

    first = traces_after()
    assert len(first) == 2
    assert traces_after(alpha=2) == first
    assert len(traces_after(no_repeat_ngram=1)) == 4
    for file in first:
        file.write_bytes(file.read_bytes()[:2000] + bytes(4000) + file.read_bytes()[6000:])
    assert len(traces_after()) == 4
