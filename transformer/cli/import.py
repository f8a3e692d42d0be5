"""Makes a workdir of a published model, such as T5, BART, NLLB, Llama, Qwen or Gemma, or of its PEFT adapter.

Example:
  transformer import --model=google-t5/t5-small --workdir=workdirs/t5 --source_prefix="translate English to German: "
"""

from types import SimpleNamespace

from transformer.cli.command_line import Flags


def define_flags(flags: Flags) -> None:
    flags.text("model", "OWNER/NAME on the Hugging Face Hub, or a folder.", required=True)
    flags.text("workdir", "A new or empty folder. It may be a gs:// address.", required=True)
    flags.text("source_language", "The language that it reads. By default, the model's own, or en.")
    flags.text("target_language", "The language that it writes. By default, the model's own, or de.")
    flags.text("source_prefix", "Text to put before every source, such as one of T5's tasks.", default="")
    flags.text("source_template", "Text to put around every source, with {source} in its place.", default="")
    flags.text("revision", "A branch, a tag or a commit on the Hub, or a pull request such as refs/pr/4.")
    flags.text("base", "For a PEFT adapter, the model to put it on. By default, the one that it names.")


def run(arguments: SimpleNamespace) -> None:
    from transformer.console import waiting
    from transformer.pretrained.importing import import_model

    names = ("source_language", "target_language", "source_prefix", "source_template", "revision", "base")
    options = {name: getattr(arguments, name) for name in names}
    with waiting(f"Importing {arguments.model}"):
        import_model(arguments.model, arguments.workdir, **options)
    print(f"Imported {arguments.model} to {arguments.workdir}")
