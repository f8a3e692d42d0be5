"""Says what a config costs and whether it fits, and finds its mesh, with no data and no hardware.

Example:
  transformer plan --config=big --topology=v5e:4x4
"""

from types import SimpleNamespace
from typing import Any

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json

_METHODS = {"local": "compiled", "tpu": "by the TPU compiler", "simulated": "compiled for simulated CPU devices"}


def define_flags(flags: Flags) -> None:
    shared_flags.define_config(flags)
    flags.text(
        "topology",
        "Compiles the step for a chip and a count or a shape, such as h100:64 or v5e:4x4, and proposes a mesh. "
        "Or `local`. Without it, memory is estimated.",
    )
    flags.switch("json", "Prints one JSON object.")


def run(arguments: SimpleNamespace) -> None:
    import jax

    from transformer.console import waiting
    from transformer.experiments.planning import plan
    from transformer.runs.run_config import settle

    config = settle(shared_flags.load_config(arguments), trust_code=arguments.trust_code)
    if arguments.topology not in (None, "local"):
        jax.config.update("jax_platforms", "cpu")  # Only the compiler is wanted, not a search for real chips.
    with waiting("Compiling the step, to measure it"):
        result = plan(config, arguments.topology)
    if arguments.json:
        print_json(result)
        return
    lines = {
        "parameters": f"{result['parameters']:,}",
        "without embeddings": f"{result['non_embedding_parameters']:,}",
        "trained": result["trained_parameters"] < result["parameters"] and f"{result['trained_parameters']:,}",
        "FLOPs a step": f"{result['flops_per_step']:.3g}",
    }
    _print(lines | _layout(result, result))
    if proposal := result["proposal"]:
        print("\nThe quickest layout found that fits:")
        _print({"flags": " ".join(proposal["flags"]) or "none"} | _layout(proposal, result))
    if result["advice"]:
        print("", *result["advice"], sep="\n")


def _layout(layout: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    method = _METHODS[result["compiler"]] if layout["compiled"] else "estimated"
    needed, step, available = (layout[f"{name}_per_device"] for name in ("bytes", "step_bytes", "memory"))
    mesh = " × ".join(f"{size} {axis}" for axis, size in layout["mesh"].items())
    sent = (f"{size / 1e9:.3g} GB {kind}" for kind, size in (layout["collective_bytes"] or {}).items())
    times = "at least {step_seconds:.3g} s: {compute_seconds:.3g} to compute, {communication_seconds:.3g} to send"
    return {
        "mesh": f"{mesh} of {result['device']}" if result["device"] else mesh,
        "attention": layout["attention_kernel"],
        "rows": f"{layout['rows']:,}, and {layout['empty_rows']:,} empty",
        "bytes a device": f"{needed / 1e9:.2f} GB ({method})" + (f" of {available / 1e9:.1f}" if available else ""),
        "the step alone": step < needed and f"{step / 1e9:.2f} GB",
        "a device sends": ", ".join(sent),
        "a step takes": "step_seconds" in layout and times.format_map(layout),
        "fits": {True: "yes", False: "no", None: ""}[layout["fits"]],
    }


def _print(lines: dict[str, Any]) -> None:
    print(*(f"{label:<20}{text}" for label, text in lines.items() if text), sep="\n")
