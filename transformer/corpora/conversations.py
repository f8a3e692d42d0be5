"""Conversations, as OpenAI's `messages` and ShareGPT's `conversations` have them."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from transformer.corpora.languages import Languages
from transformer.errors import UserError

Message = dict[str, str]

SPEAKERS = Languages("user", "assistant")
KEYS = ("messages", "conversations", "conversation")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}


class Conversation(str):
    """The turns that lead up to a reply. As text it is their transcript, which a model with no chat template reads.

    No text can pass for one, so none can add a turn.
    """

    messages: tuple[Message, ...]

    def __new__(cls, messages: Iterable[Message]) -> "Conversation":
        messages = tuple(messages)
        lines = (f"{one['role']}: {one['content']}" for one in messages)
        is_one_turn = [one["role"] for one in messages] == ["user"]
        conversation = super().__new__(cls, messages[0]["content"] if is_one_turn else "\n".join(lines))
        conversation.messages = messages
        return conversation

    def __getnewargs__(self) -> tuple[Any]:
        return (self.messages,)


def read_messages(turns: Any, place: str) -> list[Message]:
    if not isinstance(turns, list | tuple) or not turns:
        raise UserError(f'{place}: a conversation is a list of turns such as {{"role": "user", "content": "Hello"}}.')
    return [_message(turn, place) for turn in turns]


def as_a_pair(turns: Any, place: str) -> tuple[str, str]:
    """The last reply, after all that leads up to it. A conversation with no reply is blank."""
    messages = read_messages(turns, place)
    last = max((index for index, one in enumerate(messages) if one["role"] == "assistant"), default=0)
    return (Conversation(messages[:last]), messages[last]["content"]) if last else ("", "")


def find_turns(record: Mapping[str, Any]) -> Any:
    """ShareGPT keeps the system's turn beside the others."""
    given = {key.lower(): value for key, value in record.items()}
    turns = next((value for key, value in given.items() if key in KEYS and isinstance(value, list)), None)
    if turns and not {"role", "from", "content", "value"} & _fields(turns[0])[1].keys():
        return None
    if turns and given.get("system") and _fields(turns[0])[0] != "system":
        return [{"role": "system", "content": given["system"]}, *turns]
    return turns


def checked_text(text: str, place: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{place}: holds half of a \\u escape pair, which is no character.")
    return text


def _fields(turn: Any) -> tuple[str | None, dict[str, Any]]:
    """Its role, if that is a known one, and all that it has."""
    given = {str(key).lower(): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
    return _ROLES.get(str(given.get("role", given.get("from"))).lower()), given


def _message(turn: Any, place: str) -> Message:
    role, given = _fields(turn)
    content = given.get("content", given.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if given.get("tool_calls") or not isinstance(content, str) or not role:
        raise UserError(
            f"{place}: a turn needs a role, which is system, user or assistant, and text as its content, with no "
            f"pictures or calls of tools. One is {reprlib.repr(turn)}."
        )
    if role == "assistant" and str(given.get("weight")) in ("0", "0.0"):
        raise UserError(
            f"{place}: a reply has weight 0, but every reply is trained on. Take out that turn or its weight."
        )
    return {"role": role, "content": unicodedata.normalize("NFC", checked_text(content, place))}
