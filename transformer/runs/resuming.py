"""What a resumed run may change."""

import shlex
from typing import Any

from transformer.config.schema import Config
from transformer.data.vocabulary import Vocabulary
from transformer.errors import UserError
from transformer.runs.workdir import Workdir

# How and where a run is carried out, which changes no result.
_MEANS = (
    "mesh.",
    *(
        f"train.{key}"
        for key in ("microbatches", "remat", "fused_attention", "profile_steps", "log_every", "score_test")
    ),
    *(f"data.{key}" for key in ("root", "cache", "download")),
    "decode.batch_size",
)
_FREE = (
    *_MEANS,
    "decode.",
    *(f"train.{key}" for key in ("steps", "patience", "eval_every", "evals_per_bleu", "checkpoint_every")),
    # These say where the data lies. Its content is compared by hash.
    *(f"data.{key}" for key in ("train", "valid", "test")),
)


def meaning(config: Config) -> dict[str, Any]:
    """The values that a run's results may depend on."""
    return {key: value for key, value in config.flat().items() if not key.startswith(_MEANS)}


def require_same_run(saved: Config, config: Config, workdir: Workdir) -> None:
    old, new = saved.flat(), config.flat()
    free = ["data.vocabulary"] + ["optimizer.decay_steps"] * (config.optimizer.schedule != "linear")
    if changed := [key for key in old if old[key] != new[key] and key not in free and not key.startswith(_FREE)]:
        differences = ", ".join(f"{key} from {old[key]!r} to {new[key]!r}" for key in changed)
        flags = " ".join(_flag(key, old[key]) for key in changed)
        raise UserError(
            f"Resuming {workdir} would change {differences}. Keep it as it was with {flags}, or name a new workdir."
        )


def require_same_vocabulary(vocabulary: Vocabulary, named: Vocabulary | None, workdir: Workdir) -> None:
    if named and named.sha256 != vocabulary.sha256:
        raise UserError(
            f"data.vocabulary is not the vocabulary that {workdir} was trained with. "
            f"Keep that one with {_flag('data.vocabulary', '')}, or name a new workdir."
        )


def require_same_data(saved: Config, hashes: dict[str, str], workdir: Workdir) -> None:
    """The test set may change, since training never looks at it."""
    old = next((start["data"] for start in workdir.read_provenance()), hashes)
    for split in ("valid", "train"):
        if old.get(split) != hashes.get(split):
            flags = " ".join(
                _flag(f"data.{key}", getattr(saved.data, key)) for key in ("root", "train", "valid", "test")
            )
            raise UserError(
                f"The content of data.{split} is not what {workdir} was trained with. It came from {flags}. "
                "To go on with other data, name a new workdir and use --config=finetune."
            )


def _flag(key: str, value: object) -> str:
    return f"--config.{key}={shlex.quote(str(value))}"
