"""Finding a user's files, and opening them whatever their compression and encoding."""

import bz2
import codecs
import glob
import gzip
import io
import json
import lzma
import zlib
from pathlib import Path
from typing import IO, Any, cast

import zstandard

from data.errors import DataError, say

FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    **dict.fromkeys([".txt", ".text", ".md", ".markdown"], "text"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".bin": "bin",
}
COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return FORMATS.get(name.with_suffix("").suffix if name.suffix in COMPRESSED else name.suffix)


def find_files(pattern: str, split: str, forced_format: str | None) -> list[Path]:
    """The files of a file, folder or glob, in the order of their names."""
    path = Path(pattern).expanduser()
    if path.is_file():
        found = [path]
    elif path.exists() and not path.is_dir():
        raise DataError(f"{pattern} is a pipe or a device. Save its text to a file first.")
    else:
        matches = [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        found = list(dict.fromkeys(file for match in sorted(matches) for file in _files_under(match, split)))
        if not found and not path.exists():
            raise DataError(f"{pattern} does not exist. Give a file, a folder, a glob or a Hub dataset (owner/name).")
    files = found if forced_format else _readable(found)
    if not files:
        raise DataError(
            f"{pattern} is not, and does not hold, a file of a known type: {' '.join(sorted(FORMATS))}.\n"
            "If only the name is unusual, give the type, as in data.format=text or data.format=jsonl."
        )
    if left_out := sorted(set(found) - set(files)):
        say(f"{pattern}: leaving out {len(left_out)} file(s) that are not data, such as {left_out[0].name}")
    return files


def _files_under(path: Path, split: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "dataset_dict.json").is_file():  # `save_to_disk` of several splits
        splits = json.loads((path / "dataset_dict.json").read_bytes())["splits"]
        if split not in splits:
            raise DataError(f"{path} has the splits {', '.join(splits)}, and no {split}. Give one split's folder.")
        return _files_under(path / split, split)
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():  # and of one
        return [path / file["filename"] for file in json.loads((path / "state.json").read_bytes())["_data_files"]]
    children = [child for child in sorted(path.iterdir()) if not child.name.startswith((".", "__MACOSX"))]
    return [file for child in children for file in _files_under(child, split)]


def _readable(files: list[Path]) -> list[Path]:
    """The files of a known type. A README or a licence beside tables describes the data and is not part of it."""
    known = [file for file in files if format_of(file)]
    if all(format_of(file) == "text" for file in known):
        return known
    return [file for file in known if file.stem.lower() not in ("readme", "license", "licence")]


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


class _ZstdReader(io.RawIOBase):
    """Reads every frame, and raises on a truncated one, where `zstandard`'s own reader just stops."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self.frame = self.decompressor.decompressobj()
        self.ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.ready:
            # Small reads bound the memory: 4 KB can unpack to 128 MB.
            chunk = (self.frame.eof and self.frame.unused_data) or self.file.read(4096)
            if not chunk:
                if not self.frame.eof:
                    raise EOFError("Compressed file ended before the end-of-stream marker was reached")
                return 0
            if self.frame.eof:
                self.frame = self.decompressor.decompressobj()
            self.ready = memoryview(self.frame.decompress(chunk))
        size = min(len(buffer), len(self.ready))
        buffer[:size], self.ready = self.ready[:size], self.ready[size:]
        return size
