"""Readers of the binary formats: Parquet, Arrow, and files of token ids."""

import io
import json
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np

from data.chat.values import EXACT_JSON
from data.errors import DataError, first_line, say
from data.read import records
from data.read.records import RULES, DataFile, ReadSettings, Record, fields_to_read, table_record, too_long

GPT2_END_OF_TEXT = 50256
SHARD_MAGIC, SHARD_VERSION, SHARD_HEADER_BYTES = 20240520, 1, 1024
LLAMA_SHARD_MAGIC, LLAMA_SHARD_VERSION = 20240801, 7
LLAMA_VOCABULARY, LLAMA_BEGIN_OF_TEXT = 128256, 128000
SHARD_CHUNK_BYTES = 1 << 22
LARGEST_VOCABULARY = 1 << 20
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
NAME_THE_TOKENIZER = "Set data.tokenizer to the one that made the file, such as data.tokenizer=openai-community/gpt2."


def read_columns(stream: IO[bytes], name: str, format: str, settings: ReadSettings, packed: bool) -> Iterator[Record]:
    """The rows of a Parquet or Arrow file. Both seek, so a `packed` one is unpacked to a temporary file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    row = 0
    with ExitStack() as stack:
        if packed:
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            stream = unpacked
        stream.seek(0)
        is_arrow_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        try:
            if format == "parquet":
                table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                fields = fields_to_read(table.schema_arrow.names, settings, name)
                batches = table.iter_batches(batch_size=256, columns=fields, use_threads=False)
            else:
                table = pa.ipc.open_file(stream) if is_arrow_file else pa.ipc.open_stream(stream)
                fields = fields_to_read(table.schema.names, settings, name)
                batches = map(table.get_batch, range(table.num_record_batches)) if is_arrow_file else table
            for batch in batches:
                columns = [_cells(batch.column(field), settings) for field in fields]
                for cells in zip(*columns, strict=True):
                    row += 1
                    yield table_record(dict(zip(fields, cells, strict=True)), f"{name}, row {row}", settings)
        except (pa.ArrowException, UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
            raise DataError(f"{name} is truncated, damaged or not {format}: {first_line(error)}") from error


def _cells(column: Any, settings: ReadSettings) -> list[Any]:
    cells = column.to_pylist()
    if settings.rules > 2 and (column.type.num_fields or _is_json(column.type)):
        keep_nulls = "." in settings.text_field  # a null text is skipped, where a missing one is an error
        return [_as_saved(cell, column.type, keep_nulls) for cell in cells]
    return [cell.decode(errors="surrogateescape") if isinstance(cell, bytes) else cell for cell in cells]


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _as_saved(value: Any, kind: Any, keep_nulls: bool) -> Any:
    """Undo what a table does to objects of unlike shapes: it makes them JSON, or fills their missing keys with null."""
    if value is not None and _is_json(kind):
        return EXACT_JSON.decode(value)
    if isinstance(value, dict) and kind.num_fields:
        present = [key for key, item in value.items() if keep_nulls or item is not None]
        return {key: _as_saved(value[key], kind.field(key).type, keep_nulls) for key in present}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_saved(item, kind.value_type, keep_nulls) for item in value]
    return value


def read_shard(stream: io.BufferedReader, name: str) -> Iterator[np.ndarray]:
    """A shard's tokens, in chunks. Its header is 256 int32 (magic, version, token count...), then come uint16."""
    header = stream.read(SHARD_HEADER_BYTES).ljust(SHARD_HEADER_BYTES, b"\0")
    magic, version, expected = np.frombuffer(header, "<i4")[:3].tolist()
    if (magic, version) != (SHARD_MAGIC, SHARD_VERSION):
        raise DataError(f"{name} is not a GPT-2 token shard of llm.c or modded-nanogpt: its header is another.")
    size = 0
    while chunk := stream.read(SHARD_CHUNK_BYTES):
        size += len(chunk)
        tokens = np.frombuffer(chunk, "<u2", count=len(chunk) // 2)
        if tokens.max(initial=0) > GPT2_END_OF_TEXT:
            raise DataError(f"{name} holds the token {tokens.max()}, which GPT-2 does not have.")
        yield tokens
    if size != 2 * expected:
        raise DataError(f"{name} is truncated or damaged: it has {size // 2:,} tokens, its header says {expected:,}.")


def is_llama_shard(head: bytes) -> bool:
    return head.startswith(LLAMA_SHARD_MAGIC.to_bytes(4, "little"))


def _read_llama_header(stream: IO[bytes], name: str, vocab_size: int) -> tuple[np.dtype, int]:
    """The header is that of a GPT-2 shard with another magic, and the ids are uint32."""
    header = stream.read(SHARD_HEADER_BYTES).ljust(SHARD_HEADER_BYTES, b"\0")
    _, version, count = np.frombuffer(header, "<i4")[:3].tolist()
    if version != LLAMA_SHARD_VERSION:
        raise DataError(f"{name} is a Llama 3 shard of llm.c in version {version}. Only {LLAMA_SHARD_VERSION} is read.")
    if vocab_size != LLAMA_VOCABULARY:
        raise DataError(f"{name} holds Llama 3 tokens. Set data.tokenizer to Llama 3's tokenizer.")
    return np.dtype("<u4"), count


def megatron_index(name: str) -> str:
    return name[: -len(Path(name).suffix) or None] + ".idx"


def read_ids(
    file: DataFile, vocab_size: int, end_of_text: int, indexed: bool, rules: int = RULES
) -> Iterator[np.ndarray]:
    """The ids of an llm.c shard, a .npy, a Megatron .bin (`indexed`) or a file without a header, in chunks."""
    dtype, lengths = _read_index(file) if indexed else (None, None)
    with file.open() as stream:
        head = stream.peek(SHARD_HEADER_BYTES)[:SHARD_HEADER_BYTES]
        if head.startswith(SHARD_MAGIC.to_bytes(4, "little")):
            if end_of_text != GPT2_END_OF_TEXT:
                raise DataError(f"{file.name} holds GPT-2 tokens. Set data.tokenizer=openai-community/gpt2.")
            yield from read_shard(stream, file.name)
            return
        expected = None if lengths is None else int(lengths.sum())
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            dtype, expected = _read_npy_header(stream, file.name)
        is_llama = rules > 2 and is_llama_shard(head)
        if is_llama:
            dtype, expected = _read_llama_header(stream, file.name, vocab_size)
        dtype = dtype or _widest_type(head)
        ends = np.empty(0, int) if lengths is None else np.cumsum(lengths)
        size, largest, has_ends, finals = 0, 0, False, set()
        while chunk := stream.read(SHARD_CHUNK_BYTES):
            ids = np.frombuffer(chunk, dtype, count=len(chunk) // dtype.itemsize)
            if len(wrong := ids[(ids < 0) | (ids >= vocab_size)]):
                raise DataError(
                    f"{file.name}, read as {dtype.name}, holds the token {wrong[0]}, which does not fit a tokenizer of "
                    f"{vocab_size:,} tokens.\n{NAME_THE_TOKENIZER}"
                )
            if is_llama:  # llm.c opens each document with begin-of-text
                ids = np.where(ids == LLAMA_BEGIN_OF_TEXT, end_of_text, ids)
            first, size = size // dtype.itemsize, size + len(chunk)
            largest, has_ends = max(largest, int(ids.max(initial=0))), has_ends or end_of_text in ids
            inside = ends[slice(*ends.searchsorted([first, first + len(ids)], side="right"))]
            finals.update(np.unique(ids[inside - first - 1])[:2].tolist())
            yield np.insert(ids.astype("<u2" if vocab_size <= 1 << 16 else "<u4"), inside - first, end_of_text)
    if size % dtype.itemsize or expected not in (None, size // dtype.itemsize):
        wanted = "a whole number" if expected is None else f"{expected:,}"
        raise DataError(
            f"{file.name} is truncated or damaged: its {size:,} bytes are not {wanted} of {dtype.name} ids."
        )
    if indexed and not has_ends and len(finals) == 1 < len(ends):
        say(
            f"Warning: every document of {file.name} ends in the id {finals.pop()}, and end-of-text is {end_of_text}. "
            "Check that data.tokenizer made it."
        )
    elif size and not has_ends and not indexed:
        if largest < 256 and vocab_size > 1024:  # as from a vocabulary of characters
            raise DataError(
                f"{file.name} is not a GPT-2 token shard, and its ids do not fit the tokenizer: all are below 256, "
                f"and none is end-of-text.\n{NAME_THE_TOKENIZER}"
            )
        say(f"Warning: {file.name} holds no end-of-text (id {end_of_text}). Check that data.tokenizer made it.")


def _widest_type(head: bytes) -> np.dtype:
    """Several ids read as one wide one give numbers that no vocabulary reaches."""
    for width in (8, 4):
        ids = np.frombuffer(head, f"<u{width}", count=len(head) // width)
        if len(ids) > 1 and ids.min() < 1 << 16 and 0 < ids.max() < LARGEST_VOCABULARY:
            return ids.dtype
    return np.dtype("<u2")


def _read_npy_header(stream: IO[bytes], name: str) -> tuple[np.dtype, int]:
    try:
        first_version = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read(stream)
    except ValueError as error:
        raise DataError(f"{name} is truncated or damaged: {first_line(error)}") from error
    if dtype.kind not in "iu" or by_columns:
        problem = "is in Fortran order" if by_columns else f"holds {dtype.name}"
        raise DataError(f"{name} {problem}. Save token ids as integers in C order.")
    return dtype, int(np.prod(shape))


def _read_index(file: DataFile) -> tuple[np.dtype, np.ndarray]:
    """The type of a Megatron file's ids, and the length of each document, which may have several sequences."""
    name = megatron_index(file.name)
    with file.opener(name) as stream:
        content = stream.read()
    try:
        magic, version, code, sequences, bounds = MEGATRON_HEADER.unpack_from(content)
        dtype = np.dtype({(b"MMIDIDX\0\0", 1): MEGATRON_TYPES}[magic, version][code])
        lengths = np.frombuffer(content, "<i4", sequences, MEGATRON_HEADER.size)
        firsts = np.frombuffer(content, "<i8", bounds, MEGATRON_HEADER.size + 12 * sequences)
        return dtype, np.diff(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])[firsts])
    except (struct.error, LookupError, ValueError, OverflowError) as error:
        raise DataError(f"{name} is truncated, damaged or not Megatron's index of token ids.") from error


def split_documents(chunks: Iterable[np.ndarray], name: str, end_of_text: int = GPT2_END_OF_TEXT) -> Iterator[Record]:
    """Split a token stream at end-of-text. A document may go on from one shard into the next."""
    rest = np.empty(0, "<u2")
    for chunk in chunks:
        tokens = np.concatenate([rest, chunk])
        ends = np.flatnonzero(tokens == end_of_text).tolist()
        yield from (tokens[before + 1 : end] for before, end in pairwise(chain([-1], ends)) if end > before + 1)
        rest = tokens[ends[-1] + 1 :] if ends else tokens
        if rest.nbytes > records.MAX_DOCUMENT_BYTES:
            raise too_long(name)
    if len(rest):
        yield rest
