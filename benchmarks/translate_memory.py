"""Peak memory of `translate` on 10,000 and on 100,000 lines.

python benchmarks/translate_memory.py WORKDIR TEXT [translate's flags]
"""

import itertools
import sys
import tempfile
from pathlib import Path

from measuring import measure

from transformer import storage
from transformer.corpora.text import read_lines

workdir, text, *flags = sys.argv[1:]
lines, peaks = list(itertools.islice(read_lines(storage.locate(text)), 10_000)), []
with tempfile.TemporaryDirectory() as folder:
    for count in (10_000, 100_000):
        (file := Path(folder) / "input").write_text("\n".join(itertools.islice(itertools.cycle(lines), count)))
        usage = measure("-m", "transformer", "translate", f"--workdir={workdir}", f"--input={file}", *flags)
        print(f"{count:,} lines: {usage.gigabytes:.2f} GB, {usage.seconds:.0f} s", flush=True)
        peaks.append(usage.gigabytes)
print(f"Ratio: {peaks[1] / peaks[0]:.2f}")
