"""Conversations, as OpenAI's `messages` and ShareGPT's `conversations` have them."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from transformer.errors import UserError

Message = dict[str, str]

KEYS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant"}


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
    return next((value for key, value in record.items() if key.lower() in KEYS and isinstance(value, list)), None)


def _message(turn: Any, place: str) -> Message:
    given = {str(key).lower(): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if given.get("tool_calls") or not isinstance(content, str) or not re.fullmatch("[A-Za-z_]{1,30}", str(role or "")):
        raise UserError(
            f"{place}: a turn needs a role, such as user or assistant, and text as its content, with no pictures or "
            f"calls of tools. One is {reprlib.repr(turn)}."
        )
    if re.search("[\ud800-\udfff]", content):
        raise UserError(f"{place}: holds half of a \\u escape pair, which is no character.")
    return {"role": _ROLES.get(name := str(role).lower(), name), "content": unicodedata.normalize("NFC", content)}
