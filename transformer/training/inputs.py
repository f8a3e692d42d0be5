"""The data that a run trains on: new, resumed or fine-tuned, on one process or many."""

from transformer.config.schema import Config
from transformer.data.prepare import PreparedData, named_vocabulary, prepare
from transformer.data.vocabulary import Vocabulary
from transformer.errors import UserError
from transformer.runs import resuming
from transformer.runs.checkpoints import finished_steps
from transformer.runs.parents import new_run_data
from transformer.runs.workdir import Workdir
from transformer.sharding import processes


def training_data(config: Config, workdir: Workdir) -> PreparedData:
    """The leader prepares first. The others take its vocabulary, and find its cache if they share it."""
    data = _checked_data(config, workdir) if processes.is_leader() else None
    vocabulary = processes.gather(data and data.vocabulary.serialised.hex())[0]
    data = data or prepare(config.data, Vocabulary(bytes.fromhex(str(vocabulary))))
    if any(hashes != data.hashes for hashes in processes.gather(data.hashes)):
        raise UserError("The processes of this job read different data. Give them all the same files.")
    return data


def _checked_data(config: Config, workdir: Workdir) -> PreparedData:
    if not finished_steps(workdir):
        return new_run_data(config)
    saved, vocabulary = workdir.read_config(), workdir.read_vocabulary()
    resuming.require_same_run(saved, config, workdir)
    if config.data.vocabulary != saved.data.vocabulary:
        resuming.require_same_vocabulary(vocabulary, named_vocabulary(config.data), workdir)
    data = prepare(config.data, vocabulary)
    resuming.require_same_data(saved, data.hashes, workdir)
    return data
