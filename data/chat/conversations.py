"""The forms in which a row can hold a conversation."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from data.chat.marks import is_bookkeeping, refuse_other_marks, take_marks
from data.chat.messages import CALL_FIELDS, Message, message_of, read_messages, read_turn
from data.chat.messages import ROLES as ROLES
from data.chat.messages import UNLEARNED as UNLEARNED
from data.chat.values import is_blank, parse_cell, parse_flag, plain, texts_in
from data.errors import DataError

# Tokenizing takes about 280 bytes of memory a character, and the template renders all messages for each answer.
MAX_CHARACTERS = 2_000_000
MAX_MESSAGES = 2_000
PROMPT_FIELDS = ("tools", "documents")  # the fields of a row that Transformers gives every template


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # the messages that are learned
    where: str
    fields: dict[str, Any] = field(default_factory=dict)  # the rest of the row, for the template

    def __len__(self) -> int:
        return sum(map(len, texts_in(self._essence())))

    def identity(self) -> str:
        """Equal for copies of a conversation, whatever their ids and sources."""
        return json.dumps(self._essence())

    def _essence(self) -> list[Any]:
        messages = [
            {key: value for key, value in message.items() if key == "content" or not is_bookkeeping(key, value)}
            for message in self.messages
        ]
        return messages + [self.fields[name] for name in PROMPT_FIELDS if name in self.fields]


# A form takes its fields out of the row. It gives the messages that are only read, and then those to learn from.
Turns = tuple[list[Message], list[Message]]


def _message_list(name: str, row: dict[str, Any]) -> Turns:
    return [], read_messages(row.pop(name), name)


def _pair(prompt: str, answer: str, row: dict[str, Any]) -> Turns:
    context = _history(row) + read_turn(row.pop(prompt), prompt, "user")
    return context, read_turn(row.pop(answer), answer, "assistant")


def _alpaca(row: dict[str, Any]) -> Turns:
    question = message_of("user", row.pop("instruction"), "instruction")
    if not is_blank(row.get("input")):
        more = message_of("user", row.pop("input"), "input")
        texts = [message["content"] for message in (question, more) if message["content"].strip()]
        question |= more | {"content": "\n\n".join(texts)}
    return [*_history(row), question], [message_of("assistant", row.pop("output"), "output")]


def _history(row: dict[str, Any]) -> list[Message]:
    pairs = parse_cell(row.pop("history", None))
    if is_blank(pairs):
        return []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError("history is not a list of [question, answer]")
    return [
        message_of(role, text, "a turn of history")
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


FORMS: dict[tuple[str, ...], Callable[[dict[str, Any]], Turns]] = {
    ("messages",): partial(_message_list, "messages"),
    ("conversations",): partial(_message_list, "conversations"),
    ("prompt", "completion"): partial(_pair, "prompt", "completion"),
    ("instruction", "output"): _alpaca,
    ("question", "answer"): partial(_pair, "question", "answer"),
    ("query", "response"): partial(_pair, "query", "response"),
}
FIELDS = {"system", "input", "history", *(name for names in FORMS for name in names)}
LISTED_FORMS = "; ".join(" and ".join(names) for names in FORMS)
PREFERENCE_PAIRS = (
    "These are preference pairs, with a chosen and a rejected answer. To learn the chosen one, "
    "make it the completion or the last message."
)
SINGLE_MESSAGES = (
    "The rows look like single messages, each with its role, so the data holds no conversation and every token would "
    'be learned. Put each list of messages in one row, under "messages".'
)


def conversation_fields(names: Collection[str]) -> list[str]:
    """Those of `names` that a conversation is made from, or none if they fit no form."""
    usual = {name.strip().lower(): name for name in names}
    fits = any(usual.keys() >= set(needed) for needed in FORMS)
    return [name for key, name in usual.items() if fits and key in FIELDS]


def read_conversation(row: Mapping[str, Any], where: str) -> Conversation | DataError | None:
    """The conversation of a row that fits a form. None if all its answers are blank or marked not to be learned."""
    try:
        return _read({name.strip().lower(): value for name, value in row.items()}, where)
    except DataError as error:
        return DataError(f"{where}: {error}.")


def _read(row: dict[str, Any], where: str) -> Conversation | None:
    if take_marks(row):
        return None
    fitting = [needed for needed in FORMS if row.keys() >= set(needed)]
    filled = [needed for needed in fitting if not is_blank(row[needed[0]])]
    context, rest = FORMS[(filled or fitting)[0]](row)
    if not is_blank(row.get("system")) and all(message["role"] != "system" for message in context + rest):
        system = [message_of("system", row.pop("system"), "system")]
    else:
        system = []
    messages = system + context + rest
    refuse_other_marks({name: value for name, value in row.items() if name not in PROMPT_FIELDS})
    _require_chosen_answer(row, messages)

    # In a list of messages, a greeting before the user has spoken answers nothing.
    roles = [message["role"] for message in messages]
    first = len(system + context) if context else [*roles, "user"].index("user")
    answers = [number for number in range(first, len(messages)) if roles[number] == "assistant"]
    if not answers:
        raise DataError("the conversation has no answer of the assistant to a user")
    unlearned = [message.pop(UNLEARNED, False) for message in messages]
    answers = [number for number in answers if _says_something(messages[number]) and not unlearned[number]]
    if not answers:
        return None

    conversation = Conversation(messages, answers, where, _template_fields(row))
    if len(messages) > MAX_MESSAGES or len(conversation) > MAX_CHARACTERS:
        raise DataError(
            f"a conversation is over the limit of {MAX_CHARACTERS:,} characters or {MAX_MESSAGES:,} messages. Split it"
        )
    return conversation


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & CALL_FIELDS)


def _require_chosen_answer(row: dict[str, Any], messages: list[Message]) -> None:
    """A row that also holds a preference pair must end with the pair's chosen answer."""
    chosen = row.get("chosen")
    if is_blank(chosen) or chosen is True or not messages:
        return
    last = messages[-1]
    if last["role"] != "assistant" or last["content"] not in [chosen, *texts_in(parse_cell(chosen))]:
        raise DataError(PREFERENCE_PAIRS.removesuffix("."))


def _template_fields(row: dict[str, Any]) -> dict[str, Any]:
    fields = {name: parse_flag(parse_cell(value)) for name, value in row.items()}
    if isinstance(fields.get("chat_template_kwargs"), dict):
        fields |= fields.pop("chat_template_kwargs")
    return {name: plain(value) for name, value in fields.items() if not is_blank(value)}
