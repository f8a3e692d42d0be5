"""`train.teacher`: the runs whose predictions a student learns."""

import dataclasses

from jax.sharding import Mesh

from transformer.config.fields import listed_runs
from transformer.config.schema import Config
from transformer.data.tokenizer import Tokenizer
from transformer.errors import UserError
from transformer.model.blueprint import Blueprint
from transformer.runs.checkpoints import Arrays, Checkpoints
from transformer.runs.inheritance import workdir_and_checkpoint
from transformer.runs.weights import chosen_steps, load_weights
from transformer.runs.workdir import Workdir


@dataclasses.dataclass(frozen=True)
class Teacher:
    workdir: Workdir
    checkpoint: str
    config: Config
    tokenizer: Tokenizer

    @property
    def blueprint(self) -> Blueprint:
        return Blueprint.of(self.config, self.tokenizer.size)

    def weights(self, mesh: Mesh) -> Arrays:
        return load_weights(self._checkpoints, self.checkpoint, self.config.decode.average_last, self.blueprint, mesh)

    def fingerprint(self) -> str:
        """Of its weights, wherever they lie."""
        checkpoints = self._checkpoints
        steps = chosen_steps(checkpoints.saved(), self.checkpoint, self.config.decode.average_last, checkpoints)
        return " ".join([*(str(checkpoints.weights_checksum(step)) for step in steps), str(self.checkpoint == "ema")])

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        if tokenizer.sha256 != self.tokenizer.sha256:
            raise UserError(
                f"The teacher {self.workdir} has another vocabulary than this run, so its predictions are of other "
                "pieces. All teachers, and the run that train.init_from or data.vocabulary names, must share one."
            )

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self.workdir, self.config, self.tokenizer)


def teachers_of(student: Config) -> list[Teacher]:
    """Reads no weights, and runs no researcher's code."""
    teachers = []
    for name in listed_runs(student.train.teacher):
        workdir, checkpoint = workdir_and_checkpoint(name)
        config = workdir.read_config()
        if config.data.direction != student.data.direction:
            raise UserError(
                f"The teacher {workdir} is {config.data.direction}, but this run is {student.data.direction}. "
                "Set data.source_language and data.target_language to the teacher's."
            )
        if (most := config.model.most_positions(config.data.max_length)) < student.data.max_length:
            raise UserError(f"The teacher {workdir} has learned only {most} positions. Set data.max_length={most}.")
        teachers.append(Teacher(workdir, checkpoint or config.decode.checkpoint, config, workdir.read_tokenizer()))
    return teachers
