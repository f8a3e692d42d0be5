"""A LoRA run's adapter, for PEFT to put on the same base model."""

from etils import epath

from transformer import storage
from transformer.console import log
from transformer.errors import UserError
from transformer.inference.translator import Translator
from transformer.model.lora import is_lora
from transformer.model.state import ModelDef
from transformer.pretrained import adapters
from transformer.pretrained.families.registry import family_of
from transformer.pretrained.huggingface_export import advice_on_inputs, original_config, write_tokenizer
from transformer.pretrained.model_card import write_card
from transformer.runs.checkpoints import Checkpoints
from transformer.runs.weights import chosen_steps
from transformer.sharding.mesh import local_mesh
from transformer.storage import Location


def export(translator: Translator, output: Location) -> None:
    """Writes the adapter and the tokenizer, into a folder that appears only when whole."""
    config, origin = translator.config, translator.origin
    assert origin is not None
    translator.live.require_one("PEFT")
    if not config.model.lora_rank:
        raise UserError("This run has no adapter. Train it with model.lora_rank, or use --format=huggingface.")
    checkpoints = Checkpoints(origin.workdir, config, translator.tokenizer)
    wanted = ModelDef.of(config, translator.tokenizer.size).abstract_parameters(local_mesh())
    if config.data.new_tokens or not all(map(is_lora, config.train.trained_among(list(wanted), default=[]))):
        raise UserError("This run has trained more than its adapter, which PEFT would lose. Use --format=huggingface.")
    if len(steps := chosen_steps(checkpoints.saved(), *origin.choice, checkpoints)) > 1:
        raise UserError("A mean of adapters is no adapter of the same rank. Choose one --checkpoint.")
    item = "ema" if origin.choice[0] == "ema" else "parameters"
    parameters = checkpoints.restore(steps[0], {item: wanted})[item]
    settings, tensors = adapters.their_adapter(
        family_of(config.model, original_config(translator)), config.model, parameters
    )
    from safetensors.numpy import save_file

    with storage.new_folder(output) as folder:
        write_tokenizer(translator, folder)
        (folder / "config.json").unlink(missing_ok=True)  # With it, the folder would pass for a whole model.
        write_card(translator, folder, "peft", advice_on_inputs(translator))
        base = {"base_model_name_or_path": config.train.base_model or None}
        storage.write_json(epath.Path(folder / adapters.CONFIG), base | settings)
        save_file(tensors, folder / adapters.WEIGHTS, {"format": "pt"})
    if not config.train.base_model:
        log.warning(f"Its base is no published model. Export {config.train.init_from} too, with --format=huggingface.")
