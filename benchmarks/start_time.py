"""From a cold process with a warm compilation cache: the time to translate one sentence, and to answer --help.

python benchmarks/start_time.py WORKDIR
"""

import statistics
import sys
import tempfile

from measuring import measure

RUNS = 7

with tempfile.NamedTemporaryFile("w") as text:
    print("A dog runs through the snow.", file=text, flush=True)
    for command in (["translate", f"--workdir={sys.argv[1]}", f"--input={text.name}"], ["--help"]):
        _, *seconds = (measure("-m", "transformer", *command).seconds for _ in range(1 + RUNS))
        print(f"{command[0]:<10}{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
