"""Scores the model on held-out text: during training, and when it ends."""

import dataclasses
import math
from typing import Any, NamedTuple

from transformer import storage
from transformer.config.metrics import REWARD, key_of
from transformer.config.schema import Config
from transformer.console import ignoring_lines, log
from transformer.errors import UserError
from transformer.evaluation.subsets import subsets_of
from transformer.inference.corpus_scores import evaluate_sets
from transformer.inference.loading import load
from transformer.inference.translator import Translator
from transformer.runs.metrics import flops_so_far
from transformer.runs.outputs import Outputs
from transformer.runs.workdir import Workdir
from transformer.sharding import processes
from transformer.training.decoder import Decoder
from transformer.training.held_out_preferences import HeldOutPreferences
from transformer.training.inputs import Prepared
from transformer.training.sampling import mean_reward
from transformer.training.state import TrainState
from transformer.training.step import TrainStep

_EXAMPLES = 4


class Validation(NamedTuple):
    metrics: dict[str, float]  # As metrics.jsonl names them: valid_bleu, and valid_bleu/news for a subset.
    examples: dict[str, list[dict[str, str]]]  # A few translations of each subset.


class Validator:
    """With preferences or a reward, `valid_loss` is the objective's, so that it chooses the best checkpoint."""

    def __init__(self, step: TrainStep, data: Prepared) -> None:
        self._config, self._data = step.config, data
        self._decoder, self._preferences = Decoder(step.config, data.tokenizer, merges_lora=True), None
        if step.config.data.task == "preference":
            self._preferences = HeldOutPreferences(step, data.held_out["valid"], data.tokenizer)

    def __call__(self, state: TrainState, with_bleu: bool) -> Validation:
        model, has_targets = self._decoder(state), self._config.data.task != "prompts"
        metrics, examples = _validate(model, self._data, with_bleu) if has_targets else Validation({}, {})
        of_objective = self._preferences(state) if self._preferences else {}
        if self._config.train.reward:
            of_objective = mean_reward(model, self._data.held_out["valid"])
            of_objective["loss"] = -of_objective[REWARD]
        if of_objective:
            metrics = {name: value for name, value in metrics.items() if not name.startswith("valid_loss")}
        return Validation(metrics | {f"valid_{name}": value for name, value in of_objective.items()}, examples)


def _validate(translator: Translator, data: Prepared, with_bleu: bool) -> Validation:
    config = translator.config
    # Moses' tokeniser is slow, so paper_bleu waits for the end unless it chooses the checkpoint.
    names = [name for name in config.train.all_metrics if name != "paper_bleu" or name == config.train.best_by]
    with ignoring_lines():  # The final scores will warn of them.
        scores, outputs = evaluate_sets(translator, data.held_out["valid"], names if with_bleu else None)
    if any(values["loss"] is None for values in (scores, *(one for _, one in subsets_of(scores)))):
        raise UserError(
            f"No target of data.valid ({config.data.valid}) has a loss: each is too long for the model, "
            "or has a character that neither the vocabulary nor data.train has. Name other text."
        )
    metrics = {
        "/".join(filter(None, (f"valid_{name}", subset))): values[name]
        for subset, values in [("", scores), *subsets_of(scores)]
        for name in ("loss", "perplexity", "bits_per_byte", *map(key_of, names))
        if name in values
    }
    return Validation(metrics, {subset: _examples(one) for subset, one in outputs.items()})


def score_finished_run(workdir: Workdir, data: Prepared, step: int, settled: Config) -> dict[str, Any]:
    """Scores the weights that `decode.checkpoint` names, and keeps the translations."""
    results: dict[str, Any] = {"step": step, "flops": flops_so_far(workdir)}
    config = settled.train
    splits = {split: sets for split, sets in data.held_out.items() if config.score_test or split != "test"}
    translator: Any = load(workdir.path, trust_code=True, mesh=dataclasses.asdict(settled.mesh)) if splits else None
    for split, sets in splits.items():
        log.info(f"Scoring data.{split} with the checkpoint '{translator.config.decode.checkpoint}'.")
        place = f"data.{split} ({getattr(translator.config.data, split)})"
        has_targets = settled.data.task != "prompts"
        scores, outputs = evaluate_sets(translator, sets, config.all_metrics, place=place) if has_targets else ({}, {})
        results[split] = scores | (mean_reward(translator, sets) if config.reward else {})
        if dropped := data.dropped.get(f"source is in data.{split}"):
            results[split]["dropped_from_training"] = dropped
        results["examples"] = next(map(_examples, outputs.values()), [])
        for subset, one in outputs.items() if processes.is_leader() else ():
            one.write(workdir.translations, f"{split}.{subset}" if subset else split)
    # A uniform guess has the loss ln V, and a model that has learnt nothing is not far above that.
    is_of_likelihood = not (config.reward or settled.data.task == "preference")
    if (
        config.steps
        and is_of_likelihood
        and (results.get("valid", {}).get("loss") or 0) > 2 * math.log(data.tokenizer.size)
    ):
        results["diverged"] = True
    if processes.is_leader():
        storage.write_json(workdir.results_file, results)
    processes.wait_for_all()  # A sweep's next trial may need this one.
    return results


def _examples(outputs: Outputs) -> list[dict[str, str]]:
    columns = zip(outputs.references.sources or (), outputs.translations, outputs.references.first, strict=True)
    return [dict(zip(("source", "translation", "reference"), row, strict=True)) for row in columns][:_EXAMPLES]
