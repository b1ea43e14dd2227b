"""A file's bytes and text, whatever its compression."""

import bz2
import codecs
import gzip
import io
import lzma
import queue
import tarfile
import threading
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, cast

import zstandard

COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, tarfile.TarError, zipfile.BadZipFile)
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
HEAD_BYTES = 8000
CONTROL_BYTES = bytes([*range(7), *range(14, 27), *range(28, 32)])


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """The file's content. Its first bytes decide: browsers unpack downloads and keep the name."""
    head = file.peek(10)
    stream: Any = file
    if head.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=file)
    elif head.startswith(b"\xfd7zXZ\0"):
        stream = lzma.LZMAFile(file)  # noqa: SIM115
    elif head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        stream = bz2.BZ2File(file)
    elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        stream = io.BufferedReader(_ZstdReader(file))
    return cast(io.BufferedReader, stream)


def decoded(stream: io.BufferedReader, encoding: str | None) -> IO[str]:
    """Text with `\\n` line ends. Undecodable bytes become surrogates, so that only their row is bad."""
    head = stream.peek(1024)[:1024]
    marked = [name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)]
    if marked:
        encoding = marked[0]
    elif encoding is None:
        # UTF-16 without a mark shows in its ASCII characters, whose high byte is zero.
        even, odd = head[0::2].count(0), head[1::2].count(0)
        is_utf16 = abs(even - odd) > len(head) / 8
        encoding = "utf-8" if not is_utf16 else "utf-16-le" if odd > even else "utf-16-be"
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def is_binary(head: bytes) -> bool:
    """Judged by a file's first `HEAD_BYTES`. Text in UTF-16 is full of zeros, so a byte order mark overrules them."""
    if head.startswith(tuple(BYTE_ORDER_MARKS)):
        return False
    return b"\0" in head or head.startswith(b"%PDF-") or len(head.translate(None, CONTROL_BYTES)) < 0.95 * len(head)


class _Chunks(io.RawIOBase):
    """A stream made of whatever `next_chunk` gives, until that is empty."""

    ready = memoryview(b"")

    def next_chunk(self) -> bytes:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.ready = self.ready or memoryview(self.next_chunk())
        size = min(len(buffer), len(self.ready))
        buffer[:size], self.ready = self.ready[:size], self.ready[size:]
        return size


class _ZstdReader(_Chunks):
    """Reads every frame, and raises on a truncated one, where `zstandard`'s own reader just stops."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self.frame = self.decompressor.decompressobj()

    def next_chunk(self) -> bytes:
        # Small reads bound the memory: 4 KB can unpack to 128 MB.
        while chunk := (self.frame.eof and self.frame.unused_data) or self.file.read(4096):
            if self.frame.eof:
                self.frame = self.decompressor.decompressobj()
            if content := self.frame.decompress(chunk):
                return content
        if not self.frame.eof:
            raise EOFError("Compressed file ended before the end-of-stream marker was reached")
        return b""


class ReadAhead(_Chunks):
    """A file's content, which a thread decompresses up to `megabytes` ahead of the reader."""

    def __init__(self, path: str, megabytes: int) -> None:
        self.chunks: queue.Queue[tuple[bytes, int] | Exception] = queue.Queue(megabytes)
        self.position, self.ended = 0, False  # the position counts compressed bytes
        threading.Thread(target=self._fill, args=(path,), daemon=True).start()

    def _fill(self, path: str) -> None:
        try:
            with Path(path).open("rb") as file:
                stream, chunk = decompressed(file), None
                while chunk != b"" and not self.closed:
                    chunk = stream.read(1 << 20)
                    self.chunks.put((chunk, file.tell()))
        except Exception as error:  # it is raised where the reader reaches it
            self.chunks.put(error)

    def next_chunk(self) -> bytes:
        item = (b"", self.position) if self.ended else self.chunks.get()
        self.ended = isinstance(item, Exception) or not item[0]
        if isinstance(item, Exception):
            raise item
        chunk, self.position = item
        return chunk

    def tell(self) -> int:
        return self.position

    def close(self) -> None:
        super().close()
        while not self.chunks.empty():  # wakes the thread, which then ends
            self.chunks.get_nowait()
