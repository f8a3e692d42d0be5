"""Tests the devices at hand, or with --config that config's model and its plugins. It needs no data.

Example:
  transformer check --dtype=bfloat16
  transformer check --config=examples/mixture_of_experts.py
"""

from types import SimpleNamespace
from typing import Any

from transformer.cli import job_flags, shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json
from transformer.errors import RunError, UserError


def define_flags(flags: Flags) -> None:
    shared_flags.define_config(flags, required=False)
    flags.text("dtype", "auto, float32 or bfloat16.", default="auto")
    flags.text("workdir", "Where to try saving and resuming. Hosts that share no disk need a gs:// address.")
    flags.switch("json", "Prints one JSON object.")
    job_flags.define(flags)


def run(arguments: SimpleNamespace) -> None:
    from transformer.config import fields, schema

    dtype = fields.convert(schema.Dtype, arguments.dtype, "--dtype")
    if arguments.overrides and not arguments.config:
        raise UserError("--config.KEY changes a config. Name one with --config.")
    if arguments.config and (arguments.workdir or dtype != "auto"):
        raise UserError(
            "--workdir and --dtype are for the check of the devices. Leave them out, or leave out --config."
        )
    config = arguments.config and shared_flags.load_config(arguments)
    job_flags.check(arguments)
    with job_flags.joined(arguments) as is_leader:
        from transformer.checks.suite import check_devices, check_model
        from transformer.runs.run_config import settle

        if config:
            report = check_model(settle(config, trust_code=arguments.trust_code))
        else:
            report = check_devices(dtype, arguments.workdir)
    if is_leader:
        (print_json if arguments.json else _print)(report)
    if failed := [check["name"] for check in report["checks"] if not check["ok"]]:
        raise RunError(f"These checks failed: {', '.join(failed)}." if is_leader else "")


def _print(report: dict[str, Any]) -> None:
    devices, speed = report["devices"], report["speed"]
    print(f"Devices: {devices['count']} × {devices['kind']}. Processes: {devices['processes']}. In {report['dtype']}.")
    print(", ".join(f"{name} {version}" for name, version in report["versions"].items()), end="\n\n")
    for check in report["checks"]:
        print(f"{'ok' if check['ok'] else 'FAILED':<8}{check['name']:<20}{check['detail']}")
    if speed:
        print(
            f"\nA step of {speed['model']} trains {speed['tokens_per_second']:,.0f} tokens a second: "
            f"{speed['share_of_matrix_rate']:.0%} of the {speed['matrix_flops_per_second'] / 1e9:,.0f} GFLOP/s "
            "at which these devices multiply matrices."
        )
