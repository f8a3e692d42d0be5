"""Records of a prompt, a chosen output and a rejected one, in the forms that TRL's datasets have."""

import os
from collections.abc import Mapping
from typing import Any

from transformer.corpora.conversations import Conversation, checked_text, read_messages
from transformer.corpora.languages import Languages, means
from transformer.errors import UserError

PROMPTS = ("prompt", "source", "src", "question", "instruction")
COLUMNS = ("prompt", "completion", "chosen", "rejected")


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
    """Whether it has lists of turns, or two whole texts with no prompt beside them. Other records are plain rows."""
    given = {key.lower(): value for key, value in record.items()}
    if not languages.source:
        return languages.target == "prompt" and isinstance(given.get("prompt"), list)
    if not given.keys() >= {"chosen", "rejected"}:
        return isinstance(given.get("prompt"), list) and "completion" in given
    has_prompt = any(key in PROMPTS or means(key, languages.source) for key in given)
    return not has_prompt or any(isinstance(given.get(key), list) for key in COLUMNS)


def read_record(record: Any, languages: Languages, place: str) -> tuple[str, str]:
    """Where the outputs repeat the prompt, it is what they have in common."""
    given = {key.lower(): value for key, value in record.items()} if isinstance(record, Mapping) else {}
    if not languages.source:
        return "", Conversation(read_messages(given.get("prompt"), place))
    outputs = [given.get(key) for key in (("chosen", "rejected") if "chosen" in given else ("completion",))]
    if "prompt" not in given and all(isinstance(one, str) for one in outputs) and len(outputs) == 2:
        return _split(*(checked_text(str(one), place) for one in outputs))
    turns = [read_messages(_as_turns(one, "assistant"), place) for one in outputs]
    if any(one[-1]["role"] != "assistant" or one[:-1] != turns[0][:-1] for one in turns):
        raise UserError(f"{place}: the outputs must end in the assistant's turn, and differ only there.")
    before = turns[0][:-1]
    if not before or (isinstance(given.get("prompt"), list) and given["prompt"] and before[0]["role"] == "assistant"):
        before = [*read_messages(_as_turns(given.get("prompt"), "user"), place), *before]
    texts = [one[-1]["content"] for one in turns]
    return Conversation(before), Chosen(*texts) if len(texts) == 2 else texts[0]


def _as_turns(value: Any, role: str) -> Any:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _split(chosen: str, rejected: str) -> tuple[str, str]:
    """At the last white space of their common start."""
    common = os.path.commonprefix([chosen, rejected])
    end = max((place for place, letter in enumerate(common) if letter.isspace()), default=len(common))
    return chosen[:end], Chosen(chosen[end:].lstrip(" "), rejected[end:].lstrip(" "))
