"""One message, or a list of them, in the spelling of any dataset."""

import re
from typing import Any

from data.chat.marks import take_marks
from data.chat.values import as_text, is_blank, parse_cell, plain
from data.errors import DataError

Message = dict[str, Any]  # a role, a content that is text, and any other fields

UNLEARNED = "unlearned"  # marks a message on its way to a `Conversation`
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
CALL_FIELDS = ("tool_calls", "function_call")
TEXT_PARTS = ("text", "input_text", "output_text")
# The start of a list of messages, even if it is cut off or in Python's quotes.
MESSAGES_START = re.compile(
    r"""\s*\[\s*\{\s*(["'])(role|from)\1:\s*\1(system|user|human|assistant|gpt)\1,\s*\1(content|value)\1"""
    r"""|\s*\[\{'content': .*, 'role': '(system|user|assistant)'"""
)


def role_of(fields: dict[str, Any]) -> str | None:
    return ROLES.get(str(fields.get("from", fields.get("role"))).strip().lower())


def holds_messages(value: Any) -> bool:
    """Whether it is a list of messages, or a cell that spells one. Other JSON is text that a model may learn."""
    items = parse_cell(value)
    if isinstance(items, str):
        return bool(MESSAGES_START.match(items))
    return isinstance(items, list) and any(map(is_message, items))


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and bool(role_of(item) and item.keys() & {"content", "value", *CALL_FIELDS})


def read_messages(value: Any, name: str) -> list[Message]:
    items = parse_cell(value)
    if isinstance(items, str) and not is_blank(items):
        raise DataError(f"{name} is not a list of messages in valid JSON. Python's single quotes are not JSON")
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise DataError(f"{name} is not a list of messages")
    return [_read_message(item, number) for number, item in enumerate(items, 1)]


def _read_message(item: dict[str, Any], number: int) -> Message:
    role_key, content_key = ("from", "value") if item.get("from") is not None else ("role", "content")
    role = ROLES.get(str(item.get(role_key)).strip().lower())
    if role is None:
        raise DataError(
            f"message {number} has the {role_key} {item.get(role_key)!r:.40}, not system, user, assistant or tool"
        )
    fields = {key: value for key, value in item.items() if key not in (role_key, content_key) and not is_blank(value)}
    if take_marks(fields):
        fields[UNLEARNED] = True
    fields |= {key: parse_cell(fields[key]) for key in CALL_FIELDS if key in fields}
    content = item.get(content_key)
    if content is None and fields.keys() & CALL_FIELDS:
        content = ""
    message = {"role": role, "content": read_content(content, f"the {content_key} of message {number}")}
    return message | {key: plain(value) for key, value in fields.items() if key not in message}


def read_content(value: Any, name: str) -> str:
    """A text, a number, or a list of parts as OpenAI's API writes it."""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(_read_part(part, name) for part in value)
    text = as_text(value)
    if text is None:
        raise DataError(f"{name} is missing, or is not text")
    return text


def _read_part(part: dict[str, Any], name: str) -> str:
    kind = part.get("type") or "text"
    if kind not in TEXT_PARTS:
        raise DataError(
            f"{name} has a part of the type {kind!r:.40}, and only text parts are read. "
            "Reasoning belongs in the message's reasoning_content, and a call in its tool_calls"
        )
    mark = take_marks(dict(part))
    if mark:
        raise DataError(f"{name} has a part that is marked with {mark}. Only whole messages can be marked")
    return read_content(as_text(part.get("text")), name)


def read_turn(value: Any, name: str, role: str) -> list[Message]:
    """A prompt or an answer: messages of its own, or the content of one message of this role."""
    if is_message(value):
        value = [value]
    if holds_messages(value):
        return read_messages(value, name)
    parts = parse_cell(value)
    if isinstance(parts, list) and any(_is_text_part(part) for part in parts):
        value = parts
    return [{"role": role, "content": read_content(value, name)}]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in TEXT_PARTS and "text" in part
