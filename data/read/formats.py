"""The table of formats. A new one is a function from a file to its records, and a line in `READERS`."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from data.errors import say_once
from data.read.binary import read_columns, read_ids
from data.read.records import DataFile, ReadSettings, Record
from data.read.streams import COMPRESSED, decoded
from data.read.text import END_OF_TEXT, TextFile, quotes_are_text, read_json, read_plain, read_table

Reader = Callable[[DataFile, ReadSettings], Iterator[Record]]


@contextmanager
def open_text(file: DataFile, settings: ReadSettings) -> Iterator[TextFile]:
    with file.open() as stream:
        yield TextFile(decoded(stream, settings.encoding), file.name)


def _text(
    read: Callable[..., Iterator[Record]], file: DataFile, settings: ReadSettings, **more: Any
) -> Iterator[Record]:
    with open_text(file, settings) as text:
        yield from read(text, settings, **more)


def _tsv(file: DataFile, settings: ReadSettings) -> Iterator[Record]:
    with open_text(file, settings) as text:
        unquoted = settings.rules > 1 and quotes_are_text(text, settings)
    if unquoted:
        say_once(f"{file.name} does not look quoted as CSV is, so its quotes are text. data.format=csv overrules that.")
    yield from _text(read_table, file, settings, usual_delimiter="\t", quoted=not unquoted)


def _columns(format: str, file: DataFile, settings: ReadSettings) -> Iterator[Record]:
    with file.open() as stream:
        if file.in_archive:
            yield from read_columns(io.BytesIO(stream.read()), file.name, format, settings, packed=False)
        else:
            plain = isinstance(stream, io.BufferedReader) and stream.seekable()
            yield from read_columns(stream, file.name, format, settings, packed=not plain)


class Format(NamedTuple):
    suffixes: str
    read: Callable[..., Iterator[Any]]  # a `Reader`; for bin, a function that gives chunks of ids
    revised_for: str | None = None  # the first rules read a file that holds this in another way


READERS = {
    "jsonl": Format(".jsonl .ndjson .jsonlines", partial(_text, read_json)),
    "json": Format(".json", partial(_text, read_json)),
    "csv": Format(".csv", partial(_text, read_table, usual_delimiter=",")),
    "tsv": Format(".tsv", _tsv, revised_for='"'),
    "text": Format(".txt .text .md .markdown", partial(_text, read_plain), revised_for=END_OF_TEXT),
    "parquet": Format(".parquet", partial(_columns, "parquet")),
    "arrow": Format(".arrow .feather", partial(_columns, "arrow")),
    "bin": Format(".bin .npy", read_ids),
}
FORMATS = {suffix: name for name, format in READERS.items() for suffix in format.suffixes.split()}


def suffix_of(path: str | os.PathLike[str]) -> str:
    """The extension in lower case, behind that of any compression."""
    _, *suffixes = os.fspath(path).rpartition("/")[2].lower().split(".")
    if suffixes and f".{suffixes[-1]}" in COMPRESSED:
        suffixes.pop()
    return f".{suffixes[-1]}" if suffixes else ""


def format_of(path: str | os.PathLike[str]) -> str | None:
    return FORMATS.get(suffix_of(path))
