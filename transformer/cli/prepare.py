"""Downloads the data and writes the vocabulary and the token cache, with no accelerator.

`train` does this when it needs to. Run it first to keep accelerators from waiting.

Example:
  transformer prepare --config=base --config.data.cache=gs://my-bucket/cache
"""

from types import SimpleNamespace
from typing import Any

from transformer.cli import job_flags, shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json


def define_flags(flags: Flags) -> None:
    shared_flags.define_config(flags)
    flags.switch("json", "Prints the counts as one JSON object.")
    job_flags.define(flags)


def run(arguments: SimpleNamespace) -> None:
    asked = shared_flags.load_config(arguments)
    job_flags.check(arguments)
    with job_flags.joined(arguments) as is_leader:
        from transformer.data.prepare_text import PreparedText
        from transformer.training.fitting import fitted
        from transformer.training.inputs import training_data

        data = training_data(config := fitted(asked, trust_code=arguments.trust_code))
    if not is_leader:
        return
    sizes = {split: sum(len(one.records) for one in sets) for split, sets in data.held_out.items()}
    counted: dict[str, Any]
    if isinstance(data, PreparedText):
        kind, sizes = "Documents", {"train": data.counts["documents"]} | sizes
        counted = {"documents": sizes, "pairs": sizes, "tokens": data.counts["tokens"], "cut": {}}
    else:
        kind, sizes = "Pairs", {"train": len(data.variants[0].examples.lengths)} | sizes
        counted = {"pairs": sizes, "cut": data.cut}
    if arguments.json:
        settled = {"vocab_size": data.tokenizer.size, "max_length": config.data.max_length, "folder": str(data.folder)}
        print_json(counted | {"dropped": data.dropped} | settled)
    else:
        counts = ", ".join(f"{count:,} in data.{split}" for split, count in sizes.items())
        print(f"{kind}: {counts}. Vocabulary: {data.tokenizer.size:,}. Cached in {data.folder}")
