"""Readers of the binary formats: Parquet, Arrow, and the pre-tokenized shards of llm.c."""

import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO

import numpy as np

from data import records
from data.errors import DataError, first_line
from data.records import ReadSettings, Record, as_record, find_field, too_long

GPT2_END_OF_TEXT = 50256
SHARD_MAGIC, SHARD_VERSION, SHARD_HEADER_BYTES = 20240520, 1, 1024
SHARD_CHUNK_BYTES = 1 << 22


def read_columns(stream: IO[bytes], name: str, format: str, settings: ReadSettings, packed: bool) -> Iterator[Record]:
    """The text column of a Parquet or Arrow file. Both seek, so a `packed` one is unpacked to a temporary file."""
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
                field = find_field(table.schema_arrow.names, settings.text_field, name)
                batches = table.iter_batches(batch_size=256, columns=[field], use_threads=False)
            else:
                table = pa.ipc.open_file(stream) if is_arrow_file else pa.ipc.open_stream(stream)
                field = find_field(table.schema.names, settings.text_field, name)
                batches = map(table.get_batch, range(table.num_record_batches)) if is_arrow_file else table
            for batch in batches:
                for value in batch.column(field).to_pylist():
                    row += 1
                    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
                    yield as_record(text, f"{name}, row {row}")
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise DataError(f"{name} is truncated, damaged or not {format}: {first_line(error)}") from error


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


def split_documents(chunks: Iterable[np.ndarray], name: str) -> Iterator[Record]:
    """Split a token stream at end-of-text. A document may go on from one shard into the next."""
    rest = np.empty(0, "<u2")
    for chunk in chunks:
        tokens = np.concatenate([rest, chunk])
        start = 0
        for end in np.flatnonzero(tokens == GPT2_END_OF_TEXT).tolist():
            if end > start:
                yield tokens[start:end]
            start = end + 1
        rest = tokens[start:]
        if rest.nbytes > records.MAX_DOCUMENT_BYTES:
            raise too_long(name)
    if len(rest):
        yield rest
