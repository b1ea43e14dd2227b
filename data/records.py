"""What every reader yields, and the rules for a row that all formats share."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from data.errors import DataError, check_choice
from data.files import FORMATS

MAX_DOCUMENT_BYTES = 256 << 20

# A text, the tokens of a pre-tokenized text, None for an empty row, or what is wrong with a bad row.
Record = str | np.ndarray | DataError | None


@dataclass(frozen=True)
class ReadSettings:
    """How files or a Hub dataset become documents. configs/data/default.yaml explains each setting."""

    text_field: str = "text"
    text_unit: str = "file"
    format: str | None = None
    encoding: str | None = None
    on_error: str = "raise"
    subset: str | None = None
    split: str = "train"
    revision: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:  # YAML reads a column or a revision called 2024 as a number
                object.__setattr__(self, name, str(value))
        if self.text_field is None:
            raise DataError("data.text_field=null names no field. Give the field or column that holds the text.")
        check_choice("text_unit", self.text_unit, ("file", "paragraph", "line"))
        check_choice("format", self.format, (None, *dict.fromkeys(FORMATS.values())))
        check_choice("on_error", self.on_error, ("raise", "skip"))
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


def too_long(where: str) -> DataError:
    return DataError(
        f"{where}: a document or row is over the limit of {MAX_DOCUMENT_BYTES >> 20} MB. "
        "Split it; for a text file, set data.text_unit=paragraph or data.text_unit=line."
    )


def not_text(where: str) -> DataError:
    return DataError(
        f"{where}: not valid text in UTF-8 or the given encoding. "
        "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252."
    )


def as_record(value: Any, where: str) -> Record:
    """Check the value of a row's text field."""
    if value is None:
        return None
    if not isinstance(value, str):
        kind = {dict: "an object", list: "a list", int: "a number", float: "a number"}.get(type(value), repr(value))
        return DataError(f"{where}: the text field holds {kind}, not a string.")
    try:
        size = len(value) if value.isascii() else len(value.encode())
    except UnicodeEncodeError:
        return not_text(where)
    if size > MAX_DOCUMENT_BYTES:
        return too_long(where)
    return value if value and not value.isspace() else None
