"""Zip and tar archives, read as the folders that they hold. Nothing is unpacked to disk."""

import io
import tarfile
import zipfile
from collections.abc import Generator, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from rich.filesize import decimal

from data.cache import Memo, stamp
from data.errors import DataError, first_line
from data.read.formats import suffix_of
from data.read.streams import HEAD_BYTES, READ_ERRORS, decompressed, is_binary

# Text shrinks 3 to 20 times. An archive may expand `MAX_EXPANSION` times, or to `SMALL_BYTES` if that is more.
MAX_EXPANSION = 100
SMALL_BYTES = 256 << 20


class Member(NamedTuple):
    number: int  # its place in the archive
    name: str
    size: int
    binary: bool


def is_archive(path: str) -> bool:
    return suffix_of(path) in (".zip", ".tar", ".tgz", ".txz", ".tbz2", ".tzst")


class Archive:
    """`members` are in the order of their names, as a folder's files are.

    A tar can only be read from front to back. A small one is held in memory; a larger one keeps its own order.
    """

    def __init__(self, path: str, cache_dir: Path) -> None:
        self.path, self.is_zip = path, suffix_of(path) == ".zip"
        self.limit = max(SMALL_BYTES, MAX_EXPANSION * stamp(path)[0])
        self._expanded = 0
        memo = Memo(cache_dir, str(Path(path).absolute()), stamp(path))
        if (listed := memo.read()) is None:
            try:
                listed = list(self._list_zip() if self.is_zip else self._list_tar())
            except RuntimeError as error:  # a password, or a compression that Python lacks
                raise DataError(f"Cannot read {path}: {first_line(error)}\nUnpack it, and name its folder.") from error
            except READ_ERRORS as error:
                raise DataError(f"{path} is truncated, damaged or not an archive: {first_line(error)}") from error
            memo.write(listed)
        self.members = list({member[1]: Member(*member) for member in listed}.values())  # the last of a name counts
        self.in_order = not self.is_zip and sum(member.size for member in self.members) > SMALL_BYTES
        self.members.sort(key=lambda member: member.number if self.in_order else member.name.split("/"))
        self._walk: Iterator[tuple[int, IO[bytes]]] = iter(())

    def _check_size(self, size: int) -> None:
        if size > self.limit:
            raise DataError(
                f"{self.path} expands past the limit of {decimal(self.limit)}, which is {MAX_EXPANSION} times its size "
                f"or {SMALL_BYTES >> 20} MB, whichever is more.\nIf you trust it, unpack it and name its folder."
            )

    @cached_property
    def _zip(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self.path)

    def _list_zip(self) -> Iterator[Member]:
        self._check_size(sum(info.file_size for info in self._zip.infolist()))  # `zipfile` reads no more than this
        for number, info in enumerate(self._zip.infolist()):
            if not info.is_dir() and info.external_attr >> 28 != 0o12:  # nor a symbolic link
                with self._zip.open(info) as content:
                    yield Member(number, _tidy(info.filename), info.file_size, self._is_binary(content))

    def _list_tar(self) -> Iterator[Member]:
        for number, info, content in self._tar_files():
            yield Member(number, _tidy(info.name), info.size, self._is_binary(content))

    def _is_binary(self, content: IO[bytes]) -> bool:
        """A member that is itself compressed is read through, since no header says how far it expands."""
        packed: Any = io.BufferedReader(_Forward(content))
        stream = decompressed(packed)
        head = stream.read(HEAD_BYTES)
        while stream is not packed and (chunk := stream.read(1 << 20)):
            self._expanded += len(chunk)
            self._check_size(self._expanded)
        return is_binary(head)

    def _tar_files(self) -> Generator[tuple[int, tarfile.TarInfo, IO[bytes]], None, None]:
        with Path(self.path).open("rb") as file:
            stream, size = decompressed(file), 0
            with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as tar:
                for number, info in enumerate(tar):
                    self._check_size(size := size + tarfile.BLOCKSIZE + info.size)
                    if info.isfile():
                        yield number, info, cast(IO[bytes], tar.extractfile(info))
                # `tarfile` stops silently where a header is missing, and never reaches the compression's checksum.
                if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:  # type: ignore[union-attr, attr-defined]
                    raise EOFError("it ends before its end mark")
                stream.read(1 << 20)

    @cached_property
    def _contents(self) -> dict[int, bytes]:
        return {number: content.read() for number, _, content in self._tar_files()}

    def open(self, member: Member) -> io.BufferedReader:
        content: Any
        if self.is_zip:
            content = self._zip.open(self._zip.infolist()[member.number])
        elif not self.in_order:
            content = io.BytesIO(self._contents[member.number])
        elif (content := _find(self._walk, member.number)) is None:
            self._walk = ((number, _Forward(content)) for number, _, content in self._tar_files())  # type: ignore[misc]
            content = _find(self._walk, member.number)
        return io.BufferedReader(content)

    def close(self) -> None:
        """Let go of the memory and the open file. `open` still works."""
        self._walk = iter(())
        for name in ("_zip", "_contents"):
            vars(self).pop(name, None)


def _find(walk: Iterable[tuple[int, IO[bytes]]], wanted: int) -> IO[bytes] | None:
    number, content = next(((number, content) for number, content in walk if number >= wanted), (None, None))
    return content if number == wanted else None


def _tidy(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


class _Forward(io.RawIOBase):
    """A member of a streamed tar, whose own file object fails when it is asked whether it can seek."""

    def __init__(self, content: Any) -> None:
        self.readinto, self.tell = content.readinto, content.tell  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True
