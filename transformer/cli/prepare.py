"""Downloads the data and writes the vocabulary and the token cache, with no accelerator.

`train` does this when it needs to. Run it first to keep accelerators from waiting.

Example:
  transformer prepare --config=base --config.data.cache=gs://my-bucket/cache
"""

from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json


def define_flags(flags: Flags) -> None:
    shared_flags.define_config(flags)
    flags.switch("json", "Prints the counts as one JSON object.")


def run(arguments: SimpleNamespace) -> None:
    from transformer.config.loading import load_config
    from transformer.config.resolving import resolve
    from transformer.runs.parents import inherit, new_run_data

    config = load_config(arguments.config, arguments.overrides)
    data = new_run_data(resolve(inherit(config, trust_code=arguments.trust_code)))
    pairs = {"train": len(data.train.lengths)} | {split: len(pairs) for split, pairs in data.held_out.items()}
    if arguments.json:
        print_json(
            {"pairs": pairs, "dropped": data.dropped, "vocab_size": data.vocabulary.size, "folder": str(data.folder)}
        )
    else:
        counts = ", ".join(f"{count:,} in data.{split}" for split, count in pairs.items())
        print(f"Pairs: {counts}. Pieces: {data.vocabulary.size:,}. Cached in {data.folder}")
