"""Conversations under `data.rules` 1 and 2. Runs that began with these resume with them, so nothing here may change."""

import json
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from data.chat.answers import Rendered
from data.chat.conversations import Conversation
from data.chat.messages import UNLEARNED, Message
from data.errors import DataError

if TYPE_CHECKING:
    from data.chat.template import Chat

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}


def _string(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)  # content in parts, as OpenAI's API writes it
    if not isinstance(value, str):
        raise DataError(f"{name} is missing, or is not text")
    return value


def _parsed(value: Any) -> Any:
    """In a table, a list is a cell of JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _turns(value: Any, name: str) -> list[Message]:
    value = _parsed(value)
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise DataError(f"{name} is not a list of messages")
    messages = []
    for number, turn in enumerate(value, 1):
        role, content = ("from", "value") if "from" in turn else ("role", "content")
        if (known := ROLES.get(str(turn.get(role)).strip().lower())) is None:
            raise DataError(
                f"message {number} has the {role} {turn.get(role)!r:.40}, not system, user, assistant or tool"
            )
        if turn.get("tool_calls"):
            raise DataError(f"message {number} has tool_calls. Write them into its content")
        messages.append({"role": known, "content": _string(turn.get(content), f"the {content} of message {number}")})
        if turn.get("weight") == 0:
            messages[-1][UNLEARNED] = ""
    return messages


# A form gives the messages that are only read, and then those whose assistant turns are learned.
def _messages(row: Mapping[str, Any]) -> tuple[list[Message], list[Message]]:
    return [], _turns(row["messages"], "messages")


def _sharegpt(row: Mapping[str, Any]) -> tuple[list[Message], list[Message]]:
    return [], _turns(row["conversations"], "conversations")


def _completion(row: Mapping[str, Any]) -> tuple[list[Message], list[Message]]:
    prompt, completion = (
        _turns(row[name], name)
        if isinstance(row[name], list)
        else [{"role": role, "content": _string(row[name], name)}]
        for name, role in (("prompt", "user"), ("completion", "assistant"))
    )
    return prompt, completion


def _alpaca(row: Mapping[str, Any]) -> tuple[list[Message], list[Message]]:
    parts = _string(row["instruction"], "instruction"), _string(row.get("input") or "", "input")
    question = {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}
    pairs = _parsed(row.get("history") or [])
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError("history is not a list of [question, answer]")
    earlier = [
        {"role": role, "content": _string(text, "a turn of history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*earlier, question], [{"role": "assistant", "content": _string(row["output"], "output")}]


FORMS: dict[tuple[str, ...], Callable[[Mapping[str, Any]], tuple[list[Message], list[Message]]]] = {
    ("messages",): _messages,
    ("conversations",): _sharegpt,
    ("prompt", "completion"): _completion,
    ("instruction", "output"): _alpaca,
}
FIELDS = {"system", "input", "history", *(name for names in FORMS for name in names)}


def conversation_fields(names: Collection[str]) -> list[str]:
    """Those of `names` that a conversation is made from, or none if they fit no form."""
    usual = {name.strip().lower(): name for name in names}
    fits = any(usual.keys() >= set(needed) for needed in FORMS)
    return [name for key, name in usual.items() if fits and key in FIELDS]


def read_conversation(row: Mapping[str, Any], where: str) -> Conversation | DataError | None:
    """The conversation of a row that fits a form. None if all its answers are blank."""
    row = {name.strip().lower(): value for name, value in row.items()}
    fitting = [needed for needed in FORMS if row.keys() >= set(needed)]
    form = FORMS[next((needed for needed in fitting if row[needed[0]] is not None), fitting[0])]
    try:
        context, rest = form(row)
        if row.get("system") and all(message["role"] != "system" for message in context + rest):
            context = [{"role": "system", "content": _string(row["system"], "system")}, *context]
    except DataError as error:
        return DataError(f"{where}: {error}.")
    messages = context + rest
    # A greeting that nothing comes before answers nothing.
    answers = [n for n, message in enumerate(messages) if n >= max(1, len(context)) and message["role"] == "assistant"]
    if not answers:
        return DataError(f"{where}: the conversation has no answer of the assistant.")
    unlearned = [message.pop(UNLEARNED, None) is not None for message in messages]
    answers = [n for n in answers if messages[n]["content"].strip() and not unlearned[n]]
    return Conversation(messages, answers, where) if answers else None


def find_answers(chat: "Chat", conversation: Conversation) -> Rendered:
    """An answer reaches from the end of its prompt through the marker that ends the last answer of a conversation."""
    messages = chat.hide_messages(conversation.messages)
    text = chat.render(messages)
    spans = []
    for number in conversation.answers:
        prompt = chat.render(messages[:number], opening=True)
        if not (chat.opens_turns and text.startswith(prompt)):
            prompt = chat.up_to_answer(messages[:number])
        end = text.find(chat.first_marker, len(prompt))
        if not text.startswith(prompt) or end < 0:
            raise DataError(f"the chat template rewrites what comes before message {number + 1}, or leaves it open.")
        spans.append((len(prompt), end + len(chat.first_marker)))
    size = sum(len(conversation.messages[number]["content"].encode()) for number in conversation.answers)
    return Rendered(text, spans, size)
