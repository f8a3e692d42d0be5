"""Runs every race of docs/speed.md, and prints its table. It needs torch, peft and the dev extra.

python benchmarks/speed.py FOLDER --news=newstest2014.en --shakespeare=input.txt [--only=RACE,...] [--write]

FOLDER keeps the models, which are downloaded or trained on first use, and report.json, which has every figure so far.
The command is the same on an accelerator. There the peers use the GPU if they can, and else the host's processor.
"""

import argparse
import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from races import RACES, Materials, Result

PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
LIBRARIES = {
    "JAX": "jax",
    "PyTorch": "torch",
    "Transformers": "transformers",
    "PEFT": "peft",
    "CTranslate2": "ctranslate2",
}
# In a process of its own, since only one at a time may hold a TPU.
DEVICES = "import jax; print(jax.default_backend(), f'{jax.device_count()} × {jax.devices()[0].device_kind}')"


def machine(devices: str) -> str:
    import psutil

    cpuinfo = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = next(iter(re.findall(r"model name\s*: (.*)", cpuinfo)), "processor")
    flags = " and ".join(flag for flag in ("avx512_bf16", "amx_bf16") if flag in cpuinfo)
    cores = f"{psutil.cpu_count()} cores of an {name}" + f" with `{flags}`" * bool(flags)
    versions = ", ".join(f"{title} {metadata.version(name).partition('+')[0]}" for title, name in LIBRARIES.items())
    return f"Measured on {cores if devices.endswith('cpu') else f'{devices} and {cores}'}, with {versions}."


def table(report: dict) -> str:
    lines = [report["machine"], "", "| Race | Ours | Against | Theirs | Ours over theirs |", "|---|--:|---|--:|---|"]
    lines += [Result(**one).as_a_row() for race in RACES for one in report["races"].get(race, [])]
    return "\n".join(lines) + "\n"


def main(folder: Path, only: str, write: bool, **given: object) -> None:
    if unknown := set(chosen := only.split(",") if only else RACES) - set(RACES):
        sys.exit(f"There is no race {min(unknown)}. Choose from {', '.join(RACES)}.")
    folder.mkdir(parents=True, exist_ok=True)
    platform, devices = subprocess.check_output([sys.executable, "-c", DEVICES], text=True).strip().split(" ", 1)
    file, report = folder / "report.json", {"machine": machine(devices), "races": {}}
    if file.exists() and (earlier := json.loads(file.read_text()))["machine"] == report["machine"]:
        report = earlier
    for race in chosen:
        print(f"The race '{race}'.", file=sys.stderr)
        results = RACES[race](Materials(folder.absolute(), platform, **given))
        report["races"][race] = [one._asdict() for one in results]
        file.write_text(json.dumps(report, indent=2, ensure_ascii=False) + "\n")
    print(table(report), end="")
    if write:
        PAGE.write_text(re.sub(r"Measured on .*\n\n(\|.*\n)+", lambda _: table(report), PAGE.read_text(), count=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--news", required=True, help="English news, one sentence a line, such as newstest2014.")
    parser.add_argument("--shakespeare", required=True, help="Tiny Shakespeare's input.txt.")
    parser.add_argument("--multi30k", default="~/.cache/transformer/multi30k", help="It is downloaded if need be.")
    parser.add_argument("--only", default="", help=f"Some of {', '.join(RACES)}.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="Puts the table in docs/speed.md.")
    main(**vars(parser.parse_args()))
