"""Continues text with a language model, or answers a conversation.

Example:
  transformer generate --workdir=workdirs/smollm --chat --prompt="Name three rivers." --max_tokens=100
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import json_line
from transformer.errors import UserError

Record = dict[str, Any]


def define_flags(flags: Flags) -> None:
    shared_flags.define_model(flags)
    flags.text("prompt", "The text to continue, which is printed too. Without it, the model starts a sentence.", "")
    flags.text("input", "A file with a prompt a line, or JSON Lines with `prompt` or `messages`. - is standard input.")
    flags.text("output", "The file to write, which appears only when it is complete. By default, standard output.")
    flags.switch("chat", "Takes each prompt as the user's message, and prints the reply.")
    flags.number("max_tokens", "The most tokens to add.", default=50)
    shared_flags.define_decoding(flags)


def run(arguments: SimpleNamespace) -> None:
    from transformer.cli.streams import output_stream, windows

    if arguments.input and arguments.prompt:
        raise UserError("--prompt and --input both give the prompts. Leave out one.")
    options = shared_flags.decoding_options(arguments) | {"chat": arguments.chat}
    records = _records(arguments.input) if arguments.input else None
    with output_stream(arguments.output) as output:
        model = shared_flags.open_model(arguments)
        if records is None:
            print(*model.generate([arguments.prompt], **options), file=output)
        for window in windows(records or (), lambda item: len(item[1])):
            lines, prompts, given = zip(*window, strict=True)
            texts = model.generate(prompts, with_prompt=False, line_numbers=lines, **options)
            output.writelines(json_line(one | {"text": text}) + "\n" for one, text in zip(given, texts, strict=True))
            output.flush()


def _records(path: str) -> Iterator[tuple[int, str, Record]]:
    """Each prompt after its number, and with what to print of it. Blank lines are skipped."""
    from transformer import storage
    from transformer.corpora.conversations import Conversation, checked_text, find_turns, read_messages
    from transformer.corpora.files import READERS, find_file
    from transformer.corpora.formats.json_values import read_values
    from transformer.corpora.text import plain_name, read_lines

    if not (file := find_file(storage.locate("/dev/stdin" if path == "-" else path))):
        raise UserError(f"--input: there is no file {path}.")
    if (suffix := plain_name(file).suffix) not in (".json", ".jsonl", ".ndjson"):
        if suffix in READERS:
            raise UserError(f"--input: {file} is a table. Save its prompts as plain text or as JSON Lines.")
        return ((n, line, {"line": n, "prompt": line}) for n, line in enumerate(read_lines(file), 1) if line.strip())

    def of_value(place: str, value: Any) -> tuple[int, str, Record]:
        record, number = value if isinstance(value, dict) else {"prompt": value}, int(place.split()[1])
        prompt = find_turns(record) or next((one for key, one in record.items() if key.lower() == "prompt"), None)
        if not isinstance(prompt, str | list):
            raise UserError(f"{file}, {place}: expected text as `prompt`, or a list as `messages`.")
        if isinstance(prompt, list):
            messages = read_messages(prompt, f"{file}, {place}")
            has_reference = len(messages) > 1 and messages[-1]["role"] == "assistant"
            prompt = Conversation(messages[:-1] if has_reference else messages)
        own = {f"input_{key}" if key in ("line", "text") else key: one for key, one in record.items()}
        return number, checked_text(prompt, f"{file}, {place}"), {"line": number} | own

    return (of_value(*one) for one in read_values(file, as_written=False))
