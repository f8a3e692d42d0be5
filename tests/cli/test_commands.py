import gzip
import json
import os
import pty
import subprocess

import pytest

from tests.support.commands import call, ended, refusal, spawn, started
from tests.support.configs import tiny_flags
from transformer.cli import streams
from transformer.cli.main import COMMANDS

LINES = ["A cat hears a fox.", "", "The </s> sees <pad> the big dogs because a man can help the women.", "The dog."]


@pytest.fixture
def files(trained, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(LINES))
    return ["translate", f"--workdir={trained}", f"--input={tmp_path}/in.txt"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_only_that_commands_flags(command):
    text = call(command, "--help").out
    assert f"transformer {command} " in text.partition("Example")[2]
    assert ("--beam_size" in text.partition("Flags:")[2]) == (command in ("translate", "generate", "evaluate"))
    assert command in call("--help").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["train", "--config=quickstart"], "needs --workdir"),
        (["train", "--confg=base"], "Did you mean --config?"),
        (["plan", "--config.model.d_modl", "8", "--config=base"], "Did you mean model.d_model?"),
        (["plan", "--config=base", "--config.train.remat"], "has no value"),
        (["plan", "base"], "Unexpected argument 'base'"),
        (["train", "--config=quickstart", "--workdir=x", "--num_processes=2"], "--coordinator_address"),
        (["evaluate", "--workdir=nowhere", "--data=toy:test"], "not a workdir"),
        (["translate", "--workdir=x", "--input=missing.txt"], "no file missing.txt"),
        (["generate", "--workdir=x", "--max_tokens=many"], "max_tokens"),
    ],
)
def test_mistakes_get_a_message_and_status_2(arguments, message):
    assert message in refusal(*arguments)


def test_translate_a_compressed_windows_file_in_several_windows(files, translator, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "WINDOW", 3)
    (tmp_path / "in.txt").write_bytes(gzip.compress("\r\n".join(LINES).encode("utf-16")))
    assert call(*files, f"--output={tmp_path}/out.txt", "--batch_size=1").status == 0
    assert (tmp_path / "out.txt").read_text().split("\n")[:4] == translator.translate(LINES, batch_size=1)


def test_nbest_is_a_json_line_for_each_line(files):
    records = [json.loads(line) for line in call(*files, "--nbest=4", "--batch_size=1").out.splitlines()]
    assert [(record["source"], len(record["hypotheses"])) for record in records] == [
        (line, 4 * bool(line)) for line in LINES
    ]
    assert "ignores --average_last" in refusal(*files, "--average_last=2")
    assert "--beam_size, which is 4" in refusal(*files, "--nbest=5")


def test_the_output_is_never_the_input_nor_half_written(files, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to("in.txt")
    assert "also the input" in refusal(*files, f"--output={tmp_path}/link")
    assert "Cannot write" in refusal(*files, f"--output={tmp_path}/no/out.txt")
    monkeypatch.setattr(streams, "WINDOW", 1)
    (tmp_path / "in.txt").write_text("The dog.\nbad \0\n")
    (tmp_path / "out.txt").write_text("earlier")
    assert "line 2" in refusal(*files, f"--output={tmp_path}/out.txt")
    assert ((tmp_path / "out.txt").read_text(), len(os.listdir(tmp_path))) == ("earlier", 3)


@pytest.mark.slow
def test_a_terminal_gets_each_answer_at_once(trained, translator):
    keyboard, terminal = pty.openpty()
    with started("translate", f"--workdir={trained}", stdin=terminal) as process:
        for line in LINES[:2]:
            os.write(keyboard, f"{line}\n".encode())
            assert process.stdout.readline() == translator.translate([line])[0] + "\n"
        os.write(keyboard, b"\x04")
        assert ended(process).out == ""
    os.close(keyboard), os.close(terminal)


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly(trained):
    with started("translate", f"--workdir={trained}", stdin=subprocess.PIPE) as process:
        process.stdout.close()
        process.stdin.write("The dog.\n")
        process.stdin.flush()
        assert (process.wait(600), process.stderr.read()) == (0, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_output_is_an_error_and_a_closed_log_is_not():
    with open("/dev/full", "w") as full:
        assert (
            spawn("corpus", "--data=toy:test", stdout=full, status=1).err
            == "Error: [Errno 28] No space left on device\n"
        )
        assert spawn("corpus", "--data=toy:test", stderr=full).out.count("\n") == 300


def test_score_and_evaluate_agree(trained, tmp_path):
    (tmp_path / "c.csv").write_text("de;en\nEine Katze hört einen Fuchs.;A cat hears a fox.\nDer Hund.;\n")
    arguments = [f"--workdir={trained}", f"--data={tmp_path}/c.csv"]
    scored = [json.loads(line) for line in call("score", *arguments).out.splitlines()]
    scores = json.loads(call("evaluate", *arguments, "--json").out)
    assert {"bleu", "chrf", "signature", "paper_bleu", "token_bleu", "perplexity"} < set(scores)
    assert len(scored) == scores["sentences"] == 2
    assert scores["loss"] == pytest.approx(
        -sum(s["log_probability"] for s in scored) / sum(s["tokens"] for s in scored)
    )


def test_generate_continues_the_prompt(language_model):
    text = call("generate", f"--workdir={language_model}", "--prompt=The small", "--max_tokens=9").out
    assert text.startswith("The small")
    assert len(text) > len("The small") + 3


def test_prepare_counts(tmp_path):
    counts = json.loads(call("prepare", *tiny_flags(data__valid="holdout:16", data__test="holdout:16"), "--json").out)
    assert (counts["pairs"], counts["dropped"]) == ({"train": 19_968, "valid": 16, "test": 16}, {"held out": 32})


@pytest.mark.slow
def test_quickstart_ends_with_a_bleu_of_90_or_more(tmp_path):
    result = spawn("train", "--config=quickstart", f"--workdir={tmp_path}")
    label, score = result.out.splitlines()[-1].split()
    assert (label, float(score) >= 90, "toy" in result.err) == ("BLEU", True, True)


@pytest.mark.slow
def test_a_second_process_finds_what_the_first_compiled(trained, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    first, second = (spawn("translate", f"--workdir={trained}", stdin="The dog sees the cat.\n") for _ in range(2))
    assert first.out == second.out
    assert ["cache hit for 'jit_advance'" in run.err for run in (first, second)] == [False, True]
