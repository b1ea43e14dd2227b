"""Where the answers are in a rendered conversation, and what of the row the template has left out.

A template is a program, so both are found by experiment: change one thing in the messages, and render them again.
"""

import json
import os
import uuid
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from data.chat.conversations import Conversation
from data.chat.marks import is_bookkeeping
from data.chat.messages import CALL_FIELDS, Message, calls_of, holds_messages
from data.chat.values import texts_in
from data.errors import DataError

if TYPE_CHECKING:
    from data.chat.template import Chat

# No text holds it, and no filter of a template changes or escapes digits.
PROBE = str(uuid.uuid4().int)
Span = tuple[int, int]
# A store's manifest counts conversations under these keys, and under the words for whatever else is left out.
WARNINGS = {
    "quoted arguments": "a call's arguments are a string in {share}, which {template} chat template encodes as JSON "
    "a second time, as in Transformers. The model would learn the quotes and backslashes. Write them as an object.",
    "markers": "a message holds a special token's name in {share}. That stays text, and {template} chat template "
    "adds its own markers around it. If the rows are rendered already, take the markers out.",
    "messages as text": "a message's text spells a list of messages in {share}, and stays text. If those are turns, "
    "write them as a list and not as a string.",
}
LEFT_OUT = "{template} chat template leaves out {what} in {share}, so the model never sees it."


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]  # of the answers, each from the end of its prompt through the end of its turn
    answer_bytes: int  # without what the template puts around them
    left_out: frozenset[str] = frozenset()  # in words, for a warning, or as a key of WARNINGS


def find_answers(chat: "Chat", conversation: Conversation) -> Rendered:
    fields = {name: value for name, value in conversation.fields.items() if name in chat.reads}
    rendering = _Rendering(chat, chat.hide_messages(conversation.messages), chat.hide(fields))
    rendering.require_calls_written()
    spans = [rendering.span(number) for number in conversation.answers]
    size = sum(map(rendering.answer_bytes, conversation.answers, spans))
    left_out = rendering.lost_contents() | rendering.lost_fields(conversation) | rendering.doubts(conversation)
    return Rendered(rendering.text, spans, size, frozenset(left_out))


class _Rendering:
    def __init__(self, chat: "Chat", messages: list[Message], fields: dict[str, Any]) -> None:
        self.chat, self.messages, self.fields = chat, messages, fields
        self.text = chat.render(messages, fields)

    def _with(self, number: int, message: Message) -> str:
        """The text with another message in one place."""
        return self.chat.render(_replaced(self.messages, number, message), self.fields)

    def _is_same(self, messages: list[Message], fields: dict[str, Any]) -> bool:
        try:
            return self.chat.render(messages, fields) == self.text
        except DataError:  # the template needs what was taken away
            return False

    def _ignores(self, number: int, name: str) -> bool:
        return self._is_same(_replaced(self.messages, number, _without(self.messages[number], name)), self.fields)

    def require_calls_written(self) -> None:
        """Without its call, a turn would teach the model to answer with nothing."""
        for number, message in enumerate(self.messages):
            for name in message.keys() & CALL_FIELDS:
                if self._ignores(number, name):
                    raise DataError(
                        f"message {number + 1} has {name}, which the chat template does not write. "
                        "Write the call into its content, or use a tokenizer whose template writes tool_calls."
                    )

    def span(self, number: int) -> Span:
        return self._start(number), self._end(number)

    def _start(self, number: int) -> int:
        if self.chat.opens_turns:
            prompt = self.chat.render(self.messages[:number], self.fields, opening=True)
            if self.text.startswith(prompt):
                return len(prompt)
        # The template has no prompt for an answer, or opens the last answer in another way than the earlier ones.
        before = self._with(number, {"role": "assistant", "content": PROBE}).partition(PROBE)[0]
        before = before.removesuffix(" ")  # a last space belongs to the answer's first token
        start = len(os.path.commonprefix([before, self.text]))  # noqa: RUF071  # these are no paths
        if self.chat.turn_end.search(before, start):
            raise DataError(f"the chat template rewrites what comes before message {number + 1}.")
        return start

    def _end(self, number: int) -> int:
        """After the first special token that follows all that the message says."""
        message = self.messages[number]
        _, found, after = self._with(number, _probed(message)).rpartition(PROBE)
        if not found:
            raise DataError(f"the chat template leaves out the end of message {number + 1}, which is an answer.")
        has_calls = message.keys() & CALL_FIELDS
        ending = (self.chat.call_end if has_calls else self.chat.turn_end).search(after)
        is_last = number == len(self.messages) - 1
        if not ending or not (is_last or self.chat.ends_every_turn) or not self.text.endswith(after[ending.end() :]):
            raise DataError(f"the chat template does not end message {number + 1} with a special token.")
        return len(self.text) - len(after) + ending.end()

    def answer_bytes(self, number: int, span: Span) -> int:
        message = self.messages[number]
        answer = self.text[slice(*span)]
        content = self.chat.with_aliases(message["content"])
        if message.keys() == {"role", "content"} and content in answer:
            return self.chat.count_bytes(content)
        # The answer has more than its content, or less. What stands around a bare answer is the template's own.
        later = [] if message.keys() & CALL_FIELDS else self.messages[number + 1 :]
        messages = [*self.messages[:number], {"role": "assistant", "content": PROBE}, *later]
        bare = _Rendering(self.chat, messages, self.fields)
        frame = bare.text[slice(*bare.span(number))].replace(PROBE, "")
        return max(0, self.chat.count_bytes(answer) - self.chat.count_bytes(frame))

    def lost_contents(self) -> set[str]:
        squeezed = _squeeze(self.text)
        lost = set()
        for number, message in enumerate(self.messages):
            content = self.chat.with_aliases(message["content"])
            escaped = json.dumps(content, ensure_ascii=False)[1:-1]
            is_there = _squeeze(content) in squeezed or _squeeze(escaped) in squeezed
            if is_there and content.strip() and message["role"] in ("system", "tool"):
                is_there = PROBE in self._with(number, message | {"content": PROBE})  # an answer may repeat its words
            if not is_there:
                lost.add(f"text of the role {message['role']}")
        return lost

    def lost_fields(self, conversation: Conversation) -> set[str]:
        """The fields that hold text, and without which the conversation would be rendered the same."""
        contents = {message["content"].strip() for message in conversation.messages}
        lost = set()
        for name, value in conversation.fields.items():
            texts = {text.strip() for text in texts_in(value)}
            if is_bookkeeping(name, value) or (texts and texts <= contents):
                continue
            if name not in self.fields or self._is_same(self.messages, _without(self.fields, name)):
                lost.add(name)
        for number, message in enumerate(self.messages):
            own = {"role", "content", "name"} if message["role"] == "tool" else {"role", "content"}
            for name in message.keys() - own - set(CALL_FIELDS):
                if not is_bookkeeping(name, message[name]) and self._ignores(number, name):
                    lost.add(name)
        return {f"the field {name!r:.60}" for name in lost}

    def doubts(self, conversation: Conversation) -> set[str]:
        """The keys of WARNINGS that apply."""
        contents = [message["content"] for message in conversation.messages]
        arguments = [call.get("arguments") for message in self.messages for call in calls_of(message)]
        quoted = [json.dumps(each, ensure_ascii=False) for each in arguments if each and isinstance(each, str)]
        found = {
            "quoted arguments": any(self.chat.with_aliases(text) in self.text for text in quoted),
            "markers": any(map(self.chat.special_marker.search, contents)),
            "messages as text": any(map(holds_messages, contents)),
        }
        return {key for key, applies in found.items() if applies}


def _probed(message: Message) -> Message:
    """The message with the probe at the end of its content, and among the arguments of its calls."""
    probed = {name: _probe_arguments(value) if name in CALL_FIELDS else value for name, value in message.items()}
    if message["content"].strip() or probed == message:
        probed["content"] += PROBE
    return probed


def _probe_arguments(value: Any) -> Any:
    if isinstance(value, list):
        return [_probe_arguments(call) for call in value]
    if not isinstance(value, dict):
        return value
    if "function" in value:
        return value | {"function": _probe_arguments(value["function"])}
    arguments = value.get("arguments") or {}
    return value | {"arguments": arguments | {PROBE: PROBE} if isinstance(arguments, dict) else f"{arguments}{PROBE}"}


def _replaced(messages: list[Message], number: int, message: Message) -> list[Message]:
    return [*messages[:number], message, *messages[number + 1 :]]


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _squeeze(text: str) -> str:
    """Templates trim and re-space texts, which loses nothing."""
    return "".join(text.split())
