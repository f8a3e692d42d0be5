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
    from transformer.training.fitting import fitted
    from transformer.training.inputs import prepared

    config = fitted(shared_flags.load_config(arguments), trust_code=arguments.trust_code)
    data = prepared(config)
    pairs = {"train": len(data.variants[0].examples.lengths)}
    pairs |= {split: sum(len(one.records) for one in sets) for split, sets in data.held_out.items()}
    if arguments.json:
        counted = {"pairs": pairs, "dropped": data.dropped, "cut": data.cut}
        print_json(
            counted
            | {"vocab_size": data.tokenizer.size, "max_length": config.data.max_length, "folder": str(data.folder)}
        )
    else:
        counts = ", ".join(f"{count:,} in data.{split}" for split, count in pairs.items())
        print(f"Pairs: {counts}. Vocabulary: {data.tokenizer.size:,}. Cached in {data.folder}")
