"""What every reader takes and yields, and the rules for a row that all formats share."""

import codecs
import io
import re
import shlex
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from data.chat import earlier
from data.chat.conversations import (
    LISTED_FORMS,
    PREFERENCE_PAIRS,
    SINGLE_MESSAGES,
    Conversation,
    conversation_fields,
    read_conversation,
)
from data.chat.messages import holds_messages, role_of
from data.chat.values import Cell, Numeral, is_blank
from data.errors import DataError, check_choice, require

MAX_DOCUMENT_BYTES = 256 << 20
# The version of the rules that decide which text is trained on, and in which order. A run keeps those it began with.
RULES = 3
# Fields that tell why a row without a text is no conversation either.
NEAR_MISSES = {
    ("chosen", "rejected"): PREFERENCE_PAIRS,
    ("role", "content"): SINGLE_MESSAGES,
    ("from", "value"): SINGLE_MESSAGES,
}

# A text, the tokens of a pre-tokenized text, a conversation, None for an empty row, or what is wrong with a bad row.
Record = str | np.ndarray | Conversation | DataError | None


@dataclass(frozen=True)
class DataFile:
    name: str
    opener: Callable[[str], AbstractContextManager[io.BufferedReader]]
    in_archive: bool = False

    def open(self) -> AbstractContextManager[io.BufferedReader]:
        """The content, decompressed."""
        return self.opener(self.name)


@dataclass(frozen=True)
class ReadSettings:
    """How files or a Hub dataset become documents. configs/data/default.yaml explains each setting."""

    text_field: str = "text"
    text_unit: str = "file"
    format: str | None = None
    encoding: str | None = None
    on_error: str = "raise"
    subset: str | None = None
    split: str | None = "train"
    revision: str | None = None
    rules: int = RULES
    prefer_conversations: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            # YAML reads a column or a revision called 2024 as a number.
            if value is not None and name not in ("rules", "prefer_conversations"):
                object.__setattr__(self, name, str(value))
        if self.text_field is None:
            raise DataError("data.text_field=null names no field. Give the field or column that holds the text.")
        check_choice("text_unit", self.text_unit, ("file", "paragraph", "line"))
        check_choice("on_error", self.on_error, ("raise", "skip"))
        require("data.prefer_conversations", self.prefer_conversations, bool)
        check_choice("rules", self.rules, tuple(range(1, RULES + 1)))
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise DataError(f"data.encoding={self.encoding} is not known. Try utf-8, cp1252 or utf-16-le.") from None

    @cached_property
    def seeks_conversations(self) -> bool:
        """Whether a row that has the text field may still be read as a conversation."""
        names_messages = conversation_fields([self.text_field.rpartition(".")[2]])
        return self.rules > 2 and bool(self.prefer_conversations or names_messages)


def matching_fields(names: Iterable[str], wanted: str) -> list[str]:
    """The fields called `wanted`, or else those that differ from it only in case or surrounding space."""
    names = list(names)
    return [name for name in names if name == wanted] or [
        name for name in names if name.strip().casefold() == wanted.strip().casefold()
    ]


def find_field(names: Iterable[str], wanted: str, where: str) -> str:
    names = list(names)
    found = matching_fields(names, wanted)
    if len(found) == 1:
        return found[0]
    for telling, cause in NEAR_MISSES.items():
        if wanted == "text" and not found and all(matching_fields(names, name) for name in telling):
            raise DataError(f"{where}: {cause}")
    listed = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    raise DataError(
        f"{where}: {'more than one' if found else 'no'} field {wanted!r}. Its fields: {listed}. "
        "Choose one with data.text_field=NAME, and every token of it is learned.\n"
        f"To learn only answers, rename the fields to one of the forms of a conversation: {LISTED_FORMS}."
    )


def needed_fields(names: Collection[str], wanted: str, where: str, rules: int = RULES) -> list[str]:
    """The fields that a row must have: the text field, the outermost of a dotted one, or a conversation's."""
    if not matching_fields(names, wanted):
        outer = [name for name in names if wanted.casefold().startswith(name.casefold() + ".")]
        if outer:
            return [max(outer, key=len)]
        fields = conversation_fields(names) if rules > 2 else earlier.conversation_fields(names)
        if wanted == "text" and fields:
            return fields
    return [find_field(names, wanted, where)]


def fields_to_read(names: Collection[str], settings: ReadSettings, where: str) -> list[str]:
    """Of a table's columns, a text needs one. A conversation needs all, since any may be a mark or hold text."""
    needed = needed_fields(names, settings.text_field, where, settings.rules)
    is_conversation = settings.rules > 2 and conversation_fields(needed)
    return list(names) if is_conversation or settings.seeks_conversations else needed


def table_record(cells: dict[str, Any], where: str, settings: ReadSettings) -> Record:
    """The document of a table's row, where a prompt or an answer may be messages in JSON."""
    if settings.rules > 2 and settings.text_field == "text":
        cells |= {name: Cell(cells[name]) for name in conversation_fields(cells) if type(cells[name]) is str}
    return row_record(cells, settings.text_field, where, settings)


def row_record(row: Any, wanted: str, where: str, settings: ReadSettings = ReadSettings()) -> Record:
    """The document of a row: a bare text, its text field at any depth, or a conversation."""
    if not isinstance(row, dict):
        return as_record(row, where)
    if isinstance(row.get(wanted), str) and not settings.seeks_conversations:
        return as_record(row[wanted], where)
    try:
        field = needed_fields(row, wanted, where, settings.rules)[0]
    except DataError as error:
        return error
    value = row[field]
    is_text_field = bool(matching_fields([field], wanted))
    if not is_text_field and wanted == "text":
        return _conversation_record(row, where, settings)
    if not is_text_field:
        inner = {str(number): item for number, item in enumerate(value)} if isinstance(value, list) else value
        if inner is not None and not isinstance(inner, dict):
            return DataError(f"{where}: {field!r} has no fields, so there is no {wanted!r}.")
        return row_record(inner, wanted[len(field) + 1 :], where, settings)
    if settings.seeks_conversations:
        return _conversation_before_text(row, field, where, settings)
    if isinstance(value, list) and earlier.conversation_fields([field]):
        return _conversation_record({field: value}, where, settings)
    return as_record(value, where)


def _conversation_before_text(row: dict[str, Any], field: str, where: str, settings: ReadSettings) -> Record:
    """The record of a row that has the text field, and may hold a conversation there or beside it."""
    value = row[field]
    others = {name: item for name, item in row.items() if name != field}
    filled = [name for name, item in others.items() if not is_blank(item)]
    if settings.text_field == "text" and conversation_fields(row if is_blank(value) else filled):
        return _conversation_record(row, where, settings)
    if holds_messages(value) or (isinstance(value, list) and conversation_fields([field])):
        return _conversation_record(others | {"messages": value}, where, settings)
    if settings.prefer_conversations and role_of(row):
        return DataError(f"{where}: {SINGLE_MESSAGES} For plain text, set data.prefer_conversations=false.")
    return as_record(value, where)


def _conversation_record(row: dict[str, Any], where: str, settings: ReadSettings) -> Record:
    conversation = read_conversation(row, where) if settings.rules > 2 else earlier.read_conversation(row, where)
    if isinstance(conversation, Conversation):
        problem = as_record("".join(message["content"] for message in conversation.messages), where)
        return problem if isinstance(problem, DataError) else conversation
    return conversation


def too_long(where: str) -> DataError:
    return DataError(
        f"{where}: a document or row is over the limit of {MAX_DOCUMENT_BYTES >> 20} MB. "
        "Split it; for a text file, set data.text_unit=paragraph or data.text_unit=line."
    )


def not_text(where: str) -> DataError:
    file = shlex.quote(re.sub(r", (after )?(line|row) \d+$", "", where))
    return DataError(
        f"{where}: not valid text in UTF-8 or the given encoding. Convert the file from the encoding that it has, "
        f"as in `iconv -f cp1252 -t utf-8 {file} > NEW_FILE`. "
        "The setting data.encoding=cp1252 applies to every file, and garbles any that is in UTF-8."
    )


def as_record(value: Any, where: str) -> Record:
    """Check the value of a row's text field."""
    if value is None:
        return None
    if isinstance(value, dict):
        return DataError(
            f"{where}: the text field holds an object, not a string. "
            f"Its fields: {', '.join(list(value)[:20])}. Use data.text_field=OUTER.INNER."
        )
    if isinstance(value, list):
        advice = ' Put each list of messages under "messages".' if holds_messages(value) else ""
        return DataError(f"{where}: the text field holds a list, not a string.{advice}")
    if isinstance(value, Numeral) or not isinstance(value, str):
        kind = "a number" if type(value) in (int, float, Numeral) else repr(value)
        return DataError(f"{where}: the text field holds {kind}, not a string.")
    try:
        size = len(value) if value.isascii() else len(value.encode())
    except UnicodeEncodeError:
        return not_text(where)
    if size > MAX_DOCUMENT_BYTES:
        return too_long(where)
    return value if value and not value.isspace() else None
