"""Says how runs, or a sweep's trials, are getting on.

Example:
  transformer status workdirs/table3 gs://bucket/big
"""

import datetime
from types import SimpleNamespace
from typing import Any

from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json


def define_flags(flags: Flags) -> None:
    flags.operands = "WORKDIR..."
    flags.switch("json", "Prints one JSON object.")


def run(arguments: SimpleNamespace) -> None:
    from transformer.experiments.status import statuses
    from transformer.experiments.tables import as_text

    runs = statuses(arguments.operands)
    if arguments.json:
        return print_json({"runs": runs})
    is_unique = len({run["name"] for run in runs}) == len(runs)
    rows = [{"run": run["name" if is_unique else "workdir"], **_cells(run)} for run in runs]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    return print(as_text([titles, *([row[title] for title in titles] for row in rows)]))


def _cells(run: dict[str, Any]) -> dict[str, str]:
    from transformer.config.metrics import title_of

    metric = title_of(run["best_by"])
    return {
        "state": run["state"],
        "step": f"{run['step']:,}/{run['steps']:,}" if run["steps"] else "",
        "best": f"{metric} {run['best_score']:.3f} at {run['best_step']:,}" if run["best_step"] else "",
        "best BLEU": f"{run['best_bleu']:.2f}" if run["best_bleu"] is not None and metric != "BLEU" else "",
        "time left": str(datetime.timedelta(seconds=round(run["seconds_left"]))) if run["seconds_left"] else "",
        "detail": run["detail"][:100],
    }
