"""Draws what every layer and head attends to in one sentence.

Example:
  transformer attention --workdir=workdirs/multi30k --source="A dog runs through the snow." --output=attention.html
"""

from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.errors import UserError


def define_flags(flags: Flags) -> None:
    shared_flags.define_model(flags, ensembles=False)
    flags.text("source", "The sentence. For a language model, its text.", required=True)
    flags.text("target", "A translation to look at. By default, the model's own.")
    flags.texts("output", "A .html page, or a .png, .svg or .pdf picture. It may be repeated.")
    flags.text("kind", "Draws only this in a picture: encoder, decoder or cross.")
    flags.number("layer", "Draws only this layer in a picture, from 1.")
    flags.number("head", "Draws only this head in a picture, from 1.")


def run(arguments: SimpleNamespace) -> None:
    from transformer.plots.figures import FORMATS, format_of

    for path in arguments.output:
        if format_of(path) not in ("html", *FORMATS):
            raise UserError(f"Cannot tell the format of {path}. End its name in .html, .png, .svg or .pdf.")
    options = shared_flags.decoding_options(arguments)
    maps = shared_flags.open_model(arguments).attention(arguments.source, arguments.target, **options)
    choice = {"kind": arguments.kind and arguments.kind.lower(), "layer": arguments.layer, "head": arguments.head}
    has_picture = any(format_of(path) in FORMATS for path in arguments.output)
    for path in arguments.output:
        maps.save(path, **({} if has_picture and format_of(path) == "html" else choice))
    print(maps.target)
