"""Records of a prompt, a chosen output and a rejected one, in the forms that TRL's datasets have."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from transformer.corpora.conversations import Conversation, checked_text, read_messages
from transformer.corpora.languages import Languages
from transformer.errors import UserError

PROMPTS = ("prompt", "source", "src", "question", "instruction", "input_text", "input")


class Chosen(str):
    """A target that is preferred to another. All but the `preference` task read it as any target."""

    rejected: str

    def __new__(cls, text: str, rejected: str) -> "Chosen":
        chosen = super().__new__(cls, text)
        chosen.rejected = rejected
        return chosen

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return str(self), self.rejected


def is_beyond_a_table(record: Mapping[str, Any], languages: Languages) -> bool:
    """Whether it has lists of turns, or two whole texts and no other that could be their prompt."""
    given = {key.lower(): value for key, value in record.items()}
    if not languages.source:
        return languages.target == "prompt" and isinstance(given.get("prompt"), list)
    if not (outputs := _outputs_in(given, languages)):
        return False
    if any(isinstance(given.get(key), list) for key in ("prompt", *outputs[:1])):
        return "prompt" in given or "chosen" in given
    others = (value for key, value in given.items() if key not in outputs and not key.endswith("id"))
    return len(outputs) == 2 and "prompt" not in given and not any(map(_could_be_a_prompt, others))


def read_record(record: Any, languages: Languages, place: str) -> tuple[str, str]:
    """Where the outputs repeat the prompt, it is what they have in common. A record that lacks a part is blank."""
    given = {key.lower(): value for key, value in record.items()} if isinstance(record, Mapping) else {}
    prompt = next((given[key] for key in (languages.source.lower(), *PROMPTS) if key in given), None)
    system = [{"role": "system", "content": given["system"]}] if given.get("system") else []

    def conversation(turns: list[Any]) -> Conversation:
        messages = read_messages(turns, place)
        return Conversation(messages if messages[0]["role"] == "system" else read_messages([*system, *messages], place))

    if not languages.source:
        return "", conversation(_as_turns(prompt, "user")) if prompt else ""
    require_unlabelled(given, languages, place)
    if not (outputs := [given[key] for key in _outputs_in(given, languages)]) or not all(outputs):
        return "", ""
    if not prompt and len(outputs) == 2 and all(isinstance(one, str) for one in outputs):
        return _split(*(checked_text(one, place) for one in outputs))
    turns = [read_messages(_as_turns(one, "assistant"), place) for one in outputs]
    if any(one[-1]["role"] != "assistant" or one[:-1] != turns[0][:-1] for one in turns):
        raise UserError(f"{place}: the outputs must end in the assistant's turn, and differ only there.")
    before, texts = turns[0][:-1], [one[-1]["content"] for one in turns]
    if not before or before[0]["role"] == "assistant":
        before = [*_as_turns(prompt or [], "user"), *before]
    return (conversation(before), Chosen(*texts) if len(texts) == 2 else texts[0]) if before else ("", "")


def require_unlabelled(names: Iterable[str], languages: Languages, place: object) -> None:
    """In KTO's data, a label says whether a completion is good or bad."""
    if {"completion", "label"} <= {name.strip().lower() for name in names} - {languages.target.lower()}:
        raise UserError(
            f"{place} has a label for each completion, so some may be bad ones. Keep only the good ones. "
            "To read them all, name completion as the target's language."
        )


def _outputs_in(given: Mapping[str, Any], languages: Languages) -> list[str]:
    if given.keys() >= {"chosen", "rejected"}:
        return ["chosen", "rejected"]
    return [key for key in (languages.target.lower(), "completion") if key in given][:1]


def _could_be_a_prompt(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and any(map(str.isalpha, value)))


def _as_turns(value: Any, role: str) -> Any:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _split(chosen: str, rejected: str) -> tuple[str, str]:
    """At the last white space of their common start."""
    common = os.path.commonprefix([chosen, rejected])
    end = max((place for place, letter in enumerate(common) if letter.isspace()), default=len(common))
    return chosen[:end], Chosen(chosen[end:].lstrip(" "), rejected[end:].lstrip(" "))
