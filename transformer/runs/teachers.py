"""`train.teacher`: the runs whose predictions a student learns."""

import dataclasses
import itertools

from jax.sharding import Mesh

from transformer.config.fields import listed_runs
from transformer.config.schema import Config
from transformer.data.batch import RowLengths
from transformer.data.tokenising import teachers_margin
from transformer.errors import UserError
from transformer.model.state import Arrays, ModelDef
from transformer.plugins import is_plugin
from transformer.runs.checkpoints import Checkpoints
from transformer.runs.new_rows import is_or_extends
from transformer.runs.weights import chosen_steps, load_weights
from transformer.runs.workdir import Workdir, workdir_and_checkpoint
from transformer.tokenizers.protocol import Tokenizer


@dataclasses.dataclass(frozen=True)
class Teacher:
    name: str
    workdir: Workdir  # Its own, or its student's copy.
    checkpoint: str
    config: Config
    tokenizer: Tokenizer

    def row_lengths(self, student: Config) -> RowLengths:
        """With room for a row of the student's examples, in the teacher's own architecture and framing."""
        (source, target), margin = student.row_lengths, self._margin(student)
        return ((source or target) + margin, target) if self.config.model.has_encoder else (0, source + target + margin)

    def weights(self, mesh: Mesh) -> Arrays:
        model_def = ModelDef.of(self.config, self.tokenizer.size)
        return load_weights(self._checkpoints, self.checkpoint, self.config.decode.average_last, model_def, mesh)

    def require_to_suit(self, student: Config) -> None:
        data, model, margin = self.config.data, self.config.model, self._margin(student)
        if data.direction != student.data.direction:
            raise UserError(
                f"The teacher {self.name} is {data.direction}, but this run is {student.data.direction}. "
                "Set data.source_language and data.target_language to the teacher's."
            )
        if margin and is_plugin(student.data.task):
            raise UserError(
                f"{student.data.task} frames its own sources, so it needs its teacher's data.source_prefix."
            )
        most, reads_both = model.most_positions(data.max_length), self.config.has_prompts
        if most < margin + (student.longest_example if reads_both else student.data.max_length):
            fitting = int(most - margin) // (1 + reads_both)
            raise UserError(
                f"The teacher {self.name} has learned only {most:.0f} positions. Set data.max_length={fitting}."
            )

    def steps(self) -> list[int]:
        """Those whose checkpoints it teaches with."""
        checkpoints = self._checkpoints
        return chosen_steps(checkpoints.saved(), self.checkpoint, self.config.decode.average_last, checkpoints)

    def fingerprint(self) -> str:
        """Of its weights, wherever they lie."""
        return " ".join(map(str, [*map(self._checkpoints.weights_checksum, self.steps()), self.checkpoint == "ema"]))

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        if not is_or_extends(tokenizer, self.tokenizer):
            raise UserError(
                f"The teacher {self.name} has another vocabulary than this run, so its predictions are of other "
                "tokens. All teachers, and the run that train.init_from or data.vocabulary names, must share one."
            )

    def _margin(self, student: Config) -> int:
        return teachers_margin(student.data, self.config.data, self.tokenizer)

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self.workdir, self.config, self.tokenizer)


def teachers_of(student: Config) -> list[Teacher]:
    """Reads no weights, and runs no researcher's code."""
    teachers = []
    for name, copy in itertools.zip_longest(listed_runs(student.train.teacher), student.train.teacher_copies):
        original, checkpoint = workdir_and_checkpoint(name)
        workdir = Workdir(copy) if copy else original
        config, tokenizer = workdir.read_config(), workdir.read_tokenizer()
        teachers.append(Teacher(name, workdir, checkpoint or config.decode.checkpoint, config, tokenizer))
        teachers[-1].require_to_suit(student)
    return teachers
