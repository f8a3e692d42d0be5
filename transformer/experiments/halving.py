"""`sweep.halving`: at each stated step, only the better half of the trials go on (Jamieson and Talwalkar 2016).

Every decision is read from the trials' logs once all have reached the step, so it is the same whoever runs them.
"""

import collections
import math
import statistics
import time
from collections.abc import Container, Sequence

from transformer import signals
from transformer.config.metrics import is_better_low, key_of
from transformer.config.trials import Trial
from transformer.console import log
from transformer.errors import Stopped, UserError
from transformer.runs.heartbeat import last_status
from transformer.runs.metrics import read_metrics
from transformer.runs.sweep_folder import SweepFolder

_POLL_SECONDS = 2
_HANDOVER_SECONDS = 60  # Between one trial of another process and its next.


def require_validated(trials: Sequence[Trial], steps: Sequence[int]) -> None:
    if list(steps) != sorted(set(steps)):
        raise UserError(f"sweep.halving is {list(steps)}. List its steps once each, in rising order.")
    for trial in trials if steps else ():
        train = trial.config.train
        every = train.eval_every * (1 if train.best_by == "loss" else train.evals_per_bleu)
        if trial.needs:
            raise UserError(f"sweep.halving may stop a trial that {trial.name} needs. Sweep the two stages apart.")
        if not trial.config.data.valid or any(step % every for step in steps):
            raise UserError(
                f"sweep.halving compares trials on data.valid, which {trial.name} scores every {every} steps. "
                "Name a data.valid, and steps that are multiples of that."
            )


def score_at(step: int, trial: Trial, folder: SweepFolder) -> float | None:
    """Lower is better. A trial that ended sooner has its last score, and None has not come so far."""
    run, name = folder.workdir(trial), key_of(trial.config.train.best_by)
    logged = [line for line in read_metrics(run) if f"valid_{name}" in line and line["step"] <= step]
    if not (logged and logged[-1]["step"] == step):
        if not run.results_file.exists():
            return None
        if run.has_diverged or not logged:
            return math.inf
    return logged[-1][f"valid_{name}"] * (1 if is_better_low(name) else -1)


def better_half(step: int, trials: Sequence[Trial], folder: SweepFolder, failed: Container[str]) -> list[Trial] | None:
    """A trial's seeds stay together, and one that has failed comes last. None if nobody trains those that lag."""

    def state_of(trial: Trial) -> str:
        if score_at(step, trial, folder) is not None:
            return "there"
        return "failed" if trial.name in failed else last_status(folder.workdir(trial)).get("state", "")

    has_company = any(state_of(one) not in ("there", "failed", "") for one in trials)
    deadline = time.monotonic() + _HANDOVER_SECONDS * has_company
    while lagging := {one.name: state for one in trials if (state := state_of(one)) not in ("there", "failed")}:
        if "running" in lagging.values():
            deadline = time.monotonic() + _HANDOVER_SECONDS
        elif time.monotonic() >= deadline:
            log.info(f"The sweep pauses at step {step:,}, until {min(lagging)} has reached it too. Then run it again.")
            return None
        with signals.handling(_stop, *signals.STOPPING):
            time.sleep(_POLL_SECONDS)
    scores = collections.defaultdict(list)
    for trial in trials:
        scores[trial.change.name].append(math.inf if (score := score_at(step, trial, folder)) is None else score)
    kept = sorted(scores, key=lambda name: statistics.fmean(scores[name]))[: math.ceil(len(scores) / 2)]
    log.info(f"After step {step:,}, {len(kept)} of {len(scores)} trials go on: {'; '.join(kept)}.")
    return [trial for trial in trials if trial.change.name in kept]


def _stop(number: int) -> None:
    raise Stopped(number, "The same command goes on with the sweep.")
