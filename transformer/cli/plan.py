"""Says what a config costs and whether it fits, with no data and no hardware.

Example:
  transformer plan --config=big --topology=v5e:4x4
"""

from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json


def define_flags(flags: Flags) -> None:
    shared_flags.define_config(flags)
    flags.text(
        "topology",
        "Compiles the step for a TPU slice such as v5e:4x4, or for `local` devices. Without it, memory is estimated.",
    )
    flags.switch("json", "Prints one JSON object.")


def run(arguments: SimpleNamespace) -> None:
    import jax

    from transformer.experiments.planning import plan
    from transformer.runs.run_config import settle

    config = settle(shared_flags.load_config(arguments), trust_code=arguments.trust_code)
    if arguments.topology not in (None, "local"):
        jax.config.update("jax_platforms", "cpu")  # Only the compiler is wanted, not a search for real chips.
    result = plan(config, arguments.topology)
    if arguments.json:
        print_json(result)
        return
    method = "compiled" if result["compiled"] else "estimated"
    needed, step, available = (result[f"{name}_per_device"] / 1e9 for name in ("bytes", "step_bytes", "memory"))
    lines = {
        "parameters": f"{result['parameters']:,}",
        "trained": result["trained_parameters"] < result["parameters"] and f"{result['trained_parameters']:,}",
        "FLOPs a step": f"{result['flops_per_step']:.3g}",
        "mesh": " × ".join(f"{size} {axis}" for axis, size in result["mesh"].items()) + f" of {result['device']}",
        "attention": result["attention_kernel"],
        "rows": f"{result['rows']:,}, and {result['empty_rows']:,} empty",
        "bytes a device": f"{needed:.2f} GB ({method}) of {available:.1f}",
        "the step alone": step < needed and f"{step:.2f} GB",
        "collectives": ", ".join(f"{count} {kind}" for kind, count in (result["collectives"] or {}).items()),
        "fits": "yes" if result["fits"] else "no",
    }
    print(*(f"{label:<16}{text}" for label, text in lines.items() if text), *result["advice"], sep="\n")
