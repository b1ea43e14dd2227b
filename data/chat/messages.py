"""One message, or a list of them, in the spelling of any dataset."""

import re
from typing import Any

from data.chat.marks import refuse_other_marks, take_marks
from data.chat.values import Cell, as_text, is_blank, parse_cell, plain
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
ARGUMENT_NAMES = ("args", "parameters", "input")  # what some libraries call a call's `arguments`
TEXT_PARTS = ("text", "input_text", "output_text")
# The start of a list of messages, even if it is cut off or in Python's quotes.
MESSAGES_START = re.compile(
    r"""\s*\[\s*\{\s*(["'])(role|from)\1:\s*\1(system|user|human|assistant|gpt)\1,\s*\1(content|value)\1"""
    r"""|\s*\[\{'content': .*, 'role': '(system|user|assistant)'"""
)


def role_of(fields: dict[str, Any]) -> str | None:
    return ROLES.get(str(fields.get("from") or fields.get("role")).strip().lower())


def holds_messages(value: Any) -> bool:
    """Whether it is a list of messages, or a cell that spells one. Other JSON is text that a model may learn."""
    items = parse_cell(value)
    if isinstance(items, str):
        return bool(MESSAGES_START.match(items))
    return isinstance(items, list) and any(map(is_message, items))


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and bool(role_of(item) and item.keys() & {"content", "value", *CALL_FIELDS})


def calls_of(message: Message) -> list[dict[str, Any]]:
    """The name and arguments of each of its calls."""
    fields = [message[name] for name in CALL_FIELDS if name in message]
    calls = [call for field in fields for call in (field if isinstance(field, list) else [field])]
    functions = [call.get("function", call) for call in calls if isinstance(call, dict)]
    return [function for function in functions if isinstance(function, dict)]


def read_messages(value: Any, name: str) -> list[Message]:
    items = parse_cell(value)
    if isinstance(items, str) and not is_blank(items):
        raise DataError(f"{name} is not a list of messages in valid JSON. Python's single quotes are not JSON")
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise DataError(f"{name} is not a list of messages")
    return [_read_message(item, number) for number, item in enumerate(items, 1)]


def _read_message(item: dict[str, Any], number: int) -> Message:
    role_key, content_key = ("from", "value") if item.get("from") else ("role", "content")
    role = role_of(item)
    if role is None:
        raise DataError(
            f"message {number} has the {role_key} {item.get(role_key)!r:.40}, not system, user, assistant or tool"
        )
    fields = {key: value for key, value in item.items() if key not in (role_key, content_key) and not is_blank(value)}
    mark = take_marks(fields)
    calls = {key: parse_cell(fields.pop(key)) for key in CALL_FIELDS if key in fields}
    refuse_other_marks(fields)
    for call in calls_of(calls):
        for name in ARGUMENT_NAMES:
            if name in call and "arguments" not in call:
                raise DataError(f"a call in message {number} has {name}. Rename it to arguments, which templates read")
    content = item.get(content_key)
    if content is None and calls:
        content = ""
    message = message_of(role, content, f"the {content_key} of message {number}")
    if mark:
        message[UNLEARNED] = True
    return message | {key: plain(value) for key, value in (fields | calls).items() if key not in message}


def message_of(role: str, content: Any, name: str) -> Message:
    """A content is a text, a number, or a list of parts as OpenAI's API writes it.

    A part's other keys become fields such as `content.image`. No template reads those, so a warning names them.
    """
    if not isinstance(content, list) or not all(map(_is_part, content)):
        return {"role": role, "content": _read_text(content, name)}
    message = {"role": role, "content": ""}
    for part in content:
        text, others = _read_part(part, name)
        message["content"] += text
        message |= {f"content.{key}": plain(value) for key, value in others.items() if not is_blank(value)}
    return message


def _read_text(value: Any, name: str) -> str:
    if isinstance(value, dict | list):
        raise DataError(f"{name} is an object or a list, not text. Write it as a string of JSON")
    text = as_text(value)
    if text is None:
        raise DataError(f"{name} is missing, or is not text")
    return text


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and bool(item.keys() & {"type", "text"})


def _read_part(part: dict[str, Any], name: str) -> tuple[str, dict[str, Any]]:
    """Its text, and its other fields."""
    others = dict(part)
    kind = others.pop("type", None) or "text"
    if kind not in TEXT_PARTS:
        raise DataError(
            f"{name} has a part of the type {kind!r:.40}, and only text parts are read. "
            "Reasoning belongs in the message's reasoning_content, and a call in its tool_calls"
        )
    text = _read_text(others.pop("text", None), name)
    mark = take_marks(others)
    if mark:
        raise DataError(f"{name} has a part that is marked with {mark}. Only whole messages can be marked")
    refuse_other_marks(others)
    return text, others


def read_turn(value: Any, name: str, role: str) -> list[Message]:
    """A prompt or an answer: messages of its own, or the content of one message of this role."""
    if isinstance(value, str) and not isinstance(value, Cell):
        return [message_of(role, value, name)]
    parsed = parse_cell(value)
    if is_message(parsed):
        parsed = [parsed]
    if holds_messages(parsed):
        return read_messages(parsed, name)
    has_parts = isinstance(parsed, list) and any(map(_is_text_part, parsed))
    return [message_of(role, parsed if has_parts else value, name)]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in TEXT_PARTS and "text" in part
