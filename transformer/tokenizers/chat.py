"""A published model's chat template. Transformers renders it, in Jinja's sandbox.

The template's special tokens are tokens. The same letters in a message are text, so no message can end its own turn.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformer.corpora.conversations import Message
from transformer.errors import UserError, one_line

# Unicode sets these aside for a program's own use.
_ESCAPE, _OPEN, _CLOSE = "\ufdd0\ufdd1\ufdd2"
_PROBE = "An answer."
_THOUGHT = ("<think>", "</think>")  # They are tokens in a reply, since they end no turn.


class ChatTemplate:
    def __init__(self, tokenizer: Any, special: Mapping[str, int], as_text: Callable[[str], list[int]]) -> None:
        self._tokenizer, self._special, self._as_text = tokenizer, special, as_text
        self._names = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True)))})")

    def prompt(self, messages: Sequence[Message], may_think: bool = True) -> list[int]:
        """Up to where the assistant's next reply begins."""
        options = {} if may_think else {"enable_thinking": False}
        return self._encoded(self._rendered(self._escaped(messages), **options))

    def reply(self, messages: Sequence[Message], content: str, ends: Sequence[int]) -> list[int]:
        """What the template writes after `prompt`, up to an end token. Empty if it does not go on from there."""
        whole = self._escaped([*messages, {"role": "assistant", "content": content}])
        before, ids = self.prompt(messages), self._encoded(self._rendered(whole, add_generation_prompt=False))
        last = next((n for n in range(len(before), len(ids)) if ids[n] in ends), -1)
        return ids[len(before) : last + 1] if ids[: len(before)] == before else []

    def replies(self, messages: Sequence[Message], ends: Sequence[int]) -> list[range]:
        """Where the assistant's turns lie in `prompt`, each with its end token."""

        def marked(content: str) -> str:  # After any reasoning and within any spaces, which a template may take out.
            thought, closing, answer = content.rpartition(_THOUGHT[1])
            return thought + closing + answer.replace(core := answer.strip(), f"{_OPEN}{core}{_CLOSE}", 1)

        text = self._rendered(
            [
                one | {"content": marked(one["content"])} if one["role"] == "assistant" else one
                for one in self._escaped(messages)
            ]
        )
        ids, found = self.prompt(messages), []
        for reply in re.finditer(f"{_OPEN}[^{_OPEN}]*?{_CLOSE}", text):
            before = (re.sub(f"[{_OPEN}{_CLOSE}]", "", text[:place]).rstrip(" ") for place in reply.span())
            first, last = (len(self._encoded(one)) for one in before)
            found.append(
                range(first, next((n + 1 for n in range(last, min(last + 2, len(ids))) if ids[n] in ends), last))
            )
        return found

    def first_and_last(self) -> tuple[int, int | None]:
        """The token that a conversation starts with, and the one that ends a reply."""
        messages = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": _PROBE}]
        text = self._rendered(messages, add_generation_prompt=False)
        after = self._names.search(text.rpartition(_PROBE)[2])
        return self._encoded(text)[0], after and self._special[after[0]]  # type: ignore[return-value]

    def _escaped(self, messages: Sequence[Message]) -> list[Message]:
        def escaped(role: str, content: str) -> str:
            kept, plain = _THOUGHT * (role == "assistant"), re.sub(f"[{_ESCAPE}{_OPEN}{_CLOSE}]", "", content)
            return self._names.sub(lambda name: name[0] if name[0] in kept else _ESCAPE.join(name[0]), plain)

        return [one | {"content": escaped(one["role"], one["content"])} for one in messages]

    def _rendered(self, messages: Sequence[Message], add_generation_prompt: bool = True, **options: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=add_generation_prompt, tokenize=False, **options
            )
        except Exception as error:  # A template may raise anything, and the sandbox has errors of its own.
            start = messages[0]["content"].replace(_ESCAPE, "")[:40]
            raise UserError(
                f"The model's chat template fails on the conversation that starts {start!r}: {one_line(error)}"
            ) from None

    def _encoded(self, text: str) -> list[int]:
        if _ESCAPE not in text:
            return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        parts = enumerate(self._names.split(text))  # Text and tokens, in turn.
        return [
            token
            for n, part in parts
            for token in ([self._special[part]] if n % 2 else self._as_text(part.replace(_ESCAPE, "")))
        ]
