"""What every reader takes and yields, and the rules for a row that all formats share."""

import codecs
import io
import re
import shlex
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from data.chat.conversations import Conversation, conversation_fields, read_conversation
from data.errors import DataError, check_choice

MAX_DOCUMENT_BYTES = 256 << 20
# The version of the rules that decide which text is trained on, and in which order. A run keeps those it began with.
RULES = 2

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
        check_choice("prefer_conversations", self.prefer_conversations, (True, False))
        check_choice("rules", self.rules, tuple(range(1, RULES + 1)))
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise DataError(f"data.encoding={self.encoding} is not known. Try utf-8, cp1252 or utf-16-le.") from None


def matching_fields(names: Iterable[str], wanted: str) -> list[str]:
    """The fields called `wanted`, or else those that differ from it only in case or surrounding space."""
    names = list(names)
    return [name for name in names if name == wanted] or [
        name for name in names if name.strip().casefold() == wanted.strip().casefold()
    ]


def find_field(names: Iterable[str], wanted: str, where: str) -> str:
    names = list(names)
    found = matching_fields(names, wanted)
    if len(found) != 1:
        listed = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
        problem = "more than one" if found else "no"
        raise DataError(
            f"{where}: {problem} field {wanted!r}. Its fields: {listed}. Choose one with data.text_field=NAME."
        )
    return found[0]


def needed_fields(names: Collection[str], wanted: str, where: str) -> list[str]:
    """The fields that `row_record` needs: the text field, the outermost of a dotted one, or a conversation's."""
    if not matching_fields(names, wanted):
        if outer := [name for name in names if wanted.casefold().startswith(name.casefold() + ".")]:
            return [max(outer, key=len)]
        if wanted == "text" and (fields := conversation_fields(names)):
            return fields
    return [find_field(names, wanted, where)]


def row_record(row: Any, wanted: str, where: str) -> Record:
    """The document of a row: a bare text, its text field at any depth, or else a conversation."""
    if not isinstance(row, dict):
        return as_record(row, where)
    try:
        fields = [wanted] if wanted in row else needed_fields(row, wanted, where)
    except DataError as error:
        return error
    value = row[fields[0]]
    if fields[0] == wanted or matching_fields(fields, wanted):
        if not (isinstance(value, list) and conversation_fields(fields)):  # as with data.text_field=messages
            return as_record(value, where)
    elif wanted != "text":
        inner = {str(number): item for number, item in enumerate(value)} if isinstance(value, list) else value
        if inner is not None and not isinstance(inner, dict):
            return DataError(f"{where}: {fields[0]!r} has no fields, so there is no {wanted!r}.")
        return row_record(inner, wanted[len(fields[0]) + 1 :], where)
    conversation = read_conversation({name: row[name] for name in fields}, where)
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
    if not isinstance(value, str):
        kind = {dict: "an object", list: "a list", int: "a number", float: "a number"}.get(type(value), repr(value))
        inside = (
            f" Its fields: {', '.join(list(value)[:20])}. Use data.text_field=OUTER.INNER."
            if kind == "an object"
            else ""
        )
        return DataError(f"{where}: the text field holds {kind}, not a string.{inside}")
    try:
        size = len(value) if value.isascii() else len(value.encode())
    except UnicodeEncodeError:
        return not_text(where)
    if size > MAX_DOCUMENT_BYTES:
        return too_long(where)
    return value if value and not value.isspace() else None
