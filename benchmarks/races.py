"""What speed.py measures. A peer that has several settings runs with each, and its quickest counts."""

import compileall
import dataclasses
import functools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import decode_speed
import prompting
import train_speed
from measuring import Turns, alternate, measure

import transformer
from transformer.config.schema import Config
from transformer.corpora.text import read_lines
from transformer.storage import locate

HERE = Path(__file__).parent
T5_PREFIX = "translate English to German: "
PUBLISHED = {
    "t5": ["--model=google-t5/t5-small", f"--source_prefix={T5_PREFIX}"],
    "smollm": ["--model=HuggingFaceTB/SmolLM2-135M-Instruct"],
}
NANOGPT_LOSS = 1.88


class Result(NamedTuple):
    """Each side's value in each round. A time is better low, and a rate high."""

    title: str
    peer: str
    unit: str
    ours: list[float]
    theirs: list[float]
    remark: str = ""
    setting: str = ""  # The peer's quickest.

    @classmethod
    def of(cls, title: str, peer: str, unit: str, turns: dict[str, Turns], with_memory: bool = False) -> "Result":
        setting = max((name for name in turns if name.startswith(peer)), key=lambda name: sum(turns[name].rates))
        best = turns[setting]
        remark = f"in {turns['ours'].gigabytes:.1f} GB against {best.gigabytes:.1f}" * with_memory
        return cls(title, peer, unit, turns["ours"].rates, best.rates, remark, setting)

    def as_a_row(self) -> str:
        ratios = [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        ours, theirs = (
            f"{value:,.{int(value < 100)}f} {self.unit}" for value in map(statistics.median, (self.ours, self.theirs))
        )
        kind = "of the time" if self.unit == "s" else "times the speed"
        ratio = f"**{statistics.median(ratios):.2f}** {kind} ({min(ratios):.2f} to {max(ratios):.2f})"
        return f"| {self.title} | {ours} | {self.peer} | {theirs} | {', '.join(filter(None, (ratio, self.remark)))} |"


@dataclasses.dataclass(frozen=True)
class Materials:
    folder: Path
    platform: str
    news: str
    shakespeare: str
    multi30k: str
    rounds: int

    def sentences(self, every: int) -> list[str]:
        return list(read_lines(locate(self.news)))[::every]

    def run(self, name: str) -> str:
        recipe = ["train", "--config=multi30k", f"--config.data.root={self.multi30k}"]
        if not (self.folder / name / "results.json").exists():
            command = ["import", *PUBLISHED[name]] if name in PUBLISHED else recipe
            measure("-m", "transformer", *command, f"--workdir={self.folder / name}")
        return str(self.folder / name)

    def exported(self, name: str, to: str) -> str:
        if not (output := self.folder / f"{name}-{to}").exists():
            measure(
                "-m", "transformer", "export", f"--workdir={self.run(name)}", f"--output={output}", f"--format={to}"
            )
        return str(output)

    def config(self, name: str, overrides: dict[str, object]) -> Config:
        """On Multi30k. It is fitted in another process, which may take the accelerator and give it back."""
        corpus = {"root": self.multi30k, "download": "multi30k", "train": "train", "valid": "", "test": ""}
        common = {f"data.{key}": value for key, value in corpus.items()} | {"model.dtype": "float32"}
        common |= {"train.patience": 0, "decode.checkpoint": "last"}
        common |= {} if self.platform == "cpu" else train_speed.ON_A_GPU
        return train_speed.fitted(transformer.load_config(name, overrides | common))

    def steps(self, on_a_cpu: int) -> int:
        return on_a_cpu if self.platform == "cpu" else 20


def whole_processes(materials: Materials, ours: list[str], theirs: list[str]) -> Iterator[tuple[float, float, float]]:
    """Each round's seconds with empty caches, with full ones, and for the peer. SCRATCH names a new folder."""
    compileall.compile_dir(Path(transformer.__file__).parent, quiet=1)  # As pip has done for the peer.
    for _ in range(materials.rounds):
        with tempfile.TemporaryDirectory() as home:
            environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMPILATION")}
            cold, warm = (
                measure(
                    *("-m", "transformer", *(one.replace("SCRATCH", f"{home}/{number}") for one in ours)),
                    environment=environment | {"HOME": home},
                ).seconds
                for number in range(2)
            )
        yield cold, warm, measure(*theirs).seconds


def start(materials: Materials) -> list[Result]:
    text = materials.folder / "twenty.en"
    text.write_text("".join(line + "\n" for line in materials.sentences(150)[:20]))
    ours = ["translate", f"--workdir={materials.run('t5')}", f"--input={text}"]
    theirs = [HERE / "plain_transformers.py", materials.exported("t5", "huggingface"), text, T5_PREFIX]
    cold, warm, peer = map(list, zip(*whole_processes(materials, ours, theirs), strict=True))
    return [
        Result("A process that translates 20 sentences with t5-small", "Transformers", "s", cold, peer),
        Result("The same, with a full compilation cache", "Transformers", "s", warm, peer),
    ]


def beam(materials: Materials, name: str) -> list[Result]:
    run = materials.run(name)
    if name == "t5":
        title, sentences = "t5-small", materials.sentences(10)
    else:
        title, sentences = "`multi30k`", list(read_lines(next(locate(materials.multi30k).glob("val.en*"))))
    turns, _ = decode_speed.race(run, sentences, materials.rounds, peers="CTranslate2")
    return [Result.of(f"Beam search with {title}, on {len(sentences):,} lines", "CTranslate2", "lines/s", turns)]


def prompts(materials: Materials) -> list[Result]:
    asked, run = prompting.of_mixed_lengths(materials.sentences(1)), materials.run("smollm")
    theirs, converted = (materials.exported("smollm", to) for to in ("huggingface", "ctranslate2"))
    contenders = {"ours": functools.partial(prompting.ours, run, asked)}
    for batch in (64,) if materials.platform == "gpu" else (8, 16, 32):
        contenders[f"Transformers, {batch}"] = functools.partial(prompting.transformers, theirs, asked, batch)
        contenders[f"CTranslate2, {batch}"] = functools.partial(prompting.ctranslate2, converted, theirs, asked, batch)
    turns, title = alternate(contenders, materials.rounds), f"SmolLM2 answers {len(asked)} prompts"
    return [Result.of(title, peer, "tokens/s", turns) for peer in ("Transformers", "CTranslate2")]


def draft(materials: Materials) -> list[Result]:
    ours = functools.partial(prompting.ours, materials.run("smollm"), [prompting.to_repeat(materials.sentences(1))])
    contenders = {"ours": functools.partial(ours, draft="ngram"), "Ours with no draft": ours}
    turns = alternate(contenders, materials.rounds, in_one_process=True)
    return [Result.of("SmolLM2 repeats a paragraph, with `--draft=ngram`", "Ours with no draft", "tokens/s", turns)]


def training(materials: Materials, title: str, peer: str, config: Config, steps: int, folder: str = "") -> list[Result]:
    contenders = {
        "ours": functools.partial(train_speed.ours, config, materials.steps(steps)),
        peer: functools.partial(train_speed.pytorch, config, materials.steps(steps), folder=folder),
    }
    return [Result.of(title, peer, "tokens/s", alternate(contenders, 2 * materials.rounds), with_memory=True)]


def lora(materials: Materials) -> list[Result]:
    overrides = {"train.init_from": materials.run("smollm"), "model.lora_rank": 16, "train.label_smoothing": 0}
    overrides |= {"data.chat": False, "data.source_language": "en", "data.target_language": "de"}
    config = materials.config("finetune", overrides | {"train.batch_tokens": 1024})
    return training(materials, "LoRA on SmolLM2", "PEFT", config, 1, materials.exported("smollm", "huggingface"))


def finetune(materials: Materials) -> list[Result]:
    config = materials.config("finetune", {"train.init_from": materials.run("t5"), "train.batch_tokens": 1280})
    return training(
        materials, "Fine-tuning t5-small", "Transformers", config, 1, materials.exported("t5", "huggingface")
    )


def from_scratch(materials: Materials, shape: str) -> list[Result]:
    config = materials.config("table3:multi30k", train_speed.settings_of(shape))
    return training(materials, f"Training `{shape}`", "PyTorch", config, 8 if shape == "small" else 1)


def bfloat16(materials: Materials) -> list[Result]:
    config = materials.config("table3:multi30k", train_speed.settings_of("base"))
    contenders = {
        name: functools.partial(
            train_speed.ours,
            dataclasses.replace(config, model=dataclasses.replace(config.model, dtype=dtype)),
            materials.steps(1),
        )
        for name, dtype in {"ours": "bfloat16", "Ours in float32": "float32"}.items()
    }
    turns = alternate(contenders, 2 * materials.rounds, in_one_process=True)
    return [Result.of("Training `base` in bfloat16", "Ours in float32", "tokens/s", turns)]


def decoding_in_bfloat16(materials: Materials) -> list[Result]:
    asked, results = prompting.of_mixed_lengths(materials.sentences(1)), []
    for title, some in {"64 prompts": asked, "one prompt": asked[3:4]}.items():
        ours = functools.partial(prompting.ours, materials.run("smollm"), some)
        contenders = {"ours": functools.partial(ours, dtype="bfloat16"), "Ours in float32": ours}
        turns = alternate(contenders, materials.rounds, in_one_process=True)
        results.append(Result.of(f"SmolLM2 answers {title} in bfloat16", "Ours in float32", "tokens/s", turns))
    return results


def shakespeare(materials: Materials) -> list[Result]:
    ours = ["train", "--config=shakespeare:quick", f"--config.data.train={Path(materials.shakespeare).absolute()}"]
    measure("-m", "transformer", *ours, f"--workdir={(run := materials.folder / 'shakespeare')}")
    if (loss := json.loads((run / "results.json").read_text())["test"]["loss"]) > NANOGPT_LOSS:
        sys.exit(f"shakespeare:quick ends at a loss of {loss:.3f}, so it does not finish this race.")
    timed = whole_processes(materials, [*ours, "--workdir=SCRATCH"], [HERE / "plain_gpt.py", materials.shakespeare])
    cold, warm, peer = map(list, zip(*timed, strict=True))
    return [
        Result(f"A process that learns Shakespeare to a loss of {loss:.3f}", "PyTorch", "s", cold, peer),
        Result("The same, with full caches", "PyTorch", "s", warm, peer),
    ]


def utilisation(materials: Materials) -> list[Result]:
    """Only on an accelerator. The ratio is the model FLOPs utilisation."""
    if materials.platform == "cpu":
        return []
    large = {"num_decoder_layers": 20, "d_model": 2048, "d_ff": 5632, "num_heads": 16}
    large = {f"model.{key}": value for key, value in large.items()} | {"data.max_length": 2048}
    configs = {
        "`base`": materials.config("table3:multi30k", train_speed.settings_of("base")),
        "a decoder of 1B": materials.config("pretrain", large | {"optimizer.name": "adam", "train.remat": "dots"}),
    }
    results = []
    for title, config in configs.items():
        if peak := train_speed.peak_speed(config):
            rates = alternate({"ours": functools.partial(train_speed.ours, config, 20)}, materials.rounds)["ours"].rates
            results.append(Result(f"Training {title}", "The maker's peak", "tokens/s", rates, [peak] * len(rates)))
    return results


RACES = {
    "start": start,
    "beam": functools.partial(beam, name="multi30k"),
    "beam-t5": functools.partial(beam, name="t5"),
    "prompts": prompts,
    "draft": draft,
    "lora": lora,
    "finetune": finetune,
    "small": functools.partial(from_scratch, shape="small"),
    "base": functools.partial(from_scratch, shape="base"),
    "bfloat16": bfloat16,
    "bfloat16-prompts": decoding_in_bfloat16,
    "shakespeare": shakespeare,
    "utilisation": utilisation,
}
