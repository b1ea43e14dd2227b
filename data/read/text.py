"""Readers of the formats that are text: JSON lines, JSON arrays, CSV and TSV, and plain text."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import IO, Any

from data.chat.conversations import conversation_fields
from data.chat.values import EXACT_JSON
from data.errors import DataError, first_line, say_once
from data.read import records
from data.read.records import (
    ReadSettings,
    Record,
    as_record,
    fields_to_read,
    matching_fields,
    needed_fields,
    not_text,
    row_record,
    table_record,
    too_long,
)
from data.read.streams import READ_ERRORS

CHUNK_CHARACTERS = 1 << 20
# Under data.rules 1 and 2 a number is never text, and Python refuses to parse very long ones as integers.
JSON = json.JSONDecoder(strict=False, parse_int=float)
END_OF_TEXT = "<|endoftext|>"
NOT_SPACE = re.compile(r"\S")
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class TextFile:
    """A decoded file that knows its line number, and never holds more than the limit of one document."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self.stream, self.name, self.line = stream, name, 0

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def read(self, size: int, one_line: bool = False) -> str:
        try:
            return self.stream.readline(size) if one_line else self.stream.read(size)
        except UnicodeError as error:
            raise not_text(f"{self.name}, after line {self.line}") from error
        except READ_ERRORS as error:
            raise DataError(
                f"{self.name} is truncated or damaged after line {self.line}: {first_line(error)}.\n"
                "Copy or download it again."
            ) from error

    def chunks(self) -> Iterator[str]:
        while chunk := self.read(CHUNK_CHARACTERS):
            self.line += chunk.count("\n")
            yield chunk

    def holds(self, needle: str, within: float = math.inf) -> bool:
        """Whether `needle` is in about the next `within` characters."""
        text = ""
        for chunk in self.chunks():
            text, within = text[-len(needle) :] + chunk, within - len(chunk)
            if needle in text or within <= 0:
                break
        return needle in text

    def lines(self, head: str = "", drop: str = "\ufeff") -> Iterator[str]:
        """The lines, from `head` on if it was read already. One over the limit is cut just past it, to be refused."""
        while line := head if head.endswith("\n") else head + self.read(records.MAX_DOCUMENT_BYTES + 2, one_line=True):
            self.line, head = self.line + 1, ""
            yield line.removeprefix(drop)  # files joined with `cat` keep their byte order marks
            while line and not line.endswith("\n"):
                line = self.read(CHUNK_CHARACTERS, one_line=True)


def read_json(file: TextFile, settings: ReadSettings) -> Iterator[Record]:
    """One value a line, one array, or indented values one after another. The content decides, not the extension."""
    while (head := file.read(CHUNK_CHARACTERS, one_line=True)).isspace():
        file.line += 1
    if head.lstrip().startswith("[") or (head.rstrip().endswith(("{", "[")) and head.endswith("\n")):
        yield from _JsonValues(file, head, settings).records()
        return
    decoder = _decoder(settings)
    for line in file.lines(head):
        if len(line) > records.MAX_DOCUMENT_BYTES:
            yield too_long(file.where)
        elif line.strip():
            try:
                row = decoder.decode(line)
            except (ValueError, RecursionError) as error:
                yield DataError(f"{file.where}: broken JSON ({getattr(error, 'msg', 'nested too deeply')}).")
            else:
                yield row_record(row, settings.text_field, file.where, settings)


def _decoder(settings: ReadSettings) -> json.JSONDecoder:
    return EXACT_JSON if settings.rules > 2 else JSON


class _JsonValues:
    """Walks JSON that is not laid out by lines, a value at a time. Broken syntax here cannot be skipped."""

    def __init__(self, file: TextFile, head: str, settings: ReadSettings) -> None:
        self.file, self.settings = file, settings
        self.buffer, self.at = head, 0
        file.line += 1

    def records(self) -> Iterator[Record]:
        while first := self._peek():
            if first != "[":
                yield self._record()
                continue
            self.at += 1
            while self._peek() != "]":
                yield self._record()
                if self._peek() == ",":
                    self.at += 1
                elif self._peek() != "]":
                    raise DataError(f"{self.file.where}: broken or truncated JSON (expected ',' or ']').")
            self.at += 1

    def _advance(self, to: int) -> None:
        self.file.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _refill(self) -> bool:
        rest = self.buffer[self.at :]
        if len(rest) > records.MAX_DOCUMENT_BYTES:
            raise too_long(self.file.where)
        more = self.file.read(max(CHUNK_CHARACTERS, len(rest)))
        self.buffer, self.at = rest + more, 0
        return bool(more)

    def _peek(self) -> str:
        """Move to the next character that is not space and return it, or '' at the end."""
        while not (match := NOT_SPACE.search(self.buffer, self.at)):
            self._advance(len(self.buffer))
            if not self._refill():
                return ""
        self._advance(match.start())
        return match.group()

    def _record(self) -> Record:
        self._peek()
        while True:
            try:
                row, end = _decoder(self.settings).raw_decode(self.buffer, self.at)
            except RecursionError:
                raise DataError(f"{self.file.where}: broken JSON (nested too deeply).") from None
            except json.JSONDecodeError as error:
                line = self.file.line + self.buffer.count("\n", self.at, error.pos)
                cut_by_buffer = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if not (cut_by_buffer and self._refill()):
                    raise DataError(f"{self.file.name}, line {line}: broken JSON ({error.msg}).") from None
            else:
                record = row_record(row, self.settings.text_field, self.file.where, self.settings)
                self._advance(end)
                return record


def _read_header(
    file: TextFile, settings: ReadSettings, usual_delimiter: str
) -> tuple[list[str], str, Iterator[str]] | None:
    """The columns' names, the delimiter that they show, and the lines below."""
    csv.field_size_limit(records.MAX_DOCUMENT_BYTES)
    lines = file.lines()
    header = next((line for line in lines if line.strip(" \t\n,;")), None)
    if header is None:
        return None
    delimiters = usual_delimiter + ",;\t|"
    if declared := re.fullmatch(r"sep=(.)\n", header):  # Excel's hint
        delimiters, header = declared[1], next(lines, "")
    names, delimiter = _split_header(header, delimiters, settings.text_field)
    try:
        needed_fields(names, settings.text_field, file.where, settings.rules)
    except DataError:
        for line in islice(lines, 20):
            if _is_header(_split_header(line, delimiters, settings.text_field)[0], settings.text_field):
                raise DataError(
                    f"{file.where} looks like the header, but a title is above it. Delete the lines above."
                ) from None
        raise
    return names, delimiter, _within_limit(lines, file)


def quotes_are_text(file: TextFile, settings: ReadSettings) -> bool:
    """Whether a TSV was written without quoting, so that a quote which starts a cell is part of the text.

    For that speak broken quoting, and a quoted cell that swallows lines which are whole rows. Against it speak lines
    that are no whole row, quotes that are properly doubled, and quoted cells side by side.
    """
    names, delimiter, lines = _read_header(file, settings, "\t") or ([], "", iter(()))
    if delimiter != "\t":
        return False
    taken: list[str] = []
    rows = csv.reader((taken.append(line) or line for line in lines), delimiter="\t", strict=True)  # type: ignore[func-returns-value]
    votes = 0
    while True:
        taken.clear()
        try:
            row = next(rows, None)
        except csv.Error:
            row = []
            votes += 2 * len(taken)
        if row is None and not taken:
            return votes > 0
        if any('"' in line for line in taken):
            whole = [_is_row(line, taken[0], "\t", len(names)) for line in taken if line.strip()]
            swallows = len(whole) > 1 and len(names) > 1
            doubled = bool(row) and '\t"' in "\t" + taken[0] and '""' in taken[0].replace('\t""\t', "")
            votes += swallows * sum(whole[1:]) - 2 * whole.count(False) - doubled - ('"\t"' in taken[0])


def _is_row(line: str, first: str, delimiter: str, columns: int) -> bool:
    """Whether `line` has all cells, and starts as the row `first` does: with a number, with nothing, or otherwise."""
    starts = (each.partition(delimiter)[0] for each in (line, first))
    return line.count(delimiter) == columns - 1 and len({(start.isdigit(), not start) for start in starts}) == 1


def read_table(file: TextFile, settings: ReadSettings, usual_delimiter: str, quoted: bool = True) -> Iterator[Record]:
    """CSV or TSV with a header. Cells stay strings, and the header shows which delimiter is in use."""
    if (header := _read_header(file, settings, usual_delimiter)) is None:
        return
    names, delimiter, lines = header
    columns = {name: names.index(name) for name in fields_to_read(names, settings, file.where)}
    last_needed = max(map(names.index, needed_fields(names, settings.text_field, file.where, settings.rules)))
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # "id, text": typed by hand
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True, quoting=quoting)
    while True:
        first = file.line + 1
        where = f"{file.name}, line {first}"
        try:
            row = next(rows, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(where) from None
            problem = DataError(f"{where}: broken quoting ({error}). Quote the cell, and double each quote inside it.")
            if file.line > first:  # an open quote has swallowed later rows: skipping would lose them
                raise problem from None
            yield problem
            continue
        if row is None:
            return
        if file.line > first and row[0].isdigit() and len(names) > 1:
            inside = delimiter.join(row).split("\n")[1:]
            if all(_is_row(line, row[0], delimiter, len(names)) for line in inside):
                say_once(f"Warning: {file.name} has a quoted cell whose lines look like rows. Check for a stray quote.")
        if not "".join(row).strip():
            if len(row) > 1 or row == [""]:  # empty cells are counted; a blank line is no row at all
                yield None
        elif len(row) <= last_needed or any(row[len(names) :]):
            yield DataError(
                f"{where}: {len(row)} cells under a header of {len(names)}. Quote cells with {delimiter!r}."
            )
        elif row != names or len(names) == 1:  # files joined with `cat` repeat their header
            cells = {name: row[at] for name, at in columns.items() if at < len(row)}
            yield table_record(cells, where, settings)


def _within_limit(lines: Iterator[str], file: TextFile) -> Iterator[str]:
    for line in lines:
        if len(line) > records.MAX_DOCUMENT_BYTES:
            raise too_long(file.where)
        yield line


def _is_header(names: list[str], field: str) -> bool:
    return bool(matching_fields(names, field) or (field == "text" and conversation_fields(names)))


def _split_header(line: str, delimiters: str, field: str) -> tuple[list[str], str]:
    splits = [(next(csv.reader([line[:CHUNK_CHARACTERS]], delimiter=each), []), each) for each in delimiters]
    return max(splits, key=lambda split: (_is_header(split[0], field), len(split[0])))


def read_plain(file: TextFile, settings: ReadSettings) -> Iterator[Record]:
    """A document per file, paragraph or line, without the blank lines around it and its last line end.

    A line that holds only `<|endoftext|>` ends a document too.
    """
    whole, found = settings.text_unit == "file", False

    def separates(line: str) -> bool:
        if END_OF_TEXT in line and settings.rules > 1:
            if line.lstrip("\ufeff").strip() == END_OF_TEXT:
                return True
            say_once(f"Warning: {END_OF_TEXT} ends a document only on a line of its own. Elsewhere it is text.")
        return not whole and line.isspace()

    for between, lines in groupby(file.lines(drop="") if whole else file.lines(), separates):
        if not between:
            for parts in ([line] for line in lines) if settings.text_unit == "line" else [lines]:
                if (record := _plain_record(parts, file.name, file.line)) is not None:
                    found = True
                    yield record
    if whole and not found:
        yield None


def _plain_record(parts: Iterable[str], name: str, line: int) -> Record:
    kept, size = [], 0
    for part in parts:
        size += len(part)
        if size > records.MAX_DOCUMENT_BYTES:
            return too_long(f"{name}, line {line}")
        kept.append(part)
    text = "".join(kept)
    kept.clear()
    if bad := NOT_TEXT.search(text):
        where = f"{name}, line {line + text.count(chr(10), 0, bad.start())}"
        if bad.group() == "\0":
            return DataError(f"{where}: a NUL character. The file is binary, or needs data.encoding=utf-16-le.")
        return not_text(where)
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    end = text.find("\n", len(text.rstrip()))
    return as_record(text[start : len(text) if end < 0 else end], f"{name}, line {line}")
